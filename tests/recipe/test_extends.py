"""extends: which keys a recipe inherits, and where their paths start."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import yaml
from corpora import jsonl
from objective_cases import save_tokenizer

import tokenloom as tl
from tokenloom.recipe import load_recipe

BASE = {
    "tokenizer": "bytes",
    "seq_len": 16,
    "batch_size": 2,
    "epochs": 2,
    "seed": 7,
    "sources": {"web": {"files": "web.jsonl", "layout": "pack", "holdout": 0.2}, "books": "books.jsonl"},
}


def save(name, keys):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(yaml.safe_dump(keys))
    return name


def child(**keys):
    return save("runs/child.yaml", {"extends": "../base[1]/base.yaml"} | keys)


@pytest.fixture(autouse=True)
def base(tmp_path, monkeypatch):
    """Its folder's name would be a pattern in a glob."""
    monkeypatch.chdir(tmp_path)
    for name in ("web", "books"):
        jsonl(tmp_path / f"base[1]/{name}.jsonl", [f"{name} {n}" for n in range(20)])
    return save("base[1]/base.yaml", BASE)


def test_keys_replace_those_of_the_base_source_by_source():
    recipe = load_recipe(child(seed=None, steps=5, sources={"web": {"holdout": None, "limit": 3}, "new": "new.jsonl"}))
    assert recipe.given().keys() == {"tokenizer", "seq_len", "batch_size", "steps", "sources"}
    assert {name: source.given() for name, source in recipe.sources.items()} == {
        "web": {"files": "web.jsonl", "layout": "pack", "limit": 3},
        "books": {"files": "books.jsonl"},
        "new": {"files": "new.jsonl"},
    }
    sources = load_recipe(child(sources={"web": None, "books": {"synthetic": 100}})).sources
    assert {name: source.given() for name, source in sources.items()} == {"books": {"synthetic": 100}}


def test_an_edit_of_one_source_leaves_its_alias_alone():
    shared = {"files": "web.jsonl"}
    save("base[1]/base.yaml", BASE | {"sources": {"a": shared, "b": shared}})
    assert [one.limit for one in load_recipe(child(sources={"a": {"limit": 3}})).sources.values()] == [3, None]


def test_each_path_of_a_chain_starts_at_the_file_that_has_it(tmp_path):
    jsonl(tmp_path / "runs/books.jsonl", ["only one"])
    jsonl(tmp_path / "runs/one/bad.jsonl", [{"file": "web.jsonl", "line": 1}])
    child(sources={"books": {"files": "books.jsonl"}})
    last = {"extends": "../child.yaml", "sources": {"web": {"exclude": "bad.jsonl", "holdout": None}}}
    in_dict = {"extends": Path(save("runs/one/last.yaml", last)), "seed": 1}
    for recipe in ("runs/one/last.yaml", in_dict, load_recipe(load_recipe(in_dict), seed=2)):
        assert {name: len(splits["train"]) for name, splits in tl.prepare(recipe).items()} == {"web": 19, "books": 1}
    loader = tl.Loader(in_dict, tensors="numpy")
    assert (pickle.loads(pickle.dumps(loader))[1]["input_ids"] == loader[1]["input_ids"]).all()


