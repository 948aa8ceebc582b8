"""The made-up data, the tokenizer and the recipes from which a fixture is frozen."""

import json
import random

WORDS = "the loom hums as red wool and blue flax cross under a slow shuttle near café 織物 at dawn".split()  # noqa: SIM905
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

# The recipe that makes each store. Paths are relative to the fixture.
STORES = {
    "text": {"tokenizer": "bytes", "shard_bytes": 1500, "source": {"holdout": 0.25, "dedupe": True}},
    "prose": {"tokenizer": "raw/tokenizer.json", "source": {"eos": "<|end|>"}},
    "chat": {"tokenizer": "raw/tokenizer.json", "source": {"template": "raw/template.jinja", "holdout": 0.2}},
    "pairs": {"tokenizer": "bytes", "source": {"kind": "pairs"}},
    "choices": {"tokenizer": "bytes", "source": {"kind": "choices"}},
    "weighted_text": {"tokenizer": "bytes", "shard_bytes": 1500, "source": {}},
    "weighted_chat": {"tokenizer": "raw/tokenizer.json", "source": {"template": "raw/template.jinja"}},
    "weighted_choices": {"tokenizer": "bytes", "source": {"kind": "choices"}},
}


def _run(sources, arguments=None, **keys):
    sources = {name: {"store": f"stores/{name}"} | own for name, own in sources.items()}
    return {"recipe": {"seq_len": 32, "batch_size": 4, "seed": 7, "sources": sources} | keys, **(arguments or {})}


RUNS = {
    "concat": _run({"text": {}}, epochs=2, batch_size=6),
    "validation": _run({"text": {}}, {"split": "validation"}),
    "isolated": _run({"text": {"isolate": True}}, {"format": "flat"}, shuffle="blocks"),
    "windows": _run({"text": {"layout": "windows", "crop": {"probability": 0.5}}}, steps=20),
    "random": _run({"text": {"layout": "random"}}, steps=8),
    "chat": _run({"chat": {}}, {"format": "hf"}, seq_len=128, epochs=2),
    "mix": _run(
        {"prose": {"layout": "windows"}, "chat": {"share": 0.25, "layout": "windows"}},
        seq_len=96,
        steps=24,
        bucket=3,
        skip_steps=[20],
        phases=[{"from_step": 7, "shares": {"chat": 0.6}}, {"from_step": 16, "batch_size": 2}],
    ),
    "pairs": _run({"pairs": {}}, seq_len=160, epochs=2),
    "choices": _run({"choices": {"choice_dropout": 0.3}}, epochs=2),
    "weighted_text": _run({"weighted_text": {}}, epochs=2, shuffle="documents"),
    "weighted_chat": _run({"weighted_chat": {}}, {"format": "hf"}, seq_len=128, epochs=2, shuffle="lanes", align=4),
    "weighted_choices": _run({"weighted_choices": {}}, epochs=2),
}


def records():
    rng = random.Random(1)

    def say(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    def turns(count):
        return [{"role": ("user", "assistant")[turn % 2], "content": say(4)} for turn in range(count)]

    def question():
        choices = rng.sample(WORDS, rng.randint(2, 5))
        row = {"state": say(4), "question": say(4), "choices": choices, "answer": rng.randrange(len(choices))}
        return row | ({"soft": [1 / len(choices)] * len(choices), "score": 0.5} if rng.random() < 0.5 else {})

    def weighted(record):
        return record | {"loss_weight": rng.choice([0.25, 1, 3])}

    def weighted_turns(count):
        return [weighted(turn) if turn["role"] == "assistant" else turn for turn in turns(count)]

    text = [{"text": say(18)} for _ in range(48)]
    return {
        "text": text + text[:3],
        "prose": [{"text": say(30)} for _ in range(30)],
        "chat": [{"messages": turns(rng.choice([2, 4]))} for _ in range(24)],
        "pairs": [{"prompt": say(3), "chosen": "yes " + say(3), "rejected": "no " + say(3)} for _ in range(12)],
        "choices": [question() for _ in range(16)],
        "weighted_text": [weighted({"text": say(12)}) for _ in range(24)],
        "weighted_chat": [weighted({"messages": weighted_turns(rng.choice([2, 4]))}) for _ in range(16)],
        "weighted_choices": [weighted(question()) for _ in range(12)],
    }


def write_raw(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    folder.mkdir(parents=True)
    data = records()
    for name, rows in data.items():
        (folder / f"{name}.jsonl").write_bytes("".join(json.dumps(row) + "\n" for row in rows).encode())
    (folder / "template.jinja").write_bytes(TEMPLATE.encode())
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([row["text"] for row in data["prose"]], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


def store_recipe(name):
    keys = dict(STORES[name])
    source = {"files": f"raw/{name}.jsonl"} | keys.pop("source")
    return keys | {"sources": {name: source}}
