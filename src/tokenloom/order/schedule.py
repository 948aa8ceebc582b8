"""The shares, the batch size and the length at every step of a run, checked and made exact."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction

from tokenloom.errors import TokenloomError
from tokenloom.order import auto_shares
from tokenloom.order.ramps import Timeline, move_shares, move_size
from tokenloom.order.timetable import FOREVER, Length, lengths_of
from tokenloom.recipe import Phase, Recipe

# Shares are read to 15 decimals, and may miss a sum of 1 by a billionth, so that 1/3 three times is accepted.
ONE = 10**15
_SLACK = 10**6
POOL = ""
"""The name of the stream of all sources that have no share."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A phase with all that it inherits. The batch size and the shares are those at the end of any ramp."""

    from_step: int
    batch_size: int
    shares: dict[str, int]
    """Of each stream that is served, in parts of ONE."""
    length: Length
    pool: tuple[str, ...]
    """The sources that are in the pool by now."""
    ramps: dict[str, int]
    """The steps over which it moves `shares` and `batch_size`, and its `batch_multiple`, where it has them."""
    restart: bool = False


@dataclass(frozen=True)
class Level:
    """Steps first:end of one stage, in which no setting changes. A ramp has one for each of its stairs."""

    first: int
    end: int
    batch_size: int
    shares: dict[str, int]
    stage: Stage

    @property
    def starts_stage(self) -> bool:
        return self.first == self.stage.from_step

    @property
    def restarts(self) -> bool:
        return self.stage.restart and self.starts_stage


