import random

import numpy as np
import pytest
import tokenizers
from corpora import jsonl
from tokenizers import normalizers, pre_tokenizers

from tokenloom import TokenloomError, prepare
from tokenloom.kinds.text import encoder as text_kind
from tokenloom.read import text as text_files
from tokenloom.tokenizer import base, cuts, patterns, reference_engine

pytestmark = pytest.mark.slow_except(1)

ADDED = [
    {"content": "<m>", "special": True, "lstrip": True},
    {"content": "<r>", "rstrip": True},
    {"content": "the is"},
]
HUB = ["google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2", "FacebookAI/xlm-roberta-base"]
LINES = {
    "Arabic": "ذَهَبَ الوَلَدُ إِلَى المَدْرَسَةِ ",
    "Hebrew": "הילד הלך לבית הספר ",
    "Greek": "Το παιδί πήγε στο σχολείο ",
    "Hindi": "बच्चे किताबें पढ़ते हैं ",
    "Korean": "아이가 학교에 갔다 ",
    "Amharic": "ልጁ፡ወደ፡ቤት፡ሄደ።\n",
    "Thai": "เด็กไปโรงเรียนทุกวันนี้\n",
    "Chinese": "孩子去了学校，很高兴。\r\n",
    "Adlam": "𞤀𞤣𞤤𞤢𞤥 𞤆𞤵𞤤𞤢𞤪 ",
    "emoji": "🙂🙃 ",
    "numbers": "1.5\t2.25\t",
}
# What normalizers delete, join, reorder or turn into a space.
UNSTABLE = "\u0600\u200b\u200d\ufeff\x00\x85\u3000\u0338=¨ΣİﷺＡ\u1100\u1161\u11a8\u064e\u093c・ア，€"


@pytest.fixture(autouse=True)
def cut_everywhere(monkeypatch):
    monkeypatch.setattr(cuts, "_PIECE_CHARACTERS", 1)
    monkeypatch.setattr(cuts, "_BATCH_CHARACTERS", 500)
    monkeypatch.setattr(reference_engine, "_CHARACTERS_AT_ONCE", 1 << 30)  # so that `encode` takes a text whole


@pytest.fixture
def streamed(texts):
    """Checks that a stream gives the ids of the whole, and returns the number of its parts."""

    def check(tokenizer):
        rng = random.Random(1)
        extras = ["<m>", "a <m>", "<r> a", "the is", *list(tokenizer.control_tokens)[:3]]
        text = "".join(part[:60] + (rng.choice(extras) if rng.random() < 0.1 else "") for part in texts)
        text += "".join(rng.choices("".join(LINES.values()) + 4 * (UNSTABLE + "as1!' \n"), k=3000))
        chunks = [text[start : start + 37] for start in range(0, len(text), 37)]
        for parse_special in (False, True):
            parts = list(tokenizer.encode_stream(chunks, parse_special))
            assert np.concatenate(parts).tolist() == tokenizer.encode(text, parse_special).tolist()
        return len(parts)

    return check


@pytest.mark.parametrize("splits", [(), *sorted(patterns.SPLITS)], ids=lambda splits: str(len("".join(splits))))
def test_byte_level_tokenizers_stream(tiny, from_json, streamed, splits):
    assert streamed(from_json(tiny(*splits, added=ADDED, normalizer={"type": "NFC"}))) > 10


@pytest.mark.parametrize("name", HUB[:2])
def test_tokenizers_that_split_at_spaces_stream(hub, loaded, streamed, name):
    assert streamed(loaded(hub(name))) > 3


def test_bytes_stream(loaded, streamed):
    assert streamed(loaded("bytes")) > 10


@pytest.mark.parametrize("pattern", ["R50K", "CL100K"])
def test_tiktoken_streams(tiny, make_tiktoken, loaded, streamed, pattern):
    assert streamed(loaded(make_tiktoken(tiny(), getattr(patterns, pattern)))) > 10


@pytest.mark.parametrize(
    ("settings", "cuttable"),
    [
        ({}, True),
        ({"add_dummy_prefix": False, "remove_extra_whitespaces": False}, True),
        ({"split_by_whitespace": False}, True),
        ({"treat_whitespace_as_suffix": True}, True),
        ({"byte_fallback": False}, True),
        ({"model_type": "unigram"}, False),
    ],
)
def test_sentencepiece_streams_unless_it_is_unigram(train_sentencepiece, loaded, streamed, settings, cuttable):
    assert (streamed(loaded(train_sentencepiece(**settings))) > 1) == cuttable


def merging_tokenizer(style, prose, spanning=False):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=not spanning)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, special_tokens=["<unk>", "<s>"], show_progress=False)
    tokenizer.train_from_iterator([*prose.splitlines(), *100 * "".join(LINES.values()).split()], trainer)
    mark = normalizers.Replace(" ", "▁")
    tokenizer.normalizer, tokenizer.pre_tokenizer = {
        "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), mark]), None),
        "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        "gemma": (mark, pre_tokenizers.Split(" ", "merged_with_previous")),
    }[style]
    return tokenizer


