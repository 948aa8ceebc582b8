"""Every field of a record is used, is already in the sample, is metadata, or is asked about."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_reference import chat
from training import advice, recipe, trained, write

import tokenloom as tl

pytestmark = [pytest.mark.slow_except(2), pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")]

PAGE = "The mill stands by the weir, and grinds on Mondays."
HI = "U:Hi<e>A:⟦Yo<e>⟧"
RETRY = "U:Sum?<e>A:Nine<e>U:No<e>A:⟦Ten<e>⟧"
PAIR = ("U:Hi<e>A:⟦Yo<e>⟧", "U:Hi<e>A:⟦No<e>⟧")


def answer(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"question": "When?", "context": PAGE}, f"{PAGE}\n\nWhen?"),
        ({"Query": "When?", "Passage": PAGE}, f"{PAGE}\n\nWhen?"),
        ({"question": "When?", "contexts": [PAGE, "It is old."]}, f"{PAGE}\n\nIt is old.\n\nWhen?"),
        ({"prompt": "Shorten.", "input": PAGE}, f"Shorten.\n\n{PAGE}"),
        ({"instruction": "Be brief.", "problem": "When?", "article": PAGE}, f"Be brief.\n\n{PAGE}\n\nWhen?"),
        ({"instruction": "Add.", "input": {"a": 1}}, 'Add.\n\n{"a": 1}'),
        ({"prompt": f"Read: {PAGE} When?", "context": PAGE}, f"Read: {PAGE} When?"),
        ({"prompt": "Name a vowel.", "input": "a"}, "Name a vowel.\n\na"),
        ({"user": "ann_1", "question": "When?", "document": "mill.pdf"}, "When?"),
        ({"user": "Ann Lee", "prompt": "When?"}, "When?"),
        ({"instruction": "When is it?", "prompt": "### Task:\nWhen is it?\n### Output:\nMondays"}, "When is it?"),
        ({"user": "When?", "context": PAGE}, f"{PAGE}\n\nWhen?"),
        ({"messages": chat("u:When?"), "context": PAGE}, f"{PAGE}\n\nWhen?"),
        ({"messages": chat(f"u:{PAGE} When?"), "context": PAGE}, f"{PAGE} When?"),
    ],
)
def test_all_parts_of_a_prompt_are_in_the_users_turn(record, prompt):
    assert trained([record | {"answer": "Mondays"}]) == [f"U:{prompt}<e>A:⟦Mondays<e>⟧"]


def test_a_named_prompt_is_all_of_it():
    record = {"question": "Hi", "context": PAGE, "note": PAGE, "answer": "Yo"}
    assert trained([record], fields={"prompt": "question"}) == [HI]


@pytest.mark.parametrize(
    "metadata",
    [
        {"id": "a-17", "url": "https://example.org/a b?c", "created_at": "3 March 2024 at 10:00 in the morning"},
        {"title": "How the mill by the weir came to grind only on Mondays.", "category": "Local history"},
        {"field": "High school European history", "score": 0, "train_loss": 0.25, "votes": [1, 0]},
        {"meta": {"note": PAGE}, "tags": ["one thing", "another"], "reasoning": "off", "is_correct": True},
        {"skip_prompt_formatting": True, "in_other_train_set": False, "source": "The Mill Weekly", "table_id": "t1"},
        {"final": "Yo", "label": "greeting", "rejected": False, "split": "easy"},
    ],
)
def test_metadata_passes_and_is_listed(run, tmp_path, metadata):
    records = [{"prompt": "Hi", "completion": "Yo"} | metadata] * 6
    assert trained(records) == [HI] * 6
    notes = run("prepare", write(tmp_path / "a.jsonl", records), "--tokenizer", "bytes", "--json").json
    assert f"not used: {next(iter(metadata))}" in notes["sources"]["data"]["notes"][-1]


def test_anything_passes_beside_a_text_or_a_finished_conversation(run, tmp_path):
    assert trained([{"messages": chat("u:Hi", "a:Yo"), "prompt": PAGE, "critique": PAGE}]) == [HI]
    pq.write_table(pa.table({"text": ["Hi"], "summary": [PAGE]}), tmp_path / "a.parquet")
    assert "These fields are not used: summary." in run("prepare", "a.parquet", "--tokenizer", "bytes").out


@pytest.mark.parametrize(
    ("more", "taken"),
    [
        ({"hint": PAGE}, f"U:Hi\n\n{PAGE}<e>A:⟦Yo<e>⟧"),
        ({"my notes": "磨坊在堰边，每逢星期一磨面。"}, "U:Hi\n\n磨坊在堰边，每逢星期一磨面。<e>A:⟦Yo<e>⟧"),
        ({"facts": {"a": PAGE}}, f'U:Hi\n\n{{"a": "{PAGE}"}}<e>A:⟦Yo<e>⟧'),
        ({"source": PAGE}, f"U:Hi\n\n{PAGE}<e>A:⟦Yo<e>⟧"),
        ({"sentence": "cat"}, "U:Hi\n\ncat<e>A:⟦Yo<e>⟧"),
        ({"table": [["a", "b"]]}, 'U:Hi\n\n[["a", "b"]]<e>A:⟦Yo<e>⟧'),
        ({"thinking_steps": [PAGE]}, f"U:Hi<e>A:⟦({PAGE})Yo<e>⟧"),
        ({"explanation": PAGE}, f"U:Hi<e>A:⟦Yo\n\n{PAGE}<e>⟧"),
        ({"wrong_answer": PAGE}, (HI, f"U:Hi<e>A:⟦{PAGE}<e>⟧")),
    ],
)
def test_other_prose_is_refused_with_a_line_that_takes_it_and_one_that_leaves_it(more, taken):
    records = [{"prompt": "Hi", "completion": "Yo"} | more]
    take, leave = advice(records, f'records:1: "{next(iter(more))}" would be left out', on_error="skip")
    assert (trained(records, **take), trained(records, **leave)) == ([taken], [HI])


def test_choices_belong_to_a_question_that_is_read_as_chat():
    records = [{"question": "Hi", "options": ["Yo", "No"], "answer": "Yo"}]
    take, _ = advice(records, '"options"', kind="chat")
    assert trained(records, **take) == ["U:Hi\n\nYo\n\nNo<e>A:⟦Yo<e>⟧"]


def test_advice_keeps_the_parts_that_only_some_records_have():
    records = [
        {"instruction": "Hi", "output": "Yo", "hint": PAGE},
        {"instruction": "Hi", "input": "you", "output": "Yo"},
    ]
    take, leave = advice(records, '"hint" would be left out')
    second = "U:Hi\n\nyou<e>A:⟦Yo<e>⟧"
    assert trained(records, **take) == [f"U:Hi\n\n{PAGE}<e>A:⟦Yo<e>⟧", second]
    assert trained(records, **leave) == [HI, second]


def test_each_file_is_judged_by_its_first_records_and_later_ones_are_held_to_that(tmp_path):
    def rows(**more):
        return [{"prompt": "Hi", "completion": "Yo"} | more] * 120

    def prepared(*files):
        return len(tl.prepare(recipe(files=list(files)) | {"shard_bytes": 32_000})["s"]["train"])

    short = write(tmp_path / "a.jsonl", rows(remark="fine") * 12 + rows(remark=PAGE))
    assert prepared(short) == 1560
    with pytest.raises(tl.TokenloomError, match=r'b\.jsonl:1[45]\d\d: "remark"'):
        prepared(write(tmp_path / "b.jsonl", rows() * 12 + rows(remark=PAGE)))
    pq.write_table(pa.Table.from_pylist(rows(remark=PAGE)), tmp_path / "c.parquet")
    with pytest.raises(tl.TokenloomError, match=r'c\.parquet:1: "remark"'):
        prepared(short, str(tmp_path / "c.parquet"))


@pytest.mark.parametrize(
    ("record", "keys"),
    [
        ({"question": "Hi", "Complex_CoT": "Be kind.", "response": "Yo"}, {}),
        ({"messages": chat("u:Hi"), "reasoning": "Be kind.", "answer": "Yo"}, {}),
        ({"messages": chat("u:Hi", "a:Yo"), "thinking": "Be kind."}, {}),
        ({"messages": chat("u:Hi", answer("Yo", thought="Be kind."))}, {}),
        ({"q": "Hi", "why": "Be kind.", "a": "Yo"}, {"fields": {"prompt": "q", "reasoning": "why", "completion": "a"}}),
    ],
)
def test_reasoning_is_trained(record, keys):
    assert trained([record], **keys) == ["U:Hi<e>A:⟦(Be kind.)Yo<e>⟧"]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("u:Hi", "a:Yo"), "rejected_response": "No"},
        {"messages": chat("u:Hi", "a:Yo"), "rejected_messages": chat("u:Hi", "a:No")},
        {"query": "Hi", "response": "Yo", "rejected_response": "No"},
        {"prompt": "Hi", "chosen": "Yo", "rejected": "No", "messages": chat("u:Hi", "a:Yo")},
        {"input": {"messages": chat("u:Hi")}, "preferred_output": chat("a:Yo"), "non_preferred_output": chat("a:No")},
        {
            side: json.dumps({"messages": chat("u:Hi", f"a:{said}")})
            for side, said in (("chosen", "Yo"), ("rejected", "No"))
        },
        {"prompt": "Hi", "chosen": str(chat("u:Hi", "a:Yo")), "rejected": str(chat("u:Hi", "a:No"))},
    ],
)
def test_a_rejected_side_makes_a_pair(record):
    assert trained([record]) == [PAIR]
    assert trained([record], kind="chat") == [HI]


@pytest.mark.parametrize(
    "weight", [{"loss_weight": 0}, {"trainable": False}, {"Loss-Weight": "0"}, {"masked": True}, {"learn": 0.0}]
)
def test_a_turn_of_weight_0_is_context(weight):
    assert trained([{"messages": chat("u:Sum?", answer("Nine", **weight), "u:No", "a:Ten")}]) == [RETRY]


def test_an_answer_within_a_prompt_is_context_and_so_is_an_empty_one():
    record = {"prompt": chat("u:Sum?", "a:Nine", "u:No"), "completion": chat("a:Ten")}
    assert trained([record]) == [RETRY]
    as_messages = {"messages": "prompt", "completion": "completion"}
    assert trained([record], fields=as_messages) == [RETRY.replace("Nine<e>", "⟦Nine<e>⟧")]
    assert trained([{"messages": chat("u:Sum?", "a:", "u:No", "a:Ten")}]) == [RETRY.replace("Nine", "")]


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ([("Nine. ", 0), ("Ten.", 1)], "Nine. ⟦Ten.<e>⟧"),
        ([("Ten.", 1), (" <|bos|>Nine.", 0), (" Yes.", 1)], "⟦Ten.⟧ Nine.⟦ Yes.<e>⟧"),
        ([("Tén.", 1), (" Nine.", 0)], "⟦Tén.⟧ Nine."),
    ],
)
def test_a_block_of_weight_0_is_context(blocks, expected):
    content = [{"type": "text", "text": text, "weight": weight} for text, weight in blocks]
    (found,) = trained([{"system": "S", "messages": chat("u:Sum?", answer(content))}])
    assert found.startswith(f"S:S<e>U:Sum?<e>A:{expected}") and found.count("⟦") == expected.count("⟦")


@pytest.mark.parametrize(
    "bad",
    [{"weight": 0}, {"sample_weight": "0.0"}, {"kto_tag": "0"}, {"desirable": "no"}, {"output": " "}, {"output": None}],
)
def test_a_record_that_is_marked_bad_or_has_no_answer_is_dropped_and_counted(bad):
    records = [{"instruction": "Hi", "output": "No"} | bad, {"instruction": "Hi", "output": "Yo"}]
    assert trained(records) == [HI]
    assert tl.prepare(recipe(records=records))["s"]["train"].counts["dropped"] == 1


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("is_correct", False, True),
        ("label", 0, 1),
        ("label", -1, 1),
        ("chosen", False, True),
        ("verified", "0", "1"),
        ("skip", True, False),
    ],
)
def test_an_unknown_flag_of_a_record_is_asked_about(name, bad, good):
    records = [{"prompt": "Hi", "response": "No", name: bad}, {"prompt": "Hi", "response": "Yo", name: good}]
    take, leave = advice(records, f'"{name}" may mark')
    assert (trained(records, **take), len(trained(records, **leave))) == ([HI], 2)
    assert trained(records, where={name: good}) == [HI]


def test_a_number_that_is_no_weight_of_the_loss_can_be_ignored():
    records = [{"prompt": "Hi", "completion": "Yo", "weight": "72.5 kg"}]
    assert trained(records, **advice(records, "Use 0 or more")[0]) == [HI]


def test_an_unknown_mask_of_a_message_is_asked_about():
    records = [{"messages": chat("u:Sum?", answer("Nine", use_for_loss=0), "u:No", "a:Ten")}]
    take, leave = advice(records, "use_for_loss")
    assert (trained(records, **take), trained(records, **leave)[0].count("⟦")) == ([RETRY], 2)
    advice([{"messages": chat("u:Sum?", answer("Nine", loss_spans=[[0, 2]]))}], '"loss_spans".*blocks of text')


DIALOGUE = json.dumps(chat("u:Hello", "a:Bye"))


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (DIALOGUE, DIALOGUE),
        (json.loads(DIALOGUE), DIALOGUE),
        ({"é": [1]}, '{"é": [1]}'),
        ([1, 2], "[1, 2]"),
        (True, "true"),
    ],
)
def test_an_answer_that_is_json_is_trained_as_json(output, text):
    assert trained([{"instruction": "Write JSON.", "output": output}]) == [f"U:Write JSON.<e>A:⟦{text}<e>⟧"]


def test_a_list_of_answers_is_asked_about():
    records = [{"instruction": "Hi", "input": "", "output": ["Yo", "No"]}]
    assert [trained(records, **keys) for keys in advice(records, "is a list of texts")] == [
        [PAIR],
        [HI],
        ['U:Hi<e>A:⟦["Yo", "No"]<e>⟧'],
    ]
    records = [{"question": "Hi", "answer": {"text": ["Yo"], "start": [3]}}]
    assert trained(records, **advice(records, "is an object with a text")[0]) == [HI]


@pytest.mark.parametrize("spell", [str, lambda messages: str(messages).replace("}, {", "}\n {")], ids=["list", "numpy"])
def test_messages_as_pandas_writes_them(tmp_path, spell):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [spell(chat("u:Hi", "a:Yo"))]])
    assert trained(files=str(tmp_path / "a.csv")) == [HI]


@pytest.mark.parametrize(
    "record",
    [
        chat("u:Hi", "a:Yo"),
        {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}, {"role": "model", "parts": ["Y", {"text": "o"}]}]},
        {"conversation": [{"input": "Hi", "output": "Yo"}]},
        {"dialog": [["Hi", "Yo"]]},
        {"dialogue": [{"speaker": "Human", "text": "Hi"}, {"speaker": "Bot", "text": "Yo"}], "tools": "None"},
    ],
)
@pytest.mark.parametrize(("name", "count", "indent"), [("a.jsonl", 1, None), ("a.jsonl", 3, None), ("a.json", 1, 2)])
def test_other_forms_of_a_conversation(tmp_path, record, name, count, indent):
    (tmp_path / name).write_text((json.dumps(record, indent=indent) + "\n") * count)
    assert trained(files=str(tmp_path / name)) == [HI] * count


def test_messages_stay_records_where_a_field_of_theirs_is_named(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(chat("u:Hi", "a:Yo")))
    assert trained(files=str(tmp_path / "a.json"), fields={"text": "content"}) == ["⟦Hi⟧", "⟦Yo⟧"]


CALLS = 'U:Hi<e>A:⟦f{"x": 1}f{"x": 2}<e>⟧T:<out>7</out><e>T:<out>8</out><e>A:⟦Yo<e>⟧'
TOOL = {"name": "f", "description": "Adds.", "parameters": {"type": "object"}}


@pytest.mark.parametrize(
    "middle",
    [
        [
            answer("", tool_calls=[{"name": "f", "args": {"x": 1}}, {"tool_name": "f", "kwargs": "{'x': 2}"}]),
            "t:7",
            "t:8",
        ],
        [*({"role": "tool_call", "content": {"name": "f", "arguments": {"x": x}}} for x in (1, 2)), "t:7", "t:8"],
        [
            *(answer(None, function_call={"name": "f", "arguments": {"x": x}}) for x in (1, 2)),
            "t:<out>7</out><out>8</out>",
        ],
        [
            {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"x": x}}} for x in (1, 2)]},
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": r}} for r in (7, 8)]},
        ],
    ],
)
def test_calls_keep_their_arguments_and_are_made_in_one_turn(middle):
    assert trained([{"messages": chat("u:Hi", *middle, "a:Yo")}], kind="chat") == [CALLS]


def test_a_call_with_unknown_keys_is_not_trained_without_arguments():
    advice([{"messages": chat("u:Hi", answer("", tool_calls=[{"name": "f", "x": 1}]))}], '"x" and no "arguments"')


def test_a_call_keeps_the_thought_before_it():
    call = {
        "from": "function_call",
        "value": '<think>Hm</think>\n<tool_call>{"name": "f", "arguments": {}}</tool_call>',
    }
    assert trained([{"messages": chat("u:Hi", call)}]) == ["U:Hi<e>A:⟦<think>Hm</think>f{}<e>⟧"]


def test_tools_are_listed_once_and_with_parameters():
    listed = "T" + json.dumps([{"type": "function", "function": TOOL}])
    anthropic = {"name": "f", "description": "Adds.", "input_schema": {"type": "object"}}
    for tools in ([anthropic], [{"functionDeclarations": [TOOL]}]):
        assert trained([{"tools": tools, "messages": chat("u:Hi", "a:Yo")}]) == [listed + HI]
    for system, start in ((f"Tools: {json.dumps(TOOL)}", ""), ('Call "f" as {"name": "f", "arguments": {}}.', listed)):
        record = {"tools": [TOOL], "messages": chat(f"s:{system}", "u:Hi", "a:Yo")}
        assert trained([record]) == [f"{start}S:{system}<e>{HI}"]


@pytest.mark.parametrize(
    ("record", "samples"),
    [
        ({"id": 1, "url": "https://example.org", "essay": PAGE}, [f"⟦{PAGE}⟧"]),
        ({"q": "Hi", "a": "Yo", "id": "x1"}, [HI]),
        ({"inputs": PAGE, "targets": "no"}, [f"U:{PAGE}<e>A:⟦no<e>⟧"]),
        ({"copies": "1", "size": "40", "content": "x = 1"}, ["⟦x = 1⟧"]),
        ({"premise": PAGE, "hypothesis": "It never grinds at all.", "label": 2}, []),
        ({"title": "Mills", "paragraphs": [{"context": PAGE, "qas": [{"question": "When does it grind?"}]}]}, []),
        ({"turns": chat("u:Hi", "a:Yo"), "remark": PAGE}, [HI]),
        ({"system": "SYSTEM: S", "chat": "USER: Hi\n\nASSISTANT: Yo <|endoftext|>"}, ["S:S<e>" + HI]),
        ({"context": PAGE, "question": "Hi", "answers": {"text": ["Yo"]}}, [f"U:{PAGE}\n\nHi<e>A:⟦Yo<e>⟧"]),
        ({"en": "Good day.", "de": "Guten Tag."}, ["U:Good day.<e>A:⟦Guten Tag.<e>⟧", "⟦Good day.\n\nGuten Tag.⟧"]),
    ],
)
def test_advice_on_an_unknown_shape_leaves_out_no_content(record, samples):
    assert [trained([record], **keys)[0] for keys in advice([record], "records:1: ")] == samples


def test_another_field_is_not_advised_where_other_records_have_the_first():
    assert advice([{"text": "a"}, {"text": "b"}, {"essay": PAGE}], "unlike the first") == [{"on_error": "skip"}]


@pytest.mark.parametrize(("bad", "offered"), [(1, True), (5, True), (30, False), (60, False)])
def test_skipping_is_offered_only_where_few_records_are_at_fault(bad, offered):
    records = [{"messages": chat("u:Hi", answer("Yo", weight=-0.5 if n < bad else 1))} for n in range(60)]
    assert advice(records, "has the weight -0.5") == [{"on_error": "skip"}] * offered


QUIZ = {"question": "When?", "options": ["Monday", "Never"], "answer": "A"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (QUIZ | {"Article": PAGE}, {"question": "When?", "state": PAGE}),
        (QUIZ | {"instruction": "Pick one.", "explanation": PAGE}, {"question": "Pick one.\n\nWhen?"}),
        (
            {"question": {"stem": "When?", "choices": [{"text": "Monday", "label": "A"}]}, "answerKey": "A"},
            {"question": "When?"},
        ),
    ],
)
def test_choices_get_their_passage_and_their_instruction(record, expected):
    assert trained([record]) == [expected | {"answer": "Monday"}]


def test_prose_beside_choices_is_asked_about():
    take, leave = advice([QUIZ | {"lecture": PAGE}], '"lecture"')
    assert [trained([QUIZ | {"lecture": PAGE}], **keys)[0].get("state") for keys in (take, leave)] == [PAGE, None]


def test_answers_that_count_from_1_are_refused_even_with_skip():
    records = [QUIZ | {"answer": number} for number in (1, 2, 1)]
    from_one, _ = advice(records, "records:2: .*count from 1", on_error="skip")
    assert [row["answer"] for row in trained(records, **from_one)] == ["Monday", "Never", "Monday"]
    assert len(trained([*records, QUIZ | {"answer": 0}], on_error="skip")) == 3


@pytest.mark.parametrize(
    ("labels", "keys", "answers"),
    [
        ([0, 1, -1], {}, ["0", "1", None]),
        (["-1.0", "1.0", "2.0"], {}, [None, "1", "2"]),
        ([-1, 1], {}, ["-1", "1"]),
        ([-2, -1, 0], {}, ["-2", "-1", "0"]),
        ([0, 1, -1], {"answer_as": "text"}, ["0", "1", "-1"]),
        ([0, 1, -1], {"choices": ["no", "yes"]}, ["no", "yes", None]),
    ],
)
def test_minus_one_is_no_label_among_classes_from_0(labels, keys, answers):
    records = [{"text": f"Film {n}", "label": label} for n, label in enumerate(labels)]
    assert [row["answer"] for row in trained(records, kind="choices", **keys)] == answers


@pytest.mark.parametrize("lines_before", [0, 9000])
def test_quotes_join_no_lines_of_a_tsv_file_that_are_each_a_row(tmp_path, lines_before):
    texts = ["plain one"] * lines_before + ['"It rained', "all day", 'and we left"', "The end"]
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts))
    store = tl.prepare(recipe(files=str(tmp_path / "a.tsv")))["s"]["train"]
    assert [bytes(ids[1:].tolist()).decode() for ids in store] == texts


def test_a_quoted_value_of_a_tsv_file_may_still_hold_indented_lines(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"def f():\n\treturn 1"\n')
    assert trained(files=str(tmp_path / "a.tsv")) == ["⟦def f():\n\treturn 1⟧"]


@pytest.mark.parametrize("first", ["The mill is old.", "the mill is old", "磨坊在堰边每逢星期一磨面"])
def test_a_first_row_of_data_is_not_taken_for_a_header(tmp_path, first):
    (file := tmp_path / "a.csv").write_text(f"{first}\nIt grinds.\n")
    columns, named = advice(files=str(file), match="a.csv:1: .*no header")
    assert trained(files=str(file), **columns) == [f"⟦{first}⟧", "⟦It grinds.⟧"]
    assert trained(files=str(file), **named) == ["⟦It grinds.⟧"]


def test_a_key_names_one_of_several_wrapped_lists_and_records_keep_their_lines(tmp_path):
    whole = {"about": "x", "warm_up": [{"text": "no"}], "main": [{"text": f"text {n}"} for n in range(40)]}
    (file := tmp_path / "a.json").write_text(json.dumps(whole, indent=1))
    first, second = advice(files=str(file), match="several lists")
    assert trained(files=str(file), **first) == ["⟦no⟧"]
    store = tl.prepare(recipe(files=str(file), **second) | {"shard_bytes": 400})["s"]["train"]
    assert [store.origin(n)[1] for n in range(len(store))] == list(range(9, 129, 3))
    advice(files=str(file), records_key="mian", match='Did you mean "main"')


def test_a_title_above_a_lone_column_is_left_out(tmp_path):
    (tmp_path / "a.csv").write_text("Notes on the mill\ntext\nIt grinds.\n")
    assert trained(files=str(tmp_path / "a.csv")) == ["⟦It grinds.⟧"]


def test_the_reasoning_beside_a_score_is_asked_about():
    records = [{"messages": chat("u:Hi", "a:Yo"), "score": 3, "rationale": "Too curt."}]
    assert [trained(records, **keys) for keys in advice(records, "judge")] == [["U:Hi<e>A:⟦(Too curt.)Yo<e>⟧"], [HI]]


def test_the_first_of_no_answers_is_blank():
    records = [{"question": "Hi", "answers": {"text": texts}} for texts in (["Yo"], [])]
    assert trained(records, **advice(records, 'no "text" field')[0]) == [HI]


@pytest.mark.parametrize("beside", [{"definition": ["Say whether it is kind."]}, {"split": "test"}])
def test_what_matters_beside_wrapped_records_is_left_out_only_on_request(tmp_path, beside):
    whole = {"description": PAGE, "instances": [{"input": "Hi", "output": "Yo"}]}
    (file := tmp_path / "a.json").write_text(json.dumps(whole | beside))
    assert trained(files=str(file), **advice(files=str(file), match=next(iter(beside)))[0]) == [HI]
    file.write_text(json.dumps(whole))
    assert trained(files=str(file)) == [HI]


def test_a_table_inside_a_quoted_value_of_a_tsv_file_stays_there(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Prices:\ntea\t2"\n2\tb\n')
    assert trained(files=str(tmp_path / "a.tsv")) == ["⟦Prices:\ntea\t2⟧", "⟦b⟧"]
