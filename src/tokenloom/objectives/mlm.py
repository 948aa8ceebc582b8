"""objective: mlm. Hides an exact number of each piece's tokens, as BERT is trained."""

from typing import Annotated

import numpy as np
from pydantic import Field

from tokenloom.arrays import Array, Ints
from tokenloom.batch.fill import IGNORE
from tokenloom.batch.objective import AT, COUNT, INPUTS, IS_FIRST, IS_LAST, SEED, TARGETS, copy_tokens
from tokenloom.compiled import kernel
from tokenloom.errors import TokenloomError
from tokenloom.hashing import digest
from tokenloom.objectives.base import SourceObjective
from tokenloom.objectives.source_tokens import SourceTokens, Token
from tokenloom.order.framing import DrawnPieces
from tokenloom.order.layout import Cut
from tokenloom.order.permutations import draw_below
from tokenloom.recipe.key_groups import Keys
from tokenloom.recipe.values import Share

_PARTS = 10**9
"""The rate is taken in so many parts, so that no count depends on floats."""


class MlmTokens(Keys):
    """Each is the tokenizer's own unless it is named."""

    mask: Token | None = None
    cls: Token | None = None
    sep: Token | None = None


class MlmKeys(Keys):
    """`rate` is the part of each piece's text that is predicted."""

    rate: Annotated[Share, Field(gt=0)] = 0.15
    tokens: MlmTokens | None = None


