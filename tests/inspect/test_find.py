import json
import random
from collections import Counter, defaultdict

import pytest
import tokenizers
from counting import UNTRAINED

import tokenloom as tl
from tokenloom.inspect import find_text
from tokenloom.inspect.find import HORIZON, Finder
from tokenloom.inspect.report_figures import make_report
from tokenloom.order import pack, shuffles
from tokenloom.order.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.errors.TokenloomWarning")


def replay(loader):
    """For each document: (step, global row) -> its inputs there."""
    found = defaultdict(Counter)
    for step in range(len(loader)):
        for segment in loader[step].segments:
            found[segment.source, segment.document][step, segment.row] += segment.count
    return found


def seats(match):
    return [((row.step, row.global_row), row.inputs) for row in match.rows if row.fate in ("served", "skipped")]


def jsonl(path, records):
    path.write_text("".join(f"{one if isinstance(one, str) else json.dumps(one)}\n" for one in records))
    return str(path)


def recipe_of(source, **keys):
    return {"tokenizer": "bytes", "seq_len": 16, "batch_size": 2, "sources": {"a": source}} | keys


def texts(*words):
    return {"records": [{"text": word} for word in words]}


def only(found):
    [match] = found.matches
    return match


@pytest.mark.parametrize("seed", range(70))
@pytest.mark.slow_except(6)
def test_rows_equal_those_of_a_replay(corpora, seed, monkeypatch):
    monkeypatch.setattr(pack, "BLOCK", 16)
    monkeypatch.setattr(shuffles, "GROUP_TOKENS", 24)
    monkeypatch.setattr(shuffles, "GROUPS_AT_ONCE", 3)
    rng, recipe = random.Random(seed), corpora.random_recipe(seed) | {"skip_steps": [1, 4]}
    held_out = any("holdout" in source for source in recipe["sources"].values())
    split = "validation" if held_out and seed % 4 == 0 else "train"
    try:
        loader = tl.Loader(recipe, split=split, tensors="numpy")
    except tl.TokenloomError:
        return
    expected = replay(loader)
    first = rng.randrange(len(loader))
    end, most = rng.randint(first + 1, len(loader)), rng.randint(1, 3)
    whole = Finder(recipe, split=split, max_rows=10**6, world_size=3)
    part = Finder(recipe, split=split, from_step=first, until_step=end, max_rows=most)
    for name, stores in tl.prepare(recipe).items():
        store = stores.get(split, [])
        for document in rng.sample(range(len(store)), min(4, len(store))):
            match, some = (
                next(match for match in finder.record(*store.origin(document)).matches if match.source == name)
                for finder in (whole, part)
            )
            assert (match.split, match.document) == (split, document)
            if recipe["sources"][name]["layout"] == "random" and split == "train":
                assert match.left_out.cause == "no_inverse"
                continue
            assert seats(match) == sorted(expected[name, document].items())
            assert bool(match.left_out) != bool(match.rows)
            for row in match.rows:
                if row.fate in ("served", "skipped"):
                    assert (row.fate == "skipped") == (split == "train" and row.step in (1, 4))
                    assert row.global_row == row.rank + 3 * row.row
            if not recipe.get("drop_last"):
                inside = [(row.step, row.global_row) for row in match.rows if first <= row.step < end]
                assert [(row.step, row.global_row) for row in some.rows] == inside[:most]
                assert some.more_rows == (len(inside) > most)


@pytest.mark.parametrize("layout", ["concat", "pack", "windows"])
def test_a_word_is_trained_exactly_where_it_is_said_to_be(corpora, layout):
    source = corpora.source([5, 30, 2, 17, 9], first=100, trained=lambda token: token % 7 < 4, layout=layout)
    recipe = corpora.recipe({"a": source}, epochs=2, bucket=2)
    loader, finder = tl.Loader(recipe, tensors="numpy"), Finder(recipe)
    batches = list(loader)
    for token in range(100, 163):
        token += UNTRAINED * (token % 7 >= 4)
        match = only(finder.text(str(token)))
        for key, field in (("targets", "targets"), ("input_ids", "inputs")):
            seen = [(batch.step, at) for batch in batches for at, row in enumerate(batch[key]) if token in row]
            assert [(row.step, row.row) for row in match.rows if getattr(row, field)] == seen


