from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import hf_hub_download

from tokenloom.kinds.chat.template_source import find_template

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROBERTA, T5, BERT = "FacebookAI/roberta-base", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize(
    ("name", "engine", "facts"),
    [
        (GPT2, "fastokens", (50257, 50256, 50256, False, ((), ()))),
        (SMOL, "fastokens", (49152, 1, 2, False, ((), ()))),
        (ROBERTA, "fastokens", (50265, 0, 2, True, ((0,), (2,)))),
        (T5, "tokenloom", (32100, None, 1, False, ((), (1,)))),
        (BERT, "tokenloom", (30522, None, None, False, ((101,), (102,)))),
    ],
)
def test_ids_are_the_references_with_nothing_added_cut_or_padded(hub, loaded, rows, texts, prose, name, engine, facts):
    ours = loaded(hub(name))
    assert (ours.vocab_size, ours.bos_id, ours.eos_id, ours.adds_bos, ours.wrap) == facts
    reference = tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    batch = [*texts, prose]
    expected = [encoding.ids for encoding in reference.encode_batch(batch, add_special_tokens=False)]
    assert rows(*ours.encode_batch(batch)) == expected

    marked = "a " + " and".join(ours.control_tokens)
    assert ours.encode(marked, parse_special=True).tolist() == reference.encode(marked, add_special_tokens=False).ids
    controls = set(ours.control_tokens.values()) - {ours.token_id(ours.named_tokens["unk_token"])}
    assert not {*controls, ours.eos_id} & set(ours.encode(marked).tolist())
    assert ours.engine == engine

    sentence = "the unbelievable caterpillar, however"
    spaces = int(name in (T5, BERT))  # these count a space before the first word; BERT one before the comma too
    assert ours.token_bytes()[ours.encode(sentence)].sum() == len(sentence) + spaces + (name == BERT)


def test_a_bare_gpt2_file_finds_its_end_of_text(hub, loaded):
    ours = loaded(tokenizers.Tokenizer.from_file(hf_hub_download(hub(GPT2), "tokenizer.json")))
    assert ours.eos_id == ours.token_id("<|endoftext|>") == 50256
    assert ours.token_id("no such token") is None
    assert ours.lineage() == loaded(GPT2).lineage()


def test_offsets_keep_the_space_that_the_post_processor_would_trim(hub, loaded):
    ids, offsets = loaded(hub(ROBERTA)).encode_offsets("é cat</s>", True)
    assert offsets.tolist() == [[0, 1], [1, 5], [5, 9]]
    assert ids[-1] == 2


def test_threads_can_use_both_modes_at_once(tiny, from_json):
    ours = from_json(tiny(r"\w+|\W+", added=[{"content": "<s>", "special": True}]))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: ours.bos_id in ours.encode("a <s> b " * 50, n % 2 == 1), range(200)))
    assert found == [False, True] * 100


def test_a_transformers_tokenizer_agrees_with_its_name(hub, loaded, prose):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(hub(SMOL))
    by_object, by_name = loaded(theirs), loaded(SMOL)
    for ours in (by_object, by_name):
        assert find_template(None, ours.definition, Path()).sources == {"default": theirs.chat_template}
    assert by_object.named_tokens == by_name.named_tokens == theirs.special_tokens_map
    assert by_object.encode(prose).tolist() == theirs.encode(prose)
    assert by_object.engine == "fastokens"
    theirs("sets truncation on the backend", truncation=True, max_length=2)
    assert loaded(theirs) is by_object
    theirs.add_special_tokens({"pad_token": "<|pad|>"})
    grown = loaded(theirs)
    assert grown.vocab_size == by_object.vocab_size + 1
    assert grown.lineage() == (by_object.lineage()[0], by_object.lineage()[1] | {"<|pad|>": 49152})
