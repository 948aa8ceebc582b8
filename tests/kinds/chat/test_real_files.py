"""Real files, with SmolLM2's tokenizer."""

import json

import pytest
from chat_reference import by_transformers

import tokenloom as tl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def prepare(samples, hub):
    def run(name, tokenizer=None, **keys):
        recipe = {
            "tokenizer": hub(MODEL) if tokenizer is None else tokenizer,
            "sources": {"s": {"files": str(samples / name), **keys}},
        }
        return tl.prepare(recipe)["s"]["train"]

    return run


@pytest.mark.parametrize(
    ("name", "documents", "fields"),
    [
        ("dpo_en_demo.json", 300, "conversations + chosen + rejected"),
        ("fastchat_dummy_conversation.json", 500, "conversations"),
        ("gsm8k_test.jsonl", 1319, "question + answer"),
        ("identity.json", 91, "instruction + output"),
        ("kto_en_demo.json", 150, "messages"),
        ("math500_limo_eval.jsonl", 500, "problem + solution"),
    ],
)
def test_a_file_prepares_from_files_alone(prepare, name, documents, fields):
    store = prepare(name)
    assert len(store) == store.counts[f"read from {fields}"] == documents


@pytest.mark.parametrize(
    ("name", "documents", "key", "value"),
    [
        ("glaive_toolcall_en_demo.json", 300, "template", "builtin"),
        ("reason_tool_use_demo_50.jsonl", 50, "template", "builtin"),
        ("mllm_demo.json", 6, "images", "drop"),
    ],
)
def test_a_file_gets_a_message_that_names_the_one_setting_it_needs(prepare, name, documents, key, value):
    with pytest.raises(tl.TokenloomError, match=rf"{name}:\d+: .*{key}: {value}"):
        prepare(name)
    assert len(prepare(name, **{key: value})) == documents


@pytest.mark.parametrize("given", ["name", "object"])
def test_real_conversations_have_the_ids_of_transformers(prepare, samples, hub, given):
    """A name stands for the tokenizer.json as published, whose split at digits AutoTokenizer may leave out."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    reference = (PreTrainedTokenizerFast if given == "name" else AutoTokenizer).from_pretrained(hub(MODEL))
    store = prepare("kto_en_demo.json", MODEL if given == "name" else reference)
    records = [record for record in json.loads((samples / "kto_en_demo.json").read_bytes()) if record["label"]]
    assert [ids.tolist() for ids in store] == [by_transformers(reference, record)["input_ids"] for record in records]
