"""Small corpora, and ways to prepare them and read them back, for the tests of preparing and of stores."""

import json
import os
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import tokenizers

import tokenloom as tl

BOS = 255


def sentences(count, seed=0):
    """Distinct texts of uneven length."""
    rng = random.Random(seed)
    return [
        f"{seed}.{n} " + " ".join(rng.choices(["loom", "é", "weft", "布"], k=rng.randrange(9))) for n in range(count)
    ]


def jsonl(path, records):
    """Saves records, where a string is a record's text and bytes are a line as it is."""
    lines = [
        r if isinstance(r, bytes) else json.dumps({"text": r} if isinstance(r, str) else r).encode() for r in records
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(line + b"\n" for line in lines))
    return path


def recipe(tokenizer="bytes", **keys):
    """A recipe of one source, named "s". Each key goes where it belongs."""
    top = {key: keys.pop(key) for key in list(keys) if key in tl.Recipe.model_fields}
    return {"tokenizer": tokenizer, "sources": {"s": keys}, **top}


def splits(**keys):
    return tl.prepare(recipe(**keys))["s"]


def train(**keys):
    return splits(**keys)["train"]


def texts(store):
    """The documents of a store that the `bytes` tokenizer made."""
    return [bytes(ids[1:].tolist()).decode() for ids in store]


def origins(store):
    return [(Path(file).name, line) for file, line in map(store.origin, range(len(store)))]


def shards(cache):
    """Each shard's name, and the inode that shows whether it was written again."""
    return {path.name: path.stat().st_ino for path in cache.glob("shards/*")}


def word_tokenizer(path, words, added=()):
    """Saves a tokenizer.json in which each word's id is its place."""
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, unk_token=words[0])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(added))
    path.parent.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(path))
    return path


def start(script, *arguments, **environment):
    """Runs Python code in a process of its own, with the test's cache."""
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment)


def output(process):
    printed, _ = process.communicate(timeout=120)
    assert process.returncode == 0
    return printed.strip()
