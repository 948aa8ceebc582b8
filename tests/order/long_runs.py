"""Random recipes whose length, batch size, shares and sources change on the way."""

import random


def random_recipe(corpora, seed):
    rng = random.Random(seed)
    lengths = rng.choice([[8], [2, 4, 8], [3, 4, 6, 12], [4, 16]])
    names = rng.sample(["a", "b", "c", "web", "Z"], rng.randint(1, 5))
    pool_layout = rng.choice(["concat", "concat", "pack"])
    sources = {}
    for number, name in enumerate(names):
        is_pooled = not number or rng.random() < 0.4
        layout = pool_layout if is_pooled else rng.choice(["concat", "concat", "pack", "windows"])
        keys = {"layout": layout} | ({"isolate": rng.random() < 0.5} if layout == "concat" else {"overflow": "split"})
        if layout == "windows" and rng.random() < 0.5:
            keys["crop"] = {"probability": 0.5, "min_remaining": 1}
        if not is_pooled:
            keys["share"] = rng.choice([0, 0.05, 0.2, "auto"])
        if number and rng.random() < 0.4:
            keys["from_step"] = rng.randrange(1, 25)
        sources[name] = rng.choice(corpora.stock) | keys
    keys = {
        "seq_len": rng.choice(lengths),
        "batch_size": rng.randint(1, 6),
        "seed": rng.randrange(3),
        "shuffle": rng.choice([True, True, False, "blocks", "documents", "lanes"]),
        "assign": "interleave",
        "share_of": rng.choice(["targets", "targets", "rows"]),
        "order_version": rng.choice([2, 2, 2, 1]),
    }
    if len(lengths) == 4 or rng.random() < 0.3:
        keys["max_seq_len"] = lengths[-1] * rng.choice([1, 2])
    if 3 not in lengths and rng.random() < 0.25:
        keys["align"] = 2
    if rng.random() < 0.2:
        keys["bucket"] = rng.randint(2, 4)
    if any(source.get("share") == "auto" for source in sources.values()):
        keys["temperature"] = rng.choice([1, 3.3])
    keys |= {"total_tokens": rng.randint(100, 330)} if rng.random() < 0.4 else {"steps": rng.randint(10, 45)}
    shared = [name for name, source in sources.items() if "share" in source]

    def phase(start):
        settled = [name for name in shared if sources[name].get("from_step", 0) <= start.get("from_step", 0)]
        found = dict(start)
        if settled and rng.random() < 0.6:
            found["shares"] = {name: rng.choice([0, 0.1, 0.24, "auto"]) for name in settled if rng.random() < 0.7}
        if rng.random() < 0.4:
            found["batch_size"] = rng.randint(1, 9)
        if (found.get("shares") or "batch_size" in found) and rng.random() < 0.6:
            found["ramp"] = rng.choice([1, 3, 11, "20%"])
            found |= {"batch_multiple": 2} if "batch_size" in found and rng.random() < 0.3 else {}
        if rng.random() < 0.6:
            found["seq_len"] = rng.choice(lengths)
        return found | ({"restart": True} if rng.random() < 0.1 else {})

    starts = [{"from_step": step} for step in sorted(rng.sample(range(30), rng.choice([0, 1, 3, 5])))]
    starts += [{"from": f"{part}%"} for part in sorted(rng.sample(range(5, 95), rng.choice([0, 0, 1, 2])))]
    starts += [{"from_tokens": rng.randrange(200)}] * (rng.random() < 0.2)
    return corpora.recipe(sources, **keys, phases=list(map(phase, starts)))
