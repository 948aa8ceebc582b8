"""Decides where a WordPiece or Unigram tokenizer's texts fall into words whose ids do not depend on their neighbours.

The model sees each piece of the pre-tokenizer alone, so even fused unknowns stay inside one. A cut is therefore exact
if the first pre-tokenizer splits there, no normalizer looks across it, and no added token spans it:

    first pre-tokenizer            cuts                                   "Hi,  you\\n" becomes
    WhitespaceSplit, Whitespace    at ASCII white space, which is left out    "Hi,"  "you"
    BertPreTokenizer               also at ASCII punctuation and Chinese      "Hi"  ","  "you"
    Metaspace                      between visible ASCII and a space          "Hi,"  "  you\\n"
"""

import base64
import re
import string
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array
from tokenloom.tokenizer.guards import Risks
from tokenloom.tokenizer.pipeline import AddedToken, Pipeline, Step

_SPACES = list(b" \t\n\r")
_VISIBLE = list(range(0x21, 0x7F))
_PUNCTUATION = list(string.punctuation.encode())
_CHINESE = list(range(0xE5, 0xEA))  # the first bytes of U+5000 to U+9FFF
_ALL_VISIBLE = re.compile("[!-~]+")

_DROP_SPACES = {"WhitespaceSplit", "Whitespace", "BertPreTokenizer"}
# These map each character alone, and at most reorder marks. The composing forms can join "=" to a mark after it.
_BY_CHARACTER = {"BertNormalizer", "Lowercase", "StripAccents", "NFD", "NFKD"}
_COMPOSING = {"NFC", "NFKC"}
# The characters that form one grapheme with a space after them: the class Prepend, in any Unicode up to 17.
_PREPENDED = (
    "\u0600\u0601\u0602\u0603\u0604\u0605\u06dd\u070f\u0890\u0891\u08e2\u0d4e\U000110bd\U000110cd\U000111c2\U000111c3"
    "\U000113d1\U0001193f\U00011941\U00011a3a\U00011a84\U00011a85\U00011a86\U00011a87\U00011a88\U00011a89\U00011d46"
    "\U00011f02"
)
_HIDDEN_NAME = "\uffff"  # part of the names, with spaces, that the reference gives to control tokens
_RISKY_START = 8  # characters, so that one search covers T5's hundred sentinels
_MOST_SEARCHES = 16


@dataclass(frozen=True)
class WordRules:
    """Two tables with an entry for each byte and the one after it, and the texts for which they do not hold."""

    cuts: Array
    """Whether a word ends between the two."""
    skips: Array
    """Whether the first, at the start of a word, is left out."""
    risks: Risks


def for_pipeline(pipeline: Pipeline) -> WordRules | str:
    """The rules, or else the reason why this tokenizer's words cannot be encoded one by one."""
    first, *later = pipeline.pre_tokenizers or [{"type": None}]
    keeps_spaces = first["type"] == "Metaspace" and first.get("split") is not False and first["replacement"] == "▁"
    if not (keeps_spaces or first["type"] in _DROP_SPACES) or not all(map(_ignores_position, later)):
        return "its pre-tokenizer is not known to treat each word alone"
    if not _normalizes_words_alone(pipeline.normalizers, keeps_spaces):
        return "its normalizer is not known to treat each word alone"
    # A token that is matched after normalizing cannot be looked for in the raw text.
    hidden = [token for token in pipeline.added if token.normalized and pipeline.normalizers]
    risky = {token.content[:_RISKY_START] for token in pipeline.added if _reaches_out(token)}
    if len(risky) > _MOST_SEARCHES or any(_reaches_out(t) or not _ALL_VISIBLE.fullmatch(t.content) for t in hidden):
        return "its added tokens may span words, strip spaces or match whole words only"

    cuts = np.zeros((256, 256), np.bool_)
    skips = np.zeros((256, 256), np.bool_)
    kinds = {step["type"] for step in pipeline.normalizers}
    if keeps_spaces:
        # Each word but the first starts with its space, so Metaspace adds none, and a run of spaces stays whole.
        cuts[_VISIBLE, ord(" ")] = True
    else:
        cuts[:, _SPACES] = True
        # Precompiled maps graphemes, and a mark forms one with the space before it. Such a word keeps that space.
        skips[np.ix_(_SPACES, _SPACES + _VISIBLE if "Precompiled" in kinds else range(256))] = True
    if first["type"] == "BertPreTokenizer" and kinds <= _BY_CHARACTER and not hidden:
        cuts[:, _PUNCTUATION] = True
        cuts[_PUNCTUATION, :] = True
        if any(step.get("handle_chinese_chars") for step in pipeline.normalizers):
            cuts[:, _CHINESE] = True
    for token in pipeline.added:
        if not _reaches_out(token):
            content = list(token.content.encode())
            cuts[content[:-1], content[1:]] = False
    return WordRules(cuts, skips, Risks((_HIDDEN_NAME, *sorted(risky))))


