"""Shares, phases and seeking in a mix of sources."""

import collections
import random
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from counting import BOS, plain, targets_of

import tokenloom as tl
from tokenloom.order import due, totals

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


def cropped(corpora, documents=60, **keys):
    """A source whose rows differ in their number of targets from pass to pass."""
    rng = random.Random(documents)
    lengths = [rng.randint(4, 40) for _ in range(documents)]
    return corpora.source(lengths, layout="windows", crop={"probability": 0.3, "min_remaining": 2}, **keys)


def counted(batches):
    """After each step, the targets of each source so far."""
    counts = collections.Counter()
    for batch in batches:
        for source, targets in zip(batch.sources, (batch["targets"] != -100).sum(axis=1).tolist(), strict=True):
            counts[source] += targets
        yield counts.copy()


@pytest.mark.parametrize("bucket", [None, 8])
@pytest.mark.parametrize("share", [0.05, 0.001, 0.999])
def test_a_share_of_cropped_and_masked_targets_holds_within_half_a_row(corpora, share, bucket):
    sources = {"web": cropped(corpora), "chat": cropped(corpora, 20, trained=lambda t: t % 7 < 3, share=share)}
    loader = corpora.loader(sources, seq_len=32, batch_size=8, steps=400, bucket=bucket)
    for counts in list(counted(loader))[(bucket or 1) - 1 :: bucket]:
        assert abs(counts["chat"] - Fraction(str(share)) * counts.total()) <= 32 / 2
    assert counts["chat"]
    assert counts["web"]


@pytest.mark.parametrize(("c", "d", "part"), [(0.11, 0.09, 1 / 2), (0.1, 0.1, 3 / 4)])
def test_many_sources_stay_within_the_stated_bound(corpora, c, d, part):
    shares = {"a": 0.5, "b": 0.2, "c": c, "d": d, "e": 0.07, "f": 0.03}
    sources = {name: cropped(corpora, 10 + ord(name) % 7, share=share) for name, share in shares.items()}
    for counts in counted(corpora.loader(sources, seq_len=32, batch_size=1, steps=600)):
        for name, share in shares.items():
            assert abs(counts[name] - share * counts.total()) <= 32 * (1 + share * 4) * part


@pytest.mark.parametrize(("share_of", "ratio"), [("targets", 1), ("rows", 10)])
def test_equal_shares_of_short_and_long_documents(corpora, share_of, ratio):
    sources = {str(size): corpora.source([size] * 3, layout="windows", share=0.5) for size in (400, 4000)}
    *_, counts = counted(corpora.loader(sources, seq_len=4096, batch_size=22, steps=10, share_of=share_of))
    assert counts["4000"] / counts["400"] == pytest.approx(ratio, rel=0.03)


def test_rows_are_served_by_due_time(corpora):
    sources = {"a": {"synthetic": 10_000, "share": 0.8}, "b": {"synthetic": 10_000, "share": 0.2}}
    assert "".join(corpora.loader(sources, seq_len=100, batch_size=10, steps=1)[0].sources) == "aabaaaabaa"


def test_an_epoch_of_a_mix_holds_the_pool_once(corpora):
    sources = {
        "a": corpora.source([7] * 20, layout="pack"),
        "b": corpora.source([30] * 5, first=500),
        "c": corpora.source([6] * 3, first=1000, share=0.3),
    }
    loader = corpora.loader(sources, epochs=3)
    for epoch in range(3):
        pool = sorted(target for target in targets_of(loader.epoch(epoch)) if target < 1000)
        assert pool == [token for token in range(10, 150) if token % 7 != 3] + list(range(500, 650))


def test_a_phase_goes_on_from_where_each_source_stands(corpora):
    sources = {"a": corpora.source([1600]), "b": corpora.source([300], first=1650, share=0)}
    phases = [{"from_step": 5, "shares": {"b": 0.5}}, {"from_step": 9, "batch_size": 2}]
    batches = list(corpora.loader(sources, steps=12, phases=phases))
    assert [batch.sources for batch in batches] == [["a"] * 4] * 5 + [["a", "b"] * 2] * 4 + [["a", "b"]] * 3
    assert len(set(targets_of(batches))) == len(targets_of(batches))


