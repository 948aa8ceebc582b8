"""`tokenloom find`: the steps and rows in which a record or a text is trained, or why it is not."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.failures import FOUND
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import say, say_json, say_table
from tokenloom.cli.passages import Style
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.inspect.find import Found, Match
    from tokenloom.recipe import Recipe

_REMARKS = {
    "served": "",
    "skipped": "in skip_steps",
    "cropped": "cropped away",
    "drop_last": "lost to drop_last",
    "blanked": "blanked by exclude",
}


@takes_recipe
def find(
    recipe: "Recipe",
    record: Annotated[str | None, typer.Option(metavar="FILE:LINE", help="Find the record on this line.")] = None,
    text: Annotated[str | None, typer.Option(metavar="STRING", help="Find every place that has this text.")] = None,
    trained: Annotated[bool, typer.Option("--trained", help="Leave out the matches that are not trained.")] = False,
    split: Annotated[str, typer.Option("--split", metavar="NAME", help="The split.")] = "train",
    world_size: Annotated[int, typer.Option(metavar="W", min=1, help="Name the rank, among so many.")] = 1,
    from_step: Annotated[int, typer.Option(metavar="N", min=0, help="The first step to look at.")] = 0,
    until_step: Annotated[
        int | None, typer.Option(metavar="N", help="Stop before this step. Default: the end, or a million steps on.")
    ] = None,
    max_matches: Annotated[int, typer.Option(metavar="N", min=1, max=1 << 40, help="The most matches.")] = 10,
    max_rows: Annotated[int, typer.Option(metavar="N", min=1, help="The most rows for each match.")] = 20,
    as_json: Json = False,
) -> int:
    """Say at which steps a record or a text is trained."""
    from tokenloom.cli.counting import counted
    from tokenloom.inspect.find import Finder

    if (record is None) == (text is None):
        raise TokenloomError("Say what to find, with either --record FILE:LINE or --text STRING.")
    place = re.fullmatch(r"(.+):([0-9]{1,18})", record or "", re.DOTALL)
    if record is not None and not place:
        raise TokenloomError(f'--record takes a file and a line, such as web/a.jsonl:1041 (got "{record}").')
    finder = Finder(
        recipe,
        split=split,
        world_size=world_size,
        from_step=from_step,
        until_step=until_step,
        max_matches=max_matches,
        max_rows=max_rows,
        trained=trained,
    )
    with counted("searched {:,} tokens") as progress:
        found = finder.record(place[1], int(place[2])) if place else finder.text(text or "", progress)
    if as_json:
        say_json(found)
    elif trained and not found.matches:
        steps = f"steps {found.first_step:,} to {found.end_step - 1:,} of {found.split}"
        _say_wrapped(Style.of_stdout(False), f"It is in no row that {steps} serve. To see why, leave out --trained.")
    else:
        _say_found(found, Style.of_stdout(False))
    return 0 if found.matches else FOUND


def _say_wrapped(style: Style, text: str, indent: str = "") -> None:
    for line in style.heading(text, indent):
        print(line)


def _say_found(found: "Found", style: Style) -> None:
    if not found.matches:
        _say_wrapped(style, "No document has this text. Bad and filtered records are not stored, so not searched.")
        return
    _say_wrapped(style, f"Steps {found.first_step:,} to {found.end_step - 1:,} of {found.split}")
    for match in found.matches:
        say()
        _say_match(match, found.world_size, style)
    if found.more_matches:
        say()
        say("There are more matches. Raise --max-matches.")


def _say_match(match: "Match", world_size: int, style: Style) -> None:
    title = f"{match.file}:{match.line}  {match.source}"
    if match.document is not None:
        title += f", document {match.document}"
    if match.tokens is not None:
        title += f", tokens {match.tokens[0]:,} to {match.tokens[1] - 1:,}"
    _say_wrapped(style, title)
    if match.context:
        _say_wrapped(style, "".join(match.context).replace("\\", "\\\\"), "  | ")
    for note in match.notes:
        _say_wrapped(style, note, "  ")
    if match.left_out:
        verdict = "Unknown" if match.left_out.cause == "no_inverse" else "Left out"
        _say_wrapped(style, f"{verdict}: {match.left_out.why}", "  ")
        return
    columns = {"step": "step"}  # each field of an Appearance, and its heading
    if world_size > 1:
        columns |= {"rank": "rank", "row": "row", "global_row": "global"}
    else:
        columns |= {"row": "row"}
    columns |= {"source_pass": "pass", "inputs": "inputs", "targets": "targets"}
    rows = [[*columns.values(), ""]]
    for row in match.rows:
        numbers = (getattr(row, name) for name in columns)
        remark = _REMARKS[row.fate]
        if not remark and row.targets == 0:
            remark = "no loss"
        rows.append([*("-" if number is None else str(number) for number in numbers), remark])
    say_table(rows, ">" * len(columns) + "<", "  ")
    if match.more_rows:
        say("  There are more rows. Raise --max-rows or --from-step.")
