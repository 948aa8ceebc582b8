"""align. test_reference.py compares its batches with the reference."""

import random
from collections import Counter

import numpy as np
import pytest
from counting import targets_of
from objective_cases import make_recipe

import tokenloom as tl
from tokenloom.inspect.plan import make_plan
from tokenloom.inspect.show import show_step

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
ALIGN = 6
LAYOUTS = [{"layout": "pack"}, {"layout": "windows"}, {"isolate": True}, {"isolate": False}]
TEXTS = [f"{number}:" + "é" * size for number, size in enumerate(random.Random(0).choices(range(16), k=21))]


def recipe_of(source, **keys):
    sources = {"a": {"records": [{"text": text} for text in TEXTS]} | source}
    return {"tokenizer": "bytes", "seq_len": 24, "batch_size": 5, "align": ALIGN, "sources": sources} | keys


def assert_aligned(batch):
    assert batch["input_ids"].shape[1] % ALIGN == 0
    assert not (batch.lengths % ALIGN).any()
    if "position_ids" in batch:
        assert not (np.flatnonzero(batch["position_ids"] == 0) % ALIGN).any()
    if "cu_seq_lens_q" in batch:
        assert batch["cu_seq_lens_q"].tolist() == [*np.flatnonzero(batch["position_ids"] == 0), batch["input_ids"].size]


def trained(batch):
    targets = batch["targets" if "targets" in batch else "shift_labels"]
    return Counter(zip(batch["input_ids"][targets != -100].tolist(), targets[targets != -100].tolist(), strict=True))


@pytest.mark.parametrize("format", ["shifted", "hf", "flat", "padded"])
@pytest.mark.parametrize("source", LAYOUTS, ids=str)
def test_every_boundary_of_every_micro_batch_is_a_multiple_and_no_target_is_lost(source, format):
    """With 7 ranks, some have only empty rows."""
    expected = sum(map(trained, tl.Loader(recipe_of(source, align=1), tensors="numpy")), Counter())
    for ranks in (2, 7):
        found = Counter()
        counts = set()
        for rank in range(ranks):
            loader = tl.Loader(recipe_of(source, bucket=2), format=format, tensors="numpy", rank=rank, world_size=ranks)
            for batch in loader:
                assert_aligned(batch)
                found += trained(batch)
                by_size = batch.split(max_tokens=30)
                counts.add((batch.step, len(by_size)))
                assert max(micro["input_ids"].size for micro in by_size) <= 30
                for micros in (by_size, batch.split(len(batch.lengths))):
                    assert sum(map(trained, micros), Counter()) == trained(batch)
                    for micro in micros:
                        assert_aligned(micro)
        assert found == expected
        assert len(counts) == len(loader)


@pytest.mark.parametrize("source", LAYOUTS, ids=str)
def test_plan_and_show_count_the_padding(source):
    recipe = recipe_of(source, epochs=2)
    loader = tl.Loader(recipe, tensors="numpy")
    targets = len(targets_of(loader))
    served = make_plan(recipe).run.served
    assert (served.inputs, served.padding) == (targets, len(loader) * 5 * 24 - targets)
    for row in show_step(loader, 1).rows:
        assert (row.inputs, row.padding) == (row.targets, 24 - row.targets)
        shown = [token for one in row.segments for part in one.passages if part.trained for token in part.ids]
        assert shown == [target for target in loader[1]["targets"][row.row].tolist() if target != -100]


@pytest.mark.parametrize("format", ["shifted", "flat", "padded"])
def test_weights_columns_and_bytes_skip_the_padding(format):
    records = [{"text": text, "copy": list(text.encode())} for text in TEXTS]
    source = {"records": records, "layout": "pack", "bos": False, "eos": False, "weigh": "documents"}
    source["keep"] = {"copy": {"field": "copy", "per": "token"}}
    weight = 0
    size = 0
    for batch in tl.Loader(recipe_of(source), format=format, tensors="numpy"):
        targets = batch["targets" if format == "shifted" else "shift_labels"]
        assert (batch.columns["copy"] == np.maximum(targets, 0)).all()
        assert ((batch["loss_weights"] > 0) == (targets != -100)).all()
        weight += batch["loss_weights"].sum()
        size += batch.row_bytes.sum()
    assert weight == pytest.approx(len(TEXTS))
    assert size == len("".join(TEXTS).encode())


@pytest.mark.parametrize("layout", ["pack", "windows"])
def test_fim_is_padded_after_its_own_tokens(tmp_path, layout):
    recipe = make_recipe(tmp_path, {"name": "fim", "rate": 1}, wrap=None, eos="</s>", layout=layout, seq_len=18)
    plain = Counter(targets_of(tl.Loader(recipe, tensors="numpy")))
    found = Counter()
    for batch in tl.Loader(recipe | {"align": ALIGN}, format="flat", tensors="numpy"):
        assert_aligned(batch)
        targets = batch["shift_labels"][0]
        assert batch["labels"][0, 1:].tolist() == targets[:-1].tolist()
        runs = [[True] * (one.count + one.added) + [False] * one.padding for one in batch.segments]
        assert (targets != -100).tolist() == [flag for run in runs for flag in run]
        assert np.diff(batch["cu_seq_lens_q"]).tolist() == list(map(len, runs))
        found.update(targets[targets != -100].tolist())
    assert found == plain


@pytest.mark.parametrize("format", ["hf", "flat", "padded"])
def test_a_transform_sees_the_padding_and_its_keys_follow_it(format):
    def double(batch):
        batch["double"] = 2 * batch["input_ids"]
        return batch

    for rank in (0, 6):
        keys = {"format": format, "tensors": "numpy", "rank": rank, "world_size": 7, "transform": double}
        for micro in tl.Loader(recipe_of({"layout": "pack"}), **keys)[0].split(max_tokens=24):
            assert_aligned(micro)
            assert (micro["double"] == 2 * micro["input_ids"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("format", ["hf", "padded"])
def test_a_model_has_the_loss_that_it_has_without(format):
    from tiny_models import summed_loss, tiny

    model = tiny("llama", vocab_size=260)

    def loss(align):
        batches = tl.Loader(recipe_of({"layout": "pack"}, align=align), format=format)
        return sum(summed_loss(model(**batch).logits, batch["shift_labels"]).item() for batch in batches)

    assert loss(ALIGN) == pytest.approx(loss(1), rel=1e-5)


def test_what_cannot_be_aligned_is_refused(tmp_path):
    pairs = {"records": [{"prompt": "a", "chosen": "b", "rejected": "c"}]}
    for recipe, message in [
        (recipe_of({}, seq_len=20), r"seq_len \(20\) must be a multiple of align \(6\)"),
        (recipe_of({"layout": "random", "isolate": True, "bos": True}), "layout: random with isolate: true"),
        (recipe_of(pairs), "Remove align"),
        (make_recipe(tmp_path, "mlm", align=4), "objective: mlm a token attends to later ones"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.Loader(recipe)


@pytest.mark.parametrize(("before", "after"), [(1, 6), (6, 1), (6, 12)])
def test_a_resume_with_another_align_is_refused(before, after):
    loader = tl.Loader(recipe_of({"layout": "windows"}, align=before), tensors="numpy")
    loader.seek(2)
    with pytest.raises(tl.TokenloomError, match="align"):
        tl.Loader(recipe_of({"layout": "windows"}, align=after), tensors="numpy").load_state_dict(loader.state_dict())
