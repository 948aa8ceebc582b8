"""The shares and the batch size of each phase, checked and made exact."""

from collections.abc import Container
from dataclasses import dataclass
from fractions import Fraction

from tokenloom.errors import TokenloomError
from tokenloom.recipe import Phase, Recipe

# Shares are read to 15 decimals, and may miss a sum of 1 by a billionth, so that 1/3 three times is accepted.
ONE = 10**15
_SLACK = 10**6
POOL = ""
"""The name of the stream of all sources that have no share."""


@dataclass(frozen=True)
class Stage:
    """A phase with all that it inherits. `shares` has each stream that is served, in parts of ONE."""

    from_step: int
    batch_size: int
    shares: dict[str, int]


def stages(recipe: Recipe, batch_size: int, trained: Container[str]) -> list[Stage]:
    """Resolves the recipe's phases, starting at step 0. Raises if the shares of one cannot be served.

    `trained` names the sources that have a train split. Only those can be in the pool.
    """
    asked = {name: source.share for name, source in recipe.ordered() if isinstance(source.share, int | float)}
    pool = [name for name, source in recipe.ordered() if source.share is None and name in trained]
    if not pool and recipe.steps is None:
        raise TokenloomError("Every source has a share, so there is no epoch. Set steps, or leave one share out.")
    phases = list(recipe.phases)
    if not phases or phases[0].from_step:
        phases.insert(0, Phase(from_step=0))
    result = []
    for phase in phases:
        asked |= phase.shares
        batch_size = phase.batch_size or batch_size
        shares = {name: round(Fraction(str(share)) * ONE) for name, share in asked.items() if share}
        rest = ONE - sum(shares.values())
        since = f" from step {phase.from_step}" if phase.from_step else ""
        total = f"The shares{since} add up to {(ONE - rest) / ONE:.12g}"
        if rest < -_SLACK:
            raise TokenloomError(f"{total}. Lower them to 1 at most.")
        if rest > _SLACK and not pool:
            raise TokenloomError(f"{total}. Make it 1, or leave one source without a share to take the rest.")
        if rest > _SLACK:
            shares = {POOL: rest} | shares
        result.append(Stage(phase.from_step, batch_size, shares))
    if pool and not any(POOL in stage.shares for stage in result):
        raise TokenloomError(
            f'The shares add up to 1, so "{pool[0]}" would never be served. Lower one, or give it one.'
        )
    return result
