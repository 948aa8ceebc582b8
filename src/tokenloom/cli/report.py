"""`tokenloom report`: the plan, lengths, losses and sample rows as one HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokenloom.cli.failures import tell
from tokenloom.cli.options import Json, takes_recipe
from tokenloom.cli.output import say, say_json, size
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.recipe import Recipe

_OUT = typer.Option("-o", "--out", metavar="FILE", help="The page. Default: report.html, or with --json none.")


@takes_recipe
def report(
    recipe: "Recipe",
    out: Annotated[Path | None, _OUT] = None,
    step: Annotated[int | None, typer.Option(metavar="N", help="Take the rows of this step as the samples.")] = None,
    until: Annotated[
        int | None, typer.Option(metavar="N", help="Count only the steps before this one, of the run as it is.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write one page that shows what the run trains on."""
    from tokenloom.cli.counting import counted
    from tokenloom.inspect.report_figures import make_report
    from tokenloom.inspect.report_page import render

    if out is not None or not as_json:
        out = (out or Path("report.html")).expanduser()
        # Checked before the work. The suffix keeps a mistyped name from overwriting a recipe or data.
        if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
            raise TokenloomError(f"{out}: the report is one HTML file. Give a file name that ends in .html.")
        if not out.parent.is_dir():
            raise TokenloomError(f"{out.parent}: there is no such folder. Make it, or choose another.")
    with counted("counted {:,} rows") as progress:
        figures = make_report(recipe, step=step, until=until, progress=progress)
    written = 0 if out is None else out.write_bytes(render(figures).encode())
    if as_json:
        say_json(figures)
        return
    for warning in figures.plan.warnings:
        tell(f"warning: {warning}")
    say(f"Wrote {out} ({size(written)}).")
