"""Records that are already tokenized."""

import csv
import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import jsonl, origins, recipe, sentences, texts, train
from training import advice

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
IDS = [5, 6, 7, 8]


def rows(records, **keys):
    """The inputs and the targets of each document."""
    keys = recipe(records=records, layout="windows", seq_len=64, batch_size=1, shuffle=False, **keys)
    batches = ((batch, batch["segment_ids"] > 0) for batch in tl.Loader(keys, tensors="numpy"))
    return [(batch["input_ids"][real].tolist(), batch["targets"][real].tolist()) for batch, real in batches]


@pytest.mark.parametrize(
    ("more", "keys", "inputs", "targets"),
    [
        ({}, {}, [5, 6, 7], [6, 7, 8]),
        ({"labels": IDS}, {}, [5, 6, 7], [6, 7, 8]),
        ({"labels": [-100, -100, 7, 8]}, {}, [5, 6, 7], [-100, 7, 8]),
        ({"assistant_masks": [0, 1, 0, 1]}, {}, [5, 6, 7], [6, -100, 8]),
        ({"completion_mask": [0, 0, 1, 1], "lossMask": [True, True, False, True]}, {}, [5, 6, 7], [-100, -100, 8]),
        ({"attention_mask": [1, 1, 1, 0], "labels": [5, 6, 7, 0]}, {}, [5, 6], [6, 7]),
        ({"attention_mask": [0, 1, 1, 1], "special_tokens_mask": [1, 0, 0, 0]}, {}, [6, 7], [7, 8]),
        ({"on": [0, 0, 0, 1]}, {"fields": {"mask": "on"}}, [5, 6, 7], [-100, -100, 8]),
        ({}, {"bos": True, "eos": 9}, [255, 5, 6, 7, 8], [5, 6, 7, 8, 9]),
        ({}, {"bos": 5, "eos": 8}, [5, 6, 7], [6, 7, 8]),
        ({"loss_mask": [1, 0, 0, 1]}, {"bos": 1, "eos": 2}, [1, 5, 6, 7, 8], [5, -100, -100, 8, 2]),
    ],
)
def test_what_is_trained(more, keys, inputs, targets):
    assert rows([{"input_ids": IDS} | more], **keys) == [(inputs, targets)]


def test_every_container_gives_the_same_store(tmp_path):
    rng = random.Random(0)
    records = []
    for _ in range(60):
        ids = rng.choices(range(256), k=rng.randrange(2, 9))
        records.append({"input_ids": ids, "loss_mask": [*rng.choices([0, 1], k=len(ids) - 1), 1]})
    arrays = [{name: np.array(value) for name, value in record.items()} for record in records]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    for name, written in (("lists.csv", records), ("arrays.csv", arrays)):
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, records[0])
            writer.writeheader()
            writer.writerows(written)
    jsonl(tmp_path / "a.jsonl", records)
    stores = [train(files=str(file), shard_bytes=600) for file in sorted(tmp_path.glob("*.*"))]
    stores += [train(records=records), train(records=arrays)]
    assert [ids.tolist() for ids in stores[0]] == [record["input_ids"] for record in records]
    assert len({store.fingerprint for store in stores}) == 1
    assert origins(stores[0])[7] == ("a.jsonl", 8)
    records[0]["loss_mask"][1:] = [1 - flag for flag in records[0]["loss_mask"][1:]]
    assert train(records=records).fingerprint != stores[0].fingerprint


@pytest.mark.slow
def test_a_dataset_and_tensors_are_read():
    datasets = pytest.importorskip("datasets")
    torch = pytest.importorskip("torch")
    for records in (datasets.Dataset.from_dict({"input_ids": [IDS]}), [{"input_ids": torch.tensor([IDS])}]):
        assert train(records=records)[0].tolist() == IDS


def test_ids_of_texts_give_the_store_of_those_texts():
    store = train(records=sentences(30))
    same = train(records=[{"input_ids": ids} for ids in store])
    assert (same.fingerprint, same.bytes_per_token) == (store.fingerprint, store.bytes_per_token)


