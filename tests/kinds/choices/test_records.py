import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from choice_cases import ROW, load, quiz, recipe, rows
from corpora import jsonl

import tokenloom as tl

pytestmark = pytest.mark.slow_except(5)

COLOURS = ["red", "green", "blue"]
GREEN = [("Which?", COLOURS, 1)]


@pytest.mark.parametrize(
    "record",
    [
        ROW | {"answer": 1},
        {"query": "Which?", "options": np.array(COLOURS), "label": np.int64(1)},
        {"Question": "Which?", "A": "red", "B": "green", "C": "blue", "D": None, "Answer": "B"},
        {"question": "Which?", "option1": "red", "option2": "green", "option3": "blue", "answer": "green"},
        {"question": "Which?", "choices": {"red": 0, "green": 1, "blue": 0}, "category": "colours"},
        {"input": "Which?", "target_scores": {"red": 0.1, "green": 0.7, "blue": 0.2}},
        {"question": "Which?", "choices": {"A": "red", "B": "green", "C": "blue"}, "answer": "b"},
        {"question": "Which?", "choices": {"text": COLOURS, "label": ["1", "2", "3"]}, "answerKey": "2"},
        {"question": "Which?", "choices": [{"text": colour} for colour in COLOURS], "answer": "B"},
        {"question": "Which?", "mc1_targets": {"choices": COLOURS, "labels": [0, 1, 0]}},
    ],
)
def test_usual_shapes_are_read_without_fields(record):
    assert rows(load([record])) == GREEN


@pytest.mark.parametrize(
    "content",
    [
        "question,A,B,C,answer\nWhich?,red,green,blue,B\n",
        "Which?,red,green,blue,B\n",
        "Which?,red,green,blue,B,\n",
        "question;A;B;C;D;answer\r\nWhich?;red;green;blue;;1.0\r\n",
        'question,choices,answer\nWhich?,"[""red"", ""green"", ""blue""]",1\n',
        "question,choices,answer\nWhich?,\"['red', 'green', 'blue']\",green\n",
    ],
)
def test_tables_are_read_with_and_without_a_header(tmp_path, content):
    (path := tmp_path / "quiz.csv").write_text(content)
    assert rows(load(path)) == GREEN


def test_every_format_gives_the_same_batches(tmp_path):
    records = quiz(9)
    pq.write_table(pa.Table.from_pylist(records), parquet := tmp_path / "a.parquet")
    columns = {key: [record[key] for record in records] for key in records[0]}
    expected = [tuple(record.values()) for record in records]
    for data in (records, parquet, jsonl(tmp_path / "a.jsonl", records), columns):
        assert rows(load(data)) == expected


def test_numpy_columns_are_records():
    soft, state = np.array([[1, 3, 0], [0, 0, 2]], np.float32), np.arange(8, dtype=np.float16).reshape(2, 2, 2)
    columns = {"state": state, "answer": np.array([1, -100]), "soft": soft, "score": np.array([np.nan, 2.5])}
    batch = load(columns | {"teacher_logits": -soft}, {"batch_size": 2}, question="Which?", choices=COLOURS)[0]
    assert rows([batch]) == [*GREEN, ("Which?", COLOURS, -100)]
    np.testing.assert_array_equal(batch["state_values"], state, strict=True)
    assert batch["soft"].tolist() == [[0.25, 0.75, 0], [0, 0, 1]]
    assert batch["teacher_logits"].tolist() == (-soft).tolist()
    assert (batch["score"].tolist(), batch["score_present"].tolist()) == ([0, 2.5], [False, True])


def test_fields_name_paths_patterns_and_columns():
    record = {"q": {"stem": "Which"}, "x": "red", "y": "green", "z": "blue", "gold": [1]}
    fields = {"question": "{q.stem}?", "choices": ["x", "y", "z"], "answer": "gold.0"}
    assert rows(load([record], fields=fields)) == GREEN


def test_a_record_with_choices_needs_no_kind():
    assert rows(load([ROW | {"answer": 1}], kind=None)) == GREEN


