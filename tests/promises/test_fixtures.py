"""Stores and states of every release open whole, and give the batches that they gave then."""

import json
import shutil

import pytest
from promises import freeze, observed

import tokenloom as tl
from tokenloom.cli import main

FIXTURES = sorted((freeze.HERE / "fixtures").iterdir())
STORES = [(fixture.name, path.name) for fixture in FIXTURES for path in sorted((fixture / "stores").iterdir())]
RUNS = [(fixture.name, name) for fixture in FIXTURES for name in json.loads((fixture / "runs.json").read_bytes())]
# What CHANGELOG.md says to add to a recipe that prepares the raw files of a run in progress.
UPGRADE_STEPS = {("store1-state1-order1", "chat"): ["--set", "holdout_by=conversation"]}


@pytest.fixture
def frozen(version, tmp_path, monkeypatch):
    """A copy of the fixture, as the working folder."""
    monkeypatch.chdir(copy := shutil.copytree(freeze.HERE / "fixtures" / version, tmp_path / "fixture"))
    return copy


@pytest.fixture
def run(frozen, name):
    run = json.loads((frozen / "runs.json").read_bytes())[name]
    return run | {"batches": observed.load(frozen / "batches.json.gz")[name]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_served(loader, expected):
    """A later version may add keys to a batch."""
    for batch, old in zip(loader, expected, strict=True):
        now = observed.of_batch(batch)
        assert now | {"arrays": {key: now["arrays"].get(key) for key in old["arrays"]}} == old


@pytest.mark.parametrize(("version", "name"), STORES)
def test_an_old_store_verifies_and_holds_its_documents_without_its_raw_files(frozen, name):
    shutil.rmtree(frozen / "raw")
    (frozen / "old.yaml").write_text(json.dumps({"sources": {name: {"store": f"stores/{name}"}}}))
    before = contents(frozen)
    assert main(["verify", "old.yaml"]) == 0
    found = {split: observed.of_store(store) for split, store in tl.prepare("old.yaml")[name].items()}
    assert found == observed.load(frozen / "documents.json.gz")[name]
    assert contents(frozen) == before


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_an_old_recipe_gets_the_same_batches(run):
    with observed.loader(run, order_version=run["states"][0]["order_version"]) as loader:
        assert loader.fingerprint == run["fingerprint"]
        assert_served(loader, run["batches"])


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_an_old_state_resumes_with_the_same_batches(run):
    for state in run["states"]:
        with observed.loader(run) as loader:
            loader.load_state_dict(state)
            rest = [batch for batch in run["batches"] if batch["step"] >= state["step"]]
            assert 0 < len(rest) < len(run["batches"])
            assert_served(loader, rest)


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_an_old_state_resumes_on_stores_prepared_again_from_the_raw_files(frozen, run, version):
    shutil.rmtree(frozen / "stores")
    for source in run["recipe"]["sources"]:
        steps = UPGRADE_STEPS.get((version, source), [])
        assert main(["prepare", f"{source}.yaml", "--out", f"stores/{source}", *steps]) == 0
    with observed.loader(run) as loader:
        loader.load_state_dict(state := run["states"][-1])
        assert_served(loader, [batch for batch in run["batches"] if batch["step"] >= state["step"]])


@pytest.mark.parametrize("version", [fixture.name for fixture in FIXTURES])
def test_an_old_store_decodes_with_the_tokenizer_inside_it(frozen):
    text = json.loads((frozen / "raw/prose.jsonl").read_bytes().splitlines()[0])["text"]
    recipe = {"seq_len": 8, "batch_size": 1, "sources": {"prose": {"store": "stores/prose"}}}
    with tl.Loader(recipe, tensors="numpy") as loader:
        assert loader.tokenizer.decode(tl.prepare(recipe)["prose"]["train"][0][:-1]) == text


def test_the_current_formats_have_a_fixture():
    assert freeze.current() in [fixture.name for fixture in FIXTURES], "Run python -m tests.promises.freeze fixture"


def test_a_fixture_is_added_once_and_never_replaced(tmp_path):
    before = contents(freeze.add_fixture(tmp_path / "fixtures"))
    with pytest.raises(SystemExit, match="never changes"):
        freeze.add_fixture(tmp_path / "fixtures")
    assert contents(tmp_path / "fixtures") == before