class Schedule:
    """Resolves the phases of a recipe that is in steps. Raises if the shares of one cannot be served."""

    def __init__(self, recipe: Recipe, trained: Collection[str], size_of: Callable[[str], int], first: int = 0) -> None:
        """`trained` names the sources that have a train split, and `size_of` gives the tokens of a pass over one.

        Nothing before step `first` will be served, so the shares there need not add up.
        """
        assert recipe.batch_size
        self.stages: list[Stage] = []
        self.levels: list[Level] = []
        self._recipe = recipe
        self._size_of = size_of
        self._first = first
        self._sizes = Timeline(recipe.batch_size)
        self._shares = Timeline[dict[str, int]]({})
        self._lengths = lengths_of(recipe)
        self._tokens = 0
        self._tokens_of: Counter[str] = Counter()
        """What the levels so far hold, in all and for each stream, were every row full."""
        joins = {name: source.from_step or 0 for name, source in recipe.ordered() if name in trained}
        pool = [name for name in joins if recipe.sources[name].share is None]
        if not first and all(joins.values()):
            raise TokenloomError("Every source has a from_step, so step 0 has nothing to serve. Remove it from one.")
        if recipe.steps is None and all(joins[name] for name in pool):
            raise TokenloomError("Every source has a share, so there is no epoch. Set steps, or leave one share out.")
        phases = _by_step(recipe, joins)
        self._asked: dict[str, float | str] = {}
        for (step, own), end in zip(phases.items(), [*list(phases)[1:], FOREVER], strict=True):
            joined = [name for name, start in joins.items() if start == step]
            members = tuple(name for name in pool if joins[name] <= step)
            self._add_stage(step, own, joined, members, is_served=end > first)
            self._add_levels(step, end)
        if pool and not first and not any(POOL in stage.shares for stage in self.stages):
            raise TokenloomError(
                f'The shares add up to 1, so "{pool[0]}" would never be served. Lower one, or give it one.'
            )

    def _add_stage(
        self, step: int, phases: list[Phase], joined: list[str], pool: tuple[str, ...], is_served: bool
    ) -> None:
        # 1. Move the batch size.
        ramps = {}
        is_joined = bool(step and joined)
        for phase in phases:
            if phase.ramp and not (phase.batch_size or phase.shares or is_joined) and step >= self._first:
                raise TokenloomError(
                    f"phases: the one at step {step} has a ramp, and neither shares nor batch_size. seq_len changes at "
                    "once: to raise it gradually, write a phase for each length."
                )
            if phase.batch_size:
                move_size(self._sizes, step, int(phase.ramp), phase.batch_size, phase.batch_multiple)
                ramps["batch_size"] = int(phase.ramp)
                ramps["batch_multiple"] = phase.batch_multiple if phase.batch_multiple > 1 else 0
        # 2. Move the shares. A phase that leaves them alone lets an earlier ramp go on.
        given = {name: self._recipe.sources[name].share for name in joined}
        own_shares = {name: share for name, share in given.items() if isinstance(share, int | float | str)}
        self._asked |= own_shares
        for phase in phases:
            self._asked |= phase.shares
        target = self._exact_shares(self._asked, step, pool, is_served)
        if step and self._recipe.steps is None and POOL not in target:
            raise TokenloomError(f"The shares from step {step} add up to 1, so no epoch would end. Set steps.")
        settled, earlier = self._shares.last
        moving = [phase for phase in phases if phase.shares] or [phase for phase in phases if is_joined and phase.ramp]
        if not step:  # a ramp from here starts at the sources' own shares
            self._shares.set(0, self._exact_shares(own_shares, 0, pool, True) if moving and moving[-1].ramp else target)
        if moving:
            ramps["shares"] = int(moving[-1].ramp)
            move_shares(self._shares, step, ramps["shares"], target)
        elif target != earlier:  # a source has joined, or max_passes allows other shares
            move_shares(self._shares, step, max(0, settled - step), target)
        stage = Stage(
            from_step=step,
            batch_size=self._sizes.last[1],
            shares=target,
            length=self._lengths.at(step),
            pool=pool,
            ramps={what: steps for what, steps in ramps.items() if steps},
            restart=bool(step) and any(phase.restart for phase in phases),
        )
        self.stages.append(stage)

    def _exact_shares(
        self, asked: Mapping[str, float | str], step: int, pool: tuple[str, ...], is_served: bool
    ) -> dict[str, int]:
        """The asked shares in parts of ONE, with what they leave given to the pool and to those that are `auto`."""
        asked = dict(sorted(asked.items(), key=lambda item: item[0].encode(errors="surrogatepass")))
        autos = [name for name, share in asked.items() if share == "auto"]
        shares = {name: _in_parts(share) for name, share in asked.items() if share and share != "auto"}
        rest = ONE - sum(shares.values())
        since = f" from step {step}" if step else ""
        total = f"The shares{since} add up to {(ONE - rest) / ONE:.12g}"
        if is_served and rest < -_SLACK:
            raise TokenloomError(f"{total}. Lower them to 1 at most.")
        if is_served and rest > _SLACK and not pool and not autos:
            raise TokenloomError(f"{total}. Make it 1, or leave one source without a share to take the rest.")
        if rest <= _SLACK:
            return shares
        if not autos:
            return {POOL: rest} | shares if pool else shares
        members = {POOL: pool} if pool else {}
        members |= {name: (name,) for name in autos}
        heat = self._recipe.temperature
        weights = {name: auto_shares.weight_of([*map(self._size_of, own)], heat) for name, own in members.items()}
        parts = auto_shares.divide(rest, weights, self._caps(step, autos))
        if is_served and (filled := sum(parts.values())) < rest - _SLACK:
            raise TokenloomError(
                f"max_passes: {self._recipe.max_passes:g} passes over the sources with share: auto fill only "
                f"{filled / rest:.1%} of their part of the run{since}. Raise max_passes, shorten the run, or add data."
            )
        return {name: share for name, share in (parts | shares).items() if share}

    def _caps(self, step: int, names: list[str]) -> dict[str, Fraction]:
        """The largest share that keeps each source within `max_passes`, were this stage to last to the end.

        So a later phase never changes an earlier one.
        """
        recipe = self._recipe
        if recipe.max_passes is None:
            return {}
        per_step = max(self._sizes.at(step), self._sizes.last[1]) * self._lengths.at(step).seq_len
        if recipe.total_tokens is not None:
            to_come = recipe.total_tokens - self._tokens + per_step  # the last step goes over
        else:
            assert isinstance(recipe.steps, int)
            to_come = (recipe.steps - step) * per_step
        if to_come <= 0:
            return {}
        passes = Fraction(str(recipe.max_passes))
        allowed = {name: passes * self._size_of(name) * ONE - self._tokens_of[name] for name in names}
        return {name: max(Fraction(0), left / to_come) for name, left in allowed.items()}

    def _add_levels(self, first: int, end: int) -> None:
        """Divides the latest stage wherever a ramp takes a stair, and where the run begins."""
        stage = self.stages[-1]
        edges = {first, end, *self._sizes.changes(first, end), *self._shares.changes(first, end)}
        if first < self._first < end:
            edges.add(self._first)
        for low, high in itertools.pairwise(sorted(edges)):
            level = Level(low, high, self._sizes.at(low), self._shares.at(low), stage)
            self.levels.append(level)
            tokens = (high - low) * level.batch_size * stage.length.seq_len
            self._tokens += tokens
            if self._recipe.max_passes is not None:
                self._tokens_of.update({name: share * tokens for name, share in level.shares.items()})


@functools.lru_cache(1 << 16)
def _in_parts(share: float) -> int:
    """Cached, since each `set_shares` resolves all earlier phases again."""
    return round(Fraction(str(share)) * ONE)


def _by_step(recipe: Recipe, joins: dict[str, int]) -> dict[int, list[Phase]]:
    """The phases that start at each step at which a stage does: 0, a phase's, or that of a source which joins."""
    found: dict[int, list[Phase]] = {step: [] for step in [0, *joins.values()]}
    for phase in (phase for phase in recipe.phases if phase.shapes_order):
        for name, share in phase.shares.items():
            if share and phase.step < joins.get(name, 0):
                raise TokenloomError(
                    f'phases: "{name}" gets a share at step {phase.step}, and its from_step is {joins[name]}. '
                    "Remove one."
                )
        found.setdefault(phase.step, []).append(phase)
    return dict(sorted(found.items()))
