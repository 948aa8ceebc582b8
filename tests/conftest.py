import json
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from benchmarks import s3_server
from tokenloom.cli import main

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has an empty cache of its own, and is the only rank."""
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    return tmp_path / "cache"


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in the test's folder. A dict among the arguments is a recipe."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        for recipe in (argument for argument in arguments if isinstance(argument, dict)):
            (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        capsys.readouterr()
        status = main(["recipe.yaml" if isinstance(argument, dict) else str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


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


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not s3_server.find_weed():
        pytest.skip(s3_server.MISSING)
    with s3_server.running(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def s3(s3_port, monkeypatch):
    """The URL of an empty folder on a real S3 server on loopback. This process and its children are set up for it."""
    import s3fs

    for name, value in s3_server.environment(s3_port).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield f"s3://bucket/{uuid.uuid4().hex}"
    s3fs.S3FileSystem.clear_instance_cache()
