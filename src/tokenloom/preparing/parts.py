"""Shares a job's tasks among runs that never talk to each other, such as those of a Slurm array."""

import heapq
import re
from dataclasses import dataclass

from tokenloom.errors import TokenloomError
from tokenloom.preparing.tasks import Task


@dataclass(frozen=True)
class Part:
    """One run's share of the tasks, as `--part I/N` gives it. N/N is 0/N, so that I may count from 0 or from 1."""

    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Part":
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        if not found or not int(found[2]) or int(found[1]) > int(found[2]):
            raise TokenloomError(f'--part takes I/N, with I from 0 to N-1 or from 1 to N, as in 3/8 (got "{text}").')
        return cls(int(found[1]), int(found[2]))

    def __str__(self) -> str:
        return f"{self.number}/{self.count}"

    def of(self, tasks: list[Task], turn: int = 0) -> list[Task]:
        """This part's tasks. Each task in turn, the largest first, goes to the part that has least so far.

        What the cache holds plays no role, so parts agree whenever they start. Each `turn` starts at another part, so
        that small sources do not all go to one.
        """
        distinct = {task.key: task for task in reversed(tasks)}.values()
        loads = [(0, place) for place in range(min(self.count, len(distinct)))]
        mine = set()
        for task in sorted(distinct, key=lambda task: (-task.size, task.key)):
            load, place = loads[0]
            heapq.heapreplace(loads, (load + max(1, task.size), place))
            if (place + turn - self.number) % self.count == 0:
                mine.add(task)
        return [task for task in tasks if task in mine]
