"""Plans the coming steps of a run over remote stores, and has their blocks fetched before they are needed."""

from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Ints
from tokenloom.batch.background import Queue
from tokenloom.batch.live_blocks import LiveBlocks
from tokenloom.batch.remote import LocatedUnits, RemoteReader
from tokenloom.batch.step_plan import StepPlan
from tokenloom.order.run import Run
from tokenloom.order.shuffles import GROUP_TOKENS, GROUPS_AT_ONCE
from tokenloom.store import npy

# Far enough to see all of the next window of `shuffle: blocks` while this one is served.
_LOOKAHEAD_TOKENS = GROUP_TOKENS * GROUPS_AT_ONCE * 5 // 4


class BlockPrefetcher:
    """Plans steps ahead on a thread, requests the blocks of this rank's rows, and hands the plans to the builder.

    Looking ahead requests at most half of `room`, the download cache's size in bytes.
    """

    def __init__(
        self, run: Run, reader: RemoteReader, plan_ahead: Callable[[int, StepPlan], StepPlan | None], room: int
    ) -> None:
        self._run = run
        self._reader = reader
        self._plan_ahead = plan_ahead
        self._max_blocks = room // 2 // npy.BLOCK
        self._plans: list[StepPlan] = []
        """The plan being served, then the plans made ahead of it."""
        self._queue = Queue(1)
        self._live = None if run.streams[0].shuffle.reuse_distance is None else LiveBlocks(run.streams)

    def _blocks(self, plan: StepPlan) -> Ints:
        """The blocks that a loop reads of a plan. Those of a skipped step are fetched only if it is asked for."""
        located = plan.located
        assert isinstance(located, LocatedUnits)
        steps = range(plan.steps.first, plan.steps.end)
        skipped = self._run.skipped
        if not skipped or skipped.isdisjoint(steps):
            return located.remote
        if (blocks := plan.derived.get("blocks")) is None:
            is_served = np.array([step not in skipped for step in steps]).repeat(plan.per_step)
            blocks = plan.derived["blocks"] = located.remote_of(is_served)
        return blocks

    def growth(self, plan: StepPlan) -> int:
        """The factor by which the next plan may grow. A plan keeps all its blocks mapped, so it must need few."""
        return 2 if len(self._blocks(plan)) < min(self._max_blocks, 4096) // 2 else 1

    def planned(self, step: int) -> StepPlan | None:
        """The plan made ahead that contains this step, if any."""
        plans = (plan for plan in self._plans if plan.edition == self._run.edition)
        return next((plan for plan in plans if plan.steps.first <= step < plan.steps.end), None)

    def reached(self, plan: StepPlan, onward: bool) -> None:
        """Requests the blocks of the plan now being served. If steps come in order (`onward`), also looks ahead."""
        known = self._plans
        # Even for a plan made ahead: its blocks may have been over the limit, or be the next to be evicted.
        self._reader.request(self._blocks(plan), urgent=not any(other is plan for other in known))
        shuffle = self._run.streams[0].shuffle
        if self._live is not None:
            self._reader.keep_live(self._live, self._blocks(plan), plan.steps, 2 * self._max_blocks)
        elif shuffle.is_local and shuffle.varies:
            self._reader.keep_boundaries(self._blocks(plan), plan.own, 2 * self._max_blocks)
        if onward or (len(known) > 1 and known[1] is plan):  # many skipped steps may lie before it
            later = [other for other in known if other.steps.end > plan.steps.end and other.edition == plan.edition]
            joined = bool(later) and later[0].steps.first <= self._run.served_from(plan.steps.end)
            self._plans = [plan, *(later if joined else [])]
            self._queue.add([self._look_ahead])

    def _look_ahead(self) -> None:
        """Appends plans and requests their new blocks, until a limit or the end of the run is reached."""
        while plans := self._plans:
            last = plans[-1]
            requested = np.unique(np.concatenate([self._blocks(plan) for plan in plans]))
            tokens = sum(plan.steps.batch_size * sum(plan.widths) for plan in plans[1:])
            enough = tokens >= _LOOKAHEAD_TOKENS or len(requested) >= self._max_blocks or len(plans) > 256
            step = self._run.served_from(last.steps.end)
            if enough or step >= self._run.steps:
                return
            if (plan := self._plan_ahead(step, last)) is None:
                return
            if (now := self._plans) and now[-1] is last:
                now.append(plan)
                new = self._blocks(plan)[~np.isin(self._blocks(plan), requested)]
                self._reader.request(new[: self._max_blocks - len(requested)])

    def close(self) -> None:
        self._plans = []
        self._queue.clear()
        self._reader.close()
