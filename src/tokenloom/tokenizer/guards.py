"""Decides which tokenizers and texts a fast engine may run. fastokens silently gives wrong ids for some."""

import re
from dataclasses import dataclass

from tokenloom.tokenizer.pipeline import AddedToken, Pipeline

# One regex engine takes this separator for white space.
_SEPARATOR = "\u180e"
# A long s, which "'s" matches in a pattern that ignores case.
_LONG_S = "\u017f"
_MOST_RISKY_TOKENS = 16  # each costs a search of every text
# How a byte-level vocabulary spells each ASCII character.
_ASCII_TOKENS = {chr(byte): chr(byte if byte > 32 else 256 + byte) for byte in range(127)} | {"\x7f": "\u0121"}


@dataclass(frozen=True)
class Risks:
    """The texts that must go to the reference: those that hold one of `strings` or end in one of `endings`."""

    strings: tuple[str, ...] = (_SEPARATOR, _LONG_S)
    endings: tuple[str, ...] = ()

    def find(self, texts: list[str]) -> list[int]:
        """The sorted indexes of the risky texts. Searching an ASCII text for a non-ASCII character is instant."""
        found = {place for string in self.strings for place, text in enumerate(texts) if string in text}
        if self.endings:
            found.update(place for place, text in enumerate(texts) if text.endswith(self.endings))
        return sorted(found)


def for_pipeline(pipeline: Pipeline) -> Risks | str:
    """The texts to keep from the fast engine, or else the reason to keep this tokenizer from it."""
    if pipeline.spacing:
        return _for_piece_engine(pipeline)
    model = pipeline.model
    if model["type"] != "BPE":
        return f"fastokens does not run {model['type']} models"
    if not pipeline.splits_in_a_known_way:
        return "its pre-tokenizer is not one that fastokens is known to match"
    if pipeline.normalizers not in ([], [{"type": "NFC"}]):
        return "its normalizer is not one that fastokens is known to match"
    for setting in ("continuing_subword_prefix", "end_of_word_suffix", "byte_fallback"):
        if model.get(setting):
            return f"its model sets {setting}"
    # fastokens raises at a byte without a token, where the reference drops it. SmolLM2 lacks six control characters.
    missing = [character for character, token in _ASCII_TOKENS.items() if token not in pipeline.vocab]
    unknowns = model.get("unk_token") and sum(len(token) == 1 for token in pipeline.vocab) < 256
    if len(missing) > _MOST_RISKY_TOKENS or unknowns:
        return "its vocabulary lacks some bytes"
    tokens = _risky_tokens(pipeline.added)
    # A token that is matched after normalizing cannot be looked for in the raw text.
    hidden = pipeline.normalizers and any(token.normalized and token.content.strip(" \n\t") for token in tokens)
    strings = {token.content for token in tokens}
    needed = sorted(string for string in strings if not any(other in string and other != string for other in strings))
    if hidden or len(needed) > _MOST_RISKY_TOKENS:
        return "its added tokens overlap or match whole words only"
    ignores_case = any("(?i" in step.get("pattern", {}).get("Regex", "") for step in pipeline.pre_tokenizers)
    characters = (_SEPARATOR, _LONG_S) if ignores_case else (_SEPARATOR,)
    return Risks((*characters, *missing, *needed))


def _for_piece_engine(pipeline: Pipeline) -> Risks | str:
    """`PieceEngine` has no unknown token, and matches added tokens only as they stand in the raw text."""
    vocab = pipeline.vocab
    # Gemma has a token for the tab, and none for its byte.
    spelled = all(f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256))
    if not pipeline.model.get("byte_fallback") or not spelled:
        return "it does not fall back to bytes for every character"
    if any(len(token) > len("<0x00>") and re.search("<0x[0-9A-F]{2}>", token) for token in vocab if "<0x" in token):
        return "its byte tokens take part in merges"
    tokens = [
        token for token in pipeline.added if token.normalized or token.lstrip or token.rstrip or token.single_word
    ]
    hidden = pipeline.normalizers and any(token.normalized and re.search("[ ▁]", token.content) for token in tokens)
    if hidden or len(tokens) > _MOST_RISKY_TOKENS:
        return "its added tokens are normalized, strip spaces or match whole words only"
    return Risks(tuple(token.content for token in tokens))


def _risky_tokens(added: list[AddedToken]) -> list[AddedToken]:
    """Tokens that match whole words only, and one of each two whose matches can overlap."""
    joined = "\0".join(token.content for token in added)
    starts: dict[str, set[str]] = {}
    for token in added:
        for stop in range(1, len(token.content)):
            starts.setdefault(token.content[:stop], set()).add(token.content)
    return [
        token
        for token in added
        if token.single_word
        or joined.count(token.content) > 1
        or any(starts.get(token.content[start:], set()) - {token.content} for start in range(1, len(token.content)))
    ]
