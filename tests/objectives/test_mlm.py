"""objective: mlm, against the slow version and against what it promises."""

from collections import Counter

import numpy as np
import order_reference as reference
import pytest
from objective_cases import (
    BOS,
    CLS,
    CONTROLS,
    EOS,
    FIRST_WORD,
    LENGTHS,
    MASK,
    SEP,
    SIZE,
    UNK,
    count_targets,
    counting_texts,
    make_recipe,
    open_loader,
    piece_seeds,
    pieces_of,
    save_tokenizer,
)

import tokenloom as tl

TEXT_IDS = range(FIRST_WORD, SIZE)
CASES = [
    {"bos": False, "eos": False},
    {"bos": True, "shard_bytes": 200},
    {"bos": False, "layout": "pack"},
    {"bos": True, "eos": False, "layout": "pack", "shuffle": "blocks"},
    {"wrap": "<s> $A </s>", "bucket": 2},
    {"wrap": None},
    {"bos": True, "texts": counting_texts([301])},
    {"eos": False, "texts": counting_texts([1])},
    {"bos": True, "seq_len": 3},
    {"texts": ["? ? ?", "? 11 ? ? ? ? ? ? ? 12", "13 14 ? 15"]},
]


def restored(inputs, targets):
    return [given if target == -100 else target for given, target in zip(inputs, targets, strict=True)]


@pytest.mark.parametrize("keys", CASES, ids=str)
def test_each_piece_equals_the_slow_version_and_no_text_is_lost(tmp_path, keys):
    recipe = make_recipe(tmp_path, {"name": "mlm", "rate": 0.35}, epochs=2, seed=5, unknown_tokens="keep", **keys)
    documents = [ids.tolist() for ids in tl.prepare(recipe)["s"]["train"]]
    cls, sep = (BOS, EOS) if "<s>" in (keys.get("wrap") or "") else (CLS, SEP)
    seen = Counter()
    for batch in open_loader(recipe):
        for (segment, inputs, targets), seed in zip(pieces_of(batch), piece_seeds(batch, 5), strict=True):
            stored = documents[segment.document][segment.start : segment.start + segment.count]
            text = [token for token in stored if token not in (BOS, EOS)]
            hidden, answers = reference.masked(text, seed, 0.35, MASK, TEXT_IDS)
            assert (inputs, targets) == ([cls, *hidden, sep], [-100, *answers, -100])
            seen.update(text)
        assert batch.num_targets == count_targets(batch)
    assert seen == Counter(token for ids in documents * 2 for token in ids if token not in (BOS, EOS))


def test_the_fates_of_targets_are_80_10_10_and_each_pass_draws_anew(tmp_path):
    loader = open_loader(make_recipe(tmp_path, "mlm", counting_texts([100] * 6), seq_len=102, epochs=200), None)
    inputs, labels = (np.concatenate([loader[step][name] for step in range(200)]) for name in ("input_ids", "labels"))
    chosen = labels != -100
    assert set(chosen.sum(axis=1)) == {15}
    assert len({row.tobytes() for row in chosen}) == len(chosen)
    assert chosen.mean(axis=0)[1:-1] == pytest.approx(0.15, abs=0.04)
    hidden = inputs[chosen]
    assert np.mean(hidden == MASK) == pytest.approx(0.8, abs=0.01)
    assert np.mean(hidden == labels[chosen]) == pytest.approx(0.1, abs=0.01)
    assert hidden[hidden != MASK].min() >= FIRST_WORD <= labels[chosen].min()


def test_control_tokens_are_never_hidden_and_only_make_up_a_count(tmp_path):
    texts = ["? " * 10, "? 11 " + "? " * 8, "? 12 13 14 15 ? ? ? ? ?"]
    recipe = make_recipe(tmp_path, {"name": "mlm", "rate": 0.3}, texts, unknown_tokens="keep", epochs=20)
    for batch in open_loader(recipe):
        for segment, inputs, targets in pieces_of(batch):
            assert sum(target != -100 for target in targets) == 3
            assert targets.count(UNK) == [3, 2, 0][segment.document]
            assert inputs.count(UNK) == [10, 9, 6][segment.document]


def test_the_default_batch_is_one_piece_a_row_with_a_mask_and_unshifted_labels(tmp_path):
    loader = open_loader(make_recipe(tmp_path, "mlm"), None)
    batch = loader[0]
    assert loader.format == "padded"
    assert batch.keys() == {"input_ids", "attention_mask", "labels", "shift_labels", "num_items_in_batch"}
    assert batch["attention_mask"].sum(axis=1).tolist() == batch.lengths.tolist()
    assert len(batch.segments) == len(batch["input_ids"]) == 6
    for inputs, labels, length in zip(batch["input_ids"], batch["labels"], batch.lengths, strict=True):
        cls, *text, sep = restored(inputs[:length], labels[:length])
        assert (cls, sep) == (CLS, SEP)
        assert np.all(np.diff(text) == 1)


