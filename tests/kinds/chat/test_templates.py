"""Where templates come from, what they may do, and how they key the cache."""

import json

import pytest
from chat_reference import CHATML, Encoder, Refused, chat, tokenizer_for

import tokenloom as tl
from tokenloom.cli import main
from tokenloom.kinds.chat.template_source import builtin

TURNS = chat("u:A", "a:B")
RENDERED = "<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n⟦B<|im_end|>⟧\n"


def test_a_template_is_a_string_a_file_or_another_model(rendered, tmp_path):
    (tmp_path / "a.jinja").write_text(CHATML, "utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps({"chat_template": CHATML}))
    tokenizer_for().save_pretrained(tmp_path / "model")
    for template in (CHATML, *(str(tmp_path / name) for name in ("a.jinja", "config.json", "model"))):
        assert rendered(TURNS, template=template) == RENDERED


def test_a_tokenizer_without_a_template_gets_the_built_in_one():
    assert Encoder(tokenizer_for(None)).marked(TURNS) == "<s><|user|>\nA\n<|assistant|>\n⟦B</s>⟧\n"


def test_records_with_tools_take_the_tool_use_template():
    tokenizer = tokenizer_for()
    tokenizer.chat_template = {"default": CHATML, "tool_use": "{{ tools[0].function.name if tools }}" + CHATML}
    assert Encoder(tokenizer).marked(TURNS) == RENDERED
    assert Encoder(tokenizer).marked({"messages": TURNS, "tools": [{"name": "f"}]}) == "f" + RENDERED


def test_templates_get_their_arguments_and_a_date_that_is_no_clock(rendered):
    template = "{{ strftime_now('%Y-%m-%d') }} {{ mood }}" + CHATML
    assert rendered(TURNS, template=template) == "2025-01-01 " + RENDERED
    keys = {"template": template, "date": "2030-02-03", "template_args": {"mood": "calm"}}
    assert rendered(TURNS, **keys) == "2030-02-03 calm" + RENDERED
    assert rendered({"messages": TURNS, "chat_template_kwargs": {"mood": "own"}}, **keys) == "2030-02-03 own" + RENDERED


@pytest.mark.parametrize(
    ("template", "why"),
    [
        ("missing.jinja", "there is no file"),
        ("\n{% if %}", "line 2: not a valid template"),
        ("{{ messages[0].content }}", "on a plain conversation"),
        ("{{ ''.__class__.__mro__ }}" + CHATML, "unsafe"),
        ("{{ messages.append(1) }}" + CHATML, "unsafe"),
        ("{% include 'other.jinja' %}" + CHATML, "no loader"),
        ("{{ 'x' * 10 ** 9 }}" + CHATML, "too large a value with \\*"),
        ("{{ 9 ** 9999 }}" + CHATML, "too large a value with \\*\\*"),
        ("{% for i in range(10 ** 9) %}{% endfor %}" + CHATML, "counts through more than"),
        ("{% for i in range(9999) %}{{ 'x' * 9999 }}{% endfor %}" + CHATML, "writes more than"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}" + CHATML, "recursion"),
    ],
)
def test_a_broken_or_greedy_template_is_refused(rendered, template, why):
    with pytest.raises(tl.TokenloomError, match=why):
        rendered(TURNS, template=template)


def test_a_template_cannot_call_the_methods_of_an_object_in_a_record(rendered, tmp_path):
    messages = [TURNS[0] | {"path": tmp_path / "touched"}, TURNS[1]]
    with pytest.raises(Refused, match="unsafe"):
        rendered(messages, template="{{ messages[0].path.touch() if messages[0].path }}" + CHATML)
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    "keys",
    [
        {"template": "builtin"},
        {"template": "none"},
        {"template_args": {"a": 1}},
        {"date": "2030-01-01"},
        {"system": "S"},
        {"loss": "last"},
        {"per_turn": True},
        {"images": "drop"},
        {"reasoning": "drop"},
        {"special_tokens": "parse"},
        {"eos": True},
        {"fields": {"messages": "messages"}},
    ],
    ids=str,
)
def test_each_key_is_part_of_the_cache_key(recipe, jsonl, keys):
    source = {"files": jsonl([{"messages": TURNS}])}
    tl.prepare(recipe(source))
    tl.Loader(recipe(source | {"layout": "windows"}, seq_len=9), prepare=False)
    with pytest.raises(tl.TokenloomError, match="prepare"):
        tl.Loader(recipe(source | keys), prepare=False)


def test_an_edited_template_file_is_a_miss_and_a_moved_one_a_hit(recipe, jsonl, tmp_path):
    source = {"files": jsonl([{"messages": TURNS}]), "template": str(tmp_path / "b.jinja")}
    (tmp_path / "a.jinja").write_text(CHATML)
    before = tl.prepare(recipe(source | {"template": str(tmp_path / "a.jinja")}))["chat"]["train"]
    (tmp_path / "a.jinja").rename(tmp_path / "b.jinja")
    tl.Loader(recipe(source), prepare=False)
    (tmp_path / "b.jinja").write_text(CHATML.replace("start", "begin"))
    assert tl.prepare(recipe(source))["chat"]["train"].fingerprint != before.fingerprint


@pytest.fixture
def command(capsys, jsonl, tmp_path):
    def run(name, records, *flags, **keys):
        recipe = {"tokenizer": "bytes", "seq_len": 96, "batch_size": 1}
        (tmp_path / "recipe.yaml").write_text(
            json.dumps(recipe | {"sources": {"s": {"files": jsonl(records), **keys}}})
        )
        assert main([name, str(tmp_path / "recipe.yaml"), *flags]) == 0
        return capsys.readouterr().out

    return run


def test_show_marks_what_is_trained(command):
    assert r"<|user|>\nA\n<|assistant|>\n⟦B<|end|>⟧" in command("show", [{"messages": TURNS}])


def test_show_has_both_sides_of_a_pair(command):
    shown = command("show", [{"prompt": "A", "chosen": "B", "rejected": "C"}])
    places = [shown.index(text) for text in ("chosen: ", "⟦B<|end|>⟧", "rejected: ", "⟦C<|end|>⟧")]
    assert places == sorted(places)


def test_show_prints_the_template_even_where_the_data_is_bad(command):
    assert command("show", [{"messages": [1]}], "--template") == builtin().sources["default"]
    listed = json.loads(command("show", [{"messages": TURNS}], "--template", "--json", template=CHATML))
    assert listed["s"]["templates"] == {"default": CHATML}


def test_left_out_lists_changed_records(command):
    messages = chat("u:A", {"role": "assistant", "content": "B", "thinking": "Hm"}, *TURNS)
    keys = {"template": CHATML, "eos": False, "per_turn": False}
    listed = command("prepare", [{"messages": TURNS}, {"messages": messages}], "--left-out", **keys)
    assert "chat.jsonl:2: changed: the template leaves out the reasoning" in listed