@pytest.mark.slow
def test_a_recipe_that_only_extends_has_the_stores_the_names_and_the_states_of_its_base(base, tmp_path, run):
    folder = tmp_path / "base[1]"
    save_tokenizer(folder / "tokenizer.json", wrap=None)
    jsonl(folder / "books.jsonl", ["40 41 42", "43 44"])
    (folder / "clean.py").write_text("def fix(record):\n    return {'text': '10 1' + record['text'][4:] + '1'}\n")
    (folder / "chat.jinja").write_text("{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}")
    jsonl(folder / "chat.jsonl", [{"prompt": f"{n}", "completion": "12"} for n in range(20, 30)])
    jsonl(folder / "bad.jsonl", [{"file": "web.jsonl", "line": 1}])
    jsonl(folder / "worse.jsonl", [{"file": "chat.jsonl", "line": 1}])
    np.arange(10, 99, dtype="<u2").tofile(folder / "t.bin")
    keys = BASE | {"tokenizer": "tokenizer.json", "cache_dir": "own cache"}
    made = run("prepare", save(base, keys | {"sources": {"books": "books.jsonl"}}), "--out", folder / "store")
    assert made.status == 0, made.err
    sources = {
        "web": {"files": "we*.jsonl", "map": "clean.py:fix", "exclude": "bad.jsonl"},
        "chat": {"files": "chat.jsonl", "template": "chat.jinja"},
        "tokens": {"tokens": {"files": "t.bin", "dtype": "uint16"}},
        "books": {"store": "store"},
    }
    save(base, keys | {"sources": sources, "phases": [{"from_step": 1, "exclude": "worse.jsonl"}]})
    first = tl.Loader(base, tensors="numpy")
    second = tl.Loader(child(), tensors="numpy", prepare=False)
    first.seek(3)
    second.load_state_dict(first.state_dict())
    assert second.fingerprint == first.fingerprint
    assert second[3].segments == first[3].segments
    assert run("find", "runs/child.yaml", "--record", folder / "web.jsonl:2").status == 0
    # The same keys, now written in the child, and so with other paths.
    own = {"web": {"map": "../base[1]/clean.py:fix"}, "chat": {"template": "../base[1]/chat.jinja"}}
    third = tl.Loader(child(tokenizer="../base[1]/tokenizer.json", sources=own), tensors="numpy", prepare=False)
    assert third.fingerprint == first.fingerprint


def test_overrides_come_last_and_their_paths_are_not_the_bases(run, tmp_path):
    jsonl(tmp_path / "runs/books.jsonl", ["only one"])
    settings = ["--set", "sources.books.files=books.jsonl", "--set", "sources.web.holdout=0", "--limit", 9]
    plan = run("plan", child(), "--json", "--steps", 3, *settings).json
    sizes = {name: source["splits"]["train"]["documents"] for name, source in plan["sources"].items()}
    assert (plan["steps"], sizes) == (3, {"books": 1, "web": 9})
    assert len(tl.prepare("runs/child.yaml", sources={"books": "books.jsonl"})["books"]["train"]) == 1
    save("base[1]/other.yaml", BASE | {"seq_len": 32})
    assert run("plan", "runs/child.yaml", "--json", "--set", "extends=../base[1]/other.yaml").json["seq_len"] == 32
    assert load_recipe("runs/child.yaml", extends="../base[1]/other.yaml").seq_len == 32


@pytest.mark.parametrize(
    ("in_base", "in_child", "message"),
    [
        ({"sed": 1}, {}, r'^\S*base\.yaml: unknown key "sed"'),
        ({}, {"sed": None}, r'^runs/child\.yaml: unknown key "sed"'),
        ({"seq_len": -1}, {"seed": 1}, r"^\S*base\.yaml: seq_len"),
        ({"seq_len": -1}, {"seq_len": -2}, r"^runs/child\.yaml: seq_len"),
        ({"phases": [{"from_stp": 1}]}, {}, r"^\S*base\.yaml: phases\.0"),
        (
            {"sources": {"a": {"files": "a", "layot": 1}}},
            {"sources": {"a": {"limit": 1}}},
            r"^\S*base\.yaml: sources\.a",
        ),
        (
            {"sources": {"a": {"files": "a", "loss": 1}}},
            {"sources": {"a": {"limit": 1}}},
            r"^\S*base\.yaml: sources\.a",
        ),
        ({}, {"sources": {"web": {"limit": 0}}}, r"^runs/child\.yaml: sources\.web\.limit"),
        ({}, {"sources": {"web": {"store": "s"}}}, r'^runs/child\.yaml, with \S*base\.yaml: sources\.web: "holdout"'),
        ({}, {"sources": {"wb": None}}, 'no such source to remove. Did you mean "web"'),
        ({"extends": "../runs/child.yaml"}, {}, r"circle: runs/child\.yaml extends \S*base\.yaml extends \S*child"),
        ({}, {"extends": "child.yaml"}, "circle"),
        ({"extends": "gone.yaml"}, {}, r"^\S*base\.yaml: extends: there is no file"),
        ({}, {"extends": ["a.yaml", "b.yaml"]}, "the path of one recipe"),
        ({}, {"extends": "s3://bucket/base.yaml"}, "only from a disk"),
    ],
)
def test_an_error_names_the_file_that_has_the_bad_key(base, in_base, in_child, message):
    save(base, BASE | in_base)
    with pytest.raises(tl.TokenloomError, match=message):
        load_recipe(child(**in_child))
