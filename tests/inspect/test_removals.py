import json

import pytest

import tokenloom as tl
from tokenloom.inspect.plan import make_plan
from tokenloom.inspect.report_figures import make_report
from tokenloom.inspect.report_page import render

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")

HOSTILE = "<script>alert(1)</script> \x1b[2J\nwarning: [bold]x"


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


@pytest.fixture
def recipe(tmp_path):
    texts = [HOSTILE, "kept page", "tiny", "a test item", HOSTILE, "unwanted page", "kept page", HOSTILE, "last page"]
    source = {
        "files": {"train": write(tmp_path / "web.jsonl", texts), "test": write(tmp_path / "test.jsonl", texts[3:4])},
        "dedupe": True,
        "select": {"length": {">=": 6}},
        "exclude": [{"file": "web.jsonl", "line": 6}],
    }
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 2, "shard_bytes": 64, "sources": {"web": source}}


def test_each_selection_is_listed_with_its_examples(recipe):
    plan = make_plan(recipe, examples=3)
    assert [(one.key, one.split, one.documents, one.of_documents, one.tokens) for one in plan.removals] == [
        ("dedupe", None, 3, 10, None),
        ("select", "train", 1, 6, 5),
        ("held_out_copies", "train", 1, 5, 12),
        ("exclude", "train", 1, 4, 14),
    ]
    examples = [one for removed in plan.removals for one in removed.examples]
    assert [(one.line, one.text, one.other_line, one.other_text) for one in examples] == [
        (8, HOSTILE, 1, HOSTILE),
        (7, "kept page", 2, "kept page"),
        (3, "tiny", None, None),
        (4, "a test item", 1, "a test item"),
        (6, "unwanted page", None, None),
    ]
    assert "length is 5" in examples[2].why
    assert examples[3].other_file.endswith("test.jsonl")
    assert not any(removed.examples for removed in make_plan(recipe).removals)


def test_what_sample_leaves_out_is_not_shown_as_a_copy(tmp_path):
    files = write(tmp_path / "a.jsonl", [*(f"page {number}" for number in range(50)), "page 7"])
    sources = {"a": {"files": files, "dedupe": True, "sample": 5}}
    copies, sample = make_plan({"sources": sources}, tokenizer="bytes", seq_len=8, batch_size=1, examples=9).removals
    assert [(one.line, one.other_line) for one in copies.examples] == [(51, 8)]
    assert (sample.documents, sample.of_documents, sample.examples) == (45, 50, [])


def test_a_stored_copy_lists_what_was_removed_before_it_was_written(recipe, run, tmp_path):
    assert run("prepare", recipe, "--out", "out").status == 0
    expected = {one.key: one.documents for one in make_plan(recipe).removals}
    plan = make_plan(recipe | {"sources": {"web": {"store": str(tmp_path / "out")}}}, examples=2)
    assert {one.key: one.documents for one in plan.removals} == expected
    assert len(tl.prepare(recipe)["web"]["train"]) == plan.sources["web"].splits["train"].documents


def test_users_text_stays_text(recipe, run):
    out = run("plan", recipe).out
    assert "Removed from web by select: 1 of 6 train documents (16.67%), with 5 tokens" in out
    assert "| <script>alert(1)</script> " in out
    assert "\x1b" not in out
    assert "\nwarning: [bold]" not in out
    page = render(make_report(recipe))
    section = page[page.index("What selections removed") : page.index("Sample rows")]
    assert section.count("&lt;script&gt;alert(1)") == 2
    assert "<script" not in page


def test_a_ramp_shows_both_its_ends(run):
    phases = [
        {"from_step": 0, "batch_size": 16, "ramp": 20, "batch_multiple": 2},
        {"from": "80%", "shares": {"b": 0.3}, "ramp": "10%"},
    ]
    sources = {"a": {"synthetic": 9999}, "b": {"synthetic": 9999, "share": 0}}
    recipe = {"seq_len": 8, "batch_size": 2, "steps": 100, "sources": sources, "phases": phases}
    out = run("plan", recipe).out
    assert "Steps 0 to 79, in batches of 2 to 16 x 8" in out
    assert "The ramp of shares takes 10 steps: b from 0.00% to 30.00%." in out
    assert "The ramp of batch_size takes 20 steps: it ends at 16." in run("plan", recipe, "--until", 5).out
    assert "Batches of 2 to 16 rows of 8 tokens." in render(make_report(recipe))
    assert out.count("The ramp of shares") == 1


def test_the_lengths_are_shown_against_each_seq_len(tmp_path):
    sources = {"a": {"files": write(tmp_path / "a.jsonl", ["x" * length for length in (8, 9, 32, 33, 50)])}}
    phases = [{"from_step": 5, "seq_len": 32}]
    report = make_report({"sources": sources}, tokenizer="bytes", seq_len=8, batch_size=2, steps=9, phases=phases)
    lengths = report.lengths["a"]
    assert [(one.limit, one.too_long) for one in (lengths, *lengths.later)] == [(8, 4), (32, 2)]
    assert "2 (40.0%) over seq_len 32" in render(report)
