"""`tokenloom plan`: prints what a run will train on, in 80 columns."""

import textwrap
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.cells import cell_len, set_cell_size

from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import count, one_line, say, say_json, say_table

if TYPE_CHECKING:
    from tokenloom.inspect.plan_figures import Counts, Ledger, Period, PhasePlan, Plan, Removed
    from tokenloom.recipe import Recipe

_WIDTH = 80
_NAME_WIDTH = 16
_MOST_PERIODS = 10_000
_MOST_VALUES = 30
_VALUE_WIDTH = 32
_EXAMPLES = 2


@takes_recipe
def plan(
    recipe: "Recipe",
    periods: Annotated[
        int, typer.Option(metavar="N", min=0, max=_MOST_PERIODS, help="Also count the run in about N equal periods.")
    ] = 0,
    until: Annotated[
        int | None, typer.Option(metavar="N", help="Count only the steps before this one, of the run as it is.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Count the targets for each value of this kept column.")
    ] = None,
    examples: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, max=1000, help="Examples of each removal. Default: 2, or with --by none."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Count what the run will train on, before it starts."""
    from tokenloom.cli.counting import counted
    from tokenloom.inspect.plan import make_plan

    if examples is None:
        examples = _EXAMPLES if by is None else 0
    with counted("counted {:,} rows") as progress:
        result = make_plan(recipe, periods=periods, until=until, by=by, examples=examples, progress=progress)
    if as_json:
        say_json(result)
        return
    _say_summary(result)
    _say_data(result)
    for phase in result.phases:
        _say_phase(result, phase)
    if len(result.phases) > 1:
        _say_period(result, "The whole run" if result.steps == result.run_steps else "All these steps", result.run)
    for period in result.timeline:
        _say_period(result, _steps(period), period)
    _say_left_out(result)
    for removed in result.removals:
        _say_removed(removed)
    if result.ledger is not None:
        _say_ledger(result, result.ledger)
    if result.warnings:
        say()
    for warning in result.warnings:
        _say_wrapped(f"warning: {warning}")


def _say_wrapped(text: str, indent: str = "") -> None:
    hanging = indent + "  "
    for line in textwrap.wrap(
        one_line(text), _WIDTH, initial_indent=indent, subsequent_indent=hanging, break_on_hyphens=False
    ):
        say(line)


def _number(value: int) -> str:
    """Formats a count in at most 11 characters, exactly if it is below a billion."""
    for power, letter in ((18, "E"), (15, "P"), (12, "T"), (9, "B")):
        if value >= 10**power:
            return f"{value / 10**power:.3f}{letter}"
    return f"{value:,}"


def _name(name: str, width: int = _NAME_WIDTH) -> str:
    """Shortens a name to its column, keeping both ends."""
    name = one_line(name)
    half = width // 2 - 1
    return name if len(name) <= width else f"{name[:half]}..{name[-half:]}"


def _share(share: float) -> str:
    return f"{share:.4%}" if 0 < share < 0.0001 else f"{share:.2%}"


def _padding(counts: "Counts") -> str:
    return f"{counts.padding / max(1, counts.positions):.2%}"


def _steps(period: "Period") -> str:
    return f"Steps {period.first_step:,} to {period.end_step - 1:,}"


def _say_summary(plan: "Plan") -> None:
    served = plan.run.served
    skipped = f" ({plan.skipped_steps:,} skipped)" if plan.skipped_steps else ""
    steps = count(plan.steps, "step")
    if plan.steps != plan.run_steps:
        steps = f"The first {steps} of {'an endless run' if plan.run_steps is None else f'{plan.run_steps:,}'}"
    _say_wrapped(
        f"{steps}{skipped}, {count(served.targets, 'target')}, {_padding(served)} padding. "
        f"Shares count {plan.share_of}."
    )


def _say_data(plan: "Plan") -> None:
    rows = [["source", "split", "layout", "documents", "tokens", "bytes/token"]]
    for name, source in plan.sources.items():
        for split, size in source.splits.items():
            layout = source.layout if source.layout and split == "train" else ""
            ratio = "-" if size.bytes_per_token is None else f"{size.bytes_per_token:.2f}"
            rows.append([_name(name), split, layout, _number(size.documents), _number(size.tokens), ratio])
    say()
    say("Data")
    say_table(rows, "<<<>>>", "  ")
    for name, source in plan.sources.items():
        if source.objective:
            settings = (
                f"{key} {value}" for key, value in source.objective.items() if key != "name" and value is not None
            )
            _say_wrapped(f"{name} has objective {source.objective['name']}: {', '.join(settings)}", "  ")


def _say_phase(plan: "Plan", phase: "PhasePlan") -> None:
    from tokenloom.kinds.table import kind_of_batches

    notes = []
    if phase.pool_asked and any(part.share_asked is not None for part in phase.sources.values()):
        notes.append(f"The pool is asked for {_share(phase.pool_asked)} and reaches {_share(phase.pool_reached)}.")
    if plan.epoch_steps:
        fewest = min(plan.epoch_steps)
        most = max(plan.epoch_steps)
        steps = f"{fewest:,} to {count(most, 'step')}" if fewest < most else count(most, "step")
        notes.append(f"{count(len(plan.epoch_steps), 'epoch')} of {steps}.")
    elif phase.steps_per_epoch is not None:
        notes.append(f"An epoch takes about {phase.steps_per_epoch:,.1f} steps.")
    ends = {"batch_size": f", it ends at {phase.batch_size:,}" if phase.batch_sizes[1] != phase.batch_size else ""}
    ends["shares"] = "".join(
        f", {name} from {_share(old)} to {_share(new)}" for name, (old, new) in phase.shares_moved.items()
    )
    for what, length in phase.ramp.items():
        notes.append(f"The ramp of {what} takes {count(length, 'step')}{ends[what].replace(',', ':', 1)}.")
    for name, left in phase.new_passes.items():
        notes.append(f"{name} starts a new pass, which leaves {_share(left)} of the last one unserved.")
    sizes = " to ".join(f"{rows:,}" for rows in dict.fromkeys(phase.batch_sizes))
    size = kind_of_batches(plan.kind).display.batch_size(sizes, phase.seq_len)
    _say_period(plan, f"{_steps(phase)}, in batches of {size}", phase)
    for note in notes:
        _say_wrapped(note, "  ")


def _say_period(plan: "Plan", title: str, period: "Period") -> None:
    rows = [["source", "rows", "targets", "asked", "reached", "passes", "padding"]]
    for name, part in period.sources.items():
        asked = "pool" if plan.sources[name].pooled else "-"
        if part.share_asked is not None:
            asked = _share(part.share_asked)
        passes = f"{part.passes:.2f}" if part.passes < 1000 else f"{part.passes:.1e}"
        sizes = _number(part.served.rows), _number(part.served.targets)
        rows.append([_name(name), *sizes, asked, _share(part.share_reached), passes, _padding(part.served)])
    if period.empty_rows:
        rows.append(["(empty rows)", _number(period.empty_rows), "0", "", "", "", _share(1)])
    if len(rows) > 2:
        served = period.served
        rows.append(["(all)", _number(served.rows), _number(served.targets), "", "", "", _padding(served)])
    say()
    say(title)
    say_table(rows, "<>>>>>>", "  ")


def _say_left_out(plan: "Plan") -> None:
    lines = []
    preparing: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for name, source in plan.sources.items():
        preparing[source.group_of or name].update(source.preparing)
    for name, source in plan.sources.items():
        counts_of_store = preparing.pop(whole := source.group_of or name, Counter())
        # These counts describe records that are kept whole.
        not_losses = ("records", "read from", "with", "unlabelled")
        if lost := {what: n for what, n in counts_of_store.items() if n and not what.startswith(not_losses)}:
            lines.append(f"{whole}, when preparing: {_listed({'records': counts_of_store['records']} | lost)}")
        if source.cut_per_pass:
            lines.append(f"{name}, in each pass: {_listed(source.cut_per_pass)}")
        if (part := plan.run.sources.get(name)) and part.served.cropped_rows:
            tokens = count(part.served.cropped_tokens, "token")
            rows = count(part.served.cropped_rows, "row")
            lines.append(f"{name}, by crop: {tokens} off {rows}")
        if source.blanked_inputs or source.blanked_targets:
            inputs = count(source.blanked_inputs, "input")
            lines.append(f"{name}, blanked by exclude: {inputs} and {count(source.blanked_targets, 'target')}")
        for key, counts in (("drop_last", source.drop_last), ("skip_steps", source.skip_steps)):
            if counts.rows:
                lines.append(f"{name}, by {key}: {count(counts.rows, 'row')} with {count(counts.targets, 'target')}")
    say()
    say("Cut or left out" if lines else "Cut or left out: nothing")
    for line in lines:
        _say_wrapped(line, "  ")


def _say_removed(removed: "Removed") -> None:
    from tokenloom.inspect.plan_removals import in_words, score_in_words

    say()
    _say_wrapped(f"Removed from {removed.source} by {in_words(removed)}")
    for example in removed.examples:
        _say_wrapped(f"{example.file}:{example.line}{f'  {example.why}' if example.why else ''}", "  ")
        _say_quoted(example.text)
        if example.other_file is not None:
            score = "" if example.score is None else f", {score_in_words(example.score)}"
            _say_wrapped(f"matches {example.other_file}:{example.other_line}{score}", "    ")
            _say_quoted(example.other_text or "")


def _say_quoted(text: str) -> None:
    """Prints the start of a user's text on one line."""
    line = "    | " + one_line(text.replace("\\", "\\\\"))
    if text:
        say(line if cell_len(line) <= _WIDTH else set_cell_size(line, _WIDTH - 3) + "...")


def _say_ledger(plan: "Plan", ledger: "Ledger") -> None:
    total = max(1, plan.run.served.targets)
    rows = [[_name(ledger.column, _VALUE_WIDTH), "source", "targets", "part"]]

    def add(label: str, sources: dict[str, int]) -> None:
        """A line for all the sources, and under it one for each if there are several."""
        lines = [(_name(name), targets) for name, targets in sources.items()]
        if len(lines) > 1:
            lines.insert(0, ("(all)", sum(sources.values())))
        for number, (source, targets) in enumerate(lines):
            rows.append(["" if number else label, source, f"{targets:,}", _share(targets / total)])

    # Null is always shown, since it stands for data of unknown origin.
    values = [line for line in ledger.values if line.value is not None]
    for line in values[:_MOST_VALUES]:
        add(_name(line.value or '""', _VALUE_WIDTH), line.sources)
    others: Counter[str] = Counter()
    for line in values[_MOST_VALUES:]:
        others.update(line.sources)
    if others:
        add(f"({count(len(values) - _MOST_VALUES, 'other value')})", others)
    for line in ledger.values:
        if line.value is None:
            add("(null)", line.sources)
    if ledger.without_column:
        add("(no such column)", ledger.without_column)
    rows.append(["(all)", "", f"{plan.run.served.targets:,}", _share(plan.run.served.targets / total)])
    say()
    _say_wrapped(f"Targets before step {plan.steps:,}, by {ledger.column}")
    say_table(rows, "<<>>", "  ")
    if others:
        say("  --json lists every value.")


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{number:,} {what.replace('_', ' ')}" for what, number in counts.items())
