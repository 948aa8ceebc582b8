"""Reads a Hugging Face tokenizer, from files or from an object, into a `Definition`."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.errors import TokenloomError
from tokenloom.tokenizer import hub
from tokenloom.tokenizer.definition import Definition, json_file

# transformers keeps these in its classes, so the files of older models do not name them.
USUAL_SPECIAL_TOKENS = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "<|startoftext|>", "<｜begin▁of▁sentence｜>"),
    "eos_token": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "<｜end▁of▁sentence｜>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "mask_token": ("<mask>", "[MASK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}


class PartialDefinition(Definition):
    """The definition of a Hub model whose chat template could not be fetched. Its ids are right."""


def from_folder(folder: Path | hub.Snapshot, name: str) -> Definition:
    """The tokenizer in a folder of the user's, or of the Hugging Face cache."""
    if isinstance(folder, hub.Snapshot):
        found = from_folder(folder.folder, name)
        return PartialDefinition.of(found.family, name, found.files) if folder.unknown else found
    if not (folder / "tokenizer.json").is_file():
        raise TokenloomError(
            f'The tokenizer "{name}" has no tokenizer.json in {folder}. Give the path of its SentencePiece .model, or '
            "convert it: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )
    return from_file(folder / "tokenizer.json", name)


def from_file(path: Path, name: str) -> Definition:
    """A file named tokenizer.json brings the settings and chat templates beside it. Any other stands alone."""
    content = path.read_bytes()
    if not content[:256].lstrip().startswith(b"{"):
        raise TokenloomError(f"{path}: not a tokenizer.json. A SentencePiece file's name must end in .model.")
    if path.name != "tokenizer.json":
        return _define(name, content, {})
    folder = path.parent
    try:
        config = _read_json(folder / "tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # as transformers does
            config |= _read_json(folder / "special_tokens_map.json")
        paths = {"default": folder / hub.TEMPLATE}
        paths |= {file.stem: file for file in (folder / hub.TEMPLATES).glob("*.jinja")}
        if templates := {key: file.read_text("utf-8") for key, file in paths.items() if os.path.lexists(file)}:
            config["chat_template"] = templates
        config["chat_template"] = config.get("chat_template") or _processor_template(folder)
        return _define(name, content, config)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged_settings(folder, error) from error


def _processor_template(folder: Path) -> Any:
    """Multimodal models keep their template with the processor, where transformers' tokenizers do not look."""
    settings, legacy = (folder / file for file in hub.PROCESSOR_FILES)
    try:
        template = _read_json(settings).get("chat_template")
        if not template and os.path.lexists(legacy):
            template = _read_json(legacy)["chat_template"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged_settings(folder, error) from error
    return template


def _damaged_settings(folder: Path, error: Exception) -> TokenloomError:
    return TokenloomError(
        f"{folder}: the tokenizer's settings or chat templates are damaged or cannot be read ({error}). "
        "Fetch or save them again."
    )


def from_tokenizers(tokenizer: Any) -> Definition:
    return _define("tokenizers.Tokenizer", _serialize(tokenizer), {})


def from_transformers(tokenizer: Any) -> Definition:
    template = tokenizer.chat_template
    if not template and os.path.isdir(tokenizer.name_or_path):
        template = _processor_template(Path(tokenizer.name_or_path))
    config = dict.fromkeys(USUAL_SPECIAL_TOKENS) | tokenizer.special_tokens_map | {"chat_template": template}
    return _define(tokenizer.name_or_path or type(tokenizer).__name__, _serialize(tokenizer.backend_tokenizer), config)


def _serialize(tokenizer: Any) -> bytes:
    try:
        file = msgspec.json.decode(tokenizer.to_str(), type=dict[str, msgspec.Raw])
    except Exception as error:  # tokenizers raises nothing narrower
        raise TokenloomError(f"The tokenizer cannot be saved ({error}). Build it from stock steps only.") from error
    # transformers sets these at each call, which must not change the fingerprint.
    return msgspec.json.encode({**file, "truncation": None, "padding": None})


def _read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A broken link, as in a copy of a cache without its blobs, is an error."""
    return dict(json.loads(path.read_bytes())) if os.path.lexists(path) else {}


def _define(name: str, content: bytes, config: dict[str, Any]) -> Definition:
    """Keeps only special tokens and templates. The other settings hold paths, which must not enter the fingerprint."""
    kept: dict[str, Any] = {}
    extra = config.get("extra_special_tokens")
    for key, value in (config | (extra if isinstance(extra, dict) else {})).items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and (isinstance(token, str) or (token is None and key in USUAL_SPECIAL_TOKENS)):
            kept[key] = token
    if config.get("add_bos_token") is True:
        kept["add_bos_token"] = True
    if added := config.get("added_tokens_decoder"):
        kept["added_tokens_decoder"] = added
    if templates := config.get("chat_template"):
        if isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
        templates = {"default": templates} if isinstance(templates, str) else templates
        kept["chat_template"] = [{"name": key, "template": templates[key]} for key in sorted(templates)]
    return Definition.of("huggingface", name, {"tokenizer.json": content, "tokenizer_config.json": json_file(kept)})
