"""`tokenloom show`: the rows of one step as text, with where each part came from."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokenloom.cli.failures import tell
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import count, say_json
from tokenloom.cli.passages import Style
from tokenloom.cli.templates import show_templates
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.inspect.show import ShownRow, ShownStep
    from tokenloom.kinds.display import RowDetail
    from tokenloom.recipe import Recipe

# The rows per rank and the seq_len for a recipe that sets none. The latter is raised if it would lose too much.
_DEFAULT_ROWS = 4
_DEFAULT_SEQ_LEN = 512
_LONGEST_LINE = 300
_LONGEST_VALUE = 60
_MOST_ANSWERS = 30


@takes_recipe
def show(
    recipe: "Recipe",
    step: Annotated[int, typer.Option(metavar="N", help="The step. -1 is the last.")] = 0,
    rank: Annotated[int, typer.Option(metavar="R", help="Show only the rows of this rank.")] = 0,
    world_size: Annotated[int, typer.Option(metavar="W", help="The number of ranks.")] = 1,
    split: Annotated[str, typer.Option("--split", metavar="NAME", help="The split.")] = "train",
    rows: Annotated[str | None, typer.Option(metavar="LIST", help="Only these rows, such as 0,4-7.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten long texts.")] = False,
    template: Annotated[bool, typer.Option("--template", help="Print the chat templates instead.")] = False,
    as_json: Json = False,
) -> None:
    """Print what the model sees at one step."""
    from tokenloom.inspect.show import show_step
    from tokenloom.loader import Loader
    from tokenloom.sources.overflow import TooMuchOverflow

    if template:
        show_templates(recipe, as_json)
        return
    wanted = None if rows is None else itertools.chain(*map(_range, rows.split(",")))
    sizes: dict[str, Any] = {
        "batch_size": recipe.batch_size or _DEFAULT_ROWS * world_size,
        "seq_len": recipe.seq_len or _DEFAULT_SEQ_LEN,
    }
    while True:
        try:
            loader = Loader(
                recipe, split=split, rank=rank, world_size=world_size, format="shifted", tensors="numpy", **sizes
            )
            break
        except TooMuchOverflow as error:
            if recipe.seq_len:
                raise
            sizes["seq_len"] = error.seq_len
    kind = loader.cursor.run.kind
    needed = list(sizes) if kind.needs_seq_len else ["batch_size"]
    if guessed := [f"{key} {sizes[key]}" for key in needed if getattr(recipe, key) is None]:
        tell(f"Showing rows with {' and '.join(guessed)}. A run with other sizes has other steps.")
    with loader:
        shown = show_step(loader, step, wanted)
    if as_json:
        say_json(shown)
        return
    for line in _lines(shown, Style.of_stdout(full), kind.display.legend):
        print(line)


def _range(text: str) -> range:
    """Parses one item of --rows, such as 3 or 4-7."""
    found = re.fullmatch(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*", text)
    if not (found and (rows := range(int(found[1]), int(found[2] or found[1]) + 1))):
        raise TokenloomError(f'--rows takes numbers and rising ranges, such as 0,4-7 (got "{text}").')
    return rows


def _lines(shown: "ShownStep", style: Style, legend: str | None) -> Iterator[str]:
    rows = count(shown.num_rows, "row")
    targets = count(shown.num_targets, "target")
    if shown.world_size > 1:
        rows = f"{rows} on rank {shown.rank} of {shown.world_size}"
        targets = f"{targets} on all ranks"
    yield from style.heading(f"Step {shown.step:,} of {shown.split}, epoch {shown.epoch}: {rows}, {targets}", "")
    if shown.skipped:
        yield from style.heading("skip_steps leaves this step out.", "")
    yield legend or style.legend()
    for row in shown.rows:
        yield ""
        yield from style.heading(_title(row, shown.world_size), "")
        if row.detail:
            yield from _detail_lines(row.detail, style)
            yield from _column_lines(row.columns, style)
        for segment in row.segments:
            side = f"{segment.side}: " if segment.side else ""
            place = "synthetic ids" if segment.file is None else f"{segment.file}:{segment.line}"
            numbers = f"document {segment.document}, start {segment.start}, count {segment.count}"
            if segment.added:
                numbers += f", {segment.added} added"
            if segment.padding:
                numbers += f", {segment.padding} padding"
            if segment.blanked:
                yield from style.heading(f"{side}{place}  {numbers}, blanked by exclude", "  ")
                continue
            yield from style.heading(f"{side}{place}  {numbers}", "  ")
            yield from _column_lines(segment.columns, style)
            yield from style.passages(segment.passages, "  | ")
            if segment.weights:
                weights = (f"{weight:.4g} for {count(size, 'target')}" for weight, size in segment.weights)
                yield from style.heading(f"weights: {', '.join(weights)}", "  ")
            if segment.answers:
                yield from style.heading(f"targets: {_answers(segment.answers, style.full)}", "  ")


def _answers(answers: list[str], full: bool) -> str:
    shown = answers if full else answers[:_MOST_ANSWERS]
    more = f" and {len(answers) - len(shown):,} more" if len(shown) < len(answers) else ""
    return " ".join(json.dumps(text, ensure_ascii=False) for text in shown) + more


def _column_lines(columns: dict[str, Any], style: Style) -> Iterator[str]:
    if columns:
        longest = None if style.full else _LONGEST_VALUE
        values = (f"{name}: {json.dumps(value, ensure_ascii=False)[:longest]}" for name, value in columns.items())
        yield from style.heading(", ".join(values), "  ")


def _detail_lines(detail: "RowDetail", style: Style) -> Iterator[str]:
    yield from style.heading(f"{detail.file}:{detail.line}  document {detail.document}", "  ")
    for line in detail.lines(style.full):
        text = line.text
        if len(text) > _LONGEST_LINE and not style.full:
            text = f"{text[:_LONGEST_LINE]}[... {len(text) - _LONGEST_LINE:,} characters]"
        yield from style.heading(f"{line.label} {text}", "  ")


def _title(row: "ShownRow", world_size: int) -> str:
    name = f"row {row.row}"
    if world_size > 1 and row.global_row is not None:
        name += f" (global {row.global_row})"
    if row.source is None:
        return f"{name}: empty"
    if row.detail:
        return f"{name}: {row.source}, {row.detail.summary}"
    padding = f", {row.padding:,} padding" if row.padding else ""
    return f"{name}: {row.source}, {count(row.inputs, 'input')}, {count(row.targets, 'target')}{padding}"
