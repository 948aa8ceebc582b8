import numpy as np
import pytest
from choice_cases import ROW, assert_same, load, quiz, recipe, rows, text

import tokenloom as tl


def test_text_is_tokenized_and_numbers_pass_through():
    states = [{"log": "hello", "note": "x", "grid": [[1, 2]], "heat": 1}, {"log": "", "grid": [[3, 4]], "heat": 0.5}]
    batch = load([ROW | {"state": state} for state in states], {"batch_size": 2})[0]
    for name, texts in (("state_log", ["hello", ""]), ("state_note", ["x", ""])):
        assert list(map(text, batch[f"{name}_ids"], batch[f"{name}_mask"])) == texts
    np.testing.assert_array_equal(batch["state_grid"], np.array([[[1, 2]], [[3, 4]]]), strict=True)
    np.testing.assert_array_equal(batch["state_heat"], np.array([1, 0.5], np.float32), strict=True)


@pytest.mark.parametrize(("record", "keys"), [({}, {"question": "Which?"}), ({"question": "Which?"}, {})])
def test_the_text_is_the_state_where_there_is_another_question(record, keys):
    batch = load([{"text": "hello", "label": "a"} | record], **keys)[0]
    assert (text(batch["state_ids"][0], batch["state_mask"][0]), rows([batch])) == ("hello", [("Which?", ["a"], 0)])


def test_columns_of_a_table_make_one_vector(tmp_path):
    (path := tmp_path / "a.csv").write_text("width,height,label\n1,2.5,a\n3,4,b\n")
    batch = load(path, fields={"state": ["width", "height"]}, state_dtype="float32")[0]
    assert batch["state_values"][:2].tolist() == [[1, 2.5], [3, 4]]


@pytest.mark.parametrize(
    ("state", "message"), [([1], "shape"), ("a", "first records"), (None, "should be"), ([0.5, 1], "state_dtype")]
)
def test_a_state_unlike_the_first_is_refused(state, message):
    with pytest.raises(tl.TokenloomError, match=f"101: .*{message}"):
        load([ROW | {"state": [1, 2]}] * 100 + [ROW | {"state": state}])


@pytest.mark.parametrize(
    ("encode", "key"),
    [
        (lambda rows: np.array([[len(row["choices"])] for row in rows]), "state_values"),
        (lambda rows: {"size": np.array([[len(row["choices"])] for row in rows])}, "state_size"),
        (lambda rows: [{"state_size": [len(row["choices"])]} for row in rows], "state_size"),
    ],
)
def test_a_state_encoder_turns_records_into_arrays(encode, key):
    batch = load(quiz(4), state_encoder=encode)[0]
    assert batch[key].tolist() == [[2], [3], [4], [5]]
    assert key in batch.inputs


@pytest.mark.parametrize("result", [None, 3, np.float32(3), np.zeros((1, 2)), {"a": "text"}])
def test_a_state_encoder_must_give_a_row_for_each_record(result):
    with pytest.raises(tl.TokenloomError, match="state_encoder: was given 4 records"):
        load(quiz(4), state_encoder=lambda rows: result)


def test_a_state_encoder_runs_again_only_once_it_has_changed():
    calls, memo, scale = [], {}, 1

    def encode(records):
        calls.append(len(records))
        return np.array([memo.setdefault(record["question"], 1) * scale for record in records])

    first = load(quiz(4), state_encoder=encode)
    made = len(calls)
    assert_same(first, load(quiz(4), state_encoder=encode))
    assert len(calls) == made
    scale = 2
    assert load(quiz(4), state_encoder=encode)[0]["state_values"].tolist() == [2] * 4


def test_a_state_encoder_runs_again_once_a_file_that_it_reads_has_changed(tmp_path, cache):
    def encode(records):
        with open(tmp_path / "calls.log", "a") as log:
            log.write("call\n")
        return [int((tmp_path / f"{record['question']}.txt").read_text()) for record in records]

    for number in range(150):
        (tmp_path / f"q{number}.txt").write_text("1")
    for value in (1, 2, 3, 1, 2):
        (tmp_path / "q149.txt").write_text(str(value))
        assert load(quiz(150), {"batch_size": 150}, state_encoder=encode)[0]["state_values"][149] == value
    assert len(list(cache.glob("stores/*"))) == 3
    (tmp_path / "q149.txt").write_text("4")
    with pytest.raises(tl.TokenloomError, match=r"state_encoder's data file q149\.txt changed"):
        tl.Loader(recipe(quiz(150), state_encoder=encode), prepare=False)


def test_a_model_inside_a_state_encoder_runs_in_eval_mode():
    torch = pytest.importorskip("torch")
    model = torch.nn.Dropout(0.5)
    batch = load(quiz(4), state_encoder=lambda records: model(torch.ones(len(records), 8)))[0]
    assert (batch["state_values"] == 1).all()
    assert model.training
