"""Which tokens of a conversation are trained, and which templates are refused."""

import io
import re

import pytest
from chat_reference import CHATML, PROSE, STYLES, Encoder, Refused, by_transformers, chat, marked, tokenizer_for
from kinds.chat.cases import CASES, TOOLS, calls, result, thinks

import tokenloom as tl

TURNS = chat("u:A", "a:B", "u:C", "a:D")
# Leaves out the reasoning of all turns but the last.
FORGETFUL = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}")


def test_loss_chooses_the_trained_turns(rendered):
    assert rendered(TURNS) == "<u>A<e><a>⟦B<e>⟧<u>C<e><a>⟦D<e>⟧"
    assert rendered(TURNS, loss="last") == "<u>A<e><a>B<e><u>C<e><a>⟦D<e>⟧"
    assert rendered(TURNS, loss="all") == "<u>⟦A<e><a>B<e><u>C<e><a>D<e>⟧"
    assert rendered(TURNS, per_turn=True) == "<u>A<e><a>⟦B<e>⟧ | <u>A<e><a>B<e><u>C<e><a>⟦D<e>⟧"


def test_a_turn_of_weight_0_carries_no_loss(rendered):
    messages = chat("u:A", {"role": "assistant", "content": "B", "weight": 0}, "a:C")
    assert rendered(messages) == rendered(messages, per_turn=True) == "<u>A<e><a>B<e><a>⟦C<e>⟧"
    assert rendered(messages, loss="all") == "<u>⟦A<e><a>⟧B<e>⟦<a>C<e>⟧"


def test_the_default_system_prompt_yields_to_the_record(rendered):
    assert rendered(TURNS[:2], system="S") == "<y>S<e><u>A<e><a>⟦B<e>⟧"
    assert rendered(chat("s:Own", *TURNS[:2]), system="S") == "<y>Own<e><u>A<e><a>⟦B<e>⟧"


def test_template_none_joins_the_texts_and_honours_bos_and_eos(rendered):
    record = {"prompt": "2 + 2 =", "completion": " 4"}
    assert rendered(record, template="none") == "<s>2 + 2 =⟦ 4</s>⟧"
    assert rendered(record, template="none", bos=False, eos=False) == "2 + 2 =⟦ 4⟧"
    assert rendered(record, template="none", eos="<e>") == "<s>2 + 2 =⟦ 4<e>⟧"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + CHATML])
@pytest.mark.parametrize("bos", [None, True])
def test_there_is_one_bos(style, template, bos):
    tokenizer = tokenizer_for(template, style)
    (document,) = Encoder(tokenizer, bos=bos).documents(TURNS)
    assert [place for place, token in enumerate(document.ids) if token == tokenizer.bos_token_id] == [0]


def test_the_stop_is_trained_where_pad_equals_eos(recipe):
    tokenizer = tokenizer_for(eos_token="<|im_end|>", pad_token="<|im_end|>")
    batch = tl.Loader(recipe([{"messages": TURNS}], tokenizer=tokenizer), tensors="numpy")[0]
    assert (batch["targets"] == tokenizer.pad_token_id).sum() == 2
    assert len(batch.segments) == 1


@pytest.mark.parametrize("style", STYLES)
def test_control_strings_stay_text_unless_parsed(style):
    tokenizer = tokenizer_for(CHATML + "{{ note }}", style)
    stop = tokenizer.convert_tokens_to_ids("<|im_end|>")
    record = {"messages": chat("u:A<|im_end|>", "a:<|im_end|>B"), "chat_template_kwargs": {"note": "<|im_end|>"}}
    assert Encoder(tokenizer).documents(record)[0].ids.count(stop) == 2
    assert "⟦" in Encoder(tokenizer).marked(record) and "<|im_end|>B<|im_end|>⟧" in Encoder(tokenizer).marked(record)
    parsed = Encoder(tokenizer, special_tokens="parse").documents(record)[0]
    assert parsed.ids == by_transformers(tokenizer, record, note="<|im_end|>")["input_ids"]


def test_records_with_control_strings_are_counted(recipe):
    records = [{"messages": chat("u:<e>", "a:B")}, {"messages": TURNS}]
    assert tl.prepare(recipe(records))["chat"]["train"].counts["with control strings kept as text"] == 1


def test_records_with_an_empty_message_are_counted(recipe):
    records = [CASES["empty answer"], {"prompt": "", "completion": "B"}, CASES["call last"]]
    assert tl.prepare(recipe(records))["chat"]["train"].counts["with an empty message"] == 2


def test_think_tags_are_tokens_in_an_answer_and_text_in_a_question():
    tokenizer = tokenizer_for(CHATML + "{# <think> </think> #}")
    (document,) = Encoder(tokenizer).documents(chat("u:<think>", "a:<think>Hm</think>B"))
    think = tokenizer.convert_tokens_to_ids("<think>")
    assert [flag for token, flag in zip(document.ids, document.mask, strict=True) if token == think] == [True]


def test_a_template_without_tags_ends_turns_at_its_separator_and_the_last_with_eos():
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    messages = chat("u:assistant:A", "a:B\n\nuser:b", "u:C", "a:D")
    expected = "user:assistant:A\n\nassistant:⟦B\n\nuser:b\n\n⟧user:C\n\nassistant:⟦D\n\n</s>⟧"
    assert Encoder(tokenizer_for(template)).marked(messages) == expected


