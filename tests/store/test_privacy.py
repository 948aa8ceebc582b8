"""What is passed on holds no removed document, no path of this machine and no password."""

import os
import stat

import pytest
from chat_reference import CHATML, tokenizer_for
from promises import observed
from training import write

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")

KINDS = {
    "text": lambda word, n: {"text": word},
    "chat": lambda word, n: {"prompt": word, "completion": "Yes" * (n % 3 + 1)},
    "pairs": lambda word, n: {"prompt": word, "chosen": "Yes" * (n % 3 + 1), "rejected": "No"},
    "choices": lambda word, n: {
        "question": word,
        "choices": [f"{word}!", "b", "c"][: 2 + n % 2],
        "soft": [1] * (2 + n % 2),
    },
    "labels": lambda word, n: {"state": [n, 1], "text": word, "label": f"class {n % 40}"},
}


def contents(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", KINDS)
def test_a_written_store_has_only_the_documents_of_its_splits(run, tmp_path, kind):
    words = [f"secret{n % 90:03}" for n in range(120)]
    source = {"files": write(tmp_path / "a.jsonl", [KINDS[kind](word, int(word[6:])) for word in words])}
    source |= {"dedupe": True, "holdout": 0.3, "sample": 20, "max_validation": 9}
    source |= {"kind": "choices"} if kind == "labels" else {}
    keys = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 4, "shard_bytes": 700}
    assert run("prepare", keys | {"sources": {"s": source}}, "--out", "out").status == 0
    assert "already in" in run("prepare", "recipe.yaml", "--out", "out").out
    assert run("verify", "out").status == 0

    stores = tl.prepare("recipe.yaml")["s"]
    kept = [words[store.origin(n)[1] - 1] for store in stores.values() for n in range(len(store))]
    written = contents(tmp_path / "out")
    assert len(kept) == 29 and {word for word in words if word.encode() in written} == set(kept)
    for split, store in tl.prepare("out")["out"].items():
        assert sum(shard.documents for shard in store._files.manifest.shards) == 29
        assert [store.origin(n) for n in range(len(store))] == [
            ("a.jsonl", stores[split].origin(n)[1]) for n in range(len(store))
        ]
        loaders = [
            tl.Loader(keys, sources={"s": own}, split=split, tensors="numpy") for own in (source, {"store": "out"})
        ]
        assert list(map(observed.of_batch, loaders[0])) == list(map(observed.of_batch, loaders[1]))
        assert loaders[0].labels == loaders[1].labels


def test_no_path_of_this_machine_reaches_a_store_or_a_report(run, tmp_path):
    home = tmp_path / "home_of_ann"
    tokenizer_for().save_pretrained(home / "model")
    (home / "mine.jinja").write_text(CHATML)
    records = [{"prompt": "Hi", "completion": "Yo"}, {"prompt": "Hi", "completion": "Yo", "tools": [{"name": "f"}]}]
    files = [write(home / folder / "a.jsonl", records) for folder in "xy"]
    source = {"files": files, "template": str(home / "mine.jinja"), "on_error": "skip"}
    keys = {"tokenizer": str(home / "model"), "seq_len": 64, "batch_size": 2, "sources": {"s": source}}
    assert run("prepare", keys, "--out", "out").status == run("report", keys).status == 0
    for data in (
        contents(tmp_path / "out"),
        (tmp_path / "report.html").read_bytes(),
        run("report", keys, "--json").out.encode(),
    ):
        assert b"home_of_ann" not in data and b"x/a.jsonl" in data


@pytest.mark.skipif(os.name != "posix", reason="needs modes")
def test_the_default_cache_is_private_and_a_named_one_follows_the_umask(tmp_path, monkeypatch):
    def modes(folder):
        return {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.glob("s*/**/*"))}

    monkeypatch.delenv("TOKENLOOM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    keys, before = {"tokenizer": "bytes", "sources": {"s": {"records": ["a"]}}}, os.umask(0o002)
    try:
        for _ in ("new", "made by an earlier release"):
            tl.prepare(keys)
            assert stat.S_IMODE((tmp_path / "tokenloom").stat().st_mode) == 0o700
            (tmp_path / "tokenloom").chmod(0o755)
        tl.prepare(keys, cache_dir=tmp_path / "named")
    finally:
        os.umask(before)
    assert modes(tmp_path / "named") == {0o775, 0o664}


URL = "https://ann:hunter2@127.0.0.1:9/a.jsonl?sig=hunter2"


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer": URL},
        {"seq_len": URL},
        {"sources": {"s": {"tokens": URL}}},
        {"sources": {"s": {"records": [{"prompt": "a", "completion": "b"}], "template": URL}}},
        {"sources": {"s": {"files": {"train": {"url": URL}}}}},
        *({"sources": {"s": {"files": URL.replace("://", slip)}}} for slip in (":/", "//", ":", "x://")),
        {"sources": {"s": {"store": URL.replace("://", ":/")}}},
    ],
    ids=str,
)
def test_no_error_has_a_password(keys):
    with pytest.raises(tl.TokenloomError) as refusal:
        tl.prepare({"tokenizer": "bytes", "sources": {"s": {"records": ["a"]}}} | keys)
    assert "hunter2" not in str(refusal.value) and "127.0.0.1" in str(refusal.value)


def test_a_written_store_does_not_quote_skipped_records(run, tmp_path):
    records = [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": role, "content": "Yo"}]} for role in ("gpt", "secret")
    ]
    run("prepare", write(tmp_path / "a.jsonl", records), "--tokenizer", "bytes", "--on-error", "skip", "--out", "out")
    assert b"secret" not in contents(tmp_path / "out")
    assert [line for _, line, _ in tl.prepare("out")["out"]["train"].left_out()] == [2]
