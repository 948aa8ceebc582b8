"""A default that would lose much is a question. Once the key is written, the loss is counted."""

import re

import pytest
from chat_reference import CHATML, Encoder, chat, shipped, tokenizer_for
from training import advice, recipe, write

import tokenloom as tl
from tokenloom.kinds.text import encoder

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")


@pytest.mark.parametrize("other", [{}, {"rejected": "No"}], ids=["chat", "pairs"])
def test_overflow_of_over_one_percent_of_the_targets_is_asked_about(other):
    def loader(short, seq_len=40, **keys):
        records = [{"prompt": f"{n}", "chosen": "Y" * size} | other for n, size in enumerate([10] * short + [100])]
        return tl.Loader(recipe(records=records, template="none", **keys) | {"seq_len": seq_len}, tensors="numpy")

    with pytest.raises(tl.TokenloomError, match=r"1 of 51 .*overflow: truncate.*overflow: drop") as refusal:
        loader(50)
    fits = int(re.search(r"seq_len: (\d+) fits", str(refusal.value))[1])
    assert sum(batch.num_targets for batch in loader(50, fits)) == 600 + 102 * bool(other)
    with pytest.raises(tl.TokenloomError):
        loader(50, fits - 1)
    for short, keys in ((50, {"overflow": "drop"}), (1100, {})):
        with pytest.warns(tl.TokenloomWarning, match="1 of .* are dropped"):
            loader(short, **keys)


def test_the_sample_pairs_are_asked_about(samples, hub):
    keys = {"tokenizer": hub("HuggingFaceTB/SmolLM2-135M-Instruct"), "seq_len": 1024, "batch_size": 4}
    with pytest.raises(tl.TokenloomError, match="97 of 300 pairs"):
        tl.Loader(samples / "dpo_en_demo.json", **keys)


@pytest.mark.parametrize(
    "texts", [["One.<|bos|>"], ["One\n<|bos|>\nTwo"], ["A <|bos|> b"] * 3, ["<|bos|>a"] * 3 + ["b"] * 20]
)
def test_control_strings_all_through_the_data_are_asked_about(texts):
    parse, keep = advice(texts, "control strings")
    counts = [
        sum(int((ids == 255).sum()) for ids in tl.prepare(recipe(records=texts, **keys))["s"]["train"])
        for keys in (parse, keep)
    ]
    assert counts == [len(texts) + sum("<|bos|>" in one[1:] for one in texts), len(texts)]
    advice(texts, "control strings")  # also now that the cache has them as text


def test_control_strings_that_end_answers_are_asked_about():
    advice([{"prompt": "Hi", "completion": "Yo<|bos|>"}], "special_tokens: parse")


def test_a_large_source_is_asked_about_before_it_is_tokenized(tmp_path, cache):
    file = write(tmp_path / "a.jsonl", [f"Story {n}.<|bos|>" for n in range(20_000)])
    with pytest.raises(tl.TokenloomError, match="at the start of"):
        tl.prepare(recipe(files=file) | {"shard_bytes": 40_000})
    assert len(list(cache.glob("shards/*"))) < 5


@pytest.mark.parametrize("texts", [["GPT has a <|bos|> token."], ["<|bos|>a"] + ["b"] * 9])
def test_a_stray_control_string_stays_text_and_is_counted(texts):
    store = tl.prepare(recipe(records=texts))["s"]["train"]
    assert store[0].tolist() == [255, *texts[0].encode()]
    assert store.counts["with control strings kept as text"] == 1


@pytest.mark.parametrize("long", [False, True])
def test_with_parse_one_eos_ends_each_text(hub, monkeypatch, long):
    monkeypatch.setattr(encoder, "_LONG", 8 if long else encoder._LONG)
    texts = ["One two.<|endoftext|>", "One two.<|endoftext|>\n", "One two.", "A<|endoftext|>One two."]
    keys = recipe(records=texts, special_tokens="parse") | {"tokenizer": hub(GPT2)}
    documents = [ids.tolist() for ids in tl.prepare(keys)["s"]["train"]]
    assert documents == [[3198, 734, 13, 50256]] * 3 + [[32, 50256, 3198, 734, 13, 50256]]
    assert tl.Loader(keys)[0].num_bytes == 4 * len("One two.") + 1


@pytest.mark.parametrize(
    "record",
    [{"text": "{} 你好"}, {"prompt": "Hi", "completion": "{} 你好"}, {"question": "{} 你好", "choices": ["a", "b"]}],
)
@pytest.mark.slow_except(1)
def test_unknown_tokens_are_counted_and_many_are_asked_about(hub, record):
    keys = {"tokenizer": hub(T5)}
    template = {"template": "none"} if "prompt" in record else {}
    with pytest.raises(tl.TokenloomError, match=r"2 of .* tokens .* unknown_tokens: keep"):
        tl.prepare(recipe(records=[record], **template) | keys)
    tl.prepare(recipe(records=[record], unknown_tokens="keep", **template) | keys)
    clean = [{key: f"plain words {n}" if "{" in value else value for key, value in record.items()} for n in range(200)]
    with pytest.warns(tl.TokenloomWarning, match="2 of .* tokens are the unknown token"):
        tl.prepare(recipe(records=[record, *clean], **template) | keys)


def test_a_template_whose_stop_the_tokenizer_lacks_is_refused():
    tokenizer = tokenizer_for(None)
    with pytest.raises(tl.TokenloomError, match=r"<\|im_end\|>.*lacks the template's control tokens"):
        Encoder(tokenizer, template=CHATML)
    assert Encoder(tokenizer, template=CHATML, eos=True).marked(chat("u:A", "a:B")).endswith("⟦B<|im_end|>⟧\n⟦</s>⟧")


@pytest.mark.skipif("glm4moe" not in shipped(), reason="trl is not installed")
def test_a_last_answer_gets_the_stop_that_earlier_ones_have():
    encoder = Encoder(tokenizer_for(shipped()["glm4moe"]))
    assert re.findall("(.)(<[^<]*)⟧", encoder.marked(chat("u:1", "a:A", "u:2", "a:B"))) == [
        (one, "<|user|>") for one in "AB"
    ]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {}}]}
    assert encoder.marked(chat("u:1", call)).endswith("</tool_call><|observation|>⟧")


@pytest.mark.parametrize("length", [{}, {"steps": 400}, {"steps": "forever"}])
def test_the_loader_says_how_often_a_small_source_is_repeated(length):
    sources = {"big": {"records": ["x" * 999] * 50}, "tiny": {"records": ["abc" * 5] * 3, "share": 0.05}}
    keys = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 8, "sources": sources} | length
    with pytest.warns(tl.TokenloomWarning, match='"tiny" is repeated') as caught:
        loader = tl.Loader(keys, tensors="numpy")
    rows = sum(loader[step].sources.count("tiny") for step in range(400 if length.get("steps") == 400 else 412))
    assert int(re.search(r"about (\d+) times", str(caught[0].message))[1]) == pytest.approx(rows / 3, abs=1)


def test_chat_that_trains_every_token_is_exported(run, tmp_path):
    write(tmp_path / "a.jsonl", [{"prompt": "Hi", "completion": "Yo"}])
    export = ["export", "a.jsonl", "--tokenizer", "bytes", "--to", "bin", "-o", "out"]
    assert (run(*export).status, run(*export, "--set", "loss=all").status) == (2, 0)