@pytest.mark.slow
def test_a_run_may_have_a_thousand_phases(corpora):
    phases = [{"from_step": step, "shares": {"b": step / 2000}} for step in range(1, 1001)]
    sources = {"a": {"synthetic": 800}, "b": {"synthetic": 800, "share": 0}}
    assert corpora.loader(sources, steps="forever", phases=phases)[5000].sources == ["a", "b"] * 2


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow_except(3)
def test_the_step_of_any_row_of_any_stream_can_be_found(corpora, monkeypatch, seed):
    monkeypatch.setattr(totals, "_LAP", 512)
    rng = random.Random(seed)
    shares = rng.choice([(0.25, 0.25, 0.25), (0.1, 0.6, 0), (0.5, 0.2, 0.2), (0, 0, 0)])
    sources = {"pool": cropped(corpora, 7), "a": cropped(corpora, 9), "b": {"synthetic": 100}, "c": corpora.stock[7]}
    sources |= {name: sources[name] | {"share": 0.2} for name in "abc"}
    phases = [{"from_step": 9, "shares": dict(zip("abc", shares, strict=True))}]
    loader = corpora.loader(sources, steps=999, phases=phases, seed=seed, share_of=rng.choice(["rows", "targets"]))
    run = loader.cursor.run.order
    merged = run.stretches[1].mix
    places = merged.places(0)
    for row, source in enumerate(merged.rows(0, 150).source.tolist()):
        stream = next(at for at, stream in enumerate(run.streams) if source in stream.sources)
        assert merged.row_of(stream, places[stream]) == row
        places[stream] += 1
    assert merged.places(150) == places
    assert merged.row_of(0, 0) is None
    assert (merged.row_of(3, places[3]) is None) == (shares[2] == 0)


def test_a_seek_over_laps_equals_going_there_step_by_step(corpora):
    sources = {
        "a": cropped(corpora, 30),
        "b": corpora.source([9, 4, 7] * 5, layout="pack", share=0.3),
        "c": corpora.source([50, 50], layout="random", bos=BOS, share=0.1),
    }
    keys = {"seq_len": 16, "batch_size": 4096, "steps": 99, "rank": 5, "world_size": 512}
    batches = list(corpora.loader(sources, **keys))
    assert sum(batch.num_targets for batch in batches) * 0.3 > 16 * totals._LAP
    for step in (98, 27, 62):
        assert plain(corpora.loader(sources, **keys)[step]) == plain(batches[step])


@pytest.mark.parametrize("change", [{"seed": 1}, {"seq_len": 9}, {"shuffle": False}, {"augment": False}])
@pytest.mark.slow_except(1)
def test_cached_indexes_serve_only_the_recipe_that_made_them(corpora, monkeypatch, tmp_path, change):
    sources = {
        "a": cropped(corpora, 30),
        "b": corpora.source([9, 4, 17] * 15, layout="pack", share=0.3),
        "c": corpora.stock[7] | {"share": 0.1},
    }
    sources = {name: source | {"held_out_copies": "keep"} for name, source in sources.items()}
    keys = {"steps": 300, "cache_dir": str(tmp_path / "own")}

    def late_batches(**change):
        return [plain(corpora.loader(sources, **keys, **change)[step]) for step in (299, 120)]

    monkeypatch.setattr(totals, "_LAP", 4096)
    expected = late_batches(), late_batches(**change)
    assert not (tmp_path / "own/indexes").exists()
    for name, value in (("_LAP", 16), ("_STRIDE", 4)):
        monkeypatch.setattr(totals, name, value)
    monkeypatch.setattr("tokenloom.sources.lay_out._WORTH_KEEPING", 0)
    assert (late_batches(), late_batches(**change)) == expected
    monkeypatch.setattr("tokenloom.cache.cache.Cache._build_index", None)
    assert (late_batches(), late_batches(**change)) == expected


def test_a_far_seek_in_trillions_of_tokens_equals_the_steps_before_it(corpora):
    sources = {f"s{n}": {"synthetic": 10**12 + n, "share": (n + 1) / 55} for n in range(10)}
    loader = corpora.loader(sources, seq_len=4096, batch_size=1024, steps="forever", rank=3, world_size=128)
    loader.seek(10**6 - 3)
    walked = next(batch for batch in loader if batch.step == 10**6)
    jumped = corpora.loader(sources, seq_len=4096, batch_size=1024, steps="forever", rank=3, world_size=128)[10**6]
    assert walked.segments == jumped.segments
    assert max(segment.start for segment in jumped.segments) > 2**32


