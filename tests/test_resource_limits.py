"""What docs/reference/limits.md promises, in child processes that have little memory and CPU time."""

import datetime
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

from tokenloom.kinds.chat import sandbox

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory"),
]

PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
BIG = "{% set big = 'x' * 1000000 %}"
LARGE, STEPS = "makes a value of more than", "takes more than .* steps"


def repeated(expression, start="'x'"):
    return f"{{% set n = namespace(v={start}) %}}{{% for _ in range(99) %}}{{% set n.v = {expression} %}}{{% endfor %}}"


GREEDY = {
    "~": (repeated("n.v ~ n.v"), LARGE),
    "+": (repeated("n.v + n.v"), LARGE),
    "+ of lists": (repeated("n.v + n.v", "[1]"), LARGE),
    "a long ~": (BIG + "{{ " + " ~ ".join(["big"] * 3000) + " }}", LARGE),
    "a long +": (BIG + "{{ " + " + ".join(["big"] * 150) + " }}", LARGE),
    "tojson": (repeated("n.v | tojson"), LARGE),
    "tojson of a constant": ("{{ 'x'" + " | tojson" * 40 + " }}", LARGE),
    "tojson's indent": ("{{ [1] | tojson(indent=9999999999) }}", "indent"),
    "center": ("{{ 'x' | center(9999999999) }}", LARGE),
    "center as a method": ("{{ 'x'.center(9999999999) }}", LARGE),
    "zfill": ("{{ 'x'.zfill(9999999999) }}", LARGE),
    "expandtabs": ("{{ '\t'.expandtabs(1999999999) }}", LARGE),
    "indent": ("{{ ('\n' * 99999) | indent(99999, blank=true) }}", LARGE),
    "join": (BIG + "{{ range(99999) | map('string') | join(big) }}", LARGE),
    "join as a method": (BIG + "{{ ''.join([big] * 99999) }}", LARGE),
    "replace": (BIG + "{{ big | replace('x', big) }}", LARGE),
    "replace as a method": (BIG + "{{ big.replace('', big) }}", LARGE),
    "translate": (BIG + "{{ big.translate({120: big}) }}", LARGE),
    "%": ("{{ '%9999999999d' % 1 }}", LARGE),
    "format": ("{{ '%*d' | format(9999999999, 1) }}", LARGE),
    "format as a method": ("{{ '{:{}}'.format(1, 9999999999) }}", LARGE),
    "batch": ("{{ [1] | batch(9999999999, 0) | list }}", LARGE),
    "a block": (BIG + "{% set all %}{% for _ in range(99999) %}{{ big }}{% endfor %}{% endset %}", LARGE),
    "output": (BIG + "{% for _ in big %}{{ big }}{% endfor %}", "writes more than"),
    "nested loops": (BIG + "{% for a in big %}{% for b in big %}{% endfor %}{% endfor %}", STEPS),
    "loops over constants": ("{% for a in 'xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx' %}" * 9 + "{% endfor %}" * 9, STEPS),
    "loops over a filter": (BIG + "{% for a in big %}{% for b in big | select %}{% endfor %}{% endfor %}", STEPS),
    "a recursive loop": (BIG + "{% for a in 'x' recursive %}{{ loop(big) }}{% endfor %}", STEPS),
    "macros": ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", STEPS),
    "copies": (BIG + "{% for a in big %}{% set copy = big ~ a %}{% endfor %}", STEPS),
}


def capped(folder, sources, megabytes):
    (folder / "sources.json").write_text(json.dumps(sources))
    single = {"TOKENLOOM_CACHE": str(folder / "cache"), "TOKENLOOM_WORKERS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("capped.py"), folder / "sources.json", str(megabytes), "60"]
    done = subprocess.run(command, env=os.environ | single, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def write_packed(path, start, filler, megabytes, end=b""):
    """Frames one after another, so that a small file stands for a huge one."""
    path.write_bytes(
        zstandard.compress(start) + zstandard.compress(filler * (1 << 20)) * megabytes + zstandard.compress(end)
    )
    return str(path)


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    records = [{"prompt": "Hi", "completion": "Hello"}]
    sources = {name: {"records": records, "template": template + PLAIN} for name, (template, _) in GREEDY.items()}
    return capped(tmp_path_factory.mktemp("templates"), sources, 800)


@pytest.mark.parametrize("name", GREEDY)
def test_a_greedy_template_is_refused_within_the_cap(refusals, name):
    assert re.search(GREEDY[name][1], str(refusals[name]))


def test_a_template_may_build_up_a_long_conversation_piece_by_piece():
    template = (
        "{% set n = namespace(out='') %}{% for m in messages %}{% set n.out = n.out + m.replace('a', 'b') %}"
        "{% endfor %}{{ n.out | replace('b', 'c') }}"
    )
    for messages in (["a" * 1000] * 1000, ["a" * 30_000_000]):
        assert sandbox.render(template, {"messages": messages}, datetime.date.min) == "c" * sum(map(len, messages))


def test_a_document_of_100_megabytes_is_prepared_within_the_cap(tmp_path):
    path = write_packed(tmp_path / "a.jsonl.zst", b'{"text": "', b"word ", 20, b'"}\n')
    assert capped(tmp_path, {"long": {"files": path}}, 1200) == {"long": 1 + (100 << 20)}


def test_a_record_of_gigabytes_is_refused_within_the_cap(tmp_path):
    starts = {"jsonl": b'{"text": "', "json": b'[{"text": "', "csv": b"text\nshort\n", "txt": b""}
    sources = {
        form: {"files": write_packed(tmp_path / f"a.{form}.zst", start, b"x", 8000)} for form, start in starts.items()
    }
    sources["txt"]["document"] = "line"
    for form, message in capped(tmp_path, sources, 1500).items():
        assert re.search(rf"a\.{form}\.zst:\d: .*over the limit of 512 MB", message)


def test_nesting_is_read_up_to_the_limit_and_refused_past_it(tmp_path):
    sources = {}
    for depth in (128, 129, 2_000_000):
        record = '{"text": "abc", "deep": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"
        for form, text in (("jsonl", record), ("json", f"[{record}]")):
            (path := tmp_path / f"{depth}.{form}").write_text(text)
            sources[path.name] = {"files": str(path)}
    for name, outcome in capped(tmp_path, sources, 800).items():
        assert outcome == 4 if name.startswith("128.") else "nested more than 128 levels" in outcome
