import json
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpora import jsonl, train

from tokenloom.errors import TokenloomError
from tokenloom.read import InputFile, Portion, ReadOptions, chunks, parquet

ROWS = [{"Text": f"document {n} " * 9, "n": n} for n in range(300)]


def written(rows, **options):
    out = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, out, **options)
    return out.getvalue().to_pybytes()


@pytest.mark.parametrize(("portion", "chunk"), [(1, 1), (6000, 2000), (1 << 30, 1 << 20)])
def test_rows_and_their_numbers_do_not_depend_on_the_cuts(read, portion, chunk):
    result = read("a.parquet", written(ROWS, row_group_size=40), portion=portion, chunk=chunk)
    assert (result.values, result.lines) == (ROWS, list(range(1, 301)))
    assert (result.portions > 1) == (portion < 1 << 30)
    assert len(set(result.digests)) == len(result.chunks)


def test_only_wanted_columns_are_read_unless_none_is_there(read):
    assert read("a.parquet", written(ROWS), wanted=frozenset({"text"})).values[0].keys() == {"Text"}
    assert read("a.parquet", wanted=frozenset({"body"})).values == ROWS
    rows = [{"a.b": "x", "c": 1}]
    assert read("a.parquet", written(rows), wanted=frozenset({"a.b", "a"})).values == [{"a.b": "x"}]


def test_the_digest_follows_the_wanted_columns(read):
    def digests(rows):
        return read("a.parquet", written(rows), wanted=frozenset({"Text"})).digests

    assert digests(ROWS) == digests([row | {"n": 0} for row in ROWS])
    assert digests(ROWS) != digests([*ROWS[:-1], {"Text": "other", "n": 299}])


def test_structs_get_no_fields_from_other_rows(read):
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}, None]}, {"calls": [{"arguments": {"n": [1, None]}, "id": "a"}]}]
    assert read("a.parquet", written(rows)).values == rows


def test_a_map_is_an_object(read):
    table = pa.table({"meta": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))})
    assert read("a.parquet", written(table)).values == [{"meta": {"a": 1}}]


def test_invalid_utf8_costs_only_its_row(read):
    result = read("a.parquet", written(pa.table({"text": pa.array([b"a", b"caf\xe9", b"b"]).view(pa.string())})))
    assert (result.texts, result.lines) == (["a", "b"], [1, 3])
    assert [(line, "UTF-8" in cause) for line, cause in result.problems] == [(2, True)]


def test_a_file_may_have_no_rows(read):
    assert read("a.parquet", written(pa.table({"text": pa.array([], pa.string())})), portion=1).values == []


@pytest.mark.parametrize(("keep", "message"), [(slice(-20), "truncated"), (slice(4, None), "not a Parquet file")])
def test_a_broken_file_is_named(read, keep, message):
    with pytest.raises(TokenloomError, match=rf"a\.parquet: .*{message}"):
        read("a.parquet", written(ROWS)[keep])


LONG = "a long text " * 1000


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ([LONG] * 500, {}),
        (["short"] * 3000 + [LONG] * 500, {}),
        ([LONG] * 500, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}),
        ([[{"role": "system", "content": LONG}, None], None] * 500, {}),
        (pa.array([LONG, None] * 500).dictionary_encode(), {}),
        (pa.array([LONG] * 500, pa.string_view()), {}),
        (pa.array([{"parts": [LONG]}] * 500, pa.struct({"parts": pa.list_(pa.string_view())})), {}),
        (pa.array([[LONG]] * 500, pa.list_(pa.large_string(), 1)), {}),
        ([[7] * 1500] * 500, {}),
    ],
    ids=["equal", "late", "prefixes", "nested", "category", "view", "nested view", "fixed", "numbers"],
)
def test_a_value_that_is_stored_once_counts_in_each_row(read, column, options):
    table = pa.table({"value": column})
    result = read("a.parquet", written(table, **options), chunk=100_000)
    assert result.values == table.to_pylist()
    assert max(len(repr(chunk.parse().values)) for chunk in result.chunks) < 130_000
    assert max(len(pickle.dumps(chunk)) for chunk in result.chunks) < 130_000


def test_blocks_do_not_depend_on_how_many_rows_are_read_at_once(read, monkeypatch):
    content, found = written(ROWS), []
    monkeypatch.setattr(parquet, "_SAFE_BYTES", 0)
    for rows in (1, 7, 128):
        monkeypatch.setattr(parquet, "_FEW_ROWS", rows)
        found.append(read("a.parquet", content, chunk=3000).digests)
    assert found[0] == found[1] == found[2]
    assert len(found[0]) > 10


def test_rows_are_not_all_read_before_they_are_measured(tmp_path):
    size = (tmp_path / "a.parquet").write_bytes(written(pa.table({"text": [LONG] * 8000})))
    before, file = pa.total_allocated_bytes(), InputFile(str(tmp_path / "a.parquet"), "a.parquet", size)
    assert max(pa.total_allocated_bytes() - before for _ in chunks(file, ReadOptions(), Portion(0, size))) < 40e6


def test_json_is_parsed_at_any_depth_and_keeps_its_nulls(read):
    value = {"a": None, "b": [1, "x"]}
    one = pa.array([json.dumps(value)], pa.json_())
    listed = pa.ListArray.from_arrays([0, 1], one)
    columns = {
        "top": one,
        "large": pa.array(['"text"'], pa.json_(pa.large_string())),
        "list": listed,
        "deep": pa.LargeListArray.from_arrays([0, 1], pa.StructArray.from_arrays([listed], ["calls"])),
        "map": pa.MapArray.from_arrays([0, 1], pa.array(["key"]), one),
    }
    expected = {"top": value, "large": "text", "list": [value], "deep": [{"calls": [value]}], "map": {"key": value}}
    for with_schema in (True, False):  # other writers than Arrow leave only Parquet's own JSON type
        assert read("a.parquet", written(pa.table(columns), store_schema=with_schema)).values == [expected]


def test_bad_json_costs_only_its_row(read):
    cells = ["1", "{broken", None, "[" * 200 + "]" * 200, '"\\ud800"']
    result = read("a.parquet", written(pa.table({"v": pa.array(cells, pa.json_())})))
    assert (result.values, result.lines) == ([{"v": 1}, {"v": None}, {"v": "\ufffd"}], [1, 3, 5])
    assert [line for line, _ in result.problems] == [2, 4]
    assert '"v" column: not valid JSON' in result.problems[0][1]
    assert result.chunks[0].parse().mended == [2]


def test_chats_that_datasets_saved_give_the_documents_of_their_jsonl(tmp_path):
    datasets = pytest.importorskip("datasets")
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo", "unit": None}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "5"}]
    chats = [
        {"messages": [{"role": "user", "content": "Cold?"}, *between, {"role": "assistant", "content": "Yes/no"}]}
        for between in ([], turns)
    ]
    dataset = datasets.Dataset.from_list(chats, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "a.parquet")
    assert "arrow.json" in str(pq.read_schema(tmp_path / "a.parquet").field("messages").type)
    expected = [ids.tolist() for ids in train(files=str(jsonl(tmp_path / "a.jsonl", chats)))]
    assert b"null" in bytes(expected[1])
    assert [ids.tolist() for ids in train(files=str(tmp_path / "a.parquet"))] == expected
    assert [ids.tolist() for ids in train(records=dataset)] == expected