@pytest.mark.parametrize(
    ("answer", "choices", "way", "target"),
    [
        *[(answer, COLOURS, None, 1) for answer in (1, "1", 1.0, "B", "b", "(B)", "B.", "green", " green ")],
        *[(answer, COLOURS, None, -100) for answer in (None, "", -100, "-100", float("nan"), np.float32("nan"))],
        (True, ["False", "True"], None, 1),
        ("B", ["A", "B"], None, 1),
        (1, ["1", "0"], None, 1),
        ("1", ["1", "0"], "text", 0),
        ("1", ["1", "0"], "index", 1),
        ("A", ["B", "A"], "letter", 0),
        (3, COLOURS, "number", 2),
        ("C", {"B": "red", "C": "green"}, None, 1),
    ],
)
def test_an_answer_is_an_index_a_letter_or_the_text(answer, choices, way, target):
    record = {"question": "Which?", "choices": choices, "answer": answer}
    assert load([record], answer_as=way)[0]["target"][0] == target


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"choices": ["1", "0"], "answer": "1"}, "ambiguous.*answer_as"),
        ({"choices": [1, 0], "answer": 1}, "ambiguous"),
        ({"choices": ["B", "A"], "answer": "A"}, "ambiguous"),
        ({"choices": {"1": "red", "2": "green"}, "answer": 1}, "ambiguous"),
        ({"choices": ["red", "red"], "answer": "red"}, "text of 2 choices"),
        ({"choices": {"B": "red", "C": "green"}, "answer": "A"}, "not among"),
        ({"answer": 4}, "not among the 3 choices"),
        ({"answer": -2}, "not among"),
        ({"answer": "D"}, "not among"),
        ({"answer": "pink"}, "not among"),
        ({"answer": [0, 1]}, "is a list"),
        ({"choices": []}, "no choices"),
        ({"choices": None}, "no choices"),
        ({"choices": "['red' 'green']"}, "JSON list"),
        ({"choices": ["red", None]}, "choice 2 is missing"),
        ({"question": None}, "question is missing"),
        ({"soft": [0.5, 0.5]}, r"shape \(2,\), and should have \(3,\)"),
        ({"soft": [[1, 0, 0]]}, "shape"),
        ({"soft": [0.5, -0.1, 0.6]}, "negative"),
        ({"soft": [0.5, None, 0.5]}, "NaN"),
        ({"soft": {"pink": 1}}, "keys of soft"),
        ({"teacher_logits": [1, 2]}, "shape"),
        ({"teacher_logits": [1, None, 2]}, "NaN"),
        ({"score": "high"}, "not a number"),
        ({"state": [[1], [2, 3]]}, "rows of equal length"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, change, message):
    path = jsonl(tmp_path / "quiz.jsonl", [ROW, ROW, ROW | change])
    with pytest.raises(tl.TokenloomError, match=rf"quiz.jsonl:3: .*{message}"):
        load(path)
    with pytest.warns(tl.TokenloomWarning, match="1 of 3 records were left out"):
        assert len(rows(load(path, on_error="skip"))) == 2


def test_a_record_that_lacks_its_choices_does_not_become_a_label():
    with pytest.raises(tl.TokenloomError, match="2: the record has no choices"):
        load([ROW | {"answer": "A"}, {"question": "Which?", "answer": "B"}])


@pytest.mark.parametrize("role", ["state", "question", "choices", "answer", "soft", "teacher_logits", "score"])
@pytest.mark.parametrize("name", ["glod", "elsewhere"])
@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_a_name_that_no_record_has_is_refused(role, name, on_error):
    for _ in range(2):
        with pytest.raises(tl.TokenloomError, match=f'no "{name}" field'):
            load([ROW | {"gold": 1}] * 3, fields={role: name}, on_error=on_error)


def test_a_misspelt_last_column_is_refused():
    with pytest.raises(tl.TokenloomError, match='no "zz" field'):
        load([{"question": "Which?", "x": "a", "y": "b", "z": "c"}], fields={"choices": ["x", "y", "zz"]})


