import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from choice_cases import assert_same, load, quiz, recipe
from corpora import jsonl

import tokenloom as tl

pytestmark = pytest.mark.slow_except(3)

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

RECORDS = [
    {"question": "my card is lost please help", "choices": ["lost card", "top up", "cash"], "answer": 0},
    {"question": "top up", "choices": ["cash", "top up my card"], "answer": 1},
]
VECTORS = np.random.default_rng(0).normal(size=(256, 4)).astype(np.float32)


class Counting:
    def __init__(self):
        self.rows = 0

    def __call__(self, ids, mask):
        self.rows += len(ids)
        return VECTORS[np.asarray(ids)]


def assert_equals_own_output(name, pooling):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    batch = load(RECORDS, {"tokenizer": name, "encoder": {"model": name, "pooling": pooling}})[0]
    assert (batch["choice_states"].dtype, batch["choice_pooled"].dtype) == (np.float16, np.float32)
    for row, record in enumerate(RECORDS):
        places = [("choice", (row, at), text) for at, text in enumerate(record["choices"])]
        for part, at, text in [("question", row, record["question"]), *places]:
            own = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach().numpy()
            states = batch[f"{part}_states"][at][batch[f"{part}_mask"][at]]
            np.testing.assert_allclose(states, own, rtol=1e-3, atol=1e-4)
            pooled = own[0] if pooling == "cls" else own.mean(0)
            np.testing.assert_allclose(batch[f"{part}_pooled"][at], pooled, atol=1e-5)
    assert not batch["choice_states"][~batch["choice_mask"]].any()
    assert not batch["choice_pooled"][~batch["choice_present"]].any()


@pytest.mark.parametrize("pooling", ["mean", "cls"])
def test_tables_equal_the_encoders_own_output(bert, pooling):
    assert_equals_own_output(bert, pooling)


def test_tables_equal_the_output_of_a_real_encoder(hub):
    assert_equals_own_output(hub("sentence-transformers/all-MiniLM-L6-v2"), "mean")


@pytest.mark.parametrize(
    ("keys", "inputs"),
    [
        ({}, "question_states question_mask question_pooled choice_states choice_mask choice_pooled"),
        ({"pooled_only": True}, "question_pooled choice_pooled"),
        ({"pooled_only": True, "of": "choices"}, "question_ids question_mask choice_pooled"),
        ({"of": ["questions"]}, "question_states question_mask question_pooled choice_ids choice_mask"),
    ],
)
def test_tables_take_the_place_of_ids(keys, inputs):
    batch = load(RECORDS, {"encoder": {"model": Counting()} | keys})[0]
    assert batch.inputs.keys() == {*inputs.split(), "choice_present"}


def test_a_function_of_texts_gets_the_reworded_ones():
    encoder = {"model": lambda texts: [[len(text)] for text in texts], "takes": "text"}
    batch = load(RECORDS, {"encoder": encoder}, labels={"cash": "money"})[0]
    assert batch["choice_pooled"][:2, :, 0].tolist() == [[9, 6, 5], [5, 14, 0]]


def test_a_dropped_choice_has_zeros():
    batch = load(quiz(20), {"encoder": Counting(), "batch_size": 20}, choice_dropout=0.5)[0]
    np.testing.assert_array_equal(batch["choice_pooled"].any(axis=2), batch["choice_present"])


