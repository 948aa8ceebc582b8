import pickle
import re
from collections import Counter

import pytest
import yaml

import tokenloom as tl

SUMS = [{"question": f"What is {n} + {n}?", "answer": f"It is {2 * n}.", "n": n} for n in range(22)]


def said(role, content, **others):
    return {"role": role, "content": content} | others


def recipe(records=SUMS, run=None, **source):
    source = {"kind": "prompts", "records": records} | source
    return {"tokenizer": "bytes", "batch_size": 4, "shard_bytes": 512, "sources": {"s": source}} | (run or {})


def prompts(keys, **arguments):
    return [prompt for batch in tl.Loader(keys, **arguments) for prompt in batch["prompt"] if prompt is not None]


ASKED = [said("user", "Why?")]
EARLIER = [said("user", "Hi"), said("assistant", "Hello"), *ASKED]
CALL = said("assistant", "", tool_calls=[{"name": "look", "arguments": {"for": "SECRET"}}])
SECRET = said("assistant", "SECRET")
THANKED = [*ASKED, SECRET, said("user", "Thanks"), said("assistant", "Welcome")]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Why?"}, ASKED),
        ({"problem": "Why?", "solution": "So it is SECRET.", "answer": "SECRET", "reasoning": "A SECRET."}, ASKED),
        ({"instruction": "Say", "input": "why", "output": "SECRET"}, [said("user", "Say\n\nwhy")]),
        (
            {"prompt": "Q: Why is it?\nAnswer: SECRET", "question": "Why is it?", "answer": "SECRET"},
            [said("user", "Why is it?")],
        ),
        ({"messages": [*EARLIER, SECRET]}, EARLIER),
        ({"messages": EARLIER, "answer": "SECRET"}, EARLIER),
        ({"messages": [*ASKED, SECRET, SECRET]}, ASKED),
        ({"messages": [*ASKED, said("system", "In JSON."), SECRET]}, [*ASKED, said("system", "In JSON.")]),
        ({"chosen": THANKED, "rejected": [*ASKED, said("assistant", "No")]}, ASKED),
        ({"messages": THANKED, "chosen": THANKED, "rejected": [*ASKED, said("assistant", "No")]}, ASKED),
        ({"prompt": "Why?", "answer": ["SECRET", "A SECRET"]}, ASKED),
        ({"messages": [*ASKED, CALL, said("tool", "SECRET"), SECRET]}, ASKED),
        ({"messages": [said("user", "Why?", answer="SECRET")]}, ASKED),
        ({"conversations": [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "SECRET"}]}, ASKED),
        ({"prompt": "Why?", "chosen": "SECRET", "rejected": "No SECRET"}, ASKED),
        ({"chosen": [*ASKED, SECRET], "rejected": [*ASKED, said("assistant", "No")]}, ASKED),
    ],
)
def test_no_answer_is_in_the_prompt(record, expected):
    assert prompts(recipe([record])) == [expected]


def test_text_and_a_system_prompt():
    one = [{"question": "Why?"}]
    assert prompts(recipe(one, system="Be brief.")) == [[said("system", "Be brief."), *ASKED]]
    assert prompts(recipe(one, prompt_as="text", fields={"prompt": "Q: {question}\nA:"})) == ["Q: Why?\nA:"]


def test_the_last_turn_can_be_kept_for_the_reward():
    batch = tl.Loader(recipe([{"messages": [*ASKED, SECRET]}], keep={"answer": "messages.-1.content"}))[0]
    assert batch["answer"] == ["SECRET", None, None, None]
    assert batch.inputs == {"prompt": [ASKED, None, None, None]}
    assert batch["row_present"].tolist() == [True, False, False, False]


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_prompt_is_repeated_on_its_rank_with_its_own_columns(ranks):
    keys = recipe(run={"repeats": 3}, keep=["answer", "n"], prompt_as="text")
    batches = [batch for rank in range(ranks) for batch in tl.Loader(keys, rank=rank, world_size=ranks)]
    seen = Counter()
    for batch in batches:
        assert batch["n"] == [n for n in batch["n"][::3] for _ in range(3)]
        for part in batch.split(2):
            rows = [row for row in zip(part["prompt"], part["answer"], part["n"], strict=True) if row[0]]
            assert [segment.line - 1 for segment in part.segments] == [n for *_, n in rows]
            seen.update(rows)
    assert seen == {tuple(record.values()): 3 for record in SUMS}
    seeds = {seed for batch in batches for part in batch.split(2) for seed in part.seeds.tolist()}
    assert seeds == {seed for batch in tl.Loader(keys) for seed in batch.seeds.tolist()}
    assert len(seeds - {0}) == 66
    assert pickle.loads(pickle.dumps(batches[0])).inputs == batches[0].inputs


