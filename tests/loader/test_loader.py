import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from counting import VOCABULARY, plain, served

import tokenloom as tl
from tokenloom.batch import prefetch


@pytest.fixture
def sources(corpora):
    return {"a": corpora.source([20] * 16)}


def test_any_step_can_be_had_without_moving_the_loader(corpora, sources):
    loader = corpora.loader(sources)
    last = plain(loader[-1])
    assert (len(loader), loader.step) == (10, 0)
    assert served(loader)[-1] == (9, last)
    for step in (10, -11):
        with pytest.raises(tl.TokenloomError, match="steps 0 to 9") as caught:
            loader[step]
        assert isinstance(caught.value, IndexError)
    with pytest.raises(tl.TokenloomError, match="Cannot seek"):
        loader.seek(11)


def test_an_endless_run_has_no_length(corpora, sources):
    loader = corpora.loader(sources, steps="forever")
    assert loader
    assert loader[10**12].epoch == 10**11
    assert loader.fingerprint != corpora.loader(sources, steps=5).fingerprint
    with pytest.raises(tl.TokenloomError, match="no length"):
        len(loader)
    for step in (-1, 2**61):
        with pytest.raises(tl.TokenloomError, match="no step"):
            loader[step]


def test_for_goes_on_after_a_break(corpora, sources):
    loader = corpora.loader(sources)
    assert [batch.step for batch in itertools.islice(loader, 3)] == [0, 1, 2]
    assert [batch.step for batch in loader] == list(range(3, 10))


@pytest.mark.parametrize("consume", [list, lambda loader: list(itertools.islice(loader, 10))])
def test_a_second_for_over_a_finished_run_raises(corpora, sources, consume):
    loader = corpora.loader(sources)
    first = served(consume(loader))
    with pytest.raises(tl.TokenloomError, match="set epochs"):
        iter(loader)
    loader.seek(0)
    assert served(loader) == first
    next(loader.epoch(0))
    assert served(loader) == first[1:]


def test_skipped_steps_leave_the_others_as_they_are(corpora, sources):
    whole, loader = served(corpora.loader(sources)), corpora.loader(sources, skip_steps=[0, 4, 5, 9, 77])
    assert served(loader) == [whole[step] for step in (1, 2, 3, 6, 7, 8)]
    assert (len(loader), loader.step, plain(loader[4])) == (10, 10, whole[4][1])


@pytest.mark.parametrize("away", [-1, 99])
def test_a_batch_that_is_held_is_never_overwritten(corpora, sources, monkeypatch, away):
    monkeypatch.setattr(prefetch, "AWAY_SECONDS", away)
    held = [(batch, plain(batch)) for batch in corpora.loader(sources, steps=200, skip_steps=[7])]
    assert all(plain(batch) == copy for batch, copy in held)
    loader = corpora.loader(sources, steps=200)
    loader[3]["input_ids"][:] = 0
    assert all(plain(loader[batch.step]) == copy for batch, copy in held)


def test_close_ends_the_loop_and_its_thread_and_spares_held_batches(corpora, sources, monkeypatch):
    monkeypatch.setattr(prefetch, "AWAY_SECONDS", -1)
    before = set(threading.enumerate())
    with corpora.loader(sources) as loader:
        batches = iter(loader)
        batch = next(batches)
        (thread,) = [t for t in set(threading.enumerate()) - before if t.name.startswith("tokenloom-prefetch")]
    thread.join(30)
    assert not thread.is_alive()
    assert batch.segments
    for use in (lambda: next(batches), lambda: loader[0], loader.state_dict, loader.__iter__):
        with pytest.raises(tl.TokenloomError, match="closed"):
            use()
    loader.close()


def test_threads_may_ask_for_steps_at_once(corpora, sources):
    sources["b"] = corpora.source([7, 3, 5], layout="pack", share=0.3)
    whole, loader = served(corpora.loader(sources, steps=120)), corpora.loader(sources, steps=120)
    with ThreadPoolExecutor(4) as pool:
        assert served(pool.map(loader.__getitem__, range(120))) == whole


def test_ranks_come_from_the_environment(corpora, sources, monkeypatch):
    whole = corpora.loader(sources)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    loader = corpora.loader(sources)
    assert loader[0]["input_ids"].tolist() == whole[0]["input_ids"][1::2].tolist()
    assert loader.fingerprint == whole.fingerprint
    assert corpora.loader(sources, world_size=1).rank == 0
    monkeypatch.setenv("RANK", "first")
    with pytest.raises(tl.TokenloomError, match="RANK should be"):
        corpora.loader(sources)


def test_ranks_of_torch_come_before_the_environment(corpora, sources, monkeypatch):
    distributed = pytest.importorskip("torch.distributed")
    monkeypatch.setenv("RANK", "0")
    for name, value in (("is_initialized", True), ("get_rank", 3), ("get_world_size", 4)):
        monkeypatch.setattr(distributed, name, lambda value=value: value)
    loader = corpora.loader(sources)
    assert (loader.rank, loader.world_size) == (3, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "shifed"}, 'Did you mean "shifted"'),
        ({"tensors": "jax"}, "tensors should be"),
        ({"device": "cpu"}, "needs torch tensors"),
        ({"rank": 2, "world_size": 2}, "rank should be"),
        ({"seqlen": 2}, 'Did you mean "seq_len"'),
        ({"prepare": False}, "tokenloom prepare"),
    ],
)
def test_wrong_arguments_are_refused(corpora, arguments, message):
    with pytest.raises(tl.TokenloomError, match=message):
        corpora.loader({"a": corpora.source([13], first=1234)}, **arguments)


def test_the_loader_knows_its_tokenizer(corpora, sources):
    assert corpora.loader(sources).vocab_size == VOCABULARY
    loader = corpora.loader({"a": {"records": [{"text": "hi"}]}}, tokenizer="bytes")
    assert (loader.vocab_size, loader.bos_id, loader.eos_id) == (256, 255, None)
    assert loader.tokenizer.decode([104, 105]) == "hi"
    loader = corpora.loader({"a": {"synthetic": 99}}, tokenizer=None)
    assert (loader.tokenizer, loader.vocab_size, loader.bos_id, loader.eos_id) == (None,) * 4


def test_importing_tokenloom_loads_nothing_heavy():
    code = "import sys, tokenloom; print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "tokenloom" in loaded
    assert not loaded & {"numpy", "numba", "torch", "pyarrow", "pydantic", "tokenizers", "transformers", "rich"}
