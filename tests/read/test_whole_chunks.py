"""A chunk of JSONL is decoded in one call only where that equals decoding each line alone."""

import io
import itertools
import random

from tokenloom.read.json_values import parse_each, parse_lines

PARTS = [b'{"a":1}', b'{"a":{}}', b"{}", b"{", b"}", b'{"a":', b'{"a":[{}', b"{}]}", b'"x"', b"1", b" ", b"\r", b"\xff"]


def test_it_gives_the_records_and_lines_of_the_slow_way_or_declines():
    rng, taken = random.Random(0), 0
    for _ in range(20_000):
        lines = [
            b"".join(rng.choices(PARTS, k=rng.randrange(3))) if rng.random() < 0.4 else rng.choice(PARTS[:3])
            for _ in range(rng.randrange(5))
        ]
        data = rng.choice([b"\n", b"\r\n"]).join([*lines, *[b""] * rng.randrange(2)])
        if (fast := parse_lines(bytearray(data), 7)) is not None:
            slow = parse_each(io.BytesIO(data), itertools.count(7))
            assert (fast.values, list(fast.lines), []) == (slow.values, slow.lines, slow.problems), data
            taken += 1
    assert taken > 3000


def test_two_records_on_a_line_do_not_make_up_for_one_on_two_lines():
    assert parse_lines(b'{}{}\n{"a":\n{}}\n', 1) is None
