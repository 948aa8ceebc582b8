import gc
import pickle
import random
import subprocess
import sys

import own_dataloader
import pytest
from plain_runs import recipe
from torch.utils.data import DataLoader

import tokenloom as tl
from tokenloom.adapters import BatchDataset
from tokenloom.cache.cache import Cache
from tokenloom.cache.prune import prune


@pytest.fixture
def data(tmp_path):
    return recipe(tmp_path)


def contents(batches):
    return [(batch.step, batch.num_targets, batch["input_ids"].tolist()) for batch in batches]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("start", [None, "fork", "spawn"])
@pytest.mark.slow
def test_workers_serve_what_the_loader_would_from_where_it_stands(data, start):
    loader = tl.Loader(data)
    running = iter(loader)
    next(running)
    workers = {"num_workers": 2, "multiprocessing_context": start, "timeout": 600} if start else {}
    assert contents(DataLoader(BatchDataset(loader), batch_size=None, **workers)) == contents(running)


def test_items_leave_out_any_skipped_steps(data):
    rng = random.Random(0)
    for _ in range(20):
        loader = tl.Loader(data, steps=12, skip_steps=rng.sample(range(14), rng.randrange(12)))
        loader.seek(rng.randrange(13))
        assert contents(BatchDataset(loader)) == contents(loader)


def test_validation_is_whole_wherever_its_loader_stands(data):
    loader = tl.Loader(data, split="validation")
    expected = contents(loader)
    assert contents(BatchDataset(loader)) == expected


def test_a_pickle_holds_no_records(tmp_path):
    rng = random.Random(0)
    source = {"records": [{"text": rng.randbytes(100).hex()} for _ in range(2000)], "holdout": 0.1}
    loader = tl.Loader(recipe(tmp_path, sources={"a": source}, steps=3))
    for original in (loader, BatchDataset(loader)):
        assert len(pickle.dumps(original)) < 4000
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(loader))))
    assert twice.fingerprint == loader.fingerprint and twice[0].segments == loader[0].segments
    assert contents(twice) == contents(loader)


@pytest.mark.parametrize("make", [tl.Loader, lambda data: tl.prepare(data)["words"]["train"]], ids=["loader", "store"])
def test_what_is_unpickled_keeps_its_store_from_being_pruned(data, make):
    cache, pickled = Cache(data["cache_dir"]), pickle.dumps(make(data))
    gc.collect()
    held = pickle.loads(pickled)
    assert len(prune(cache, older_than=-1).in_use) == 1 and len(held[0])
    del held
    gc.collect()
    assert len(prune(cache, older_than=-1).stores) == 1
    with pytest.raises(tl.TokenloomError, match="is not there now"):
        pickle.loads(pickled)


def test_what_would_lose_rows_or_fail_in_a_worker_is_refused(data):
    loader = tl.Loader(data)
    with pytest.raises(tl.TokenloomError, match="BatchDataset"):
        next(iter(DataLoader(loader)))
    with pytest.raises(tl.TokenloomError, match="batch_size=None"):
        next(iter(DataLoader(BatchDataset(loader), batch_size=2)))
    with pytest.raises(tl.TokenloomError, match="batch of rank 0, and this is rank 1"):
        BatchDataset(tl.Loader(data, rank=1, world_size=2))[0]
    with pytest.raises(tl.TokenloomError, match="forever"):
        BatchDataset(tl.Loader(data, steps="forever"))
    with pytest.raises(tl.TokenloomError, match="device"):
        BatchDataset(tl.Loader(data, device="meta"))


@pytest.mark.slow
def test_the_example_keeps_the_loaders_place(tmp_path):
    assert own_dataloader.serve(tmp_path, 3, workers=0)["step"] == 3


@pytest.mark.slow
def test_no_framework_is_imported_until_it_is_needed_and_a_missing_one_is_named():
    code = """if True:
        import sys, tokenloom as tl
        from tokenloom.adapters import BatchDataset, check_isolation
        assert not {"torch", "transformers", "lightning", "jax"} & set(sys.modules)
        sys.modules["lightning"] = None
        try:
            from tokenloom.adapters import DataModule
        except tl.TokenloomError as error:
            print(error)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert "pip install lightning" in result.stdout, result.stderr