def test_repeats_share_no_messages():
    first, second, *_ = tl.Loader(recipe(run={"repeats": 2}))[0]["prompt"]
    first[0]["content"] = "changed"
    assert second[0]["content"].startswith("What")


def test_shares_holdout_and_resume():
    keys = recipe(run={"steps": 10, "repeats": 2}, keep=["n"], holdout=0.25)
    keys["sources"]["t"] = {"kind": "prompts", "records": [{"prompt": f"Say {n}"} for n in range(9)], "share": 0.25}
    loader = tl.Loader(keys)
    batches = list(tl.Loader(keys))
    assert Counter(name for batch in batches for name in batch.sources) == {"s": 60, "t": 20}
    held_out = {n for batch in tl.Loader(keys, split="validation") for n in batch["n"]} - {None}
    assert held_out
    assert {n for batch in batches for n in batch["n"]} == {None, *range(22)} - held_out
    loader.seek(4)
    resumed = tl.Loader(keys)
    resumed.load_state_dict(loader.state_dict())
    assert [batch["prompt"] for batch in resumed] == [batch["prompt"] for batch in batches[4:]]
    with pytest.raises(tl.TokenloomError, match=r"repeats .* was 2 and is 3"):
        tl.Loader(keys, repeats=3).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (recipe([{"body": "Why?"}]), r":1: no prompt found \(fields: body\)"),
        (recipe([{"prompt": "Why?\nAnswer: So.", "answer": "So."}]), ":1: the prompt ends with its answer"),
        (recipe([{"question": "Which?", "choices": ["up", "down"]}]), ':1: the prompt leaves out "choices"'),
        (recipe([{"prompt": "2+2?\nAnswer: 4", "answer": 4}]), "ends with its answer"),
        (recipe([{"prompt": "2+2?\nAnswer: 4.", "ground_truth": 4.0}]), "ends with its answer"),
        (recipe([{"prompt": "2+2?\nAnswer: 4", "x": {"y": ["4"]}}], keep={"y": "x.y"}), "ends with its answer"),
        (recipe([{"messages": [said("user", "Answer: SECRET"), SECRET]}]), "ends with its answer"),
        (recipe([{"messages": ASKED, "choices": ["up", "down"]}]), 'leaves out "choices".* with a map'),
        (recipe([{"messages": EARLIER}], prompt_as="text"), ":1: the prompt has several turns"),
        (recipe(keep={"prompt": "answer"}), 'has its own "prompt"'),
        (recipe(run={"bucket": 8}), '"bucket" means nothing'),
        (recipe(overflow="drop"), '"overflow" means nothing'),
        (recipe(weigh="documents"), "weigh"),
        (recipe(kind="chat", run={"seq_len": 99, "repeats": 2}), '"repeats" needs sources of kind: prompts'),
    ],
)
def test_refusals(keys, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.Loader(keys)


def test_a_kept_field_joins_the_prompt_only_when_it_is_named():
    records = [{"prompt": "Tell one.", "story": "Once upon a time."}]
    with pytest.raises(tl.TokenloomError, match=r'"story" is kept.* set fields: \{prompt: prompt\}'):
        tl.Loader(recipe(records, keep=["story"]))
    for named, expected in (("prompt", "Tell one."), (["prompt", "story"], "Tell one.\n\nOnce upon a time.")):
        assert prompts(recipe(records, keep=["story"], fields={"prompt": named}, prompt_as="text")) == [expected]


def test_tools_that_are_left_out_are_reported():
    records = [{"messages": ASKED, "tools": tools} for tools in ("[]", [{"name": "look"}])]
    with pytest.warns(tl.TokenloomWarning, match="1 of 2 records .*:2: its tools are not part of a prompt"):
        assert prompts(recipe(records)) == [ASKED, ASKED]


def advised(keys, message):
    """The first `fields` that the error suggests."""
    with pytest.raises(tl.TokenloomError, match=message) as caught:
        tl.Loader(keys)
    return yaml.safe_load(re.search(r"set fields: (\{.*?\})\. ", str(caught.value))[1])


@pytest.mark.parametrize(
    "options",
    [{"A": 4, "B": 7}, {"answerA": "4", "answerB": "7"}, {"opa": "4", "opb": "7"}, {"answer_choices": ["4", "7"]}],
)
def test_options_are_not_lost(options):
    records = [{"question": "Which is prime?", "answer": "B"} | options]
    fields = advised(recipe(records), ":1: the prompt leaves out")
    assert re.fullmatch(r"(?s)Which is prime.*4.*7.*", prompts(recipe(records, fields=fields, prompt_as="text"))[0])
    assert prompts(recipe([records[0] | {"question": "4 or 7?"}], prompt_as="text")) == ["4 or 7?"]


def test_a_prefill_that_is_left_out_is_reported():
    with pytest.warns(tl.TokenloomWarning, match=":1: its prompt goes on after the user's last message"):
        assert prompts(recipe([{"prompt": [*ASKED, said("assistant", "<think>")]}])) == [ASKED]


def test_weights():
    records = [{"q": str(weight), "weight": weight} for weight in (0, 1, 3)]
    keys = {"run": {"shuffle": False}, "prompt_as": "text", "fields": {"prompt": "q"}}
    with pytest.warns(tl.TokenloomWarning, match="its weight is 0"):
        assert prompts(recipe(records[:2], **keys)) == ["1"]
    fields = advised(recipe(records, **keys), ':3: its "weight" is 3')
    assert prompts(recipe(records, **keys | {"fields": fields})) == ["0", "1", "3"]
    assert prompts(recipe(records, **keys, keep=["weight"])) == ["0", "1", "3"]


@pytest.mark.filterwarnings("ignore:.*its tools are not part", "ignore:.*are held out too")
def test_the_same_records_are_held_out_as_for_chat():
    def shapes(question):
        turns = [said("user", question), SECRET]
        yield {"question": question, "answer": "So."}
        yield {"messages": [*turns, *THANKED]}
        yield {"messages": [*EARLIER[:2], *turns], "tools": [{"name": "look"}]}
        yield {"prompt": question, "chosen": [said("system", "Be kind."), *turns], "rejected": "No"}

    records = [shape | {"n": 4 * n + k} for n in range(20) for k, shape in enumerate(shapes(f"Why {n}?"))]
    keys = {"holdout": 0.3, "keep": ["n"], "run": {"shard_bytes": 1 << 20}}
    chat, held_out = (
        set(tl.prepare(recipe(records, **keys, **own))["s"]["validation"].column("n"))
        for own in ({"kind": "chat"}, {"system": "Be brief."})
    )
    assert held_out == chat
    assert 0 < len(held_out) < 80
    assert all((n in held_out) == (n + 1 in held_out) for n in range(0, 80, 4))


def test_a_transform_adds_a_column():
    loader = tl.Loader(recipe(run={"repeats": 2}), transform=lambda batch: batch | {"task": batch.sources})
    assert loader[0]["task"] == ["s"] * 8


def test_text_and_messages_do_not_mix():
    keys = recipe()
    keys["sources"]["t"] = keys["sources"]["s"] | {"prompt_as": "text"}
    with pytest.raises(tl.TokenloomError, match="the same prompt_as"):
        tl.Loader(keys)


def test_the_commands_take_it(run, tmp_path):
    keys = recipe(run={"repeats": 2, "shuffle": False}, keep=["answer"])
    assert run("plan", keys, "--json").json["run"]["served"]["targets"] == 22
    shown = run("show", keys).out
    assert "What is 0 + 0?" in shown and "It is 0." in shown
    assert re.search(r"step +row.*\n +1 +2 ", run("find", keys, "--text", "is 5 + 5").out)
    assert run("report", keys, "-o", "report.html").status == 0
    assert "Batches of 4 prompts" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("place", ["frozen", "s3"])
def test_a_copy_of_the_store_serves_the_same(run, place, request):
    place = request.getfixturevalue("s3") if place == "s3" else place
    keys = recipe(keep=["answer"], sample=9, prompt_as="text")
    assert run("prepare", keys, "--out", place).status == 0
    copied = tl.Loader({"batch_size": 4, "sources": {"s": {"store": place}}})
    assert [(b["prompt"], b["answer"]) for b in copied] == [(b["prompt"], b["answer"]) for b in tl.Loader(keys)]
