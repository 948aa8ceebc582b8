"""`loss_weights` against weights that are written out by hand. A token is a byte, so each letter names its weight."""

import json
import pickle
from collections import Counter

import numpy as np
import pytest

import tokenloom as tl

WEIGHTS = {"a": 1, "b": 0.25, "c": 3, "d": 1e-3}
pytestmark = pytest.mark.filterwarnings("ignore:.*are truncated")
FORMATS = ["shifted", "hf", "flat", "padded"]


def turns(*answers):
    asked = {"role": "user", "content": "??"}
    return {"messages": [one for answer in answers for one in (asked, {"role": "assistant"} | answer)]}


def text(content, weight):
    return {"type": "text", "text": content, "weight": weight}


def record(number):
    """The first twenty have no weight, and the others have them on the record, the turns or the blocks."""
    size = 1 + number % 7
    if number < 20:
        return turns({"content": "a" * (1 + number)})
    return [
        turns({"content": "b" * size}) | {"weight": 0.25},
        turns({"content": "c" * size, "weight": 3}, {"content": "?", "weight": 0}, {"content": "d", "weight": "1e-3"}),
        turns({"content": [text("a" * size, 1), text("bb", 0.25), text("?", 0), text("c", 3)]}),
        turns({"content": [text("c" * size, 0.5), text("a", 1 / 6)], "weight": 3}) | {"weight": 2},
    ][number % 4]


def recipe(records=None, weigh=None, **keys):
    source = {"records": records or list(map(record, range(48))), "template": "none", "bos": False, "eos": False}
    source |= {"weigh": weigh} if weigh else {}
    return {"tokenizer": "bytes", "seq_len": 24, "batch_size": 6, "sources": {"chat": source}} | keys


def targets_of(batch):
    return batch["targets" if "targets" in batch else "shift_labels"]


def by_letter(batch):
    table = np.zeros(357, np.float32)  # -100 is 257
    table[:256] = 1
    table[list(map(ord, WEIGHTS))] = list(WEIGHTS.values())
    return table[targets_of(batch)]


def assert_weighted_by_letter(data, ranks=1, **arguments):
    loaders = [tl.Loader(data, rank=rank, world_size=ranks, tensors="numpy", **arguments) for rank in range(ranks)]
    seen = set()
    for batches in zip(*loaders, strict=True):
        total = sum(by_letter(batch).sum(dtype=np.float64) for batch in batches)
        for batch in batches:
            for part in (batch, *batch.split(2)):
                assert part["loss_weights"].dtype == np.float32
                np.testing.assert_allclose(part["loss_weights"], by_letter(part), rtol=1e-6)
                assert part["num_items_in_batch"] * ranks == pytest.approx(total, rel=1e-6)
            seen.update(batch["loss_weights"].flat)
    assert len(seen) == 5


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_weights_line_up_with_targets_and_add_up_over_ranks(form, ranks):
    data = recipe()
    data["sources"]["web"] = {"records": [{"text": "xyz" * n} for n in range(1, 9)], "layout": "pack"}
    assert_weighted_by_letter(data, ranks, format=form)


@pytest.mark.parametrize(
    "keys",
    [
        {"layout": "concat"},
        {"layout": "concat", "isolate": True},
        {"layout": "windows", "overflow": "split", "crop": {"probability": 0.5, "min_remaining": 2}},
        {"overflow": "split", "repeat": 2},
        {"overflow": "truncate", "per_turn": True},
    ],
)
def test_weights_follow_their_tokens_in_every_layout(keys):
    data = recipe(seq_len=12)
    data["sources"]["chat"] |= keys
    assert_weighted_by_letter(data, 2)


