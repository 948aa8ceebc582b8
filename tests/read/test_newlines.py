import numpy as np
import pytest

from tokenloom.read.newlines import count_newlines, find_newlines

LONG, SHORT = b"x" * 20_000 + b"\n", b"abc\n"


@pytest.mark.parametrize(
    "data",
    [b"", b"\n", b"x" * 50_000, LONG * 30, SHORT * 200_000 + b"end", LONG + SHORT * 100_000, b"\n" * 20 + LONG * 30],
    ids=["empty", "one", "none", "long", "short", "long first", "short first"],
)
def test_every_line_feed_is_found_whatever_the_lines_are_like(data):
    expected = [at for at, byte in enumerate(data) if byte == 10]
    found = find_newlines(bytearray(data))
    assert found.dtype == np.int64
    assert found.tolist() == expected
    assert count_newlines(data) == len(expected)
