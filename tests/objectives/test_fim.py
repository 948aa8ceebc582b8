"""objective: fim, against the slow version and against what it promises."""

from collections import Counter

import numpy as np
import order_reference as reference
import pytest
from corpora import jsonl
from objective_cases import (
    BOS,
    CONTROLS,
    EOS,
    FIRST_WORD,
    LENGTHS,
    MID,
    PRE,
    SUF,
    count_targets,
    counting_texts,
    make_recipe,
    open_loader,
    piece_seeds,
    pieces_of,
    save_tokenizer,
)

import tokenloom as tl

pytestmark = pytest.mark.filterwarnings("ignore:.*(is repeated about|have no target)")
CASES = [
    {"bos": True},
    {"bos": False, "shard_bytes": 200},
    {"bos": True, "eos": False, "shuffle": "blocks"},
    {"bos": False, "eos": False, "layout": "windows", "bucket": 3},
    {"bos": True, "texts": counting_texts([301])},
    {"bos": True, "texts": counting_texts([12])},
    {"bos": True, "seq_len": 5, "repeat": 2},
]


@pytest.mark.parametrize("keys", CASES, ids=str)
def test_each_piece_equals_the_slow_version(tmp_path, keys):
    recipe = make_recipe(tmp_path, {"name": "fim", "rate": 0.7, "spm": 0.4}, epochs=3, seed=5, **keys)
    documents = [ids.tolist() for ids in tl.prepare(recipe)["s"]["train"]]
    for batch in open_loader(recipe):
        for (segment, inputs, targets), seed in zip(pieces_of(batch), piece_seeds(batch, 5), strict=True):
            piece = documents[segment.document], segment.start, segment.count
            tokens = reference.fill_in_the_middle(*piece, seed, 0.7, 0.4, (PRE, SUF, MID), BOS, EOS)
            assert (inputs, targets) == (tokens[:-1], tokens[1:])
        assert batch.num_targets == count_targets(batch) == batch.lengths.sum()


@pytest.mark.parametrize("rate", [0, 0.5, 1])
def test_each_token_of_text_is_a_target_once_in_each_pass(tmp_path, rate):
    loader = open_loader(make_recipe(tmp_path, {"name": "fim", "rate": rate}, bos=True, epochs=2))
    for epoch in range(2):
        found = Counter(token for batch in loader.epoch(epoch) for token in batch["targets"].ravel().tolist())
        words = {token: count for token, count in found.items() if token >= FIRST_WORD}
        assert words == dict.fromkeys(range(FIRST_WORD, FIRST_WORD + sum(LENGTHS)), 1)
        assert found[SUF] == found[MID]
        assert bool(found[MID]) == bool(rate)


def test_a_sample_is_whole_with_bos_first_and_eos_last(tmp_path):
    for batch in open_loader(make_recipe(tmp_path, {"name": "fim", "rate": 1, "spm": 0}, bos=True)):
        for segment, inputs, targets in pieces_of(batch):
            tokens = [*inputs, targets[-1]]
            head = [BOS, PRE] if segment.start == 0 else [PRE]
            assert (tokens[: len(head)], tokens[-1]) == (head, EOS)
            suf, mid = tokens.index(SUF), tokens.index(MID)
            text = tokens[len(head) : suf] + tokens[mid + 1 : -1] + tokens[suf + 1 : mid]
            assert np.all(np.diff(text) == 1)


def test_rates_are_met_and_each_pass_draws_anew(tmp_path):
    recipe = make_recipe(tmp_path, {"name": "fim", "rate": 0.3, "spm": 0.8}, counting_texts([90] * 20), seq_len=100)
    found = [inputs for batch in open_loader(recipe, epochs=100) for _, inputs, _ in pieces_of(batch)]
    drawn = [inputs for inputs in found if inputs[0] == PRE]
    assert len(drawn) / len(found) == pytest.approx(0.3, abs=0.03)
    assert np.mean([inputs[1] == SUF for inputs in drawn]) == pytest.approx(0.8, abs=0.05)
    assert len(set(map(tuple, drawn))) > 0.7 * len(drawn)


def test_a_document_that_fits_with_three_sentinels_is_not_cut(tmp_path):
    recipe = make_recipe(tmp_path, {"name": "fim", "rate": 1}, counting_texts([12, 13]), bos=True)
    found = sorted((one.document, one.start, one.count, one.added) for one in open_loader(recipe)[0].segments)
    assert found == [(0, 0, 13, 3), (1, 0, 12, 4), (1, 12, 2, 2)]


def test_it_shares_a_batch_with_a_plain_source_and_shares_stay_exact(tmp_path):
    recipe = make_recipe(tmp_path, "fim", share=0.3, steps=300)
    plain = {"files": str(jsonl(tmp_path / "plain.jsonl", counting_texts([7] * 50)))}
    recipe["sources"]["plain"] = plain
    served = Counter()
    rows = []
    for batch in open_loader(recipe):
        for row, name in enumerate(batch.sources):
            served[name] += int((batch["targets"][row] != -100).sum())
            if name == "plain":
                rows.append(batch["input_ids"][row].tolist())
    assert abs(served["s"] - 0.3 * served.total()) <= 16
    assert not {PRE, SUF, MID} & {token for row in rows for token in row}


@pytest.mark.parametrize("format", ["shifted", "padded"])
def test_the_bytes_of_a_pass_are_those_of_its_text(tmp_path, format):
    texts = [f"{n} é布 " * n for n in range(1, 20)]
    recipe = make_recipe(tmp_path, {"name": "fim", "tokens": [252, 253, 254]}, texts, tokenizer="bytes")
    batches = list(open_loader(recipe, format))
    assert sum(batch.num_bytes for batch in batches) == len("".join(texts).encode())
    for batch in batches:
        targets = batch["targets" if format == "shifted" else "shift_labels"]
        assert batch.row_bytes.tolist() == ((targets >= 0) & (targets < 252)).sum(axis=1).tolist()


def sentinels_of(recipe):
    return open_loader(recipe).cursor.run.facts["s"]["objective"]["tokens"]


@pytest.mark.parametrize(
    "spellings",
    [
        ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
        ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
        ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ],
)
def test_sentinels_are_found_by_their_usual_spellings(tmp_path, spellings):
    tokenizer = save_tokenizer(tmp_path / "other.json", None, [*CONTROLS[:5], *reversed(spellings)])
    assert sentinels_of(make_recipe(tmp_path, "fim", tokenizer=tokenizer)) == [7, 6, 5]


def test_a_tokenizer_without_sentinels_is_refused_and_they_can_be_named(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "other.json", None, CONTROLS[:5])
    with pytest.raises(tl.TokenloomError, match=r'Source "s": objective: fim: .*tokens: \[PREFIX, SUFFIX, MIDDLE\]'):
        open_loader(make_recipe(tmp_path, "fim", tokenizer=tokenizer))
    for tokens in (["<mask>", 1999, "<pad>"], {"middle": 0, "prefix": 4, "suffix": "1999"}):
        recipe = make_recipe(tmp_path, {"name": "fim", "tokens": tokens}, tokenizer=tokenizer)
        assert sentinels_of(recipe) == [4, 1999, 0]
