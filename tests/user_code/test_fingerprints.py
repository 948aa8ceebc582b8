"""Each script defines `encode`, and a fingerprint is seen as whether the state encoder's shard is built again."""

import os
import re
import subprocess
import sys

import pytest
from choice_cases import ROW, load

import tokenloom as tl

START = "import dataclasses, functools, itertools, threading\nimport numpy as np\n"
FILL = "np.full(len(rows), {})"
CLASS = "class E:\n  {}\n  def __call__(self, rows): return " + FILL.replace("{}", "self.{}") + "\n"
# In each, N stands for the number that the states are filled with.
CHANGES = {
    "constant": f"encode = lambda rows: {FILL.format('N')}",
    "global": f"K = N\nencode = lambda rows: {FILL.format('K')}",
    "closure": f"encode = (lambda k: lambda rows: {FILL.format('k')})(N)",
    "default": f"def encode(rows, *, k=N): return {FILL.format('k')}",
    "partial": f"encode = functools.partial(lambda k, rows: {FILL.format('k')}, N)",
    "helper": f"def k(): return N\nencode = lambda rows: {FILL.format('k()')}",
    "cached helper": f"@functools.cache\ndef k(): return N\nencode = lambda rows: {FILL.format('k()')}",
    "array": f"K = np.zeros((99, 99))\nK[50, 50] = N\nencode = lambda rows: {FILL.format('K.sum()')}",
    "set": f"K = {{'a', 'b', 'c', 'N'}}\nencode = lambda rows: {FILL.format('int(min(K))')}",
    "function attribute": f"def encode(rows): return {FILL.format('encode.k')}\nencode.k = N",
    "attribute": CLASS.format("pass", "k") + "encode = E()\nencode.k = N",
    "private class attribute": CLASS.format("_k = N", "_k") + "encode = E()",
    "slot": CLASS.format("__slots__ = ('k',)", "k") + "encode = E()\nencode.k = N",
    "method": CLASS.format("def k(self): return N", "k()") + "encode = E().__call__",
    "property": CLASS.format("k = property(lambda self: N)", "k") + "encode = E()",
    "dataclass": "@dataclasses.dataclass(frozen=True)\n" + CLASS.format("k: int", "k") + "encode = E(N)",
    "lambdas on one line": f"encode = [0, lambda rows: {FILL.format(1)}, lambda rows: {FILL.format(2)}][N]",
    "long pattern": "import re\nK = re.compile('a' * 300 + 'N')\nencode = lambda rows: "
    + FILL.format("int(K.pattern[-1])"),
    "counter that is read": f"k = N\ndef encode(rows):\n  global k\n  k += 0\n  return {FILL.format('k')}",
}
COUNTERS = {
    "mock": "import unittest.mock\nencode = unittest.mock.Mock(wraps=lambda rows: np.ones(len(rows)))",
    "global": "n = 0\ndef encode(rows):\n  global n\n  n += 1\n  return np.ones(len(rows))",
    "list": "seen = []\ndef encode(rows):\n  seen.extend(rows)\n  return np.ones(len(rows))",
    "dict": "n = {'calls': 0}\ndef encode(rows):\n  n['calls'] += 1\n  return np.ones(len(rows))",
    "function attribute": "def encode(rows):\n  encode.n += 1\n  return np.ones(len(rows))\nencode.n = 0",
    "attribute": "class E:\n  n, lock = 0, threading.Lock()\n  def __call__(self, rows):\n"
    "    with self.lock: self.n += 1\n    return np.ones(len(rows))\nencode = E()",
}


def define(script, number=1):
    names = {"__name__": "__main__"}
    exec(START + re.sub(r"\bN\b", str(number), script), names)
    return names["encode"]


def state(encode):
    return load([ROW], state_encoder=encode)[0]["state_values"][0]


def stores(cache):
    return len(list(cache.glob("stores/*")))


@pytest.mark.parametrize("script", CHANGES.values(), ids=CHANGES)
@pytest.mark.slow_except(6)
def test_a_change_is_a_miss_and_the_same_code_a_hit(script, cache):
    assert [state(define(script, number)) for number in (1, 2, 1)] == [1, 2, 1]
    assert stores(cache) == 2


@pytest.mark.parametrize("script", COUNTERS.values(), ids=COUNTERS)
def test_counting_its_own_calls_gives_a_function_no_new_key(script, cache):
    state(encode := define(script))
    state(encode)
    state(define(script))
    assert stores(cache) == 1


def test_what_a_function_does_to_itself_while_it_runs_changes_nothing(cache):
    script = "model = None\ndef encode(rows):\n  global model\n  model = model or [1]\n  return model * len(rows)"
    state(encode := define(script))
    state(encode)
    assert stores(cache) == 1


@pytest.mark.slow
def test_the_same_code_is_a_hit_in_a_new_process(cache):
    scripts = [START + re.sub(r"\bN\b", "1", script) for script in (*CHANGES.values(), *COUNTERS.values())]
    program = (
        f"import tokenloom as tl\nfor script in {scripts!r}:\n  exec(script, names := {{'__name__': '__main__'}})\n"
        f"  source = {{'records': [{ROW!r}], 'kind': 'choices', 'state_encoder': names['encode']}}\n"
        "  tl.prepare({'tokenizer': 'bytes', 'sources': {'quiz': source}})"
    )
    for script in (*CHANGES.values(), *COUNTERS.values()):
        state(define(script))
    before = stores(cache)
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONHASHSEED": "5"})
    assert stores(cache) == before


@pytest.mark.parametrize(
    "script",
    [
        f"import shapes.sizes\nencode = lambda rows: {FILL.format('shapes.sizes.k()')}",
        f"def encode(rows):\n  from shapes.sizes import k\n  return {FILL.format('k()')}",
    ],
)
def test_a_change_in_the_users_own_module_is_a_miss(script, tmp_path, monkeypatch):
    (tmp_path / "shapes").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for number in (1, 2):
        (tmp_path / "shapes" / "sizes.py").write_text(f"def k(): return {number}")
        try:
            assert state(define(script)) == number
        finally:
            for name in ("shapes", "shapes.sizes"):
                sys.modules.pop(name, None)


@pytest.mark.parametrize("part", ["self._k = N", "self._k = torch.nn.Parameter(torch.tensor(N.0))"])
def test_a_modules_settings_and_weights_count_but_not_its_mode(part, cache):
    pytest.importorskip("torch")
    script = (
        f"import torch\nclass E(torch.nn.Module):\n  def __init__(self):\n    super().__init__()\n    {part}\n"
        "  @torch.no_grad()\n  def forward(self, rows): return torch.ones(len(rows)) * self._k\nencode = E()"
    )
    assert [state(define(script, 1)), state(define(script, 2)), state(define(script, 1).eval())] == [1, 2, 1]
    assert stores(cache) == 2


def test_what_cannot_be_hashed_needs_a_fingerprint(cache):
    encode = define("ones = (1 for _ in itertools.count())\nencode = lambda rows: [next(ones) for _ in rows]")
    with pytest.raises(tl.TokenloomError, match=r"state_encoder: a generator .*fingerprint"):
        state(encode)
    for version in ("v1", "v1", "v2"):
        encode.fingerprint = version
        state(encode)
    assert stores(cache) == 2
