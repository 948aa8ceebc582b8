import json
import os
import subprocess
import sys

import pytest

from tokenloom.cli.recipes import make_recipe as from_arguments


def test_help_loads_nothing_heavy():
    code = (
        "import sys; from tokenloom.cli import main; assert main(['show', '--help']) == 0; "
        "assert not {'numpy', 'tokenloom.recipe', 'numba', 'yaml'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_data_files_take_flags(run, tmp_path):
    (tmp_path / "a.csv").write_text("title,body\nOne,first\nTwo,second\nThree,third\n")
    found = run("prepare", "a.csv", "--tokenizer", "bytes", "--field", "text={title}={body}", "--limit", 2, "--json")
    assert found.json["sources"]["data"]["splits"]["train"]["tokens"] == len("^One=first^Two=second")


def test_json_is_a_recipe_only_if_it_has_a_map_of_sources(run, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps({"text": "hello", "sources": ["a", "b"]}))
    (tmp_path / "run.json").write_text(json.dumps({"tokenizer": "bytes", "sources": {"web": {"files": "data.json"}}}))
    assert list(run("prepare", "run.json", "--json").json["sources"]) == ["web"]
    assert run("prepare", "data.json", "--tokenizer", "bytes", "--json").json["sources"]["data"]["status"] == "hit"


def test_set_reaches_one_source_and_wins_over_flags(make_recipe, tmp_path):
    shared = {"files": "a.jsonl"}
    recipe = make_recipe({"v1.0": shared, "other": shared, "noise": {"synthetic": 9}}, epochs=2)
    found = from_arguments([str(tmp_path / recipe)], {"limit": 5, "steps": "7"}, [], ["sources.v1.0.limit=10"])
    assert {name: source.limit for name, source in found.sources.items()} == {"v1.0": 10, "other": 5, "noise": None}
    assert (found.steps, found.epochs) == (7, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prepare", "missing.yaml"], "cannot read the recipe"),
        (["prepare", "a.jsonl"], "needs a tokenizer"),
        (["plan", "a.jsonl", "--tokenizer", "bytes", "--seq-len", "8"], "--batch-size"),
        (["prepare", "recipe.yaml", "a.jsonl"], "comes alone"),
        (["prepare", "recipe.yaml", "--set", "seqlen=3"], '"seq_len"'),
        (["prepare", "recipe.yaml", "--set", "sources.wbe.limit=3"], '"web"'),
        (["prepare", "recipe.yaml", "--set", "seed=["], "not valid YAML"),
        (["prepare", "recipe.yaml", "--set", "seq_len.x=1"], "not a map"),
        (["prepare", "recipe.yaml", "--field", "body"], "text=body"),
        (["prepare", "recipe.yaml", "--check", "--out", "x"], "does no work"),
        (["prepare", "recipe.yaml", "--out", "a.jsonl/x"], "cannot write"),
        (["show", "recipe.yaml", "--step", "9999"], "no step 9,999"),
        (["show", "recipe.yaml", "--rows", "0-99999999999"], "no row 2"),
        (["show", "recipe.yaml", "--rows", "3-1"], "0,4-7"),
        (["show", "recipe.yaml", "--rank", "1"], "world_size"),
        (["cache", "--remove", "zz"], "No store"),
        (["cache", "--older-than", "1"], "--prune"),
    ],
)
def test_a_mistake_is_one_message(run, web, arguments, message):
    found = run(*arguments)
    assert (found.status, found.out, found.err.count("\n")) == (2, "", 1)
    assert found.err.startswith("error: ") and message in found.err


def test_ctrl_c_is_one_message(run, web, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("tokenloom.sources.stores.SourceStores.open", interrupt)
    found = run("prepare", web)
    assert (found.status, found.err.count("\n")) == (130, 1)


@pytest.mark.slow
def test_a_closed_pipe_is_one_message():
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([sys.executable, "-m", "tokenloom", "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr.count(b"\n")) == (141, 1)


def test_the_version_is_printed(run):
    outcome = run("--version")
    assert outcome.status == 0
    assert outcome.out.startswith("tokenloom 0.")
