"""Finding the folder of a Hugging Face model's tokenizer files: in the local cache, else by downloading them."""

import contextlib
import os
import re
import warnings
from pathlib import Path

from tokenloom.errors import TokenloomError, TokenloomWarning

NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "tokenizer.json")
TEMPLATES = "additional_chat_templates"


def snapshot(name: str) -> Path:
    """The folder of `model` or `model@revision`. A complete copy in the cache costs no import and no request."""
    model, _, revision = name.partition("@")
    cached = _cached(model, revision or "main")
    unknown = [file for file in FILES if not (cached and _is_known(cached, file))]
    if cached and not unknown:
        return cached
    try:
        return _download(model, revision or "main")
    except Exception as error:  # the hub's client raises its own errors and those of whichever HTTP library it uses
        if not cached or not (cached / "tokenizer.json").is_file():
            raise TokenloomError(_explain(name, error)) from error
    if "tokenizer_config.json" in unknown:
        warnings.warn(
            f'The hub cannot be reached, and the cached copy of "{name}" has no tokenizer_config.json: BOS and EOS '
            "are guessed from the vocabulary. Run once with a connection to get the model's own settings.",
            TokenloomWarning,
            stacklevel=2,
        )
    return cached


def _cache() -> Path:
    variable = os.environ.get
    home = variable("HF_HOME") or os.path.join(variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = variable("HF_HUB_CACHE") or variable("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(folder)))


def _cached(model: str, revision: str) -> Path | None:
    root = _cache() / f"models--{model.replace('/', '--')}"
    with contextlib.suppress(OSError):
        revision = (root / "refs" / revision).read_text().strip()
    folder = root / "snapshots" / revision
    return folder if revision and folder.is_dir() else None


def _absence(folder: Path, file: str) -> Path:
    """The empty file by which the hub's cache records that a commit has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / file


def _is_known(folder: Path, file: str) -> bool:
    return (folder / file).is_file() or _absence(folder, file).is_file()


def _download(model: str, revision: str) -> Path:
    import huggingface_hub

    info = huggingface_hub.model_info(model, revision=revision, timeout=10)
    listed = [sibling.rfilename for sibling in info.siblings or ()]
    if "tokenizer.json" not in listed:
        raise LookupError
    # tokenizer.json comes last, so that an interrupted download does not look complete.
    templates = [file for file in listed if re.fullmatch(rf"{TEMPLATES}/[\w.-]+\.jinja", file)]
    for file in [*templates, *(file for file in FILES if file in listed)]:
        path = huggingface_hub.hf_hub_download(model, file, revision=revision, cache_dir=_cache())
    folder = Path(path).parent
    with contextlib.suppress(OSError):  # a read-only cache
        for file in set(FILES).difference(listed):
            _absence(folder, file).parent.mkdir(parents=True, exist_ok=True)
            _absence(folder, file).touch()
    return folder


def _explain(name: str, error: Exception) -> str:
    if type(error) is LookupError:
        return (
            f'The Hugging Face model "{name}" has no tokenizer.json. Give the path of its SentencePiece .model, or '
            "convert it: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and give that folder."
        )
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return (
            f'The tokenizer "{name}" is no file or folder here, and no Hugging Face model that you may read. Check the '
            "spelling. For a gated or private model, ask for access and set HF_TOKEN."
        )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f'The tokenizer "{name}" is no file or folder here, is not in the Hugging Face cache ({_cache()}), and cannot '
        f"be downloaded ({cause}). Run once with a connection, or give the path of a copy."
    )