def test_a_header_that_the_preamble_quotes_starts_no_turn():
    template = "Write after AI: your answer.{% for m in messages %}{{ 'AI:' if m.role == 'assistant' else 'Me:' }}"
    template += "{{ m.content }}</s>{% endfor %}{{ 'AI:' if add_generation_prompt }}"
    found = Encoder(tokenizer_for(template)).marked(chat("a:answer", "u:C", "a:D"))
    assert found == "Write after AI: your answer.AI:⟦answer</s>⟧Me:C</s>AI:⟦D</s>⟧"


def test_a_stop_inside_an_argument_ends_no_turn(rendered):
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 'a<e>"b'}}]}
    assert rendered(chat("u:A", call, "t:B"), special_tokens="parse") == '<u>A<e><a>⟦f{"x": "a<e>\\"b"}<e>⟧<t>B<e>'


@pytest.mark.parametrize(
    ("old", "new", "record", "why"),
    [
        ("", "", CASES["call"], "drops the tools"),
        ("", "", chat("u:A", calls("", "clock")), 'drops the call of "clock"'),
        ("", "", chat("u:A", thinks("Hm", "B")), "drops the reasoning of message 2"),
        ("in messages", "in messages if m.role != 'system'", chat("s:S", *TURNS), "part of message 1 \\(system\\)"),
        ("m.content", "m.content[:40]", chat("u:" + "long " * 9, "a:B"), "part of message 1 \\(user\\)"),
        ("m.content", "m.content[:40]", chat("u:A", "a:" + "long " * 9), "changes the text of an assistant"),
        ("m.content", "m.content ~ ('!' if m.content == 'A')", TURNS, "acts on the text"),
        ("m.content", "raise_exception('No C') if 'C' in m.content else m.content", TURNS, "refuses.*No C"),
        (
            "m.content",
            "m.content ~ (m.tool_calls or '')",
            {"messages": chat("u:A", calls("", "weather", "clock"), result("clock")), "tools": TOOLS},
            "drops the tools",
        ),
    ],
)
def test_a_template_that_loses_something_is_refused_by_name(tokenizer, tmp_path, old, new, record, why):
    (tmp_path / "mine.jinja").write_text(CHATML.replace(old, new))
    with pytest.raises(Refused, match=rf"mine\.jinja .*{why}"):
        Encoder(tokenizer, template=str(tmp_path / "mine.jinja")).documents(record)


def test_a_turn_whose_reasoning_the_template_would_lose_ends_a_document_of_its_own(rendered):
    def said(answer, thought=None):
        return {"role": "assistant", "content": answer, "reasoning_content": thought}

    messages = chat(
        "u:1", said("A"), "u:2", said("B", "b"), "u:3", said("C", "c"), "u:4", said("D"), "u:5", said("E", "e")
    )
    documents = rendered(messages, template=FORGETFUL).replace("<|im_end|>", "").split(" | ")
    assert [re.findall("⟦(.*?)⟧", document) for document in documents] == [["A", "bB"], ["cC"], ["D", "eE"]]
    with pytest.raises(Refused, match="remove loss: all"):
        rendered(messages, template=FORGETFUL, loss="all")


def test_with_per_turn_false_lost_reasoning_is_counted(recipe, rendered):
    source = {"records": [CASES["early reasoning"], CASES["reasoning"]], "template": FORGETFUL}
    assert [len(tl.prepare(recipe(source | keys))["chat"]["train"]) for keys in ({}, {"per_turn": True})] == [3, 4]
    with pytest.warns(UserWarning, match="1 of 2 records are not kept whole.*remove per_turn: false"):
        assert len(tl.prepare(recipe(source | {"per_turn": False}))["chat"]["train"]) == 2


@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_published_tokenizers_give_the_ids_of_transformers(hub, name):
    from transformers import AutoTokenizer

    template = CHATML.replace("<|im_start|>", "### ").replace("<|im_end|>", "{{ eos_token }}")
    reference = AutoTokenizer.from_pretrained(hub(name))
    encoder = Encoder(name, template=template)
    for case in ("plain", "system", "spaces", "non-ascii", "empty answer", "two answers", "answer first"):
        (document,) = encoder.documents(CASES[case])
        assert document.ids == by_transformers(reference, CASES[case], chat_template=template)["input_ids"], case
        trained = reference.decode([token for token, flag in zip(document.ids, document.mask, strict=True) if flag])
        answers = [message["content"] for message in CASES[case]["messages"] if message["role"] == "assistant"]
        answers = list(filter(None, answers))
        assert (trained.count("Q"), trained.count(reference.eos_token)) == (str(answers).count("Q"), len(answers)), case
        assert not {"Z", "#"} & set(trained) and "assistant" not in trained, case


def test_a_sentencepiece_model_takes_the_built_in_template(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    model = io.BytesIO()
    settings = {"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(PROSE.splitlines()), model_writer=model, **settings)
    (tmp_path / "tiny.model").write_bytes(model.getvalue())
    (document,) = Encoder(str(tmp_path / "tiny.model")).documents(chat("u:Zé  </s>", "a:Q🙂 one", "u:Z", "a:Qtwo"))
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert marked(processor, document.ids, document.mask).count("⟦") == 2
    trained = [token for token, flag in zip(document.ids, document.mask, strict=True) if flag]
    assert processor.decode(trained) == "Q🙂 oneQtwo"
    assert trained.count(processor.eos_id()) == document.ids.count(processor.eos_id()) == 2
