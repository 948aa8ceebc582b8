"""`share: auto`: divides what the fixed shares leave among streams, by their sizes."""

import decimal
import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction


def weight_of(sizes: Sequence[int], temperature: float) -> Fraction:
    """The sum of each size to the power 1 / `temperature`. Decimals give the same digits on every machine."""
    return sum((_power(size, temperature) for size in sizes), Fraction(0))


@functools.lru_cache(1 << 12)
def _power(size: int, temperature: float) -> Fraction:
    context = decimal.Context(prec=40, rounding=decimal.ROUND_HALF_EVEN)
    return Fraction(context.power(size, context.divide(1, decimal.Decimal(str(temperature)))))


def divide(rest: int, weights: Mapping[str, Fraction], caps: Mapping[str, Fraction]) -> dict[str, int]:
    """Each stream's part of `rest`, rounded down. What one may not take goes to the others, as far as they may."""
    shares: dict[str, int] = {}
    free = dict(weights)
    while free:
        rate = (rest - sum(shares.values())) / sum(free.values())
        capped = [name for name, weight in free.items() if name in caps and weight * rate > caps[name]]
        if not capped:
            return shares | {name: int(weight * rate) for name, weight in free.items()}
        for name in capped:
            shares[name] = int(caps[name])
            del free[name]
    return shares
