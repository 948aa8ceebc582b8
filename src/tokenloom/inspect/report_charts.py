"""The report's charts, as SVG. Colours are classes of report.css: `c0` to `c8` for sources, and `c9` for the rest."""

import itertools
import math

from tokenloom.inspect.markup import Markup, tag
from tokenloom.inspect.plan_figures import Plan
from tokenloom.inspect.report_figures import Lengths
from tokenloom.inspect.show import ShownRow


def short(number: float) -> str:
    """Formats a number with at most three digits: 999, 1.2k, 35M."""
    for letter in ("", "k", "M", "B", "T", "P"):
        if number < 999.5:
            return f"{number:.3g}{letter}"
        number /= 1000
    return f"{number:.3g}E"


def percent(part: float) -> str:
    """Formats a fraction, never rounding it to 0% or to 100%."""
    if 0 < part < 0.001:
        return "<0.1%"
    if 0.999 < part < 1:
        return ">99.9%"
    return f"{part:.1%}"


def _svg(width: int, height: int, label: str, parts: list[Markup]) -> Markup:
    return tag("svg", "chart", parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=label)


def _text(text: str, x: float, y: float, anchor: str = "middle", classes: str = "") -> Markup:
    return tag("text", classes, text, x=x, y=y, text_anchor=anchor)


def _line(classes: str, x1: float, y1: float, x2: float, y2: float) -> Markup:
    return tag("line", classes, x1=x1, y1=y1, x2=x2, y2=y2)


