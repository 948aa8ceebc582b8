"""The arguments that commands share. A command gets them all from one decorator:

@takes_recipe
def plan(recipe: "Recipe", as_json: Json = False) -> None: ...
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# The recipe keys that have a flag of their own: type, placeholder, help. All others go through --set.
_KEYS: dict[str, tuple[type, str, str]] = {
    "tokenizer": (str, "NAME", "bytes, a Hugging Face name, a file or tiktoken:NAME."),
    "seq_len": (int, "N", "The width of the model's input."),
    "batch_size": (int, "N", "Rows per step, over all ranks."),
    "seed": (int, "N", "Keys the order."),
    "epochs": (int, "N", "The length of the run, in epochs."),
    "steps": (str, "N", "The length of the run, in steps, or forever."),
    "kind": (str, "KIND", "What the records are. Default: detected."),
    "layout": (str, "LAYOUT", "concat, pack, windows or random."),
    "holdout": (float, "FRACTION|N", "How much goes to validation."),
    "limit": (int, "N", "Read only this many records."),
    "on_error": (str, "stop|skip", "What to do with a bad record."),
    "cache_dir": (str, "DIR", "The cache. Default: TOKENLOOM_CACHE, else the user's."),
}


def _option(name: str, kind: Any, flag: str, metavar: str, help: str) -> inspect.Parameter:
    """A keyword parameter that typer turns into an optional flag."""
    annotation = Annotated[kind | None, typer.Option(flag, metavar=metavar, help=help, show_default=False)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def takes_recipe(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Replaces the command's first parameter, a Recipe, by the paths and flags that make one."""

    @functools.wraps(command)
    def run(paths: list[str], field: list[str] | None, setting: list[str] | None, **arguments: Any) -> int | None:
        from tokenloom.cli.recipes import make_recipe

        flags = {key: value for key in _KEYS if (value := arguments.pop(key)) is not None}
        return command(make_recipe(paths, flags, field or [], setting or []), **arguments)

    paths = typer.Argument(metavar="RECIPE|DATA...", help="A recipe, or data files, or a store.", show_default=False)
    own = list(inspect.signature(command).parameters.values())[1:]
    parameters = [
        inspect.Parameter("paths", inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[list[str], paths]),
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own),
        *(_option(key, kind, "--" + key.replace("_", "-"), *texts) for key, (kind, *texts) in _KEYS.items()),
        _option("field", list[str], "--field", "ROLE=SPEC", "Which field is what, such as text=body."),
        _option("setting", list[str], "--set", "KEY=YAML", "Any key, such as sources.web.limit=10."),
    ]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
