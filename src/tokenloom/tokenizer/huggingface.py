"""Hugging Face tokenizers. `tokenizers` is the reference, and a fast engine runs in its place where it is safe."""

import dataclasses
import itertools
import json
import os
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.tokenizer import guards, hub
from tokenloom.tokenizer.base import Encoded, Ids, Tokenizer, flatten, refuse_surrogates
from tokenloom.tokenizer.cuts import Cuts, encode_in_pieces
from tokenloom.tokenizer.definition import Definition, json_file
from tokenloom.tokenizer.fast import FastEngine
from tokenloom.tokenizer.numerals import NumeralEngine
from tokenloom.tokenizer.pipeline import Added, Pipeline

# transformers keeps these in its classes, so the files of older models do not name them.
_USUAL = {
    "bos_token": ("<|begin_of_text|>", "<s>", "<bos>", "<|startoftext|>", "<｜begin▁of▁sentence｜>"),
    "eos_token": ("<|end_of_text|>", "</s>", "<eos>", "<|endoftext|>", "<｜end▁of▁sentence｜>"),
    "unk_token": ("<unk>", "[UNK]"),
    "pad_token": ("<pad>", "[PAD]"),
    "mask_token": ("<mask>", "[MASK]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
}
_SCORED = msgspec.json.Decoder(tuple[str, msgspec.Raw])
_BYTE = re.compile("<0x[0-9A-F]{2}>")
# So little text is encoded sooner than the reference's threads wake up.
_FEW_TEXTS, _FEW_CHARACTERS = 4, 1000
# The reference holds up to 400 bytes for each character of a call.
_CHARACTERS_AT_ONCE = 1 << 16


class PartialDefinition(Definition):
    """Of a Hub model whose chat template could not be fetched. It gives the right ids, but not the right template."""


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
    config = dict.fromkeys(_USUAL) | tokenizer.special_tokens_map | {"chat_template": template}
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
    """Keeps only the settings that shape ids: the rest holds paths and names."""
    kept: dict[str, Any] = {}
    extra = config.get("extra_special_tokens")
    for key, value in (config | (extra if isinstance(extra, dict) else {})).items():
        token = value.get("content") if isinstance(value, dict) else value
        if key.endswith("_token") and (isinstance(token, str) or (token is None and key in _USUAL)):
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


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._references: dict[bool, Any] = {}
        self._building = threading.Lock()
        try:
            config = json.loads(definition.files["tokenizer_config.json"])
            self._pipeline = pipeline = _with_tokens_of(config, Pipeline.parse(definition.files["tokenizer.json"]))
            regular = pipeline.ids_are_as_written
            risks = guards.for_pipeline(pipeline) if regular else "its ids have gaps"
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise self._damaged(error) from error
        self._added = {token.content: token.id for token in pipeline.added if token.content}
        if not regular:
            self._added = {token: self._reference(True).token_to_id(token) for token in self._added}
        self.vocab_size = max([-1, *pipeline.vocab.values(), *self._added.values()]) + 1
        self.control_tokens = {t.content: self._added[t.content] for t in pipeline.added if t.special and t.content}
        self.wrap = self._find_wrap()
        self.named_tokens = self._name_tokens(config)
        self.bos_id, self.eos_id = (
            self.token_id(self.named_tokens[key]) if key in self.named_tokens else None
            for key in ("bos_token", "eos_token")
        )
        unknown = pipeline.model.get("unk_id", self.token_id(pipeline.model.get("unk_token") or ""))
        self.unk_id = None if unknown in (self.bos_id, self.eos_id) else unknown
        self.adds_bos = self.bos_id is not None and (self.wrap[0][:1] == (self.bos_id,) or "add_bos_token" in config)
        package = "tokenloom" if pipeline.spacing else "fastokens"
        self._fast = FastEngine(definition.name, self._build_fast, self._encode_by_reference, risks, package)

    @property
    def engine(self) -> str:
        return "tokenizers" if self._fast.refusal else self._fast.package

    @property
    def engine_note(self) -> str:
        return self._fast.refusal

    def warm_up(self) -> Future[Any] | None:
        return self._fast.begin_building()

    def token_id(self, text: str) -> int | None:
        return self._added.get(text, self._pipeline.vocab.get(text))

    def lineage(self) -> tuple[str, dict[str, int]]:
        return self._ancestry, dict(self._added)

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        return self._fast.encode_batch(texts, parse_special)

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        refuse_surrogates([text])
        (encoding,) = self._reference(parse_special).encode_batch([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def encode_parts(self, parts: list[str]) -> tuple[Ids, Ints]:
        """In one call, since what a tokenizer does at the start of a text it does not do after a control token."""
        refuse_surrogates(parts)
        spelled = [_hidden(part) if number % 2 else part for number, part in enumerate(parts)]
        engine, true_ids = self._renamed
        (encoding,) = engine.encode_batch(["".join(spelled)], add_special_tokens=False)
        edges = bounds(list(map(len, spelled))), bounds(list(map(len, parts)))
        offsets = np.interp(np.array(encoding.offsets).reshape(-1, 2), *edges).round().astype(np.int64)
        return true_ids[encoding.ids], offsets

    @cached_property
    def _renamed(self) -> tuple[Any, Ids]:
        """An engine that knows the control tokens only under names that no text has, and its ids' true ones."""
        engine = self._build(_without_controls(self._pipeline, rename=True))
        true_ids = np.arange(self.vocab_size + len(self._added), dtype=np.uint32)
        for token, index in self._added.items():
            true_ids[engine.token_to_id(_hidden(token) if token in self.control_tokens else token)] = index
        return engine, true_ids

    def decode(self, ids: Sequence[int] | Array) -> str:
        return str(self._reference(True).decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def token_bytes(self) -> NDArray[np.int32]:
        return self._sizes

    def _find_cuts(self) -> Cuts | None:
        return self._pipeline.safe_cuts()

    @cached_property
    def _sizes(self) -> NDArray[np.int32]:
        pipeline = self._pipeline
        sizes = np.zeros(self.vocab_size, np.int32)
        measure = len if pipeline.byte_level else self._piece_bytes
        sizes[list(pipeline.vocab.values())] = list(map(measure, pipeline.vocab))
        for token, index in self._added.items():
            # A byte-level entry such as "Ġa" keeps its meaning when it is also listed as an added token.
            if token not in pipeline.vocab or not pipeline.byte_level:
                sizes[index] = len(token.encode())
        sizes[list(self.control_tokens.values())] = 0
        sizes.flags.writeable = False
        return sizes

    def _piece_bytes(self, piece: str) -> int:
        model = self._pipeline.model
        if model.get("byte_fallback") and _BYTE.fullmatch(piece):
            return 1
        if prefix := model.get("continuing_subword_prefix"):
            return len(piece.removeprefix(prefix).encode()) + (not piece.startswith(prefix))
        if suffix := model.get("end_of_word_suffix"):
            return len(piece.removesuffix(suffix).encode()) + piece.endswith(suffix)
        return len(piece.replace("▁", " ").encode()) + int(model["type"] == "WordLevel")

    @cached_property
    def _ancestry(self) -> str:
        # The reference writes one spelling for the many that it reads.
        file = msgspec.json.decode(self._reference(self._pipeline.model["type"] == "Unigram").to_str())
        steps = dataclasses.replace(self._pipeline, normalizer=file["normalizer"], pre_tokenizer=file["pre_tokenizer"])
        splits = [{key: step[key] for key in step if key != "trim_offsets"} for step in steps.pre_tokenizers]
        model = {key: value for key, value in file["model"].items() if value}
        return digest("huggingface", steps.normalizers, splits, model)

    def _name_tokens(self, config: dict[str, Any]) -> dict[str, str]:
        named = {key: next((t for t in usual if t in self.control_tokens), None) for key, usual in _USUAL.items()}
        if named["eos_token"] == "<|endoftext|>" and config.get("eos_token", "<|endoftext|>") == "<|endoftext|>":
            named |= {key: named[key] or "<|endoftext|>" for key in ("bos_token", "unk_token")}  # GPT-2
        if self.wrap == ((self.token_id("<s>"),), (self.token_id("</s>"),)):
            named |= {"cls_token": "<s>", "sep_token": "</s>"}  # RoBERTa
        return {key: token for key, token in (named | config).items() if key.endswith("_token") and type(token) is str}

    def _find_wrap(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Runs the post-processor around a text of one word, on a vocabulary of that word alone."""
        step = self._pipeline.post_processor
        if step is None or step.get("type") == "ByteLevel":
            return (), ()
        model = {"type": "WordLevel", "vocab": {"a": self.vocab_size}, "unk_token": "a"}
        content = msgspec.json.encode({"version": "1.0", "model": model, "post_processor": step})
        ids = self._build(content).encode("a").ids
        place = ids.index(self.vocab_size)
        return tuple(ids[:place]), tuple(ids[place + 1 :])

    def _encode_by_reference(self, texts: list[str], parse_special: bool) -> Encoded:
        """Encodes each long text in pieces, and the others together."""
        encode = partial(self._encode_in_groups, parse_special=parse_special)
        if max(map(len, texts), default=0) <= _CHARACTERS_AT_ONCE:
            return encode(texts)
        refuse_surrogates(texts)
        results = []
        for is_long, run in itertools.groupby(texts, lambda text: len(text) > _CHARACTERS_AT_ONCE):
            if is_long:
                rows = [np.concatenate(list(encode_in_pieces([text], self._cuts, encode))) for text in run]
                results += [(row, bounds([len(row)])) for row in rows]
            else:
                results.append(encode(list(run)))
        return _joined(results)

    def _encode_in_groups(self, texts: list[str], parse_special: bool) -> Encoded:
        if sum(map(len, texts)) <= _CHARACTERS_AT_ONCE:
            return self._encode_at_once(texts, parse_special)
        groups = bounds(list(map(len, texts)))[:-1] // _CHARACTERS_AT_ONCE
        edges = [0, *(np.flatnonzero(np.diff(groups)) + 1).tolist(), len(texts)]
        return _joined([self._encode_at_once(texts[a:b], parse_special) for a, b in itertools.pairwise(edges)])

    def _encode_at_once(self, texts: list[str], parse_special: bool) -> Encoded:
        reference = self._reference(parse_special)
        try:
            if len(texts) <= _FEW_TEXTS and sum(map(len, texts)) <= _FEW_CHARACTERS:
                encodings = [reference.encode(text, add_special_tokens=False) for text in texts]
            else:
                encodings = reference.encode_batch_fast(texts, add_special_tokens=False)
        except TypeError:
            refuse_surrogates(texts)
            raise
        return flatten([encoding.ids for encoding in encodings])

    def _reference(self, parse_special: bool) -> Any:
        """One engine for each mode: the switch between them is state that threads would share."""
        if parse_special not in self._references:
            with self._building:
                if parse_special not in self._references:
                    pipeline = self._pipeline
                    reference = self._build(pipeline.to_json() if parse_special else _without_controls(pipeline))
                    reference.encode_special_tokens = not parse_special
                    self._references[parse_special] = reference
        return self._references[parse_special]

    def _build(self, content: bytes) -> Any:
        import tokenizers

        try:
            return tokenizers.Tokenizer.from_buffer(content)
        except Exception as error:  # tokenizers raises nothing narrower
            raise self._damaged(error) from error

    def _build_fast(self, package: Any) -> Any:
        if spacing := self._pipeline.spacing:
            from tokenloom.tokenizer.pieces import PieceEngine

            return PieceEngine(self._pipeline, spacing)
        if NumeralEngine.suits(self._pipeline):
            return NumeralEngine(package, self._pipeline, self.vocab_size)
        # fastokens picks its quick scanners by the plainest spelling of the steps.
        steps = self._pipeline.pre_tokenizers
        split = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
        normalizer = next(iter(self._pipeline.normalizers), None)
        content = self._pipeline.to_json(normalizer=normalizer, pre_tokenizer=split, decoder=None)
        return package.Tokenizer.from_json_str(content.decode())

    def _damaged(self, error: Exception) -> TokenloomError:
        cause = f"no {error}" if isinstance(error, KeyError) else error
        return TokenloomError(
            f'The tokenizer "{self.definition.name}" is not a valid tokenizer.json ({cause}). Fetch or save it again.'
        )


def _joined(results: list[Encoded]) -> Encoded:
    sizes = np.concatenate([np.diff(offsets) for _, offsets in results])
    return np.concatenate([ids for ids, _ in results]), bounds(sizes)


def _with_tokens_of(config: dict[str, Any], pipeline: Pipeline) -> Pipeline:
    """Adds the tokens that only the settings list, as transformers does."""
    added = {token.content: token for token in pipeline.added}
    for index, entry in sorted((int(key), entry) for key, entry in config.get("added_tokens_decoder", {}).items()):
        added.setdefault(entry["content"], msgspec.convert({**entry, "id": index}, Added))
    for key, token in config.items():
        if key.endswith("_token") and token in added:
            added[token] = msgspec.structs.replace(added[token], special=True)
        elif key.endswith("_token") and token in pipeline.vocab:
            added[token] = Added(pipeline.vocab[token], token, special=True)
    return dataclasses.replace(pipeline, added=list(added.values()))


def _hidden(token: str) -> str:
    return f"\uffff {token} \uffff"


def _without_controls(pipeline: Pipeline, rename: bool = False) -> bytes:
    """The tokenizer.json for text in which control strings stay text.

    A Unigram model has `</s>` among its own pieces, and finds it in a text even with added tokens turned off. Such
    pieces get a name that no text has, and keep their place and score. `rename` does so for every model.
    """
    hidden = {t.content: _hidden(t.content) for t in pipeline.added if t.special}
    added = [msgspec.structs.replace(t, content=hidden.get(t.content, t.content)) for t in pipeline.added]
    if pipeline.model["type"] != "Unigram":
        return pipeline.to_json(added_tokens=added if rename else pipeline.added)
    # Entry by entry, since the 250,000 of XLM-R take 80 MB as objects.
    vocab = msgspec.json.decode(pipeline.raw_model["vocab"], type=list[msgspec.Raw])
    for index, (piece, score) in enumerate(map(_SCORED.decode, vocab)):
        if piece in hidden:
            vocab[index] = msgspec.Raw(msgspec.json.encode((hidden[piece], score)))
    return pipeline.to_json(model={**pipeline.model, "vocab": vocab}, added_tokens=added)
