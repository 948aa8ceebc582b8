"""Lists what is public as lines of text, so that one that has vanished is a line that is missing."""

import dataclasses
import importlib
import inspect
import re
import typing

import typer

import tokenloom as tl
from tokenloom import adapters
from tokenloom.batch.segments import Segment
from tokenloom.batch.shape import FORMATS
from tokenloom.cli import COMMANDS
from tokenloom.kinds.choices.keys import Frozen, MaxLength
from tokenloom.kinds.table import KINDS
from tokenloom.recipe import Crop, Phase, Source
from tokenloom.recipe.input_keys import Tokens
from tokenloom.tokenizer import Tokenizer

_SPECIAL = {"__init__", "__len__", "__iter__", "__getitem__", "__enter__", "__exit__"}
_FOR_ADAPTERS = {"place", "edits"}
_FUNCTIONS = {
    "tokenloom.inspect.find": "Finder",
    "tokenloom.inspect.plan": "make_plan",
    "tokenloom.inspect.report_figures": "make_report",
    "tokenloom.inspect.report_page": "render",
    "tokenloom.tokenizer": "define load",
}


def _function(name, function):
    """A new parameter with a default only adds lines. One without a default changes the first."""
    parameters = inspect.signature(function).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{name}({', '.join(needed)})"
    for place, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name} takes {'*' if p.kind is p.VAR_POSITIONAL else '**'}"
        elif p.default is not p.empty or p.kind is p.KEYWORD_ONLY:
            default = "" if p.default is p.empty else f"={p.default!r}"
            yield f"{name} takes {p.name}{default}" + ("" if p.kind is p.KEYWORD_ONLY else f" at {place}")


def _thing(name, thing):
    if not inspect.isclass(thing):
        yield from _function(name, thing)
        return
    yield name
    for member, value in vars(thing).items():
        if member in _SPECIAL or not (member.startswith("_") or member in _FOR_ADAPTERS):
            yield from _function(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name}.{member}"]


def python():
    yield from (f"tokenloom.{name}" for name in tl.__all__)
    for name in ("Loader", "Batch", "Store", "prepare"):
        yield from _thing(name, getattr(tl, name))
    for name in ("encode", "decode"):
        yield from _function(f"Tokenizer.{name}", getattr(Tokenizer, name))
    yield from (f"Segment.{field.name}" for field in dataclasses.fields(Segment))
    yield from (f"format {name}" for name in FORMATS)
    for module, names in _FUNCTIONS.items():
        for name in names.split():
            yield from _function(f"{module}.{name}", getattr(importlib.import_module(module), name))


def frameworks():
    for name in ("BatchDataset", "DataModule", "check_isolation", "with_loader"):
        yield from _function(f"tokenloom.adapters.{name}", getattr(adapters, name))


def _literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [value for part in typing.get_args(annotation) for value in _literals(part)]


def recipe():
    yield from (f"Source.kind may be {name}" for name in KINDS)
    for model in (tl.Recipe, Source, Tokens, Crop, Phase, MaxLength, Frozen):
        for name, field in model.all_fields().items():
            default = sorted(field.default) if isinstance(field.default, frozenset) else field.default
            yield f"{model.__name__}.{name}"
            if not field.is_required():
                yield f"{model.__name__}.{name} defaults to {default!r}"
            yield from (f"{model.__name__}.{name} may be {value}" for value in _literals(field.annotation))


def commands():
    for name in COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command(name)(getattr(importlib.import_module(f"tokenloom.cli.{name}"), name))
        yield name
        for parameter in typer.main.get_command(app).params:
            flags = [flag for flag in (*parameter.opts, *parameter.secondary_opts) if re.match("-", flag)]
            yield from (f"{name} {flag}" for flag in flags)


PARTS = {part.__name__: part for part in (python, frameworks, recipe, commands)}
