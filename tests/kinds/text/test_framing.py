import random

import pytest
import tokenizers
from corpora import BOS, jsonl, recipe, sentences, splits, train, word_tokenizer

import tokenloom as tl
from tokenloom.kinds.text import encoder as text_encoder
from tokenloom.read import text as text_reader

END = 50256


@pytest.fixture
def gpt2(hub):
    return hub("openai-community/gpt2")


def ids(text, **keys):
    return train(records=[text], **keys)[0].tolist()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [({}, [BOS, 97]), ({"bos": False}, [97]), ({"eos": "\n"}, [BOS, 97, 10]), ({"bos": 0, "eos": 1}, [0, 97, 1])],
)
def test_bos_and_eos_frame_every_split_alike(keys, expected):
    stores = splits(records={"train": ["a"], "validation": ["a"]}, held_out_copies="keep", **keys)
    assert [store[0].tolist() for store in stores.values()] == [expected] * 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"eos": True}, "has no EOS token"), ({"bos": 256}, "not a token"), ({"eos": "two"}, "not a token")],
)
def test_a_frame_that_the_tokenizer_lacks_is_refused(keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        ids("a", **keys)


def test_one_bos_never_two():
    assert ids("<|bos|>a", special_tokens="parse") == ids("a", special_tokens="parse") == [BOS, 97]
    assert ids("<|bos|>a", special_tokens="text") == [BOS, *b"<|bos|>a"]


@pytest.mark.parametrize("bos", [True, False])
@pytest.mark.parametrize("eos", [10, False])
def test_neighbours_do_not_change_how_a_text_is_framed(bos, eos):
    rng = random.Random(0)
    rows = [rng.choices([BOS, 97, 98], k=rng.randint(1, 4)) for _ in range(200)]
    texts = ["".join("<|bos|>" if token == BOS else chr(token) for token in row) for row in rows]
    store = train(records=texts, special_tokens="parse", bos=bos, eos=eos)
    expected = [[BOS] * (bos and row[0] != BOS) + row + [eos] * bool(eos) for row in rows]
    assert [store[number].tolist() for number in range(len(store))] == expected


def test_a_tokenizer_that_adds_its_own_bos_gets_one(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(str(word_tokenizer(tmp_path / "t.json", ["?", "a", "<s>"], ["<s>"])))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    for keys in ({}, {"bos": True}):
        assert ids("a", tokenizer=tokenizer, **keys) == [2, 1]
    assert ids("<s> a", tokenizer=tokenizer, special_tokens="parse") == [2, 1]


def test_control_strings_stay_text_unless_parsed(gpt2):
    assert ids("a<|endoftext|>b", tokenizer=gpt2).count(END) == 1
    assert ids("a<|endoftext|>b", tokenizer=gpt2, special_tokens="parse", bos=True) == [END, 64, END, 65, END]


def test_a_text_without_tokens_is_dropped_and_counted(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", ["?", "a", "b"])
    with pytest.warns(tl.TokenloomWarning, match="records:2: no tokens"):
        store = train(records=["a", "  ", "b"], tokenizer=tokenizer, bos=0, eos=0)
    assert [document.tolist() for document in store] == [[0, 1, 0], [0, 2, 0]]


@pytest.mark.parametrize("keys", [{}, {"special_tokens": "parse", "bos": True}, {"fields": {"text": "[{text}]"}}])
@pytest.mark.parametrize("tokenizer", ["bytes", "gpt2"])
def test_a_long_document_streams_to_the_same_tokens_and_hashes(request, tmp_path, monkeypatch, tokenizer, keys):
    text = "<|bos|>" if tokenizer == "bytes" else "<|endoftext|>"
    text += "\n".join(sentences(100))
    jsonl(tmp_path / "data/a.jsonl", ["before", text, "after"])
    (tmp_path / "data/b.txt").write_bytes(text.replace("\n", "\r\n").encode())
    keys = keys | {
        "files": tmp_path / "data",
        "tokenizer": request.getfixturevalue("gpt2") if tokenizer == "gpt2" else "bytes",
    }
    whole = train(**keys, cache_dir=tmp_path / "other")
    monkeypatch.setattr(text_encoder, "_LONG", 100)
    monkeypatch.setattr(text_reader, "LONG_TEXT_BYTES", 100)
    streamed = train(**keys)
    assert [each.tolist() for each in streamed] == [each.tolist() for each in whole]
    assert (streamed.fingerprint, streamed.bytes_per_token) == (whole.fingerprint, whole.bytes_per_token)
    for name in ("hashes.npy", "origins.npy"):
        saved = [
            {path.read_bytes() for path in (tmp_path / cache).glob(f"shards/*/{name}")} for cache in ("cache", "other")
        ]
        assert saved[0] == saved[1]


@pytest.mark.parametrize("size", [256, 257, 65_536, 65_537])
def test_the_largest_id_survives(tmp_path, size):
    tokenizer = word_tokenizer(tmp_path / "t.json", [f"w{n}" for n in range(size - 1)], ["<end>"])
    keys = recipe(tokenizer, records=[f"w1 w{size - 2}"], eos="<end>", shuffle=False, seq_len=2, batch_size=1)
    assert tl.Loader(keys, tensors="numpy")[0]["targets"].tolist() == [[size - 2, size - 1]]


def test_an_eos_inside_a_document_is_no_boundary(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", ["?", "a", "end"])
    keys = recipe(tokenizer, records=["a end a", "a"], eos=2, layout="pack", seq_len=4, batch_size=1, shuffle=False)
    batch = tl.Loader(keys, tensors="numpy")[0]
    assert batch["input_ids"].tolist() == [[1, 2, 1, 1]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0]]
