"""A loader under launchers, in DataLoaders and in pickles gives the right rows, or refuses."""

import os
import pickle
import re
import shutil

import numpy as np
import pytest
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info
from training import write

import tokenloom as tl
from tokenloom.adapters import BatchDataset

pytestmark = pytest.mark.slow

LAUNCHES = [
    {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"},
    {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"},
    {"PMI_SIZE": "2", "PMI_RANK": "1"},
]


def rows(batches):
    return [batch["input_ids"].tolist() for batch in batches]


@pytest.fixture
def data(tmp_path):
    write(tmp_path / "texts" / "a.jsonl", [{"text": f"document number {n}"} for n in range(40)])
    source = {"files": str(tmp_path / "texts"), "holdout": 0.3}
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 4, "sources": {"s": source}}


@pytest.mark.parametrize("launch", LAUNCHES, ids=lambda launch: next(iter(launch)))
def test_tasks_of_a_launcher_are_asked_whether_they_share_a_run(data, monkeypatch, launch):
    whole = rows(tl.Loader(data))
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    loader = tl.Loader(data)
    assert len(loader) == len(whole)
    with pytest.raises(tl.TokenloomError, match="one of 2 tasks"):
        loader[0]
    with pytest.raises(tl.TokenloomError, match="pass world_size=1") as refusal:
        iter(loader)
    variable, size = re.search(r'os.environ\["(\w+)"\]\) and world_size=(\d+)', str(refusal.value)).groups()
    assert rows(tl.Loader(data, rank=int(os.environ[variable]), world_size=int(size))) == [one[1::2] for one in whole]
    assert rows(tl.Loader(data, world_size=1)) == whole
    monkeypatch.setenv("RANK", "0")  # as under srun torchrun
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows(tl.Loader(data)) == [one[0::2] for one in whole]


def test_a_batch_script_is_one_task_however_many_it_may_start(data, monkeypatch):
    whole = rows(tl.Loader(data))
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert rows(tl.Loader(data)) == whole


def test_several_ranks_without_a_rank_are_refused(data):
    with pytest.raises(tl.TokenloomError, match="nothing says which one"):
        tl.Loader(data, world_size=2)[0]


@pytest.mark.parametrize("divided", [False, True])
def test_a_loader_is_no_dataset_even_without_a_batch_size(data, divided):
    loader = tl.Loader(data)
    sampler = DistributedSampler(loader, 2, 0) if divided else None
    with pytest.raises(tl.TokenloomError, match="BatchDataset"):
        next(iter(DataLoader(loader, batch_size=None, sampler=sampler)))


class Wrapped(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        try:
            yield from map(str, rows(self.make()))
        except tl.TokenloomError as error:
            yield str(error)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_that_would_each_serve_all_batches_are_refused(data):
    def served(make, workers):
        return list(DataLoader(Wrapped(make), batch_size=None, num_workers=workers, multiprocessing_context="fork"))

    loader = tl.Loader(data)
    assert served(lambda: loader, 1) == list(map(str, rows(tl.Loader(data))))
    assert ["BatchDataset" in found for found in served(lambda: loader, 2)] == [True, True]
    divided = served(lambda: tl.Loader(data, rank=get_worker_info().id, world_size=2), 2)
    assert divided[:2] == [str(rows(tl.Loader(data))[0][rank::2]) for rank in range(2)]


def test_a_pickle_serves_the_same_batches_whatever_becomes_of_the_files(data, tmp_path):
    loader = tl.Loader(data)
    saved, dataset, expected = pickle.dumps(loader), BatchDataset(loader), rows(loader)
    write(tmp_path / "texts" / "0.jsonl", [{"text": f"a later one, {n}"} for n in range(20)])
    assert rows(tl.Loader(data)) != expected
    assert rows(DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="spawn")) == expected
    shutil.rmtree(tmp_path / "texts")
    assert rows(pickle.loads(pickle.dumps(pickle.loads(saved)))) == expected


def test_a_pickle_without_its_cache_prepares_the_same_data_and_no_other(data, tmp_path):
    with tl.Loader(data, cache_dir=tmp_path / "own") as loader:
        saved, expected = pickle.dumps(loader), rows(loader)
    shutil.rmtree(tmp_path / "own")
    with pickle.loads(saved) as again:
        assert rows(again) == expected
    shutil.rmtree(tmp_path / "own")
    write(tmp_path / "texts" / "0.jsonl", [{"text": f"a later one, {n}"} for n in range(20)])
    with pytest.raises(tl.TokenloomError, match="has changed since this loader was pickled"):
        pickle.loads(saved)


def test_a_pickle_pins_token_files_too(tmp_path):
    (tmp_path / "tokens").mkdir()
    np.save(tmp_path / "tokens" / "b.npy", np.arange(200, dtype=np.uint16))
    loader = tl.Loader({"seq_len": 8, "batch_size": 2, "sources": {"s": {"tokens": str(tmp_path / "tokens/*.npy")}}})
    saved, expected = pickle.dumps(loader), rows(loader)
    np.save(tmp_path / "tokens" / "a.npy", np.arange(300, 400, dtype=np.uint16))
    assert rows(pickle.loads(saved)) == expected


def test_a_loop_over_validation_inside_another_does_not_end_it(data):
    loader = tl.Loader(data, split="validation")
    steps = list(range(len(loader)))
    assert len(steps) > 2
    assert [(outer.step, [inner.step for inner in loader]) for outer in loader] == [(step, steps) for step in steps]
    assert [(one.step, other.step) for one, other in zip(loader, loader, strict=True)] == [(n, n) for n in steps]
    seen = []
    for batch in loader:
        seen.append(batch.step)
        if batch.step == 0:
            loader.seek(2)
    assert seen == [0, *steps[2:]]
