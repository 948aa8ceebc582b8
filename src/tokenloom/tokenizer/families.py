"""From what a user names to a definition, and from a definition to its family's tokenizer."""

import os
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.tokenizer import byte, hub, huggingface, sentencepiece, tiktoken
from tokenloom.tokenizer.base import Tokenizer
from tokenloom.tokenizer.definition import Definition
from tokenloom.tokenizer.huggingface_tokenizer import HuggingFaceTokenizer

_FAMILIES: dict[str, type[Tokenizer]] = {
    "bytes": byte.ByteTokenizer,
    "huggingface": HuggingFaceTokenizer,
    "sentencepiece": sentencepiece.SentencePieceTokenizer,
    "tiktoken": tiktoken.TiktokenTokenizer,
}
_ACCEPTED_FORMS = (
    'Give "bytes", a Hugging Face name or folder, a tokenizer.json, a SentencePiece .model, "tiktoken:NAME", '
    "or a tokenizer object of tokenizers, transformers, sentencepiece or tiktoken."
)


def define(spec: object, base: Path) -> Definition:
    """The content of the tokenizer that `spec` names or is. A path, relative to `base`, wins over a hub name."""
    if isinstance(spec, Definition):
        return spec
    if isinstance(spec, Tokenizer):
        return spec.definition
    if not isinstance(spec, str | os.PathLike):
        return _from_object(spec)
    if spec == "bytes":
        return byte.DEFINITION
    if isinstance(spec, str) and spec.startswith("tiktoken:"):
        return tiktoken.from_name(spec)
    try:
        return _from_location(spec, base)
    except OSError as error:
        raise TokenloomError(f'The tokenizer "{os.fspath(spec)}" cannot be read: {error}.') from error


def load(definition: Definition) -> Tokenizer:
    """The process's one tokenizer with this content. Its engines are built when they are first needed."""
    if definition.family not in _FAMILIES:
        raise TokenloomError(
            f'The tokenizer "{definition.name}" is of the unknown family "{definition.family}". Upgrade tokenloom.'
        )
    return _FAMILIES[definition.family].shared(definition)


def _from_location(spec: str | os.PathLike[str], base: Path) -> Definition:
    name = os.fspath(spec)
    path = base / os.path.expanduser(name)
    if name and path.is_dir():
        return huggingface.from_folder(path, name)
    if path.is_file():
        if path.suffix in (".model", ".spm"):
            return sentencepiece.from_file(path, name)
        return huggingface.from_file(path, name)
    if isinstance(spec, str) and hub.NAME.fullmatch(name) and path.suffix not in (".json", ".model", ".spm"):
        return huggingface.from_folder(hub.snapshot(name), name)
    raise TokenloomError(f'The tokenizer "{name}" was not found (looked for {path}). {_ACCEPTED_FORMS}')


def _from_object(spec: object) -> Definition:
    # By their attributes, so that no library is imported just to ask.
    if hasattr(spec, "backend_tokenizer"):
        return huggingface.from_transformers(spec)
    if hasattr(spec, "to_str") and hasattr(spec, "encode_batch"):
        return huggingface.from_tokenizers(spec)
    if hasattr(spec, "serialized_model_proto"):
        return sentencepiece.from_processor(spec)
    if hasattr(spec, "_mergeable_ranks"):
        return tiktoken.from_encoding(spec)
    if hasattr(spec, "save_pretrained"):
        raise TokenloomError(
            f"A {type(spec).__name__} has no tokenizers backend, so its ids cannot be reproduced from files. "
            "Give a tokenizer that has one, or the path of its SentencePiece .model."
        )
    raise TokenloomError(f"An object of type {type(spec).__name__} is not a tokenizer. {_ACCEPTED_FORMS}")
