"""Best-fit packing, and what overflow and loss masks leave out."""

import random

import numpy as np
import order_reference as reference
import pytest
from counting import targets_of

import tokenloom as tl
from tokenloom.order.best_fit import best_fit


@pytest.mark.parametrize("seed", range(40))
def test_best_fit_on_a_histogram_equals_plain_best_fit_decreasing(seed):
    rng = random.Random(seed)
    width = rng.choice([1, 2, 10, 17, 100])
    kinds = [rng.randint(1, max(1, width // rng.choice([1, 1, 3]))) for _ in range(rng.choice([1, 3, 50]))]
    lengths = rng.choices(kinds, k=rng.randint(1, 200))
    patterns = best_fit(np.bincount(lengths, minlength=width + 1))
    row, length, number = patterns.pieces(np.arange(patterns.rows[-1]))
    assert [length[row == at].tolist() for at in range(patterns.rows[-1])] == reference.best_fit(lengths, width)
    for kind in kinds:
        assert number[length == kind].tolist() == list(range(lengths.count(kind)))


def test_best_fit_fills_rows_of_varied_lengths():
    lengths = np.random.default_rng(0).lognormal(5.5, 1, 100_000).astype(np.int64) % 2048 + 1
    patterns = best_fit(np.bincount(lengths, minlength=2049))
    assert lengths.sum() / (patterns.rows[-1] * 2048) > 0.999


@pytest.mark.parametrize("layout", ["pack", "windows"])
@pytest.mark.parametrize(("overflow", "kept", "lost"), [("truncate", range(14, 22), 3), ("drop", [], 12)])
def test_what_overflows_is_counted(corpora, layout, overflow, kept, lost):
    source = corpora.source([3, 12, 9], layout=layout, overflow=overflow)
    with pytest.warns(tl.TokenloomWarning, match=f"1 of 3 documents .* leaves out {lost} tokens"):
        loader = corpora.loader({"a": source})
    assert sorted(targets_of(loader)) == [11, 12, *kept, *range(26, 34)]


@pytest.mark.parametrize("layout", ["pack", "windows"])
def test_overflow_error_names_the_document(corpora, layout):
    with pytest.raises(tl.TokenloomError, match=r"jsonl:3: a document of 10 tokens"):
        corpora.loader({"a": corpora.source([3, 9, 10], layout=layout, overflow="error")})


@pytest.mark.parametrize("layout", ["pack", "windows", "concat"])
def test_rows_without_a_target_are_left_out_and_counted(corpora, layout):
    source = corpora.source([9, 9], trained=lambda token: token > 20, layout=layout, isolate=True)
    with pytest.warns(tl.TokenloomWarning, match="1 rows or parts of documents have no target"):
        assert corpora.loader({"a": source})[0].lengths.tolist() == [8, 0, 0, 0]


def test_documents_get_new_neighbours_in_each_pass(corpora):
    loader = corpora.loader({"a": corpora.source([5] * 40, layout="pack")}, batch_size=20, epochs=2)
    first, second = ({tuple(row) for row in batch["input_ids"].tolist()} for batch in loader)
    assert len(first & second) < 4
