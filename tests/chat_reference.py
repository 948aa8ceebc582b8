"""Small tokenizers with any chat template, and what transformers and tokenloom make of a conversation with them."""

import datetime
import functools
import importlib.util
import itertools
import re
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tokenloom.kinds.detect import make_encoder
from tokenloom.recipe import Source
from tokenloom.tokenizer import define

PROSE = "\n".join(topics[name] for name in sorted(topics))[:40_000]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TAG = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{3,40}\]")
STYLES = ("byte-level", "metaspace", "prepend")
"""GPT-2's, Llama 2's as it is converted today, and Llama 2's as it was published."""


@functools.cache
def shipped():
    """The templates of the installed trl, by name."""
    spec = importlib.util.find_spec("trl")
    paths = sorted(Path(spec.origin).parent.rglob("*.jinja")) if spec else []
    return {path.stem: path.read_text("utf-8") for path in paths}


@functools.cache
def _trained(style):
    if style == "byte-level":
        engine = tokenizers.Tokenizer(models.BPE())
        engine.pre_tokenizer, engine.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        settings = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        engine = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
        engine.pre_tokenizer = pre_tokenizers.Metaspace()
        engine.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        settings = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    engine.train_from_iterator(PROSE.splitlines(), trainers.BpeTrainer(vocab_size=500, show_progress=False, **settings))
    engine = tokenizers.Tokenizer.from_str(re.sub(r'"added_tokens":\[.*?\],', '"added_tokens":[],', engine.to_str()))
    if style == "metaspace":
        engine.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif style == "prepend":
        engine.pre_tokenizer = None
        engine.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return engine.to_str()


def tokenizer_for(template=CHATML, style="byte-level", tags=True, **named):
    """A transformers tokenizer that adds BOS on its own. With `tags`, those of the template are control tokens."""
    from transformers import PreTrainedTokenizerFast

    engine = tokenizers.Tokenizer.from_str(_trained(style))
    engine.add_special_tokens(["<s>", "</s>", *sorted(set(TAG.findall(template or "") if tags else ()))])
    engine.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", engine.token_to_id("<s>"))])
    named = {"bos_token": "<s>", "eos_token": "</s>"} | named
    return PreTrainedTokenizerFast(tokenizer_object=engine, chat_template=template, **named)


def chat(*turns):
    """Messages from turns such as "u:Hi" and "a:Hello". A dict stays as it is."""
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [turn if isinstance(turn, dict) else {"role": roles[turn[0]], "content": turn[2:]} for turn in turns]


class Refused(Exception):
    pass


@dataclass(frozen=True)
class Document:
    ids: list[int]
    mask: list[bool]
    changed: bool


class Encoder:
    """The encoder of one source, without a cache."""

    def __init__(self, tokenizer, **keys):
        self.tokenizer = tokenizer
        source = Source(**{"records": [], "kind": "chat"} | keys)
        self.inner = make_encoder(source, define(tokenizer, Path.cwd()), Path.cwd(), [])

    def documents(self, record):
        (encoded,) = self.inner.encode([{"messages": record} if isinstance(record, list) else record])
        for _, why in [*encoded.problems, *encoded.dropped]:
            raise Refused(why)
        mask = np.zeros(len(encoded.tokens), bool)
        for start, stop in encoded.runs:
            mask[start:stop] = True
        edges = itertools.pairwise([0, *np.cumsum(encoded.lengths)])
        return [Document(encoded.tokens[a:b].tolist(), mask[a:b].tolist(), bool(encoded.changed)) for a, b in edges]

    def marked(self, record):
        """The text of its documents, with what is trained in ⟦ ⟧."""
        return " | ".join(marked(self.tokenizer, found.ids, found.mask) for found in self.documents(record))


def marked(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
    texts = [(flag, tokenizer.decode([int(token) for token, _ in run])) for flag, run in runs]
    return "".join(f"⟦{text}⟧" if flag else text for flag, text in texts)


def by_transformers(tokenizer, record, **options):
    """With the default `date` for today."""
    clock = SimpleNamespace(now=lambda: datetime.datetime(2025, 1, 1))
    with mock.patch("transformers.utils.chat_template_utils.datetime", clock):
        return tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=True, **options)
