import csv
import datetime
import gzip
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from corpora import jsonl, origins, sentences, splits, texts, train

import tokenloom as tl

TEXTS = sentences(60)
RECORDS = [{"n": n, "text": text} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def table(delimiter):
    saved = io.StringIO()
    csv.writer(saved, delimiter=delimiter).writerows([("n", "text"), *enumerate(TEXTS)])
    return saved.getvalue().encode()


def parquet():
    saved = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(RECORDS), saved, row_group_size=7)
    return saved.getvalue()


# Content, keys, the first record's line, and lines from one record to the next.
FORMS = {
    "a.jsonl": (LINES, {}, 1, 1),
    "a.jsonl.gz": (gzip.compress(LINES[:500]) + gzip.compress(LINES[500:]), {}, 1, 1),
    "a.jsonl.zst": (zstandard.compress(LINES), {}, 1, 1),
    "a.json": (json.dumps(RECORDS, indent=1).encode(), {}, 2, 4),
    "a.csv": (table(","), {}, 2, 1),
    "a.tsv": (table("\t"), {}, 2, 1),
    "a.parquet": (parquet(), {}, 1, 1),
    "lines.txt": ("\n".join(TEXTS).encode(), {"document": "line"}, 1, 1),
    "paragraphs.txt": ("\n\n".join(TEXTS).encode(), {"document": "paragraph"}, 1, 2),
    "a.data": (LINES, {"format": "jsonl"}, 1, 1),
}


@pytest.mark.parametrize("shard_bytes", [300, 1 << 20])
@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_the_same_documents_with_their_lines(tmp_path, name, shard_bytes):
    content, keys, first, step = FORMS[name]
    (tmp_path / name).write_bytes(content)
    store = train(files=tmp_path / name, shard_bytes=shard_bytes, **keys)
    assert texts(store) == TEXTS
    assert origins(store) == [(name, first + step * n) for n in range(60)]
    assert store.counts == {"records": 60}
    assert store.fingerprint == train(records=TEXTS).fingerprint
    assert texts(train(files=tmp_path / name, shard_bytes=shard_bytes, limit=23, **keys)) == TEXTS[:23]


@pytest.mark.parametrize("records", [TEXTS, tuple(RECORDS), {"text": TEXTS, "n": np.arange(60)}, np.array(TEXTS)])
def test_records_in_memory_are_numbered_like_lines(records):
    store = train(records=records, shard_bytes=300)
    assert texts(store) == TEXTS
    assert origins(store) == [("records", n) for n in range(1, 61)]
    assert texts(train(records=records, shard_bytes=300, limit=17)) == TEXTS[:17]


def test_datasets_keep_their_selection_and_their_splits():
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_list(RECORDS)
    assert texts(train(records=whole.select([5, 3, 9]))) == [TEXTS[5], TEXTS[3], TEXTS[9]]
    assert texts(train(records=whole.with_format("numpy"), where={"n": {"<": 9}}, limit=4)) == TEXTS[:4]
    parts = datasets.DatasetDict(dev=whole.select([0]), train=whole.select([1, 2]), extra=whole.select([3]))
    found = {name: texts(store) for name, store in splits(records=parts).items()}
    assert found == {"train": TEXTS[1:3], "validation": TEXTS[:1], "extra": TEXTS[3:4]}


def test_splits_come_from_names_and_maps(tmp_path):
    for name in ("train-2", "train-10", "val", "test"):
        jsonl(tmp_path / "data" / f"{name}.jsonl", [name])
    expected = {"train": ["train-10", "train-2"], "test": ["test"], "validation": ["val"]}
    named = {"train": f"{tmp_path}/data/train*", "test": tmp_path / "data/test.jsonl"}
    for origin in ({"files": tmp_path / "data"}, {"files": named | {"validation": [tmp_path / "data/val.jsonl"]}}):
        stores = splits(**origin)
        assert {name: texts(store) for name, store in stores.items()} == expected
        assert origins(stores["validation"]) == [("val.jsonl", 1)]
    assert {name: texts(store) for name, store in splits(records=expected).items()} == expected


def test_empty_files_and_copies_of_a_file_are_taken_as_they_are(tmp_path):
    for name, records in {"a": [], "b": ["x"], "c": ["x"], "d": []}.items():
        jsonl(tmp_path / "data" / f"{name}.jsonl", records)
    assert origins(train(files=tmp_path / "data")) == [("b.jsonl", 1), ("c.jsonl", 1)]
    assert origins(train(files=tmp_path / "data", dedupe=True, sample=1)) == [("b.jsonl", 1)]


