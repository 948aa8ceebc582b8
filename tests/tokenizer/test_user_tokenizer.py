import json
import pickle
import random
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from corpora import jsonl
from scored_pages import loader, recipe

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.preparing import workers
from tokenloom.tokenizer import define
from tokenloom.tokenizer.user import shipping

TEXTS = [f"naïve text {n} " + "ab " * (n % 7) for n in range(100)]
FILE = """
import functools, os
from helper import SHIFT

@functools.lru_cache(None)
def shifted(byte):
    return byte + SHIFT

class Shifted:
    vocab_size = 300
    eos_id = 299

    def encode(self, text):
        open(os.path.join(os.path.dirname(__file__), f"pid-{os.getpid()}"), "w").close()
        return list(map(shifted, text.encode()))

    def decode(self, ids):
        return bytes(one - SHIFT for one in ids).decode()
"""


class Bytes:
    vocab_size = 300

    def __init__(self, shift=2):
        self.shift = shift

    def encode(self, text):
        return [byte + self.shift for byte in text.encode()]


class Framed(Bytes):
    bos_id = 0
    eos_id = 1

    def decode(self, ids):
        return bytes(one - self.shift for one in ids).decode()


class Words:
    """Drops white space, and has an unknown token."""

    eos_id = 1

    def __init__(self, text):
        self.words = ["<unk>", "", *sorted(set(text.split()))]
        self.vocab_size = len(self.words)

    def encode(self, text):
        return [self.words.index(word) if word in self.words else 0 for word in text.split()]

    def decode(self, ids):
        return " ".join(self.words[one] for one in ids)


@pytest.fixture(autouse=True)
def no_trial(request, monkeypatch, tmp_path):
    """Only slow tests start a process."""
    monkeypatch.chdir(tmp_path)
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(shipping, "runs_elsewhere", lambda *given: True)


def keys(tokenizer, records=TEXTS, **source):
    jsonl(Path("a.jsonl"), records)
    return recipe({"tokenizer": tokenizer}, files="a.jsonl", **source)


def documents(given):
    return [ids.tolist() for ids in tl.prepare(given)["web"]["train"]]


def key(tokenizer, tmp_path):
    return define(tokenizer, tmp_path).fingerprint


def test_text_gets_its_ids_between_bos_and_eos():
    assert documents(keys(Bytes())) == [Bytes().encode(text) for text in TEXTS]
    assert documents(keys(Framed())) == [[0, *Bytes().encode(text), 1] for text in TEXTS]
    assert documents(keys(Framed(), ["a<|eos|>b"], special_tokens="parse")) == [[0, 99, 1, 100, 1]]
    as_array = SimpleNamespace(vocab_size=256, encode=lambda text: np.frombuffer(text.encode(), np.uint8))
    assert documents(keys(as_array, ["ab"])) == [[97, 98]]


def test_different_tokenizers_have_different_keys(tmp_path):
    def named(cls, fingerprint, **facts):
        one = cls()
        vars(one).update(fingerprint=fingerprint, **facts)
        return one

    class Other(Bytes):
        pass

    lambdas = [SimpleNamespace(vocab_size=9, encode=encode) for encode in (lambda text: [1], lambda text: [2])]
    different = [Bytes(), Bytes(3), Framed(), *lambdas, named(Bytes, "v1"), named(Bytes, "v2"), named(Other, "v1")]
    different.append(named(Bytes, "v1", eos_id=1))
    assert len({key(one, tmp_path) for one in different}) == len(different)
    assert key(Bytes(), tmp_path) == key(Bytes(), tmp_path)
    assert key(named(Bytes, "v1"), tmp_path) == key(named(Bytes, "v1", shift=5), tmp_path)


def test_a_changed_object_is_a_miss_and_a_filled_memo_is_not(cache):
    class Memo(Bytes):
        def encode(self, text):
            return vars(self).setdefault("memo", {}).setdefault((text, self.shift), Bytes.encode(self, text))

    one = Memo()
    first = documents(keys(one))
    assert documents(keys(one)) == first and len(list(cache.glob("stores/*"))) == 1
    one.shift = 3
    assert documents(keys(one)) != first
    assert documents(keys(Memo(), ["new"])) == [Bytes().encode("new")]


def test_a_vocabulary_file_that_encode_reads_is_part_of_the_key(tmp_path):
    def encode(text):
        return [int((tmp_path / "id.txt").read_text())] * len(text)

    for number in (5, 66):
        (tmp_path / "id.txt").write_text(str(number))
        assert documents(keys(SimpleNamespace(vocab_size=99, encode=encode), ["ab"])) == [[number] * 2]


def failing(result):
    return SimpleNamespace(vocab_size=300, encode=lambda text: result() if "text 41 " in text else list(text.encode()))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: [300], "the id 300 .* vocab_size is 300"),
        (lambda: [-1], "the id -1"),
        (lambda: [1 << 32], "the id 4,294,967,296"),
        (lambda: [1.5], "whole numbers"),
        (lambda: [[1], [2]], "flat list"),
        (lambda: None, "gives None"),
    ],
)
def test_wrong_ids_stop_at_their_line_even_with_skip(result, message):
    with pytest.raises(tl.TokenloomError, match=f"a.jsonl:43: .*{message}"):
        tl.prepare(keys(failing(result), ["", *TEXTS], on_error="skip"))


