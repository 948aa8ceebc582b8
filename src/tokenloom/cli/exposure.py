"""`tokenloom exposure`: the test items that a run trains on, and from which step."""

from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.failures import FOUND
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import count, say, say_json, say_table

if TYPE_CHECKING:
    from tokenloom.inspect.exposure import Exposed, Exposure
    from tokenloom.recipe import Recipe

_SHOWN = 40


@takes_recipe
def exposure(
    recipe: "Recipe",
    against: Annotated[list[str], typer.Option(metavar="FILES", help="A test file, glob or URL. May be repeated.")],
    step: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Stop before this step. Default: the end, or a million.")
    ] = None,
    test_field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The field that has the items. Default: the question.")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="SHARE", help="How much of an item makes a match. Default: 0.7.")
    ] = None,
    as_json: Json = False,
) -> int:
    """List the test items that a run trains on, and when."""
    from tokenloom.inspect import exposure as exposing

    keys = {"against": against, "fields": test_field or None, "threshold": threshold}
    found = exposing.exposure(recipe, {key: value for key, value in keys.items() if value is not None}, step=step)
    if as_json:
        say_json(found)
    else:
        _say_exposure(found)
    return FOUND if found.matches else 0


def _say_exposure(found: "Exposure") -> None:
    amount = f"{found.items_trained:,} of {count(found.items, 'test item')}"
    say(f"Trained before step {found.end_step:,}: {amount}")
    if found.items_not_trained:
        say(f"In the data, but removed, cut off or not reached: {found.items_not_trained:,} more")
    if found.items_not_searched:
        say(f"Too short to search for: {found.items_not_searched:,}")
    if found.matches:
        say()
        say_table([["step", "test item", "document", "score", "loss", "text"], *map(_row, found.matches)], "><<><<")


def _row(match: "Exposed") -> list[str]:
    text = " ".join(match.text.split())
    return [
        str(match.step),
        f"{match.test_file}:{match.test_line}",
        f"{match.file}:{match.line}",
        f"{match.score:.2f}",
        "drawn" if match.targets is None else "yes" if match.targets else "no",
        text if len(text) <= _SHOWN else text[: _SHOWN - 3] + "...",
    ]
