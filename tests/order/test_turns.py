"""overflow: turns keeps a conversation up to the end of its last whole answer that fits."""

import json

import pytest

import tokenloom as tl
from tokenloom.inspect.find import Finder
from tokenloom.inspect.plan import make_plan
from tokenloom.inspect.report_figures import make_report
from tokenloom.kinds.chat.encoder import ChatEncoder

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def user(text):
    return {"role": "user", "content": text}


def answer(content, **keys):
    return {"role": "assistant", "content": content} | keys


def blocks(*weights):
    return [{"type": "text", "text": f"block{n}.", "weight": weight} for n, weight in enumerate(weights)]


def recipe_of(conversations, seq_len, **keys):
    source = {"records": [{"messages": one} for one in conversations], "overflow": "turns"} | keys
    return {"tokenizer": "bytes", "seq_len": seq_len, "batch_size": 2, "sources": {"chat": source}}


def kept(recipe):
    """The tokens that a pass keeps of each line."""
    return {s.line: s.count + 1 for batch in tl.Loader(recipe, tensors="numpy") for s in batch.segments}


# Each conversation, with the numbers of messages after which it may be cut.
CASES = {
    "plain": ([user("a"), answer("é" * 3), user("b"), answer("two"), user("c"), answer("three")], [2, 4]),
    "blocks": ([user("a"), answer(blocks(1, 0, 1)), user("b"), answer(blocks(1, 0)), user("c"), answer("x")], [2, 4]),
    "weights": (
        [user("a"), answer(blocks(2, 0.5, 1)), user("b"), answer("x", weight=3), user("c"), answer("y")],
        [2, 4],
    ),
    "untrained": ([user("a"), answer("one"), user("b"), answer("two", weight=0), user("c"), answer("three")], [2]),
    "in a row": ([user("a"), answer("one"), answer("two"), user("b"), answer("three")], [3]),
    "calls": (
        [user("a"), answer("so", tool_calls=[CALL, CALL]), *[{"role": "tool", "content": "2"}] * 2, answer("It is 2")],
        [2],
    ),
}
# Nothing follows a stop, so the first messages, rendered alone, are just the tokens to keep.
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function | tojson }}{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.mark.parametrize("loss", ["assistant", "all"])
@pytest.mark.parametrize("name", CASES)
def test_a_conversation_is_cut_only_where_an_answer_ends(name, loss):
    messages, places = CASES[name]
    keys = {"template": TEMPLATE, "eos": False, "loss": loss}
    prefixes = [messages[:place] for place in (*places, len(messages))]
    ends = [len(ids) for ids in tl.prepare(recipe_of(prefixes, 8, **keys))["chat"]["train"]]
    short = [user("a"), answer("b")]
    for tokens in sorted({end + more for end in ends for more in (-8, -1, 0, 1)} - set(range(29))):
        expected = max((end for end in ends if end <= tokens), default=None)
        assert kept(recipe_of([messages, short], tokens - 1, **keys)).get(1) == expected


def test_an_added_eos_belongs_to_the_last_answer():
    for last in ("BB", [{"type": "text", "text": "B"}, {"type": "text", "text": "B", "weight": 0}]):
        messages = [user("a"), answer("A"), user("b"), answer(last)]
        assert [kept(recipe_of([messages], seq_len, template="none", bos=False, eos=0))[1] for seq_len in (4, 5)] == [
            2,
            6,
        ]


def test_no_cut_lies_between_a_call_and_its_text_that_comes_later():
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}{% else %}"
        "{% if loop.index0 > 2 and messages[loop.index0 - 2].tool_calls %}{{ messages[loop.index0 - 2].content }}"
        "{% endif %}{{ m.content }}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    tail = [{"role": "tool", "content": "2"}, answer("It is 2" * 20)]
    conversations = [[user("a"), answer(text, tool_calls=[CALL]), *tail] for text in ("Wait.", "")]
    assert list(kept(recipe_of(conversations, 100, template=template, eos=False))) == [2]


def varied(count=60):
    return [
        [one for turn in range(n % 4 + 1) for one in (user(f"{n:02}"), answer("A" * ((n * 7 + turn * 5) % 17 + 1)))]
        for n in range(count)
    ]


def reference(conversations, seq_len):
    """The whole length and the kept length of each, with `template: none` and a BOS."""
    for messages in conversations:
        ends = [1 + sum(len(m["content"]) for m in messages[:stop]) for stop in range(2, len(messages) + 1, 2)]
        yield ends[-1], max((end for end in ends if end <= seq_len + 1), default=0)


def expected(conversations, seq_len):
    return {line: length for line, (_, length) in enumerate(reference(conversations, seq_len), 1) if length}


