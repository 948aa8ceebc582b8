import errno
import json

import numpy as np
import pytest
import token_files as tf
from token_files import batches, flat, listed, stores

import tokenloom as tl
from tokenloom.store.foreign import megatron

CHAT = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}


@pytest.mark.parametrize("to", ["megatron", "llmc", "bin"])
def test_each_split_reads_back_as_it_was(run, text, small_pieces, to):
    text["sources"]["web"]["holdout"] = 0.3
    outcome = run("export", text, "--to", to, "-o", "out", "--json")
    assert outcome.json["sources"]["web"]["lost"] == ["document boundaries"] * (to != "megatron")
    assert ("cannot keep its document boundaries" in outcome.err) == (to != "megatron")
    back = stores("out" if to == "megatron" else {"files": "out", "dtype": "uint16", "separator": 255})
    for split, store in tl.prepare(text)["web"].items():
        assert listed(back[split]) == listed(store) and back[split].fingerprint == store.fingerprint


def test_a_megatron_export_gives_the_same_batches(run, text):
    run("export", text, "--to", "megatron", "-o", "out")
    assert batches(text | {"sources": {"web": {"tokens": "out"}}}) == batches(text)


def test_a_document_too_long_for_megatron_becomes_several_sequences(run, text, small_pieces, monkeypatch):
    monkeypatch.setattr(megatron, "LONGEST_SEQUENCE", 6)
    run("export", text, "--to", "megatron", "-o", "out")
    assert listed(stores("out")["train"]) == listed(tl.prepare(text)["web"]["train"])


def test_llmc_files_are_cut_to_equal_sizes(run, text, small_pieces):
    run("export", text, "--to", "llmc", "-o", "out", "--file-tokens", 500)
    parts = listed(stores("out")["train"])
    assert flat(parts) == flat(tl.prepare(text)["web"]["train"])
    assert len(parts) > 2 and max(map(len, parts)) <= min(500, min(map(len, parts)) + 1)


@pytest.mark.parametrize(
    ("to", "largest", "dtype"),
    [
        ("megatron", 65_535, "uint16"),
        ("megatron", 65_536, "int32"),
        ("megatron", 2**31, "int64"),
        ("llmc", 65_536, "uint32"),
        ("bin", 2**31, "uint32"),
    ],
)
def test_the_type_is_one_that_the_format_has_and_the_ids_fit(tmp_path, run, to, largest, dtype):
    tf.npy(tmp_path / "a", [[1, largest]], "int64")
    assert run("export", "a.npy", "--to", to, "-o", "out", "--json").json["sources"]["data"]["dtype"] == dtype
    assert listed(stores({"files": "out", "dtype": dtype})["train"]) == [[1, largest]]


def test_several_sources_get_folders_and_a_mask_is_lost_only_on_request(tmp_path, run, text):
    (tmp_path / "chat.jsonl").write_text(json.dumps(CHAT))
    text["sources"] |= {"../chat": {"files": "chat.jsonl"}, "fake": {"synthetic": 100}}
    outcome = run("export", text, "--to", "megatron", "-o", "out")
    assert outcome.status == 2 and "pass --without-mask" in outcome.err and not (tmp_path / "out").exists()
    outcome = run("export", text, "--to", "megatron", "-o", "out", "--without-mask")
    assert 'Source "../chat": megatron cannot keep its loss mask' in outcome.err and "synthetic" in outcome.err
    assert [len(list(folder.iterdir())) for folder in (tmp_path / "out").iterdir()] == [2, 2]


@pytest.mark.parametrize(
    "record",
    [{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, {"question": "Which?", "choices": ["a", "b"], "answer": 0}],
)
def test_pairs_and_choices_are_refused(tmp_path, run, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    kind = ["--kind", "choices"] * ("choices" in record)
    outcome = run("export", "a.jsonl", "--tokenizer", "bytes", *kind, "--to", "bin", "-o", "out")
    assert outcome.status == 2 and "hold only plain sequences" in outcome.err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--to megatorn -o out", 'Did you mean "megatron"'),
        ("--to megatron -o out --dtype uint32", 'has no "uint32"'),
        ("--to megatron -o out --dtype int8", "cannot hold ids up to 255"),
        ("--to llmc -o out --file-tokens 2147483648", "int32"),
        ("--to bin -o out --file-tokens 5", "is for llmc"),
        ("--to bin -o web.jsonl", "replaces nothing"),
        ("--to bin -o .", "replaces nothing"),
        ("--to bin -o s3://bucket/out", "local folder"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(tmp_path, run, text, flags, says):
    outcome = run("export", text, *flags.split())
    assert outcome.status == 2 and says in outcome.err and not (tmp_path / "out").exists()


def test_a_failure_midway_leaves_nothing(tmp_path, run, text, monkeypatch):
    def full(store, dtype):
        yield np.zeros(4, dtype)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("tokenloom.store.foreign.documents.tokens", full)
    (tmp_path / "parent").mkdir()
    assert "No space left" in run("export", text, "--to", "bin", "-o", "parent/out").err
    assert not list((tmp_path / "parent").iterdir())