def test_the_encoder_runs_once_for_each_distinct_text():
    encoder = Counting()
    records = [{"text": f"q{k % 20}", "label": k % 3} for k in range(100)]
    first = load(records, {"encoder": encoder})
    assert encoder.rows == 23
    assert_same(first, load(records, {"encoder": encoder}))
    load(records, {"encoder": encoder, "seed": 1, "shard_bytes": 500}, holdout=0.3, max_length={"question": 99})
    assert encoder.rows == 23
    load(records, {"encoder": encoder}, labels=["a", "b", "c"])
    assert encoder.rows == 26


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda ids, mask: model(ids, mask)])
def test_a_model_in_train_mode_runs_in_eval_mode_and_is_keyed_by_its_weights(bert, wrap):
    model, calls = transformers.AutoModel.from_pretrained(bert).train(), []
    model.pooler.eval()
    model.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    top = {"tokenizer": bert, "encoder": wrap(model)}
    first = load(RECORDS, top)
    assert calls == [False, False]
    assert model.training and model.embeddings.dropout.training and not model.pooler.training
    assert_same(first, load(RECORDS, {"tokenizer": bert, "encoder": bert}))
    model.eval()
    load(RECORDS, top)
    assert len(calls) == 2
    model.embeddings.word_embeddings.weight.data[5, 0] += 1
    changed = load(RECORDS, top)
    assert len(calls) == 4
    with pytest.raises(tl.TokenloomError, match="encoder of source"):
        changed.load_state_dict(first.state_dict())


def test_prepare_false_never_runs_the_encoder():
    encoder = Counting()
    tl.prepare(recipe(RECORDS))
    with pytest.raises(tl.TokenloomError, match=r"encoder's table.*tl.prepare"):
        tl.Loader(recipe(RECORDS), encoder=encoder, prepare=False)
    assert encoder.rows == 0
    tl.prepare(recipe(RECORDS), encoder=encoder)
    assert "choice_pooled" in tl.Loader(recipe(RECORDS), encoder=encoder, prepare=False)[0]


def test_check_and_verify_cover_the_tables(bert, tmp_path, cache, command):
    path, top = jsonl(tmp_path / "a.jsonl", RECORDS), {"tokenizer": bert, "encoder": bert}
    tl.prepare(recipe(path, {"tokenizer": bert}))
    assert command("prepare", recipe(path, top), "--check")[0] == 1
    expected = list(load(path, top))
    assert command("prepare", recipe(path, top), "--check")[0] == 0
    assert "lost card" in command("show", recipe(path, top))[1]
    load(path, top, sample=1)  # another store, with copies of the tables
    for table in cache.glob("indexes/*/pooled.npy"):
        table.write_bytes(table.read_bytes()[:-4] + bytes(4))
    status, out = command("verify", recipe(path, top))
    assert status == 1 and "pooled.npy" in out
    assert command("verify", recipe(path, top), "--repair")[0] == 0
    assert_same(load(path, top), expected)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        (lambda ids, mask: np.zeros(3), "shape"),
        (lambda ids, mask: "text", "no array"),
        (lambda ids, mask: np.full((*ids.shape, 2), np.nan), "NaN"),
        (lambda ids, mask: np.full((*ids.shape, 2), 1e6), "overflow fp16"),
        ({"model": lambda ids, mask: ids, "batch_size": 1}, "wide"),
        (3, "a model or a function"),
        ("./no/such/folder", "cannot be loaded"),
    ],
)
def test_an_encoder_that_does_not_fit_is_refused(encoder, message):
    with pytest.raises(tl.TokenloomError, match=message):
        load(RECORDS, {"encoder": encoder})


def test_a_model_must_fit_the_tokenizer_and_the_texts(bert):
    with pytest.raises(tl.TokenloomError, match="model's tokenizer"):
        load(RECORDS, {"encoder": bert})
    with pytest.raises(tl.TokenloomError, match=r"takes 32 tokens.*max_length"):
        load([RECORDS[0] | {"question": "card " * 40}], {"tokenizer": bert, "encoder": bert})


def test_the_example_learns_a_tiny_file(bert, tmp_path, monkeypatch, capsys):
    lines = [
        f"{'please ' * k}{'help ' * n}{word} {word} {word},{word}_colour"
        for word in ("red", "green", "blue")
        for k in range(6)
        for n in range(6)
    ]
    for split, own in (("train", [line for at, line in enumerate(lines) if at % 5]), ("test", lines[::5])):
        (tmp_path / f"{split}.csv").write_text("\n".join(["text,category", *own]))
    monkeypatch.setattr(sys, "argv", ["chooser.py", str(tmp_path), "--model", bert, "--epochs", "30", "--test"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "chooser.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split("test accuracy")[1].strip("% \n")) > 80