def test_due_times_are_compared_in_128_bits():
    rng = random.Random(0)
    for a, b in [(2**64 - 1, 2**64 - 1)] + [(rng.getrandbits(64), rng.getrandbits(64)) for _ in range(200)]:
        assert due._product(np.uint64(a), np.uint64(b)) == divmod(a * b, 2**64)


def test_thirds_add_up_to_one(corpora):
    sources = {name: {"synthetic": 80, "share": 1 / 3} for name in "abc"}
    assert corpora.loader(sources, batch_size=6, steps=1)[0].sources == list("abcabc")


def test_a_source_without_a_train_split_is_no_pool(corpora):
    held = corpora.source([20])
    sources = {"held": held | {"files": {"validation": held["files"]}}, "a": corpora.source([50], share=0.5)}
    with pytest.raises(tl.TokenloomError, match=r"add up to 0\.5"):
        corpora.loader(sources, steps=5)
    sources["a"]["share"] = 1
    assert corpora.loader(sources, steps=5)[0].sources == ["a"] * 4
    with pytest.raises(tl.TokenloomError, match="no epoch"):
        corpora.loader(sources)


@pytest.mark.parametrize(
    ("a", "b", "keys", "message"),
    [
        ({"share": 0.7}, {"share": 0.6}, {"steps": 5}, r"add up to 1\.3"),
        ({"share": 0.2}, {"share": 0.6}, {"steps": 5}, r"add up to 0\.8"),
        ({"share": 0.5}, {"share": 0.5}, {}, "Set steps"),
        ({"share": 1}, {}, {}, '"b" would never be served'),
        ({"share": 0.5}, {"share": 0.5}, {"steps": 9, "phases": [{"from_step": 4, "shares": {"a": 1}}]}, "step 4"),
        ({}, {}, {"steps": 9, "phases": [{"from_step": 4, "shares": {"a": 0.5}}]}, "in the pool"),
        ({}, {}, {"phases": [{"from_step": 4}]}, "need steps"),
        ({"crop": {"probability": 0.5}}, {}, {}, "crop needs layout: windows"),
        ({"overflow": "drop"}, {}, {}, "needs layout: pack or windows"),
        ({"layout": "pack", "isolate": False}, {}, {}, "needs layout: concat or random"),
        ({"layout": "random"}, {}, {}, "Set bos"),
        ({"layout": "pack", "overflow": "drop"}, {}, {}, '"a".* gives no rows'),
        ({"where": {"text": "none"}}, {}, {}, '"a"'),
        ({}, {}, {"batch_size": 99, "drop_last": True}, "leaves no step"),
        ({}, {}, {"seq_len": None}, "need seq_len"),
    ],
)
def test_a_recipe_that_cannot_be_met_is_refused_at_once(corpora, a, b, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        corpora.loader({"a": corpora.source([20, 30], **a), "b": corpora.source([20], **b)}, **keys)


@pytest.mark.parametrize("share_of", ["targets", "rows"])
def test_a_small_share_is_not_lost_in_short_phases(share_of):
    def rows(phases, **keys):
        sources = {"big": {"synthetic": 10**7}, "other": {"synthetic": 10**7, "share": 0.1}}
        sources["small"] = {"synthetic": 10**6, "share": 0.002}
        recipe = {"seq_len": 8, "batch_size": 8, "steps": 1000, "share_of": share_of, "sources": sources}
        return [name for batch in tl.Loader(recipe, phases=phases, tensors="numpy", **keys) for name in batch.sources]

    idle = [{"from_step": step} for step in range(25, 1000, 25)]
    moving = [phase | {"shares": {"other": 0.1 + phase["from_step"] / 5000}} for phase in idle]
    assert rows(idle) == rows([])
    assert (rows(idle).count("small"), rows(moving).count("small")) == (16, 16)
    assert rows(idle, order_version=1).count("small") == 0


@pytest.mark.parametrize("seq_len", [32_768, 131_072])
@pytest.mark.slow
def test_a_seek_among_long_rows_of_short_chats_takes_little_memory(seq_len):
    chats = [{"prompt": f"Say {n}", "completion": "so " * (n % 5 + 1)} for n in range(3000)]
    sources = {"web": {"synthetic": 10**6}, "chat": {"records": chats, "share": 0.1}}
    keys = {"tokenizer": "bytes", "seq_len": seq_len, "batch_size": 2, "steps": 2000, "sources": sources}
    tl.Loader(keys, tensors="numpy")[0]
    tracemalloc.start()
    try:
        tl.Loader(keys, tensors="numpy")[1000]
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
