"""`tokenloom schema` takes what recipes really hold, marks what they refuse, and has the manual's words."""

import functools
import json

import jsonschema
import pytest
import yaml
from docs.pages import PAGES, blocks
from recipe import key_tables

from tokenloom import Recipe, TokenloomError
from tokenloom.recipe import load_recipe
from tokenloom.recipe.schema import bare_schema, key_paths, recipe_schema

PHASES = "steps: 100\nphases: "
GOOD_AT_THE_TOP = [
    "sources: a.jsonl",
    "sources: [a.jsonl, b/]",
    "sources: {a: a.jsonl, b: [b.csv, c.csv]}",
    "total_tokens: 300e9",
    "total_tokens: 3.0e+11",
    "steps: forever",
    "shuffle: lanes",
    "drop_last: 'yes'",
    "seq_len: '4_096'",
    "skip_steps: [7, 100-199, [300, 310]]",
    "skip_steps: 100-199",
    PHASES + "[{from: 80%, ramp: 2.5%, batch_size: 8}, {from_tokens: 2e9, ramp: 20}]",
    PHASES + "[{from_step: 3, exclude: [bad.jsonl, {file: a.jsonl, line: 3, why: spam}]}]",
    "decontaminate: test.jsonl",
    "decontaminate: [a.jsonl, {against: [b.csv], fields: question, threshold: 0.9}]",
    "encoder: a/model",
    "encoder: {model: a/model, of: choices}",
    "epochs: null",
]
GOOD_IN_A_SOURCE = [
    "files: {train: a.csv, validation: [b.csv]}",
    "records: [one, {text: two}]",
    "tokens: train.bin",
    "tokens: {train: a.bin, validation: b.bin}",
    "tokens: {files: a.bin, dtype: uint16, separator: 50256}",
    "synthetic: 1e9",
    "synthetic: {tokens: 1000, id: 0}",
    "holdout: 0.01",
    "holdout: 1e-3",
    "holdout: 500",
    "holdout: {count: 500, by: author}",
    "dedupe: near",
    "dedupe: {threshold: 0.9}",
    "dedupe_against: wiki",
    "decontaminate: false",
    "exclude: {file: a.jsonl, line: 1}",
    "keep: topic",
    "keep: [topic, id]",
    "keep: {quality: meta.score, logps: {field: teacher, per: target}}",
    "fields: {prompt: [instruction, input], weight: null}",
    "where: {language: [en, de], score: {'>=': 3, '!=': null, not in: [7]}}",
    "map: [clean.py:fix, {function: clean.py:cut, args: {n: 3}, version: 2}]",
    "repeat: {by: quality, times: {5: 3, '>= 4': 1.5}}",
    "share: auto",
    "objective: mlm",
    "objective: {name: fim, spm: 0, tokens: [1, 2, <mid>]}",
    "objective: {name: mlm, tokens: {mask: 3}}",
    "date: 2024-05-01",
    "max_length: {state: 64}",
]
BAD_AT_THE_TOP = [
    "seq_length: 64",
    "holdout: 0.1",
    "seq_len: long",
    "seq_len: 0",
    "seq_len: 1.5",
    "batch_size: true",
    "shuffle: lane",
    "steps: never",
    "repeats: 5000",
    "skip_steps: ['10..20']",
    PHASES + "[{from: 0.8}]",
    PHASES + "[{from_step: 1, share: {a: 1}}]",
    PHASES + "[{from_step: 1, ramp: 0.1}]",
    "decontaminate: {threshold: 0.9}",
    "encoder: {model: a/model, of: answers}",
    "encoder: {model: a/model, of: []}",
]
BAD_IN_A_SOURCE = [
    "hold_out: 0.1",
    "seq_len: 64",
    "kind: chats",
    "layout: packed",
    "share: 1.5",
    "holdout: 1",
    "holdout: {fraction: 0.1, field: author}",
    "dedupe: fuzzy",
    "dedupe: {threshold: 0.01}",
    "tokens: {files: a.bin, dtype: float16}",
    "tokens: {files: a.bin, seperator: eos}",
    "keep: {logps: {field: teacher, per: tokens}}",
    "crop: {min_remaining: 8}",
    "exclude: {file: a.jsonl}",
    "objective: span",
    "objective: {name: mlm, spm: 0.5}",
    "objective: {name: mlm, tokens: [1, 2, 3]}",
    "objective: {name: fim, tokens: [1, 2]}",
    "max_length: 64",
]


@functools.cache
def validator():
    return jsonschema.Draft7Validator(recipe_schema())


def mistakes(keys):
    """An editor sees only JSON's types."""
    return [error.message for error in validator().iter_errors(json.loads(json.dumps(keys, default=str)))]


def recipes(at_the_top, in_a_source):
    cases = [({"sources": "a.jsonl"} | yaml.safe_load(text), text) for text in at_the_top]
    for text in in_a_source:
        source = yaml.safe_load(text)
        files = {} if source.keys() & {"files", "records", "tokens", "synthetic"} else {"files": "a.jsonl"}
        cases.append(({"sources": {"a": files | source}}, text))
    return pytest.mark.parametrize("keys", [pytest.param(keys, id=text) for keys, text in cases])


def test_the_command_prints_a_schema_that_describes_every_key(run, tmp_path):
    schema = run("schema").json
    run("schema", "-o", "saved.json")
    assert json.loads((tmp_path / "saved.json").read_bytes()) == schema
    jsonschema.Draft7Validator.check_schema(schema)
    assert not [path for path, key in key_paths(schema) if not key.get("description")]
    assert "over all ranks" in schema["properties"]["batch_size"]["description"]


def test_the_manual_has_each_key_once_and_no_other():
    in_the_manual = sorted(path for path, _, _ in key_tables.rows())
    assert in_the_manual == sorted({path for path, _ in key_paths(bare_schema())})


def test_the_descriptions_are_the_manuals():
    copied = json.loads(key_tables.COPY.read_bytes())
    assert copied == key_tables.descriptions(), "Run: python -m tests.recipe.key_tables"


@recipes(GOOD_AT_THE_TOP, GOOD_IN_A_SOURCE)
def test_short_forms_are_valid(keys):
    load_recipe(keys)
    assert not mistakes(keys)


@recipes(BAD_AT_THE_TOP, BAD_IN_A_SOURCE)
def test_a_misspelt_key_or_a_wrong_value_is_not(keys):
    with pytest.raises(TokenloomError):
        load_recipe(keys)
    assert mistakes(keys)


def test_a_recipe_that_extends_another_may_remove_keys_and_sources():
    assert not mistakes(yaml.safe_load("extends: base.yaml\nseed: null\nsources: {a: {layout: null}, b: null}"))
    assert mistakes({"extends": ["a.yaml", "b.yaml"]})


def test_every_recipe_of_the_manual_is_valid():
    found = {}
    for block in (block for page in PAGES for block in blocks(page) if block.language == "yaml"):
        keys = yaml.safe_load(block.text)
        if not keys.keys() <= {"extends", *Recipe.all_fields()}:  # the block shows some keys of a source
            keys = {"sources": {"a": keys}}
        found[str(block)] = mistakes(keys)
    assert len(found) > 10
    assert not {block: messages for block, messages in found.items() if messages}
