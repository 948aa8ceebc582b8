import json
import os
import random
import uuid
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from benchmarks import s3_server
from tokenloom.cli import main

# Read when torch is imported. Its threads gain nothing on tiny models, and beside other tests they wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

SAMPLES = Path(__file__).resolve().parents[2] / "shared" / "data"
TESTS = Path(__file__).resolve().parent

# A test is slow if it needs a server, a browser, the Hub, real data, another process or a transformers model.
SLOW_FIXTURES = {"s3", "s3_port", "cluster", "browse", "hub", "samples", "job", "launch", "bert"}
# So is every test in these files. The inner loop does not even import them, since some load whole frameworks.
SLOW_FILES = [
    "adapters/test_accelerate.py",
    "adapters/test_architectures.py",
    "adapters/test_checkpoints.py",
    "adapters/test_by_source.py",
    "adapters/test_classifier.py",
    "adapters/test_grpo.py",
    "adapters/test_isolation.py",
    "adapters/test_lightning.py",
    "adapters/test_megatron.py",
    "adapters/test_preferences.py",
    "adapters/test_torchtitan.py",
    "adapters/test_trainer.py",
    "adapters/test_two_ranks.py",
    "adapters/test_weighted_loss.py",
    "cli/test_cache.py",
    "cli/test_verify.py",
    "faults/test_damaged_indexes.py",
    "faults/test_fuzzed_files.py",
    "faults/test_interrupted_*.py",
    "faults/test_shared_file_systems.py",
    "gpu/test_*.py",
    "kinds/test_map_advice.py",
    "loader/test_save_tokenizer.py",
    "models/test_transformers_models.py",
    "preparing/ray/test_ray.py",
    "preparing/test_map.py",
    "preparing/test_processes.py",
    "sources/test_texts.py",
    "storage/test_inputs_*.py",
    "storage/test_stores.py",
    "store/foreign/test_real_tools.py",
    "store/test_reading_stores.py",
]
SLOW_PATHS = {path for pattern in SLOW_FILES for path in TESTS.glob(pattern)}


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "slow_except(n): of a test's cases, n stay in the inner loop and the rest are slow"
    )


def pytest_ignore_collect(collection_path, config):
    if config.getoption("markexpr") == "not slow" and collection_path in SLOW_PATHS:
        return True
    return None


def fixtures_of(item):
    """Includes a fixture that a parameter names, for `request.getfixturevalue`."""
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return {*item.fixturenames, *(value for value in parameters if isinstance(value, str))}


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(items):
    sampled = defaultdict(list)
    for item in items:
        if item.path in SLOW_PATHS or SLOW_FIXTURES & fixtures_of(item):
            item.add_marker("slow")
        elif marker := item.get_closest_marker("slow_except"):
            sampled[item.path, item.originalname, marker.args[0]].append(item)
    for (_, _, kept), cases in sampled.items():
        # A fixed draw, since every nth case of a grid could share one parameter.
        random.Random(0).shuffle(cases)
        for item in cases[kept:]:
            item.add_marker("slow")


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
