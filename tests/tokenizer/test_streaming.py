import functools
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from tokenloom.tokenizer import base, cuts, patterns

ADDED = [
    {"content": "<m>", "special": True, "lstrip": True},
    {"content": "<r>", "rstrip": True},
    {"content": "the is"},
]


@pytest.fixture(autouse=True)
def cut_everywhere(monkeypatch):
    monkeypatch.setattr(base, "pieces", functools.partial(cuts.pieces, piece=1, batch=500))


@pytest.fixture
def streamed(texts):
    """Checks that a stream gives the ids of the whole, and returns the number of its parts."""

    def check(tokenizer):
        rng = random.Random(1)
        extras = ["<m>", "a <m>", "<r> a", "the is", *list(tokenizer.control_tokens)[:3]]
        text = "".join(part[:60] + (rng.choice(extras) if rng.random() < 0.1 else "") for part in texts)
        chunks = [text[start : start + 37] for start in range(0, len(text), 37)]
        for parse_special in (False, True):
            parts = list(tokenizer.encode_stream(chunks, parse_special))
            assert np.concatenate(parts).tolist() == tokenizer.encode(text, parse_special).tolist()
        return len(parts)

    return check


@pytest.mark.parametrize("splits", [(), *sorted(patterns.SPLITS)], ids=lambda splits: str(len("".join(splits))))
def test_byte_level_tokenizers_stream(tiny, from_json, streamed, splits):
    assert streamed(from_json(tiny(*splits, added=ADDED, normalizer={"type": "NFC"}))) > 10


@pytest.mark.parametrize("name", ["google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"])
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
        ({"split_by_whitespace": False}, False),
        ({"model_type": "unigram"}, False),
    ],
)
def test_sentencepiece_streams_where_no_piece_spans_words(train_sentencepiece, loaded, streamed, settings, cuttable):
    assert (streamed(loaded(train_sentencepiece(**settings))) > 1) == cuttable


@pytest.mark.parametrize("spanning", [False, True])
@pytest.mark.parametrize("style", ["llama 2", "mistral", "gemma"])
def test_merging_over_the_whole_text_streams_unless_a_token_spans_words(loaded, prose, streamed, style, spanning):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=not spanning)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>", "<s>"], show_progress=False)
    tokenizer.train_from_iterator(prose.splitlines(), trainer)
    mark = normalizers.Replace(" ", "▁")
    tokenizer.normalizer, tokenizer.pre_tokenizer = {
        "llama 2": (normalizers.Sequence([normalizers.Prepend("▁"), mark]), None),
        "mistral": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
        "gemma": (mark, pre_tokenizers.Split(" ", "merged_with_previous")),
    }[style]
    assert (streamed(loaded(tokenizer)) == 1) == spanning


def test_an_unknown_pattern_is_never_cut(tiny, from_json, streamed):
    assert streamed(from_json(tiny(r"[^.]+|\."))) == 1


@pytest.mark.parametrize("line", ["some words ", "word\r\n", "你好。\n"])
def test_an_endless_text_yields_bounded_parts(tiny, from_json, line):
    stream = from_json(tiny()).encode_stream(iter(lambda: line, None))
    assert all(0 < len(next(stream)) < 2000 for _ in range(5))