@pytest.mark.parametrize(
    ("record", "field", "text"),
    [
        ({"text": "a", "body": "b"}, None, "a"),
        ({"Text": "a", "url": "b"}, None, "a"),
        ({"content": "a", "id": 3}, None, "a"),
        ({"poem": "a"}, None, "a"),
        ({"text": "a", "body": "b"}, "body", "b"),
        ({"answers": [{"text": "a"}]}, "answers.0.text", "a"),
        ({"title": "a", "year": 1}, "{title}\n{year}", "a\n1"),
    ],
)
def test_the_text_is_found_where_one_reading_fits_or_fields_says(record, field, text):
    assert texts(train(records=[record], fields=field and {"text": field})) == [text]


def test_two_readings_are_refused_with_the_likelier_one(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [{"url": "u", "body": "long text"}] * 3 + [{"error": "timeout"}])
    with pytest.raises(tl.TokenloomError, match=r'a.jsonl:1: no "text" field \(found: url, body\).*\{text: body\}'):
        train(files=path)


def test_a_stray_record_does_not_hide_the_field():
    with pytest.warns(tl.TokenloomWarning, match="1 of 3 records"):
        assert texts(train(records=[{"error": "x"}, {"body": "a"}, {"body": "b"}], on_error="skip")) == ["a", "b"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_where_counts_what_it_filters_and_limit_counts_what_passes(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name][0])
    keys = {"files": tmp_path / name, "where": {"n": {">=": 10, "not in": {12, 13}}}, "shard_bytes": 300}
    store = train(**keys)
    assert (texts(store), store.counts) == (TEXTS[10:12] + TEXTS[14:], {"records": 60, "filtered": 12})
    store = train(**keys, limit=3)
    assert (texts(store), store.counts) == (TEXTS[10:12] + TEXTS[14:15], {"records": 15, "filtered": 12})


def test_where_takes_dates():
    records = [{"text": "old", "day": "2019-05-01"}, {"text": "new", "day": "2021-05-01"}]
    assert texts(train(records=records, where={"day": {">": datetime.date(2020, 1, 1)}})) == ["new"]


def test_conditions_in_another_order_are_another_store():
    records = [{"text": "a", "n": None}, {"text": "b", "n": 5}]
    with pytest.warns(tl.TokenloomWarning):
        assert "skipped" in train(records=records, where={"n": {">": 3, "!=": None}}, on_error="skip").counts
    assert "skipped" not in train(records=records, where={"n": {"!=": None, ">": 3}}, on_error="skip").counts


@pytest.mark.parametrize("limit", [1, 19, 20, 21, 40, 41, 1000])
def test_limit_runs_across_files(tmp_path, limit):
    for number in range(3):
        jsonl(tmp_path / "data" / f"{number}.jsonl", TEXTS[20 * number :][:20])
    assert texts(train(files=tmp_path / "data", limit=limit, shard_bytes=300)) == TEXTS[:limit]


def test_limit_never_meets_a_broken_tail(tmp_path):
    jsonl(tmp_path / "data/a.jsonl", [{"body": "a"}, {"body": "b"}, b"{broken", {"x": "c"}, {"x": "d"}, {"x": "e"}])
    (tmp_path / "data/b.parquet").write_bytes(b"no parquet")
    assert texts(train(files=tmp_path / "data", limit=2)) == ["a", "b"]
    for name, content in {
        "a.jsonl.gz": gzip.compress(LINES * 3000, 1),
        "a.json": json.dumps(RECORDS * 3000).encode(),
    }.items():
        (tmp_path / name).write_bytes(content[:-100])
        assert texts(train(files=tmp_path / name, limit=5)) == TEXTS[:5]


def test_limit_tells_apart_records_that_share_a_line(tmp_path):
    (tmp_path / "a.json").write_text('["a", 1, "b", 2, "c"]')
    assert texts(train(files=tmp_path / "a.json", limit=1)) == ["a"]
    with pytest.warns(tl.TokenloomWarning, match="1 of 3 records"):
        assert texts(train(files=tmp_path / "a.json", limit=2, on_error="skip")) == ["a", "b"]


def test_real_files_round_trip(samples):
    lines = (samples / "c4_demo.jsonl").read_text().splitlines()
    assert texts(train(files=samples / "c4_demo.jsonl")) == [json.loads(line)["text"] for line in lines]
    assert texts(train(files=samples / "tinyshakespeare.txt")) == [(samples / "tinyshakespeare.txt").read_text()]
