import errno
import gc
import os
import re
import shlex

import pytest
from corpora import shards

PAUSE_WHILE_BUILDING = """
from tokenloom.preparing import assemble
seal = assemble.seal
def pausing(content, *version):
    if hasattr(content, "splits"):
        pause()
    return seal(content, *version)
assemble.seal = pausing
tl.prepare("recipe.yaml")
"""


@pytest.fixture
def clean(run):
    def clean(*flags):
        gc.collect()  # ends the leases of commands that ran in this process
        return run("cache", *flags)

    return clean


def names(cache, area):
    return sorted(path.name for path in cache.glob(f"{area}/*"))


def test_an_absent_cache_is_not_created(clean, cache):
    assert "nothing" in clean().out and "nothing" in clean("--prune").out
    assert not cache.exists()


def test_removing_a_store_keeps_the_shards_that_another_needs(run, clean, web, cache):
    run("prepare", web)
    run("prepare", "a.jsonl", "--tokenizer", "bytes")
    stores = {store["source"]: store for store in clean("--json").json["stores"]}
    assert (stores["web"]["documents"], stores["web"]["in_use"]) == (40, False)
    assert "Would remove" in clean("--remove", stores["web"]["key"][:8], "--dry-run").out
    assert len(names(cache, "shards")) == 2
    clean("--remove", stores["web"]["key"][:8])
    assert names(cache, "stores") == [stores["data"]["key"]] and len(names(cache, "shards")) == 1
    assert run("verify", "a.jsonl", "--tokenizer", "bytes").status == 0


def test_prune_removes_only_what_is_ours_and_unused(run, clean, web, cache):
    run("prepare", web)
    key = "0" * 32
    unused = [f"shards/{key}-0", f"tokenizers/{key}", f"indexes/{key}-{key}", f"tmp/{key}.{key}"]
    for name in [*unused, "tmp/thesis"]:
        (cache / name).mkdir(parents=True)
    clean("--prune", "--unfinished")
    assert not any((cache / name).exists() for name in unused)
    assert names(cache, "tmp") == ["thesis"] and names(cache, "locks") in ([], ["cleaning"])
    assert run("verify", web).status == 0


def test_prune_keeps_the_shards_that_a_stopped_run_goes_on_from(run, clean, web, cache, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("tokenloom.preparing.assemble.assemble", full)
        advice = re.search("`tokenloom cache (.*)`", run("prepare", web).err)[1]
    with monkeypatch.context() as patch:
        patch.setenv("TOKENLOOM_CACHE", str(cache.with_name("another")))
        assert "in 2 shards for `prepare`" in clean(*shlex.split(advice)).out
    assert "Kept" in clean("--prune", "--older-than", 1).out
    before = shards(cache)
    assert len(before) == 2
    for flags in (["--unfinished"], ["--older-than", 0]):
        assert "2 shards" in clean("--prune", "--dry-run", *flags).out.splitlines()[0]
    assert run("prepare", web).status == 0 and shards(cache) == before


def test_age_counts_from_the_last_use(run, clean, web, cache):
    def age():
        for path in [*cache.glob("stores/*"), *cache.glob("used/*")]:
            os.utime(path, (1e9, 1e9))

    run("prepare", web)
    age()
    run("prepare", web)
    clean("--prune", "--older-than", 30)
    assert names(cache, "stores")
    age()
    clean("--prune", "--older-than", 30)
    assert not names(cache, "stores") + names(cache, "shards") + names(cache, "tokenizers")


def test_a_damaged_manifest_keeps_its_shards(run, clean, web, cache, flip):
    run("prepare", web)
    flip(next(cache.glob("stores/*/manifest.json")))
    assert "(damaged)" in clean().out and "warning: " in clean("--prune").err
    assert len(names(cache, "shards")) == 2


def test_what_a_job_has_open_stays_until_it_is_killed(run, clean, web, job, cache):
    with job("stores = tl.prepare('recipe.yaml'); pause()"):
        (store,) = clean("--json").json["stores"]
        assert store["in_use"]
        assert "running job" in clean("--remove", store["key"]).err
        assert "running job" in clean("--prune", "--older-than", 0).out
        assert run("verify", web).status == 0
    clean("--prune", "--older-than", 0)
    assert not names(cache, "stores") + names(cache, "shards")


def test_what_a_job_is_building_stays(run, clean, web, job, cache):
    with job(PAUSE_WHILE_BUILDING) as process:
        before = [names(cache, area) for area in ("shards", "tmp", "tokenizers")]
        clean("--prune", "--older-than", 0)
        assert all(before) and [names(cache, area) for area in ("shards", "tmp", "tokenizers")] == before
        process.communicate("\n")
        assert process.returncode == 0
    assert run("verify", web).status == 0