def test_a_named_answer_may_be_absent_but_not_spelt_otherwise():
    records = [ROW] * 150 + [ROW | {"correct": 2}]
    assert [row[2] for row in rows(load(records, fields={"answer": "correct"}))] == [-100] * 150 + [2]
    with pytest.raises(tl.TokenloomError, match='152: no "correct" field'):
        load([*records, ROW | {"corect": 2}], fields={"answer": "correct"})


def test_an_answer_under_an_unknown_name_is_pointed_out():
    with pytest.warns(tl.TokenloomWarning, match="no record has an answer.*truth_slot"):
        load([ROW | {"truth_slot": 1}])


def test_labels_are_sorted_and_the_same_in_every_split():
    train = [{"text": "one", "label": "top_up"}, {"text": "two", "label": "card "}, {"text": "three", "label": ""}]
    splits = {"train": train, "test": [{"text": "four", "label": "lost"}, {"text": "five", "label": "card"}]}
    labels = ["card", "lost", "top_up"]
    assert load(splits).labels == {"quiz": labels}
    assert rows(load(splits)) == [("one", labels, 2), ("two", labels, 0), ("three", labels, -100)]
    assert rows(tl.Loader(recipe(splits), split="test", tensors="numpy")) == [("four", labels, 1), ("five", labels, 0)]


def test_a_label_without_its_text_is_left_out_and_counted():
    with pytest.warns(tl.TokenloomWarning, match="1 of 2 records were left out.*empty"):
        assert rows(load([{"text": "one", "label": "a"}, {"text": " ", "label": "b"}])) == [("one", ["a"], 0)]


def test_whole_numbers_as_labels_sort_by_value_however_they_are_written():
    records = [{"text": "a", "label": label} for label in (10, "2", "2.0", 1.0, "-100")]
    assert [row[1:] for row in rows(load(records))] == [(["1", "2", "10"], target) for target in (2, 1, 1, 0, -100)]


def test_soft_labels_of_a_classification_file_are_counted_against_all_labels(tmp_path):
    records = [{"text": "a", "label": "x", "soft": [1, 3]}, {"text": "b", "label": "y"}]
    assert load(records)[0]["soft"][:2].tolist() == [[0.25, 0.75], [0, 0]]
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl:1: .*2 numbers.*3 distinct"):
        load(jsonl(tmp_path / "a.jsonl", [*records, {"text": "c", "label": "z"}]))


@pytest.mark.parametrize(
    "labels", [{0: "zero", "1": "one"}, ["zero", "one"], lambda label: {"0": "zero", "1": "one"}[label]]
)
def test_rewording_keeps_the_order_and_the_store(cache, labels):
    records = [{"text": "a", "label": 1}, {"text": "b", "label": 0}]
    load(records)
    assert rows(load(records, labels=labels)) == [("a", ["zero", "one"], 1), ("b", ["zero", "one"], 0)]
    assert len(list(cache.glob("shards/*"))) == 1


@pytest.mark.parametrize(
    ("labels", "message"), [({"gren": "lime"}, 'Did you mean "green"'), (len, "Make it text"), (["a"], "set choices")]
)
def test_a_wording_that_does_not_fit_is_refused(labels, message):
    with pytest.raises(tl.TokenloomError, match=message):
        load([ROW], labels=labels)


def test_scores_of_choices_can_be_teacher_logits():
    batch = load([{"question": "a", "r": {"x": -1.5, "y": 2}}], fields={"choices": "r", "teacher_logits": "r"})[0]
    assert batch["teacher_logits"][0].tolist() == [-1.5, 2]
    assert "soft" not in batch


def test_banking77_and_truthfulqa_load_as_they_are(samples):
    files = {split: samples / f"banking77_{split}.csv" for split in ("train", "test")}
    test = tl.Loader(recipe(None, files=files), split="test", tensors="numpy", batch_size=1000)
    assert np.bincount(np.concatenate([b["target"][b["row_present"]] for b in test])).tolist() == [40] * 77
    for choices in ("mc1_targets", "mc2_targets"):
        batch = load(samples / "truthfulqa_mc_task.json", {"batch_size": 817}, fields={"choices": choices})[0]
        np.testing.assert_allclose(batch["soft"].sum(axis=1), 1, rtol=1e-5)
        assert (batch["target"] >= 0).all() == (choices == "mc1_targets")