@pytest.mark.parametrize("kind", ["text", "chat"])
@pytest.mark.parametrize(
    "keys",
    [
        {"layout": "concat"},
        {"layout": "concat", "isolate": True},
        {"layout": "pack", "overflow": "split"},
        {"layout": "pack", "overflow": "truncate"},
        {"layout": "windows", "overflow": "split"},
    ],
)
def test_each_document_weighs_one_however_it_is_cut(kind, keys):
    texts = {letter: letter * (2 + 3 * number) for number, letter in enumerate("efghijklm")}
    records = [{"text": one} if kind == "text" else turns({"content": one}) for one in texts.values()]
    data = recipe(records, seq_len=8, batch_size=4, weigh="documents")
    data["sources"]["chat"] |= keys
    if kind == "text":
        del data["sources"]["chat"]["template"]
    sums = Counter()
    for batch in tl.Loader(data, tensors="numpy"):
        assert batch["num_items_in_batch"] == pytest.approx(batch["loss_weights"].sum())
        for target, weight in zip(batch["targets"].flat, batch["loss_weights"].flat, strict=True):
            sums[chr(target) if target >= 0 else None] += float(weight)
    assert sums.pop(None, 0) == 0
    assert sums == pytest.approx(dict.fromkeys(texts, 1))


def test_a_conversation_that_is_cut_after_an_answer_weighs_as_a_whole_one():
    data = recipe([turns({"content": "cccc", "weight": 3}, {"content": "a" * 30})], weigh="documents")
    data["sources"]["chat"]["overflow"] = "turns"
    with pytest.warns(tl.TokenloomWarning):
        [batch] = tl.Loader(data, tensors="numpy")
    assert batch["loss_weights"][batch["targets"] >= 0].tolist() == [0.75] * 4


def test_micro_batches_of_a_budget_keep_their_weights():
    for batch in tl.Loader(recipe(), format="padded", tensors="numpy"):
        for micro in batch.split(max_tokens=40):
            np.testing.assert_allclose(micro["loss_weights"], by_letter(micro), rtol=1e-6)
            assert micro["num_items_in_batch"] == pytest.approx(by_letter(batch).sum())


def test_a_records_weight_is_that_of_its_document():
    data = recipe([turns({"content": "cccc"}) | {"weight": 3}, turns({"content": "aa"})], weigh="documents")
    [batch] = tl.Loader(data, tensors="numpy")
    assert sorted(batch["loss_weights"][batch["targets"] >= 0]) == [0.5] * 2 + [0.75] * 4
    assert batch["num_items_in_batch"] == 4


@pytest.mark.parametrize("loss", ["assistant", "all"])
def test_an_answers_stop_has_its_weight(loss):
    records = [turns({"content": "é", "weight": 4}, {"content": [text("x", 1), text("y", 6)]}) | {"weight": 0.5}]
    source = {"records": records, "template": "builtin", "system": "Be brief.", "loss": loss}
    [batch] = tl.Loader(recipe(sources={"chat": source}, seq_len=256), tensors="numpy")
    found = {w: bytes(batch["targets"][batch["loss_weights"] == w].tolist()).decode() for w in (0.5, 2, 3)}
    assert found[2].startswith("é") and found[3].startswith("y")
    assert found[2][1:].strip() == found[3][1:].strip() != ""
    assert found[0.5] == "x" if loss == "assistant" else "Be brief." in found[0.5]


def test_weights_of_zero_and_one_change_no_batch():
    data = recipe([turns({"content": "a", "weight": 1.0}, {"content": "?", "weight": 0}) | {"weight": 1}])
    assert "loss_weights" not in tl.Loader(data)[0]
    assert "labels" in tl.Loader(data, format="hf")[0]


def test_a_model_gets_no_labels_with_which_it_would_ignore_the_weights():
    batch = tl.Loader(recipe(), format="hf", tensors="numpy")[0]
    assert "labels" not in batch
    assert "loss_weights" not in batch.inputs
    assert "loss_weights" not in pickle.loads(pickle.dumps(batch)).inputs


