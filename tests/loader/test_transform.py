"""A loader's `transform`: where it runs, what it may return, and what follows from its changes."""

import pickle
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from corpora import output, start
from counting import plain, served
from objective_cases import make_recipe
from torch.utils.data import DataLoader

import tokenloom as tl
from tokenloom.adapters import BatchDataset

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
FORMATS = ["shifted", "hf", "flat", "padded"]


@pytest.fixture
def load(corpora):
    source = corpora.source([3, 4, 5, 2, 7] * 10, layout="pack", keep={"words": "text"})
    recipe = corpora.recipe({"a": source}, seq_len=10, batch_size=6, epochs=2)
    return lambda transform=None, **keys: tl.Loader(recipe, transform=transform, **{"tensors": "numpy"} | keys)


def key_of(batch):
    return "targets" if "targets" in batch else "shift_labels"


def edit(batch):
    """Changes inputs, drops the targets that are odd, and adds values for each position and each row."""
    key = key_of(batch)
    ids = batch["input_ids"]
    return batch | {
        "input_ids": np.where(ids > 0, ids + 1000, 0),
        key: np.where(batch[key] % 2, -100, batch[key]),
        "doubled": 2 * ids,
        "filled": batch.lengths > 0,
    }


def count(batch):
    return int((batch[key_of(batch)] != -100).sum())


def test_it_applies_wherever_a_batch_is_served(load):
    expected = [(batch.step, plain(edit(batch))) for batch in load()]
    loader = load(lambda batch: edit(batch))
    assert served(loader[step] for step in range(len(loader))) == expected
    assert served(pickle.loads(pickle.dumps(loader))) == expected
    workers = DataLoader(BatchDataset(loader), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert served(workers) == expected
    assert served([*loader.epoch(0), *loader.epoch(1)]) == expected
    load().load_state_dict(loader.state_dict())


@pytest.mark.slow
def test_a_closure_reaches_spawned_workers(load):
    more = 5
    dataset = BatchDataset(load(lambda batch: batch | {"more": batch.step + more}, steps=2))
    batches = DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert [batch["more"] for batch in batches] == [5, 6]


def test_one_that_cannot_be_pickled_says_so_and_still_serves(load):
    lock = threading.Lock()
    loader = load(lambda batch: batch | {"locked": lock.locked()})
    assert BatchDataset(loader)[0]["locked"] is False
    with pytest.raises(tl.TokenloomError, match="<lambda> cannot be pickled"):
        pickle.dumps(loader)


def test_a_loop_calls_it_on_one_other_thread_before_the_device(load):
    def look(batch):
        devices = {batch["input_ids"].device.type, batch.spread(np.ones(len(batch.segments))).device.type}
        flipped = batch["input_ids"].numpy()[:, ::-1]
        return batch | {"thread": threading.get_ident(), "on": devices, "flipped": flipped, "text": np.array(["a"])}

    batches = list(load(look, tensors="torch", device="meta"))
    (thread,) = {batch["thread"] for batch in batches}
    assert thread != threading.get_ident()
    for batch in batches:
        assert batch["on"] == {"cpu"}
        assert batch["flipped"].is_meta and batch.spread(np.ones(len(batch.segments))).is_meta


@pytest.mark.slow
def test_it_may_fork():
    """In a new process, since a fork from a thread of the test runner inherits every framework of the earlier tests."""
    script = """
        import os
        import tokenloom as tl

        def forking(batch):
            if not (child := os.fork()):
                os._exit(0)
            return batch | {"status": os.waitpid(child, 0)[1]}

        sources = {"s": {"records": ["one two three " * 20]}}
        recipe = {"tokenizer": "bytes", "seq_len": 8, "batch_size": 2, "steps": 2, "sources": sources}
        print([batch["status"] for batch in tl.Loader(recipe, transform=forking)])
    """
    assert output(start(script)) == "[0, 0]"


def test_a_plain_dict_keeps_the_attributes(load):
    batch = load(lambda batch: {"tokens": batch["input_ids"]})[3]
    original = load()[3]
    assert isinstance(batch, tl.Batch) and list(batch) == ["tokens"]
    for name in ("step", "epoch", "num_targets", "sources", "segments"):
        assert getattr(batch, name) == getattr(original, name)
    assert batch.seeds.tolist() == original.seeds.tolist() and batch.columns["words"] == original.columns["words"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: None, "returned None. Make it return the batch"),
        (lambda: (1, 2), "returned a tuple"),
        (lambda: {}["x"], "raised KeyError: 'x'"),
        (lambda: next(iter(())), "raised StopIteration"),
    ],
)
def test_a_fault_names_the_step_and_the_loader_stays_there(load, fault, message):
    faulty = {3}

    def fragile(batch):
        return fault() if batch.step in faulty else batch

    loader, seen = load(fragile), []
    with pytest.raises(tl.TokenloomError, match=f"Step 3: the transform fragile {message}") as caught:
        seen.extend(loader)
    assert (caught.value.__cause__ is not None) == message.startswith("raised")
    assert loader.step == loader.state_dict()["step"] == 3
    faulty.clear()
    assert served([*seen, *loader]) == served(load())