@pytest.mark.parametrize("kind", ["chat", "pairs", "choices"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow_except(3)
def test_every_kind_is_traced(kind, seed, recipe_of_kind):
    recipe = recipe_of_kind(kind, seed)
    expected, finder = replay(tl.Loader(recipe, tensors="numpy")), Finder(recipe, max_rows=1000)
    for name, stores in tl.prepare(recipe).items():
        for document in range(len(stores["train"])):
            match = only(finder.record(*stores["train"].origin(document)))
            assert [seat for seat, _ in seats(match)] == sorted(expected[name, document])
    for text in ("question b7?", "answer b7."):
        assert {(match.source, match.line) for match in finder.text(text).matches} == {("b", 8)}


def test_a_far_step_is_found_without_a_replay(monkeypatch):
    sources = {"a": texts(*(f"note {number}" for number in range(50))) | {"share": 1e-6}, "b": {"synthetic": 10**12}}
    recipe = recipe_of(None, sources=sources, steps="forever", batch_size=64)
    with monkeypatch.context() as patch:
        patch.delattr(Run, "plan")
        assert Finder(recipe).record("records", 7).end_step == HORIZON
        match = only(Finder(recipe, from_step=10**9, max_rows=2).record("records", 7))
    assert match.more_rows
    for row in match.rows:
        segments = tl.Loader(recipe, tensors="numpy")[row.step].segments
        assert row.step >= 10**9
        assert (row.row, "a", 7) in [(segment.row, segment.source, segment.line) for segment in segments]


def test_each_way_to_be_left_out_when_preparing_is_named(tmp_path):
    records = [{"text": f"document {number}", "keep": 1} for number in range(40)]
    records[1:5] = ["{broken", {"text": "other", "keep": 0}, records[0], {"text": "", "keep": 1}]
    source = {"files": jsonl(tmp_path / "a.jsonl", records), "where": {"keep": 1}, "on_error": "skip", "dedupe": True}
    recipe = recipe_of(source | {"holdout": 0.4, "sample": 5, "max_validation": 3, "limit": 30}, shard_bytes=300)
    finder, store = Finder(recipe), tl.prepare(recipe)["a"]["train"]
    left_out = [only(finder.record("a.jsonl", line)).left_out for line in range(1, 41)]
    causes = [one and one.cause for one in left_out]
    assert causes[1:5] == ["unusable", "filtered", "duplicate", "unusable"]
    assert left_out[3].why.endswith("a.jsonl:1.")
    assert causes[32:] == ["over_limit"] * 8
    counts = Counter(causes)
    assert (counts[None], counts["held_out"]) == (5, 3)
    assert all(counts[cause] == store.counts[cause] for cause in ("not_sampled", "over_max_validation"))
    assert [match.line for match in finder.text("document 0").matches] == [1, 4]
    with pytest.raises(tl.TokenloomError, match="no record is there"):
        finder.record("a.jsonl", 41)


def test_what_a_layout_leaves_out_is_named():
    source = texts("short", "start " + "x" * 40 + " end", "y") | {"layout": "pack", "bos": False}
    dropping, cutting = (Finder(recipe_of(source | {"overflow": how})) for how in ("drop", "truncate"))
    assert only(dropping.text("start")).left_out.cause == "too_long"
    assert only(dropping.record("records", 3)).left_out.cause == "no_target"
    assert only(cutting.text("end")).left_out.cause == "too_long"
    assert "first 17 of its 50 tokens" in only(cutting.text("start")).notes[0]


def test_crops_and_drop_last_are_named_pass_by_pass():
    words = [f"{letter}123456789" for letter in "ABCDE"]
    source = texts(*words) | {"layout": "windows", "crop": {"probability": 0.5, "min_remaining": 2}}
    recipe = recipe_of(source, epochs=12, drop_last=True)
    rows, batches = only(Finder(recipe).text("C")).rows, list(tl.Loader(recipe, tensors="numpy"))
    assert [row.source_pass for row in rows] == list(range(12))
    assert {row.fate for row in rows} == {"served", "cropped", "drop_last"}
    seen = [batch.step for batch in batches if ord("C") in batch["input_ids"]]
    assert [row.step for row in rows if row.fate == "served"] == seen


def test_a_source_that_rests_is_not_reached():
    sources = {"a": texts("late") | {"share": 0}, "b": {"synthetic": 99}}
    recipe = recipe_of(None, sources=sources, steps="forever")
    assert only(Finder(recipe).text("late")).left_out.cause == "not_reached"


def test_any_line_of_a_record_finds_it(tmp_path):
    (tmp_path / "a.txt").write_text("one\nmore\n\ntwo\nmore\nstill")
    (tmp_path / "b.json").write_text(json.dumps([{"text": "one"}, {"text": "two"}], indent=1))
    for name, keys, line, start in (
        ("a.txt", {"document": "paragraph"}, 6, 4),
        ("a.txt", {}, 5, 1),
        ("b.json", {}, 6, 5),
    ):
        match = only(Finder(recipe_of({"files": str(tmp_path / name)} | keys)).record(name, line))
        assert (match.line, bool(match.rows), len(match.notes)) == (start, True, 1)


def test_records_are_found_among_many_small_files(tmp_path):
    for number in range(70):
        jsonl(tmp_path / f"{number:02}.jsonl", [{"text": f"{number} {line}"} for line in range(3)])
    finder = Finder(recipe_of({"files": str(tmp_path / "*.jsonl")}))
    assert [only(finder.record(f"{number:02}.jsonl", 2)).document for number in range(70)] == list(range(1, 210, 3))


@pytest.mark.parametrize("table", [False, True])
@pytest.mark.parametrize("name", ["bytes", "openai-community/gpt2"])
@pytest.mark.slow_except(1)
def test_text_is_found_whatever_the_boundaries_of_tokens_and_windows(name, table, hub, monkeypatch):
    monkeypatch.setattr(find_text, "WINDOW", 50)
    monkeypatch.setattr(find_text, "TOKENS_PER_ID", 0 if table else 10**9)
    rng, words = random.Random(0), ["unbelievable", " ", " the", "naïve", "日本語", "🙂", "\n", "aa", "tokens", ". "]
    documents = ["".join(rng.choices(words, k=rng.randint(3, 120))) for _ in range(12)]
    recipe = recipe_of(texts(*documents), tokenizer=name if name == "bytes" else hub(name))
    finder, store = Finder(recipe, max_matches=999, max_rows=1), tl.prepare(recipe)["a"]["train"]
    tokenizer = tl.Loader(recipe).tokenizer
    for document in documents[: 4 if table else 8]:
        at = rng.randrange(len(document) - 3)
        text = document[at : at + rng.randint(6, 40)]
        matches = finder.text(text).matches
        lines = [n for n, one in enumerate(documents, 1) for at in range(len(one)) if one.startswith(text, at)]
        assert [match.line for match in matches] == lines
        for match in matches:
            ids, (start, stop) = store[match.document], match.tokens
            assert text in tokenizer.decode(ids[max(0, start - 3) : stop])
            assert not tokenizer.decode(ids[max(0, start - 3) : stop - 1]).endswith(text)


def test_text_does_not_match_across_documents():
    assert not Finder(recipe_of(texts("one tw", "o three") | {"bos": False})).text("two").matches


def small_tokenizer(family, path):
    """Those whose decoding is not just each token's bytes in a row."""
    decoders, words = tokenizers.decoders, ["the", "quick", "br", "fox", "a"]
    if family == "wordpiece":
        pieces = ["[UNK]", *words, "##own", "##es", "日", "本", "語"]
        made = tokenizers.Tokenizer(tokenizers.models.WordPiece({piece: n for n, piece in enumerate(pieces)}))
        made.normalizer, made.decoder = tokenizers.normalizers.BertNormalizer(), decoders.WordPiece()
        made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    else:
        pieces = ["<unk>", "▁", *(f"▁{word}" for word in words), "own", *(f"<0x{n:02X}>" for n in range(256))]
        made = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
        made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        made.decoder = decoders.Sequence(steps)
    made.save(str(path / "tokenizer.json"))
    return str(path / "tokenizer.json")


@pytest.mark.parametrize("window", [3, 7, 1000])
@pytest.mark.parametrize("family", ["wordpiece", "byte fallback"])
@pytest.mark.slow_except(2)
def test_text_is_found_where_the_tokenizer_rewrites_it(family, window, tmp_path, monkeypatch):
    monkeypatch.setattr(find_text, "WINDOW", window)
    monkeypatch.setattr(find_text, "TOKENS_PER_ID", 0)
    source = texts("the fox", "日本語" * 9 + " the quick brown foxes " + "日本語" * 9, "The Quick")
    finder = Finder(recipe_of(source, tokenizer=small_tokenizer(family, tmp_path)), max_matches=99, max_rows=1)
    assert only(finder.text("ick brown foxe")).line == 2
    assert [match.line for match in finder.text("語日").matches] == [2] * 16
    assert finder.text("The Quick").matches[-1].line == 3


def test_a_token_file_is_searched_in_place(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"one\0two words\0three\0")
    recipe = recipe_of({"tokens": {"files": str(tmp_path / "a.bin"), "dtype": "uint8", "separator": 0}})
    assert only(Finder(recipe).text("words")).line == 2
    bare = Finder(recipe | {"tokenizer": None})
    assert only(bare.record("a.bin", 3)).rows
    with pytest.raises(tl.TokenloomError, match="no record is there"):
        bare.record("a.bin", 9)
    with pytest.raises(tl.TokenloomError, match="Set tokenizer"):
        bare.text("words")
    assert make_report(recipe | {"tokenizer": None}).lengths["a"].longest == 10