@pytest.mark.parametrize(("layout", "shuffle"), [("pack", True), ("pack", "blocks"), ("windows", True)])
def test_every_layout_cuts_alike_and_another_seq_len_tokenizes_nothing(layout, shuffle, monkeypatch):
    for seq_len in (16, 30):
        recipe = recipe_of(varied(), seq_len, template="none", layout=layout) | {"shuffle": shuffle, "shard_bytes": 900}
        assert kept(recipe) == expected(varied(), seq_len)
        monkeypatch.setattr(ChatEncoder, "encode", None)


def test_the_warning_plan_report_and_find_count_it():
    recipe = recipe_of(varied(), 16, template="none")
    lengths = list(reference(varied(), 16))
    cut = [line for line, (whole, length) in enumerate(lengths, 1) if 0 < length < whole]
    dropped = [line for line, (_, length) in enumerate(lengths, 1) if not length]
    lost = sum(whole - length for whole, length in lengths)
    with pytest.warns(
        tl.TokenloomWarning, match=rf"answer \({len(cut)}\).*dropped \({len(dropped)}\).* {lost:,} tokens"
    ):
        tl.Loader(recipe, tensors="numpy")
    counts = {"documents_truncated": len(cut), "documents_dropped": len(dropped), "tokens_lost": lost}
    assert make_plan(recipe).sources["chat"].cut_per_pass == counts
    assert ("Too long, truncated or dropped", lost) in [(one.cause, one.amount) for one in make_report(recipe).losses]
    finder = Finder(recipe)
    [match] = finder.record("records", cut[0]).matches
    assert f"keeps the first {lengths[cut[0] - 1][1]} of its {lengths[cut[0] - 1][0]} tokens" in match.notes[0]
    [match] = finder.record("records", dropped[0]).matches
    assert "no whole answer fits" in str(match.left_out)
    finder = Finder(recipe_of([[user("a"), answer("A"), user("later"), answer("B" * 20)]], 16, template="none"))
    assert "cuts it after an earlier answer" in str(finder.text("later").matches[0].left_out)


def test_shares_count_the_targets_that_are_kept():
    recipe = recipe_of(varied(), 16, template="none", share=0.25) | {"steps": 300}
    recipe["sources"]["web"] = {"records": [{"text": "some text"}] * 50}
    chat = total = 0
    for batch in tl.Loader(recipe, tensors="numpy"):
        targets = (batch["targets"] != -100).sum(axis=1)
        chat += targets[[source == "chat" for source in batch.sources]].sum()
        total += batch.num_targets
        assert abs(chat - total / 4) <= 16


def test_it_survives_selection_repeats_and_a_copy_of_the_store(run, tmp_path):
    records = [{"messages": one, "n": n} for n, one in enumerate(varied())]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    recipe = recipe_of([], 16) | {"shard_bytes": 900}
    source = {"files": "chat.jsonl", "template": "none", "keep": {"n": "n"}, "sample": 30, "overflow": "turns"}
    recipe["sources"] = {"chat": source}
    before = kept(recipe)
    assert 10 < len(before) < 40
    assert before.items() <= expected(varied(), 16).items()
    assert run("prepare", recipe, "--out", "out").status == 0
    assert run("verify", "out").status == 0
    assert kept(recipe | {"sources": {"chat": {"store": "out", "overflow": "turns", "repeat": 2}}}) == before


@pytest.mark.slow
def test_it_works_on_a_remote_store(run, s3):
    recipe = recipe_of(varied(), 16, template="none")
    assert run("prepare", recipe, "--out", s3).status == 0
    remote = recipe | {"sources": {"chat": {"store": s3, "overflow": "turns"}}}
    assert kept(remote) == expected(varied(), 16)


def test_the_default_offers_it():
    with pytest.raises(tl.TokenloomError, match="overflow: turns cuts each after its last whole answer"):
        kept(recipe_of(varied(), 16, template="none", overflow=None))


def test_what_has_no_answer_ends_is_refused(run):
    recipe = recipe_of(varied(), 16, template="none", overflow="drop")
    assert run("prepare", recipe, "--out", "out").status == 0
    for source, message in [
        ({"store": "out"}, "Prepare the store again with overflow: turns"),
        ({"records": [{"text": "a text"}], "layout": "pack"}, "this is kind: text"),
        ({"records": [{"prompt": "a", "chosen": "b", "rejected": "c"}]}, "the answers that a pair compares"),
        ({"records": [{"prompt": "a", "completion": "b"}], "layout": "concat"}, "needs layout: pack or windows"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            kept(recipe | {"sources": {"a": source | {"overflow": "turns"}}})
