"""What a source trains, as text that can be written out, and the lines of advice in a refusal."""

import itertools
import json
import re

import pytest
import yaml

import tokenloom as tl

TEMPLATE = (
    "{% if tools %}T{{ tools | tojson }}{% endif %}{% for m in messages %}{{ m.role[0] | upper }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ '<out>' + m.content + '</out>' if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "<e>{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)


def recipe(**source):
    return {"tokenizer": "bytes", "seq_len": 1024, "batch_size": 64, "shuffle": False, "sources": {"s": source}}


def write(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def trained(records=None, split="train", **keys):
    """Each document with what is trained in ⟦ ⟧. A pair is a tuple, and a row of choices a dict."""
    source = keys | ({} if records is None else {"records": records})
    kind = tl.prepare(recipe(**source))["s"][split]._files.manifest.kind
    source |= {"template": TEMPLATE, "eos": False} if kind in ("chat", "pairs") else {}
    source |= {"layout": "windows"} if kind in ("text", "chat") else {}
    found = []
    for batch in (loader := tl.Loader(recipe(**source), split=split, tensors="numpy")):
        for row in range(sum(name is not None for name in batch.sources)):
            if kind == "choices":
                found.append(_choices(loader, batch, row))
            elif kind == "pairs":
                found.append(tuple(_marked(loader, batch, row, side) for side in ("chosen_", "rejected_")))
            else:
                found.append(_marked(loader, batch, row, "").replace("<|bos|>", ""))
    return found


def _marked(loader, batch, row, side):
    count = (batch[f"{side}segment_ids"][row] > 0).sum()
    inputs, targets = batch[f"{side}input_ids"][row, :count].tolist(), batch[f"{side}targets"][row, :count].tolist()
    tokens = list(zip([*inputs, targets[-1]], [False, *(target >= 0 for target in targets)], strict=True))
    runs = itertools.groupby((pair for pair in tokens if pair[0] >= 0), lambda pair: pair[1])
    texts = [(flag, loader.tokenizer.decode([token for token, _ in run])) for flag, run in runs]
    return "".join(f"⟦{text}⟧" if flag else text for flag, text in texts)


def _choices(loader, batch, row):
    def text(ids, mask):
        return loader.tokenizer.decode(ids[mask]).replace("<|bos|>", "")

    names = [key.removesuffix("_ids") for key in batch if key.endswith("_ids") and key != "choice_ids"]
    found = {name: text(batch[f"{name}_ids"][row], batch[f"{name}_mask"][row]) for name in names}
    choices = list(map(text, batch["choice_ids"][row], batch["choice_mask"][row]))
    return found | {"answer": choices[batch["target"][row]] if batch["target"][row] >= 0 else None}


def advice(records=None, match=None, **keys):
    """The source is refused. Returns each line that the message says to set, as keys."""
    assert match, "say which message is expected"
    with pytest.raises(tl.TokenloomError, match=match) as refusal:
        trained(records, **keys)
    value = r"""(?:\{(?:"(?:[^"\\]|\\.)*"|[^}])*\}|\[[^\]]*\]|"[^"]*"|\w+)"""
    lines = re.findall(rf"(?:[Ss]et|or) (\w+: {value}(?: and \w+: {value})?)", str(refusal.value))
    return [yaml.safe_load(re.sub(r" and (?=\w+: )", "\n", line)) for line in lines]
