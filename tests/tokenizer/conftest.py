import io
import json
import random
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers

from tokenloom.tokenizer import base, define, fast, load

PROSE = "\n".join(topics[name] for name in sorted(topics))[:60_000]
AWKWARD = [*"aAZs19!.'/ \n\r\t_é中あЖ\u0301\u0958\xa0\u2003\x1c\x04²🙂▁ſ\u180e", "'ll", "  ", "the", " is ", "\r\n"]


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    """No test meets a tokenizer that another has loaded, and the fast engine starts at once."""
    monkeypatch.setattr(base, "_loaded", {})
    monkeypatch.setattr(fast, "WORTH_BUILDING", 0)


@pytest.fixture(scope="session")
def prose():
    return PROSE


@pytest.fixture(scope="session")
def texts():
    """Real paragraphs, and seeded jumbles of the characters on which tokenizers disagree."""
    rng = random.Random(0)
    return PROSE.split("\n\n")[:80] + ["".join(rng.choices(AWKWARD, k=rng.randrange(16))) for _ in range(600)]


@pytest.fixture(scope="session")
def loaded():
    return lambda spec: load(define(spec, Path.cwd()))


@pytest.fixture(scope="session")
def rows():
    """What `encode_batch` returns, as lists."""
    return lambda ids, offsets: [ids[offsets[i] : offsets[i + 1]].tolist() for i in range(len(offsets) - 1)]


@pytest.fixture(scope="session")
def tiny():
    """Makes a byte-level tokenizer.json whose merges join common characters to any byte, so a wrong split shows."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = list(dict.fromkeys(pair for a in "as1!ĠĊ'A" for b in alphabet for pair in ((a, b), (b, a))))
    vocab = {token: index for index, token in enumerate(alphabet + [a + b for a, b in merges])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)

    def make(*splits, added=(), **changes):
        steps = [
            {"type": "Split", "pattern": {"Regex": split}, "behavior": "Isolated", "invert": False} for split in splits
        ]
        steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": not splits})
        file = {
            "version": "1.0",
            "added_tokens": [{"id": len(vocab) + place, **flags, **token} for place, token in enumerate(added)],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
            "decoder": steps[-1],
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
        return json.dumps(file | changes)

    return make


@pytest.fixture
def from_json(tmp_path, loaded):
    def read(content):
        (tmp_path / "bare.json").write_text(content)
        return loaded(tmp_path / "bare.json")

    return read


@pytest.fixture(scope="session")
def train_sentencepiece():
    import sentencepiece

    def train(**settings):
        model = io.BytesIO()
        settings = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2} | settings
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(PROSE.splitlines()), model_writer=model, num_threads=1, **settings
        )
        return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())

    return train


@pytest.fixture(scope="session")
def make_tiktoken():
    """Makes an encoding from the vocabulary of a byte-level tokenizer.json."""
    import tiktoken

    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    byte_of = {chr(byte): byte for byte in shown}
    byte_of |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(shown)))}

    def make(content, pattern):
        vocab = json.loads(content)["model"]["vocab"]
        ranks = {bytes(map(byte_of.get, token)): rank for token, rank in vocab.items() if token != "<|endoftext|>"}
        return tiktoken.Encoding(
            "mine", pat_str=pattern, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": len(ranks)}
        )

    return make