def _ticks(end: float, most: int) -> list[float]:
    """Axis ticks at round whole numbers from 0 to `end`, with at most `most` intervals."""
    power = 10 ** max(0, math.floor(math.log10(max(end / most, 1))))
    gap = next(power * factor for factor in (1, 2, 5, 10) if end / (power * factor) <= most)
    return [gap * number for number in range(int(end // gap) + 1)]


def histogram(lengths: Lengths, colour: str, low: int, high: int) -> Markup:
    """Draws the lengths from `low` to `high` on a logarithmic axis, with a line at each limit."""
    left = 38
    right = 332
    top = 22
    bottom = 124

    def x(length: int) -> float:
        return left + (right - left) * math.log((length + 0.5) / (low + 0.5)) / math.log((high + 0.5) / (low + 0.5))

    tallest = max(lengths.counts)
    parts = []
    for tick in _ticks(tallest, 3):
        y = bottom - (bottom - top) * tick / tallest
        parts += [_line("grid", left, y, right, y), _text(short(tick), left - 6, y + 4, "end")]
    for (start, stop), count in zip(itertools.pairwise(lengths.edges), lengths.counts, strict=True):
        if count:
            height = max(1.0, (bottom - top) * count / tallest)
            width = max(1.0, x(stop) - x(start) - 0.8)
            title = tag("title", "", f"{start + 1:,} to {stop:,} tokens: {count:,}")
            classes = f"{colour} faint" if stop > lengths.fits else colour
            parts.append(tag("rect", classes, title, x=x(start), y=bottom - height, width=width, height=height))
    ticks = [10**power for power in range(19) if low <= 10**power <= high]
    if len(ticks) < 3:
        ticks = sorted(n * 10**power for power in range(19) for n in (1, 2, 5) if low <= n * 10**power <= high)
    for tick in ticks[:: -(-len(ticks) // 8) or 1]:
        parts += [_line("axis", x(tick), bottom, x(tick), bottom + 4), _text(short(tick), x(tick), bottom + 16)]
    parts.append(_line("axis", left, bottom, right, bottom))
    limits = sorted(lengths.limits, key=lambda one: one.fits)
    parts += [_line("mark", x(one.fits), top - 6, x(one.fits), bottom) for one in limits]
    at = (x(limits[0].fits) + x(limits[-1].fits)) / 2
    label = f"{lengths.limit_key} {' | '.join(f'{one.limit:,}' for one in limits)}"
    reach = max(50, 3.2 * len(label))
    anchor = "end" if at > right - reach else "start" if at < left + reach else "middle"
    parts.append(_text(label, at, top - 10, anchor, "strong"))
    return _svg(340, 146, f"Lengths in tokens against {label}", parts)


def mix(plan: Plan, colours: dict[str, str]) -> Markup:
    """Each source's share of each period, stacked. A period with nothing but skipped steps is blank."""
    left = 44
    right = 668
    top = 22
    bottom = 222

    def x(step: float) -> float:
        return left + (right - left) * step / plan.steps

    parts = []
    floors = [0.0] * len(plan.timeline)
    for name, colour in colours.items():
        roofs = [
            floor + period.sources[name].share_reached for floor, period in zip(floors, plan.timeline, strict=True)
        ]
        upper, lower = (
            [
                f"{x(step):.1f},{bottom - (bottom - top) * share:.1f}"
                for period, share in zip(plan.timeline, shares, strict=True)
                for step in (period.first_step, period.end_step)
            ]
            for shares in (roofs, floors)
        )
        title = tag("title", "", f"{name}: {percent(plan.run.sources[name].share_reached)} of the run")
        parts.append(tag("polygon", colour, title, points=" ".join(upper + lower[::-1])))
        floors = roofs
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = bottom - (bottom - top) * share
        parts += [_line("over", left, y, right, y), _text(f"{share:.0%}", left - 6, y + 4, "end")]
    for tick in _ticks(plan.steps, 7):
        label = f"{tick:,}" if plan.steps < 10**6 else short(tick)
        parts += [_line("axis", x(tick), bottom, x(tick), bottom + 4), _text(label, x(tick), bottom + 17)]
    parts.append(_text("step", (left + right) / 2, bottom + 34))
    marks = [(phase.first_step, f"phase at {phase.first_step:,}") for phase in plan.phases[1:]]
    marks += [(step, f"epoch {n}") for n, step in enumerate(itertools.accumulate(plan.epoch_steps[:-1]), 1)]
    label_end = -math.inf
    for step, label in marks if len(marks) <= 40 else ():
        parts.append(_line("mark", x(step), top - 6, x(step), bottom))
        # A label that would touch the last one is cut to its number, and is left out if that would too.
        for text in (label, label.split()[-1]):
            middle = min(max(x(step), label_end + 3.5 * len(text)), 690 - 3.5 * len(text))
            if label_end <= middle - 3.5 * len(text) + 0.01 <= x(step):
                parts.append(_text(text, middle, top - 10, "middle", "strong"))
                label_end = middle + 3.5 * len(text)
                break
    return _svg(690, 262, f"The share of each source in the {plan.share_of} over the run", parts)


def bar(part: float, colour: str, mark: float | None = None) -> Markup:
    """Draws a bar that fills the fraction `part` of a table cell, with a line at the fraction `mark`."""
    parts = [tag("rect", "track", width="100%", height="100%")]
    visible = max(part, 0.005) if part > 0 else part
    parts.append(tag("rect", colour, width=f"{visible:.2%}", height="100%"))
    if mark is not None:
        parts.append(tag("line", "tick", x1=f"{mark:.2%}", x2=f"{mark:.2%}", y1=-3, y2=13))
    return tag("svg", "bar", parts, aria_hidden="true")


def mask(row: ShownRow) -> Markup:
    """Draws a row's loss mask: trained, untrained and padding, with a gap between segments."""
    width = row.inputs + row.padding
    at = 0
    parts = [tag("rect", "track", width="100%", height="100%")]
    for segment in row.segments:
        start = at
        end = at + segment.count + segment.added
        for passage in segment.passages:
            size = min(len(passage.ids), end - at)
            classes = "trained" if passage.trained else "untrained"
            parts.append(tag("rect", classes, x=f"{at / width:.3%}", width=f"{size / width:.3%}", height="100%"))
            at += size
        at += segment.padding
        if start:
            parts.append(tag("line", "gap", x1=f"{start / width:.3%}", x2=f"{start / width:.3%}", y1=0, y2="100%"))
    return tag("svg", "bar mask", parts, role="img", aria_label="The row's loss mask")
