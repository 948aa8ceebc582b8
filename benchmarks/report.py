"""A suite's results as Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from benchmarks.harness import Result
from benchmarks.suite import Goal, Metric, Suite


def results_table(suite: Suite, results: Sequence[Result]) -> str:
    measured = _measured(results)
    ours, headline = suite.contestants[0].name, suite.metrics[0]
    units = [metric.unit for metric in suite.metrics]
    header = ["Contestant", *units, f"Ratio of {headline.unit}: {ours} / this", "Tokens", "Runs"]
    rows = []
    for result in results:
        name = result.contestant.name
        if name not in measured:
            rows.append([name, "failed", *[""] * (len(header) - 2)])
            continue
        cells = [_with_range(headline, result), *(_number(m, _median(m, result)) for m in suite.metrics[1:])]
        ratio = ""
        if ours in measured and name != ours and _median(headline, result):
            ratio = f"{_median(headline, measured[ours]) / _median(headline, result):.2f}x"
        rows.append([name, *cells, ratio, f"{result.samples[0].tokens:,}", str(len(result.samples))])
    return _table(header, rows)


def goals_table(suite: Suite, results: Sequence[Result]) -> str:
    measured = _measured(results)
    return _table(["Goal", "Must be", "Measured", "Met"], (_goal_row(goal, measured) for goal in suite.goals))


def problems(results: Sequence[Result]) -> list[str]:
    """What makes the figures unfit to quote: failed trials, and contestants that did different work."""
    found = [f"{r.contestant.name} failed: {r.error.splitlines()[-1]}" for r in results if r.error is not None]
    counts: dict[str, set[tuple[str, int]]] = defaultdict(set)
    for result in results:
        counts[result.contestant.work].update((result.contestant.name, sample.tokens) for sample in result.samples)
    for pairs in counts.values():
        if len({tokens for _, tokens in pairs}) > 1:
            found.append("Token counts differ: " + "; ".join(f"{name} {tokens:,}" for name, tokens in sorted(pairs)))
    return found


def _goal_row(goal: Goal, measured: Mapping[str, Result]) -> list[str]:
    unit = "x" if goal.peers else f" {goal.metric.unit}"
    opening = [goal.description, f"{goal.relation} {goal.bound:g}{unit}"]
    if not measured.keys() >= {goal.contestant, *goal.peers}:
        return [*opening, "", "not measured"]
    value = _median(goal.metric, measured[goal.contestant])
    if goal.peers:
        value /= goal.metric.best(_median(goal.metric, measured[peer]) for peer in goal.peers)
    met = value >= goal.bound if goal.relation == "at least" else value <= goal.bound
    shown = f"{value:.2f}" if goal.peers else _number(goal.metric, value)
    return [*opening, shown + unit, "yes" if met else "**no**"]


def _measured(results: Sequence[Result]) -> dict[str, Result]:
    return {result.contestant.name: result for result in results if result.error is None}


def _values(metric: Metric, result: Result) -> list[float]:
    return [metric.value(result.contestant, sample) for sample in result.samples]


def _median(metric: Metric, result: Result) -> float:
    return median(_values(metric, result))


def _number(metric: Metric, value: float) -> str:
    return f"{value:,.{metric.digits}f}"


def _with_range(metric: Metric, result: Result) -> str:
    values = _values(metric, result)
    middle, low, high = (_number(metric, pick(values)) for pick in (median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])
