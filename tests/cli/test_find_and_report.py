import json

import pytest


def test_a_spike_is_shown_traced_and_skipped(run, web):
    row = run("show", web, "--epochs", 3, "--step", 9, "--rank", 1, "--world-size", 2, "--json").json["rows"][0]
    record = "{file}:{line}".format(**row["segments"][0])
    arguments = "find", web, "--epochs", 3, "--record", record, "--world-size", 2
    [match] = run(*arguments, "--json").json["matches"]
    assert (9, 1, 0, "served") in [(one["step"], one["rank"], one["row"], one["fate"]) for one in match["rows"]]
    assert {one["source_pass"] for one in match["rows"]} == {0, 1, 2}
    lines = run(*arguments, "--set", "skip_steps=[9]").out.splitlines()
    assert {line.split()[0] for line in lines if line.endswith("in skip_steps")} == {"9"}


def test_caps_say_that_there_is_more(run, web):
    out = run("find", web, "--text", "document", "--steps", "forever", "--max-matches", 3, "--max-rows", 2).out
    assert "Steps 0 to 999,999 of train" in out
    assert "Raise --max-matches" in out
    assert "Raise --max-rows" in out
    assert max(map(len, out.splitlines())) <= 80


def test_held_out_text_is_found_in_its_split(run, web):
    def causes(*more):
        matches = run("find", web, "--text", "document", "--max-matches", 99, "--json", *more).json["matches"]
        by_line = sorted(matches, key=lambda match: (match["file"], match["line"]))
        return [match["left_out"] and match["left_out"]["cause"] for match in by_line]

    assert set(zip(causes(), causes("--split", "validation"), strict=True)) == {
        ("held_out", None),
        (None, "other_split"),
    }


def test_random_says_that_it_has_no_inverse(run, web):
    assert "no inverse" in " ".join(run("find", web, "--text", "a document", "--layout", "random").out.split())


def test_text_that_is_nowhere_exits_with_1(run, web):
    assert run("find", web, "--text", "unheard of").status == 1


def test_a_store_is_searched_without_its_raw_files(run, web, tmp_path):
    run("prepare", web, "--out", "kept")
    (tmp_path / "a.jsonl").unlink()
    arguments = "find", "kept", "--seq-len", 8, "--batch-size", 2, "--json"
    assert run(*arguments, "--record", "a.jsonl:4").json["matches"][0]["document"] is not None
    assert run(*arguments, "--text", "a document 3").json["matches"][0]["line"] == 4
    assert run(*arguments, "--record", "a.jsonl:99").json["matches"][0]["left_out"]["cause"] == "not_stored"


def test_report_writes_a_page_or_prints_its_figures(run, web, tmp_path):
    assert json.loads(run("report", web, "--json").out)["lengths"]["web"]["limit"] == 32
    assert not (tmp_path / "report.html").exists()
    assert run("report", web).out.startswith("Wrote report.html")
    assert (tmp_path / "report.html").read_text("utf-8").startswith("<!doctype html>")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("find", "either --record"),
        ("find --text a --record a.jsonl:1", "either --record"),
        ("find --text=", "empty"),
        ("find --record a.jsonl", "a file and a line"),
        ("find --record a.json:1", 'Did you mean "a.jsonl"'),
        ("find --record a.jsonl:0", "no record is there"),
        ("find --record a.jsonl:999999999999999999", "no record is there"),
        ("find --text a --from-step 999", "There is no step 999"),
        ("find --text a --from-step 3 --until-step 3", "No step lies"),
        ("report -o a.jsonl", "ends in .html"),
        ("report -o nowhere/report.html", "no such folder"),
        ("report --steps forever", "--until N"),
        ("report --step 999", "There is no step 999"),
    ],
)
def test_a_mistake_is_one_message(run, web, arguments, message):
    outcome = run(*arguments.split(), web)
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


def test_a_remote_store_is_searched_and_reported_as_a_local_one(s3, run, web):
    flags = "--seq-len", 8, "--batch-size", 2, "--json"
    for place in ("web", f"{s3}/web"):
        assert run("prepare", web, "--out", place).status == 0
    for command in (["find", "--text", "a document 3"], ["find", "--record", "a.jsonl:4"], ["report"]):
        assert run(*command, f"{s3}/web", *flags).json == run(*command, "web", *flags).json
