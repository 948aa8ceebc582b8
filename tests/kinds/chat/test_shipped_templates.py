"""Every template that the installed trl ships, against transformers."""

import functools
import itertools
import re
from dataclasses import dataclass

import pytest
from chat_reference import STYLES, Document, Encoder, Refused, by_transformers, chat, marked, shipped, tokenizer_for
from kinds.chat.cases import CASES

from tokenloom import TokenloomError

pytestmark = [pytest.mark.slow_except(4), pytest.mark.skipif(not shipped(), reason="trl is not installed")]

# The differences from generation tags in docs/internals/loss-masks.md: who alone trains the text, and what it is.
DIFFERENCES = {
    "white space before an answer": ("ours", r"\s+", ""),
    "white space after a stop": ("tags", r"\s+", ""),
    "the generation prompt": (
        "tags",
        r"\s*(<assistant>|<\|start\|>assistant)?\s*(</?think>|<\|channel>thought)?\s*",
        "laguna|muse_spark|lfm2_2_5|nemotron|qwen3_[68]|gemma4",
    ),
    "EOS after the last stop": ("tags", r"\s*</s>", "phi"),
    "the tag of a later system message": ("tags", r"<\|system\|>", "glm"),
    "what the generation prompt lacks": ("ours", r"</think>|<\|turn>model\n", "deepseekv4|diffusion_gemma"),
    "reasoning outside the tags": ("ours", r"(<think>\n)?Q(early|thought)\n</think>\s*", "laguna|qwen3_5_nothink"),
}
# Each template takes these. Others it may refuse.
EVERYWHERE = ("plain", "single", "unanswered", "non-ascii", "echo", "empty question")
FEW = ("plain", "spaces", "non-ascii", "parallel calls")
# No stop is added, and no document for lost reasoning.
AS_THE_TEMPLATE_HAS_IT = {"eos": False, "per_turn": False}
OTHER_TOKENIZERS = (("metaspace", True), ("prepend", True), ("byte-level", False), ("metaspace", False))


@dataclass(frozen=True)
class Outcome:
    """One record as tokenloom encodes it, and as transformers does (`reference`)."""

    document: Document
    text: str
    reference: dict
    differences: list[tuple[str, str]]


def outcome(encoder, record, tagged):
    """The record's Outcome, or the message if it is refused. `tagged` says that the template has generation tags."""
    try:
        (document,) = encoder.documents(record)
    except Refused as refusal:
        return str(refusal)
    # Contents as blocks and arguments as strings, for the templates that take nothing else.
    template = encoder.inner.renderer.turn_formats["default"].template
    adapted = list(map(template.adapt, record["messages"]))
    tokenizer = encoder.tokenizer
    reference = by_transformers(tokenizer, record | {"messages": adapted}, return_assistant_tokens_mask=tagged)
    tokens = zip(document.ids, document.mask, reference.get("assistant_masks", document.mask), strict=False)
    differences = [
        ("ours" if ours else "tags", tokenizer.decode([token[0] for token in run]))
        for (ours, tags), run in itertools.groupby(tokens, lambda token: token[1:])
        if ours != tags
    ]
    return Outcome(document, marked(tokenizer, document.ids, document.mask), reference, differences)


@functools.cache
def outcomes(name, style="byte-level", tags=True, cases=tuple(CASES)):
    """The outcome of each case with the template of this name."""
    template = shipped()[name]
    try:
        encoder = Encoder(tokenizer_for(template, style, tags), **AS_THE_TEMPLATE_HAS_IT)
    except TokenloomError as error:
        return dict.fromkeys(cases, str(error))
    tagged = bool(re.search(r"\{%-?\s*generation", template))
    return {case: outcome(encoder, CASES[case], tagged) for case in cases}