def test_an_edited_weight_is_edited_data():
    def loader(weight, **keys):
        return tl.Loader(recipe([turns({"content": "a"}) | {"weight": weight}], epochs=20, **keys))

    saved = loader(2)
    next(iter(saved))
    loader(2).load_state_dict(saved.state_dict())
    for other in (loader(3), loader(2, weigh="documents")):
        with pytest.raises(tl.TokenloomError):
            other.load_state_dict(saved.state_dict())


@pytest.mark.parametrize(
    ("given", "keys", "message"),
    [
        (turns({"content": "a"}) | {"weight": -1}, {}, "Use 0 or more"),
        (turns({"content": "a", "weight": "nan"}), {}, "Use 0 or more"),
        (turns({"content": "a", "weight": 1e30}) | {"weight": 1e30}, {}, "float32 cannot hold"),
        (turns({"content": "a", "loss": 2.3}), {}, "Use 0 or 1"),
        (turns({"content": "a", "weight": 2, "loss_weight": 3}), {}, "the weights 2 and 3"),
        (turns({"content": [{"type": "thinking", "text": "b", "weight": 2}, "a"]}), {}, "weighs only its reasoning"),
        ({"prompt": "?", "chosen": "a", "rejected": "b", "weight": 2}, {}, "pairs and prompts have no weights"),
        ({"prompt": "?", "chosen": turns({"content": "a", "weight": 2})["messages"], "rejected": "b"}, {}, "a pair's"),
        ({"prompt": "?", "chosen": "a", "rejected": "b"}, {"weigh": "documents"}, "nothing to kind: pairs"),
    ],
)
def test_what_cannot_be_applied_is_refused(given, keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.Loader(recipe([given], **keys))


def test_documents_are_not_weighed_under_an_objective_or_quietly_beside_targets():
    web = {"records": [{"text": "xyz"}], "weigh": "documents"}
    with pytest.raises(tl.TokenloomError, match="objective: fim draws others"):
        tl.Loader(recipe(sources={"web": web | {"objective": "fim"}}))
    with pytest.warns(tl.TokenloomWarning, match='as much as one target of "chat"'):
        tl.Loader(recipe(sources=recipe()["sources"] | {"web": web}))


def test_a_transform_that_removes_targets_removes_their_weight():
    def without_c(batch):
        batch["targets"][batch["targets"] == ord("c")] = -100
        return batch

    arguments = {"tensors": "numpy", "transform": without_c, "world_size": 2, "recount": True}
    for batches in zip(*(tl.Loader(recipe(), rank=rank, **arguments) for rank in range(2)), strict=True):
        for batch in batches:
            np.testing.assert_allclose(batch["loss_weights"], by_letter(batch), rtol=1e-6)
            assert 2 * batch["num_items_in_batch"] == pytest.approx(sum(by_letter(one).sum() for one in batches))


@pytest.fixture
def on_disk(tmp_path):
    """A recipe of two files, of which the first has no weight. Some records are copies, which `dedupe` leaves out."""
    for name, numbers in (("one", range(20)), ("two", range(20, 90))):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(record(n)) + "\n" for n in numbers))
    data = recipe()
    del data["sources"]["chat"]["records"]
    data["sources"]["chat"] |= {"files": str(tmp_path / "*.jsonl"), "dedupe": True}
    (tmp_path / "recipe.yaml").write_text(json.dumps(data))
    return str(tmp_path / "recipe.yaml")


def test_show_and_export_name_the_weights(run, on_disk, tmp_path):
    assert "0.25 for " in "".join(str(run("show", on_disk, "--step", str(step))) for step in range(2))
    assert "cannot keep its weights" in str(
        run("export", on_disk, "--to", "megatron", "--without-mask", "--out", str(tmp_path / "m"))
    )


def test_weights_survive_a_copy_to_a_remote_store(run, on_disk, s3):
    run("prepare", on_disk, "--out", f"{s3}/out")
    assert_weighted_by_letter(recipe(sources={"chat": {"store": f"{s3}/out"}}), 2)
