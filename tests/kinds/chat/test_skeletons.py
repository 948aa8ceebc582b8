"""Conversations that are joined from a skeleton, against rendering each one."""

import io
import json
import pickle
import random
from pathlib import Path

import pytest
import xxhash
from chat_reference import CHATML, Encoder, chat, shipped, tokenizer_for

from tokenloom.errors import BadRecord
from tokenloom.kinds.chat.hashes import document_hash, messages_hash
from tokenloom.kinds.chat.messages import Conversation
from tokenloom.kinds.chat.placeholders import placeholder, trace
from tokenloom.kinds.chat.renderer import DATE
from tokenloom.kinds.chat.skeletons import WORTH_A_SKELETON, TurnFinder
from tokenloom.kinds.chat.template import Template
from tokenloom.kinds.chat.template_probe import probe
from tokenloom.kinds.chat.turn_spans import find_turns
from tokenloom.kinds.detect import make_encoder
from tokenloom.recipe import Source
from tokenloom.tokenizer.families import define

TEXTS = [
    *(
        "Hello there",
        "é 中文 🙂",
        "a",
        "n",
        "think",
        "assistant",
        "0",
        "a\n\nb",
        '"{{ x }}"',
        placeholder(1),
        "/nothink",
    ),
    *("<think>", "<think>\n\n</think>\n\nYes", "So</think>yes", "<tool_response>x</tool_response>", "Yes<|im_end|>"),
]
SHAPES = [("u:{}", "a:{}"), ("s:{}", "u:{}", "a:{}", "u:{}", "a:{}"), ("u: {}\n", "a:\n{} ", "u:{}")]
WITH_SKELETONS = ("smollm2", "llama3", "llama3_1", "gemma", "gemma3", "phi3", "qwen2_5", "qwen3")


def template_of(source):
    return Template("test", source, {"bos_token": "<s>", "eos_token": "</s>"}, DATE)


def conversation(*turns):
    return Conversation(chat(*turns), [turn[0] == "a" for turn in turns])


def joined(source, rounds):
    """How many drawn conversations came from a skeleton. Each of them has to be as `find_turns` gives it."""
    turn_format = probe(template_of(source), ())
    finder = TurnFinder(turn_format)
    draw = random.Random(0)
    count = 0
    for shape in SHAPES * (rounds + WORTH_A_SKELETON):
        drawn = conversation(*(turn.format(draw.choice(TEXTS)) for turn in shape))
        if turns := finder.from_skeleton(drawn):
            assert turns == find_turns(drawn, turn_format), drawn.messages
            count += 1
    return count


@pytest.mark.skipif(not shipped(), reason="trl is not installed")
@pytest.mark.parametrize("name", WITH_SKELETONS)
def test_common_templates_have_skeletons(name):
    assert joined(shipped()[name], rounds=40) > 30


@pytest.mark.slow
@pytest.mark.skipif(not shipped(), reason="trl is not installed")
def test_the_skeletons_of_other_templates_give_what_rendering_does():
    families = {name.split("_")[0]: source for name, source in shipped().items() if "training" not in name}
    assert sum(joined(source, rounds=10) > 0 for source in families.values()) > len(families) // 2


def test_an_answer_that_goes_on_with_the_generation_prompt_is_rendered():
    source = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    assert joined(source, rounds=60)
    finder = TurnFinder(probe(template_of(source), ()))
    for _ in range(WORTH_A_SKELETON):
        finder(conversation("u:Hi", "a:Yes"))
    turns = finder(conversation("u:Hi", "a:<b>Yes"))
    assert turns.text[slice(*turns.spans[1])] == "<b>Yes<|im_end|>"
    assert finder.from_skeleton(conversation("u:Hi", "a:<think>Yes")) is None


def test_a_finder_can_be_pickled_while_it_meets_new_shapes():
    """A worker process that is replaced gets the encoder anew, while a thread of the parent works with it."""
    finder = TurnFinder(probe(template_of(CHATML), ()))
    asked = conversation("u:Hi", "a:Yes")
    turns = finder.from_skeleton(asked, WORTH_A_SKELETON)
    finder.from_skeleton(asked.upto(1), WORTH_A_SKELETON)
    met = []

    class Interrupted(pickle.Pickler):
        def reducer_override(self, value):
            if type(value).__name__ == "_Skeleton" and len(met) < 3:
                met.append(finder.from_skeleton(conversation("u:Hi", "a:Yes " + " " * len(met)), WORTH_A_SKELETON))
            return NotImplemented

    file = io.BytesIO()
    Interrupted(file).dump(finder)
    assert turns and met and all(met)
    assert pickle.loads(file.getvalue())(asked) == turns


def traced(body):
    source = "{% set m = messages[0] %}{% set c = m.content %}" + body
    return trace(template_of(source), conversation(f"u:{placeholder(0)}"))


