"""shuffle: documents. test_reference.py compares its batches with the reference."""

import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from counting import served, targets_of

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.order import concat, document_ring
from tokenloom.sources import lay_out

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
LENGTHS = random.Random(0).choices([1, 2, 3, 4, 5, 6, 30], k=60)
TEXTS = [f"{number}:" + "é" * (number % 7) for number in range(40)]


def sparse(token):
    return token % 90 > 40 and token % 7 > 0


def by_epoch(recipe):
    loader = tl.Loader(recipe, tensors="numpy")
    return [list(batches) for _, batches in itertools.groupby(loader, lambda batch: batch.epoch)]


def neighbours(batches):
    pairs = (pair for batch in batches for pair in itertools.pairwise(batch.segments))
    return {(one.document, other.document) for one, other in pairs if one.row == other.row}


def bytes_recipe(records=None, **source):
    source["records"] = records or [{"text": text} for text in TEXTS]
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 3, "shuffle": "documents", "sources": {"a": source}}


@pytest.mark.parametrize("keys", [{}, {"trained": sparse}, {"holdout": 0.3, "repeat": 2.5}])
@pytest.mark.parametrize("isolate", [False, True])
def test_each_pass_has_every_target_once_in_as_many_rows_and_new_neighbours(corpora, isolate, keys):
    recipe = corpora.recipe({"a": corpora.source(LENGTHS, isolate=isolate, **keys)}, seq_len=16, batch_size=1)
    expected = Counter(targets_of(by_epoch(recipe)[0]))
    passes = by_epoch(recipe | {"shuffle": "documents", "epochs": 3})
    assert len(set(map(len, passes))) == 1
    for batches in passes:
        assert Counter(targets_of(batches)) == expected
        assert all(batch.num_targets for batch in batches)
    assert len(neighbours(passes[0]) - neighbours(passes[1])) > 10


@pytest.mark.parametrize("trained", [None, sparse])
@pytest.mark.parametrize(("isolate", "align"), [(False, 1), (True, 1), (True, 4)])
def test_find_inverts_it(corpora, isolate, align, trained):
    source = corpora.source(LENGTHS, isolate=isolate, trained=trained)
    recipe = corpora.recipe({"a": source}, seq_len=16, shuffle="documents", epochs=2, align=align)
    expected = defaultdict(Counter)
    for batch in tl.Loader(recipe, tensors="numpy"):
        for segment in batch.segments:
            expected[segment.line][batch.step, segment.row] += segment.count
    finder = Finder(recipe, max_rows=100)
    for line in range(1, len(LENGTHS) + 1, 3):
        [match] = finder.record(source["files"], line).matches
        assert [((row.step, row.global_row), row.inputs) for row in match.rows] == sorted(expected[line].items())


@pytest.mark.parametrize("trained", [None, lambda token: token % 9 > 0])
def test_tables_in_the_cache_give_the_same_batches_for_each_seed(corpora, monkeypatch, trained):
    recipe = corpora.recipe({"a": corpora.source(LENGTHS, trained=trained)}, shuffle="documents", epochs=6)
    recipes = [recipe, recipe | {"seed": 1}, recipe | {"seq_len": 12}]
    expected = [served(tl.Loader(one, tensors="numpy")) for one in recipes]
    monkeypatch.setattr(lay_out, "_WORTH_KEEPING", 0)
    monkeypatch.setattr(document_ring, "_WORTH_KEEPING", 0)
    monkeypatch.setattr(document_ring, "_FEW_DOCUMENTS", 0)
    assert [served(tl.Loader(one, tensors="numpy")) for one in recipes] == expected
    monkeypatch.setattr(document_ring, "_accumulate", None)  # so no table can be built again
    assert served(tl.Loader(recipe, tensors="numpy")) == expected[0]


def test_weights_columns_and_bytes_follow_the_target_in_the_next_document():
    records = [{"text": text, "copy": list(text.encode())} for text in TEXTS]
    recipe = bytes_recipe(records, bos=False, eos=False, weigh="documents")
    recipe["sources"]["a"]["keep"] = {"copy": {"field": "copy", "per": "token"}}
    sizes = [len(text.encode()) for text in TEXTS]
    weights = []
    for batch in tl.Loader(recipe, tensors="numpy"):
        is_target = batch["targets"] != -100
        assert (batch.columns["copy"][is_target] == batch["targets"][is_target]).all()
        assert batch.row_bytes.tolist() == is_target.sum(axis=1).tolist()
        assert batch["num_items_in_batch"] == pytest.approx(batch["loss_weights"].sum())
        weights += np.rint(1 / batch["loss_weights"][is_target]).tolist()
    assert sorted(weights) == sorted(np.repeat(sizes, sizes))


def test_it_works_on_a_remote_store(run, s3):
    recipe = bytes_recipe() | {"shard_bytes": 100, "epochs": 2}
    assert run("prepare", recipe, "--out", s3).status == 0
    remote = recipe | {"sources": {"a": {"store": s3}}}
    assert served(tl.Loader(remote, tensors="numpy")) == served(tl.Loader(recipe, tensors="numpy"))


@pytest.mark.parametrize("layout", ["pack", "windows", "random"])
def test_other_layouts_are_shuffled_as_with_true(layout):
    recipe = bytes_recipe(layout=layout, bos=True)
    assert served(tl.Loader(recipe, tensors="numpy")) == served(tl.Loader(recipe | {"shuffle": True}, tensors="numpy"))


def test_a_warning_says_if_most_masked_documents_cannot_move(corpora):
    source = corpora.source([20, 20, 3], trained=lambda token: 7 < token % 20 < 13)
    with pytest.warns(tl.TokenloomWarning, match="leaves 2 of 3 documents in stored order"):
        corpora.loader({"a": source}, shuffle="documents")


def test_too_many_documents_are_refused(monkeypatch):
    monkeypatch.setattr(concat, "MOST_PERMUTED", 39)
    with pytest.raises(tl.TokenloomError, match="at most 39 documents in a source, and this has 40"):
        tl.Loader(bytes_recipe())
