"""objective: fim. Moves the middle of some pieces to their end, so that a model learns to fill it in.

    PSM    [BOS] <pre> P <suf> S <mid> M EOS
    SPM    [BOS] <pre> <suf> S <mid> P M EOS

A piece that is not drawn stays as it is, and the room that was left for its sentinels becomes padding.
"""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from tokenloom.arrays import Ints
from tokenloom.batch.objective import AT, COUNT, INPUTS, IS_FIRST, SEED, copy_tokens
from tokenloom.compiled import kernel
from tokenloom.errors import TokenloomError
from tokenloom.objectives.base import SourceObjective
from tokenloom.objectives.source_tokens import SourceTokens, Token
from tokenloom.order.framing import DrawnPieces
from tokenloom.order.layout import Cut
from tokenloom.order.permutations import draw_below, draw_one, draw_threshold
from tokenloom.recipe.key_groups import Keys
from tokenloom.recipe.values import Share

_SPELLINGS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, OpenAI
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
)
_NO_TOKEN = -1


class Sentinels(Keys):
    """The tokens that come before each part."""

    prefix: Token
    suffix: Token
    middle: Token


def _by_role(given: Any) -> Any:
    if not isinstance(given, list | tuple):
        return given
    if len(given) != len(Sentinels.model_fields):
        raise ValueError(f"needs three tokens: prefix, suffix and middle (got {len(given)})")
    return dict(zip(Sentinels.model_fields, given, strict=True))


class FimKeys(Keys):
    """`rate` is the part of the pieces that are rearranged, and `spm` the part of those that have the suffix first."""

    rate: Share = 0.5
    spm: Share = 0.5
    tokens: Annotated[Sentinels, BeforeValidator(_by_role)] | None = None


class FillInTheMiddle(SourceObjective):
    """Each stored target is trained once in a pass, in whichever order its piece is drawn."""

    name = "fim"
    keys = FimKeys
    keeps_targets = True

    def __init__(self, keys: FimKeys, tokens: SourceTokens) -> None:
        sentinels = _sentinels(keys.tokens, tokens)
        bos = tokens.stored_bos
        eos = tokens.eos_id if tokens.stored_eos is None else tokens.stored_eos
        self._has_eos = eos is not None
        self._stores_eos = tokens.stored_eos is not None
        self._rate = draw_threshold(keys.rate)
        self._spm = draw_threshold(keys.spm)
        self._ids = np.array([*sentinels, *(_NO_TOKEN if token is None else token for token in (bos, eos))])
        # The fourth position is for the EOS of a piece that has none of its own.
        if self._stores_eos:
            self.cut = Cut(room=3, room_if_cut=1)
        else:
            self.cut = Cut(room=3 + int(self._has_eos))
        self.steady = keys.rate in (0, 1)
        self.added_ids = (*sentinels, *([] if eos is None else [eos]))
        self.settings = {"rate": keys.rate, "spm": keys.spm, "tokens": sentinels, "bos": bos, "eos": eos}

    def measure(self, pieces: DrawnPieces) -> tuple[Ints, Ints]:
        # A later piece's first input is the last target of the piece before it, so <pre> takes its place.
        added = 2 + pieces.is_first
        if self._has_eos:
            added += ~pieces.is_last if self._stores_eos else 1
        inputs = pieces.count + np.where(pieces.seed <= self._rate, added, 0)
        return inputs, inputs

    def rewrite(self, inputs: Ints, targets: Ints, frames: Ints) -> None:
        _rearrange(inputs, targets, frames, self._ids, self._spm)


def _sentinels(named: Sentinels | None, tokens: SourceTokens) -> list[int]:
    """The ids of the prefix's, the suffix's and the middle's sentinel."""
    if named is not None:
        ids = [tokens.id_of(token) for token in (named.prefix, named.suffix, named.middle)]
        if len(set(ids)) < len(ids):
            raise TokenloomError(f"tokens: a model could not tell the parts apart by {ids}. Name three different ones.")
        return ids
    for spellings in _SPELLINGS:
        ids = [token for token in map(tokens.find, spellings) if token is not None]
        if len(ids) == len(spellings):
            return ids
    raise TokenloomError(
        "the tokenizer has no sentinels in a usual spelling, such as <fim_prefix>. Name three tokens that no text has, "
        "by their text or id: objective: {name: fim, tokens: [PREFIX, SUFFIX, MIDDLE]}."
    )


@kernel
def _rearrange(all_inputs: Ints, all_targets: Ints, frames: Ints, ids: Ints, spm: int) -> None:
    """Rewrites the frames that have room for sentinels. `ids` has those three, then BOS and EOS."""
    for frame in range(len(frames)):
        count = frames[frame, COUNT]
        size = frames[frame, INPUTS]
        if size == count:
            continue
        inputs = all_inputs[frames[frame, AT] :]
        targets = all_targets[frames[frame, AT] :]
        # 1. Gather the piece's tokens in the inputs. Its text is start:stop, without BOS and EOS.
        inputs[count] = targets[count - 1]
        is_first = frames[frame, IS_FIRST]
        has_bos = is_first and inputs[0] == ids[3]
        gets_eos = size - count - is_first == 3
        has_eos = not gets_eos and inputs[count] == ids[4]
        start = 0 if is_first and not has_bos else 1
        stop = count if has_eos else count + 1
        # 2. Cut the text at two uniform places.
        seed = frames[frame, SEED]
        one = start + draw_below(seed, 1, stop - start + 1)
        other = start + draw_below(seed, 2, stop - start + 1)
        middle = min(one, other)
        suffix = max(one, other)
        is_spm = draw_one(seed, 0) <= spm
        # 3. Write all but the first token of the new order as the targets.
        done = 0
        if has_bos:
            targets[0] = ids[0]
            done = 1
        if not is_spm:
            done = copy_tokens(targets, done, inputs, start, middle)
        targets[done] = ids[1]
        done = copy_tokens(targets, done + 1, inputs, suffix, stop)
        targets[done] = ids[2]
        done = copy_tokens(targets, done + 1, inputs, start if is_spm else middle, suffix)
        if has_eos or gets_eos:
            targets[done] = ids[4]
        # 4. The inputs are the targets, one position later.
        if not has_bos:
            inputs[0] = ids[0]
        copy_tokens(inputs, 1, targets, 0, size - 1)