@pytest.mark.parametrize("format", FORMATS)
def test_its_changes_survive_a_split(load, format):
    for batch, original in zip(load(edit, format=format), load(format=format), strict=True):
        for micro, own in zip(batch.split(3), original.split(3), strict=True):
            expected = edit(own)
            for key in ("input_ids", key_of(own), "filled", *(["doubled"] if own.lengths.any() else [])):
                assert micro[key].tolist() == expected[key].tolist()
            assert micro.num_targets == pickle.loads(pickle.dumps(micro)).num_targets == count(batch)
            if format != "shifted":
                assert micro["num_items_in_batch"] == count(batch) < original.num_targets
                assert micro["labels"][:, 1:].tolist() == micro["shift_labels"][:, :-1].tolist()


@pytest.mark.parametrize("format", ["hf", "flat"])
def test_bounds_that_it_changed_survive_a_split(load, format):
    def joined(batch):
        """Lets the documents of a row attend to each other."""
        sizes = batch.lengths[batch.lengths > 0] if format == "flat" else np.full(len(batch.lengths), 10)
        edges = np.cumsum([0, *sizes], dtype=np.int32) if len(sizes) else batch["cu_seq_lens_q"]
        longest = int(np.diff(edges).max())
        return batch | {
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "max_length_q": longest,
            "max_length_k": longest,
        }

    for batch in load(joined, format=format):
        for micro in batch.split(3):
            assert plain(micro) == plain(joined(micro))


@pytest.mark.parametrize("format", FORMATS)
def test_recount_gives_every_rank_the_targets_of_all(load, format):
    ranks = [load(edit, format=format, rank=rank, world_size=4, recount=True) for rank in range(4)]
    for whole, *batches in zip(load(edit, format=format), *ranks, strict=True):
        assert {batch.num_targets for batch in batches} == {sum(map(count, batches))} == {whole.num_targets}
        assert format == "shifted" or {batch["num_items_in_batch"] for batch in batches} == {count(whole) / 4}


def test_on_several_ranks_a_change_of_the_count_needs_a_choice(load):
    keys = {"format": "hf", "rank": 0, "world_size": 2}
    with pytest.raises(tl.TokenloomError, match=r"Step 0: the transform edit changed the number.*recount=True"):
        load(edit, **keys)[0]
    original = load(**keys)[0]
    for batch in (load(edit, recount=False, **keys)[0], load(lambda batch: batch | {"more": 1}, **keys)[0]):
        assert (batch.num_targets, batch["num_items_in_batch"]) == (original.num_targets, original.num_targets / 2)


def test_a_count_that_it_sets_itself_is_kept(load):
    batch = load(lambda batch: edit(batch) | {"num_items_in_batch": 99.5}, format="hf")[0]
    assert batch["num_items_in_batch"] == 99.5 and batch.num_targets == count(batch)


def test_bytes_are_refused_only_where_the_targets_are_others(load):
    assert load(lambda batch: batch)[0].num_bytes == load()[0].num_bytes
    for name in ("num_bytes", "row_bytes"):
        with pytest.raises(tl.TokenloomError, match=f"{name} counts the text under the recipe's targets"):
            getattr(load(edit)[0].split(2)[0], name)


def test_a_change_of_labels_alone_is_refused(load):
    with pytest.raises(tl.TokenloomError, match='changed "labels" but not "shift_labels"'):
        load(lambda batch: batch | {"labels": np.full_like(batch["labels"], -100)}, format="hf")[0]


