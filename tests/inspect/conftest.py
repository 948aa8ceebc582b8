import json
import random

import pytest
from counting import corpora  # noqa: F401


def _record(kind, rng, name):
    question, answer = f"question {name}?" + "q" * rng.randrange(40), f"answer {name}." + "a" * rng.randrange(40)
    if kind == "chat":
        return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    if kind == "pairs":
        return {"prompt": question, "chosen": answer, "rejected": "n" * rng.randint(1, 60)}
    return {"question": question, "choices": [answer, "no", "never"][: rng.randint(2, 3)], "answer": 0}


@pytest.fixture
def recipe_of_kind(tmp_path):
    """Makes seeded recipes of two sources of chat, pairs or choices. Some documents are too long for a row."""

    def make(kind, seed):
        rng, sources = random.Random(seed), {}
        for name, count in (("a", 23), ("b", 11)):
            path = tmp_path / f"{name}.jsonl"
            path.write_text("".join(json.dumps(_record(kind, rng, f"{name}{n}")) + "\n" for n in range(count)))
            sources[name] = {"files": str(path), "kind": kind}
            if kind == "chat":
                sources[name]["layout"] = layout = rng.choice(["pack", "windows", "concat"])
                if layout != "concat":
                    sources[name]["overflow"] = rng.choice(["drop", "truncate", "split"])
                if layout == "windows":
                    sources[name]["crop"] = {"probability": 0.5}
            elif kind == "pairs":
                sources[name]["overflow"] = rng.choice(["drop", "truncate"])
        if seed % 3:
            sources["b"]["share"] = 0.3
        keys = {"epochs": 2, "drop_last": seed % 4 == 2} if seed % 2 == 0 else {"steps": 25}
        if seed % 2:
            keys["phases"] = [{"from_step": 9, "batch_size": 3}]
        if kind != "choices" and seed % 3 == 1:
            keys["bucket"] = 3
        return {"tokenizer": "bytes", "seq_len": 128, "batch_size": 4, "seed": seed, "sources": sources} | keys

    return make
