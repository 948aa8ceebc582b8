"""Short texts that are tokenized as one get the ids that each has alone."""

import random

import pytest
import tokenizers
from corpora import train

from tokenloom.kinds.text.joined import encode_joined, join_short
from tokenloom.read.columns import column_of
from tokenloom.tokenizer import define, fast, load

PARTS = ["a", "l", "we", "'", "'s", "x'll", " ", "  ", "\n", "\r", "\t", "\xa0", "1", ".", "é", "\u0301", "布", "\0"]
EOS = "<|endoftext|>"


def short_texts(count):
    rng = random.Random(0)
    texts = ("".join(rng.choices(PARTS, k=rng.randrange(1, 6))) for _ in range(count))
    return [text for text in texts if "\n'll" not in text]


def saved(folder, normalizer=None, added=(), **split):
    """A byte-level BPE that has learned nearly every word of the texts, so that any other split shows in the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(**{"add_prefix_space": False} | split)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=[EOS], show_progress=False)
    tokenizer.train_from_iterator(short_texts(1000), trainer)
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    return load(define("tokenizer.json", folder))


@pytest.mark.parametrize("worth_building", [1 << 60, 0])
def test_joined_texts_get_their_own_ids_on_each_engine(tmp_path, monkeypatch, worth_building):
    monkeypatch.setattr("tokenloom.tokenizer.base._loaded", {})
    monkeypatch.setattr(fast, "WORTH_BUILDING", worth_building)
    tokenizer = saved(tmp_path)
    texts = short_texts(5000)
    joined = join_short(column_of([{"text": text} for text in texts], "text"), tokenizer)
    ids, offsets = encode_joined(joined, len(texts), tokenizer)
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode_batch(texts)
    assert [ids[offsets[at] : offsets[at + 1]].tolist() for at in range(len(texts))] == [one.ids for one in expected]
    assert tokenizer.engine == "fastokens"


@pytest.mark.parametrize(
    "keys",
    [
        {"add_prefix_space": True},
        {"use_regex": False},
        {"normalizer": tokenizers.normalizers.NFC()},
        {"added": [" \n"]},
    ],
)
def test_a_tokenizer_that_could_read_across_a_separator_has_none(tmp_path, keys):
    assert saved(tmp_path, **keys).separator is None


@pytest.mark.parametrize("odd", ["we\n'll see", f"an {EOS} inside"])
def test_a_text_with_the_separator_or_a_control_string_is_stored_and_counted(tmp_path, odd):
    tokenizer = saved(tmp_path)
    texts = [*short_texts(400), odd, "last"]
    store = train(tokenizer=str(tmp_path / "tokenizer.json"), records=texts)
    assert [ids.tolist() for ids in store] == [[*tokenizer.encode(text).tolist(), tokenizer.eos_id] for text in texts]
    assert store.counts.get("with control strings kept as text", 0) == (EOS in odd)
