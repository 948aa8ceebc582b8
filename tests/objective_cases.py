"""Small corpora in which no two tokens of text are alike, and tokenizers with the control tokens of objectives."""

import itertools
import random
from collections import Counter

import numpy as np
import tokenizers
from corpora import jsonl
from order_reference import IGNORE, draw, key

import tokenloom as tl

CONTROLS = ["<pad>", "<unk>", "<s>", "</s>", "<mask>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>", "[CLS]", "[SEP]"]
PAD, UNK, BOS, EOS, MASK, PRE, SUF, MID, CLS, SEP = range(10)
FIRST_WORD, SIZE = 10, 2000
_rng = random.Random(0)
LENGTHS = [*range(1, 30), *(_rng.randint(1, 45) for _ in range(30))]


def save_tokenizer(path, wrap="[CLS] $A [SEP]", controls=CONTROLS):
    """Word "n" is token n."""
    words = [*controls, *map(str, range(len(controls), SIZE))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(controls))
    if wrap:
        used = [(word, words.index(word)) for word in wrap.split() if word != "$A"]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(wrap, special_tokens=used)
    tokenizer.save(str(path))
    return str(path)


def counting_texts(lengths):
    words = itertools.count(FIRST_WORD)
    return [" ".join(map(str, itertools.islice(words, length))) for length in lengths]


def make_recipe(folder, objective, texts=None, wrap="[CLS] $A [SEP]", **keys):
    """A recipe of one source, named "s". Each key goes where it belongs."""
    top = {name: keys.pop(name) for name in list(keys) if name in tl.Recipe.model_fields}
    files = jsonl(folder / "s.jsonl", counting_texts(LENGTHS) if texts is None else texts)
    source = {"files": str(files), "objective": objective} | keys
    tokenizer = save_tokenizer(folder / "tokenizer.json", wrap)
    return {"tokenizer": tokenizer, "seq_len": 16, "batch_size": 6, "sources": {"s": source}} | top


def open_loader(recipe, format="shifted", **arguments):
    return tl.Loader(recipe, format=format, tensors="numpy", **arguments)


def pieces_of(batch):
    """Each segment of a batch in the format `shifted`, with its inputs and targets. Checks the other keys."""
    for row, segments in itertools.groupby(batch.segments, lambda segment: segment.row):
        at = 0
        for number, segment in enumerate(segments, 1):
            own = slice(at, at + segment.count + segment.added)
            at = own.stop
            assert batch["position_ids"][row, own].tolist() == list(range(own.stop - own.start))
            assert set(batch["segment_ids"][row, own].tolist()) == {number}
            yield segment, batch["input_ids"][row, own].tolist(), batch["targets"][row, own].tolist()
        assert batch.lengths[row] == at
        assert (batch["targets"][row, at:] == IGNORE).all()
        assert not batch["segment_ids"][row, at:].any()


def piece_seeds(batch, seed=0):
    """The seed of each segment, as docs/internals/order.md gives it."""
    rows = batch.place.rows
    places = Counter()
    for segment in batch.segments:
        of_row = draw(key(seed, segment.source, "row seed"), int(rows.passes[segment.row]), int(rows.row[segment.row]))
        yield draw(key(seed, segment.source, "objective"), of_row, places[segment.row])
        places[segment.row] += 1


def count_targets(batch):
    return int(np.count_nonzero(batch["targets" if "targets" in batch else "shift_labels"] != IGNORE))
