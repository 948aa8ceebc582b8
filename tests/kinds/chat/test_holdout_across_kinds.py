"""A record that one stage of training holds out is held out of the others too."""

import pytest
from chat_reference import chat

import tokenloom as tl


def pair(number, *turns):
    prompt = chat(f"u:Question {number}", *turns)
    return {"prompt": prompt, "chosen": "Good", "rejected": "Bad", "n": number}


FIRST_TURNS = [pair(number) for number in range(60)]
SECOND_TURNS = [pair(number, "a:Good", "u:Why?") for number in range(60)]


def splits(records, **keys):
    """The numbers of the questions in train and in validation."""
    source = {"records": records, "holdout": 0.3, "keep": ["n"]} | keys
    stores = tl.prepare({"tokenizer": "bytes", "seq_len": 256, "batch_size": 2, "sources": {"s": source}})["s"]
    return [set(stores[split].column("n").tolist()) for split in ("train", "validation")]


@pytest.mark.parametrize("records", [FIRST_TURNS, SECOND_TURNS])
@pytest.mark.parametrize("other", [{"kind": "chat"}, {"kind": "prompts"}, {"kind": "pairs", "system": "Be brief."}])
def test_pairs_hold_out_the_records_that_other_sources_of_them_do(records, other):
    assert splits(records, kind="pairs") == splits(records, **other)


def test_pairs_from_several_turns_of_one_conversation_stay_together():
    assert not set.intersection(*splits(FIRST_TURNS + SECOND_TURNS))


def test_by_conversation_only_pairs_that_share_all_earlier_turns_do():
    assert set.intersection(*splits(FIRST_TURNS + SECOND_TURNS, holdout_by="conversation"))
    others = [record | {"chosen": "Fine"} for record in SECOND_TURNS]
    assert not set.intersection(*splits(SECOND_TURNS + others, holdout_by="conversation"))
