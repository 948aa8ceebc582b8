"""Each kind of sample in each format, as people, Windows and spreadsheets save it, through the loader."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")

TEXTS = ["Café, s'il vous plaît", "007", "NA", "null", 'She said "hi"; twice', "1.50", "TRUE", "half \ufffd 日本 🙂"]
SAMPLES = {
    "text": [{"text": text, "extra": 1} for text in TEXTS],
    "chat": [{"prompt": a, "completion": b, "extra": 1} for a, b in zip(TEXTS, reversed(TEXTS), strict=True)],
    "choices": [{"text": text, "label": ["007", "NA", "null"][n % 3], "extra": 1} for n, text in enumerate(TEXTS)],
}
PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
JSON, TABLES = ("jsonl", "json"), ("csv", "tsv")
TEXTUAL = (*JSON, *TABLES, "txt")
FORMATS = (*TEXTUAL, "parquet")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def written(records, form, delimiter=None):
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(records), out := io.BytesIO())
        return out.getvalue()
    if form in TABLES:
        out = io.StringIO()
        writer = csv.writer(out, delimiter=delimiter or ",\t"[form == "tsv"], lineterminator="\n")
        writer.writerows([records[0], *(record.values() for record in records)])
        return out.getvalue().encode()
    if form == "json":
        return json.dumps(records, indent=1, ensure_ascii=False).encode()
    lines = (record["text"] if form == "txt" else json.dumps(record, ensure_ascii=False) for record in records)
    return "".join(line + "\n" for line in lines).encode()


def edited(change):
    return lambda records, form: change(written(records, form))


def recoded(encoding, mark=""):
    return edited(lambda data: (mark + data.decode()).encode(encoding))


def with_records(change):
    return lambda records, form: written(list(map(change, records)), form)


# What is changed: the formats that it applies to, the file's name, and its bytes.
VARIATIONS = {
    "clean": (FORMATS, "a.{}", written),
    "BOM": (TEXTUAL, "a.{}", recoded("utf-8-sig")),
    "CRLF": (TEXTUAL, "a.{}", edited(lambda data: data.replace(b"\n", b"\r\n"))),
    "UTF-16": (TEXTUAL, "a.{}", recoded("utf-16-le", "\ufeff")),
    "UTF-16 big-endian": (TEXTUAL, "a.{}", recoded("utf-16-be", "\ufeff")),
    "blank lines": (TEXTUAL, "a.{}", edited(lambda data: b"\n" + data.replace(b"\n", b"\n\n"))),
    "no last line end": (TEXTUAL, "a.{}", edited(bytes.rstrip)),
    "semicolons": (("csv",), "a.{}", lambda records, form: written(records, form, ";")),
    "title": (TABLES, "a.{}", edited(lambda data: b"Export of March\n\n" + data)),
    "capital fields": (
        (*JSON, *TABLES, "parquet"),
        "a.{}",
        with_records(lambda record: {name.upper(): value for name, value in record.items()}),
    ),
    "capital ending": (FORMATS, "a.{upper}", written),
    "other JSON": (JSON, "a.{}", lambda records, form: written(records, JSON[form == "jsonl"])),
    "NaN": ((*JSON, *TABLES, "parquet"), "a.{}", with_records(lambda record: record | {"extra": float("nan")})),
    "lone surrogate": (JSON, "a.{}", edited(lambda data: data.replace("\ufffd".encode(), rb"\ud83d"))),
    "odd path": (FORMATS, "mes données [v2]/été 1.{}", written),
    "all of Windows": (
        TEXTUAL,
        "a.{upper}.GZ",
        edited(lambda data: gzip.compress(data.decode().replace("\n", "\r\n").encode("utf-16"))),
    ),
} | {ending: (TEXTUAL, "a.{}." + ending, edited(pack)) for ending, pack in PACKERS.items()}
CELLS = [(kind, form) for kind in SAMPLES for form in FORMATS if form != "txt" or kind == "text"]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_WORKERS", "1")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def served(kind, **source):
    source |= {"kind": kind} if kind == "choices" else {}
    recipe = {"tokenizer": "bytes", "seq_len": 128, "batch_size": 4, "sources": {"a": source}}
    with tl.Loader(recipe, tensors="numpy") as loader:
        return [{key: array.tolist() for key, array in batch.items()} for batch in loader]


@pytest.fixture
def saved(tmp_path):
    def serve(kind, name, data, **keys):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return served(kind, files=str(path), **keys, **({"document": "line"} if ".txt" in name.lower() else {}))

    return serve


@pytest.fixture(scope="module")
def expected():
    """Records in memory pass no parser, so nothing can have retyped them."""
    known = {}
    return lambda kind: known.get(kind) or known.setdefault(kind, served(kind, records=SAMPLES[kind]))


@pytest.mark.parametrize(
    ("kind", "form", "variation"),
    [(kind, form, name) for kind, form in CELLS for name, (forms, *_) in VARIATIONS.items() if form in forms],
)
@pytest.mark.slow_except(20)
def test_a_saved_file_gives_the_batches_of_its_records(saved, expected, kind, form, variation):
    _, name, write = VARIATIONS[variation]
    assert saved(kind, name.format(form, upper=form.upper()), write(SAMPLES[kind], form)) == expected(kind)


@pytest.mark.parametrize(("kind", "form"), CELLS)
def test_a_truncated_file_is_named(saved, kind, form):
    for ending, pack in {"": bytes}.items() if form == "parquet" else PACKERS.items():
        with pytest.raises(tl.TokenloomError, match=rf"a\.{form}.*truncated"):
            saved(kind, f"a.{form}.{ending}".rstrip("."), pack(written(SAMPLES[kind], form))[:-12])


@pytest.mark.parametrize(("kind", "form"), [*CELLS, ("text", "jsonl.zst")])
def test_a_git_lfs_pointer_is_named(saved, kind, form):
    with pytest.raises(tl.TokenloomError, match=rf"a\.{form}.*Git LFS pointer"):
        saved(kind, f"a.{form}", POINTER)


@pytest.mark.parametrize("kind", SAMPLES)
def test_a_glob_that_matches_nothing_is_named(tmp_path, kind):
    with pytest.raises(tl.TokenloomError, match=r"\*\.jsonl.*match|match.*\*\.jsonl"):
        served(kind, files=str(tmp_path / "*.jsonl"))


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.slow_except(2)
def test_records_wrapped_in_one_object_are_read_and_columns_are_named(saved, expected, kind, indent):
    records = SAMPLES[kind]
    for whole in ({"data": records}, {"version": "1.1", "tags": ["a"], "examples": records}):
        assert saved(kind, "a.json", json.dumps(whole, indent=indent).encode()) == expected(kind)
    by_row = {name: {str(n): record[name] for n, record in enumerate(records)} for name in records[0]}
    for whole, cause in [
        (by_row, "a column in each field"),
        ({name: list(column.values()) for name, column in by_row.items()}, "a column in each field"),
    ]:
        with pytest.raises(tl.TokenloomError, match=rf"a\.json:1: .*{cause}"):
            saved(kind, "a.json", json.dumps(whole, indent=indent).encode())


def test_one_bad_conversation_is_not_taken_for_wrapped_records(saved):
    with pytest.raises(tl.TokenloomError, match="narrator"):
        saved("chat", "a.json", json.dumps({"messages": [{"role": "narrator", "content": "Hi"}]}).encode())


def test_a_last_row_is_data_whatever_its_text(saved):
    found = saved("text", "a.csv", b"text,label\nproduct,0\ntotal,0\nsum,1\n")
    assert found == served("text", records=["product", "total", "sum"])


def test_a_space_after_each_comma_is_not_text_though_quoted_values_hold_commas(saved):
    spaced = saved("text", "a.csv", b'id, text\n1, one\n2, "two,three"\n3,"four"\n')
    assert spaced == served("text", records=["one", "two,three", "four"])