@pytest.mark.parametrize("spanning", [False, True])
@pytest.mark.parametrize("style", ["llama 2", "mistral", "gemma"])
def test_merging_over_the_whole_text_streams_even_if_tokens_span_words(loaded, prose, streamed, style, spanning):
    assert streamed(loaded(merging_tokenizer(style, prose, spanning))) > 10


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("first", ["Whitespace", "WhitespaceSplit", "Punctuation", "Metaspace", "ByteLevel"])
def test_any_steps_may_follow_one_that_splits_words(loaded, prose, streamed, first, normalized):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.BertNormalizer()])
    later = [pre_tokenizers.Split(tokenizers.Regex(".{1,3}"), "isolated"), pre_tokenizers.Metaspace("_", "first")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([getattr(pre_tokenizers, first)(), *later])
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"], show_progress=False)
    tokenizer.train_from_iterator(prose.splitlines(), trainer)
    tokenizer.add_tokens([tokenizers.AddedToken("a!", normalized=normalized)])
    assert streamed(loaded(tokenizer)) > 10


@pytest.mark.parametrize("family", [*HUB, "byte-level", "llama 2", "sentencepiece"])
def test_every_script_is_cut(hub, loaded, from_json, tiny, prose, train_sentencepiece, monkeypatch, family):
    monkeypatch.setattr(base, "MOST_UNCUT_BYTES", 400)
    tokenizer = {
        "byte-level": lambda: from_json(tiny(patterns.O200K, normalizer={"type": "NFC"})),
        "llama 2": lambda: loaded(merging_tokenizer(family, prose)),
        "sentencepiece": lambda: loaded(train_sentencepiece()),
    }.get(family, lambda: loaded(hub(family)))()
    for script, line in LINES.items():
        parts = list(tokenizer.encode_stream([line * 200]))
        assert len(parts) > 1, script
        assert np.concatenate(parts).tolist() == tokenizer.encode(line * 200).tolist(), script


def test_the_reference_takes_long_texts_in_pieces(hub, loaded, texts, rows, monkeypatch):
    tokenizer = loaded(hub(HUB[1]))
    mixed = [*texts[:100], *(line * 100 for line in LINES.values()), " " * 500, "a" * 500, "", "the end"]
    expected = rows(*tokenizer.encode_batch(mixed))
    monkeypatch.setattr(reference_engine, "_CHARACTERS_AT_ONCE", 300)
    calls = []
    whole = tokenizer._reference._encode_at_once
    monkeypatch.setattr(tokenizer._reference, "_encode_at_once", lambda *given: calls.append(given[0]) or whole(*given))
    assert rows(*tokenizer.encode_batch(mixed)) == expected
    assert max(len("".join(call)) for call in calls) < 900


def test_an_unknown_pattern_is_never_cut(tiny, from_json, streamed):
    assert streamed(from_json(tiny(r"[^.]+|\."))) == 1


@pytest.mark.parametrize("line", ["some words ", "word\r\n", "你好。\n", "你好。", "हैं।\n", '{"a":1},', "0f3a"])
def test_an_endless_text_yields_bounded_parts(tiny, from_json, line):
    stream = from_json(tiny()).encode_stream(iter(lambda: line, None))
    assert all(0 < len(next(stream)) < 2000 for _ in range(5))


@pytest.mark.parametrize(("splits", "cause"), [((), "near 'ACGT"), ((r"[^.]+|\.",), "no known place to cut")])
def test_an_endless_text_with_no_place_to_cut_is_refused(tiny, from_json, monkeypatch, splits, cause):
    monkeypatch.setattr(base, "MOST_UNCUT_BYTES", 1 << 20)
    with pytest.raises(TokenloomError, match=f"limit of 1 MB.*{cause}.*shorter records"):
        next(from_json(tiny(*splits)).encode_stream(iter(lambda: "ACGT" * 1000, None)))


@pytest.mark.parametrize("place", ["a.txt", "a.jsonl:2"])
def test_the_refusal_names_the_record_and_its_remedy_works(tiny, tmp_path, monkeypatch, place):
    monkeypatch.setattr(base, "MOST_UNCUT_BYTES", 1000)
    monkeypatch.setattr(text_kind, "_LONG", 1000)
    monkeypatch.setattr(text_files, "LONG_TEXT_BYTES", 1000)
    (tmp_path / "bare.json").write_text(tiny())
    source = {"files": str(tmp_path / place.partition(":")[0]), "bos": False, "eos": False, "on_error": "skip"}

    def prepared(text):
        (tmp_path / "a.txt").write_text(text)
        jsonl(tmp_path / "a.jsonl", ["C", text])
        return prepare({"tokenizer": str(tmp_path / "bare.json"), "sources": {"a": source}})["a"]["train"]

    with pytest.raises(TokenloomError, match=f"{place}: the text runs past the limit.*line breaks"):
        prepared("CGT" * 1000)
    assert prepared("CGT\n" * 1000).num_tokens == 4000 + (place != "a.txt")
