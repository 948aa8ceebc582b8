from pathlib import Path

import pytest

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has an empty cache of its own, and is the only rank."""
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def samples():
    """A folder of real data sets, which are not ours to ship."""
    if not SAMPLES.is_dir():
        pytest.skip("the folder of real sample data is not beside this checkout")
    return SAMPLES


@pytest.fixture(scope="session")
def hub():
    """Returns the name of a Hugging Face model once its tokenizer is at hand, and skips where it cannot be had."""
    from huggingface_hub import hf_hub_download

    def fetch(name):
        try:
            hf_hub_download(name, "tokenizer.json")
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")
        return name

    return fetch
