"""Keyed permutations and draws, against the reference and for uniformity."""

import collections

import numpy as np
import order_reference as reference
import pytest

from tokenloom.hashing import key
from tokenloom.order import shuffles
from tokenloom.order.permutations import draw, permute


def permutation(size, key=7, number=0):
    return permute(np.arange(size), size, key, np.full(size, number))


@pytest.mark.parametrize("size", sorted({2**k + d for k in range(1, 14) for d in (-1, 0, 1)}))
def test_a_permutation_is_one_to_one_and_has_an_inverse(size):
    forward = permutation(size)
    assert sorted(forward) == list(range(size))
    assert permute(forward, size, 7, np.zeros(size, np.int64), inverse=True).tolist() == list(range(size))


@pytest.mark.parametrize("size", [1, 2, 64, 65, 129, 2**31 + 1, 2**32 + 1, 2**61 + 5])
def test_permutations_and_draws_equal_the_reference(size):
    indexes = np.array([0, size // 3, size - 1])
    passes = np.array([0, 5, 2**40])
    big = 2**64 - 3
    pairs = list(zip(passes.tolist(), indexes.tolist(), strict=True))
    forward = permute(indexes, size, big, passes)
    assert forward.tolist() == [reference.permute(big, number, size, index) for number, index in pairs]
    assert permute(forward, size, big, passes, inverse=True).tolist() == indexes.tolist()
    assert draw(indexes, big, passes).tolist() == [reference.draw(big, number, index) for number, index in pairs]


def test_the_examples_of_the_specification_hold():
    rows = key(0, "", "rows")
    assert rows == 0xFD77D6502C41D242
    assert permutation(10, rows).tolist() == [9, 3, 2, 0, 7, 1, 4, 5, 6, 8]
    assert permutation(1000, rows)[:5].tolist() == [491, 434, 172, 969, 997]


def test_all_orders_of_a_handful_are_equally_likely():
    passes = np.repeat(np.arange(24_000), 4)
    orders = permute(np.tile(np.arange(4), 24_000), 4, 1, passes).reshape(-1, 4)
    counts = collections.Counter(map(tuple, orders.tolist()))
    assert len(counts) == 24
    assert 880 < min(counts.values()) <= max(counts.values()) < 1120


def test_a_sorted_corpus_comes_out_mixed():
    order = permutation(100_000)
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.02
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02
    assert all(len(set(batch // 10_000)) == 10 for batch in order.reshape(-1, 200))


def test_the_second_epoch_of_one_seed_is_not_the_first_of_the_next(corpora):
    sources = {"a": corpora.source([5] * 40, layout="windows")}
    one, two = (corpora.loader(sources, seed=seed, epochs=2, batch_size=40) for seed in (1, 2))
    assert len({batch["input_ids"].tobytes() for batch in [*one, *two]}) == 4


@pytest.mark.parametrize("shuffle", [True, False, "blocks"])
@pytest.mark.parametrize("rows", [1, 3, 12, 13, 250])
def test_the_place_of_a_row_in_its_pass_can_be_found(corpora, monkeypatch, shuffle, rows):
    monkeypatch.setattr(shuffles, "GROUP_TOKENS", 32)
    monkeypatch.setattr(shuffles, "GROUPS_AT_ONCE", 3)
    (pool,) = corpora.loader({"a": {"synthetic": 8 * rows}}, shuffle=shuffle).cursor.run.order.streams
    passes, places = np.divmod(np.arange(3 * rows), rows)
    order = pool.order(passes, places)
    assert np.sort(order.reshape(3, rows)).tolist() == [list(range(rows))] * 3
    assert pool.order(passes, order, inverse=True).tolist() == places.tolist()
