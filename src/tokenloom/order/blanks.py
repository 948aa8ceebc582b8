"""Which documents the phases' `exclude` blanks, and from which step on. It decides no row, only what rows show."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from tokenloom.arrays import Ints

NEVER = 1 << 62
FACT = "exclude"
"""Among a source's facts: [step, digest] for each phase that blanks more of its documents."""


@dataclass(frozen=True)
class Blanks:
    """The blanked documents of one source, as its split's `Store` numbers them. There is at least one."""

    documents: Ints
    """Rising."""
    steps: Ints
    """The first step at which each is blanked."""

    @classmethod
    def of_phases(cls, phases: Mapping[int, Ints]) -> "Blanks":
        """From the documents that each step names, with rising steps. The earliest counts."""
        steps = np.repeat(list(phases), [len(documents) for documents in phases.values()])
        documents, firsts = np.unique(np.concatenate(list(phases.values())), return_index=True)
        return cls(documents, steps[firsts])

    @property
    def first_step(self) -> int:
        return int(self.steps.min())

    def since(self, documents: Ints) -> Ints:
        """The first step at which each of these documents is blanked, or NEVER."""
        at = np.minimum(np.searchsorted(self.documents, documents), len(self.documents) - 1)
        return np.where(self.documents[at] == documents, self.steps[at], NEVER)

    @property
    def facts(self) -> dict[str, Any]:
        """Each digest stands for all documents blanked so far. Saved states hold these, so they may never change."""
        found = []
        for step in np.unique(self.steps).tolist():
            so_far = self.documents[self.steps <= step].astype("<i8")
            found.append([step, f"{len(so_far)} documents, {xxhash.xxh3_64_hexdigest(so_far.data)}"])
        return {FACT: found}


def facts_before(facts: dict[str, Any], step: int) -> dict[str, Any]:
    """A source's facts, with an entry for each of its exclusions that has begun before this step."""
    begun = {f"{FACT} from step {since}": digest for since, digest in facts.get(FACT, ()) if since < step}
    return {name: value for name, value in facts.items() if name != FACT} | begun
