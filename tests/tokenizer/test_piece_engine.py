"""SentencePiece-style BPE on tokenloom's own engine gives the ids of `tokenizers`."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from tokenloom.errors import TokenloomWarning
from tokenloom.tokenizer import piece_engine

MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
METASPACE = {"type": "Metaspace", "replacement": "▁"}
SPELLINGS = {
    "llama 2": {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK]}},
    "gemma": {"normalizer": MARK},
    "gemma 3": {"normalizer": MARK, "pre_tokenizer": SPLIT},
    "old metaspace": {"pre_tokenizer": METASPACE | {"add_prefix_space": True}},
    **{
        f"metaspace {scheme} {split}": {"pre_tokenizer": METASPACE | {"prepend_scheme": scheme, "split": split}}
        for scheme in ("first", "always", "never")
        for split in (False, True)
    },
}
PLAIN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
ADDED = [
    *({"content": content, "special": True} for content in ("<s>", "</s>", "[é]")),
    *({"content": content} for content in ("\n\n", "\n\n\n", "▁▁", "s>a", "<s", "x y")),
    {"content": "<n>", "normalized": True},
    {"content": "<l>", "lstrip": True, "special": True},
    {"content": "<r>", "rstrip": True},
    {"content": "Zw", "single_word": True},
]
PARTS = [*"ab  ▁\n\t\0é中🙂▂\U0010ffff<>", "the", " of", "    ", "<0x41>", *(token["content"] for token in ADDED)]


def reference(content, texts, parse_special=False):
    tokenizer = tokenizers.Tokenizer.from_str(content)
    tokenizer.encode_special_tokens = not parse_special
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def write(tokens, merges, spelling="llama 2", added=(), **settings):
    tokens = dict.fromkeys(["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *tokens])
    vocab = {token: index for index, token in enumerate(tokens)}
    ids = dict(vocab)
    entries = [{"id": ids.setdefault(token["content"], len(ids)), **PLAIN, **token} for token in added]
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True, "unk_token": "<unk>"} | settings
    return json.dumps({"version": "1.0", "added_tokens": entries, "model": model, **SPELLINGS[spelling]})


@pytest.fixture(scope="module")
def trained(prose):
    """Tokens and merges, of which some span words and some are runs of spaces."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=False)
    lines = [*prose.splitlines(), *["é中 中é🙂 é"] * 50]
    tokenizer.train_from_iterator(lines, tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), model["merges"]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.slow_except(2)
def test_every_spelling_gives_the_reference_ids(trained, from_json, rows, texts, spelling):
    rng = random.Random(1)
    jumbles = ["".join(rng.choices(PARTS, k=rng.randrange(9))) for _ in range(2000)]
    runs = [part * count for part in (" ", "▁", "\0", "e", "中", "=", "in") for count in (*range(34), 3000)]
    batch = [*texts, *jumbles, *runs, ""]
    content = write(*trained, spelling, ADDED)
    tokenizer = from_json(content)
    for parse_special in (False, True):
        assert rows(*tokenizer.encode_batch(batch, parse_special)) == reference(content, batch, parse_special)
    assert rows(*tokenizer.encode_batch([])) == []
    assert (tokenizer.engine, tokenizer.engine_note) == ("tokenloom", "")


@pytest.mark.parametrize("seed", range(12))
def test_merges_in_any_order_and_repeated_give_the_reference_ids(from_json, rows, seed):
    rng = random.Random(seed)
    tokens, merges = [*"ab▁é"], []
    for _ in range(seed * 8):
        merges.append(rng.choices(tokens[:14], k=2))
        tokens.append("".join(merges[-1]))
    rng.shuffle(merges)
    content = write(tokens, [" ".join(pair) for pair in merges] if seed % 2 else merges)
    batch = ["".join(rng.choices("aaabb é中", k=rng.randrange(60))) for _ in range(300)]
    tokenizer = from_json(content)
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == "tokenloom"


def test_a_byte_needs_no_token_if_its_character_has_one(from_json, rows):
    content = write(["▁"], []).replace("<0x09>", "\\t")
    tokenizer = from_json(content)
    assert rows(*tokenizer.encode_batch(["a\t b"])) == reference(content, ["a\t b"])
    assert tokenizer.engine == "tokenloom"


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(write("▁a", [], byte_fallback=False), id="no byte fallback"),
        pytest.param(write("▁a", []).replace("<0xC3>", "other"), id="a missing byte"),
        pytest.param(write(["▁", "<0xA9>▁"], [["<0xA9>", "▁"]]), id="a merged byte"),
        pytest.param(write(["▁", "a", "▁a"], [], ignore_merges=True), id="ignore_merges"),
        pytest.param(write("▁a", [], added=[{"content": "é▁a", "normalized": True}]), id="a hidden added token"),
    ],
)
def test_other_configurations_stay_on_the_reference(from_json, rows, content):
    tokenizer, batch = from_json(content), ["a", "a é a"]
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == "tokenizers"
    assert tokenizer.engine_note


def test_threads_share_a_tokenizer_and_large_calls_go_in_blocks(trained, from_json, rows, texts, monkeypatch):
    monkeypatch.setattr(piece_engine, "_CHARACTERS_AT_ONCE", 500)
    content = write(*trained)
    tokenizer = from_json(content)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: rows(*tokenizer.encode_batch(texts)), range(8)))
    assert results == [reference(content, texts)] * 8


def test_a_lone_surrogate_is_refused(trained, from_json):
    with pytest.raises(UnicodeEncodeError):
        from_json(write(*trained)).encode_batch(["fine", "a\ud800"])


def test_a_fault_is_caught_by_the_comparison(trained, from_json, monkeypatch):
    joins = piece_engine._joins
    monkeypatch.setattr(piece_engine, "_joins", lambda _, spacing: joins({}, spacing))
    content = write(*trained)
    tokenizer = from_json(content)
    with pytest.warns(TokenloomWarning, match="other ids than the reference"):
        assert [tokenizer.encode("the value").tolist()] == reference(content, ["the value"])
    assert tokenizer.engine == "tokenizers"