def test_an_encode_that_raises_is_a_bad_record_that_can_be_skipped():
    broken = failing(lambda: {}["missing"])
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl:42: .*KeyError.*test_user_tokenizer.py:\d+.*on_error: skip"):
        tl.prepare(keys(broken))
    records = [{"text": text, "n": n} for n, text in enumerate(TEXTS)]
    with pytest.warns(match="1 of 100 records were left out. The first is a.jsonl:42"):
        store = tl.prepare(keys(broken, records, on_error="skip", keep="n"))["web"]["train"]
    assert store.column("n").tolist() == [store.origin(n)[1] - 1 for n in range(99)] == [*range(41), *range(42, 100)]


def test_sampling_and_a_vocabulary_that_grows_are_refused():
    class Growing:
        vocab_size = 1000

        def __init__(self):
            self.ids = {}

        def encode(self, text):
            return [self.ids.setdefault(word, len(self.ids)) for word in text.split()]

    drawn = SimpleNamespace(vocab_size=99, fingerprint=1, encode=lambda text: random.choices(range(99), k=len(text)))
    for tokenizer in (drawn, Growing()):
        with pytest.raises(tl.TokenloomError, match=r"a.jsonl:\d+: .*not deterministic"):
            tl.prepare(keys(tokenizer))


@pytest.mark.slow
def test_ids_that_differ_between_processes_are_refused(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "123")
    hashed = SimpleNamespace(vocab_size=999, encode=lambda text: [hash(word) % 999 for word in text.split()])
    with pytest.raises(tl.TokenloomError, match="other ids in another process"):
        tl.prepare(keys(hashed))


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (SimpleNamespace(encode=list), "has no vocab_size"),
        (SimpleNamespace(encode=list, vocab_size=1 << 40), "vocab_size should be a whole number from 1 to"),
        (SimpleNamespace(encode=list, vocab_size=5, eos_id=5), "eos_id should be a whole number from 0 to 4"),
        (SimpleNamespace(encode=list, vocab_size=5, save_pretrained=None), "no tokenizers backend"),
        (SimpleNamespace(encode=lambda text: [0, *text.encode()], vocab_size=256, bos_id=0), r"adds \[0\] to every"),
        (Bytes, "is a class"),
        ("nowhere.py:Name", "tokenizer: .*nowhere.py was not found"),
        ("pathlib:os", "type module is not a tokenizer"),
    ],
)
def test_what_is_no_tokenizer_is_refused(tokenizer, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.prepare(keys(tokenizer))


CHATS = [{"prompt": f"où est {n}", "completion": f"là  bas {n}"} for n in range(20)]


@pytest.mark.parametrize(
    "tokenizer", [Framed(), Words("<|user|> <|assistant|> où est là bas " + " ".join(map(str, range(20))))]
)
def test_chat_trains_exactly_the_answers(tokenizer):
    for batch in loader(keys(tokenizer, CHATS, layout="windows")):
        for segment in batch.segments:
            targets = batch["targets"][segment.row]
            assert targets[targets >= 0].tolist() == [*tokenizer.encode(CHATS[segment.line - 1]["completion"]), 1]


def test_chat_is_refused_where_tokens_do_not_show_their_characters():
    blind = SimpleNamespace(vocab_size=999, encode=lambda text: list(map(len, text.split())))
    with pytest.raises(tl.TokenloomError, match="has no decode, and a loss mask"):
        tl.prepare(keys(blind, CHATS))
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl:3: a loss mask .* do not spell it") as caught:
        tl.prepare(keys(Words("<|user|> <|assistant|> où est là bas 0 1"), CHATS))
    assert "map:" not in str(caught.value)


def test_unknown_tokens_whose_sizes_happen_to_add_up_do_not_move_a_mask():
    class Unknowing(Framed):
        def encode(self, text):
            return [299 if byte == 0 else byte + 2 for byte in re.sub("Q+", "\0", text).encode()]

        def decode(self, ids):
            return "".join("<unk>" if one == 299 else chr(one - 2) for one in ids if one > 1)

    with pytest.raises(tl.TokenloomError, match="do not spell it"):
        tl.prepare(keys(Unknowing(), [{"prompt": "QQ", "completion": "a" + "Q" * 8}]))


def test_text_is_not_looked_for_among_the_digits_of_ids():
    with pytest.raises(tl.TokenloomError, match="with a decode"):
        Finder(keys(Bytes())).text("118")


def test_ids_that_cannot_be_decoded_have_no_known_size():
    np.arange(9, dtype="<u2").tofile("a.bin")
    from_file = recipe({"tokenizer": Bytes()}, tokens={"files": "a.bin", "dtype": "uint16"})
    for given in (from_file, keys(Bytes(), [{"input_ids": [5, 6]}], kind="ids")):
        with pytest.raises(tl.TokenloomError, match="has no decode"):
            tl.prepare(given)
        assert tl.prepare(given | {"tokenizer": Framed()})["web"]["train"].bytes_per_token


def test_a_refused_shape_still_gets_the_advice_of_other_tokenizers():
    messages = []
    for tokenizer in ("bytes", Framed()):
        with pytest.raises(tl.TokenloomError) as caught:
            tl.prepare(keys(tokenizer, [{"parts": ["a b", "c d"], "n": 1}]))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_choices_equal_those_of_the_same_ids_and_need_the_object(run, monkeypatch, tmp_path):
    rows = [{"text": f"card {n}", "label": f"kind {n % 3}"} for n in range(12)]
    (tmp_path / "same.py").write_text(
        "class Same:\n    vocab_size = 256\n    bos_id = 255\n    def encode(self, text): return text.encode()"
    )
    ours, theirs = (list(map(dict, loader(keys(one, rows, kind="choices")))) for one in ("same.py:Same", "bytes"))
    np.testing.assert_equal(ours, theirs)
    assert run("prepare", keys("same.py:Same", rows, kind="choices"), "--out", "frozen").status == 0
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "elsewhere"))
    with pytest.raises(tl.TokenloomError, match="needs the tokenizer object Same"):
        loader(recipe({"tokenizer": None}, store="frozen"))
    np.testing.assert_equal(list(map(dict, loader(recipe({"tokenizer": "same.py:Same"}, store="frozen")))), theirs)


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(FILE)
    (tmp_path / "helper.py").write_text("SHIFT = 7")
    yield "own.py:Shifted"
    sys.modules.pop("helper", None)


