"""WordPiece and Unigram, encoded word by word through a cache, give the ids of `tokenizers` for the whole text."""

import base64
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from tokenloom.errors import TokenloomWarning
from tokenloom.tokenizer import word_engine, word_rules

BERT = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True, "lowercase": True}
CASED = BERT | {"lowercase": False, "handle_chinese_chars": False, "clean_text": False}
MAP = {"type": "Precompiled"}
COLLAPSE = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " "}
STRIP = {"type": "Strip", "strip_left": False, "strip_right": True}
QUOTES = {"type": "Replace", "pattern": {"String": "``"}, "content": '"'}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
STEPS = {
    "bert": ([BERT], ["BertPreTokenizer"]),
    "t5": ([MAP], ["WhitespaceSplit", METASPACE]),
    "cased bert": ([CASED], ["BertPreTokenizer"]),
    "composing bert": (["NFC", BERT], ["BertPreTokenizer"]),
    "no normalizer": ([], ["Whitespace", {"type": "Digits", "individual_digits": True}]),
    "albert": ([QUOTES, "NFKD", "StripAccents", "Lowercase", MAP, COLLAPSE], ["WhitespaceSplit", METASPACE]),
    "flan": ([MAP, COLLAPSE], [METASPACE]),
    "converted": ([MAP, STRIP, COLLAPSE | {"content": "▁"}], [METASPACE | {"prepend_scheme": "first"}]),
    "no prefix": (["NFKC"], [METASPACE | {"prepend_scheme": "never"}]),
}
PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
ADDED = [
    *({"content": content, "special": True} for content in ("[SEP]", "</s>")),
    *({"content": content} for content in ("a.b", "a.b=", "中文", "x y")),
    {"content": "<l>", "lstrip": True, "special": True},
    {"content": "<r>", "rstrip": True},
    {"content": "Zw", "single_word": True},
]
# Marks, characters that join a space or become one, those that normalizers remove, and unknown ones.
PARTS = [
    *"abAB1.=`'    \n\r\t▁é中文😀Σİ¨ﬁ\u0301\u0344\u0338\u0600\u200d\xa0\u3000\x85\x0b\x00\x01\ufffd\ufeffｶﾞ",
    *("the", "  ", "\r\n", "``", "a" * 70, *(token["content"] for token in ADDED)),
]
LETTERS = [*'ab1.="▁éeAB中σ≠\u0301\u0308\n']


def character_map(model):
    content = sentencepiece_model_pb2.ModelProto.FromString(model.serialized_model_proto())
    return base64.b64encode(content.normalizer_spec.precompiled_charsmap).decode()


@pytest.fixture(scope="module")
def write(train_sentencepiece):
    """Makes a tokenizer.json in which any two letters are a token, so that a wrong cut shows."""
    usual_map = character_map(train_sentencepiece(model_type="char", byte_fallback=False))

    def make(normalizers, splits, added=(), charsmap=usual_map):
        normalizers, splits = ([{"type": s} if type(s) is str else s for s in part] for part in (normalizers, splits))
        normalizers = [step | {"precompiled_charsmap": charsmap} if step == MAP else step for step in normalizers]
        pieces = ["<unk>", *LETTERS, *(a + b for a in LETTERS for b in LETTERS)]
        if any(step["type"] == "Metaspace" for step in splits):
            model = {"type": "Unigram", "unk_id": 0, "vocab": [[p, -1 - n % 7 / 10] for n, p in enumerate(pieces)]}
        else:
            pieces += ["##" + piece for piece in pieces[1:]]
            model = {"type": "WordPiece", "unk_token": "<unk>", "continuing_subword_prefix": "##"}
            model |= {"max_input_chars_per_word": 100, "vocab": {piece: n for n, piece in enumerate(pieces)}}
        file = {
            "version": "1.0",
            "added_tokens": [{"id": n, **PLAIN, **token} for n, token in enumerate(added, len(pieces))],
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
            "model": model,
        }
        return json.dumps(file)

    return make


def jumbles(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(PARTS, k=rng.randrange(10))) for _ in range(count)]


def reference(content, texts, parse_special=False):
    tokenizer = tokenizers.Tokenizer.from_str(content)
    tokenizer.encode_special_tokens = not parse_special
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.slow_except(2)
def test_every_pipeline_gives_the_reference_ids(write, from_json, rows, name):
    content = write(*STEPS[name], ADDED)
    tokenizer = from_json(content)
    batch = [*jumbles(1500), "a \u0344\u0301", "a\u0600 b", "=\u0338", "中" * 3000, " " * 300, ""]
    for parse_special in (False, True):
        expected = reference(content, batch, parse_special)
        assert rows(*tokenizer.encode_batch(batch[::2], parse_special)) == expected[::2]
        assert rows(*tokenizer.encode_batch(batch, parse_special)) == expected  # half of it from the cache
    assert rows(*tokenizer.encode_batch([])) == []
    assert (tokenizer.engine, tokenizer.engine_note) == ("tokenloom", "")


def test_a_token_that_is_matched_after_normalizing_is_not_cut(write, from_json, rows):
    content = write(*STEPS["bert"], [{"content": "b.a", "normalized": True}])
    tokenizer = from_json(content)
    batch = ["B.A", "a b\x00.a", *jumbles(300)]
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == "tokenloom"


