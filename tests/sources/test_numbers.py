"""The bytes under targets, and what micro-batches keep."""

import random

import numpy as np
import pytest
from chat_reference import chat
from training import write

import tokenloom as tl
from tokenloom.batch import text_bytes

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")

rng = random.Random(0)
WORDS = ["mill", "Weir,", "ﬁne", "  ", "\n\n", "café", "你好世界", "{x}", "①", "ＡＢＣ"]
TEXTS = [" ".join(rng.choices(WORDS, k=rng.randint(2, 90))) + "." for _ in range(40)]
SIZE = sum(len(text.encode()) for text in TEXTS)


def loader(tokenizer, records=TEXTS, arguments=None, **keys):
    source = {"records": records, "unknown_tokens": "keep", **keys}
    recipe = {"tokenizer": tokenizer, "seq_len": 32, "batch_size": 6, "shard_bytes": 4000, "sources": {"s": source}}
    return tl.Loader(recipe, **{"tensors": "numpy"} | (arguments or {}))


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("keys", [{}, {"layout": "pack"}, {"isolate": True}])
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google-bert/bert-base-uncased", "openai-community/gpt2"])
@pytest.mark.slow_except(5)
def test_the_bytes_of_a_split_are_those_of_its_text(hub, monkeypatch, name, keys, long):
    for constant, value in (("_LONG", 20), ("_STRIDE", 8), ("_AT_ONCE", 64)) if long else ():
        monkeypatch.setattr(text_bytes, constant, value)
    assert sum(batch.num_bytes for batch in loader(hub(name), **keys)) == SIZE


def test_each_row_has_the_bytes_that_its_targets_spell_where_they_add_up(hub):
    served = loader(hub("openai-community/gpt2"), layout="pack", bos=True)
    sizes = served.tokenizer.token_bytes()
    for batch in served:
        assert batch.row_bytes.tolist() == [sizes[row[row >= 0]].sum() for row in batch["targets"]]


def test_the_bytes_of_chat_are_those_of_its_answers(hub):
    records = [{"messages": chat(f"u:{text}", f"a:{text}", "u:More", "a:ＯＫ")} for text in TEXTS]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant: ' if add_generation_prompt }}"
    batches = loader(hub("google-t5/t5-small"), records, template=template, overflow="split")
    assert sum(batch.num_bytes for batch in batches) == SIZE + 6 * len(TEXTS)


def test_row_bytes_add_up_over_micro_batches_and_ranks():
    ranks = [loader("bytes", arguments={"rank": rank, "world_size": 2})[1] for rank in (0, 1)]
    assert sum(micro.row_bytes.sum() for batch in ranks for micro in batch.split(2)) == ranks[0].num_bytes > 0


def test_token_files_have_bytes_if_the_tokenizer_is_named(run, tmp_path, hub):
    gpt2 = hub("openai-community/gpt2")
    run("export", write(tmp_path / "a.jsonl", TEXTS), "--tokenizer", gpt2, "--to", "megatron", "-o", "out")
    store = tl.prepare("out/train.bin", tokenizer=gpt2)["data"]["train"]
    assert store.bytes_per_token == SIZE / store.num_tokens
    assert tl.prepare("out/train.bin")["data"]["train"].bytes_per_token is None


def plain(batch):
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in batch.items()}


@pytest.mark.parametrize("format", ["shifted", "hf", "flat"])
@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_micro_batches_keep_what_was_changed(format, pairs, tensors):
    records = [{"prompt": "Q", "chosen": "y" * n} | ({"rejected": "n" * (9 - n)} if pairs else {}) for n in range(1, 4)]
    keys = {"template": "none"} | ({} if pairs else {"layout": "windows"})
    served = loader("bytes", records, {"format": format, "tensors": tensors}, **keys)
    batch, side = served[0], "rejected_" * pairs
    maker = served.cursor.builder
    expected = [plain(maker.part(batch.place.plan, 0, start, start + 2)) for start in (0, 2, 4)]
    assert list(map(plain, batch.split(3))) == expected

    batch[f"{side}input_ids"] += 1000
    batch[f"{side}twice"] = batch[f"{side}input_ids"] * 2
    batch |= {"names": list("abcdef"), "rate": 0.5}
    del batch[f"{side}position_ids"]
    micros = batch.split(3)
    for micro, before in zip(micros[:2], expected, strict=False):
        ids = np.array(before[f"{side}input_ids"]) + 1000
        assert (micro[f"{side}input_ids"].tolist(), micro[f"{side}twice"].tolist()) == (
            ids.tolist(),
            (2 * ids).tolist(),
        )
    assert [(micro["names"], micro["rate"]) for micro in micros] == [(list(names), 0.5) for names in ("ab", "cd", "ef")]
    assert all(micro.keys() == batch.keys() for micro in micros)
    micros[0][f"{side}input_ids"][:] = 0
    assert batch[f"{side}input_ids"].min() >= 1000

    batch[f"{side}input_ids"] = batch[f"{side}input_ids"][:1, :2]
    with pytest.raises(tl.TokenloomError, match="Split it first"):
        batch.split(2)


def test_an_encoder_that_pools_itself_keeps_its_vectors():
    def encode(ids, mask):
        states = np.asarray(ids, np.float32)[..., None].repeat(2, axis=2)
        return states, np.full((len(ids), 3), 7, np.float32)

    def served(**keys):
        sources = {"s": {"records": [{"question": "ab", "choices": ["c", "d"], "answer": 0}] * 2}}
        recipe = {"tokenizer": "bytes", "batch_size": 1, "encoder": {"model": encode, **keys}, "sources": sources}
        return tl.Loader(recipe, tensors="numpy")

    own, mean = served(), served(pooling="mean")
    assert (own[0]["question_pooled"].tolist(), own[0]["question_states"].shape) == ([[7, 7, 7]], (1, 3, 2))
    assert mean[0]["question_pooled"][0].tolist() == pytest.approx([(255 + 97 + 98) / 3] * 2)
    mean.seek(1)
    with pytest.raises(tl.TokenloomError, match="pooling"):
        own.load_state_dict(mean.state_dict())
