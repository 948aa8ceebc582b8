import bz2
import gzip
import json
import lzma
import subprocess
import sys
import tracemalloc

import pytest
import zstandard
from corpora import train

from tokenloom.errors import TokenloomError
from tokenloom.read import Field, InputFile, LongText, Portion, ReadOptions, chunks, format_of, portions

TEXTS = [f"café {n} " * (n % 7 + 1) for n in range(300)]
CONTENT = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
COMPRESSORS = {
    "gz": gzip.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
}


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize("named", [True, False])
def test_every_member_of_an_archive_is_read_whatever_its_name(read, ending, named):
    data = CONTENT.encode()
    archive = b"".join(map(COMPRESSORS[ending], [data[:1001], b"", data[1001:]]))
    result = read(f"a.jsonl.{ending}" if named else "a.jsonl", archive, portion=100, chunk=1000)
    assert (result.texts, result.portions) == (TEXTS, 1)
    assert result.digests == read("plain.jsonl", data, chunk=1000).digests


def test_zstd_may_have_long_windows_skippable_frames_and_runs(read):
    parameters = zstandard.ZstdCompressionParameters(window_log=30, compression_level=1)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    skippable = b"\x50\x2a\x4d\x18\x03\0\0\0abc"
    archive = skippable + compressor.compress(b"a" * 500_000) + compressor.flush() + skippable
    assert read("a.txt.zst", archive).texts == ["a" * 500_000]


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize("missing", [1, 4, 9, 200])
def test_a_truncated_archive_is_named(read, ending, missing):
    with pytest.raises(TokenloomError, match=rf"a\.jsonl\.{ending}: the archive is truncated"):
        read(f"a.jsonl.{ending}", (COMPRESSORS[ending](CONTENT.encode()) * 2)[:-missing])


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_a_damaged_archive_is_named(read, ending):
    archive = bytearray(COMPRESSORS[ending](CONTENT.encode()))
    archive[len(archive) // 2] ^= 0x55
    with pytest.raises(TokenloomError, match="the archive is"):
        read(f"a.jsonl.{ending}", bytes(archive))


@pytest.mark.parametrize("ending", ["gz", "bz2", "xz"])
@pytest.mark.parametrize("padding", [4, 300_000])
def test_padding_between_streams_loses_none_of_them(read, ending, padding):
    stream = COMPRESSORS[ending](CONTENT.encode()) + bytes(padding)
    assert read(f"a.jsonl.{ending}", stream * 3).texts == TEXTS * 3


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_no_flipped_byte_in_any_stream_gives_other_records(read, ending):
    stream = COMPRESSORS[ending](b"one\ntwo\n")
    for place in range(3 * len(stream)):
        archive = bytearray(stream * 3)
        archive[place] ^= 0x55
        try:
            assert read(f"a.txt.{ending}", bytes(archive)).texts == ["one\ntwo\n" * 3], place  # such as gzip's date
        except TokenloomError as error:
            assert "the archive is" in str(error)


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_an_archive_cut_anywhere_or_never_written_is_truncated(read, ending):
    stream = COMPRESSORS[ending](b"one\n")
    for content in [bytes(100), *(stream[:size] for size in range(len(stream))), stream + stream[:1]]:
        with pytest.raises(TokenloomError, match=rf"a\.txt\.{ending}: the archive is"):
            read(f"a.txt.{ending}", content)


@pytest.mark.parametrize("ending", COMPRESSORS)
@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "txt"])
def test_an_archive_of_no_bytes_stops_a_source_that_has_other_files(tmp_path, ending, kind):
    (tmp_path / "a.jsonl").write_text(CONTENT)
    (tmp_path / f"b.{kind}.{ending}").touch()
    with pytest.raises(TokenloomError, match=rf"b\.{kind}\.{ending}: the archive is truncated"):
        train(files=str(tmp_path / "[ab].*"), on_error="skip")


@pytest.mark.parametrize("ending", COMPRESSORS)
def test_an_archive_may_hold_nothing_or_be_unpacked_already(read, ending):
    assert read(f"a.jsonl.{ending}", COMPRESSORS[ending](b"")).texts == []
    assert read(f"a.jsonl.{ending}", CONTENT).texts == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.csv.gz", "a.parquet"])
def test_a_git_lfs_pointer_is_named(read, name):
    with pytest.raises(TokenloomError, match="git lfs pull"):
        read(name, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.csv", b"PK\x03\x04....", "spreadsheet"), ("a.jsonl", b"PAR1\x15\x04", "Parquet"), ("a.xyz", b"x", "format")],
)
def test_other_types_of_file_are_named(read, name, content, message):
    with pytest.raises(TokenloomError, match=message):
        read(name, content)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_unicode_encodings_and_line_ends_need_no_option(read, encoding, newline):
    result = read("a.jsonl", CONTENT.replace("\n", newline).encode(encoding), portion=3000, chunk=999)
    assert (result.texts, result.lines) == (TEXTS, list(range(1, 301)))


def test_other_encodings_need_the_option(read):
    assert "Set encoding" in read("a.jsonl", CONTENT.encode("cp1252")).problems[0][1]
    assert read("a.jsonl", encoding="Windows-1252", portion=100).texts == TEXTS
    with pytest.raises(TokenloomError, match="not valid ascii"):
        read("a.jsonl", encoding="ascii")


@pytest.mark.parametrize(
    "options", [{"format": "jsnl"}, {"document": "page"}, {"encoding": "zip"}, {"delimiter": "::"}, {"columns": ()}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(TokenloomError, match=f"^{next(iter(options))}: "):
        ReadOptions(**options)


def test_the_format_and_the_portion_of_a_small_file_need_no_read(tmp_path):
    file = InputFile(str(tmp_path / "gone"), "A.CSV.GZ", 10)
    assert format_of(file, ReadOptions()) == "csv+gzip"
    assert format_of(file, ReadOptions(format="text")) == "text+gzip"
    assert portions(file, ReadOptions(format="parquet"), 100) == [Portion(0, 10)]
    with pytest.raises(TokenloomError, match=r"A\.CSV\.GZ: cannot be read"):
        next(chunks(file, ReadOptions(), Portion(0, 10)))


@pytest.mark.parametrize(("name", "start", "end"), [("a.json", b"[", b'"x"]'), ("a.txt", b"", b"")])
def test_memory_stays_below_the_size_of_the_file(tmp_path, name, start, end):
    megabyte = zstandard.compress((b'"' + b"x" * 9996 + b'",\n') * 100)
    size = (tmp_path / name).write_bytes(zstandard.compress(start) + megabyte * 80 + zstandard.compress(end))
    total, field = 0, Field("text", "text")
    tracemalloc.start()
    try:
        for chunk in chunks(InputFile(str(tmp_path / name), name, size), ReadOptions(), Portion(0, size)):
            for text in map(field.text, chunk.parse().values):
                total += sum(map(len, text.pieces())) if isinstance(text, LongText) else len(text)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total > 79e6
    assert peak < 40e6


def test_importing_loads_nothing_heavy():
    code = "import sys, tokenloom.read; print({'pyarrow', 'numba', 'datasets'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