def test_a_store_has_no_code_and_decodes_only_with_the_object(run, own_file, tmp_path):
    assert run("prepare", keys(own_file), "--out", "frozen").status == run("verify", "frozen").status == 0
    assert [path.name for path in tmp_path.glob("frozen/tokenizers/*/files/*")] == ["description.json"]
    alone = recipe({"tokenizer": None}, store="frozen")
    assert sum(batch.num_bytes for batch in loader(alone)) == len("".join(TEXTS).encode())
    assert (loader(alone).vocab_size, loader(alone).eos_id) == (300, 299)
    shown = run("show", alone).out
    assert "123 108 127 123" in shown and "ve text" not in shown
    with pytest.raises(tl.TokenloomError, match="tokenizer object"):
        Finder(alone).text("text 41")

    (tmp_path / "own.py").write_text(FILE + "# An edit that changes no id.\n")
    given = alone | {"tokenizer": own_file}
    assert "ve text" in run("show", given).out
    assert [match.line for match in Finder(given).text("naïve text 41").matches] == [42]
    assert run("prepare", keys(own_file), "--check").status == 1
    with pytest.raises(tl.TokenloomError, match="same id would mean two things"):
        loader(alone | {"tokenizer": Bytes(7)})


@pytest.mark.parametrize("tokenizer", [Bytes(), Words(" ".join(TEXTS))])
def test_bytes_are_those_of_the_text_whatever_decode_gives(tokenizer):
    assert sum(batch.num_bytes for batch in loader(keys(tokenizer))) == len("".join(TEXTS).encode())


@pytest.mark.slow
def test_it_runs_in_worker_processes_or_else_in_this_one(own_file, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_WORKERS", "2")
    monkeypatch.setattr(workers, "_WORTH_PROCESSES", 1)
    assert documents(keys(own_file)) == [[*Bytes(7).encode(text), 299] for text in TEXTS]
    assert len(list(tmp_path.glob("pid-*"))) > 2  # this process, the trial, and a worker
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl:42: .*the id 300"):
        tl.prepare(keys(failing(lambda: [300])))
    locked = Bytes()
    locked.lock = threading.Lock()
    assert documents(keys(locked)) == [Bytes().encode(text) for text in TEXTS]


@pytest.mark.slow
@pytest.mark.parametrize("picklable", [True, False])
def test_a_pickled_loader_serves_in_another_process(picklable):
    tokenizer = Framed()
    tokenizer.lock = None if picklable else threading.Lock()
    one = loader(keys(tokenizer))
    script = "import pickle, sys; one = pickle.load(sys.stdin.buffer)\n"
    script += "print(one[1]['targets'].sum(), one.tokenizer.decode([99]))"
    printed = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(one), capture_output=True, check=True)
    assert printed.stdout.decode().split() == [str(one[1]["targets"].sum()), "a" if picklable else "99"]
    assert pickle.loads(pickle.dumps(one)).tokenizer.decode([99]) == "a"


@pytest.mark.parametrize("key", ["tokenizer", "template"])
def test_a_recipe_that_could_pass_for_data_runs_no_code(key, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    source = {"records": [{"prompt": "a", "completion": "b"}]}
    keys = {"tokenizer": "bytes", "sources": {"s": source}}
    (keys if key == "tokenizer" else source)[key] = "own.py:Own"
    (tmp_path / "data.json").write_text(json.dumps(keys))
    with pytest.raises(tl.TokenloomError, match=key):
        tl.prepare(tmp_path / "data.json")
    assert not (tmp_path / "ran").exists()
