"""Weights on records of text, ids and choices. A token is a byte, and each record has a letter of its own."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import tokenloom as tl
from tokenloom.kinds.text import encoder as text_encoder

WEIGHTS = dict(zip("abcdefghi", [1, 0.25, 0, 3, 1, 1e-3, 2, 0, 7], strict=True))
TEXTS = {letter: letter * (3 + 2 * number) for number, letter in enumerate(WEIGHTS)}
RECORDS = {
    "text": lambda text: {"text": text},
    "ids": lambda text: {"input_ids": list(text.encode())},
    "masked": lambda text: {"input_ids": list(text.encode()), "loss_mask": [n % 3 != 0 for n in range(len(text))]},
    "choices": lambda text: {"question": text, "choices": ["x", "y"], "answer": len(text) % 4 // 2},
    "nested": lambda text: {"question": {"stem": text, "choices": ["x", "y"]}, "answer": 0},
    "classes": lambda text: {"text": text, "label": "xy"[len(text) % 4 // 2]},
}
KEYS = {"text": {"bos": False, "eos": False}, "ids": {"overflow": "split"}, "classes": {"kind": "choices"}}
pytestmark = pytest.mark.filterwarnings("ignore:.*(its weight is 0|questions are longer)")
FIELDS = {"text": {"text": "text"}, "ids": {"input_ids": "input_ids"}, "classes": {"question": "text"}}
FIM = {"name": "fim", "rate": 0.7, "tokens": [1, 2, 3]}
MLM = {"name": "mlm", "rate": 0.4, "tokens": {"mask": 1, "cls": 2, "sep": 3}}


def records(kind, name="loss_weight"):
    return [RECORDS[kind](TEXTS[letter]) | {name: weight} for letter, weight in WEIGHTS.items()]


def recipe(kind, rows=None, **keys):
    source = {} if "files" in keys else {"records": rows or records(kind)}
    return {"tokenizer": "bytes", "seq_len": 12, "batch_size": 6, "sources": {"s": source | KEYS.get(kind, {}) | keys}}


def targets_of(batch):
    return batch["targets" if "targets" in batch else "shift_labels"]


def served(data, split="train"):
    """The weight with which each letter is trained."""
    found = set()
    for batch in tl.Loader(data, split=split, tensors="numpy"):
        if "target" in batch:
            letters = [next((n for n in row if 96 < n < 123), -100) for row in batch["question_ids"].tolist()]
        else:
            letters = targets_of(batch).ravel().tolist()
        weights = batch.get("loss_weights", np.ones(len(letters))).ravel().tolist()
        found |= {(chr(n), round(weight, 6)) for n, weight in zip(letters, weights, strict=True) if 96 < n < 123}
    assert len(dict(found)) == len(found)
    return dict(found)


APPLIED = {letter: weight for letter, weight in WEIGHTS.items() if weight}
IGNORED = dict.fromkeys(WEIGHTS, 1)


def gradient(inputs, targets, weights):
    """Of the summed, weighted cross-entropy of a bigram model."""
    table = np.cos(np.outer(np.arange(256), np.arange(256)))
    errors = np.exp(table[inputs]) / np.exp(table[inputs]).sum(axis=1, keepdims=True)
    errors[np.arange(len(inputs)), targets] -= 1
    found = np.zeros_like(table)
    np.add.at(found, inputs, errors * np.asarray(weights)[:, None])
    return found


@pytest.mark.parametrize(
    ("ranks", "parts", "form"), [(1, 1, "shifted"), (2, 3, "flat"), (3, 2, "padded"), (2, 2, "hf")]
)
@pytest.mark.parametrize("kind", ["text", "masked", "choices"])
def test_the_gradient_is_that_of_a_loop_over_records(kind, ranks, parts, form):
    terms = []
    for letter, record in zip(WEIGHTS, records(kind), strict=True):
        count = {"text": len(TEXTS[letter]) - 1, "masked": sum(record.get("loss_mask", ())), "choices": 1}[kind]
        terms += [(ord(letter), record.get("answer", ord(letter)), record["loss_weight"])] * count
    expected = gradient(*map(list, zip(*terms, strict=True))) / sum(weight for *_, weight in terms)

    data = recipe(kind, **{} if kind == "choices" else {"layout": "pack"}) | {"seq_len": 24, "batch_size": 12}
    if kind == "choices":
        del data["seq_len"]
        form = None
    found = 0
    for rank in range(ranks):
        [batch] = tl.Loader(data, rank=rank, world_size=ranks, format=form, tensors="numpy")
        for micro in batch.split(parts):
            assert not micro.inputs.keys() & {"loss_weights", "num_items_in_batch"}
            if kind == "choices":
                inputs, targets = micro["question_ids"][:, 1], micro["target"]
            else:
                inputs, targets = micro["input_ids"], targets_of(micro)
            at = targets != -100
            assert not micro["loss_weights"][~at].any()
            found += gradient(inputs[at], targets[at], micro["loss_weights"][at]) / micro["num_items_in_batch"] / ranks
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("kind", ["text", "masked"])
@pytest.mark.parametrize(
    "keys",
    [
        {"layout": "concat"},
        {"layout": "concat", "isolate": True},
        {"layout": "random", "bos": True},
        {"layout": "pack", "overflow": "split", "repeat": 2},
        {"layout": "windows", "overflow": "split", "crop": {"probability": 0.5, "min_remaining": 2}},
    ],
)
def test_each_layout_gives_a_target_the_weight_of_its_record(kind, keys):
    data = recipe(kind, **keys) | {"epochs": 8}
    assert served(data) == APPLIED
    for batches in zip(*(tl.Loader(data, rank=n, world_size=2, tensors="numpy") for n in range(2)), strict=True):
        assert 2 * batches[0]["num_items_in_batch"] == pytest.approx(sum(one["loss_weights"].sum() for one in batches))


@pytest.mark.parametrize("layout", ["concat", "pack"])
def test_a_weighed_document_adds_up_to_its_records_weight(layout):
    sums = np.zeros(256)
    for batch in tl.Loader(recipe("text", layout=layout, weigh="documents"), tensors="numpy"):
        np.add.at(sums, batch["targets"], batch["loss_weights"])
    assert {chr(n): sums[n] for n in np.flatnonzero(sums)} == pytest.approx(APPLIED)


@pytest.mark.parametrize("layout", ["pack", "windows"])
@pytest.mark.parametrize("objective", [FIM, MLM])
def test_the_targets_of_an_objective_have_the_weight_of_their_record(objective, layout):
    data = recipe("text", objective=objective, layout=layout, bos=True, eos=4) | {"epochs": 3}
    for batch in tl.Loader(data, format="flat", tensors="numpy"):
        expected = []
        for segment in batch.segments:
            expected += [list(WEIGHTS.values())[segment.line - 1]] * (segment.count + segment.added)
        expected = np.where(batch["shift_labels"] == -100, 0, expected)
        np.testing.assert_allclose(batch["loss_weights"], expected, rtol=1e-6)
        assert batch["num_items_in_batch"] == pytest.approx(expected.sum())


@pytest.mark.parametrize("kind", FIELDS)
@pytest.mark.parametrize("has_fields", [False, True])
def test_a_clear_name_is_applied_with_or_without_fields(kind, has_fields):
    rows = [row | {"weight": 70} for row in records(kind, "Sample_Weight")]
    assert served(recipe(kind, rows, **{"fields": FIELDS[kind]} if has_fields else {})) == APPLIED


@pytest.mark.parametrize("kind", ["ids", "choices", "nested"])
def test_a_bare_weight_is_applied_beside_ids_or_listed_choices(kind):
    rows = records(kind, "weight")
    assert served(recipe(kind, rows)) == APPLIED
    assert served(recipe(kind, rows, fields={"weight": None})) == IGNORED


@pytest.mark.parametrize("kind", ["text", "classes"])
@pytest.mark.parametrize("has_fields", [False, True])
def test_a_bare_weight_beside_a_text_is_a_question_and_each_answer_works(kind, has_fields):
    rows = records(kind, "Weight")
    with pytest.raises(tl.TokenloomError, match=r'"Weight" is 0.25, which may be') as error:
        served(recipe(kind, rows, **{"fields": FIELDS[kind]} if has_fields else {}))
    answers = map(yaml.safe_load, re.findall(r"set (fields: .*?})\.", str(error.value)))
    assert [served(recipe(kind, rows, **answer)) for answer in answers] == [APPLIED, IGNORED]


@pytest.mark.parametrize("kind", FIELDS)
def test_what_is_no_weight_or_is_kept_changes_no_batch(kind):
    rows = [row | {"weight": [1, "1.0", "3 kg", None][n % 4]} for n, row in enumerate(records(kind, "other"))]
    for data in (recipe(kind, rows), recipe(kind, keep=["loss_weight"])):
        assert "loss_weights" not in tl.Loader(data)[0]
        assert served(data) == IGNORED


def test_a_weight_in_the_state_or_the_text_is_no_weight_of_the_loss():
    rows = [row | {"height": 2} for row in records("classes", "weight")]
    assert served(recipe("classes", rows, fields={"question": "text", "state": "height, weight"})) == IGNORED
    assert served(recipe("text", records("text", "weight"), fields={"text": "{text} {weight}"})) == IGNORED


def test_any_field_can_be_named_and_a_misspelled_one_is_refused():
    rows = [{"text": text, "meta": {"q": WEIGHTS[letter]}} for letter, text in TEXTS.items()]
    assert served(recipe("text", [*rows, {"text": "zz"}], fields={"weight": "meta.q"})) == APPLIED | {"z": 1}
    with pytest.raises(tl.TokenloomError, match=r'no "meta\.z" field'):
        served(recipe("text", rows, fields={"weight": "meta.z"}))
    data = recipe("choices", records("choices", "score"), fields={"weight": "score"})
    assert served(data) == APPLIED
    assert "score" not in tl.Loader(data)[0]


@pytest.mark.parametrize("kind", ["text", "ids", "choices"])
@pytest.mark.parametrize("bad", [-1, "nan", "heavy", [0.5], 1e300])
def test_a_bad_weight_is_a_bad_record(kind, bad):
    rows = [*records(kind), RECORDS[kind]("zz") | {"loss_weight": bad}]
    with pytest.raises(tl.TokenloomError, match=r"10: .*(Use 0 or more|float32 cannot hold)"):
        served(recipe(kind, rows))


def test_two_weights_that_differ_are_refused():
    with pytest.raises(tl.TokenloomError, match="different weights"):
        served(recipe("text", [{"text": "aa", "loss_weight": 2, "sample_weight": 0}]))


def test_tables_have_weights_too(tmp_path):
    table = pa.table({"body": ["aa"] * 499 + ["bb", "cc"], "lossWeight": [1] * 499 + [0, 2]})
    pq.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.csv").write_text("body,loss_weight\naa,\nbb,0\ncc,2\n")
    assert served(recipe("text", files=str(tmp_path / "a.parquet"), fields={"text": "body"})) == {"a": 1, "c": 2}
    assert served(recipe("text", files=str(tmp_path / "a.csv"))) == {"a": 1, "c": 2}


def test_a_text_that_is_tokenized_in_pieces_has_its_weight(monkeypatch):
    monkeypatch.setattr(text_encoder, "_LONG", 8)
    assert served(recipe("text")) == APPLIED


def test_both_parts_of_one_text_have_its_weight():
    data = recipe("text", [{"text": "aaaa\n" * 40, "loss_weight": 3}], holdout=0.2)
    assert served(data) == served(data, "validation") == {"a": 3}


@pytest.mark.parametrize("kind", ["text", "ids", "choices"])
def test_a_state_notices_an_edited_weight(kind):
    saved = tl.Loader(recipe(kind) | {"epochs": 3})
    next(iter(saved))
    rows = records(kind)
    rows[1]["loss_weight"] = 0.5
    with pytest.raises(tl.TokenloomError):
        tl.Loader(recipe(kind, rows) | {"epochs": 3}).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("kind", ["text", "choices"])
def test_weights_are_reported_and_survive_a_copy_that_older_readers_refuse(kind, run, tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe(kind, records(kind)[:2] + records(kind), dedupe=True)))
    said = str(run("prepare", str(tmp_path / "recipe.yaml"), "--out", str(tmp_path / "out")))
    assert "weighted by" in said and "its weight is 0" in said
    shown = run("show", str(tmp_path / "recipe.yaml"), "--step", "0", "--full").out
    assert re.search(r"weights?: +(0\.25|2|3|7)\b", shown)
    assert served(recipe(kind) | {"sources": {"s": {"store": str(tmp_path / "out")}}}) == APPLIED
    assert [json.loads(path.read_text())["version"] for path in (tmp_path / "out").rglob("manifest.json")] == [2]
