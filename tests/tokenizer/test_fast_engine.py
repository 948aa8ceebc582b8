"""Each known fault of fastokens is shown on the bare engine first, so a release that mends one is noticed."""

import json
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import fastokens
import pytest
import tokenizers

from tokenloom.errors import TokenloomWarning
from tokenloom.tokenizer import fast, guards, patterns


def reference(content, texts, parse_special=False):
    tokenizer = tokenizers.Tokenizer.from_str(content)
    tokenizer.encode_special_tokens = not parse_special
    return [encoding.ids for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]


OVERLAPPING = [{"content": "<x>", "normalized": True}, {"content": "x>yz"}]


@pytest.mark.parametrize(
    ("splits", "changes", "text", "engine"),
    [
        pytest.param([patterns.LLAMA3], {}, "a'ſa", "fastokens", id="long s, Llama 3"),
        pytest.param([patterns.O200K], {}, "a'ſa", "fastokens", id="long s, o200k"),
        pytest.param([r"\s+|\S+"], {}, "a\u180ea", "tokenizers", id="U+180E in an unusual chain"),
        pytest.param([r"\w+|\W+"], {}, "aⒶa", "tokenizers", id="custom word pattern"),
        pytest.param([], {"added": OVERLAPPING}, "a<x>yz", "fastokens", id="overlapping added tokens"),
        pytest.param([], {"added": [{"content": "<x>", "id": 9000}]}, "a<x>", "tokenizers", id="gap in ids"),
        pytest.param([], {"pre_tokenizer": None}, "a a", "tokenizers", id="no pre-tokenizer"),
    ],
)
def test_a_silent_fault_never_reaches_the_ids(tiny, from_json, rows, splits, changes, text, engine):
    content = tiny(*splits, **changes)
    assert [fastokens.Tokenizer.from_json_str(content).encode(text).ids] != reference(content, [text])
    tokenizer = from_json(content)
    batch = [text, "plain", "", text, text, "as a rule", text]
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == engine
    assert bool(tokenizer.engine_note) == (engine != "fastokens")
    assert tokenizer.encode(text).max() < tokenizer.vocab_size


@pytest.mark.parametrize("splits", [(), *sorted(patterns.SPLITS)], ids=lambda splits: str(len("".join(splits))))
def test_every_allowed_pattern_gives_the_reference_ids(tiny, from_json, rows, texts, splits):
    added = [{"content": "<m>", "special": True, "lstrip": True}, {"content": "<t>", "rstrip": True}]
    content = tiny(*splits, added=added, normalizer={"type": "NFC"})
    tokenizer = from_json(content)
    batch = [*texts, "a  <m> <t>  b<m><t>"]
    for parse_special in (False, True):
        assert rows(*tokenizer.encode_batch(batch, parse_special)) == reference(content, batch, parse_special)
    assert tokenizer.engine == "fastokens"


@pytest.mark.parametrize("splits", [(), (patterns.TEKKEN,), patterns.DEEPSEEK], ids=["GPT-2", "Tekken", "DeepSeek"])
def test_a_long_s_is_safe_where_the_pattern_heeds_case(tiny, splits):
    content, batch = tiny(*splits), ["a'ſa", "'ſ", "A'ſ ſt 'ſſ's", " 'ſ'S"]
    engine = fastokens.Tokenizer.from_json_str(content)
    assert [engine.encode(text).ids for text in batch] == reference(content, batch)


@pytest.mark.parametrize("control", ["<end>", "<extra_1>"])
def test_numerals_that_stand_alone_give_the_reference_ids(tiny, from_json, rows, texts, control):
    file = json.loads(tiny(added=[{"content": control, "special": True}]))
    file["pre_tokenizer"]["pretokenizers"].insert(0, {"type": "Digits", "individual_digits": True})
    content = json.dumps(file)
    tokenizer = from_json(content)
    numerals = [*filter(str.isnumeric, map(chr, range(sys.maxunicode))), "\U00011f50"]
    batch = [*texts, *(f"a  {numeral}{numeral}1" for numeral in numerals), "½", "", f"² 1{control}1 ½"]
    for parse_special in (False, True):
        assert rows(*tokenizer.encode_batch(batch, parse_special)) == reference(content, batch, parse_special)
    assert tokenizer.engine == "fastokens"


