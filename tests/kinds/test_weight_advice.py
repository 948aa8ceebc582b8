"""No weight is ignored in silence, and no advice leads to training what has weight 0."""

import re

import numpy as np
import pytest
import yaml
from chat_reference import CHATML, tokenizer_for

import tokenloom as tl


def says(role, content, **keys):
    return {"role": role, "content": content, **keys}


def weights(record, recipe=None, **keys):
    """The weight of each trained byte."""
    source = {"records": [record], **keys}
    loader = tl.Loader(
        {"tokenizer": "bytes", "seq_len": 128, "batch_size": 1, "sources": {"s": source}} | (recipe or {})
    )
    batch = next(iter(loader))
    targets = np.asarray(batch["targets"])[0]
    found = np.asarray(batch["loss_weights"])[0] if "loss_weights" in batch else np.ones(len(targets))
    return {chr(target): weight for target, weight in zip(targets.tolist(), found.tolist(), strict=True) if target >= 0}


@pytest.mark.parametrize("named", [None, "is_correct"])
@pytest.mark.parametrize("off", [{"weight": 0}, {"masked": True}, {"train": False}])
def test_messages_keep_their_weights_whatever_the_records_weight_is(named, off):
    messages = [says("user", "?"), says("assistant", "X", **off), says("user", "?")]
    record = {"messages": [*messages, says("assistant", "Y", weight=2, loss=0.37)], "weight": 70, "is_correct": True}
    found = weights(record, fields={"weight": named})
    assert "X" not in found
    assert found["Y"] == 2


@pytest.mark.parametrize("template", ["none", "builtin"])
def test_loss_all_follows_the_weights_of_every_speaker(template):
    messages = [says("user", "\tX", weight=0), says("assistant", "Y"), says("user", "Z", weight=3)]
    found = weights({"messages": [*messages, says("assistant", "W")]}, loss="all", template=template, system="-V")
    assert [found.get(letter) for letter in "V\tXYZW"] == [1, None, None, 1, 3, 1]


@pytest.mark.parametrize("weight", [0, 2])
def test_leading_white_space_has_the_weight_of_its_block(weight):
    blocks = [{"type": "text", "text": "\tX", "weight": weight}, {"type": "text", "text": "Y", "weight": 0.5}]
    found = weights({"messages": [says("user", "?"), says("assistant", blocks)]})
    assert [found.get(letter, 0) for letter in "\tXY"] == [weight, weight, 0.5]


def test_the_error_about_missing_control_tokens_lists_those_to_add(tmp_path):
    tokenizer_for(None).save_pretrained(tmp_path / "base")
    base = {"tokenizer": str(tmp_path / "base")}
    record = {"prompt": "?", "completion": "Y"}
    with pytest.raises(tl.TokenloomError, match="lacks the template's control tokens") as error:
        weights(record, base, template=CHATML)
    advice = yaml.safe_load(re.search(r"add_tokens: \[.*?\]", str(error.value))[0])
    assert advice == {"add_tokens": ["<|im_start|>", "<|im_end|>"]}
    assert len(weights(record, base | advice, template=CHATML)) == 2  # the answer and its stop
