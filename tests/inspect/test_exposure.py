"""exposure, against a scan of the batches themselves."""

import random

import pytest
import tokenizers
from corpora import jsonl

import tokenloom as tl
from tokenloom.inspect import first_steps
from tokenloom.words import places

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
RNG = random.Random(0)
ITEMS = [" ".join("".join(RNG.choices("abcefgh", k=3)) for _ in range(9)) for _ in range(14)]


def page(number):
    """Page n has item n % 16 if there is one, in capitals, and some have it twice."""
    item = ITEMS[number % 16].upper() if number % 16 < 12 else "none"
    again = f"{'it is, ' * 12}{item}" if number % 5 == 0 else ""
    return "it's é 1,5 " * (number % 7) + f"{item}; no. {number} {again}"


PAGES = list(map(page, range(24)))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    jsonl(tmp_path / "web.jsonl", [{"text": text, "topic": "ab"[n % 2]} for n, text in enumerate(PAGES)])
    jsonl(tmp_path / "test.jsonl", [{"question": item} for item in ITEMS])


def recipe(source=(), **keys):
    sources = {"web": {"files": "web.jsonl"} | dict(source)}
    return {"tokenizer": "bytes", "seq_len": 48, "batch_size": 3, "steps": 24, "sources": sources} | keys


def scan(keys, end):
    """The first step at which a batch has a byte of each item in each page, as an input or as a target."""
    firsts = {}
    for batch in tl.Loader(keys, tensors="numpy"):
        for segment, is_blank in zip(batch.segments, batch.blanked, strict=True):
            if batch.step >= end or is_blank or segment.file is None:
                continue
            text = b"^" + PAGES[segment.line - 1].encode()
            for number, item in enumerate(item.upper().encode() for item in ITEMS):
                for at in {text.find(item), text.rfind(item)} - {-1}:
                    if segment.start < at + len(item) and at <= segment.start + segment.count:
                        firsts.setdefault((number + 1, segment.line), batch.step)
    return firsts


BLANKED = [{"file": "web.jsonl", "line": line} for line in range(1, 9)]
CASES = {
    "concat": recipe(),
    "two epochs": recipe(steps=None, epochs=2, skip_steps=list(range(0, 30, 2)), drop_last=True),
    "documents": recipe(shuffle="documents"),
    "pack": recipe({"layout": "pack"}, bucket=3),
    "truncate": recipe({"layout": "windows", "overflow": "truncate"}),
    "cropped": recipe({"layout": "windows", "crop": {"probability": 0.9}}),
    "random": recipe({"layout": "random"}, skip_steps=[0, 3]),
    "held out": recipe({"holdout": 0.3, "exclude": BLANKED[:2], "repeat": 2}),
    "blanked": recipe(phases=[{"from_step": 4, "exclude": BLANKED}]),
    "longer rows": recipe(phases=[{"from_step": 5, "seq_len": 96}]),
    "groups": recipe({"keep": ["topic"], "group_by": "topic", "share": {"a": 0.8, "b": 0.2}}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_equals_a_scan_of_the_batches(case, monkeypatch):
    keys = CASES[case]
    for step in (7, None):
        found = tl.exposure(keys, "test.jsonl", step=step)
        expected = scan(keys, found.end_step)
        assert expected
        assert {(match.test_line, match.line): match.step for match in found.matches} == expected
        assert found.items_trained == len({item for item, _ in expected})
        assert len(found.matches) == len(expected)
        assert [match.step for match in found.matches] == sorted(expected.values())
        with monkeypatch.context() as patch:
            patch.setattr(first_steps, "ROWS_PER_TRACE", 0)
            assert tl.exposure(keys, "test.jsonl", step=step) == found


@pytest.mark.parametrize("by_decoding", [False, True])
def test_the_tokens_spell_the_item(tmp_path, monkeypatch, by_decoding):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(PAGES, 300, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save("tokenizer.json")
    monkeypatch.setattr(places, "BATCH_TOKENS", 7)
    if by_decoding:
        monkeypatch.setattr(places.StoreWords, "hasher", lambda _: None)
    keys = recipe(tokenizer="tokenizer.json")
    store = tl.prepare(keys)["web"]["train"]
    found = tl.exposure(keys, "test.jsonl").matches
    assert len(found) == 20
    for match in found:
        assert tokenizer.decode(store[match.line - 1][slice(*match.tokens)].tolist()).strip() == match.text.upper()


def test_a_question_in_a_prompt_has_no_targets():
    records = [{"prompt": ITEMS[0], "completion": ITEMS[1]}]
    keys = recipe(seq_len=256, sources={"chat": {"records": records}})
    found = tl.exposure(keys, "test.jsonl").matches
    assert [(match.item, match.inputs, match.targets) for match in found] == [(0, 35, 0), (1, 35, 35)]


def test_the_command_and_its_json_as_an_exclude_list(run, tmp_path):
    keys = recipe(steps=None, epochs=1)
    shown = run("exposure", keys, "--against", "test.jsonl")
    assert shown.status == 1
    assert "12 of 14 test items" in shown.out
    assert "test.jsonl:3" in shown.out
    (tmp_path / "leaks.json").write_text(run("exposure", keys, "--against", "test.jsonl", "--json").out)
    keys["sources"]["web"]["exclude"] = "leaks.json"
    clean = run("exposure", keys, "--against", "test.jsonl", "--test-field", "question", "--threshold", "0.9", "--json")
    assert (clean.status, clean.json["matches"], clean.json["items_not_trained"]) == (0, [], 12)
    assert run("exposure", recipe(), "--against", "test.jsonl", "--step", "0").status == 0
    assert "threshold" in run("exposure", keys, "--against", "test.jsonl", "--threshold", "2").err


def test_a_decontaminated_run_has_none():
    found = tl.exposure(recipe(decontaminate="test.jsonl"), "test.jsonl")
    assert (found.matches, found.items_not_trained) == ([], 12)