@pytest.mark.parametrize(
    "body",
    [
        "{{ c | length }}",
        "{{ c[0] }}",
        "{{ c[1:] }}",
        "{{ c | upper }}",
        "{{ c.upper() }}",
        "{{ c | tojson }}",
        "{{ m }}",
        "{{ '' ~ [c] }}",
        "{{ m | string }}",
        "{{ m.values() | list | string }}",
        "{{ c == 'yes' }}",
        "{{ c is eq 'yes' }}",
        "{{ c < 'm' }}",
        "{{ m == {} }}",
        "{{ c in 'yes' }}",
        "{{ c in m }}",
        "{{ 'yes' in [c] }}",
        "{{ 'a b' in c }}",
        "{{ '0' in c }}",
        "{{ 'ab' in 'a' + c }}",
        "{{ m[c] }}",
        "{{ m.get(c) }}",
        "{{ {c: 1} | length }}",
        "{{ c.strip('a') }}",
        "{{ c | trim('a') }}",
        "{{ c | trim(chars='a') }}",
        "{{ 'a' | trim(chars=c) }}",
        "{{ c.split() | first }}",
        "{{ 'yes'.startswith(c) }}",
        "{{ '{0:.1}'.format(c) }}",
        "{{ c.format() }}",
        "{{ '%.1s' % c }}",
        "{{ ('' | safe) + c }}",
        "{{ [0, 1] | random }}",
        "{{ messages | map(attribute='content') | first | length }}",
        "{{ messages | selectattr('content', 'eq', 'yes') | list | length }}",
        "{{ namespace(text=c) }}",
        "{{ namespace(text=c).text | length }}",
        "{% for letter in c %}x{% endfor %}",
        "{% for each in messages %}{{ loop.changed(each.content) }}{% endfor %}",
        "{% set a, b = c %}",
        "{% set all %}{{ c }}{% endset %}{{ all | length }}",
        "{% set all | upper %}{{ c }}{% endset %}{{ all }}",
        "{% filter upper %}{{ c }}{% endfilter %}",
        "{% autoescape true %}{{ c }}{% endautoescape %}",
        "{% macro f(text) %}{{ text }}{% endmacro %}{{ f(c)[0] }}",
        "{% macro f() %}{{ varargs[0] }}{% endmacro %}{{ f(*c) }}",
    ],
)
def test_a_template_that_may_look_into_a_text_fails_the_proof(body):
    template_of("{% set m = messages[0] %}{% set c = m.content %}" + body).render(conversation("u:Hi"))
    with pytest.raises(BadRecord):
        traced(body)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{{ (' ' + c ~ ' ') | trim }}", set()),
        ("{% if c and c is string and c != '' and 'content' in m %}{{ m.get('content').strip() }}{% endif %}", set()),
        ("{% macro f(text) %}{{ text }}{% endmacro %}{% set ns = namespace(text=f(c)) %}{{ ns.text }}", set()),
        ("{{ c if not tools else c | upper }}", set()),
        ("{% if '/no' not in c %}{{ c.split('<b>')[-1] }}{% endif %}", {"/no", "<b>"}),
    ],
)
def test_a_template_may_move_a_text_and_search_it_for_words(body, words):
    found = traced(body)
    assert found.text == placeholder(0)
    assert found.words == words


@pytest.mark.parametrize("keys", [{}, {"bos": True, "eos": True}, {"loss": "all"}, {"overflow": "turns"}])
def test_a_chunk_gives_the_documents_of_its_records_alone(tokenizer, keys):
    draw = random.Random(1)
    records = [{"messages": chat(*(turn.format(draw.choice(TEXTS)) for turn in shape))} for shape in SHAPES * 12]
    records[5]["weight"] = 2
    records[3]["messages"][1]["content"] = "é <e> yes"
    (whole,) = Encoder(tokenizer, **keys).inner.encode(records)
    encoder = Encoder(tokenizer, **keys).inner
    alone = [part for record in records for part in encoder.encode([record])]
    assert len(whole.lengths) > 30
    for name in ("tokens", "lengths", "hashes"):
        assert getattr(whole, name).tolist() == [row for part in alone for row in getattr(part, name).tolist()]
    for name, values in whole.extras.items():
        assert values.tolist() == [row for part in alone for row in part.extras[name].tolist()]


def test_hashes_are_those_of_plain_json():
    def plain(*values):
        return xxhash.xxh3_64_intdigest(json.dumps(values, sort_keys=True).encode())

    texts = [*map(chr, range(130)), *TEXTS, "", "\ud800"]
    messages = [*chat(*(f"u:{text}" for text in texts), "t:Result"), {"role": "user", "content": "a", "name": "b"}]
    assert messages_hash(messages, rest=None) == plain(messages, None)
    assert messages_hash([], messages, rest={"b": 1, "a": 2}) == plain([], messages, {"b": 1, "a": 2})
    assert document_hash(7, conversation("u:a", "a:b"), []) == plain(7, [False, True], {})


def test_records_that_need_no_render_make_an_encoder_less_bound_to_python():
    tokenizer = define(tokenizer_for(), Path.cwd())
    plain = {"messages": chat("u:Hi", "a:Yes")}
    named = {"messages": chat({"role": "user", "content": "Hi", "name": "Ann"}, "a:Yes")}
    quick, slow = (
        make_encoder(Source(records=[], kind="chat"), tokenizer, Path.cwd(), [plain, other]) for other in (plain, named)
    )
    assert quick.python_bound < slow.python_bound == 1
    (there,) = pickle.loads(pickle.dumps(quick)).encode([plain])
    (here,) = slow.encode([plain])
    assert there.hashes.tolist() == here.hashes.tolist()
