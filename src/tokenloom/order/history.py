"""What a run knows that its recipe does not: shares that were set on the way, and sources that were removed.

A mix cannot be replayed without the rows of all its sources. So a state also has *anchors*, from which the run can go
on if a source that has no share any more is gone.
"""

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from fractions import Fraction
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.order.course import Rest, Start
from tokenloom.order.streams import Anchor, Standing
from tokenloom.recipe import Phase

# The exact cost that a stream is owed gains 15 digits with each stair whose shares have another sum. A mix rounds it to
# a whole cost, so a state keeps no more than these.
_FINEST = 10**40


@dataclass(frozen=True)
class History:
    edits: tuple[Phase, ...] = ()
    """One for each call of `set_shares`."""
    removed: tuple[str, ...] = ()
    anchor: Anchor | None = None
    """Where the run begins, if sources have been removed."""


@dataclass(frozen=True)
class SavedAnchor:
    """An anchor with what a state needs to go on from it."""

    anchor: Anchor
    at_rest: list[str]
    """The sources that have been served, and have had no share since."""
    past: dict[str, Any]
    """The entries of the state's past that are about the steps from the anchor on."""


def to_json(history: History, anchors: list[SavedAnchor]) -> dict[str, Any]:
    """The `history` entry of a state. Empty for a run that has nothing to record."""
    found: dict[str, Any] = {
        "set_shares": [[edit.step, dict(edit.shares), edit.ramp] for edit in history.edits],
        "removed": list(history.removed),
        "anchors": [
            {
                "step": saved.anchor.step,
                "streams": {name: _standing_to_json(own) for name, own in saved.anchor.standings.items()},
                "at_rest": saved.at_rest,
                "past": saved.past,
            }
            for saved in anchors
        ],
    }
    found = {name: value for name, value in found.items() if value}
    return found and found | {"checksum": digest(found)[:16]}


def from_json(state: Mapping[str, Any]) -> tuple[History, list[SavedAnchor]]:
    """The History in a state, as yet without an anchor, and the anchors to choose from."""
    if (saved := state.get("history")) is None:
        return History(), []
    body = {name: value for name, value in saved.items() if name != "checksum"} if isinstance(saved, Mapping) else None
    if body is None or saved.get("checksum") != digest(body)[:16]:
        raise TokenloomError("The state's history is damaged. Pass what state_dict() returned, unchanged.")
    edits = (Phase(from_step=step, shares=shares, ramp=ramp) for step, shares, ramp in body.get("set_shares", ()))
    anchors = []
    for one in body.get("anchors", ()):
        standings = {name: _standing_from_json(own) for name, own in one["streams"].items()}
        anchors.append(SavedAnchor(Anchor(one["step"], standings), one["at_rest"], one["past"]))
    return History(tuple(edits), tuple(body.get("removed", ()))), anchors


def _standing_to_json(standing: Standing) -> list[Any]:
    rests = [[list(sources), *done] for sources, *done in map(astuple, standing.start.rests)]
    owed = standing.owed
    if owed.denominator > _FINEST:
        owed = Fraction(round(owed * _FINEST), _FINEST)
    return [list(standing.sources), standing.start.number, rests, standing.place, str(owed)]


def _standing_from_json(saved: list[Any]) -> Standing:
    sources, number, rests, place, owed = saved
    start = Start(number, tuple(Rest(tuple(own), *done) for own, *done in rests))
    return Standing(tuple(sources), start, place, Fraction(owed))


def stands_for(name: str, source: str) -> bool:
    """Whether a name in a phase is that of this source, or of the source whose group it is."""
    return source == name or source.startswith(f"{name}/")