def test_many_overlapping_tokens_keep_the_whole_tokenizer_on_the_reference(tiny, from_json):
    tokenizer = from_json(tiny(added=[{"content": f"|{letter}|"} for letter in "abcdefghijklmnopqrstuvwxyz"]))
    assert "overlap" in tokenizer.engine_note


def test_a_fault_that_no_guard_knows_is_caught_by_the_sample(tiny, from_json, rows, monkeypatch):
    monkeypatch.setattr(guards.Risks, "find", lambda self, texts: [])
    content = tiny(patterns.LLAMA3)
    tokenizer = from_json(content)
    batch = ["a'ſa " * 100] * 1000
    with pytest.warns(TokenloomWarning, match="other ids than the reference"):
        assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch[:1]) * 1000
    assert tokenizer.engine == "tokenizers"
    assert rows(*tokenizer.encode_batch(batch[:1])) == reference(content, batch[:1])


def test_a_fault_on_ordinary_text_is_caught_before_any_text_is_encoded(tiny, from_json, monkeypatch):
    other = fastokens.Tokenizer.from_json_str(tiny(patterns.QWEN2))
    monkeypatch.setattr("tokenloom.tokenizer.huggingface_tokenizer.HuggingFaceTokenizer._build_fast", lambda *_: other)
    with pytest.warns(TokenloomWarning):
        assert [from_json(tiny()).encode("111").tolist()] == reference(tiny(), ["111"])


@pytest.mark.parametrize("size", [1000, 40_000, 2_000_000])
def test_samples_are_a_small_fixed_share_whatever_the_size_of_calls(size):
    sizes = range(size, size + 200_000_000 // size // 10 + 50)
    text = ["x" * 1000]
    sampled = sum(len(sample) for each in sizes for sample in fast._samples(text, each))
    assert 1 / 4000 < sampled / sum(sizes) < 1 / 1500


def test_the_fast_engine_is_built_once_and_only_for_enough_text(tiny, from_json, rows, texts, monkeypatch):
    monkeypatch.setattr(fast, "WORTH_BUILDING", 5000)
    tokenizer, built = from_json(tiny()), []
    build = tokenizer._fast._build
    tokenizer._fast._build = lambda module: built.append(1) or build(module)
    tokenizer.encode("a few words")
    assert not built
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: rows(*tokenizer.encode_batch(texts)), range(4)))
    assert results == [reference(tiny(), texts)] * 4
    assert built == [1]


def test_the_reference_runs_where_fastokens_cannot_be_imported(tiny, from_json, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)
    tokenizer = from_json(tiny())
    assert [tokenizer.encode("as a").tolist()] == reference(tiny(), ["as a"])
    assert "cannot load" in tokenizer.engine_note


@pytest.mark.parametrize(("token", "engine"), [("Ą", "fastokens"), ("ñ", "fastokens"), ("Ã", "tokenizers")])
def test_a_byte_without_a_token_is_dropped_as_the_reference_drops_it(tiny, from_json, rows, token, engine):
    file = json.loads(tiny())
    kept = [entry for entry in file["model"]["vocab"] if token not in entry]
    file["model"]["vocab"] = {entry: index for index, entry in enumerate(kept)}
    file["model"]["merges"] = [pair for pair in file["model"]["merges"] if token not in pair]
    content, batch = json.dumps(file), ["a\x04a", "plain", "a\U00040000é"]
    tokenizer = from_json(content)
    assert rows(*tokenizer.encode_batch(batch)) == reference(content, batch)
    assert tokenizer.engine == engine


def test_dropout_is_off(tiny, from_json, prose):
    file = json.loads(tiny())
    file["model"]["dropout"] = 0.5
    assert [from_json(json.dumps(file)).encode(prose).tolist()] == reference(tiny(), [prose])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_can_go_on_encoding(tiny, from_json, texts):
    tokenizer = from_json(tiny())
    count = len(tokenizer.encode_batch(texts * 10)[0])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(len(tokenizer.encode_batch(texts * 10)[0]) != count), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
