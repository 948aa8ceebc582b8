"""Loss masks of conversations, as they reach the model in batches."""

import random
from collections import Counter

import numpy as np
import pytest
from chat_reference import Encoder, chat

import tokenloom as tl


def conversations(count, letters="QWXY", seed=0):
    """The assistant writes in `letters`, and the user in Z."""
    rng = random.Random(seed)

    def exchange():
        return "u:" + "Z" * rng.randint(1, 6), "a:" + "".join(rng.choices(letters, k=rng.randint(1, 8)))

    return [{"messages": chat(*(turn for _ in range(rng.randint(1, 3)) for turn in exchange()))} for _ in range(count)]


def targets(loader):
    """How often each id is a target in the loader's batches."""
    return Counter(int(token) for batch in loader for token in batch["targets"].ravel() if token != -100)


def trained(tokenizer, records):
    """How often each id is inside the loss mask of the records' documents."""
    documents = [document for record in records for document in Encoder(tokenizer).documents(record)]
    return Counter(token for one in documents for token, flag in zip(one.ids, one.mask, strict=True) if flag)


@pytest.mark.parametrize(
    ("keys", "seq_len"),
    [
        ({}, 64),
        ({"layout": "windows"}, 64),
        ({"layout": "pack", "overflow": "split"}, 7),
        ({"layout": "windows", "overflow": "split"}, 7),
        ({"layout": "concat"}, 7),
        ({"layout": "concat", "isolate": True}, 23),
    ],
    ids=str,
)
@pytest.mark.slow_except(2)
def test_an_epoch_trains_each_masked_token_once(recipe, tokenizer, keys, seq_len):
    records = conversations(40)
    loader = tl.Loader(recipe({"records": records, **keys}, seq_len=seq_len), tensors="numpy")
    assert targets(loader) == trained(tokenizer, records)


@pytest.mark.parametrize(
    "keys",
    [
        {"layout": "random", "bos": True},
        {"layout": "windows", "crop": {"probability": 1}, "overflow": "drop"},
        {"overflow": "truncate"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_layouts_that_cut_train_nothing_else(recipe, tokenizer, keys):
    records = conversations(40)
    loader = tl.Loader(recipe({"records": records, **keys}, seq_len=24), tensors="numpy")
    assert targets(loader).keys() == trained(tokenizer, records).keys()


def test_shares_count_trained_tokens(recipe):
    wordy = [{"messages": chat("u:" + "Z" * 40, "a:" + "K" * (1 + number % 3))} for number in range(30)]
    sources = {"a": {"records": conversations(30), "share": 0.75}, "b": {"records": wordy, "share": 0.25}}
    counts = Counter()
    for batch in tl.Loader(recipe([], sources=sources, steps=100), tensors="numpy"):
        for source, row in zip(batch.sources, batch["targets"], strict=True):
            counts[source] += int((row != -100).sum())
    assert counts["b"] / counts.total() == pytest.approx(0.25, abs=0.02)


def test_a_prompt_that_fills_the_row_leaves_no_row(recipe):
    records = [{"messages": chat("u:" + "Z" * 30, "a:Q")}, {"messages": chat("u:Z", "a:Q")}]
    with pytest.warns(UserWarning):
        (batch,) = tl.Loader(recipe({"records": records, "overflow": "truncate"}, seq_len=16), tensors="numpy")
    assert [segment.document for segment in batch.segments] == [1]


def test_validation_is_framed_as_training_and_a_conversation_stays_in_one_split(recipe, tokenizer):
    records = conversations(60)
    made = recipe({"records": records, "per_turn": True, "holdout": 0.3})
    found = [targets(tl.Loader(made, split=split, tensors="numpy")) for split in ("train", "validation")]
    assert found[0] + found[1] == trained(tokenizer, records)
    train, held = ({store.origin(at) for at in range(len(store))} for store in tl.prepare(made)["chat"].values())
    assert held and not train & held


@pytest.mark.parametrize("name", ["hf", "flat"])
@pytest.mark.slow
def test_a_packed_batch_has_the_loss_of_its_conversations_alone(recipe, tokenizer, name):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)).eval()
    records = conversations(8)
    (batch,) = tl.Loader(recipe(records, seq_len=96), format=name)
    assert len(batch.segments) > len({segment.row for segment in batch.segments})
    total = count = 0
    with torch.no_grad():
        for record in records:
            (document,) = Encoder(tokenizer).documents(record)
            ids = torch.tensor([document.ids])
            labels = torch.tensor(np.where([document.mask], [document.ids], -100))
            total += model(input_ids=ids, labels=labels).loss.item() * sum(document.mask)
            count += sum(document.mask)
        assert model(**batch).loss.item() == pytest.approx(total / count, rel=1e-5)
        assert sum(model(**part).loss.item() for part in batch.split(2)) == pytest.approx(total / count, rel=1e-5)
