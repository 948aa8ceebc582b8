"""Checks that an id means the same to the recipe, to the model, and to the tokenizer that is saved with the model."""

import warnings
from typing import Any

import numpy as np

from tokenloom.errors import TokenloomError, TokenloomWarning, printable
from tokenloom.models.structure import Model
from tokenloom.store.vocabulary import Vocabulary
from tokenloom.tokenizer import Definition, Tokenizer
from tokenloom.tokenizer.added_tokens import ids_of_added

_COMPARED = 1000  # ids, spread evenly over the vocabulary
# Tokenizers with one vocabulary may still differ on digits, spaces, apostrophes, case and accents.
_TEXTS = (
    "In 2024,  12345 of them cost 3.14 or 100000.",
    "def f(x):\n\n    return x  # it's OK\n",
    " I'M naïve, aren't you?\tCafé CamelCase 東京",
)


def pad_id(vocabulary: Vocabulary | None) -> int:
    """The tokenizer's pad id, or 0 where it names none."""
    if vocabulary is None or not vocabulary.has_tokenizer:
        return 0
    origin = vocabulary.origin
    if (origin if isinstance(origin, Definition) else origin.manifest.tokenizer).family == "tiktoken":
        return 0  # it has none, and a machine that only reads its stores need not have the package
    tokenizer = vocabulary.load()
    token = tokenizer.named_tokens.get("pad_token")
    return (None if token is None else tokenizer.token_id(token)) or 0


def check_size(model: Model, vocabulary: Vocabulary | None) -> None:
    """Raises if the tokenizer has ids that the model's embedding lacks.

    Control tokens other than BOS, EOS and those of `add_tokens` may lie beyond it, as Gemma 3's image token does.
    """
    size = model.vocab_size
    if vocabulary is None or size is None or vocabulary.size <= size:
        return
    if vocabulary.has_tokenizer:
        if beyond := [number for number in ids_of_added(vocabulary.load()) if number >= size]:
            raise TokenloomError(
                printable(
                    f"add_tokens gives {vocabulary.load().decode([min(beyond)])!r} the id {min(beyond):,}, and "
                    f"{model.name} embeds {size:,} ids. Call model.resize_token_embeddings({vocabulary.size}) first."
                )
            )
        spare = set(vocabulary.load().control_tokens.values()) - {vocabulary.bos_id, vocabulary.eos_id}
        if spare.issuperset(range(size, vocabulary.size)):
            return
    raise TokenloomError(
        printable(
            f"The tokenizer of {vocabulary.owner} ({vocabulary.name}) has {vocabulary.size:,} ids, and {model.name} "
            f"embeds {size:,}. Set the recipe's tokenizer to the model's own. If tokens were added to that, give the "
            f"model an embedding of {vocabulary.size:,}, as resize_token_embeddings does."
        )
    )


def check_tokenizer(processor: Any, vocabulary: Vocabulary | None, setting: str = "processing_class") -> None:
    """Compares the recipe's tokenizer with `processor`, which a trainer has from this `setting`.

    Raises if their vocabularies differ, and warns if they only split text differently.
    """
    theirs = getattr(processor, "tokenizer", processor)
    if vocabulary is None or not vocabulary.has_tokenizer or not hasattr(theirs, "get_vocab"):
        return
    ours = vocabulary.load()
    if not ours.decodes:
        return
    name = theirs.name_or_path or type(theirs).__name__
    named = f"The recipe's tokenizer ({vocabulary.name}) and the trainer's {setting} ({name})"
    special = set(theirs.all_special_ids) | set(ours.control_tokens.values())
    shared = min(ours.vocab_size, len(theirs))
    ids = sorted(set(np.linspace(0, shared - 1, _COMPARED, dtype=int).tolist()) - special)
    if difference := _vocabulary_difference(ours, theirs, ids):
        raise TokenloomError(
            printable(
                f"{named} have different vocabularies: {difference}. The model would be trained with one and served "
                "with the other. Give both the same tokenizer."
            )
        )
    for text in _TEXTS if ids else ():
        one = ours.encode(text).tolist()
        other = theirs.encode(text, add_special_tokens=False)
        if one != other:
            at = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
            split = [[ours.decode([token]) for token in tokens[at : at + 3]] for tokens in (one, other)]
            message = (
                f"{named} have one vocabulary, and split text differently: {split[0]} and {split[1]}. To train on the "
                f"ids that the {setting} gives, pass it to the loader as tokenizer."
            )
            warnings.warn(printable(message), TokenloomWarning, stacklevel=2)
            return


def _vocabulary_difference(ours: Tokenizer, theirs: Any, ids: list[int]) -> str | None:
    """Describes an id that means different things to the two tokenizers, or returns None if they agree.

    Families of tokenizers spell a token in their own ways, so ordinary ones are compared by their decoded text.
    """
    spelled = theirs.get_vocab()
    for token, number in ours.control_tokens.items():
        if spelled.get(token, number) != number:
            return f"{token!r} is id {number} in one and {spelled[token]} in the other"
    texts = (
        (number, ours.decode([number]), theirs.decode([number], clean_up_tokenization_spaces=False)) for number in ids
    )
    whole = [(number, one, other) for number, one, other in texts if "\ufffd" not in one + other]
    different = [(number, one, other) for number, one, other in whole if one.strip() != other.strip()]
    if 100 * len(different) <= len(whole):  # reserved ids are renamed between the releases of a model
        return None
    return "id {} is {!r} in one and {!r} in the other".format(*different[len(different) // 2])