def check(results):
    """Asserts the ids and the mask. In the cases, the assistant's words start with Q and all others with Z."""
    for case, result in results.items():
        if isinstance(result, str):
            assert "the template of " in result, case
            continue
        assert result.document.ids == result.reference["input_ids"], case
        trained = " ".join(re.findall("⟦(.*?)⟧", result.text, re.S))
        untrained = re.sub("(?s)⟦.*?⟧", " ", result.text)
        assert not re.search("Z[a-zé]", trained), (case, result.text)
        assert not re.search("Q(?!wen)[a-zü]", untrained), (case, result.text)
        said = set(re.findall("Q[a-zü]+", str(CASES[case])))
        assert said - {"Qearly"} <= set(re.findall("Q[a-zü]+", trained)), (case, result.text)
        assert result.document.changed == ("Qearly" in said and "Qearly" not in trained), case


@pytest.mark.parametrize("name", shipped())
def test_ids_equal_those_of_transformers_and_just_the_assistant_is_trained(name):
    check(outcomes(name))
    check(outcomes(name, *OTHER_TOKENIZERS[list(shipped()).index(name) % len(OTHER_TOKENIZERS)], FEW))


@pytest.mark.parametrize("name", shipped())
def test_by_default_all_reasoning_is_trained_and_the_last_answer_ends_in_a_control_token(name):
    tokenizer = tokenizer_for(shipped()[name])
    encoder = Encoder(tokenizer)
    controls = set(tokenizer.get_added_vocab().values())
    (document,) = encoder.documents(CASES["plain"])
    trained = list(itertools.compress(document.ids, document.mask))
    assert trained[-1] in controls, marked(tokenizer, document.ids, document.mask)
    try:
        text = encoder.marked(CASES["early reasoning"])
    except Refused as refusal:
        assert "the template of " in str(refusal)
    else:
        assert " ".join(re.findall("⟦(.*?)⟧", text, re.S)).count("Qearly") == 1


@pytest.mark.slow
def test_masks_differ_from_generation_tags_only_in_the_listed_ways():
    unlisted = {
        (name, case, who, text)
        for name in shipped()
        for case, result in outcomes(name).items()
        if isinstance(result, Outcome) and case != "empty answer"  # which only the tags train
        for who, text in result.differences
        if not any(
            who == side and re.fullmatch(pattern, text) and re.match(families, name)
            for side, pattern, families in DIFFERENCES.values()
        )
    }
    assert not unlisted


@pytest.mark.parametrize(
    ("case", "least"),
    [
        *((case, 0.95) for case in (*EVERYWHERE, "system", "spaces")),
        *((case, 0.8) for case in ("two answers", "answer first", "inline reasoning")),
        *((case, 0.55) for case in ("call", "call last", "parallel calls", "chained calls")),
        ("reasoning", 0.4),
    ],
)
@pytest.mark.slow
def test_most_templates_take(case, least):
    assert sum(isinstance(outcomes(name)[case], Outcome) for name in shipped()) >= least * len(shipped())


@pytest.mark.parametrize(("name", "style"), list(zip(list(shipped())[::7], itertools.cycle(STYLES))))
def test_control_strings_in_the_data_stay_text(name, style):
    tokenizer = tokenizer_for(shipped()[name], style)
    controls = {token: number for token, number in tokenizer.get_added_vocab().items() if "think" not in token.lower()}
    quoted = " ".join(token for token in controls if style == "byte-level" or "▁" not in token)  # decoded as a space
    encoder = Encoder(tokenizer)
    (clean,) = encoder.documents(chat("u:Zone Ztwo", "a:Qone Qtwo"))
    (found,) = encoder.documents(chat(f"u:Zone {quoted} Ztwo", f"a:Qone {quoted} Qtwo"))

    def control_tokens(document):
        return [pair for pair in zip(document.ids, document.mask, strict=True) if pair[0] in controls.values()]

    assert control_tokens(found) == control_tokens(clean)
    expected = marked(tokenizer, clean.ids, clean.mask).replace("one ", f"one {quoted} ")
    assert marked(tokenizer, found.ids, found.mask).count(quoted) == 2
    assert re.search("Zone.*Qtwo", expected, re.S)[0] in marked(tokenizer, found.ids, found.mask)
