import json

import pytest

import tokenloom as tl
from tokenloom.cli import main


@pytest.fixture
def write_recipe(tmp_path):
    def write(**keys):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "word " * n}) + "\n" for n in range(1, 40)))
        sources = {
            "web": {"files": "a.jsonl", "holdout": 0.2},
            "notes": {"files": "a.jsonl", "layout": "windows", "crop": {"probability": 0.5}, "share": 0.3},
        }
        path = tmp_path / "recipe.yaml"
        path.write_text(json.dumps({"tokenizer": "bytes", "seq_len": 32, "batch_size": 7, "sources": sources} | keys))
        return str(path)

    return write


def test_json_has_the_steps_and_targets_of_the_loader(write_recipe, capsys):
    recipe = write_recipe(epochs=2)
    assert main(["plan", recipe, "--json", "--periods", "3"]) == 0
    plan, loader = json.loads(capsys.readouterr().out), tl.Loader(recipe, tensors="numpy")
    assert plan["steps"] == len(loader)
    assert plan["run"]["served"]["targets"] == sum(batch.num_targets for batch in loader)
    assert len(plan["timeline"]) == 3


def test_text_names_what_is_cut_and_what_overlaps(write_recipe, capsys):
    assert main(["plan", write_recipe(skip_steps=[1])]) == 0
    text = " ".join(capsys.readouterr().out.split())
    for words in ("notes, by crop", "web, by skip_steps", "documents split", "held out too", "1 epoch of"):
        assert words in text


def test_a_huge_run_with_long_and_unsafe_names_fits_in_80_columns(write_recipe, capsys):
    sources = {"long\x1b[2J" * 9: {"synthetic": 10**15}, "tiny": {"synthetic": 9999, "share": 0.00001}}
    phases = [{"from_step": 900_000, "shares": {"tiny": 0.5}}]
    recipe = write_recipe(sources=sources, seq_len=4096, batch_size=1024, steps=10**7, phases=phases)
    assert main(["plan", recipe]) == 0
    text = capsys.readouterr().out
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text


def test_an_endless_run_needs_a_number_of_steps(write_recipe, capsys):
    recipe = write_recipe(steps="forever")
    assert main(["plan", recipe]) != 0
    assert "--until N" in capsys.readouterr().err
    assert main(["plan", recipe, "--steps", "12"]) == 0
    assert capsys.readouterr().out.startswith("12 steps")
    assert main(["plan", recipe, "--until", "12"]) == 0
    assert capsys.readouterr().out.startswith("The first 12 steps of an endless run")


@pytest.mark.parametrize("record", [{"prompt": "a", "completion": "b"}, {"question": "a", "choices": ["b", "c"]}])
def test_records_that_are_kept_whole_are_not_listed_as_left_out(run, record):
    keys = {"tokenizer": "bytes", "seq_len": 64, "batch_size": 1}
    assert "left out: nothing" in run("plan", keys | {"sources": {"s": {"records": [record]}}}).out
    source = {"records": [record, record], "dedupe": True}
    assert "preparing: 2 records, 1 duplicates\n" in run("plan", keys | {"sources": {"s": source}}).out
