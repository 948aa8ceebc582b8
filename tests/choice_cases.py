"""Recipes of choices over the bytes tokenizer, and their batches read back as plain rows."""

import numpy as np

import tokenloom as tl

ROW = {"question": "Which?", "choices": ["red", "green", "blue"]}


def recipe(data, top=None, **keys):
    """`data` is records or a path."""
    origin = {"files": data} if hasattr(data, "suffix") else {} if data is None else {"records": data}
    source = origin | ({} if "store" in keys else {"kind": "choices"}) | keys
    return {"tokenizer": "bytes", "batch_size": 4, "shuffle": False, "sources": {"quiz": source}} | (top or {})


def load(data, top=None, **keys):
    return tl.Loader(recipe(data, top, **keys), tensors="numpy")


def text(ids, mask):
    return bytes(int(id) for id in ids[mask] if id != 255).decode()


def rows(batches):
    """(question, choices, target) of each row that is not empty. A dropped choice is None."""
    found = []
    for batch in batches:
        for at in np.flatnonzero(batch["row_present"]):
            parts = zip(batch["choice_ids"][at], batch["choice_mask"][at], batch["choice_present"][at], strict=True)
            choices = [text(ids, mask) if present else None for ids, mask, present in parts]
            while choices[-1] is None:
                choices.pop()
            found.append((text(batch["question_ids"][at], batch["question_mask"][at]), choices, batch["target"][at]))
    return found


def quiz(count, **more):
    """Row k has 2 to 6 choices, of which one spells its question."""
    return [
        {"question": f"q{k}", "choices": [f"q{k}" if n == k % 2 else "c" * (n + 1) for n in range(2 + k % 5)]}
        | {"answer": k % 2}
        | more
        for k in range(count)
    ]


def assert_same(one, other):
    for a, b in zip(one, other, strict=True):
        assert a.keys() == b.keys()
        for key in a:
            np.testing.assert_array_equal(a[key], b[key], err_msg=key, strict=True)
