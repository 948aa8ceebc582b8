"""kind: pairs. A record gives one document: the chosen conversation, then the rejected one, each tokenized whole.

The shard array `divide` has the length of the chosen one. The messages that the two share are the prompt.
"""

from collections import Counter

from tokenloom.errors import BadRecord
from tokenloom.kinds.chat import advice
from tokenloom.kinds.chat.encoder import BLANK, ChatEncoder, Draft, RecordDropped, count_shared, is_empty
from tokenloom.kinds.chat.hashes import messages_hash, prompt_hash
from tokenloom.kinds.chat.roles import RoleValues
from tokenloom.kinds.chat.weights import ZERO_WEIGHT


class PairsEncoder(ChatEncoder):
    """The Encoder of `kind: pairs`. Reads records as ChatEncoder does, and renders both sides of each."""

    kind = "pairs"
    answers = ("chosen", "rejected")
    sides = 2

    def _drafts(self, found: RoleValues, counts: Counter[str]) -> list[Draft]:
        """The record's one document. Each side is trained only after the messages that both share."""
        if not found.is_pair:
            raise BadRecord(
                f"no chosen and rejected answers found (fields: {advice.listed(found.record)}). "
                "Set fields: {chosen: NAME, rejected: NAME}."
            )
        if not self._builder.has_weight(found):
            raise RecordDropped(ZERO_WEIGHT)
        chosen = self._builder.conversation(found, "chosen", counts)
        rejected = self._builder.conversation(found, "rejected", Counter())
        if chosen.has_weights or rejected.has_weights:
            raise BadRecord(
                "a turn or a block has a weight, and a pair's loss cannot apply it. Use 0 or 1, or set kind: chat to "
                "train on the chosen side alone."
            )
        if chosen.messages == rejected.messages:
            raise RecordDropped("chosen and rejected are the same")
        if chosen.messages and chosen.trained[-1] and is_empty(chosen.messages[-1]):
            raise RecordDropped(BLANK)
        prompt = count_shared(chosen.messages, rejected.messages)
        samples = []
        for side in (chosen, rejected):
            turns = [number for number, flag in enumerate(side.trained) if flag and number >= prompt]
            if not turns:
                raise RecordDropped("one side has no assistant's turn after the prompt that both share")
            first = turns[-1] if self._source.loss == "last" else prompt
            samples.append(self.renderer.sample(side.upto(len(side.messages), first), side.trained))
        if any(sample.lost_reasoning is not None for sample in samples):
            raise BadRecord(
                "the template leaves out the reasoning of an earlier turn of an answer. Set loss: last to compare only "
                "the last turns, or reasoning: drop."
            )
        if self._source.holdout_by == "prompt":  # as chat has it, so that no stage trains on what another holds out
            group = prompt_hash(chosen) or messages_hash(chosen.messages, rest=chosen.tools)
        else:
            group = messages_hash(chosen.messages[:prompt], rest=chosen.tools)
        content = messages_hash(chosen.messages, rejected.messages, rest=chosen.arguments)
        return [Draft(tuple(samples), group, content, self._count_controls(samples, chosen))]
