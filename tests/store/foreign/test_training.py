import os
import pickle
import shutil

import pytest
import token_files as tf
from token_files import batches, documents, flat, listed, stores

import tokenloom as tl
from tokenloom.cache import file_hashes


def recipe(tokens, **source):
    return {"seq_len": 16, "batch_size": 4, "sources": {"data": {"tokens": tokens, **source}}}


@pytest.mark.parametrize("layout", ["concat", "pack", "windows", "random"])
@pytest.mark.parametrize("dtype", ["uint16", "int64"])
def test_batches_equal_those_of_the_same_documents_that_we_tokenized(tmp_path, text, layout, dtype):
    found = listed(tl.prepare(text)["web"]["train"])
    files = [tf.megatron(tmp_path / "a", found[:25], dtype), tf.megatron(tmp_path / "b", found[25:], dtype)]
    other = {"records": [f"other {number}" for number in range(9)], "share": 0.25}
    ours, theirs = (
        text | {"sources": {"web": source | {"layout": layout}, "other": other}}
        for source in (text["sources"]["web"], {"tokens": files})
    )
    assert batches(theirs) == batches(ours)


def test_the_cache_holds_no_tokens_and_names_no_file_to_open(tmp_path, cache):
    first = stores(tf.megatron(tmp_path / "a", documents()))["train"]
    assert not list(cache.rglob("tokens.npy"))
    for ending in (".bin", ".idx"):
        (tmp_path / f"a{ending}").rename(tmp_path / f"b{ending}")
    with pytest.raises(tl.TokenloomError, match="has to stay"):
        first[0]
    assert batches(recipe(tmp_path / "b"), prepare=False)


def test_an_edit_is_a_miss_and_stops_a_store_that_is_open(tmp_path):
    before = stores(path := tf.llmc(tmp_path / "a", [[3, 4, 5]]))["train"]
    os.utime(tf.llmc(path, [[3, 4, 6]]), (1, 1))
    with pytest.raises(tl.TokenloomError, match="has changed since"):
        before[0]
    with pytest.raises(tl.TokenloomError, match=r"edited: .*a\.bin"):
        tl.Loader(recipe(path), prepare=False)
    assert listed(stores(path)["train"]) == [[3, 4, 6]]


def test_documents_are_deduplicated_held_out_and_sampled(tmp_path):
    found = documents(count=100)
    files = [tf.datatrove(tmp_path / name, found) for name in "ab"]
    splits = stores(files, {"shard_bytes": 1024}, dedupe=True, holdout=0.2, sample=30)
    train, validation = listed(splits["train"]), listed(splits["validation"])
    assert len(train) == 30 and 5 < len(validation) < 40 and splits["train"].counts["duplicates"] >= 100
    assert all(document in found and document not in validation for document in train)


def test_a_holdout_of_a_few_long_documents_points_to_separator(tmp_path):
    files = [str(tf.llmc(tmp_path / name, documents()[first:])) for first, name in enumerate("ab")]
    with pytest.raises(tl.TokenloomError, match="separator"):
        stores({"files": files}, holdout=1e-9)


def test_a_separator_that_never_occurs_is_pointed_out(tmp_path):
    with pytest.warns(match="separator"):
        stores({"files": tf.llmc(tmp_path / "a", documents()), "separator": 999})


def test_without_a_tokenizer_the_vocabulary_is_that_of_the_ids(tmp_path):
    keys = recipe(tf.megatron(tmp_path / "a", documents()))
    keys["sources"]["wide"] = {"tokens": tf.llmc(tmp_path / "b", [[5, 70_000, 6]], "uint32")}
    loader = tl.Loader(keys, tensors="numpy")
    assert (loader.vocab_size, loader.tokenizer) == (70_001, None)
    assert 70_000 in flat(flat(batch["targets"] for batch in batches(keys)))
    with pytest.raises(tl.TokenloomError, match="needs a tokenizer"):
        _ = loader[0].num_bytes


def test_ids_beyond_the_tokenizer_are_refused_by_file(tmp_path):
    files = [tf.llmc(tmp_path / "a", [[1, 255]]), tf.llmc(tmp_path / "b", [[1, 256]])]
    with pytest.raises(tl.TokenloomError, match=r"b\.bin: has the id 256"):
        stores(files, {"tokenizer": "bytes"})


def test_random_rows_need_a_bos_and_find_one_where_documents_have_it(tmp_path):
    def firsts(tokens, **keys):
        found = batches(recipe(tokens, layout="random", **keys), steps=9)
        return {row[0] for batch in found for row in batch["input_ids"]}

    path = tf.llmc(tmp_path / "a", documents())
    with pytest.raises(tl.TokenloomError, match="BOS"):
        firsts(path)
    assert firsts(path, bos=500) == {500}
    assert firsts({"files": path, "separator": 1}) == firsts(tf.megatron(tmp_path / "b", documents())) == {1}


def test_keys_for_text_are_refused(tmp_path):
    with pytest.raises(tl.TokenloomError, match='"eos" has no effect'):
        stores("a.bin", eos=True)
    with pytest.raises(tl.TokenloomError, match="Move it under tokens"):
        stores("a.bin", dtype="uint16")


