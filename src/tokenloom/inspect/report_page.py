"""Renders a report as one HTML page. It has no script, and its content security policy allows only its own style."""

import base64
import hashlib
import itertools
from collections.abc import Iterator
from importlib import resources

from tokenloom.inspect import report_charts as charts
from tokenloom.inspect.markup import Content, Markup, tag
from tokenloom.inspect.plan_figures import Plan, RemovedExample
from tokenloom.inspect.plan_removals import in_words, score_in_words
from tokenloom.inspect.report_charts import percent, short
from tokenloom.inspect.report_figures import Report, SampleRow
from tokenloom.inspect.show import ShownSegment
from tokenloom.kinds.display import RowDetail
from tokenloom.kinds.table import kind_of_batches
from tokenloom.sources.repeats import MANY_PASSES

_COLOURS = 9
# A passage of over _LONG characters keeps only its head and its tail. Segments after the first few are folded away.
_HEAD = 400
_TAIL = 200
_LONG = 700
_OPEN_SEGMENTS = 4


def render(report: Report) -> str:
    plan = report.plan
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    checksum = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{checksum}'; base-uri 'none'; form-action 'none'"
    ranked = sorted(plan.run.sources, key=lambda name: -plan.run.sources[name].share_reached)
    colours = {name: f"c{min(number, _COLOURS)}" for number, name in enumerate(ranked)}
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", "", f"{report.title}: tokenloom report"),
        tag("style", "", Markup(style)),
    ]
    body = [
        _summary(report),
        tag("div", "beside", _mix(plan, colours), _passes(plan, colours)),
        _lengths(report, colours),
        _losses(report, colours),
        _removals(plan, colours),
        _samples(report, colours),
    ]
    return f"<!doctype html>\n{tag('html', '', tag('head', '', head), tag('body', '', body), lang='en')}\n"


def _has_tokens(plan: Plan) -> bool:
    return bool(kind_of_batches(plan.kind).shape().sides)


def _section(title: str, lead: str, *content: Content) -> Markup:
    return tag("section", "", tag("h2", "", title), tag("p", "lead", lead), content)


def _source(name: str, colours: dict[str, str]) -> Markup:
    return tag("span", "source", tag("i", colours.get(name, f"c{_COLOURS}")), tag("bdi", "", name))


def _table(columns: dict[str, str], rows: list[list[Content]]) -> Markup:
    """Builds a table. `columns` maps each heading to the CSS class of its cells."""
    head = tag("tr", "", (tag("th", classes, title) for title, classes in columns.items()))
    lines = (tag("tr", "", (tag("td", *cell) for cell in zip(columns.values(), row, strict=True))) for row in rows)
    return tag("div", "scroll", tag("table", "", tag("thead", "", head), tag("tbody", "", lines)))


def _summary(report: Report) -> Markup:
    plan = report.plan
    served = report.plan.run.served
    rows = kind_of_batches(plan.kind).display.rows
    shapes = []
    for seq_len, phases in itertools.groupby(plan.phases, lambda phase: phase.seq_len):
        sizes = itertools.groupby(size for phase in phases for size in phase.batch_sizes)
        shapes.append(f"{' to '.join(f'{size:,}' for size, _ in sizes)} {rows(seq_len)}")
    lead = f"Batches of {', then '.join(shapes)}"
    of_run = (
        "" if plan.steps == plan.run_steps else f" of {f'{plan.run_steps:,}' if plan.run_steps else 'an endless run'}"
    )
    skipped = f" ({plan.skipped_steps:,} skipped)" if plan.skipped_steps else ""
    figures = {
        f"steps{of_run}{skipped}": f"{plan.steps:,}",
        "rows": short(served.rows - plan.run.empty_rows),
    }
    if _has_tokens(plan):
        figures["targets"] = short(served.targets)
        figures["of positions carry loss"] = percent(served.targets / max(1, served.positions))
        figures["of positions are padding"] = percent(served.padding / max(1, served.positions))
    return tag(
        "header",
        "",
        tag("h1", "", report.title),
        tag("p", "lead", lead, report.tokenizer and f", tokenizer {report.tokenizer}", "."),
        tag("div", "figures", (tag("div", "", tag("b", "", value), label) for label, value in figures.items())),
        tag("ul", "warnings", (tag("li", "", text) for text in plan.warnings)) if plan.warnings else None,
    )