@pytest.mark.parametrize(
    ("normalizers", "splits", "added"),
    [
        ([], [METASPACE | {"split": False}], []),
        ([], ["WhitespaceSplit", METASPACE | {"prepend_scheme": "first"}], []),
        ([], [], []),
        ([{"type": "Prepend", "prepend": "a"}], ["WhitespaceSplit"], []),
        ([QUOTES | {"pattern": {"String": "a b"}}], ["WhitespaceSplit"], []),
        ([COLLAPSE | {"content": "▁"}], ["WhitespaceSplit"], []),
        ([STRIP | {"strip_left": True}], [METASPACE], []),
        ([BERT], ["BertPreTokenizer"], [{"content": "a b", "normalized": True}]),
    ],
)
def test_other_pipelines_stay_on_the_reference(write, from_json, rows, normalizers, splits, added):
    content = write(normalizers, splits, added)
    tokenizer = from_json(content)
    batch = ["a b  a", "A\tB"]
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == "tokenizers"
    assert tokenizer.engine_note


@pytest.mark.parametrize("rule", ["20\t61", "20 301\t61", "A\t61", "600\t61", "62\t20"])
def test_a_character_map_that_moves_word_edges_stays_on_the_reference(
    write, train_sentencepiece, from_json, tmp_path, rule
):
    (tmp_path / "rules.tsv").write_text(rule + "\n")
    model = train_sentencepiece(model_type="char", byte_fallback=False, normalization_rule_tsv=tmp_path / "rules.tsv")
    assert "normalizer" in from_json(write(*STEPS["t5"], charsmap=character_map(model))).engine_note


@pytest.mark.parametrize(("limit", "size"), [("_MOST_WORDS", 40), ("_MOST_LETTERS", 200), ("_MOST_IDS", 100)])
def test_threads_share_a_cache_that_keeps_filling_up(write, from_json, rows, monkeypatch, limit, size):
    monkeypatch.setattr(word_engine, limit, size)
    monkeypatch.setattr(word_engine, "_CHARACTERS_AT_ONCE", 150)
    content = write(*STEPS["t5"])
    tokenizer = from_json(content)
    batches = [jumbles(60, seed % 3) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: rows(*tokenizer.encode_batch(batch)), batches))
    assert results == [reference(content, batch) for batch in batches]
    assert tokenizer.engine == "tokenloom"


def test_the_reference_sees_each_short_word_once_and_no_plain_one(write, from_json, monkeypatch):
    tokenizer = from_json(write(*STEPS["bert"]))
    tokenizer.encode("starts the engine")
    seen = []
    encode = tokenizer._reference.encode_batch
    monkeypatch.setattr(tokenizer._reference, "encode_batch", lambda words, _: encode(seen.extend(words) or words, _))
    long = "é" * 100
    tokenizer.encode_batch([f"Bé%  ab\nBé {long}", "ab文文"])
    tokenizer.encode_batch([f"Bé% éé {long}"])
    assert seen == ["Bé", "%", long, "文", "éé", long]


@pytest.mark.parametrize("seed", range(8))
def test_plain_words_get_the_reference_ids_where_rounding_decides_ties(write, from_json, rows, seed):
    rng = random.Random(seed)
    content = json.loads(write(*STEPS[("t5", "flan", "bert", "cased bert")[seed % 4]]))
    pieces = [*"ab", *("".join(rng.choices("aaab", k=rng.randrange(2, 7))) for _ in range(40))]
    if content["model"]["type"] == "Unigram":
        pieces += ["▁", " a", "dd", "<0x63>", *("▁" + piece for piece in pieces[::3])]
        content["model"]["byte_fallback"] = seed == 4
        content["model"]["vocab"][1:] = [[piece, -3 - rng.random() * 9] for piece in dict.fromkeys(pieces)]
    else:
        pieces = dict.fromkeys(["<unk>", *pieces[seed // 4 :], *("##" + piece for piece in pieces[::2])])
        content["model"] |= {"vocab": {piece: n for n, piece in enumerate(pieces)}, "max_input_chars_per_word": 30}
    content = json.dumps(content)
    batch = ["".join(rng.choices("aaaaaaaaabbA cd", k=rng.randrange(50))) for _ in range(300)]
    batch += [" " + "a" * size for size in (*range(60), 255, 256, 257)]
    tokenizer = from_json(content)
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == "tokenloom"


def test_a_lone_surrogate_is_refused(write, from_json):
    with pytest.raises(UnicodeEncodeError):
        from_json(write(*STEPS["bert"])).encode_batch(["fine", "a\ud800"])


def test_a_wrong_cut_is_caught_by_the_comparison(write, from_json, monkeypatch):
    monkeypatch.setattr(word_rules, "_PUNCTUATION", list(b"1"))
    content = write(*STEPS["bert"])
    tokenizer = from_json(content)
    monkeypatch.setattr("tokenloom.tokenizer.fast._PROBES", ["a1b"])
    with pytest.warns(TokenloomWarning, match="other ids than the reference"):
        assert [tokenizer.encode("a1b").tolist()] == reference(content, ["a1b"])
    assert tokenizer.engine == "tokenizers"
