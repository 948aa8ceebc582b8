"""`tokenloom schema`: the JSON Schema of a recipe."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tokenloom.cli.output import say, say_json

_OUT = typer.Option("-o", "--out", metavar="FILE", help="Write it to this file. Default: stdout.")


def schema(out: Annotated[Path | None, _OUT] = None) -> None:
    """Print the JSON Schema of a recipe, for an editor."""
    from tokenloom.recipe.schema import recipe_schema

    if out is None:
        say_json(recipe_schema())
        return
    out.expanduser().write_text(json.dumps(recipe_schema(), indent=2) + "\n", encoding="utf-8")
    say(f"Wrote {out}. A YAML recipe in its folder uses it with this first line:")
    say(f"# yaml-language-server: $schema={out.name}")
