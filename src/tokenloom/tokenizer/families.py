"""From what a user names to a definition, and from a definition to its family's tokenizer."""

import os
import re
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.tokenizer import byte, hub, huggingface, sentencepiece, tiktoken
from tokenloom.tokenizer.base import Tokenizer
from tokenloom.tokenizer.definition import Definition
from tokenloom.tokenizer.huggingface_tokenizer import HuggingFaceTokenizer
from tokenloom.tokenizer.user import definition as user
from tokenloom.tokenizer.user.ids_only import FAMILY, IdsOnlyTokenizer
from tokenloom.user_code.references import import_reference

_FAMILIES: dict[str, type[Tokenizer]] = {
    "bytes": byte.ByteTokenizer,
    "huggingface": HuggingFaceTokenizer,
    "sentencepiece": sentencepiece.SentencePieceTokenizer,
    "tiktoken": tiktoken.TiktokenTokenizer,
    FAMILY: IdsOnlyTokenizer,
}
_REFERENCE = re.compile(r"(.+\.py|[\w.]+):[\w.]+")
_ACCEPTED_FORMS = (
    'Give "bytes", a Hugging Face name or folder, a tokenizer.json, a SentencePiece .model, "tiktoken:NAME", '
    "file.py:Name, or an object: of tokenizers, transformers, sentencepiece or tiktoken, or any with encode(text) and "
    "vocab_size."
)


def names_code(spec: object, base: Path) -> bool:
    """Whether `define` would import and run the user's code for it."""
    if not isinstance(spec, str) or spec.startswith("tiktoken:"):
        return False
    return bool(_REFERENCE.fullmatch(spec)) and not os.path.exists(base / spec)


def define(spec: object, base: Path, read_logs: Path | None = None) -> Definition:
    """The content of the tokenizer that `spec` names or is. A path, relative to `base`, wins over a hub name.

    `read_logs` is where a cache notes the files that users' code reads.
    """
    if isinstance(spec, Definition):
        return spec
    if isinstance(spec, Tokenizer):
        return spec.definition
    if not isinstance(spec, str | os.PathLike):
        return _from_object(spec, base, read_logs)
    if spec == "bytes":
        return byte.DEFINITION
    if isinstance(spec, str) and spec.startswith("tiktoken:"):
        return tiktoken.from_name(spec)
    if isinstance(spec, str) and names_code(spec, base):
        return _from_object(_imported(spec, base), base, read_logs)
    try:
        return _from_location(spec, base)
    except OSError as error:
        raise TokenloomError(f'The tokenizer "{os.fspath(spec)}" cannot be read: {error}.') from error


def load(definition: Definition) -> Tokenizer:
    """The process's one tokenizer with this content. Its engines are built when they are first needed."""
    if isinstance(definition, user.UserDefinition):  # not shared, since its owner may change the object later
        return definition.tokenizer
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


def _imported(reference: str, base: Path) -> object:
    """The object that `file.py:Name` names. A class or a function is called without arguments."""
    try:
        found = import_reference(reference, base)
    except TokenloomError as error:
        raise TokenloomError(f"tokenizer: {error}") from error.__cause__
    if not isinstance(found, type) and (hasattr(found, "encode") or not callable(found)):
        return found
    try:
        return found()
    except Exception as error:  # a user's code can fail in any way
        raise TokenloomError(
            f"tokenizer: {reference} fails when it is called without arguments ({type(error).__name__}: {error}). "
            "Name an object, or a function that makes one."
        ) from error


def _from_object(spec: object, base: Path, read_logs: Path | None) -> Definition:
    if isinstance(spec, type):
        raise TokenloomError(f"The tokenizer {spec.__name__} is a class. Give an object of it: {spec.__name__}(...).")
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
    if callable(getattr(spec, "encode", None)) and not isinstance(spec, str):
        if not hasattr(spec, "vocab_size"):
            raise TokenloomError(
                f"The tokenizer {type(spec).__name__} has no vocab_size. Give it one: its largest id plus one."
            )
        return user.from_object(spec, base, read_logs)
    raise TokenloomError(f"An object of type {type(spec).__name__} is not a tokenizer. {_ACCEPTED_FORMS}")
