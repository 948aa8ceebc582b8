import re
from pathlib import Path

import pytest
from corpora import jsonl, texts

import tokenloom as tl
from tokenloom.recipe import Crop, Phase, Source, load_recipe

PAGE = Path(__file__).resolve().parents[2] / "docs/reference/recipe.md"
SOURCES = "sources: {s: {files: a.jsonl}}\n"


def saved(folder, text):
    (folder / "recipe.yaml").write_text(text)
    return folder / "recipe.yaml"


@pytest.mark.parametrize("keys", [tl.Recipe, Source, Phase, Crop])
def test_every_key_has_a_row_in_the_docs(keys):
    first_cells = re.findall(r"(?m)^\| (.*?) \|", PAGE.read_text())
    listed = {name.rpartition(".")[2] for name in re.findall(r"`([\w.]+)`", " ".join(first_cells))}
    assert not keys.all_fields().keys() - listed


def test_the_example_in_the_docs_is_a_recipe(tmp_path):
    assert load_recipe(saved(tmp_path, re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])).seq_len


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a recipe is a map"),
        ("seq_len: 8", "sources: this key is required"),
        ("sources: {}", "sources: .*at least 1 item"),
        ("sources:\n  s: {files: [a}", "2: not valid YAML"),
        ("sources:\n  s: {files: a}\n  s: {files: b}", '3: "s" is given twice'),
        ("sources: {s: }", r"sources.s: a source is a path or a map of keys. Write \{files: PATH\}"),
        ("sources: {s: {path: a.jsonl}}", 'unknown key "path". Use "files"'),
        ("sources: {s: {files: a.jsonl, weight: 2}}", 'unknown key "weight". Use "share"'),
        ("sources: {s: {files: a.jsonl, packing: true}}", 'Use "layout": pack, windows or concat'),
        ("sources: {s: {files: a.jsonl, max_length: 8}}", 'Use "seq_len", at the top'),
        ("sources: a.jsonl\npacking: true", 'Use "layout".*under sources'),
        ("sources: a.jsonl\nmax_length: 512", 'unknown key "max_length". Use "seq_len"'),
        ("sources: {s: {file: a}}", 'sources.s: unknown key "file". Did you mean "files"'),
        ("sources: {s: {limit: 3}}", "needs exactly one of files.*found: none"),
        ("sources: {s: {files: a, store: b}}", "found: files, store"),
        ("sources: {s: {store: b, holdout: 0.1}}", '"holdout" was settled when the store was made'),
        ("sources: {s: {synthetic: 9, dedupe: true}}", '"dedupe" has no effect'),
        ("sources: {s: {records: [a], document: line}}", '"document" says how files are read'),
        ("sources: {s: {files: a, seq_len: 8}}", "Move it to the top"),
        ("sources: {s: {files: a, holdout: 1}}", r"sources.s.holdout: should be less than 1 \(got 1\)"),
        ("sources: {s: {files: a, limit: true}}", "sources.s.limit: needs a number, not true"),
        ("sources: {s: {files: a, limit: 1.5e0}}", "sources.s.limit: should be a valid integer"),
        ("sources: {s: {files: a, on_error: ignore}}", "should be 'stop' or 'skip'"),
        ("sources: {s: {files: a, crop: {}}}", "sources.s.crop.probability: this key is required"),
        (SOURCES + "seqlen: 8", 'Did you mean "seq_len"'),
        (SOURCES + "holdout: 0.1", "Move it under sources"),
        (SOURCES + "batch_size: 0", r"batch_size: should be greater than or equal to 1 \(got 0\)"),
        (SOURCES + "steps: always", "steps: should be a valid integer, or 'forever'"),
        (SOURCES + "steps: 5\nepochs: 2", "Keep one"),
        (SOURCES + "phases: [{from_step: 3}]", "phases need steps"),
        (SOURCES + "steps: 9\nphases: [{from_step: 3}, {from_step: 3}]", "from_step must rise"),
        (SOURCES + "steps: 9\nphases: [{from_step: 3, shares: {t: 1}}]", 'no source is named "t"'),
        (SOURCES + "tokenizer: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_mistake_is_one_line_that_starts_with_the_file(tmp_path, text, message):
    with pytest.raises(tl.TokenloomError, match=message) as caught:
        tl.prepare(path := saved(tmp_path, text))
    assert str(caught.value).startswith(f"{path}:") and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("tokenizer", "keys", "message"),
    [
        (None, {}, 'Source "s" needs a tokenizer'),
        ("bytes", {"where": {"n": {"=>": 3}}}, 'Source "s": where: "n" has the unknown comparison'),
        ("bytes", {"encoding": "utf-9"}, 'Source "s": encoding: "utf-9" is unknown'),
        ("bytes", {"fields": {"txt": "a"}}, 'Source "s": fields: "txt".*Did you mean "text"'),
        ("bytes", {"files": "missing.jsonl"}, "missing.jsonl"),
    ],
)
def test_a_mistake_in_a_source_says_where(tmp_path, tokenizer, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.prepare({"tokenizer": tokenizer, "sources": {"s": {"files": jsonl(tmp_path / "a.jsonl", ["a"])} | keys}})


def test_what_is_no_recipe_is_told_so(tmp_path):
    (data := tmp_path / "a.dump").write_bytes(bytes(17 << 20))
    for given, message in ((data, "data, not a recipe"), (tmp_path / "no.yaml", "Check the path"), (3, "got int")):
        with pytest.raises(tl.TokenloomError, match=message):
            tl.prepare(given)


def test_paths_are_relative_to_the_recipe_but_overrides_to_the_working_folder(tmp_path, monkeypatch):
    jsonl(tmp_path / "project/a.jsonl", ["a"])
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(saved(Path("project"), SOURCES + "tokenizer: bytes\ncache_dir: kept"))
    assert texts(tl.prepare(recipe)["s"]["train"]) == texts(tl.prepare(recipe, cache_dir="here")["s"]["train"]) == ["a"]
    assert (tmp_path / "project/kept/stores").is_dir() and (tmp_path / "here/stores").is_dir()


def test_overriding_steps_clears_epochs(tmp_path):
    recipe = load_recipe(saved(tmp_path, SOURCES + "epochs: 2"), steps=5)
    assert (recipe.epochs, recipe.steps) == (None, 5)


def test_yaml_is_read_as_its_writer_meant(tmp_path):
    text = """
    steps: 1.5e4
    sources:
      2024: &common {files: a, limit: 1e6, holdout: 1e-3, eos: no, where: {language: [en, no], on: true}}
      no: {<<: *common, limit: 5}
    """
    recipe = load_recipe(saved(tmp_path, text))
    first, second = recipe.sources["2024"], recipe.sources["no"]
    assert (recipe.steps, first.limit, first.holdout, first.eos, second.limit) == (15_000, 10**6, 0.001, False, 5)
    assert first.where == second.where == {"language": ["en", "no"], "on": True}
