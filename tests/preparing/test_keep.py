import csv
import datetime
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scored_pages import loader, page, recipe, write_pages

import tokenloom as tl


def column(values, shard_bytes=1 << 20, **source):
    records = [{"text": f"text {n} " + "x" * 60, "v": value} for n, value in enumerate(values)]
    return tl.prepare(recipe({"shard_bytes": shard_bytes}, records=records, keep=["v"], **source))["web"]["train"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2, 3], np.array([1, 2, 3])),
        ([True, False], np.array([True, False])),
        ([1, 2, 2.5], np.array([1, 2, 2.5])),
        ([None, 1, None], np.array([np.nan, 1, np.nan])),
        ([2**62 + 1, 5], np.array([2**62 + 1, 5])),
        ([[1, 2], [3, 4.5]], np.array([[1, 2], [3, 4.5]])),
        ([2**62 + 1, 0.5], None),
        ([2**70, 1], None),
        ([1, None, "a", {"b": [1]}], None),
        ([[1], [1, 2], []], None),
        ([[1, 2], 3], None),
        (["é\n", ""], None),
    ],
)
def test_a_column_follows_from_its_values_and_not_from_its_shards(values, expected):
    values = [value for value in values for _ in range(4)]
    whole, cut = column(values), column(values, shard_bytes=64)
    assert whole.fingerprint == cut.fingerprint
    for found in (whole.column("v"), cut.column("v")):
        if expected is None:
            assert found == values
        else:
            np.testing.assert_array_equal(found, expected.repeat(4, axis=0), strict=True)


def test_an_edited_value_changes_the_fingerprint():
    edits = [[1, 2], [2, 1], [1, 2.5], [1, "2"], [1, [2]], [1, None]]
    assert len({column(values).fingerprint for values in edits}) == len(edits)


