"""Follows each page of the manual from top to bottom, as a reader would.

A page has one folder, which starts with the files of conftest.py, and one Python namespace, which starts empty.

    python        Runs in that namespace.
    yaml          Must serve a batch. Part of a recipe, or of a source, is completed first.
                  The page's first whole recipe is recipe.yaml from the start.
    sh, console   Each `tokenloom ...` or `python FILE` runs, and must succeed.

A block that starts with a comment such as `# clean.py` or `# recipe.yaml` is also saved under that name.
An HTML comment on the line above a block changes what is done with it:

    <!-- file: NAME -->        It is saved under that name. This suits data, which can hold no comment.
    <!-- same output -->       A console block shows what its commands print, and a text block what the Python above it
                               prints. Line breaks and runs of spaces do not matter, and `...` stands for anything.
    <!-- fails -->             A console block's last command fails with the message shown. Python raises a
                               TokenloomError, whose message counts as printed.
    <!-- not run: WHY -->      It is left out. WHY names the test that covers it.

A block of nothing but `pip`, `make` or `pytest` is left out too, and needs no mark.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import yaml
from docs.pages import PAGES, ROOT, blocks

import tokenloom as tl
from tokenloom.cli import main
from tokenloom.recipe import load_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHELLS = ("sh", "bash", "shell", "console")
BLOCKS = [block for page in PAGES for block in blocks(page)]


def only_sets_up(block):
    """Whether the block has only commands that install, test or benchmark the project."""
    commands = (re.match(r"(pip|make|pytest|python -m tests)\b|#|$", line) for line in block.text.splitlines())
    return block.language in SHELLS and all(commands)


def is_run(block):
    return not block.mark.startswith("not run: ") and not only_sets_up(block)


def is_whole_recipe(block):
    keys = ("tokenizer", "seq_len", "sources")
    return block.language == "yaml" and all(re.search(rf"(?m)^{key}:", block.text) for key in keys)


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def assert_shows(shown, printed):
    pattern = ".*".join(re.escape(" ".join(part.split())) for part in shown.split("..."))
    assert re.fullmatch(pattern, " ".join(printed.split())), f"It prints:\n{printed}"


def serve_recipe(block):
    keys = yaml.safe_load(block.text)
    path = block.file
    if not (path and ("extends" in keys or is_whole_recipe(block))):
        web = {"files": "web/b.jsonl.zst"}
        if not keys.keys() <= {"extends", *tl.Recipe.all_fields()}:
            keys = {"sources": {"web": web | keys}}
        if "extends" not in keys:
            keys = {"seq_len": 64, "batch_size": 8, "sources": {"web": web}} | keys
            if not any("store" in source for source in keys["sources"].values()):
                keys.setdefault("tokenizer", "bytes")
        path = "example.yaml"
        save(path, yaml.safe_dump(keys))
    recipe = load_recipe(path)
    if "://" not in re.sub(r"(?m)^#.*", "", block.text):  # a recipe with a URL is checked, and never opened
        with tl.Loader(recipe, tensors="numpy") as loader:
            assert loader[0].num_targets if "input_ids" in loader[0] else loader[0]


class Reader:
    """Does what the blocks of one page say."""

    def __init__(self, page, capsys, monkeypatch):
        self.blocks = [block for block in blocks(page) if is_run(block)]
        self.names = {"__name__": "__main__"}
        self.printed = ""
        self.capsys = capsys
        self.monkeypatch = monkeypatch

    def follow(self, block):
        if block.file:
            save(block.file, block.text)
        if block.language in ("python", *SHELLS):
            assert "://" not in block.text, "A block that names a URL is never run. Mark it `not run`."
        if block.language == "yaml":
            if not block.mark.startswith("file: "):
                serve_recipe(block)
        elif block.language == "python":
            if not any(f"python {block.file}" in other.text for other in self.blocks):
                self.run_python(block)
        elif block.language in SHELLS:
            self.run_commands(block)
        elif block.mark == "same output":
            assert_shows(block.text, self.printed)

    def run_python(self, block):
        code = compile("\n" * block.line + block.text, block.page, "exec")
        self.capsys.readouterr()
        if block.mark == "fails":
            with pytest.raises(tl.TokenloomError) as raised:
                exec(code, self.names)
            print(raised.value)
        else:
            exec(code, self.names)
        self.printed = self.capsys.readouterr().out

    def run_commands(self, block):
        text = block.text.replace("\\\n", " ")
        steps = re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", text) or [(line, "") for line in text.splitlines()]
        for number, (line, shown) in enumerate(steps, 1):
            if words := shlex.split(line, comments=True):
                self.capsys.readouterr()
                status = self.run_command(*words)
                out, err = self.capsys.readouterr()
                self.printed = out
                if block.mark == "fails" and number == len(steps):
                    assert status != 0
                    assert_shows(shown, out + err)
                else:
                    assert status == 0, err
                    if block.mark == "same output":
                        assert_shows(shown, out + err if "warning:" in shown else out)

    def run_command(self, program, *arguments):
        if program == "tokenloom":
            return main(list(arguments))
        assert program == "python", "Only tokenloom and python run here. Mark the block `not run`."
        self.monkeypatch.setattr(sys, "argv", list(arguments))
        runpy.run_path(arguments[0], run_name="__main__")
        return 0

    def close(self):
        for value in self.names.values():
            if isinstance(value, tl.Loader):
                value.close()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_page_runs_as_typed(page, folder, capsys, monkeypatch):
    reader = Reader(page, capsys, monkeypatch)
    recipes = [block for block in reader.blocks if is_whole_recipe(block) and "://" not in block.text]
    if recipes:
        save("recipe.yaml", recipes[0].text)
    try:
        for block in reader.blocks:
            try:
                reader.follow(block)
            except Exception as error:
                error.add_note(f"In the block at {block}")
                raise
    finally:
        reader.close()


def test_no_example_hides_behind_another_language_or_none():
    assert {block.language for block in BLOCKS} <= {"python", "yaml", *SHELLS, "json", "jsonl", "csv", "text", ""}
    command = re.compile(r"(?m)^(\$ |(tokenloom|python|torchrun|make|pip|pytest|import) )")
    assert not [str(block) for block in BLOCKS if block.language in ("", "text") and command.search(block.text)]


def test_every_mark_is_known():
    known = r"|same output|fails|file: \S+|not run: .+"
    assert not [str(block) for block in BLOCKS if not re.fullmatch(known, block.mark)]


@pytest.mark.parametrize("block", [block for block in BLOCKS if block.mark.startswith("not run: ")], ids=str)
def test_a_block_that_is_not_run_names_the_test_that_covers_it(block, names_of_tests):
    named = set(re.findall(r"\btest_\w+\b(?!\.py)", block.mark))
    assert named or only_sets_up(block)
    assert named <= names_of_tests
    if block.language == "python":
        compile(block.text, str(block), "exec")


@pytest.fixture(scope="module")
def names_of_tests():
    tests = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/test_*.py"))
    return set(re.findall(r"def (test_\w+)\(", tests))
