import pytest

from tokenloom.read import Field, LongText, stream, text

CONTENT = "\n one\ntwo\u2028\x0c2 \n \t\n\nthree\n\nfour"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("size", [1, 5, 1000])
@pytest.mark.parametrize(
    ("document", "texts", "lines"),
    [
        ("file", [CONTENT], [1]),
        ("paragraph", [" one\ntwo\u2028\x0c2 ", "three", "four"], [2, 6, 8]),
        ("line", [" one", "two\u2028\x0c2 ", "three", "four"], [2, 3, 6, 8]),
    ],
)
def test_a_document_is_a_file_a_paragraph_or_a_line(read, newline, size, document, texts, lines):
    result = read("a.txt", "\ufeff" + CONTENT.replace("\n", newline), document=document, portion=size, chunk=size)
    assert (result.texts, result.lines, result.problems) == (texts, lines, [])


@pytest.mark.parametrize(("document", "texts"), [("file", []), ("paragraph", ["a", "b"]), ("line", ["a", "b"])])
def test_invalid_utf8_costs_only_its_document(read, document, texts):
    result = read("a.txt", b"a\n\ncaf\xe9\n\nb", document=document)
    assert result.texts == texts
    assert [(line, "0xe9" in cause) for line, cause in result.problems] == [(3, True)]


@pytest.fixture
def short_limits(monkeypatch):
    monkeypatch.setattr(text, "LONG_TEXT_BYTES", 20)
    monkeypatch.setattr(stream, "PIECE_BYTES", 7)


@pytest.mark.usefixtures("short_limits")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_long_file_is_streamed_as_often_as_asked(read, encoding):
    content = "é😀 ab\n" * 30
    result = read("a.txt", content.replace("\n", "\r\n").encode(encoding))
    (long,) = result.texts
    assert isinstance(long, LongText)
    assert "".join(long.pieces()) == "".join(long.pieces()) == content
    assert result.chunks[0].lines == 30
    assert "".join(Field("<{text}>", "text").text(result.values[0]).pieces()) == f"<{content}>"


@pytest.mark.usefixtures("short_limits")
def test_a_long_file_is_hashed_and_checked_to_its_end(read):
    assert read("a.txt", "ab\n" * 30 + "x").digests != read("a.txt", "ab\n" * 30 + "y").digests
    assert [line for line, _ in read("a.txt", b"ab\n" * 30 + b"\xc3").problems] == [31]


def test_the_digest_tells_how_the_text_is_divided(read):
    assert len({read("a.txt", "a\nb", document=each).digests[0] for each in ("file", "paragraph", "line")}) == 3
