import json
import pickle
import shutil
from collections import Counter

import numpy as np
import pytest
from choice_cases import ROW, assert_same, load, quiz, recipe, rows
from corpora import jsonl
from order_reference import draw, key

import tokenloom as tl
from tokenloom.tokenizer.byte import ByteTokenizer

SHUFFLED = {"shuffle": True, "epochs": 3, "batch_size": 6}
INPUTS = {"question_ids", "question_mask", "choice_ids", "choice_mask", "choice_present"}


def test_a_batch_has_only_what_the_data_has():
    assert load(quiz(4))[0].keys() == INPUTS | {"target", "row_present"}
    batch = load([ROW | {"soft": [1, 1, 2], "teacher_logits": [1, 2, 3], "score": 0}])[0]
    assert {"soft", "teacher_logits", "score"} < batch.keys()
    assert batch.inputs.keys() == INPUTS


def test_unlabelled_rows_are_kept_and_what_is_missing_is_marked():
    known = {"question": "a", "choices": ["x", "y"], "answer": 0, "soft": [1, 1], "logits": [1, 2], "score": 0}
    batch = load([known, ROW], {"batch_size": 3})[0]
    assert batch["row_present"].tolist() == [True, True, False]
    assert batch["target"].tolist() == [0, -100, -100]
    for name in ("soft", "teacher_logits", "score"):
        assert batch[f"{name}_present"].tolist() == [True, False, False]
    assert batch["choice_present"].sum(axis=1).tolist() == [2, 3, 0]
    assert not batch["choice_mask"][~batch["choice_present"]].any()
    assert batch["teacher_logits"][0].tolist() == [1, 2, -1e4]
    assert np.isfinite(batch["teacher_logits"].astype(np.float16)).all()


def test_each_distinct_text_is_tokenized_once(monkeypatch):
    seen, encode = Counter(), ByteTokenizer.encode_batch
    monkeypatch.setattr(
        ByteTokenizer, "encode_batch", lambda self, texts, *rest: seen.update(texts) or encode(self, texts, *rest)
    )
    for split in ("train", "test"):
        list(
            tl.Loader(
                recipe({"train": [ROW] * 50, "test": [ROW]}, held_out_copies="keep"),
                split=split,
                shard_bytes=256,
                tensors="numpy",
            )
        )
    assert [seen[text] for text in ("Which?", "red", "green", "blue")] == [1] * 4


def test_batches_are_trimmed_unless_their_width_is_fixed():
    def shapes(top, **keys):
        batches = load([record | {"state": "s" * k} for k, record in enumerate(quiz(12))], top, **keys)
        return [(b["state_ids"].shape[1], b["question_ids"].shape[1], *b["choice_ids"].shape[1:]) for b in batches]

    extra = shapes({})[0][1] - 2
    assert shapes({}) == [
        (3 + extra, 2 + extra, 5, 5 + extra),
        (7 + extra, 2 + extra, 6, 6 + extra),
        (11 + extra, 3 + extra, 6, 6 + extra),
    ]
    assert set(shapes({"fixed_width": True})) == {shapes({})[-1]}
    assert set(shapes({"fixed_width": True}, max_length={"state": 20, "question": 9, "choice": 8})) == {(20, 9, 6, 8)}


def test_truncation_keeps_cls_and_sep_and_is_counted(bert, tmp_path, command):
    long = "my card is lost please help"
    path = jsonl(tmp_path / "a.jsonl", [{"state": long, "question": long, "choices": [long, "red"]}] * 2)
    keys = recipe(path, {"tokenizer": bert}, max_length={"state": 5, "question": 4, "choice": 3})
    with pytest.warns(tl.TokenloomWarning, match="longer than"):
        batch = tl.Loader(keys, tensors="numpy")[0]
    assert batch["state_ids"][0].tolist() == [2, 5, 6, 7, 3]
    assert batch["question_ids"][0].tolist() == [2, 5, 6, 3]
    assert batch["choice_ids"][0].tolist() == [[2, 5, 3], [2, 17, 3]]
    counts = json.loads(command("prepare", keys, "--json")[1])["sources"]["quiz"]["counts"]
    assert [counts[f"{name}_truncated"] for name in ("states", "questions", "choices", "tokens")] == [2, 1, 1, 15]
    assert "2 states are longer than 5 tokens" in command("plan", keys)[1]
    with pytest.raises(tl.TokenloomError, match="adds 2 tokens"):
        load(path, {"tokenizer": bert}, max_length={"choice": 2})