def _mix(plan: Plan, colours: dict[str, str]) -> Markup:
    lead = f"Each source's share of the {plan.share_of}, counted in {len(plan.timeline):,} periods."
    legend = tag("p", "legend", (_source(name, colours) for name in colours))
    return _section("The mix over the run", lead, charts.mix(plan, colours), legend)


def _passes(plan: Plan, colours: dict[str, str]) -> Markup:
    unit = "tokens" if _has_tokens(plan) else "documents"
    most = max(1.0, *(part.passes for part in plan.run.sources.values())) * 1.02
    rows = []
    for name, colour in colours.items():
        part = plan.run.sources[name]
        passes = tag("span", "many" if part.passes > MANY_PASSES else "", f"{part.passes:,.2f}")
        row: list[Content] = [_source(name, colours), short(getattr(plan.sources[name].splits["train"], unit))]
        rows.append([*row, percent(part.share_reached), passes, charts.bar(part.passes / most, colour, 1 / most)])
    columns = {"source": "", unit: "number", "share": "number", "passes": "number", "": "wide"}
    steps = "the whole run" if plan.steps == plan.run_steps else "these steps"
    return _section("Passes per source", f"Over {steps}. The line is one pass.", _table(columns, rows))


def _lengths(report: Report, colours: dict[str, str]) -> Markup | None:
    if not report.lengths:
        return None
    fits = [one.fits for lengths in report.lengths.values() for one in lengths.limits]
    low = min(min(fits) // 2, *(lengths.edges[0] for lengths in report.lengths.values()))
    high = max(max(fits) * 2, *(lengths.edges[-1] for lengths in report.lengths.values()))
    figures = []
    for name in filter(report.lengths.__contains__, colours):
        lengths = report.lengths[name]
        count = sum(lengths.counts)
        facts = f"{count:,} {lengths.of}: mean {lengths.mean:,.0f}, longest {lengths.longest:,}"
        overs = []
        for one in lengths.limits:
            over = f"{one.too_long:,} ({percent(one.too_long / count)})" if one.too_long else "None"
            limit = f"{lengths.limit_key} {one.limit:,}" if lengths.later else lengths.limit_key
            overs.append(tag("div", "", f"{over} over {limit}"))
        source = report.plan.sources[name]
        objective = source.objective and f", objective {source.objective['name']}"
        title = tag("h3", "", _source(name, colours), tag("small", "", source.layout, objective))
        chart = charts.histogram(lengths, colours[name], low, high)
        figures.append(tag("figure", "", title, chart, tag("figcaption", "", facts, overs)))
    lead = "In tokens, on a logarithmic axis. What lies right of the line does not fit in one row."
    return _section("Lengths", lead, tag("div", "multiples", figures))


def _losses(report: Report, colours: dict[str, str]) -> Markup:
    rows: list[list[Content]] = []
    order = {name: number for number, name in enumerate(colours)}
    previous_source = None
    for loss in sorted(report.losses, key=lambda loss: order.get(loss.source, len(order))):
        part = loss.amount / loss.total
        colour = colours.get(loss.source, f"c{_COLOURS}")
        source = _source(loss.source, colours) if loss.source != previous_source else None
        previous_source = loss.source
        total = f"{loss.total:,} {loss.unit}"
        rows.append([source, loss.cause, f"{loss.amount:,}", total, percent(part), charts.bar(part, colour)])
    if empty := report.plan.run.empty_rows:
        every = report.plan.run.served.rows
        cells = "Empty rows that end an epoch", f"{empty:,}", f"{every:,} rows", percent(empty / every)
        rows.append(["(all)", *cells, charts.bar(empty / every, f"c{_COLOURS}")])
    columns = {"source": "", "cause": "", "amount": "number", "of": "dim", "part": "number", "": "wide"}
    lead = "From the raw files to the batches: what is left out, and which positions carry no loss."
    return _section("Where tokens were lost", lead, _table(columns, rows) if rows else tag("p", "", "Nowhere."))


def _removals(plan: Plan, colours: dict[str, str]) -> Markup | None:
    if not plan.removals:
        return None
    articles = []
    for removed in plan.removals:
        facts = tag("small", "", in_words(removed))
        title = tag("h3", "", _source(removed.source, colours), facts)
        articles.append(tag("article", "", title, map(_removed_example, removed.examples)))
    lead = "In the order in which they act. Each example quotes a removed document, and what it matched."
    return _section("What selections removed", lead, articles)


def _removed_example(example: RemovedExample) -> Markup:
    why = example.why and tag("small", "", example.why)
    place = tag("p", "place", "removed: ", tag("bdi", "", f"{example.file}:{example.line}"), why)
    sides = [tag("div", "segment", place, tag("div", "text", example.text))]
    if example.other_file is not None:
        score = None if example.score is None else tag("small", "", score_in_words(example.score))
        place = tag("p", "place", "matches: ", tag("bdi", "", f"{example.other_file}:{example.other_line}"), score)
        sides.append(tag("div", "segment", place, tag("div", "text", example.other_text)))
    return tag("div", "segments", sides)


def _samples(report: Report, colours: dict[str, str]) -> Markup:
    trained = kind_of_batches(report.plan.kind).display.target
    legend = tag("p", "legend", tag("span", "text", tag("mark", "", trained)), tag("span", "text", "not " + trained))
    rows = [_sample(sample, colours) for sample in report.samples]
    return _section(
        "Sample rows", "As the model gets them, each with the file and line that it came from.", legend, rows
    )


def _sample(sample: SampleRow, colours: dict[str, str]) -> Markup:
    row = sample.row
    facts = f"step {sample.step:,}, row {sample.row.row:,}"
    if row.detail:
        content: Content = _detail(row.detail)
    else:
        facts += f": {row.inputs:,} inputs, {row.targets:,} targets, {row.padding:,} padding"
        segments = list(map(_segment, row.segments))
        folded = segments[_OPEN_SEGMENTS:]
        more = (
            tag("details", "", tag("summary", "", f"{len(folded):,} more"), tag("div", "segments", folded))
            if folded
            else None
        )
        content = [charts.mask(row), tag("div", "segments", segments[:_OPEN_SEGMENTS]), more]
    return tag("article", "", tag("h3", "", _source(row.source or "", colours), tag("small", "", facts)), content)


def _detail(detail: RowDetail) -> Markup:
    tags = {"target": "mark", "dropped": "del", None: "span"}
    lines = [[f"{line.label} ", tag(tags[line.mark], "", _shortened(line.text)), "\n"] for line in detail.lines(True)]
    return tag("div", "segment", tag("p", "place", f"{detail.file}:{detail.line}"), tag("div", "text", lines))


def _segment(segment: ShownSegment) -> Markup:
    place = "synthetic ids" if segment.file is None else f"{segment.file}:{segment.line}"
    kept = [(" ", tag("bdi", "", f"{name}: {value!r:.60}")) for name, value in segment.columns.items()]
    where = tag("p", "place", segment.side and f"{segment.side}: ", tag("bdi", "", place), kept)
    passages = (
        tag("mark" if passage.trained else "span", "", _shortened(passage.text)) for passage in segment.passages
    )
    answers = tag("p", "place", "targets:", [(" ", tag("bdi", "", text)) for text in segment.answers])
    return tag("div", "segment", where, tag("div", "text", passages), answers if segment.answers else None)


def _shortened(text: str) -> Iterator[str]:
    if len(text) > _LONG:
        yield text[:_HEAD]
        yield tag("em", "", f"{len(text) - _HEAD - _TAIL:,} more characters")
    yield text[-_TAIL:] if len(text) > _LONG else text
