"""The shapes of records and messages that are read as conversations."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_reference import Refused, chat

import tokenloom as tl

HI = "<u>Hi<e><a>⟦Yo<e>⟧"
CALL = {"name": "f", "arguments": {"x": 1.0}}
CALLED = '<u>Hi<e><a>⟦f{"x": 1.0}<e>⟧<t>7<e><a>⟦Yo<e>⟧'


def sharegpt(*turns):
    return [{"from": who, "value": what} for who, what in zip(turns[::2], turns[1::2], strict=True)]


def answer(content="Yo", **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("u:Hi", "a:Yo")},
        {"messages": json.dumps(chat("u:Hi", "a:Yo"))},
        {"messages": chat("u:Hi", "a:Yo"), "label": True},
        {"messages": chat("u:Hi", "a:Yo"), "answer": "42"},
        {"messages": chat("u:Hi"), "response": "Yo"},
        {"messages": [{"Role": "User", "Content": "Hi"}, answer([{"type": "text", "text": "Y"}, "o"])]},
        {"conversations": sharegpt("human", "Hi", "gpt", "Yo"), "system": "", "tools": "[]"},
        {"instruction": "Hi", "input": "", "output": "Yo"},
        {"prompt": "Hi", "completion": "Yo"},
        {"prompt": chat("u:Hi"), "completion": chat("a:Yo"), "label": True},
        {"User": "Hi", " Assistant ": "Yo"},
        {"question": "Hi", "answer": "Yo"},
        {"problem": "Hi", "solution": "Yo", "answer": "42"},
        {"prompt": "Hi", "chosen": "Yo", "rejected": "No"},
        {"prompt": "Hi", "chosen": chat("u:Hi", "a:Yo"), "rejected": chat("u:Hi", "a:No")},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Yo", "rejected": "\n\nHuman: Hi\n\nAssistant: No"},
        {"conversations": sharegpt("human", "Hi"), "chosen": {"from": "gpt", "value": "Yo"}, "rejected": answer("No")},
    ],
)
def test_each_shape_gives_the_same_sample(rendered, record):
    assert rendered(record) == HI


def test_alpaca_brings_its_input_system_and_history(rendered):
    record = {"instruction": "Hi", "input": "there", "output": "Yo", "system": "S", "history": [["A", "B"]]}
    assert rendered(record) == "<y>S<e><u>A<e><a>⟦B<e>⟧<u>Hi\n\nthere<e><a>⟦Yo<e>⟧"


@pytest.mark.parametrize(
    ("record", "fields"),
    [
        ({"a": {"b": "H"}, "c": "Yo", "output": "No"}, {"prompt": "{a.b}i", "completion": "c"}),
        ({"log": chat("u:Hi", "a:Yo"), "messages": chat("u:A", "a:B")}, {"messages": "log"}),
        ({"messages": chat("u:Hi", "a:Yo"), "tools": [{"name": "f"}]}, {"tools": "absent"}),
        ({"log": chat("u:Hi"), "reply": "Yo"}, {"messages": "log", "completion": "reply"}),
        ({"problem": "Hi", "solution": "No", "answer": "Yo"}, {"completion": "answer"}),
    ],
)
def test_fields_settle_the_rest(rendered, record, fields):
    assert rendered(record, fields=fields) == HI


@pytest.mark.parametrize(
    "messages",
    [
        chat("u:Hi", answer(None, tool_calls=[{"type": "function", "function": CALL}]), "t:7", "a:Yo"),
        chat("u:Hi", answer("", tool_calls=[{"function": CALL | {"arguments": '{"x": 1.0}'}}]), "t:7", "a:Yo"),
        chat("u:Hi", answer(None, function_call=CALL), {"role": "function", "content": 7}, "a:Yo"),
        sharegpt("human", "Hi", "function_call", json.dumps(CALL), "observation", "7", "gpt", "Yo"),
        chat(
            "u:Hi",
            answer([{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1.0}}]),
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "7"}]},
            "a:Yo",
        ),
    ],
)
def test_each_form_of_a_tool_call_gives_the_same_sample(rendered, messages):
    assert rendered(messages) == CALLED


def test_tools_as_a_string_of_bare_schemas_are_decoded_and_wrapped(rendered):
    record = {"messages": chat("u:Hi", "a:Yo"), "tools": '[{"name": "f"}]'}
    assert rendered(record) == 'T[{"type": "function", "function": {"name": "f"}}]' + HI


@pytest.mark.parametrize(
    "message",
    [
        answer(reasoning_content="Hm"),
        answer(thinking="Hm"),
        answer([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yo"}]),
    ],
)
def test_reasoning_is_trained_or_dropped_on_request(rendered, message):
    assert rendered(chat("u:Hi", message)) == "<u>Hi<e><a>⟦(Hm)Yo<e>⟧"
    assert rendered(chat("u:Hi", message), reasoning="drop") == HI


def test_reasoning_inside_the_text_is_dropped_on_request_too(rendered):
    assert rendered(chat("u:Hi", "a:<think>Hm</think>\n\nYo"), reasoning="drop") == HI


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("u:<image>Hi", "a:Yo"), "images": ["a.png"]},
        {"messages": chat({"role": "user", "content": [{"type": "image_url", "image_url": {}}, "Hi"]}, "a:Yo")},
    ],
)
def test_images_are_refused_or_dropped_on_request(rendered, record):
    with pytest.raises(Refused, match="images: drop"):
        rendered(record)
    assert rendered(record, images="drop") == HI


@pytest.mark.parametrize(
    ("record", "why"),
    [
        ({"messages": chat("u:Hi", "a:Yo"), "label": False}, "label is false"),
        ({"prompt": "Hi", "completion": "Yo", "label": "FALSE"}, "label is false"),
        ({"messages": chat("u:Hi")}, "no assistant's turn"),
        ({"messages": []}, "no assistant's turn"),
        ({"messages": chat("u:Hi", answer(weight=0))}, "no assistant's turn"),
        ({"messages": chat("u:Hi", answer(train=0.5))}, "Use 0 or 1"),
        ({"messages": chat("u:Hi", {"role": "narrator", "content": "Yo"})}, 'message 2 has the role "narrator"'),
        ({"messages": chat("u:Hi", answer(None))}, "message 2 has no content"),
        ({"messages": ["Hi", "Yo"]}, "message 1 is of type str"),
        ({"messages": "[{", "answer": "Yo"}, "not valid JSON"),
        ({"messages": chat("u:Hi", answer([{"type": "chart"}]))}, 'unknown type "chart"'),
        ({"messages": chat("u:Hi", answer(tool_calls=[{"name": "f", "arguments": "{"}]))}, "not valid JSON"),
        ({"messages": chat("u:\ufdd0", "a:Yo")}, "U\\+FDD0"),
        ({"messages": chat("u:\ud800", "a:Yo")}, "surrogate"),
        ({"prompt": "Hi", "completion": float("nan")}, "NaN"),
        ({"title": "Hi"}, "no conversation found \\(fields: title\\)"),
    ],
)
def test_a_record_that_gives_no_sample_says_why(rendered, record, why):
    with pytest.raises(Refused, match=why):
        rendered(record)


def texts(recipe):
    return [recipe["tokenizer"].decode(ids) for ids in tl.prepare(recipe)["chat"]["train"]]


def test_one_source_holds_shapes_and_formats_together(recipe, jsonl, tmp_path):
    files = [jsonl([{"messages": chat("u:0", "a:Yo")}, {"instruction": "1", "output": "Yo"}], "a.jsonl")]
    rows = [
        {"conversations": sharegpt("human", "2", "gpt", "Yo"), "question": None, "answer": None},
        {"question": "3", "answer": "Yo"},
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "b.parquet")
    with (tmp_path / "c.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Prompt", "Response"], [4, "Yo"]])
    with (tmp_path / "d.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(chat("u:5", "a:Yo"))]])
    files += [str(tmp_path / name) for name in ("b.parquet", "c.csv", "d.csv")]
    assert texts(recipe({"files": files})) == [f"<u>{number}<e><a>Yo<e>" for number in range(6)]


def test_parquet_invents_no_arguments_and_no_parameters(recipe, jsonl, tmp_path):
    records = [
        {
            "messages": chat("u:Hi", answer("", tool_calls=[{"name": "f", "arguments": {key: 1}}])),
            "tools": [{"name": "f", "parameters": {key: {"type": "integer"}}}],
        }
        for key in "xy"
    ]
    pq.write_table(pa.table({key: [record[key] for record in records] for key in records[0]}), tmp_path / "a.parquet")
    assert texts(recipe({"files": str(tmp_path / "a.parquet")})) == texts(recipe({"files": jsonl(records)}))


def test_a_bad_record_is_an_error_or_a_counted_drop_with_file_and_line(recipe, jsonl):
    file = jsonl([{"messages": chat("u:Hi", "a:Yo")}, {"messages": chat("u:Hi")}, {"messages": [1]}])
    with pytest.raises(tl.TokenloomError, match=r"chat\.jsonl:3: message 1"):
        tl.prepare(recipe({"files": file}))
    with pytest.warns(UserWarning, match="2 of 3 records were left out"):
        store = tl.prepare(recipe({"files": file, "on_error": "skip"}))["chat"]["train"]
    assert sorted(line for _, line, _ in store.left_out()) == [2, 3]
    assert (len(store), store.counts["dropped"], store.counts["skipped"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("record", "keys", "key"),
    [
        ({"text": "Hi"}, {}, "input_ids"),
        ({"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, {}, "chosen_input_ids"),
        ({"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, {"kind": "chat"}, "input_ids"),
        (
            {"q": "Hi", "a": "Yo", "b": "No"},
            {"fields": {"prompt": "q", "chosen": "a", "rejected": "b"}},
            "chosen_targets",
        ),
        ({"text": "Hi Yo", "prompt": "Hi", "completion": "Yo"}, {"loss": "last"}, "segment_ids"),
    ],
)
def test_the_kind_is_detected_where_one_reading_fits(recipe, record, keys, key):
    assert key in tl.Loader(recipe({"records": [record], **keys}), tensors="numpy")[0]


@pytest.mark.parametrize(
    ("record", "keys", "why"),
    [
        ({"text": "Hi Yo", "prompt": "Hi", "completion": "Yo"}, {}, "as chat or as text. Set kind"),
        ({"text": "Hi"}, {"kind": "text", "system": "S"}, '"system" means nothing to kind: text'),
        ({"q": "Hi"}, {"kind": "chat", "fields": {"promt": "q"}}, "prompt"),
        ({"prompt": "Hi", "completion": "Yo"}, {"per_turn": True, "loss": "all"}, "Keep one"),
    ],
)
def test_an_unclear_kind_or_a_misfit_key_is_refused(recipe, record, keys, why):
    with pytest.raises(tl.TokenloomError, match=why):
        tl.prepare(recipe({"records": [record], **keys}))