def test_ids_beside_another_kind_are_read_only_if_asked_for():
    records = [{"input_ids": IDS}, {"text": "Hi", "input_ids": IDS}]
    assert texts(train(records=records, on_error="skip")) == ["Hi"]
    assert train(records=records, kind="ids")[1].tolist() == IDS
    chat = [{"prompt": "Hi", "completion": "Yo", "input_ids": IDS}]
    assert train(records=chat)._files.manifest.kind == "chat"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"input_ids": [1, 256]}, "the id 256, and those of the tokenizer bytes end at 255"),
        ({"input_ids": [1, -100]}, "the id -100"),
        ({"input_ids": [1, 2**70]}, "no list of whole numbers"),
        ({"input_ids": [1, 2.5]}, "no list of whole numbers"),
        ({"input_ids": "[1 2 ... 8 9]"}, "no list of whole numbers"),
        ({"input_ids": None}, "no list of whole numbers"),
        ({"input_ids": IDS, "labels": [6, 7, 8, -100]}, "is shifted"),
        ({"input_ids": IDS, "labels": [-100, 7, 8, 9]}, "is shifted"),
        ({"input_ids": IDS, "labels": [5, 6, 0, 0]}, "differs from the ids: value 2 is 0"),
        ({"input_ids": IDS, "labels": [5, 6]}, "2 values for 4 ids"),
        ({"input_ids": IDS, "attention_mask": [1, 1, 2, 2]}, "has the value 2"),
    ],
)
def test_a_bad_record_is_named_and_can_be_skipped(record, message):
    records = [{"input_ids": IDS}, record | {"id": 2}]
    with pytest.raises(tl.TokenloomError, match=f"records:2: .*{message}"):
        train(records=records)
    assert train(records=records, on_error="skip").counts["skipped"] == 1


def test_records_without_a_target_are_counted_and_a_late_mask_is_refused():
    records = [{"input_ids": IDS, "labels": IDS}, {"input_ids": []}, {"input_ids": IDS, "loss_mask": [1, 0, 0, 0]}]
    assert [why for _, _, why in train(records=records).left_out()] == ["no tokens", "none of its tokens is trained"]
    with pytest.raises(tl.TokenloomError, match=r"records:201: .*unlike the first records"):
        train(records=[{"input_ids": IDS}] * 200 + records[2:])


@pytest.mark.parametrize(
    ("record", "keys", "message", "targets"),
    [
        ({"input_ids": IDS, "weights": [0, 0, 1, 1]}, {}, "may mark", [[-100, 7, 8], [6, 7, 8]]),
        ({"input_ids": IDS, "prompt_len": 2}, {}, "where the prompt ends", [[6, 7, 8]]),
        ({"input_ids": IDS, "position_ids": [0, 1, 0, 1]}, {}, "packs several", [[6, 7, 8]]),
        ({"input_ids": IDS, "labels": 1}, {}, "no list", [[6, 7, 8]]),
        ({"codes": IDS}, {"kind": "ids"}, 'no "input_ids"', [[6, 7, 8]]),
    ],
)
def test_advice_can_be_followed(record, keys, message, targets):
    assert [rows([record], **keys, **line)[0][1] for line in advice([record], message, **keys)] == targets


def test_no_tokenizer_is_needed(run):
    records = [{"input_ids": [n, 70_000 + n, 3], "labels": [-100, -100, 3]} for n in range(40)]
    keys = recipe(None, records=records, holdout=5, eos=9, seq_len=8, batch_size=2, shard_bytes=400)
    loader = tl.Loader(keys, tensors="numpy")
    assert (loader.tokenizer, loader.vocab_size, loader.eos_id) == (None, 70_040, 9)
    assert run("prepare", keys, "--out", "out").status == 0
    stored = tl.Loader(keys | {"sources": {"s": {"store": "out"}}}, tensors="numpy")
    for other in (stored, pickle.loads(pickle.dumps(loader))):
        np.testing.assert_array_equal(other[1]["targets"], loader[1]["targets"])
    assert [run(command, keys).status for command in ("plan", "show", "verify")] == [0, 0, 0]
    with pytest.raises(tl.TokenloomError, match=r"needs a tokenizer.*set kind: ids"):
        train(tokenizer=None, records=[{"text": "Hi", "input_ids": IDS}])


def test_commands_decode_ids(run, tmp_path):
    jsonl(tmp_path / "a.jsonl", [{"input_ids": list(text.encode())} for text in sentences(20)])
    keys = recipe(files="a.jsonl", seq_len=64, batch_size=2)
    assert run("find", keys, "--text", "0.17 ", "--json").json["matches"][0]["line"] == 18
    assert "a.jsonl" in run("show", keys).out
    assert run("report", keys, "-o", "report.html").status == 0