def test_tables_give_the_columns_that_json_gives(tmp_path):
    day = datetime.date(2024, 5, 6)
    rows = [{"text": f"t{n}", "n": n, "x": n / 2 or None, "ok": n > 1, "zip": f"0{n}", "day": day} for n in range(4)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    sources = [{"records": rows}, {"files": tmp_path / "a.parquet"}, {"files": tmp_path / "a.csv"}]
    stores = [tl.prepare(recipe(keep=["n", "x", "ok", "zip", "day"], **source))["web"]["train"] for source in sources]
    assert len({store.fingerprint for store in stores}) == 1
    assert (stores[2].column("zip")[1], stores[2].column("day")[0]) == ("01", "2024-05-06")


def test_a_record_without_the_field_is_a_bad_record():
    records = [{"text": f"t{n}"} | ({} if n == 7 else {"v": n}) for n in range(20)] + [{"text": "", "v": 0}]
    with pytest.raises(tl.TokenloomError, match=r'records:8: no "v" field.*on_error: skip'):
        tl.prepare(recipe(records=records, keep="v"))
    with pytest.warns(tl.TokenloomWarning, match="2 of 21 records were left out"):
        store = tl.prepare(recipe(records=records, keep="v", on_error="skip"))["web"]["train"]
    assert [store.origin(n)[1] - 1 for n in range(19)] == store.column("v").tolist() == [*range(7), *range(8, 20)]
    assert [line for _, line, _ in store.left_out()] == [8, 21]


@pytest.mark.parametrize("layout", ["concat", "pack", "windows", "random"])
@pytest.mark.parametrize("format", ["shifted", "hf", "flat", "padded"])
def test_columns_line_up_with_segments_and_targets(layout, format):
    records = [page(n) for n in range(30)]
    for record in records:
        tokens = [255, *record["text"].encode(), 255]
        record |= {"own": tokens, "next": [[token, token / 2] for token in tokens[1:]]}
    keep = {"author": "author", "id": "id", "own": {"field": "own", "per": "token"}}
    keep["next"] = {"field": "next", "per": "target"}
    keys = recipe({"seq_len": 24}, records=records, keep=keep, layout=layout, bos=True, eos=255)
    for whole in loader(keys, format=format, rank=1, world_size=2):
        for batch in (whole, *whole.split(2)):
            targets = batch["targets" if format == "shifted" else "shift_labels"]
            lines = [segment.line - 1 for segment in batch.segments]
            assert batch.columns["id"] == [f"p{n}" for n in lines]
            assert batch.columns["author"].tolist() == [n % 20 for n in lines]
            assert (batch.columns["own"] == np.maximum(targets, 0)).all()
            text = (targets >= 0) & (targets != 255)
            assert (batch.columns["next"][text] == targets[text, None] / [1, 2]).all()
            spread = batch.spread(np.array(lines, np.int64) + 1)
            assert spread[targets >= 0].tolist() == [s.line for s in batch.segments for _ in range(s.count)]
            assert not spread[targets < 0].any()


def test_values_for_the_text_without_its_eos_are_refused():
    keep = {"v": {"field": "v", "per": "token"}}
    with pytest.raises(tl.TokenloomError, match=r"records:1: .* 3 values, and the document has 4 tokens.*per: target"):
        tl.prepare(recipe(records=[{"text": "abc", "v": [1, 2, 3]}], keep=keep))


@pytest.mark.parametrize("frame", [{}, {"bos": 1}, {"eos": 2}, {"bos": 1, "eos": 2}], ids=str)
@pytest.mark.parametrize("ids", [[5, 6, 7], [0, 5, 6, 7], [5, 6, 7, 0], [0, 5, 0, 6, 7, 0]], ids=str)
@pytest.mark.parametrize("per", ["token", "target"])
def test_values_go_with_a_records_own_ids(per, ids, frame):
    """Each value is 100 more than the id that it is about."""
    about = ids if per == "token" else [*ids[1:], 0]
    record = {"input_ids": ids, "attention_mask": [int(one > 0) for one in ids], "v": [100 + one for one in about]}
    source = {"records": [record], "kind": "ids", "keep": {"v": {"field": "v", "per": per}}} | frame
    batch = loader(recipe({"batch_size": 1}, layout="pack", **source))[0]
    trained = batch["targets"] != -100
    found = dict(zip(batch["targets"][trained].tolist(), batch.columns["v"][trained].tolist(), strict=True))
    expected = {6: 106, 7: 107}
    if "bos" in frame:
        expected[5] = 105 if per == "token" or ids[0] == 0 else 0
    if "eos" in frame:
        expected[2] = 100 if per == "target" else 0
    assert found == expected


def test_ids_in_a_table_stay_as_they_are_written(tmp_path):
    ids = ["683e725", "1234567", "12e3456", "0e12345", *(f"abc{n}" for n in range(9))]
    rows = "".join(f"{one},1.{n}0,1e-0{n % 9},doc {n}\n" for n, one in enumerate(ids))
    (tmp_path / "a.csv").write_text("id,version,x,text\n" + rows)
    keep = {"id": "id", "version": "{version}", "x": "x"}
    store = tl.prepare(recipe(files=tmp_path / "a.csv", keep=keep))["web"]["train"]
    assert (store.column("id"), store.column("version")[1], store.column("x")[2]) == (ids, "1.10", 0.01)


def test_a_text_too_long_for_memory_is_not_kept(tmp_path):
    (tmp_path / "a.txt").write_text("a line of text\n" * 700_000)
    with pytest.raises(tl.TokenloomError, match="too long to keep"):
        tl.prepare(recipe({"shard_bytes": 1 << 28}, files=tmp_path / "a.txt", keep={"whole": "text"}))


def test_each_side_of_a_pair_has_its_records_value():
    records = [{"prompt": "q", "chosen": "a" * n, "rejected": "b", "margin": n} for n in range(1, 5)]
    batch = loader(recipe({"seq_len": 128}, records=records, keep=["margin"]))[0]
    margins = batch.columns["margin"]
    assert margins[::2].tolist() == margins[1::2].tolist() == [segment.line for segment in batch.segments[::2]]
    sides = batch.spread(margins)
    assert (sides["rejected"].sum(axis=1) == margins[1::2] * [segment.count for segment in batch.segments[1::2]]).all()


def test_a_source_without_the_column_gives_gaps():
    kept = {"records": [{"text": "a" * 9, "n": 1, "x": 0.5}], "keep": ["n", "x"], "layout": "windows"}
    batch = loader(recipe({"sources": {"a": kept, "b": {"synthetic": 9}}, "shuffle": False}))[0]
    assert batch.columns["n"] == [1, None]
    np.testing.assert_array_equal(batch.columns["x"], [0.5, np.nan])
    assert pickle.loads(pickle.dumps(batch)).columns["n"] == [1, None]
    assert batch.columns.get("m") is None
    with pytest.raises(tl.TokenloomError, match="a value for each of 2 segments"):
        batch.spread([1])
    for values in (batch.columns["n"], batch.columns["x"]):
        with pytest.raises(tl.TokenloomError, match="missing=1"):
            batch.spread(values)
        assert batch.spread(values, missing=2)[:2, 0].tolist() == [values[0], 2]


def test_kept_prose_is_accounted_for_and_shown(run):
    prose = "A long remark on this answer, which no role of a conversation takes. " * 3
    records = [{"prompt": f"q{n}", "completion": "a", "remark": f"{n} {prose}"} for n in range(5)]
    keys = recipe({"seq_len": 128}, records=records, keep=["remark"])
    assert 'remark: "0 A long remark' in run("show", keys).out


def test_a_frozen_store_keeps_only_its_own_documents_values(run, tmp_path):
    keep = {"id": "id", "quality": "meta.score"}
    keys = recipe(files=write_pages(tmp_path), keep=keep, select={"id": {"!=": "p199"}}, holdout=0.2)
    assert run("prepare", keys, "--out", "frozen").status == run("verify", "frozen").status == 0
    for one, other in zip(*(tl.prepare(k)["web"].values() for k in (keys, recipe(store="frozen"))), strict=True):
        assert (one.fingerprint, one.column("id")) == (other.fingerprint, other.column("id"))
        assert one.column("quality").tolist() == other.column("quality").tolist()
    assert not any(b"p199" in file.read_bytes() for file in (tmp_path / "frozen").rglob("*.npy"))


def test_columns_select_repeat_and_groups_work_on_a_remote_store(run, tmp_path, s3):
    raw = {"files": write_pages(tmp_path), "keep": {"id": "id", "quality": "meta.score", "topic": "topic"}}
    assert run("prepare", recipe(**raw), "--out", s3).status == 0
    rows = {"select": {"quality": {">": 1}}, "repeat": {"by": "quality", "times": {5: 2}}, "group_by": "topic"}
    for here, there in zip(loader(recipe(**raw, **rows)), loader(recipe(store=s3, **rows)), strict=True):
        assert (here["input_ids"] == there["input_ids"]).all()
        assert here.columns["id"] == there.columns["id"]
        assert here.columns["quality"].tolist() == there.columns["quality"].tolist()
