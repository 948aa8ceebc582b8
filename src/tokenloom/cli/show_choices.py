"""The lines that `tokenloom show` prints for one row of kind: choices."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tokenloom.cli.passages import Style

if TYPE_CHECKING:
    from tokenloom.kinds.choices.display import ShownChoices

LEGEND = "The answer is marked with *, and a dropped choice with x."
_MOST_CHOICES, _LONGEST = 12, 300


def choice_lines(row: "ShownChoices", style: Style) -> Iterator[str]:
    import numpy as np

    def line(label: str, text: str) -> Iterator[str]:
        if len(text) > _LONGEST and not style.full:
            text = f"{text[:_LONGEST]}[... {len(text) - _LONGEST:,} characters]"
        return style.heading(f"{label} {text}", "  ")

    yield from style.heading(f"{row.file}:{row.line}  document {row.document}", "  ")
    for name, value in row.state.items():
        if not isinstance(value, str):
            array = np.array(value)
            numbers = [f"{number:.6g}" for number in array.reshape(-1)[: None if style.full else 8].tolist()]
            value = (
                " ".join(numbers) + " ..." * (array.size > len(numbers)) + f" (shape {array.shape})" * (array.ndim > 0)
            )
        yield from line(f"{name}:", value)
    if row.question:
        yield from line("question:", row.question)
    ranked = sorted(range(len(row.choices)), key=lambda at: (not row.choices[at].answer, -(row.choices[at].soft or 0)))
    shown = sorted(ranked[: None if style.full else _MOST_CHOICES])
    for at in shown:
        choice = row.choices[at]
        known = (("soft", choice.soft), ("logit", choice.teacher_logit))
        notes = ", ".join(f"{name} {number:.3g}" for name, number in known if number is not None)
        mark = "*" if choice.answer else "x" if choice.dropped else " "
        yield from line(f"{mark} {at:>2}" + f" ({notes})" * bool(notes), choice.text)
    if more := len(row.choices) - len(shown):
        yield f"  ... and {more:,} more, which --full prints"
    if row.score is not None:
        yield f"  score: {row.score:.6g}"
