import gzip
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenloom as tl
from tokenloom.cache.cache import Cache
from tokenloom.storage.local import LocalPath
from tokenloom.store.verify import Verifier


def contents(cache):
    areas = ("stores", "shards", "tokenizers")
    return {path: path.read_bytes() for area in areas for path in (cache / area).rglob("*") if path.is_file()}


def test_a_flipped_byte_in_any_file_is_named_and_repaired(run, web, cache, flip, tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "document": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(tmp_path / "tokenizer.json"))
    arguments = web, "--tokenizer", "tokenizer.json"
    run("prepare", *arguments)
    sound = contents(cache)
    assert run("verify", *arguments, "--json").json["sources"]["web"]["files"] == len(sound)
    for path in {path.name: path for path in sound}.values():
        flip(path, len(sound[path]) // 2)
        found = run("verify", *arguments)
        assert found.status == 1 and str(path) in found.out
        mended = run("verify", *arguments, "--repair", "--json")
        assert (mended.status, mended.json["sources"]["web"]["shards_built"]) == (0, "shards" in path.parts)
        assert contents(cache) == sound


@pytest.mark.parametrize("pattern", ["manifest.json", "shards/*/shard.json", "shards/*/tokens.npy"])
def test_every_byte_of_a_file_counts(run, write, flip, tmp_path, pattern):
    run("prepare", write("a.jsonl", ["hello"]), "--tokenizer", "bytes", "--out", "out")
    path = next((tmp_path / "out").glob(pattern))
    for at in range(path.stat().st_size):
        flip(path, at, 2)
        (verifier := Verifier()).standalone(LocalPath(tmp_path / "out"))
        assert [fault.folder / fault.file for fault in verifier.faults] == [LocalPath(path)]
        flip(path, at, 2)


def test_a_damaged_manifest_hides_nothing(run, web, cache, flip):
    tokens = tl.prepare(web)["web"]["train"].fingerprint
    Cache(cache).index(tokens, "lengths", lambda _: {"order": np.arange(9)})
    for pattern in ("stores/*/manifest.json", "shards/*/tokens.npy", "indexes/*/order.npy"):
        flip(next(cache.glob(pattern)))
    assert [one["part"] for one in run("verify", web, "--json").json["sources"]["web"]["faults"]] == [
        "manifest",
        "shard",
    ]
    mended = run("verify", web, "--repair", "--json").json["sources"]["web"]
    assert [one["part"] for one in mended["repaired"]] == ["manifest", "shard", "index"]
    assert run("verify", web).status == 0


def test_a_lost_shard_of_one_long_file_is_the_only_one_rebuilt(run, make_recipe, cache, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "some words of text"}\n' * 100))
    recipe = make_recipe({"web": {"files": "a.jsonl.gz"}}, shard_bytes=500)
    run("prepare", recipe)
    sound = contents(cache)
    shutil.rmtree(next(cache.glob("shards/*-1")))
    assert run("verify", recipe, "--repair", "--json").json["sources"]["web"]["shards_built"] == 1
    assert contents(cache) == sound


def test_a_store_folder_is_verified_but_not_repaired(run, web, flip, tmp_path):
    run("prepare", web, "--out", "out")
    assert run("verify", "out").status == 0
    flip(path := next(tmp_path.glob("out/shards/*/tokens.npy")))
    (tmp_path / "out" / "manifest.json").unlink()
    found = run("verify", "out", "--repair")
    assert found.status == 1 and f"shard {path.parent.name}" in found.out and "no raw files" in found.out
    assert path.exists()


def test_what_was_never_prepared_is_not_sound(run, web, cache):
    found = run("verify", web, "--repair")
    assert found.status == 1 and "not prepared" in found.out and not (cache / "shards").exists()
