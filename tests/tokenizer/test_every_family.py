import pickle
import sys

import numpy as np
import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tokenloom.errors import TokenloomError
from tokenloom.tokenizer import Definition, base, define, load, patterns

EOT = [{"content": "<|endoftext|>", "special": True}]


@pytest.fixture(scope="module")
def specs(tiny, train_sentencepiece, make_tiktoken):
    verbatim = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "add_dummy_prefix": False}
    return {
        "bytes": "bytes",
        "fast": tokenizers.Tokenizer.from_str(tiny(added=EOT)),
        "slow": tokenizers.Tokenizer.from_str(tiny(r"\w+|\W+", added=EOT)),
        "sentencepiece": train_sentencepiece(**verbatim),
        "fast tiktoken": make_tiktoken(tiny(), patterns.O200K),
        "slow tiktoken": make_tiktoken(tiny(), r"\w+|\W+"),
    }


@pytest.fixture(params=["bytes", "fast", "slow", "sentencepiece", "fast tiktoken", "slow tiktoken"])
def tokenizer(request, specs, loaded):
    return loaded(specs[request.param])


def test_batches_have_the_promised_types_even_when_empty(tokenizer):
    for batch in ([], [""], ["", "a b", ""]):
        for parse_special in (False, True):
            ids, offsets = tokenizer.encode_batch(batch, parse_special)
            assert (ids.dtype, offsets.dtype) == (np.uint32, np.int64)
            assert (len(offsets), offsets[0], offsets[-1]) == (len(batch) + 1, 0, len(ids))
    assert tokenizer.encode_offsets("")[1].shape == (0, 2)
    assert tokenizer.decode([]) == ""
    assert list(tokenizer.encode_stream([])) == []


def test_control_strings_stay_text_unless_parsed(tokenizer):
    control, index = list(tokenizer.control_tokens.items())[-1]
    text = f"a {control} é{control}"
    assert index not in tokenizer.encode(text)
    assert tokenizer.encode(text, parse_special=True).tolist().count(index) == 2
    assert tokenizer.decode(tokenizer.encode(text)) == tokenizer.decode(tokenizer.encode(text, True)) == text
    assert tokenizer.token_id(control) == index


def test_token_bytes_add_up_to_the_text(tokenizer):
    text, sizes = "It's 中文, naïve 🙂\n\tend ", tokenizer.token_bytes()
    assert (sizes.dtype, len(sizes)) == (np.int32, tokenizer.vocab_size)
    assert sizes[tokenizer.encode(text)].sum() == len(text.encode())
    assert not sizes[list(tokenizer.control_tokens.values())].any()


def test_offsets_count_characters(tokenizer):
    control = list(tokenizer.control_tokens)[-1]
    text = f"é🙂{control}中"
    ids, offsets = tokenizer.encode_offsets(text, True)
    assert ids.tolist() == tokenizer.encode(text, True).tolist()
    assert list(dict.fromkeys(text[start:stop] for start, stop in offsets)) == ["é", "🙂", control, "中"]


@pytest.mark.parametrize("text", ["a\ud800b", "ſ\udfff"])
@pytest.mark.parametrize("parse_special", [False, True])
def test_a_lone_surrogate_is_refused(tokenizer, text, parse_special):
    with pytest.raises(UnicodeEncodeError):
        tokenizer.encode_batch(["fine", text], parse_special)
    with pytest.raises(UnicodeEncodeError):
        tokenizer.encode_offsets(text, parse_special)


def test_a_definition_is_rebuilt_from_its_files(tokenizer, tmp_path, prose):
    old = tokenizer.definition
    assert define(old, tmp_path) is define(tokenizer, tmp_path) is old
    assert pickle.loads(pickle.dumps(tokenizer)) is tokenizer
    base._loaded.clear()
    copy = load(pickle.loads(pickle.dumps(Definition.of(old.family, "another name", dict(old.files)))))
    assert copy.definition.fingerprint == old.fingerprint
    assert copy.lineage() == tokenizer.lineage()
    assert np.array_equal(copy.encode(prose[:2000]), tokenizer.encode(prose[:2000]))


def test_bytes_are_their_own_ids(loaded):
    tokenizer = loaded("bytes")
    assert tokenizer.encode("aé").tolist() == [97, 0xC3, 0xA9]
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id, tokenizer.adds_bos) == (256, 255, None, True)


def test_a_sentencepiece_file_gives_the_processors_ids(train_sentencepiece, tmp_path, loaded, rows, texts):
    processor = train_sentencepiece(model_type="unigram")
    (tmp_path / "a.model").write_bytes(processor.serialized_model_proto())
    tokenizer = loaded(tmp_path / "a.model")
    assert rows(*tokenizer.encode_batch(texts)) == processor.encode(texts)
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.adds_bos) == (1, 2, False)
    assert tokenizer.token_id("no such piece") is None
    assert loaded(processor) is tokenizer
    framing = loaded(type(processor)(model_file=str(tmp_path / "a.model"), add_bos=True))
    assert (framing.adds_bos, framing.wrap) == (True, ((1,), ()))
    assert rows(*framing.encode_batch(texts)) == processor.encode(texts)


@pytest.mark.parametrize("pattern", ["R50K", "GPT2", "CL100K", "LLAMA3", "O200K"])
def test_tiktoken_patterns_run_fast_and_give_tiktokens_ids(tiny, make_tiktoken, loaded, rows, texts, pattern):
    encoding = make_tiktoken(tiny(), getattr(patterns, pattern))
    tokenizer = loaded(encoding)
    batch = [*texts, "a\n ", "a'ſa", "a\u180ea"]
    assert rows(*tokenizer.encode_batch(batch)) == list(map(encoding.encode_ordinary, batch))
    assert tokenizer.engine == "fastokens"


def test_gpt2_as_a_tiktoken_encoding(hub, make_tiktoken, loaded, rows, texts):
    with open(hf_hub_download(hub("openai-community/gpt2"), "tokenizer.json"), encoding="utf-8") as file:
        encoding = make_tiktoken(file.read(), patterns.R50K)
    tokenizer = loaded(encoding)
    assert rows(*tokenizer.encode_batch(texts)) == list(map(encoding.encode_ordinary, texts))
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.engine) == (50257, 50256, "fastokens")


def test_tiktoken_names_are_looked_up(specs, monkeypatch, tmp_path):
    monkeypatch.setattr("tiktoken.get_encoding", lambda name: specs["fast tiktoken"])
    assert define("tiktoken:o200k_base", tmp_path) == define(specs["fast tiktoken"], tmp_path)
    with pytest.raises(TokenloomError, match='Did you mean "cl100k_base"'):
        define("tiktoken:cl100k", tmp_path)


def test_a_missing_extra_is_named(specs, monkeypatch, tmp_path):
    definition = define(specs["sentencepiece"], tmp_path)
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(TokenloomError, match="pip install tiktoken"):
        define("tiktoken:gpt2", tmp_path)
    with pytest.raises(TokenloomError, match="pip install sentencepiece"):
        load(definition)
