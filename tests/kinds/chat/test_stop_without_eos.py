"""Where a template's stop is no token, and the tokenizer has no EOS either."""

import re

import pytest
import yaml
from chat_reference import CHATML, chat

import tokenloom as tl
from tokenloom.cli import main


def recipe(keys=None, **source):
    source = {"records": [{"messages": chat("u:A", "a:B")}]} | source
    return {"tokenizer": "bytes", "seq_len": 64, "batch_size": 1, "sources": {"s": source}} | (keys or {})


def targets(made):
    (row,) = next(iter(tl.Loader(made, tensors="numpy")))["targets"]
    return row[row != -100].tolist()


def advice(message):
    return yaml.safe_load(re.search(r"add_tokens: \[.*?\]", " ".join(message.split()))[0])


def test_a_models_template_is_refused_and_each_remedy_works():
    with pytest.raises(tl.TokenloomError, match=r"lacks the template's control tokens.*set eos: false\.") as error:
        tl.prepare(recipe(template=CHATML))
    assert targets(recipe(advice(str(error.value)), template=CHATML)) == [ord("B"), 257]
    assert bytes(targets(recipe(template=CHATML, eos=False))) == b"B<|im_end|>"


def test_the_built_in_template_ends_with_text_and_says_how_to_get_a_token(tmp_path, capsys):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe()))
    main(["prepare", str(tmp_path / "recipe.yaml")])
    assert bytes(targets(recipe())) == b"B<|end|>"
    assert targets(recipe(advice("".join(capsys.readouterr())))) == [ord("B"), 256]
