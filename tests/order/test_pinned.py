"""The order, as literal values. If one of these fails, the change breaks every run that is under way."""

import pytest

LENGTHS = [5, 3, 11, 2, 7, 4, 6, 3]


@pytest.mark.parametrize(
    ("keys", "first", "sixth"),
    [
        (
            {},
            [[33, 34, 35, 36, 37, 0], [15, 16, 17, 18, 19, 20]],
            [[45, 46, 47, 48, 49, 50], [10, 11, 12, 13, 14, 15]],
        ),
        (
            {"isolate": True},
            [[48, 49, 10, 11, 12, 13], [40, 42, 43, 44, 45, 46]],
            [[13, 15, 16, 18, 19, 20], [43, 44, 45, 0, 0, 0]],
        ),
        (
            {"layout": "pack"},
            [[10, 11, 12, 13, 48, 49], [24, 25, 26, 27, 15, 16]],
            [[31, 32, 33, 34, 35, 36], [42, 43, 44, 45, 46, 29]],
        ),
        (
            {"layout": "random", "bos": 1},
            [[1, 48, 49, 50, 1, 10], [1, 43, 44, 45, 46, 47]],
            [[1, 33, 34, 35, 36, 37], [1, 38, 39, 40, 41, 1]],
        ),
    ],
)
def test_the_batches_of_each_layout_never_change(corpora, keys, first, sixth):
    loader = corpora.loader({"a": corpora.source(LENGTHS, **keys)}, seq_len=6, batch_size=2, steps=6)
    assert [loader[step]["input_ids"].tolist() for step in (0, 5)] == [first, sixth]


def test_cropped_windows_never_change(corpora):
    source = corpora.source(LENGTHS, layout="windows", crop={"probability": 0.5, "min_remaining": 2})
    loader = corpora.loader({"a": source}, seq_len=6, batch_size=2)
    assert loader[0]["input_ids"].tolist() == [[48, 49, 0, 0, 0, 0], [24, 25, 26, 27, 0, 0]]
    assert loader[1]["input_ids"].tolist() == [[18, 19, 20, 21, 22, 23], [11, 12, 13, 0, 0, 0]]


def test_the_shuffle_of_blocks_never_changes(corpora):
    loader = corpora.loader({"a": {"synthetic": 10**10}}, seq_len=1000, batch_size=3, shuffle="blocks")
    assert [segment.start for segment in loader[0].segments] == [7881586308, 502904308, 7751631308]
    assert [segment.start for segment in loader[10**6].segments] == [4095802308, 4812124308, 5783659308]


def test_a_mix_and_its_fingerprint_never_change(corpora):
    sources = {
        "a": corpora.source(LENGTHS),
        "b": corpora.source(LENGTHS, first=100, layout="pack", share=0.3),
        "c": corpora.source(LENGTHS, first=200, layout="windows", share=0.2),
    }
    loader = corpora.loader(sources, seq_len=6, batch_size=3, steps="forever", seed=3, bucket=2)
    assert [loader[step]["input_ids"].tolist() for step in (0, 1, 10_000)] == [
        [[16, 17, 18, 19, 20, 21], [28, 29, 30, 31, 32, 33], [108, 109, 110, 111, 112, 113]],
        [[205, 206, 0, 0, 0, 0], [128, 129, 130, 0, 0, 0], [214, 215, 216, 217, 0, 0]],
        [[219, 0, 0, 0, 0, 0], [228, 229, 230, 0, 0, 0], [121, 122, 123, 124, 125, 126]],
    ]
    # It is made of the same names and values as a saved state, so states stay readable while it holds.
    assert loader.fingerprint == "dac37187301fceaa39b468be0dc8b2f5"
