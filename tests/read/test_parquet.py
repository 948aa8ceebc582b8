import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tokenloom.errors import TokenloomError

ROWS = [{"Text": f"document {n} " * 9, "n": n} for n in range(300)]


def written(rows, **options):
    out = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows) if isinstance(rows, list) else rows, out, **options)
    return out.getvalue().to_pybytes()


@pytest.mark.parametrize(("portion", "block"), [(1, 1), (6000, 2000), (1 << 30, 1 << 20)])
def test_rows_and_their_numbers_do_not_depend_on_the_cuts(read, portion, block):
    result = read("a.parquet", written(ROWS, row_group_size=40), portion=portion, block=block)
    assert (result.values, result.lines) == (ROWS, list(range(1, 301)))
    assert (result.portions > 1) == (portion < 1 << 30)
    assert len(set(result.digests)) == len(result.blocks)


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