class MaskedTokens(SourceObjective):
    """Pieces are cut from a document's text, without its own BOS and EOS, and do not overlap."""

    name = "mlm"
    keys = MlmKeys
    default_layout = "windows"
    predicts_next = False
    default_format = "padded"

    def __init__(self, keys: MlmKeys, tokens: SourceTokens) -> None:
        named = keys.tokens or MlmTokens()
        mask = tokens.named("mask") if named.mask is None else tokens.id_of(named.mask)
        if mask is None:
            raise TokenloomError(
                "the tokenizer has no mask token. Name a token that no text has, by its text or id: "
                "objective: {name: mlm, tokens: {mask: TOKEN}}."
            )
        wrap = ((), ()) if tokens.tokenizer is None else tokens.tokenizer.wrap
        opening = _frame(named.cls, wrap[0], [tokens.named("cls"), tokens.stored_bos], tokens)
        closing = _frame(named.sep, wrap[1], [tokens.named("sep"), tokens.stored_eos], tokens)
        self.added_ids = (mask, *opening, *closing)
        control = sorted(tokens.control_ids.union(self.added_ids))
        self._is_text = np.ones(tokens.size, np.uint8)
        self._is_text[[token for token in control if token < tokens.size]] = 0
        self._text_ids = np.flatnonzero(self._is_text).astype(np.uint32)
        if not len(self._text_ids):
            raise TokenloomError("the vocabulary has only control tokens. Set another tokenizer.")
        self._mask = mask
        self._opening = np.array(opening, np.int64)
        self._closing = np.array(closing, np.int64)
        self._rate = round(keys.rate * _PARTS)
        self.cut = Cut(
            room=len(opening) + len(closing),
            skip_first=int(tokens.stored_bos is not None),
            skip_last=int(tokens.stored_eos is not None),
        )
        self.settings = {
            "rate": keys.rate,
            "mask": mask,
            "cls": opening,
            "sep": closing,
            "vocabulary": digest(tokens.size, control)[:8],
        }

    def measure(self, pieces: DrawnPieces) -> tuple[Ints, Ints]:
        return pieces.count + self.cut.room, np.maximum(1, (pieces.count * self._rate + _PARTS // 2) // _PARTS)

    def reach(self, pieces: DrawnPieces) -> tuple[Ints | int, Ints | int]:
        """A document's own BOS and EOS are read too, in case one document has text in their place."""
        return pieces.is_first * self.cut.skip_first, pieces.is_last * self.cut.skip_last

    def rewrite(self, inputs: Ints, targets: Ints, frames: Ints) -> None:
        cut = self.cut
        _wrap(inputs, targets, frames, self._opening, self._closing, cut.skip_first, cut.skip_last, self._is_text)
        _hide(
            inputs, targets, frames, len(self._opening), len(self._closing), self._mask, self._is_text, self._text_ids
        )


def _frame(named: int | str | None, wrap: tuple[int, ...], others: list[int | None], tokens: SourceTokens) -> list[int]:
    """The ids on one side of each piece: as named, as the tokenizer wraps a text, or the first of the others."""
    if named is not None:
        return [tokens.id_of(named)]
    return list(wrap) or [token for token in others if token is not None][:1]


@kernel
def _wrap(
    all_inputs: Ints,
    all_targets: Ints,
    frames: Ints,
    opening: Ints,
    closing: Ints,
    skip_first: int,
    skip_last: int,
    is_text: Array,
) -> None:
    """Puts each frame's text between the opening and the closing ids, which replace a stored BOS and EOS."""
    for frame in range(len(frames)):
        inputs = all_inputs[frames[frame, AT] :]
        targets = all_targets[frames[frame, AT] :]
        count = frames[frame, COUNT]
        has_bos = skip_first * frames[frame, IS_FIRST]
        has_eos = skip_last * frames[frame, IS_LAST]
        first = inputs[0]
        last = inputs[count - 1]
        # 1. Move the text. The targets hold all of it but the first token.
        done = copy_tokens(inputs, 0, opening, 0, len(opening))
        if not has_bos:
            inputs[done] = first
            done += 1
        done = copy_tokens(inputs, done, targets, 0, count - 1 - has_eos)
        copy_tokens(inputs, done, closing, 0, len(closing))
        # 2. A document that lacks the BOS or EOS of the others keeps its text in that place.
        if has_bos and first < len(is_text) and is_text[first]:
            inputs[len(opening) - 1] = first
        if has_eos and last < len(is_text) and is_text[last]:
            inputs[done] = last


@kernel
def _hide(
    all_inputs: Ints,
    all_targets: Ints,
    frames: Ints,
    before: int,
    after: int,
    mask: int,
    is_text: Array,
    text_ids: Array,
) -> None:
    """Chooses each frame's targets, but for `before` and `after` positions at its ends, and hides their inputs."""
    longest = 0
    for frame in range(len(frames)):
        longest = max(longest, frames[frame, INPUTS])
    places = np.empty(longest, np.uint32)
    last_id = np.uint64(len(is_text) - 1)  # a damaged store may hold any id
    for frame in range(len(frames)):
        at = frames[frame, AT]
        size = frames[frame, INPUTS]
        wanted = frames[frame, TARGETS]
        seed = frames[frame, SEED]
        every = all_targets[at : at + size]
        for i in range(len(every)):
            every[i] = IGNORE
        inputs = all_inputs[at + before : at + size - after]
        targets = every[before:]
        # 1. List the places of text. Each is written and then counted or not, which needs no branch.
        listed = np.uint64(0)
        for i in range(len(inputs)):
            places[listed] = i
            listed += np.uint64(is_text[min(np.uint64(inputs[i]), last_id)])
        found: int = np.int64(listed)  # type: ignore[assignment]
        # 2. Draw among them without replacement, as the first turns of a Fisher-Yates shuffle do.
        for turn in range(min(wanted, found)):
            drawn = turn + draw_below(seed, 3 * turn, found - turn)
            place = places[drawn]
            places[drawn] = places[turn]
            targets[place] = inputs[place]
            fate = draw_below(seed, 3 * turn + 1, 10)
            if fate < 8:
                inputs[place] = mask
            elif fate == 8:
                inputs[place] = text_ids[draw_below(seed, 3 * turn + 2, len(text_ids))]
        # 3. Where there is too little text, the first control tokens make up the count, and are not hidden.
        for i in range(len(inputs)):
            if found >= wanted:
                break
            if targets[i] == IGNORE:
                targets[i] = inputs[i]
                found += 1
