"""Made-up pages with a score, a topic and an author, for the tests of columns."""

import json

import tokenloom as tl

TOPICS = ("maths", "news", "code")


def page(n):
    meta = {"score": n % 5 + 1}
    return {
        "id": f"p{n}",
        "text": f"page {n} " + "ab" * (n % 17),
        "meta": meta,
        "topic": TOPICS[n % 3],
        "author": n % 20,
    }


def write_pages(folder, count=200):
    (folder / "web.jsonl").write_text("".join(json.dumps(page(n)) + "\n" for n in range(count)))
    return str(folder / "web.jsonl")


def recipe(top=None, **source):
    keys = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 4, "shard_bytes": 2048}
    return keys | {"sources": {"web": source}} | (top or {})


def loader(keys, **arguments):
    return tl.Loader(keys, tensors="numpy", **arguments)


def served(keys, name="id", world_size=1, **arguments):
    """The value of each document that starts in some row."""
    ranks = (loader(keys, rank=rank, world_size=world_size, **arguments) for rank in range(world_size))
    pairs = (zip(batch.segments, batch.columns[name], strict=True) for one in ranks for batch in one)
    return [value for batch in pairs for segment, value in batch if segment.start == 0]