def _ignores_position(step: Step) -> bool:
    """Whether a later pre-tokenizer treats the first piece of a text like any other."""
    if step["type"] == "Metaspace":
        return step.get("prepend_scheme") != "first"
    return step["type"] in _DROP_SPACES | {"Digits", "Punctuation"}


def _reaches_out(token: AddedToken) -> bool:
    """Whether matching this token may involve the white space or the word beside it."""
    return token.lstrip or token.rstrip or token.single_word or any(map(str.isspace, token.content))


def _normalizes_words_alone(steps: list[Step], keeps_spaces: bool) -> bool:
    """Whether normalizing a text gives its normalized words, with white space wherever it had some between them."""
    maps = [step for step in steps if step["type"] == "Precompiled"]
    if len(maps) > 1 or not all(_keeps_word_edges(step["precompiled_charsmap"]) for step in maps):
        return False
    for step in steps:
        if step["type"] == "Strip":
            local = keeps_spaces and not step["strip_left"]  # only a text's last word can end in white space
        elif step["type"] == "Replace" and step["pattern"] == {"Regex": " {2,}"}:
            local = step["content"] == " " or (step["content"] == "▁" and keeps_spaces and step is steps[-1])
        elif step["type"] == "Replace":
            local = all(map(_ALL_VISIBLE.fullmatch, (step["pattern"].get("String", ""), step["content"])))
        else:
            local = step["type"] in _BY_CHARACTER | _COMPOSING | {"Precompiled"}
        if not local:
            return False
    return True


def _keeps_word_edges(charsmap: str | None) -> bool:
    """Whether SentencePiece's table of replacements keeps ASCII white space white, and visible ASCII visible.

    The reference replaces a whole grapheme if any key is a prefix of it. So no key may start a grapheme with a space.
    """
    try:
        table = _CharacterMap(base64.b64decode(charsmap or ""))
        return (
            not any(map(table.starts_a_key, " " + _PREPENDED))
            and all(table.get(space) in (" ", space) for space in ("\t", "\n", "\r", "\r\n"))
            and all(_ALL_VISIBLE.fullmatch(table.get(chr(byte))) for byte in _VISIBLE)
        )
    except (ValueError, IndexError):  # the reference says what is wrong with it
        return False


class _CharacterMap:
    """SentencePiece's table: the size of a double-array trie, the trie, and replacements that each end in a zero."""

    def __init__(self, content: bytes) -> None:
        size = int.from_bytes(content[:4], "little")
        self._units = np.frombuffer(content, "<u4", size // 4, 4)
        self._replacements = content[4 + size :]

    def starts_a_key(self, text: str) -> bool:
        return self._find(text) is not None

    def get(self, text: str) -> str:
        """The replacement of this key, or else the text itself."""
        node = self._find(text)
        if node is None or not self._units[node] & 0x100:
            return text
        start = int(self._units[self._children(node)]) & 0x7FFFFFFF
        return self._replacements[start : self._replacements.index(0, start)].decode()

    def _find(self, text: str) -> int | None:
        node = 0
        for byte in text.encode():
            node = self._children(node) ^ byte
            if int(self._units[node]) & 0x800000FF != byte:
                return None
        return node

    def _children(self, node: int) -> int:
        unit = int(self._units[node])
        return node ^ (unit >> 10 << (8 if unit & 0x200 else 0))
