"""Runs a Hugging Face tokenizer: on a fast engine where that is safe, and else on the reference."""

import dataclasses
import json
import re
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints, bounds
from tokenloom.hashing import digest
from tokenloom.tokenizer import guards, word_rules
from tokenloom.tokenizer.base import Encoded, Ids, Tokenizer, refuse_surrogates
from tokenloom.tokenizer.cuts import Cuts
from tokenloom.tokenizer.definition import Definition
from tokenloom.tokenizer.fast import FastEngine
from tokenloom.tokenizer.huggingface import USUAL_SPECIAL_TOKENS
from tokenloom.tokenizer.numeral_engine import NumeralEngine
from tokenloom.tokenizer.pipeline import AddedToken, Pipeline
from tokenloom.tokenizer.reference_engine import ReferenceEngine, hidden_name, invalid_file, without_controls

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
# A byte-level vocabulary writes a byte that Latin-1 cannot show as a character from U+0100 on.
_HIDDEN_BYTES = dict(enumerate((byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()), 256))


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that a tokenizer.json defines. Its special tokens and sizes are read without building an engine."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        try:
            config = json.loads(definition.files["tokenizer_config.json"])
            pipeline = _with_tokens_of(config, Pipeline.parse(definition.files["tokenizer.json"]))
            ids_as_written = pipeline.ids_are_as_written
            self._word_rules, risks = _fast_path(pipeline) if ids_as_written else (None, "its ids have gaps")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise invalid_file(definition.name, error) from error
        self._pipeline = pipeline
        self._reference = ReferenceEngine(definition.name, pipeline, lambda: self._cuts)
        self._added = {token.content: token.id for token in pipeline.added if token.content}
        if not ids_as_written:
            self._added = {token: self._reference.backend(True).token_to_id(token) for token in self._added}
        self.vocab_size = max([-1, *pipeline.vocab.values(), *self._added.values()]) + 1
        self.control_tokens = {t.content: self._added[t.content] for t in pipeline.added if t.special and t.content}
        self.separator = pipeline.separator
        self.wrap = self._find_wrap()
        self.named_tokens = self._name_tokens(config)
        self.bos_id, self.eos_id = (
            self.token_id(self.named_tokens[key]) if key in self.named_tokens else None
            for key in ("bos_token", "eos_token")
        )
        unknown = pipeline.model.get("unk_id", self.token_id(pipeline.model.get("unk_token") or ""))
        self.unk_id = None if unknown in (self.bos_id, self.eos_id) else unknown
        self.adds_bos = self.bos_id is not None and (self.wrap[0][:1] == (self.bos_id,) or "add_bos_token" in config)
        package = "tokenloom" if pipeline.spacing or self._word_rules else "fastokens"
        self._fast = FastEngine(definition.name, self._build_fast, self._reference.encode_batch, risks, package)

    @property
    def engine(self) -> str:
        return "tokenizers" if self._fast.refusal else self._fast.package

    @property
    def engine_note(self) -> str:
        return self._fast.refusal

    def warm_up(self) -> Future[Any] | None:
        # The word engine is built under the GIL, so text that was parsed meanwhile would only take memory.
        return None if self._word_rules else self._fast.begin_building()

    def token_id(self, text: str) -> int | None:
        return self._added.get(text, self._pipeline.vocab.get(text))

    def lineage(self) -> tuple[str, dict[str, int]]:
        return self._lineage_digest, dict(self._added)

    def added_tokens(self) -> list[AddedToken]:
        """Those of tokenizer.json and of the settings, in the order of their ids."""
        added = [msgspec.structs.replace(t, id=self._added[t.content]) for t in self._pipeline.added if t.content]
        return sorted(added, key=lambda token: token.id)

    def to_json(self, added: list[AddedToken]) -> bytes:
        """Its tokenizer.json with these added tokens, and without truncation, padding or dropout."""
        return self._pipeline.to_json(added_tokens=added, post_processor=self._pipeline.post_processor)

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        return self._fast.encode_batch(texts, parse_special)

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        refuse_surrogates([text])
        (encoding,) = self._reference.backend(parse_special).encode_batch([text], add_special_tokens=False)
        return np.array(encoding.ids, np.uint32), np.array(encoding.offsets, np.int64).reshape(-1, 2)

    def encode_parts(self, parts: list[str]) -> tuple[Ids, Ints]:
        """Encodes all parts in one call: some tokenizers add a space to a text but not after a control token."""
        refuse_surrogates(parts)
        spelled = [hidden_name(part) if number % 2 else part for number, part in enumerate(parts)]
        engine, true_ids = self._engine_for_parts
        (encoding,) = engine.encode_batch(["".join(spelled)], add_special_tokens=False)
        spelled_edges = bounds(list(map(len, spelled)))
        true_edges = bounds(list(map(len, parts)))
        offsets = (
            np.interp(np.array(encoding.offsets).reshape(-1, 2), spelled_edges, true_edges).round().astype(np.int64)
        )
        return true_ids[encoding.ids], offsets

    @cached_property
    def _engine_for_parts(self) -> tuple[Any, Ids]:
        """An engine that knows control tokens only by their hidden names, and a table from its ids to the true ones."""
        engine = self._reference.build(without_controls(self._pipeline, rename=True))
        true_ids = np.arange(self.vocab_size + len(self._added), dtype=np.uint32)
        for token, index in self._added.items():
            true_ids[engine.token_to_id(hidden_name(token) if token in self.control_tokens else token)] = index
        return engine, true_ids

    def decode(self, ids: Sequence[int] | Array) -> str:
        return str(self._reference.backend(True).decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def token_bytes(self) -> NDArray[np.int32]:
        return self._token_bytes

    def spellings(self) -> list[bytes]:
        pipeline = self._pipeline
        byte_level = pipeline.byte_level
        found = [b" "] * self.vocab_size
        for piece, index in pipeline.vocab.items():
            found[index] = self._spell(piece, byte_level)
        for token, index in self._added.items():
            if token in self.control_tokens:
                found[index] = b" "
            elif token not in pipeline.vocab:
                found[index] = token.encode() if byte_level else self._spell(token, False)
        if self.unk_id is not None:
            found[self.unk_id] = b" "
        return found

    def _spell(self, piece: str, byte_level: bool) -> bytes:
        model = self._pipeline.model
        if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(piece[3:5])
        if prefix := model.get("continuing_subword_prefix"):
            piece = piece.removeprefix(prefix) if piece.startswith(prefix) else " " + piece
        if (suffix := model.get("end_of_word_suffix")) and piece.endswith(suffix):
            piece = piece.removesuffix(suffix) + " "
        if model["type"] == "WordLevel" and not byte_level:
            piece = " " + piece
        if byte_level:
            return piece.translate(_HIDDEN_BYTES).encode("latin-1", errors="replace")
        return piece.replace("▁", " ").encode()

    def _find_cuts(self) -> Cuts | None:
        return self._pipeline.safe_cuts()

    @cached_property
    def _token_bytes(self) -> NDArray[np.int32]:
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
        """The bytes of text that a vocabulary entry stands for, with the space that divides it from other words."""
        model = self._pipeline.model
        if model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(piece):
            return 1
        if prefix := model.get("continuing_subword_prefix"):
            return len(piece.removeprefix(prefix).encode()) + (not piece.startswith(prefix))
        if suffix := model.get("end_of_word_suffix"):
            return len(piece.removesuffix(suffix).encode()) + piece.endswith(suffix)
        return len(piece.replace("▁", " ").encode()) + int(model["type"] == "WordLevel")

    @cached_property
    def _lineage_digest(self) -> str:
        # Serializing through the reference gives old and new forms of the file format the same digest.
        file = msgspec.json.decode(self._reference.backend(self._pipeline.model["type"] == "Unigram").to_str())
        steps = dataclasses.replace(self._pipeline, normalizer=file["normalizer"], pre_tokenizer=file["pre_tokenizer"])
        splits = [{key: step[key] for key in step if key != "trim_offsets"} for step in steps.pre_tokenizers]
        model = {key: value for key, value in file["model"].items() if value}
        return digest("huggingface", steps.normalizers, splits, model)

    def _name_tokens(self, config: dict[str, Any]) -> dict[str, str]:
        """bos_token, eos_token and their kin: from the settings, or else by their usual spellings."""
        named = {
            key: next((t for t in usual if t in self.control_tokens), None)
            for key, usual in USUAL_SPECIAL_TOKENS.items()
        }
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
        ids = self._reference.build(content).encode("a").ids
        place = ids.index(self.vocab_size)
        return tuple(ids[:place]), tuple(ids[place + 1 :])

    def _build_fast(self, package: Any) -> Any:
        if self._word_rules:
            from tokenloom.tokenizer.word_engine import WordEngine

            return WordEngine(self._pipeline, self._word_rules, self._reference)
        if spacing := self._pipeline.spacing:
            from tokenloom.tokenizer.piece_engine import PieceEngine

            return PieceEngine(self._pipeline, spacing)
        if NumeralEngine.suits(self._pipeline):
            return NumeralEngine(package, self._pipeline, self.vocab_size)
        # fastokens picks its quick scanners by the plainest spelling of the steps.
        steps = self._pipeline.pre_tokenizers
        split = steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}
        normalizer = next(iter(self._pipeline.normalizers), None)
        content = self._pipeline.to_json(normalizer=normalizer, pre_tokenizer=split, decoder=None)
        return package.Tokenizer.from_json_str(content.decode())


def _fast_path(pipeline: Pipeline) -> tuple[word_rules.WordRules | None, guards.Risks | str]:
    """The rules of the word engine, if it is to run; and the texts to keep from the engine, or why none runs."""
    if pipeline.model["type"] == "BPE":
        return None, guards.for_pipeline(pipeline)
    rules = word_rules.for_pipeline(pipeline)
    return (None, rules) if isinstance(rules, str) else (rules, rules.risks)


def _with_tokens_of(config: dict[str, Any], pipeline: Pipeline) -> Pipeline:
    """Adds the tokens that only the settings list, as transformers does."""
    added = {token.content: token for token in pipeline.added}
    for index, entry in sorted((int(key), entry) for key, entry in config.get("added_tokens_decoder", {}).items()):
        added.setdefault(entry["content"], msgspec.convert({**entry, "id": index}, AddedToken))
    for key, token in config.items():
        if key.endswith("_token") and token in added:
            added[token] = msgspec.structs.replace(added[token], special=True)
        elif key.endswith("_token") and token in pipeline.vocab:
            added[token] = AddedToken(pipeline.vocab[token], token, special=True)
    return dataclasses.replace(pipeline, added=list(added.values()))
