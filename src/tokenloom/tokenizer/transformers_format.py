"""Turns a tokenizer into the files that transformers loads. It needs no transformers itself."""

import json
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tokenloom.errors import TokenloomError
from tokenloom.tokenizer import hub
from tokenloom.tokenizer.base import Tokenizer
from tokenloom.tokenizer.definition import Definition, json_file
from tokenloom.tokenizer.huggingface_tokenizer import HuggingFaceTokenizer
from tokenloom.tokenizer.pipeline import AddedToken


class NotWritable(TokenloomError):
    """The error for a run whose tokenizer or template cannot be given to transformers."""


def as_huggingface(tokenizer: Tokenizer) -> HuggingFaceTokenizer:
    """The tokenizer with the same ids that a tokenizer.json defines. Raises NotWritable if there is none."""
    if tokenizer.definition.family == "bytes":
        tokenizer = HuggingFaceTokenizer.shared(_bytes_definition(tokenizer))
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        raise NotWritable(
            f'The tokenizer "{tokenizer.definition.name}" has no tokenizer.json, and a converted one might give other '
            "ids. Set tokenizer to a Hugging Face name, or to a folder that has that file."
        )
    return tokenizer


def _bytes_definition(tokenizer: Tokenizer) -> Definition:
    """`bytes` as a byte-level BPE without merges."""
    ((bos, bos_id),) = tokenizer.control_tokens.items()
    # A byte-level vocabulary spells a visible byte as itself, and the others as the characters from U+0100 on.
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    vocab = {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(bos_id)}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    start = {"SpecialToken": {"id": bos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    file = {
        "version": "1.0",
        "added_tokens": [AddedToken(bos_id, bos, special=True)],
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, start, second],
            "special_tokens": {bos: {"id": bos, "ids": [bos_id], "tokens": [bos]}},
        },
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab | {bos: bos_id}, "merges": []},
    }
    files = {"tokenizer.json": msgspec.json.encode(file), "tokenizer_config.json": json_file({"bos_token": bos})}
    return Definition.of("huggingface", tokenizer.definition.name, files)


def own_templates(tokenizer: HuggingFaceTokenizer) -> dict[str, str]:
    """The chat templates that came with the tokenizer, by name."""
    config = json.loads(tokenizer.definition.files["tokenizer_config.json"])
    return {entry["name"]: entry["template"] for entry in config.get("chat_template", ())}


def to_files(
    tokenizer: HuggingFaceTokenizer,
    templates: Mapping[str, str],
    settings: Mapping[str, Any],
    more_tokens: Sequence[AddedToken] = (),
    start: tuple[int, ...] | None = None,
) -> dict[str, str]:
    """The text of each file, by its path in the folder.

    `settings` replace those of the tokenizer, and `start` the ids that it puts before a text.
    """
    added = [*tokenizer.added_tokens(), *more_tokens]
    own = json.loads(tokenizer.definition.files["tokenizer_config.json"])
    config = {
        # A model's own class would build the steps anew, and some then split text differently. This one reads the file.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **{key: value for key, value in own.items() if key.endswith("_token")},
        **tokenizer.named_tokens,
        **settings,
        "added_tokens_decoder": {
            str(token.id): {key: value for key, value in msgspec.structs.asdict(token).items() if key != "id"}
            for token in added
        },
    }
    steps = tokenizer.to_json(added).decode()
    if start is not None:
        steps = _starting_with(steps, start, tokenizer.wrap[1])
        config.pop("add_bos_token", None)
    files = {
        "tokenizer.json": steps,
        "tokenizer_config.json": json.dumps(config, indent=2, ensure_ascii=False) + "\n",
    }
    for name, text in templates.items():
        path = hub.TEMPLATE if name == "default" else f"{hub.TEMPLATES}/{name}.jinja"
        if Path(path).stem != name and name != "default":
            raise NotWritable(f"The chat template {name!r:.80} has a name that no file can have. Rename it.")
        files[path] = text
    return files


def _starting_with(file: str, before: tuple[int, ...], after: tuple[int, ...]) -> str:
    """The tokenizer.json, changed to put these ids around a text."""
    from tokenizers import Tokenizer as Backend
    from tokenizers.processors import TemplateProcessing

    backend = Backend.from_str(file)
    # The template's syntax cannot spell every token, so each goes by its number.
    tokens = [{"id": f"t{one}", "ids": [one], "tokens": [backend.id_to_token(one)]} for one in {*before, *after}]
    first, second = ([*(f"t{one}" for one in before), text, *(f"t{one}" for one in after)] for text in ("$A", "$B"))
    backend.post_processor = TemplateProcessing(single=first, pair=first + second, special_tokens=tokens)
    return str(backend.to_str())


def write_files(files: Mapping[str, str], folder: Path) -> None:
    """Replaces each file in one step, so several ranks may write to one folder."""
    try:
        for name, text in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            try:
                draft.write_bytes(text.encode())
                os.replace(draft, path)
            finally:
                draft.unlink(missing_ok=True)
        # transformers would prefer an earlier tokenizer's tool_use template to the new default.
        for path in (folder / hub.TEMPLATES).glob("*.jinja") if hub.TEMPLATE in files else ():
            if f"{hub.TEMPLATES}/{path.name}" not in files:
                path.unlink(missing_ok=True)
    except OSError as error:
        raise TokenloomError(f"{folder}: cannot write the tokenizer ({error}). Choose another folder.") from None
