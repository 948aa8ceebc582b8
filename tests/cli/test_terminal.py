"""Escape codes and rich markup in documents, file names and source names do nothing to a terminal."""

import json
import re
import sys

import pytest

CODES = "\x1b]0;t\x07\x1b[9J\x9b1m\r\x08\u202e[/x][blink]"
FILE, SOURCE = f"f{CODES}.jsonl", f"s{CODES}"
ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e]")
RECORDS = {
    "text": {"text": f"word {CODES}"},
    "chat": {"messages": [{"role": "user", "content": CODES}, {"role": "assistant", "content": f"word {CODES}"}]},
    "pairs": {"prompt": CODES, "chosen": f"word {CODES}", "rejected": CODES},
    "choices": {"question": f"word {CODES}", "choices": [CODES, "no"], "answer": 0},
}
COMMANDS = [
    ["prepare", "--check"],
    ["prepare", "--left-out"],
    ["prepare", "--out", f"o{CODES}"],
    ["plan", "--periods", 2],
    ["show", "--full"],
    ["show", "--template"],
    ["show", "--split", CODES],
    ["find", "--text", "word"],
    ["find", "--record", f"{FILE}:1"],
    ["find", "--record", f"{FILE}:2"],
    ["find", "--record", f"x{FILE}:1"],
    ["report", "-o", f"r{CODES.replace('/', '')}.html"],
    ["export", "--to", "bin", "-o", f"e{CODES}"],
    ["verify"],
    ["cache"],
    ["prepare", "--on-error", "stop"],
]


@pytest.mark.parametrize("kind", RECORDS)
@pytest.mark.slow_except(1)
def test_no_command_prints_a_control_character(kind, run, make_recipe, tmp_path):
    (tmp_path / FILE).parent.mkdir()
    (tmp_path / FILE).write_text(f"{json.dumps(RECORDS[kind])}\n{json.dumps({CODES: 1})}\n")
    recipe = make_recipe({SOURCE: {"files": FILE, "kind": kind, "on_error": "skip"}}, seq_len=256, steps=9)
    for command in COMMANDS:
        for flags in ([], ["--json"]):
            outcome = run(*command, recipe, *flags)
            assert not ACTIVE.search(outcome.out + outcome.err), command
    for command in (["show"], ["find", "--text", "word"], ["prepare"]):
        assert "[/x][blink]" in run(*command, recipe).out


def test_a_progress_bar_shows_a_name_as_text(run, write, make_recipe, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda _: True, raising=False)
    for name, value in (("FORCE_COLOR", "1"), ("TERM", "xterm"), ("COLUMNS", "200")):
        monkeypatch.setenv(name, value)
    outcome = run("prepare", make_recipe({SOURCE: {"files": write("a.jsonl", ["word"])}}))
    assert "\\x1b]0;t\\x07\\x1b[9J\\x9b1m\\r\\x08\\u202e[/x][blink]" in outcome.err
