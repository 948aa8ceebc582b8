import json

import pytest
from chat_reference import Encoder, tokenizer_for

# Short, so that whole samples can be written out.
TERSE = (
    "{% if tools %}T{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role[0] }}>"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<e>{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
    "{# The tokenizer also has the tags of ChatML: <|im_start|> <|im_end|> #}"
).replace("<{{ m.role[0] }}>", "{{ {'s': '<y>', 'u': '<u>', 'a': '<a>', 't': '<t>', 'd': '<d>'}[m.role[0]] }}")


@pytest.fixture(scope="session")
def tokenizer():
    return tokenizer_for(TERSE)


@pytest.fixture
def rendered(tokenizer):
    """A record as text, with what is trained in ⟦ ⟧."""
    return lambda record, **keys: Encoder(tokenizer, **keys).marked(record)


@pytest.fixture
def recipe(tokenizer):
    """A recipe of one source."""

    def make(source, **keys):
        source = source if isinstance(source, dict) else {"records": source}
        return {"tokenizer": tokenizer, "seq_len": 64, "batch_size": 4, "sources": {"chat": source}} | keys

    return make


@pytest.fixture
def jsonl(tmp_path):
    def write(records, name="chat.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(tmp_path / name)

    return write
