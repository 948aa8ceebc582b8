"""The text of prompts, from the JSON in which they are served. Their tokens lack the calls of tools."""

import json
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np

from tokenloom.arrays import Ints, bounds
from tokenloom.kinds import own_spans
from tokenloom.kinds.chat.turn_spans import SHARED_ROLES
from tokenloom.kinds.content import Content
from tokenloom.kinds.prompts.stored import AS_TEXT, PROMPTS, SIZES
from tokenloom.store.shard import Shard

BETWEEN_MESSAGES = "\n\n"


def own_characters(messages: list[dict[str, Any]]) -> list[tuple[int, int]]:
    """Where the messages other than system prompts lie in the text that joins all."""
    spans = []
    start = 0
    for message in messages:
        stop = start + len(message["content"])
        if message["role"] not in SHARED_ROLES:
            spans.append((start, stop))
        start = stop + len(BETWEEN_MESSAGES)
    return spans


def content(shard: Shard, shared: bool) -> Content:
    data = shard.checked(PROMPTS.array).data
    edges = bounds(shard.checked(SIZES.array)[:, 0])
    own = own_spans.read(shard) if shard.info.counts.get(AS_TEXT) and not shared else None

    def parts(row: int) -> Iterator[str]:
        prompt = msgspec.json.decode(data[edges[row] : edges[row + 1]])
        if own is not None:
            spans, firsts = own
            yield from (prompt[start:stop] for start, stop in spans[firsts[row] : firsts[row + 1]].tolist())
        elif isinstance(prompt, str):
            yield prompt
        else:
            for message in prompt:
                if shared or message["role"] not in SHARED_ROLES:
                    yield from filter(None, (message.get("reasoning_content"), message["content"]))
                    for call in message.get("tool_calls", ()):
                        yield call["function"]["name"]
                        yield json.dumps(call["function"]["arguments"], ensure_ascii=False)

    def strings(rows: Ints) -> list[str]:
        return [BETWEEN_MESSAGES.join(parts(row)) for row in rows.tolist()]

    return Content(np.zeros((0, 2), np.int64), np.zeros(len(edges), np.int64), strings)
