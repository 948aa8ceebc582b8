"""Masks that the chat encoder makes, through every layout."""

import random

import order_reference as reference
import pytest
from counting import plain

import tokenloom as tl


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize("layout", [None, "concat", "windows", "random"])
def test_chat_beside_text_equals_the_reference(layout):
    rng = random.Random(0)
    pairs = [("q" * rng.randint(1, 14), "A" * rng.randint(1, 9)) for _ in range(40)]
    chat = {"records": [{"prompt": prompt, "completion": answer} for prompt, answer in pairs], "template": "none"}
    sources = {
        "chat": chat | {"share": 0.3, "layout": layout},
        "web": {"records": [{"text": "some text"}] * 9},
    }
    if layout not in ("concat", "random"):
        sources["chat"]["overflow"] = "drop"
    recipe = {"tokenizer": "bytes", "seq_len": 16, "batch_size": 3, "steps": 30, "sources": sources}
    stores = {name: splits["train"] for name, splits in tl.prepare(recipe).items()}
    data = {
        name: (
            [[(token, name == "web" or token == ord("A")) for token in ids.tolist()] for ids in store],
            name != "web",
        )
        for name, store in stores.items()
    }
    explicit = {"chat": {"share": 0.3, "layout": layout or "pack", "overflow": "drop"}, "web": {}}
    steps = reference.run(recipe | {"sources": explicit}, data, bos_id=255)
    batches = [plain(batch) for batch in tl.Loader(recipe, format="hf", tensors="numpy")]
    isolated = layout not in ("concat", "random")
    assert batches == [reference.batch(step, 0, 1, "hf", isolated) for step in steps]