def test_control_strings_stay_text_unless_they_are_parsed(bert):
    records = [{"state": "[SEP]", "question": "[SEP]", "choices": ["[SEP]"]}]
    for way, separators in (("text", 1), ("parse", 2)):
        batch = load(records, {"tokenizer": bert}, special_tokens=way, unknown_tokens="keep")[0]
        assert [(batch[f"{name}_ids"] == 3).sum() for name in ("state", "question", "choice")] == [separators] * 3


@pytest.mark.parametrize("probability", [0.5, 1])
def test_dropout_keeps_the_answer_the_likeliest_and_two_choices(probability):
    row = {"question": "a", "choices": list("uvwxyz")}
    soft, logits = np.array([1, 1, 1, 4, 2, 1]), [0, 1, 2, 3, 4, 5]
    records = [row | {"answer": 1, "soft": soft, "teacher_logits": logits}, row | {"teacher_logits": logits}, row]
    batch = load([*records, row | {"choices": ["u"]}] * 50, {"batch_size": 200}, choice_dropout=probability)[0]
    kept = batch["choice_present"]
    assert kept[0::4, [1, 3]].all() and kept[1::4, 5].all()
    assert (kept.sum(axis=1) >= [2, 2, 2, 1] * 50).all() and not kept[3::4, 1:].any()
    assert kept[2::4].any(axis=0).all() and not kept[2::4].all(axis=0).any()
    np.testing.assert_allclose(batch["soft"][0::4], soft * kept[0::4] / (soft * kept[0::4]).sum(1)[:, None], 1e-6)
    np.testing.assert_array_equal(batch["teacher_logits"][0::4], np.where(kept[0::4], logits, -1e4))
    assert not batch["choice_mask"][~kept].any() and not batch["choice_ids"][~kept].any()


def test_dropout_draws_as_the_order_specifies():

    records = [{"question": "a", "choices": list("uvwxyz"), "answer": 0}] * 20
    loader = load(records, {"batch_size": 20, "epochs": 2, "seed": 7}, choice_dropout=0.75)
    for number, batch in enumerate(loader):
        for row, kept in enumerate(batch["choice_present"].tolist()):
            luck = [draw(key(7, "quiz", "choice dropout"), number, row * 2**20 + c) for c in range(6)]
            others = {c for c in range(1, 6) if luck[c] >= 3 * 2**61} or {max(range(1, 6), key=luck.__getitem__)}
            assert kept == [c == 0 or c in others for c in range(6)]


def test_only_training_drops_choices():
    keys = recipe({"train": quiz(20), "test": quiz(20)}, choice_dropout=0.9, held_out_copies="keep")
    for arguments in ({"split": "test"}, {"augment": False}):
        assert_same(tl.Loader(keys, tensors="numpy", **arguments), load(quiz(20)))


@pytest.mark.filterwarnings("ignore:batch_size")
@pytest.mark.parametrize("world_size", [2, 4])
def test_ranks_hold_the_rows_and_draws_of_one_device(world_size):
    keys = recipe(quiz(23, state="s"), SHUFFLED, choice_dropout=0.5)
    for rank in range(world_size):
        part = tl.Loader(keys, rank=rank, world_size=world_size, tensors="numpy")
        for whole, own in zip(tl.Loader(keys, tensors="numpy"), part, strict=True):
            for name, values in whole.items():
                np.testing.assert_array_equal(own[name][: len(values[rank::world_size])], values[rank::world_size])


def test_a_resumed_run_has_the_same_draws():
    def make(**keys):
        return load(quiz(23), SHUFFLED, **{"choice_dropout": 0.5} | keys)

    whole, stopped, resumed = list(make()), make(), make()
    stopped.seek(5)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert_same(resumed, whole[5:])
    assert_same(pickle.loads(pickle.dumps(stopped)), whole[5:])
    for name, keys in (("choice_dropout", {"choice_dropout": 0.4}), ("wording", {"labels": str.upper})):
        with pytest.raises(tl.TokenloomError, match=name):
            make(**keys).load_state_dict(stopped.state_dict())