def test_a_store_and_a_loader_can_be_pickled(tmp_path):
    store = stores(path := tf.megatron(tmp_path / "a", documents()))["train"]
    assert listed(pickle.loads(pickle.dumps(store))) == documents()
    loader = tl.Loader(recipe(path), tensors="numpy")
    assert (pickle.loads(pickle.dumps(loader))[1]["input_ids"] == loader[1]["input_ids"]).all()


def test_commands_take_token_files_directly(tmp_path, run):
    tf.bare(tmp_path / "a", [[300, 301, 302, 303]])
    flags = ["a.bin", "--set", "tokens.dtype=uint16", "--seq-len", 8, "--batch-size", 1]
    assert run("prepare", *flags, "--check").status == 1
    assert "one document" in run("prepare", *flags).out
    assert "300⟦ 301 302 303⟧" in run("show", *flags, "--layout", "windows").out
    assert [run(command, *flags).status for command in ("plan", "report", "verify")] == [0, 0, 0]
    assert run("cache", "--prune").status == run("prepare", *flags, "--check").status == 0
    assert run("verify", *flags).status == 0


def test_find_reads_the_files_in_place(tmp_path, run):
    tf.megatron(tmp_path / "a", [list(b"one needle"), [], list(b"two pins")], "int64")
    flags = ["a", "--seq-len", 8, "--batch-size", 1]
    assert "a.bin:3" in run("find", *flags, "--text", "pins", "--tokenizer", "bytes").out
    assert "needs a tokenizer" in run("find", *flags, "--text", "pins").err
    assert [run("find", *flags, "--record", f"a.bin:{line}").status for line in (1, 2)] == [0, 2]


def test_an_interrupted_run_goes_on_from_its_finished_shards(tmp_path, cache):
    path = tf.megatron(tmp_path / "a", documents(count=100))
    stores(path, {"shard_bytes": 1024})
    shards = sorted(cache.glob("shards/*"), key=lambda shard: int(shard.name.partition("-")[2]))
    (manifest,) = cache.glob("stores/*/manifest.json")
    expected = manifest.read_bytes()
    for folder in [manifest.parent, *shards[2:]]:
        shutil.rmtree(folder)
    stores(path, {"shard_bytes": 1024})
    assert len(shards) > 3 and manifest.read_bytes() == expected


def test_parts_share_out_the_files(tmp_path, run):
    files = [tf.llmc(tmp_path / name, documents(seed)).name for seed, name in enumerate("abcd")]
    assert [run("prepare", *files, "--part", part).status for part in ("0/2", "1/2")] == [0, 0]
    assert run("prepare", *files, "--json").json["sources"]["data"]["shards_built"] == 0


def test_token_files_mix_with_a_cache_on_object_storage_and_can_be_copied_there(tmp_path, run, text, s3):
    text["sources"]["data"] = {"tokens": tf.megatron(tmp_path / "a", documents(), "int64").name}
    expected = batches(text)
    assert batches(text, cache_dir=f"{s3}/cache") == expected
    assert run("prepare", "a.bin", "--out", f"{s3}/store").status == 0
    text["sources"]["data"] = {"store": f"{s3}/store"}
    assert batches(text) == expected


def test_prepare_out_writes_a_store_that_needs_the_files_no_more(tmp_path, run, cache):
    for name in "ab":
        tf.megatron(tmp_path / name, documents(top=1000), "int64")
    keys = recipe(["a", "b"], holdout=0.2) | {"shard_bytes": 1024}
    expected = batches(keys)
    assert "written to" in run("prepare", keys, "--out", "out").out
    assert "already in" in run("prepare", keys, "--out", "out").out
    (tmp_path / "a.bin").unlink()
    shutil.rmtree(cache)
    assert run("verify", "out").status == 0
    keys["sources"] = {"data": {"store": "out"}}
    assert batches(keys) == expected
    with pytest.raises(tl.TokenloomError, match="ids up to"):
        tl.Loader(keys, tokenizer="bytes")


def test_verify_repairs_the_store_and_finds_silent_damage_in_the_files(tmp_path, run, cache, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLED_NS", -(10**18))
    keys = recipe((path := tf.megatron(tmp_path / "a", documents())).name) | {"shard_bytes": 1024}
    expected = batches(keys)
    sorted(cache.glob("shards/*/offsets.npy"))[1].write_bytes(b"")
    assert run("verify", keys).status == 1
    assert run("verify", keys, "--repair", "--json").json["sources"]["data"]["shards_built"] == 1
    assert batches(keys) == expected

    before, stat = os.stat(path), os.stat
    monkeypatch.setattr(os, "stat", lambda name, **more: before if str(name) == str(path) else stat(name, **more))
    path.write_bytes(b"\x09" + path.read_bytes()[1:])
    outcome = run("verify", keys, "--repair")
    assert outcome.status == 1 and "a.bin: its content has changed" in outcome.out
