"""Each command's `--help` ends with examples, which run as they are printed."""

import re
import shlex

import pytest
from corpora import jsonl, sentences
from docs.pages import ROOT
from promises.surface import commands

from tokenloom.cli import COMMANDS


@pytest.fixture
def files(tmp_path, make_recipe):
    """What the examples name."""
    jsonl(tmp_path / "web/a.jsonl", ["Please click here.", *sentences(200)])
    jsonl(tmp_path / "chat.jsonl", [{"prompt": "Who are you?", "completion": "A model."}])
    jsonl(tmp_path / "test.jsonl", [{"question": "Why do owls hunt at night, and what do they eat?"}])
    make_recipe({"web": {"files": "web/a.jsonl"}})


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.slow
def test_the_examples_of_a_command_succeed(command, files, run):
    examples = re.findall(r"(?m)^ +tokenloom (.*)", run(command, "--help").out.partition("Examples:")[2])
    assert examples
    if command == "verify":
        run("prepare", "recipe.yaml")
    for example in examples:
        assert example.split()[0] == command
        outcome = run(*shlex.split(example))
        assert outcome.status == 0, outcome.err
        assert outcome.out


def test_the_manual_has_each_flag_under_its_command_or_among_the_shared_ones():
    page = (ROOT / "docs/reference/commands.md").read_text(encoding="utf-8")
    sections = {part.partition("\n")[0]: part for part in page.split("\n## ")}
    shared = sections["Recipes, data files and flags"]
    for line in commands():
        command, _, flag = line.partition(" ")
        assert re.search(rf"{flag}\b(?!-)", sections[command] + shared), line
