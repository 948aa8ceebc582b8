import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import jsonl, origins, sentences, texts, train

import tokenloom as tl

TEXTS = sentences(80)
BAD = [
    (b'{"text": "cut', "not valid JSON"),
    (b'{"text": "\xff"}', "UTF-8"),
    ({"text": None}, "is null"),
    ({"text": 3}, "a number, not text"),
    ({"other": "a"}, 'no "text" field'),
    (b"[1]", "is a list"),
]


def left_out(store):
    return [(Path(file).name, line) for file, line, _ in store.left_out()]


@pytest.mark.parametrize(("record", "cause"), BAD)
def test_a_bad_record_stops_the_run_and_leaves_no_store(tmp_path, cache, record, cause):
    path = jsonl(tmp_path / "a.jsonl", [*TEXTS[:50], b"", record, *TEXTS[50:]])
    for _ in range(2):  # the second run starts from the shards of the first
        with pytest.raises(tl.TokenloomError, match=f"a.jsonl:52: .*{cause}.*on_error: skip"):
            train(files=path, shard_bytes=500)
        assert not [*cache.glob("stores/*"), *cache.glob("tmp/*")]


@pytest.mark.parametrize("shard_bytes", [200, 1 << 20])
@pytest.mark.parametrize("compressed", [False, True])
def test_skipped_records_are_counted_listed_and_reported_again_on_a_hit(tmp_path, shard_bytes, compressed):
    records = list(TEXTS)
    for number, (record, _) in enumerate([*BAD, ("", "")]):
        records.insert(5 + 12 * number, record)
    path = jsonl(tmp_path / "a.jsonl", records)
    if compressed:
        (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
        path = tmp_path / "a.jsonl.gz"
    for _ in range(2):
        with pytest.warns(tl.TokenloomWarning, match=f"7 of 87 records were left out.*{path.name}:6: not valid JSON"):
            store = train(files=path, on_error="skip", shard_bytes=shard_bytes)
        assert texts(store) == TEXTS
        assert store.counts == {"records": 87, "skipped": 6, "dropped": 1}
        assert left_out(store) == [(path.name, 6 + 12 * number) for number in range(7)]


def test_tiny_files_that_share_a_shard_keep_their_names_and_lines(tmp_path, cache):
    for number, text in enumerate(TEXTS):
        jsonl(tmp_path / "data" / f"{number:02}.jsonl", [text, *[b"{"] * (number == 57), text])
    with pytest.raises(tl.TokenloomError, match=r"57\.jsonl:2: "):
        train(files=tmp_path / "data")
    with pytest.warns(tl.TokenloomWarning):
        store = train(files=tmp_path / "data", on_error="skip")
    assert left_out(store) == [("57.jsonl", 2)]
    assert origins(store) == [(f"{n:02}.jsonl", line) for n in range(80) for line in (1, 2 + (n == 57))]
    assert len(list(cache.glob("shards/*"))) < 10


def test_a_bad_row_of_parquet_is_named_by_its_number_in_the_file(tmp_path):
    pq.write_table(pa.table({"text": [*TEXTS[:66], None, "a"]}), tmp_path / "a.parquet", row_group_size=5)
    with pytest.raises(tl.TokenloomError, match=r"a\.parquet:67: "):
        train(files=tmp_path / "a.parquet", shard_bytes=300)
    with pytest.warns(tl.TokenloomWarning):
        assert left_out(train(files=tmp_path / "a.parquet", shard_bytes=300, on_error="skip")) == [("a.parquet", 67)]


def test_a_bad_record_in_memory_names_its_source():
    with pytest.raises(tl.TokenloomError, match='Source "s": records:2: the record is of type int'):
        train(records=["a", 3])


def test_a_truncated_archive_is_never_skipped(tmp_path, cache):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl(tmp_path / "a.jsonl", TEXTS).read_bytes())[:-30])
    with pytest.raises(tl.TokenloomError, match=r"a\.jsonl\.gz.*truncated"):
        train(files=tmp_path / "a.jsonl.gz", on_error="skip")
    assert not list(cache.glob("stores/*"))


@pytest.mark.parametrize("form", ["jsonl", "json", "memory"])
def test_lone_surrogates_are_counted_in_the_records_that_are_used(tmp_path, form):
    records = [
        {"text": text, "n": n, "x": float("nan"), "y": 1 << 70} for n, text in enumerate("\ud83da\udc00\ufffd\udc01")
    ]
    (tmp_path / "a.json").write_text(json.dumps(records))
    files = {"jsonl": jsonl(tmp_path / "a.jsonl", records), "json": tmp_path / "a.json"}
    origin = {"files": files[form]} if form in files else {"records": records}
    with pytest.warns(tl.TokenloomWarning, match="1 of 4 records hold half of a surrogate pair"):
        store = train(**origin, where={"n": {">": 0}}, limit=3)
    assert (texts(store), store.counts["mended"]) == (["a", "\ufffd", "\ufffd"], 1)
