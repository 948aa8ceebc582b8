"""Finds the text of the chat template that a source's `template` key names.

A warm start runs this too, so it loads neither jinja2 nor a tokenizer.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.private import public_name
from tokenloom.tokenizer import Definition, define, hub, huggingface
from tokenloom.tokenizer.families import names_code


@dataclass(frozen=True)
class TemplateSource:
    """A chat template's text, before it is compiled."""

    name: str
    """What error messages and notes call it."""
    sources: dict[str, str]
    """The text under "default", and perhaps another under "tool_use". Empty for `template: none`."""


def builtin() -> TemplateSource:
    """The template that ships with tokenloom, for `template: builtin` and for tokenizers that have none."""
    return TemplateSource(
        "the built-in template", {"default": Path(__file__).with_name("builtin.jinja").read_text("utf-8")}
    )


def find_template(template: str | None, definition: Definition, base: Path) -> TemplateSource:
    """Resolves the `template` key: unset, a keyword, a template's text, a file under `base`, or a model's name."""
    if template is None:
        return _model_template(definition) or builtin()
    if template == "builtin":
        return builtin()
    if template == "none":
        return TemplateSource("template: none", {})
    if "{{" in template or "{%" in template:
        return TemplateSource("the recipe's template", {"default": template})
    path = base / Path(template).expanduser()
    if path.is_file() and path.name != "tokenizer.json":
        try:
            text = path.read_text("utf-8-sig")
            found = _texts_by_use(json.loads(text)["chat_template"]) if path.suffix == ".json" else {"default": text}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise TokenloomError(
                f"{path}: no chat template can be read from it ({error}). Give a .jinja file."
            ) from None
        return TemplateSource(f"the template {public_name(template)}", found)
    if path.suffix in (".jinja", ".jinja2", ".j2", ".txt"):
        raise TokenloomError(f"template: there is no file {path}. Check the path.")
    if names_code(template, base) or (choice := _model_template(define(template, base))) is None:
        raise TokenloomError(
            f"template: {template} has no chat template. Name a model that has one, a file, or builtin."
        )
    return choice


def _model_template(definition: Definition) -> TemplateSource | None:
    """The template of a model's tokenizer. None only for a model that is known to have no template."""
    if isinstance(definition, huggingface.PartialDefinition):
        definition = huggingface.from_folder(hub.snapshot(definition.name, need_template=True), definition.name)
    listed = json.loads(definition.files.get("tokenizer_config.json", b"{}")).get("chat_template")
    return TemplateSource(f"the template of {public_name(definition.name)}", _texts_by_use(listed)) if listed else None


def _texts_by_use(templates: str | list[dict[str, str]]) -> dict[str, str]:
    """The "default" and "tool_use" texts in a `chat_template` entry, which is one text or a list of named ones."""
    found = {"default": templates} if isinstance(templates, str) else {t["name"]: t["template"] for t in templates}
    if "default" not in found:
        raise TokenloomError(f"template: none of {', '.join(found)} is the default. Give the file of the one you want.")
    return {name: found[name] for name in ("default", "tool_use") if name in found}
