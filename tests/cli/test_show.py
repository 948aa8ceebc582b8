import json
import sys

import pytest
from rich.cells import cell_len

import tokenloom as tl
from tokenloom.cli.passages import Style
from tokenloom.inspect.show import Passage, show_step


def text_of(out):
    return "".join(line[4:] for line in out.splitlines() if line.startswith("  | "))


@pytest.fixture
def show_one(run, write):
    def show(text, *flags):
        flags = "--tokenizer", "bytes", "--seq-len", 4096, "--batch-size", 1, "--layout", "windows", *flags
        return run("show", write("a.jsonl", [text]), *flags).out

    return show


@pytest.mark.parametrize("keys", [{}, {"isolate": True}, *({"layout": name} for name in ("pack", "windows", "random"))])
def test_the_trained_tokens_are_the_targets(web, make_recipe, tmp_path, keys):
    with tl.Loader(tmp_path / make_recipe({"web": {"files": "a.jsonl"} | keys}), tensors="numpy") as loader:
        for step in range(len(loader)):
            for row, targets in zip(show_step(loader, step).rows, loader[step]["targets"], strict=True):
                passages = [passage for segment in row.segments for passage in segment.passages]
                trained = [token for passage in passages if passage.trained for token in passage.ids]
                assert trained == targets[targets != -100].tolist() and row.targets == len(trained)


def test_a_segment_has_its_place_and_its_marked_text(show_one):
    out = show_one("hello")
    assert "a.jsonl:1  document 0, start 0, count 5" in out and text_of(out) == "<|bos|>⟦hello⟧"


def test_a_rank_shows_its_rows_of_the_global_batch(run, web):
    whole = run("show", web, "--step", 3, "--json").json
    (row,) = run("show", web, "--step", 3, "--rank", 1, "--world-size", 2, "--json").json["rows"]
    assert (row["global_row"], row["segments"]) == (1, whole["rows"][1]["segments"])
    assert run("show", web, "--step", 3, "--rows", 1, "--json").json["rows"] == whole["rows"][1:]


def test_text_can_imitate_no_marker_and_no_escape_code(show_one):
    out = show_one("⟧a⟦ \\u27e6 \x1b[31m[red]\nrow 1: x")
    assert text_of(out) == r"<|bos|>⟦\u27e7a\u27e6 \\u27e6 \x1b[31m[red]\nrow 1: x⟧"


def test_long_text_is_shortened_unless_full_and_fits_80_columns(show_one):
    text = "start " + "漢字かな" * 200 + " end"
    short, full = show_one(text), show_one(text, "--full")
    assert "start" in short and "end⟧" in short and "characters ...]" in short
    assert text_of(full) == f"<|bos|>⟦{text}⟧"
    assert max(map(cell_len, (short + full).splitlines())) <= 80


def test_characters_that_a_row_cuts_are_shown_whole(run, write):
    flags = "--tokenizer", "bytes", "--seq-len", 5, "--batch-size", 8, "--layout", "windows", "--set", "shuffle=false"
    out = run("show", write("a.jsonl", ["漢字😀é語"]), *flags).out
    assert [line[4:] for line in out.splitlines() if line.startswith("  | ")] == ["<|bos|>⟦漢字⟧", "⟦字😀⟧", "😀⟦é語⟧"]
    assert "row 7: empty" in out


def test_synthetic_sources_need_no_tokenizer(run, make_recipe):
    out = run("show", make_recipe({"noise": {"synthetic": 100}}, tokenizer=None, seq_len=3), "--rows", 0).out
    assert "synthetic" in out and text_of(out) == "1⟦ 1 1 1⟧"


def test_a_terminal_gets_colour_unless_it_is_refused(show_one, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32mhello" in show_one("hello")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "⟦hello⟧" in show_one("hello")


def test_an_ascii_stream_gets_ascii_markers():
    style = Style(width=80, colour=False, encoding="ascii", full=False)
    assert list(style.passages([Passage("é\\}", True, [])], "")) == [r"\{\xe9\\}\}"]


def trained_text(segment):
    return "".join(passage["text"] for passage in segment["passages"] if passage["trained"])


@pytest.fixture
def show_record(run, tmp_path):
    def show(record):
        (tmp_path / "a.jsonl").write_text(json.dumps(record) + "\n")
        return run("show", "a.jsonl", "--tokenizer", "bytes", "--seq-len", 256, "--batch-size", 2, "--json").json

    return show


def test_only_the_answer_of_a_chat_is_marked(show_record):
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Réponse"}]
    (segment,) = show_record({"messages": messages})["rows"][0]["segments"]
    assert "Réponse" in trained_text(segment) and "Question" not in trained_text(segment)


def test_a_pair_shows_both_sides(show_record):
    pair, empty = show_record({"prompt": "Question", "chosen": "Good", "rejected": "Bad"})["rows"]
    sides = {segment["side"]: trained_text(segment) for segment in pair["segments"]}
    assert "Good" in sides["chosen"] and "Bad" in sides["rejected"] and not empty["segments"]
