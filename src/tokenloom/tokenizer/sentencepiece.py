"""SentencePiece models, run by the `sentencepiece` package."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenloom.arrays import Array, Ints
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.tokenizer import cuts
from tokenloom.tokenizer.base import Encoded, Ids, Tokenizer, flatten, import_extra, refuse_surrogates
from tokenloom.tokenizer.definition import Definition, json_file

# Field numbers and one value from sentencepiece_model.proto.
_TRAINER_SPEC = 2
_MODEL_TYPE = 3
_BPE = 2


def from_file(path: Path, name: str) -> Definition:
    return _define(name, path.read_bytes(), add_bos=False, add_eos=False)


def from_processor(processor: Any) -> Definition:
    model = processor.serialized_model_proto()
    if not model:
        raise TokenloomError("The SentencePieceProcessor has no model. Create it with model_file=PATH.")
    around = list(processor.encode("", out_type=int))
    return _define("SentencePieceProcessor", model, processor.bos_id() in around, processor.eos_id() in around)


def _define(name: str, model: bytes, add_bos: bool, add_eos: bool) -> Definition:
    settings = json_file({"add_bos": add_bos, "add_eos": add_eos})
    return Definition.of("sentencepiece", name, {"tokenizer.model": model, "settings.json": settings})


class SentencePieceTokenizer(Tokenizer):
    """A tokenizer that a SentencePiece .model file defines."""

    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        package = import_extra("sentencepiece", definition.name)
        self._processor = processor = package.SentencePieceProcessor()
        try:
            self._model = definition.files["tokenizer.model"]
            settings = json.loads(definition.files["settings.json"])
            processor.load_from_serialized_proto(self._model)
        except (RuntimeError, OSError, ValueError, KeyError) as error:
            raise TokenloomError(
                f'The tokenizer "{definition.name}" is not a SentencePiece model. If the model has a tokenizer.json, '
                "give that."
            ) from error
        self.vocab_size = processor.get_piece_size()
        all_ids = list(range(self.vocab_size))
        self._pieces: list[str] = processor.id_to_piece(all_ids)
        controls = [*itertools.compress(all_ids, processor.is_control(all_ids)), processor.unk_id()]
        self.control_tokens = {self._pieces[index]: index for index in sorted(controls)}
        roles = {role: getattr(processor, f"{role}_id")() for role in ("bos", "eos", "unk", "pad")}
        roles = {role: index for role, index in roles.items() if index >= 0}
        self.named_tokens = {f"{role}_token": self._pieces[index] for role, index in roles.items()}
        self.bos_id = roles.get("bos")
        self.eos_id = roles.get("eos")
        self.unk_id = roles.get("unk")
        self.adds_bos = settings["add_bos"]
        self.wrap = ((roles["bos"],) if settings["add_bos"] else (), (roles["eos"],) if settings["add_eos"] else ())
        longest_first = sorted(self.control_tokens, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @property
    def engine_note(self) -> str:
        return "fastokens does not run SentencePiece models"

    def token_id(self, text: str) -> int | None:
        index = int(self._processor.piece_to_id(text))
        return index if self._pieces[index] == text else None

    def lineage(self) -> tuple[str, dict[str, int]]:
        return digest("sentencepiece", xxhash.xxh3_128_hexdigest(self._model)), {}

    def encode_batch(self, texts: list[str], parse_special: bool = False) -> Encoded:
        refuse_surrogates(texts)
        if not parse_special:
            return flatten(self._processor.encode(texts) if texts else [])
        # SentencePiece never reads a control string, so the stretches between them are encoded as texts of their own.
        splits = [self._control.split(text) for text in texts]
        stretches = iter(self._processor.encode([part for parts in splits for part in parts[::2]]) if texts else [])
        rows = []
        for parts in splits:
            rows.append(list(next(stretches)))
            for control in parts[1::2]:
                rows[-1] += [self.control_tokens[control], *next(stretches)]
        return flatten(rows)

    def encode_offsets(self, text: str, parse_special: bool = False) -> tuple[Ids, Ints]:
        refuse_surrogates([text])
        ids = []
        spans = []
        start = 0
        for place, part in enumerate(self._control.split(text) if parse_special else [text]):
            if place % 2:
                ids.append(self.control_tokens[part])
                spans.append((start, start + len(part)))
            else:
                found = self._processor.encode(part, return_type="offset_mapping")
                ids += found["ids"]
                spans += [(start + begin, start + end) for begin, end in found["offsets"]]
            start += len(part)
        result = np.array(spans, np.int64).reshape(-1, 2)
        # All but the last byte of a character that is spelled in bytes come with an empty span.
        result[:, 1] += (result[:, 0] == result[:, 1]) & self._is_byte[ids]
        return np.array(ids, np.uint32), result

    def decode(self, ids: Sequence[int] | Array) -> str:
        shown = {index: piece for piece, index in self.control_tokens.items()}
        known = [index for index in np.asarray(ids).tolist() if index < self.vocab_size]
        return "".join(
            "".join(map(shown.__getitem__, run)) if control else self._processor.decode(list(run))
            for control, run in itertools.groupby(known, shown.__contains__)
        )

    def token_bytes(self) -> NDArray[np.int32]:
        return self._sizes

    def spellings(self) -> list[bytes]:
        found = [piece.replace("▁", " ").encode() for piece in self._pieces]
        for index in np.flatnonzero(self._is_byte).tolist():
            found[index] = bytes.fromhex(self._pieces[index][3:5])
        for index in self.control_tokens.values():
            found[index] = b" "
        return found

    @cached_property
    def _is_byte(self) -> NDArray[np.bool_]:
        return np.array(self._processor.is_byte(list(range(self.vocab_size))), bool)

    @cached_property
    def _sizes(self) -> NDArray[np.int32]:
        sizes = np.array([len(piece.replace("▁", " ").encode()) for piece in self._pieces], np.int32)
        sizes[self._is_byte] = 1
        sizes[list(self.control_tokens.values())] = 0
        sizes.flags.writeable = False
        return sizes

    def _find_cuts(self) -> cuts.Cuts | None:
        # A unigram model sums scores over the whole text in floats, so a cut can change how a later tie falls.
        trainer = dict(_protobuf_fields(self._model)).get(_TRAINER_SPEC)
        if not isinstance(trainer, bytes) or dict(_protobuf_fields(trainer)).get(_MODEL_TYPE) != _BPE:
            return None
        return cuts.between_merges(cuts.AFTER_CHARACTERS, self._processor.normalize, self._pieces, self.control_tokens)


def _protobuf_fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbers and values of the fields in a valid protocol buffer."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte = message[position]
            value |= (byte & 0x7F) << shift
            shift += 7
            position += 1
            if byte < 0x80:
                return value

    while position < len(message):
        number, wire = divmod(varint(), 8)
        if wire == 0:
            yield number, varint()
        else:
            size = varint() if wire == 2 else 8 if wire == 1 else 4
            yield number, message[position : position + size]
            position += size
