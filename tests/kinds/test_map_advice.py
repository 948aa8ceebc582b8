"""A refused shape of record comes with a map that reads it."""

import sys

import pytest
from chat_reference import chat
from training import trained

import tokenloom as tl

pytestmark = [pytest.mark.slow_except(3), pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")]
PAGE = "The mill stands by the weir, and grinds on Mondays."
MORE = "It is closed when the river is low."
ODD = "a\"] + str(open('ran', 'w')) + ['\\\n\x1b user:secret@host /x?key=1 {é}"
QUIZ = {"choices": ["Yo", "No"], "answer": 0}


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Saves the map that the refusal shows, and returns the keys that use it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def follow(records, **keys):
        with pytest.raises(tl.TokenloomError, match=r"reshape\.py:reshape") as refusal:
            trained(records, **keys)
        code = str(refusal.value).partition("where reshape.py has:\n")[2]
        assert code.replace("\n", "").isprintable()
        (tmp_path / "reshape.py").write_text(code, encoding="utf-8")
        return keys | {"map": [*filter(None, [keys.get("map")]), "reshape.py:reshape"]}

    return follow


@pytest.mark.parametrize(
    ("record", "keys", "expected"),
    [
        ({"id": 1, "lead": PAGE, "rest": MORE}, {}, f"⟦{PAGE}\n\n{MORE}⟧"),
        ({"id": 1, ODD: PAGE}, {}, f"⟦{PAGE}⟧"),
        ({"id": 1, "parts": [{"n": 1, "said": PAGE}, {"n": 2, "said": MORE}]}, {}, f"⟦{PAGE}\n\n{MORE}⟧"),
        ({"text": [PAGE, MORE], "id": 1}, {}, f"⟦{PAGE}\n{MORE}⟧"),
        ({"pair": {"src": "Hi", "tgt": "Yo"}}, {}, "U:Hi<e>A:⟦Yo<e>⟧"),
        ({"dialog": ["Hi", "Yo"]}, {}, "U:Hi<e>A:⟦Yo<e>⟧"),
        ({"pair": {"src": "Hi", "tgt": "Yo"}}, {"kind": "text"}, "⟦Hi\n\nYo⟧"),
        ({"log": {"turns": chat("u:Hi", "a:Yo")}}, {}, "U:Hi<e>A:⟦Yo<e>⟧"),
        ({"first": PAGE, "second": MORE}, {"kind": "chat"}, f"U:{PAGE}<e>A:⟦{MORE}<e>⟧"),
        ({"question": "Hi", "answer": "Yo", ODD: PAGE}, {}, f"U:Hi\n\n{PAGE}<e>A:⟦Yo<e>⟧"),
        (
            {"instruction": "Hi", "input": "you", "output": "Yo", "hint": [PAGE]},
            {},
            f"U:Hi\n\nyou\n\n{PAGE}<e>A:⟦Yo<e>⟧",
        ),
        ({"prompt": "Hi", "completion": "Yo", "explanation": PAGE}, {}, f"U:Hi<e>A:⟦Yo\n\n{PAGE}<e>⟧"),
        ({"prompt": "Hi", "completion": "Yo", "thinking_steps": [PAGE]}, {}, f"U:Hi<e>A:⟦({PAGE})Yo<e>⟧"),
        ({"prompt": "Hi", "completion": "Yo", "wrong": PAGE}, {}, ("U:Hi<e>A:⟦Yo<e>⟧", f"U:Hi<e>A:⟦{PAGE}<e>⟧")),
        ({"question": "Hi", "hint": PAGE} | QUIZ, {}, {"state": PAGE, "question": "Hi", "answer": "Yo"}),
        ({"stem": "Hi"} | QUIZ, {"kind": "choices"}, {"question": "Hi", "answer": "Yo"}),
        ({"x": PAGE}, {"map": lambda record: {"id": 1, "lead": record["x"]}}, f"⟦{PAGE}⟧"),
    ],
)
def test_the_map_reads_the_record(follow, tmp_path, record, keys, expected):
    assert trained([record] * 2, **follow([record] * 2, **keys)) == [expected] * 2
    assert not (tmp_path / "ran").exists()


def test_the_map_keeps_the_split_field_and_the_kept_fields(follow):
    records = [{"n": 1, "lead": PAGE, "meta": {"split": "train"}}, {"n": 2, "lead": MORE, "meta": {"split": "test"}}]
    keys = follow(records, keep=["n"])
    assert (trained(records, **keys), trained(records, split="test", **keys)) == ([f"⟦{PAGE}⟧"], [f"⟦{MORE}⟧"])


def test_a_record_that_is_merely_broken_gets_no_map():
    for broken in ({"text": None}, {"error": PAGE}):
        with pytest.raises(tl.TokenloomError) as refusal:
            trained([{"text": PAGE}, {"text": MORE}, broken])
        assert "reshape" not in str(refusal.value)