def test_a_document_without_the_eos_of_the_others_keeps_its_last_token(tmp_path):
    np.array([11, 12, EOS, 13, EOS, 14, 15, EOS, 16, 17], np.uint16).tofile(tmp_path / "tokens.bin")
    recipe = make_recipe(tmp_path, "mlm", shuffle=False)
    tokens = {"files": str(tmp_path / "tokens.bin"), "dtype": "uint16", "separator": EOS}
    recipe["sources"]["s"] = {"tokens": tokens, "objective": "mlm"}
    found = [restored(inputs, targets) for _, inputs, targets in pieces_of(open_loader(recipe)[0])]
    assert found == [[CLS, 11, 12, SEP], [CLS, 13, SEP], [CLS, 14, 15, SEP], [CLS, 16, 17]]


def test_stored_ends_are_not_doubled_and_serve_where_the_tokenizer_has_no_cls_and_sep(tmp_path):
    def pieces(recipe):
        return sorted(restored(inputs, targets) for _, inputs, targets in pieces_of(open_loader(recipe)[0]))

    wrapped = make_recipe(tmp_path, "mlm", [{"input_ids": [CLS, 11, 12, 13, SEP]}], seq_len=4)
    assert pieces(wrapped) == [[CLS, 11, 12, SEP], [CLS, 13, SEP]]
    tokenizer = save_tokenizer(tmp_path / "other.json", None, CONTROLS[:5])
    causal = make_recipe(tmp_path, "mlm", ["11 12 13"], tokenizer=tokenizer, bos=True, seq_len=4)
    assert pieces(causal) == [[BOS, 11, 12, EOS], [BOS, 13, EOS]]


def test_truncation_counts_the_text_that_it_loses(tmp_path):
    lost = sum(max(0, length - 14) for length in LENGTHS)
    with pytest.warns(tl.TokenloomWarning, match=f"leaves out {lost} tokens"):
        loader = open_loader(make_recipe(tmp_path, "mlm", bos=True, overflow="truncate"))
    assert sum(batch.lengths.sum() for batch in loader) == sum(LENGTHS) - lost + 2 * len(LENGTHS)


def test_a_tokenizer_without_a_mask_is_refused_and_one_can_be_named(tmp_path):
    with pytest.raises(tl.TokenloomError, match=r"no mask token.*tokens: \{mask: TOKEN\}"):
        open_loader(make_recipe(tmp_path, "mlm", tokenizer="bytes"))
    objective = {"name": "mlm", "tokens": {"mask": 254, "sep": 253}}
    inputs = open_loader(make_recipe(tmp_path, objective, ["a" * 14], tokenizer="bytes"))[0]["input_ids"][0].tolist()
    assert (inputs[0], inputs[-1], inputs.count(255)) == (255, 253, 1)
    assert 254 in inputs


def test_bytes_and_sources_of_the_next_token_are_refused(tmp_path):
    recipe = make_recipe(tmp_path, "mlm")
    for name in ("num_bytes", "row_bytes"):
        with pytest.raises(tl.TokenloomError, match="objective: mlm predicts other targets"):
            getattr(open_loader(recipe)[0], name)
    for other in (None, "fim"):
        recipe["sources"]["other"] = recipe["sources"]["s"] | {"objective": other}
        with pytest.raises(tl.TokenloomError, match=r"cannot share a batch\. Set objective: mlm on every source"):
            open_loader(recipe)
    recipe["sources"]["other"]["objective"] = {"name": "mlm", "rate": 0.4}
    assert all(batch.num_targets == count_targets(batch) for batch in open_loader(recipe))


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_piece_is_what_a_real_tokenizer_gives_for_its_text(tmp_path, hub, name):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(hub(name))
    texts = ["The loom weaves 12 threads.", "A shuttle.", "Warp and weft cross each other."]
    batch = open_loader(make_recipe(tmp_path, "mlm", texts, tokenizer=name, shuffle=False, batch_size=3), None)[0]
    expected = theirs(texts, padding=True)
    assert list(map(restored, batch["input_ids"], batch["labels"])) == expected["input_ids"]
    assert batch["attention_mask"].tolist() == expected["attention_mask"]
    assert theirs.mask_token_id in batch["input_ids"]
