import pytest

from tokenloom.inspect.find import Finder
from tokenloom.inspect.find_record import SourceRecords

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")


def recipe_of(records, top=None, **source):
    keys = {"tokenizer": "bytes", "seq_len": 128, "batch_size": 1, "shuffle": False}
    return keys | {"sources": {"s": {"records": records, "layout": "windows"} | source}} | (top or {})


def pages(count):
    return [{"text": f"page {number} has a needle"} for number in range(count)]


def lines(found):
    return [(match.line, match.trained) for match in found.matches]


EXCLUDED = [{"file": "records", "line": line} for line in range(1, 19)]


@pytest.mark.parametrize(
    ("top", "source"),
    [
        ({}, {"exclude": EXCLUDED}),
        ({"skip_steps": list(range(18))}, {}),
        ({"phases": [{"from_step": 0, "exclude": EXCLUDED}]}, {}),
    ],
)
def test_a_trained_match_is_not_hidden_behind_untrained_ones(top, source):
    recipe = recipe_of(pages(20), top, **source)
    found = Finder(recipe, max_matches=3).text("needle")
    assert (lines(found), found.more_matches) == ([(19, True), (20, True), (1, False)], True)
    found = Finder(recipe, max_matches=2, trained=True).text("needle")
    assert (lines(found), found.more_matches) == ([(19, True), (20, True)], False)
    found = Finder(recipe, max_matches=1, trained=True).text("needle")
    assert (lines(found), found.more_matches) == ([(19, True)], True)


def test_trained_means_within_the_searched_steps():
    found = Finder(recipe_of(pages(20)), from_step=15, until_step=17, trained=True).text("needle")
    assert lines(found) == [(16, True), (17, True)]


def test_a_match_that_is_served_only_after_the_rows_shown_is_trained():
    recipe = recipe_of(pages(2), {"epochs": 3, "skip_steps": [0, 1, 2, 3, 4]})
    found = Finder(recipe, max_rows=1, trained=True).text("needle")
    assert lines(found) == [(2, True)]
    assert [row.fate for row in found.matches[0].rows] == ["skipped"]


def test_matches_with_loss_come_before_those_that_are_only_read():
    turns = [(f"a needle {number}?", "no") for number in range(9)] + [("what?", "a needle")]
    chats = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns]
    found = Finder(recipe_of(chats), max_matches=2, trained=True).text("needle")
    assert [(match.line, match.rows[0].targets) for match in found.matches] == [(10, 6), (1, 0)]


def test_a_match_that_cannot_be_traced_is_not_called_untrained():
    found = Finder(recipe_of(pages(2), layout="random", exclude=EXCLUDED[:1]), trained=True).text("needle")
    assert lines(found) == [(2, None)]


def test_removed_copies_that_cannot_be_shown_are_not_explained(monkeypatch):
    asked = []
    split_of = SourceRecords.split_of
    monkeypatch.setattr(SourceRecords, "split_of", lambda *given: asked.append(given) or split_of(*given))
    found = Finder(recipe_of(pages(1) * 200 + pages(2), dedupe=True), max_matches=3).text("needle")
    assert lines(found) == [(1, True), (202, True), (2, False)]
    assert len(asked) == 5


def test_the_command_fails_where_no_match_is_trained(run):
    recipe = recipe_of(pages(20), exclude=EXCLUDED)
    for what in (("--text", "page 3 "), ("--record", "records:4")):
        assert run("find", recipe, *what).status == 0
        outcome = run("find", recipe, *what, "--trained")
        assert outcome.status == 1
        assert "--trained" in outcome.out
    assert run("find", recipe, "--record", "records:20", "--trained", "--json").json["matches"][0]["trained"]
