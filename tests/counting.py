"""Corpora whose tokens count up, so that a wrong batch is plain to the eye, and random recipes over them.

Word "n" is token n. In a masked corpus a token carries no loss if it is over UNTRAINED or starts its document.
"""

import dataclasses
import functools
import itertools
import json
import random

import numpy as np
import pytest
import tokenizers

import tokenloom as tl
from tokenloom.kinds.text import encoder

BOS, UNTRAINED, VOCABULARY = 1, 2000, 4000


class MaskingEncoder(encoder.TextEncoder):
    """Gives a loss mask to the sources that read the field "masked"."""

    def __init__(self, source, *rest):
        super().__init__(source, *rest)
        self.masked = source.fields == {"text": "masked"}

    def encode(self, records):
        for encoded in super().encode(records):
            trained = encoded.tokens < UNTRAINED
            trained[np.cumsum(encoded.lengths) - encoded.lengths] = False
            runs = np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
            yield dataclasses.replace(encoded, runs=runs) if self.masked else encoded


class Corpora:
    """Writes corpora to one folder, and has one cache for them all."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, itertools.count()
        vocabulary = {str(token): token for token in range(VOCABULARY)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(folder / "tokenizer.json"))
        self.common = {"tokenizer": str(folder / "tokenizer.json"), "cache_dir": str(folder / "cache")}

    def source(self, lengths, first=10, trained=None, **keys):
        """Documents of these lengths. `trained(token)` gives the source a mask."""
        tokens, field = itertools.count(first), "masked" if trained else "text"
        path = self.folder / f"{next(self._numbers)}.jsonl"
        with path.open("w") as file:
            for length in lengths:
                words = [token % UNTRAINED for token in itertools.islice(tokens, length)]
                words = [token + UNTRAINED * bool(trained and not trained(token)) for token in words]
                print(json.dumps({field: " ".join(map(str, words))}), file=file)
        return {"files": str(path), "fields": {"text": field}} | keys

    def recipe(self, sources, **keys):
        return self.common | {"seq_len": 8, "batch_size": 4, "sources": sources} | keys

    def loader(self, sources, **keys):
        arguments = {name: keys.pop(name) for name in LOADER_ARGUMENTS if name in keys}
        return tl.Loader(self.recipe(sources, **keys), **{"tensors": "numpy"} | arguments)

    @functools.cached_property
    def stock(self):
        """Sources of many shapes: one token, one document, repeated lengths, holdout gaps, dense and rare masks."""
        rng = random.Random(0)

        def lengths(count, longest):
            return [rng.randint(1, longest) for _ in range(count)]

        return [
            self.source([1, 3, 1]),
            self.source([57], bos=BOS),
            self.source(lengths(9, 40), bos=BOS),
            self.source(lengths(90, 6), bos=BOS, holdout=0.3),
            self.source(lengths(40, 25), holdout=0.3),
            self.source([4] * 70, bos=BOS),
            self.source([45], trained=lambda token: token % 20 < 6, bos=BOS),
            self.source(lengths(40, 25), trained=lambda token: token % 11 < 6, bos=BOS, holdout=0.3),
            self.source(lengths(30, 30), trained=lambda token: token % 150 == 0, bos=BOS),
        ]

    def random_recipe(self, seed):
        rng = random.Random(seed)
        names = rng.sample(["a", "b", "c", "web", "Z", "é"], rng.choice([1, 1, 2, 2, 3, 4]))
        sources = {name: _random_layout(rng, rng.choice(self.stock)) for name in names}
        keys = {
            "seq_len": rng.choice([1, 3, 7, 8, 12, 16, 21, 64]),
            "batch_size": rng.randint(1, 7),
            "seed": rng.choice([0, 1, -5, 2**70]),
            "shuffle": rng.choice([True, True, False, "blocks"]),
            "share_of": rng.choice(["targets", "targets", "rows"]),
            "shard_bytes": rng.choice([200, 1 << 20]),
        }
        if rng.random() < 0.35:
            keys["bucket"] = rng.randint(1, 6)
        by_steps = rng.random() < 0.55
        shared = [name for name in names if rng.random() < 0.6][: len(names) - (not by_steps)]

        def shares(least):
            weights = [rng.randint(least, 3) for _ in shared]
            if not any(weights):
                weights = [1] * len(shared)
            total = sum(weights) + (rng.choice([least, 1, 3, 7]) if len(shared) < len(names) else 0)
            return {name: weight / total for name, weight in zip(shared, weights, strict=True)}

        for name, share in shares(1).items():
            sources[name]["share"] = share
        if by_steps:
            keys["steps"] = rng.randint(1, 50)
            keys["phases"] = [
                {"from_step": step}
                | ({"shares": shares(0)} if rng.random() < 0.7 else {})
                | ({"batch_size": rng.randint(1, 7)} if rng.random() < 0.5 else {})
                for step in sorted(rng.sample(range(1, 40), rng.choice([0, 0, 1, 3])))
            ]
        else:
            keys |= {"epochs": rng.randint(1, 3), "drop_last": rng.random() < 0.3}
            keys["seq_len"] = max(keys["seq_len"], 3 + 4 * bool(shared))
        return self.recipe(sources, **keys)

    def data(self, recipe, split="train"):
        """The documents of each source, as the reference takes them."""
        found = {}
        for name, stores in tl.prepare(recipe).items():
            if split in stores:
                masked, store = recipe["sources"][name]["fields"]["text"] == "masked", stores[split]
                documents = [
                    [(token, not masked or (at > 0 and token < UNTRAINED)) for at, token in enumerate(ids.tolist())]
                    for ids in store
                ]
                found[name] = documents, masked
        return found


LOADER_ARGUMENTS = ("split", "rank", "world_size", "format", "tensors", "device", "prepare", "augment")


def _random_layout(rng, source):
    keys = {"layout": rng.choice(["concat", "pack", "windows", "random"][: 3 + ("bos" in source)])}
    if keys["layout"] in ("concat", "random"):
        keys["isolate"] = rng.random() < 0.5
    else:
        keys["overflow"] = rng.choice(["split", "split", "truncate", "drop"])
    if keys["layout"] == "windows" and rng.random() < 0.7:
        keys["crop"] = {"probability": rng.choice([0, 0.3, 1]), "min_remaining": rng.randint(1, 4)}
    return source | keys


@functools.cache
def _shared(folder):
    (folder / "counting").mkdir()
    return Corpora(folder / "counting")


@pytest.fixture
def corpora(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(encoder, "TextEncoder", MaskingEncoder)
    return _shared(tmp_path_factory.getbasetemp())


def plain(batch):
    """A batch as lists and numbers, which == compares."""
    return {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}


def served(batches):
    return [(batch.step, plain(batch)) for batch in batches]


def targets_of(batches):
    return [target for batch in batches for target in batch["targets"].reshape(-1).tolist() if target != -100]