def test_micro_batches_are_slices_of_the_batch():
    batch = load(quiz(12), SHUFFLED, choice_dropout=0.5)[0]
    assert_same(batch.split(2), [{name: values[at : at + 3] for name, values in batch.items()} for at in (0, 3)])


def test_batches_do_not_depend_on_shards(tmp_path):
    records = [record | {"state": "s" * (k % 7), "score": k} for k, record in enumerate(quiz(60))]
    path, keys = jsonl(tmp_path / "a.jsonl", records), {"holdout": 0.2, "dedupe": True, "choice_dropout": 0.3}
    assert_same(load(path, SHUFFLED, **keys), load(path, SHUFFLED | {"shard_bytes": 500}, **keys))


def test_a_holdout_keeps_the_copies_of_a_question_together():
    keys = recipe([{"text": f"q{k % 30}", "label": k % 7} for k in range(60)] * 2, holdout=0.3, dedupe=True)
    train, held = (rows(tl.Loader(keys, split=split, tensors="numpy")) for split in ("train", "validation"))
    assert len(train) + len(held) == 60
    assert {row[0] for row in train}.isdisjoint(row[0] for row in held)


def test_sources_mix_by_rows():
    rare = {"records": [{"text": "long " * 50, "label": "a", "score": 1}], "kind": "choices", "share": 0.25}
    loader = load(None, {"sources": {"quiz": {"records": quiz(30)}, "rare": rare}, "steps": 10, "shuffle": True})
    for batch in loader:
        assert batch["score_present"].tolist() == [name == "rare" for name in batch.sources]
        assert batch.sources.count("rare") == 1
        assert all(choices[target] == ("a" if "long" in q else q) for q, choices, target in rows([batch]))


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ({"sources": {"a": {"records": [ROW]}, "b": {"records": ["text"]}}}, "cannot share a batch"),
        ({"sources": {"a": {"records": [ROW]}, "b": {"records": [ROW | {"state": 1}]}}}, "different states"),
        ({"sources": {"a": {"records": [ROW], "layout": "pack"}}}, "layout"),
        ({"sources": {"a": {"records": ["text"]}}, "fixed_width": True, "seq_len": 8}, "needs sources of kind"),
        ({"bucket": 4}, "bucket"),
    ],
)
def test_keys_and_sources_that_do_not_fit_are_refused(top, message):
    with pytest.raises(tl.TokenloomError, match=message):
        load([ROW], top)


def test_a_store_serves_without_its_files_and_cache(tmp_path, cache, command):
    path = jsonl(tmp_path / "a.jsonl", [{"text": f"q{k}", "label": f"l_{k % 5}"} for k in range(20)])
    keys = {"labels": str.upper, "choice_dropout": 0.5}
    expected = list(load(path, SHUFFLED, **keys))
    assert command("prepare", recipe(path), "--out", tmp_path / "out")[0] == 0
    path.unlink()
    shutil.rmtree(cache)
    assert_same(load(None, SHUFFLED | {"tokenizer": None}, store=tmp_path / "out", **keys), expected)


def test_show_marks_the_answer_soft_labels_and_dropped_choices(tmp_path, command):
    record = ROW | {"state": {"log": "a\x1b[31m", "grid": [1, 2]}, "answer": 1, "soft": [1, 1, 2], "score": 0.5}
    keys = recipe(jsonl(tmp_path / "a.jsonl", [record]), {"batch_size": 2}, choice_dropout=1)
    status, out = command("show", keys)
    assert status == 0
    assert "a.jsonl:1" in "".join(out.split())
    for line in ("state_grid: 1 2", r"state_log: a\x1b[31m", "question: Which?", "score: 0.5", "row 1: empty"):
        assert line in out
    assert "  x  0 red\n  *  1 (soft 0.333) green\n     2 (soft 0.667) blue\n" in out
    row = json.loads(command("show", keys, "--json")[1])["rows"][0]["detail"]
    assert (row["line"], [choice["dropped"] for choice in row["choices"]]) == (1, [True, False, False])


def test_show_shortens_a_long_list_but_keeps_the_answer(tmp_path, command):
    keys = recipe(jsonl(tmp_path / "a.jsonl", [{"text": "a", "label": k} for k in range(30)]))
    out = command("show", keys, "--step", 7, "--rows", 1)[1]
    assert "* 29 29" in out and "18 more" in out
    assert "more" not in command("show", keys, "--full")[1].replace(str(tmp_path), "")
