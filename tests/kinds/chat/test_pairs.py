"""Preference pairs, from records to batches."""

import numpy as np
import pytest
from chat_reference import Refused, chat

import tokenloom as tl

PAIRS = [{"prompt": f"Z{n}", "chosen": "Q" * (1 + n % 7), "rejected": "X" * (1 + n * 3 % 19)} for n in range(21)]
EXPECTED = sorted((pair["chosen"] + "<e>", pair["rejected"] + "<e>", pair["prompt"]) for pair in PAIRS)


def sides(batch, side):
    """The inputs and targets of each conversation."""
    ids = batch[f"{side}_input_ids"]
    positions = batch[f"{side}_position_ids"]
    targets = batch.get(f"{side}_targets", batch.get(f"{side}_shift_labels"))
    if (edges := batch.get(f"{side}_cu_seq_lens_q")) is not None:
        ids, targets, positions = (np.split(plane.reshape(-1), edges[1:-1]) for plane in (ids, targets, positions))
    assert all(row[0] == 0 for row in positions)
    return [(row, wanted[wanted != -100]) for row, wanted in zip(ids, targets, strict=True) if (wanted != -100).any()]


def read(batches, tokenizer):
    """The pairs in these batches, sorted, each as (chosen targets, rejected targets, prompt)."""
    found = []
    for batch in batches:
        for (one, chosen), (other, rejected) in zip(sides(batch, "chosen"), sides(batch, "rejected"), strict=True):
            (prompt,) = {tokenizer.decode(ids).removeprefix("<u>").partition("<e>")[0] for ids in (one, other)}
            found.append((tokenizer.decode(chosen), tokenizer.decode(rejected), prompt))
    return sorted(found)


@pytest.mark.parametrize("name", ["shifted", "hf", "flat"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
@pytest.mark.parametrize("bucket", [None, 2])
@pytest.mark.filterwarnings("ignore")
def test_each_pair_comes_once_with_both_sides_on_one_rank(recipe, tokenizer, name, world_size, bucket):
    keys = {"format": name, "tensors": "numpy", "world_size": world_size}
    batches = [b for rank in range(world_size) for b in tl.Loader(recipe(PAIRS, bucket=bucket), rank=rank, **keys)]
    assert read(batches, tokenizer) == EXPECTED
    assert read([part for batch in batches for part in batch.split(2)], tokenizer) == EXPECTED
    if bucket and name != "flat":
        assert {(b["chosen_input_ids"].shape[1], b["rejected_input_ids"].shape[1]) for b in batches} <= {
            (width, width) for width in (8, 16, 24, 32)
        }


def test_a_batch_counts_the_targets_of_both_sides(recipe):
    batch = tl.Loader(recipe(PAIRS), tensors="numpy")[0]
    assert batch.num_targets == sum((batch[f"{side}_targets"] != -100).sum() for side in ("chosen", "rejected"))


def test_a_batch_that_a_framework_has_rebuilt_keeps_its_answers_from_the_model(recipe):
    batch = tl.Loader(recipe(PAIRS), tensors="numpy")[0]
    assert "chosen_targets" in batch.keys() - type(batch)(batch).inputs.keys()


def test_overflow_treats_a_pair_as_one(recipe, tokenizer):
    records = [{"prompt": "Z", "chosen": "Q", "rejected": "X" * size} for size in (2, 20)]
    records.append({"prompt": "Z" * 20, "chosen": "Q", "rejected": "X"})

    def served(**keys):
        with pytest.warns(UserWarning):
            return read(tl.Loader(recipe({"records": records, **keys}, seq_len=8), tensors="numpy"), tokenizer)

    assert served(overflow="drop") == [("Q<e>", "XX<e>", "Z")]
    assert served(overflow="truncate") == [("Q<e>", "XX<e>", "Z"), ("Q<e>", "XXXXX", "Z")]
    for overflow, why in (("error", ":2"), ("split", "a pair is one row")):
        with pytest.raises(tl.TokenloomError, match=why):
            tl.Loader(recipe({"records": records, "overflow": overflow}, seq_len=8))[0]


def test_pairs_with_one_prompt_stay_in_one_split(recipe, tokenizer):
    made = recipe({"records": PAIRS + [pair | {"rejected": "K"} for pair in PAIRS], "holdout": 0.4})
    train, held = (read(tl.Loader(made, split=split, tensors="numpy"), tokenizer) for split in ("train", "validation"))
    assert len(train) + len(held) == 2 * len(PAIRS)
    assert not {prompt for *_, prompt in train} & {prompt for *_, prompt in held}


def test_pairs_mix_by_rows_and_only_with_pairs(recipe):
    sources = {"a": {"records": PAIRS[:1], "share": 0.75}, "b": {"records": PAIRS[5:], "share": 0.25}}
    loader = tl.Loader(recipe([], sources=sources, steps=5), tensors="numpy")
    assert [source for batch in loader for source in batch.sources].count("b") == 5
    with pytest.raises(tl.TokenloomError, match="pairs"):
        tl.Loader(recipe([], sources={"a": {"records": PAIRS}, "b": {"records": PAIRS, "kind": "chat"}}))


def test_the_messages_that_both_sides_share_are_not_trained(rendered):
    record = {"chosen": chat("u:A", "a:B", "u:C", "a:D", "u:E", "a:F"), "rejected": chat("u:A", "a:B", "u:C", "a:X")}
    prompt = "<u>A<e><a>B<e><u>C<e><a>"
    assert rendered(record, kind="pairs") == f"{prompt}⟦D<e>⟧<u>E<e><a>⟦F<e>⟧{prompt}⟦X<e>⟧"
    assert rendered(record, kind="pairs", loss="last") == f"{prompt}D<e><u>E<e><a>⟦F<e>⟧{prompt}⟦X<e>⟧"


def test_plain_texts_share_their_common_words(rendered):
    found = rendered({"chosen": "Z Z QQ", "rejected": "Z Z QX"}, kind="pairs", template="none")
    assert found == "<s>Z Z ⟦QQ</s>⟧<s>Z Z ⟦QX</s>⟧"


@pytest.mark.parametrize(
    ("record", "why"),
    [
        ({"prompt": "Z", "chosen": "Q", "rejected": "Q"}, "are the same"),
        ({"prompt": "Z", "chosen": "Q", "rejected": None}, "no chosen and rejected"),
        ({"chosen": chat("u:A", "a:B", "u:C", "a:D"), "rejected": chat("u:A", "a:B")}, "one side has no"),
        ({"chosen": "Q", "rejected": "X"}, "has no prompt"),
    ],
)
def test_a_record_that_is_no_pair_says_why(rendered, record, why):
    with pytest.raises(Refused, match=why):
        rendered(record, kind="pairs")
