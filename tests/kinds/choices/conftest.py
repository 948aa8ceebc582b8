import json

import pytest

from tokenloom.cli import main

WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] my card is lost late top up the a please cash help red green blue"


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """The folder of a tiny model with dropout, and of its tokenizer."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder, vocab = tmp_path_factory.mktemp("bert"), {word: id for id, word in enumerate(WORDS.split())}
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(vocab_size=len(vocab), max_position_embeddings=32, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def command(capsys, tmp_path):
    """Runs a command on a recipe, and returns its exit status and all that it printed."""

    def command(name, recipe, *flags):
        path = tmp_path / "recipe.yaml"
        path.write_text(json.dumps(recipe, default=str))
        capsys.readouterr()
        status = main([name, str(path), *map(str, flags)])
        out, err = capsys.readouterr()
        return status, out if "--json" in flags else out + err

    return command
