"""The steps of a tokenizer.json, read without building an engine, and what follows from them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from tokenloom.tokenizer import cuts, patterns
from tokenloom.tokenizer.vocabulary import parse_vocabulary

Step = dict[str, Any]

# These change a character by looking at most at the marks that follow it, and leave a space a space.
_LOCAL_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "BertNormalizer", "Precompiled"}
_COLLAPSE_SPACES = {"type": "Replace", "pattern": {"Regex": " {2,}"}}
_SPACE_TO_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND_MARK = {"type": "Prepend", "prepend": "▁"}
_NO_OP_SPLIT = {"type": "Split", "pattern": {"String": " "}, "invert": False}  # all spaces are marks by then


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is matched in the text before the model sees it."""

    id: int
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class Spacing:
    """Where a SentencePiece-style tokenizer puts a space mark of its own, and whether it splits at marks."""

    first: bool = False
    """At the start of the text."""
    later: bool = False
    """After each added token."""
    doubles: bool = False
    """Even before a space."""
    splits: bool = False
    """Whether each mark starts a new word."""


@dataclass(frozen=True)
class Pipeline:
    """A parsed tokenizer.json: its steps, its model and its tokens."""

    normalizer: Step | None
    pre_tokenizer: Step | None
    post_processor: Step | None
    decoder: Step | None
    model: Step
    """The model's settings, without its vocabulary and merges."""
    vocab: Mapping[str, int]
    added: list[AddedToken]
    raw_model: dict[str, msgspec.Raw]

    @classmethod
    def parse(cls, content: bytes) -> "Pipeline":
        """Raises ValueError, KeyError or TypeError if this is no tokenizer.json."""
        file = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        raw = msgspec.json.decode(file["model"], type=dict[str, msgspec.Raw])
        model = {key: msgspec.json.decode(value) for key, value in raw.items() if key not in ("vocab", "merges")}
        vocab, scored = parse_vocabulary(raw["vocab"])
        # Old files leave the type out.
        if scored:
            model.setdefault("type", "Unigram")
        elif "merges" in raw:
            model.setdefault("type", "BPE")
        else:
            model.setdefault("type", "WordPiece" if "max_input_chars_per_word" in model else "WordLevel")
        if "dropout" in model:
            model["dropout"] = None  # ids are a function of the text
        normalizer, pre_tokenizer, post_processor, decoder = (
            msgspec.json.decode(file.get(key, b"null"))
            for key in ("normalizer", "pre_tokenizer", "post_processor", "decoder")
        )
        added = msgspec.json.decode(file.get("added_tokens", b"[]"), type=list[AddedToken])
        return cls(normalizer, pre_tokenizer, post_processor, decoder, model, vocab, added, raw)

    def to_json(self, **changes: object) -> bytes:
        """A tokenizer.json with no truncation, padding or post-processor."""
        file = {
            "version": "1.0",
            "added_tokens": self.added,
            "normalizer": self.normalizer,
            "pre_tokenizer": self.pre_tokenizer,
            "post_processor": None,
            "decoder": self.decoder,
            "model": {**self.raw_model, **self.model},
        }
        return msgspec.json.encode(file | changes)

    @property
    def normalizers(self) -> list[Step]:
        return _steps(self.normalizer, "normalizers")

    @property
    def pre_tokenizers(self) -> list[Step]:
        return _steps(self.pre_tokenizer, "pretokenizers")

    @property
    def byte_level(self) -> bool:
        """Whether each character of a vocabulary entry stands for one byte."""
        return any(step["type"] == "ByteLevel" for step in self.normalizers + self.pre_tokenizers)

    @property
    def ids_are_as_written(self) -> bool:
        """Whether ids have no gaps. If they do, `tokenizers` numbers the added tokens anew."""
        if sorted(self.vocab.values()) != list(range(len(self.vocab))):
            return False
        new = [token.id for token in self.added if token.content not in self.vocab]
        return (
            new == list(range(len(self.vocab), len(self.vocab) + len(new)))
            and all(token.content and self.vocab.get(token.content, token.id) == token.id for token in self.added)
            and len({token.content for token in self.added}) == len(self.added)
        )

    @property
    def splits_in_a_known_way(self) -> bool:
        """Whether the pre-tokenizer is that of GPT-2, that of SmolLM2, or one in `patterns.SPLITS`."""
        *before, last = self.pre_tokenizers or [{"type": None}]
        if last["type"] != "ByteLevel" or last.get("add_prefix_space", True):
            return False
        if last.get("use_regex", True):
            return before in ([], [{"type": "Digits", "individual_digits": True}])
        isolating = all(_has(step, {"type": "Split", "behavior": "Isolated", "invert": False}) for step in before)
        return isolating and tuple(step["pattern"].get("Regex") for step in before) in patterns.SPLITS

    @property
    def spacing(self) -> Spacing | None:
        """None unless this is BPE whose steps only turn spaces into marks, as in Llama 2, Mistral and Gemma."""
        normalizers = self.normalizers
        steps = self.pre_tokenizers
        plain = not any(map(self.model.get, ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")))
        if self.model["type"] != "BPE" or not plain or "▁" not in self.vocab:
            return None
        if normalizers == [_PREPEND_MARK, _SPACE_TO_MARK] and not steps:
            return Spacing(first=True, later=True, doubles=True)
        if normalizers == [_SPACE_TO_MARK] and all(_has(step, _NO_OP_SPLIT) for step in steps):
            return Spacing()
        if not normalizers and len(steps) == 1 and _has(steps[0], {"type": "Metaspace", "replacement": "▁"}):
            scheme = steps[0].get("prepend_scheme", "never" if steps[0].get("add_prefix_space") is False else "always")
            return Spacing(scheme != "never", scheme == "always", splits=steps[0].get("split") is not False)
        return None

    @property
    def separator(self) -> str | None:
        """In GPT-2's split, a newline before a quote is a word, and a contraction ends its word whatever follows."""
        steps = self.pre_tokenizers
        like_gpt2 = self.splits_in_a_known_way and len(steps) == 1 and steps[0].get("use_regex", True)
        unchanged = not self.normalizers and all(token.special for token in self.added)
        return "\n'll" if like_gpt2 and unchanged and "Ċ" in self.vocab and "'ll" in self.vocab else None

    def safe_cuts(self) -> cuts.Cuts | None:
        """Where a text can be cut without changing its ids."""
        added = [token.content for token in self.added if token.content]
        # Tokens that are matched after normalizing cannot be seen in the raw text, so only white space is safe.
        hidden = [token for token in self.added if token.normalized and self.normalizers]
        if any(t.lstrip or t.rstrip or re.search(r"\S[\s▁]|\s\S", t.content) for t in hidden):
            return None
        if self.splits_in_a_known_way and self.normalizers in ([], [{"type": "NFC"}]):
            found = cuts.at_word_edges(added)
        elif self.spacing:
            found = cuts.between_merges(cuts.AFTER_CHARACTERS, lambda text: text.replace(" ", "▁"), self.vocab, added)
        elif all(map(_is_local, self.normalizers)) and (places := self._word_edges()):
            found = cuts.between_words(places, self._word_splitter(), added)
        else:
            return None
        return replace(found, places=cuts.AT_SPACES) if hidden else found

    def _word_edges(self) -> re.Pattern[str] | None:
        """Where the first pre-tokenizer may split, if it looks only at neighbours. The others work on its words."""
        first = next(iter(self.pre_tokenizers), {"type": None})
        if first["type"] == "WhitespaceSplit" or (first["type"] == "Metaspace" and first.get("split", True)):
            return cuts.AT_SPACES
        if first["type"] == "ByteLevel" and first.get("use_regex", True):
            return cuts.AT_NON_WORDS
        return cuts.AT_NON_WORDS if first["type"] in ("Whitespace", "BertPreTokenizer", "Punctuation") else None

    def _word_splitter(self) -> Callable[[str], list[str]]:
        """A function that runs the normalizer and the first pre-tokenizer."""
        import tokenizers

        model = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        content = self.to_json(model=model, added_tokens=[], pre_tokenizer=self.pre_tokenizers[0], decoder=None)
        steps = tokenizers.Tokenizer.from_buffer(content)

        def words(text: str) -> list[str]:
            normalized = steps.normalizer.normalize_str(text) if self.normalizers else text
            return [word for word, _ in steps.pre_tokenizer.pre_tokenize_str(normalized)]

        return words


def _steps(step: Step | None, key: str) -> list[Step]:
    if step is None:
        return []
    return [inner for part in step[key] for inner in _steps(part, key)] if step["type"] == "Sequence" else [step]


def _has(step: Step, settings: Step) -> bool:
    return all(step.get(key) == value for key, value in settings.items())


def _is_local(step: Step) -> bool:
    return (
        step["type"] in _LOCAL_NORMALIZERS
        or _has(step, _COLLAPSE_SPACES)
        or _has(step, {"type": "Strip", "strip_left": False})
    )
