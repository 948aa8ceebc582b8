"""Lets a state resume that recorded its frozen encoder by an earlier release's hash."""

import warnings
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import TokenloomWarning, printable

FACT_PREFIX = "v2-"
"""Starts what a state records of the encoder. Earlier releases wrote bare hex digits, which cannot be computed now."""


def upgrade_state(state: Any, facts: Mapping[str, Mapping[str, Any]]) -> Any:
    """The state with the present encoder in place of each earlier hash. `facts` has those of each source."""
    if not isinstance(state, Mapping) or not isinstance(state.get("past"), Mapping):
        return state
    past = dict(state["past"])
    for source, own_facts in facts.items():
        entry = f'encoder of source "{source}"'
        saved = past.get(entry)
        if isinstance(saved, str) and not saved.startswith(FACT_PREFIX) and own_facts.get("encoder"):
            past[entry] = own_facts["encoder"]
            message = (
                f'Source "{source}": the state is from an earlier tokenloom, so its encoder cannot be compared with '
                "this one. Check that the model and the keys under encoder are the same."
            )
            warnings.warn(printable(message), TokenloomWarning, stacklevel=3)
    return {**state, "past": past}