@pytest.mark.parametrize("key", ["labels", "shift_labels"])
def test_labels_that_are_not_shifted_stay_equal_to_the_targets(tmp_path, key):
    def drop_odd(batch):
        key_here = "targets" if "targets" in batch else key
        return batch | {key_here: np.where(batch[key_here] % 2, -100, batch[key_here])}

    recipe = make_recipe(tmp_path, "mlm", layout="pack")
    loader = tl.Loader(recipe, transform=drop_odd, tensors="numpy")
    batch = loader[0]
    assert batch["labels"].tolist() == batch["shift_labels"].tolist()
    assert 0 < batch.num_targets == count(batch) < tl.Loader(recipe)[0].num_targets
    shifted = tl.Loader(recipe, transform=drop_odd, tensors="numpy", format="shifted")
    assert served(presented(shifted, "padded")) == served(loader)


def presented(loader, format):
    """The batches as an adapter asks for them."""
    own = loader.cursor.builder
    return loader.cursor.loop(own.presenting(replace(own.presentation, format=format), own.tensors))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("own", "other"), [("shifted", "hf"), ("flat", "hf"), ("shifted", "padded"), ("hf", "padded"), ("flat", "padded")]
)
def test_an_adapter_carries_its_changes_into_another_format(load, own, other, tensors):
    def in_own_format(batch):
        assert ("targets" in batch) == (own == "shifted") and "position_ids" in batch
        assert torch.is_tensor(batch["input_ids"]) == (tensors == "torch")
        return edit(batch)

    keys = {"tensors": tensors, "rank": 3, "world_size": 4, "recount": True, "batch_size": 10}
    found = presented(load(in_own_format, format=own, **keys), other)
    assert served(found) == served(load(edit, format=other, **keys))


@pytest.mark.parametrize(
    ("transform", "problem"),
    [
        (lambda batch: batch | {"position_ids": batch["position_ids"] + 1}, 'changed "position_ids"'),
        (lambda batch: {key: value[:, :4] for key, value in batch.items()}, "changed its shape"),
        (lambda batch: batch | {"labels": batch["targets"]}, 'added "labels"'),
        (lambda batch: batch | {"targets": batch["input_ids"]}, "put targets in the padding"),
        (lambda batch: batch.split(2)[0], "returned only some rows"),
    ],
)
def test_what_another_format_cannot_hold_is_refused(load, transform, problem):
    with pytest.raises(tl.TokenloomError, match=f'{problem}.*Give the loader format="hf"'):
        list(presented(load(transform), "hf"))


def test_it_works_on_a_remote_store_with_recount_and_only(s3, run):
    texts = [f"Text number {n}." for n in range(80)]
    keys = {"tokenizer": "bytes", "seq_len": 32, "batch_size": 4}
    local = keys | {"sources": {"a": {"records": texts, "holdout": 0.5}}}
    assert run("prepare", local, "--out", f"{s3}/a").status == 0
    remote = keys | {"sources": {"a": {"store": f"{s3}/a"}}}
    arguments = {"transform": edit, "recount": True, "format": "hf", "tensors": "numpy", "rank": 1, "world_size": 2}
    for part in ({}, {"split": "validation", "only": "a", "steps": 2}):
        assert served(tl.Loader(remote, **arguments, **part)) == served(tl.Loader(local, **arguments, **part))


def test_pairs_and_choices_take_a_transform():
    def load(records, transform, **keys):
        recipe = {"tokenizer": "bytes", "batch_size": 2, "sources": {"s": {"records": records}}}
        return tl.Loader(recipe, transform=transform, tensors="numpy", **keys)[0]

    pairs = [{"prompt": f"Say {n}", "chosen": "yes", "rejected": "no"} for n in range(2)]
    key = "rejected_shift_labels"
    batch = load(pairs, lambda batch: batch | {key: np.full_like(batch[key], -100)}, seq_len=64, format="hf")
    assert batch.num_targets == (batch["chosen_shift_labels"] != -100).sum() > 0
    assert (batch["rejected_labels"] == -100).all()
    choices = [{"question": f"Is it {n}?", "choices": ["yes", "no"], "answer": 0} for n in range(2)]
    batch = load(choices, lambda batch: batch | {"seed": batch.seeds})
    assert [micro["seed"].tolist() for micro in batch.split(2)] == batch.seeds[:, None].tolist()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"transform": "edit.py:edit"}, "transform takes a function"),
        ({"recount": True}, "Pass transform"),
        ({"transform": edit, "recount": "yes"}, "should be True or False"),
    ],
)
def test_wrong_arguments_are_refused(load, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        load(**keys)
