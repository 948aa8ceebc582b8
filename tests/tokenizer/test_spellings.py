"""The words that a tokenizer's spellings give are those of the text that it encoded."""

import numpy as np
import pytest
import tokenizers
from chat_reference import STYLES, _trained
from tokenizers import models, pre_tokenizers, trainers

from tokenloom.tokenizer import patterns
from tokenloom.words import words_of_texts
from tokenloom.words.hashed import WordHasher

WORLD = ["Don't pay $1,000.50 for naïve \\frac{1}{2}!", "Съешь ещё булок", "你好，世界", "नमस्ते दुनिया", "مرحبا بالعالم"]


def assert_same_words(tokenizer, texts):
    ids, offsets = tokenizer.encode_batch(texts)
    spans = np.column_stack([offsets[:-1], offsets[1:]])
    spellings = tokenizer.spellings()
    found = WordHasher(spellings).of_documents(ids, spans, np.ones(len(texts), int))
    expected = words_of_texts(texts)
    assert found.edges.tolist() == expected.edges.tolist()
    assert found.hashes.tolist() == expected.hashes.tolist()
    assert {spellings[index] for index in tokenizer.control_tokens.values()} <= {b" "}


@pytest.mark.parametrize("family", ["bytes", "sentencepiece", "tiktoken", *STYLES])
def test_tokenizers_that_lose_nothing(family, texts, loaded, tiny, train_sentencepiece, make_tiktoken):
    make = {
        "bytes": lambda: "bytes",
        "sentencepiece": lambda: train_sentencepiece(normalization_rule_name="identity"),
        "tiktoken": lambda: make_tiktoken(tiny(), patterns.O200K),
    }
    spec = make[family]() if family in make else tokenizers.Tokenizer.from_str(_trained(family))
    assert_same_words(loaded(spec), texts + WORLD)


@pytest.mark.parametrize(
    ("model", "trainer"),
    [
        (models.WordPiece(), trainers.WordPieceTrainer(vocab_size=150, special_tokens=["[UNK]"], show_progress=False)),
        (models.BPE(), trainers.BpeTrainer(vocab_size=150, end_of_word_suffix="</w>", show_progress=False)),
        (models.WordLevel(), trainers.WordLevelTrainer(show_progress=False)),
    ],
)
def test_tokenizers_that_mark_words_and_drop_spaces(model, trainer, prose, loaded):
    texts = prose.split("\n\n")[:20] + WORLD
    engine = tokenizers.Tokenizer(model)
    engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    engine.train_from_iterator(texts, trainer)
    assert_same_words(loaded(engine), texts)


@pytest.mark.parametrize("name", ["gpt2", "google-bert/bert-base-multilingual-cased"])
def test_published_tokenizers(name, hub, loaded, prose):
    assert_same_words(loaded(hub(name)), [text for text in prose.split("\n\n")[:30] if text.isascii()] + WORLD)
