"""kind: pairs. A record gives one document: the chosen conversation, then the rejected one, each tokenized whole.

The shard array `divide` has the length of the chosen one. The messages that the two share are the prompt.
"""

from collections import Counter

from tokenloom.encode.chat.encoder import ChatEncoder, Draft, Dropped, content_hash
from tokenloom.encode.chat.shapes import Found
from tokenloom.errors import BadRecord, printable


class PairsEncoder(ChatEncoder):
    kind = "pairs"
    answers = ("chosen", "rejected")

    def _drafts(self, found: Found, counts: Counter[str]) -> list[Draft]:
        if not found.is_pair:
            raise BadRecord(
                f"no chosen and rejected answers found (fields: {printable(', '.join(list(found.loose)[:20]))}). "
                "Set fields: {chosen: NAME, rejected: NAME}."
            )
        chosen = self._shapes.conversation(found, "chosen", counts)
        rejected = self._shapes.conversation(found, "rejected", Counter())
        if chosen.messages == rejected.messages:
            raise Dropped("chosen and rejected are the same")
        pairs = enumerate(zip(chosen.messages, rejected.messages, strict=False))
        shorter = min(len(chosen.messages), len(rejected.messages))
        prompt = next((number for number, (one, other) in pairs if one != other), shorter)
        samples = []
        for side in (chosen, rejected):
            turns = [number for number, flag in enumerate(side.trained) if flag and number >= prompt]
            if not turns:
                raise Dropped("one side has no assistant's turn after the prompt that both share")
            first = turns[-1] if self._source.loss == "last" else prompt
            samples.append(self._renderer.sample(side.upto(len(side.messages), first), side.trained))
        # Pairs with one prompt go to the same split.
        group = content_hash(chosen.messages[:prompt], chosen.tools)
        return [Draft(tuple(samples), group, content_hash(chosen.messages, rejected.messages, chosen.arguments))]
