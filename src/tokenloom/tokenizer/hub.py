"""Finding the folder of a Hugging Face model's tokenizer files: in the local cache, else by downloading them."""

import contextlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from tokenloom.errors import TokenloomError
from tokenloom.storage import urls
from tokenloom.tokenizer import hub_lookup_cache

NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", re.ASCII)
TEMPLATE = "chat_template.jinja"
TEMPLATES = "additional_chat_templates"
# Where a multimodal model's processor keeps the template, in transformers' order of precedence.
PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
_FILES = (*_SETTINGS, TEMPLATE, *PROCESSOR_FILES)
_NAMED_TEMPLATE = re.compile(rf"{TEMPLATES}/[\w.-]+\.jinja")


@dataclass(frozen=True)
class Snapshot:
    """A model's folder in the Hugging Face cache."""

    folder: Path
    unknown: tuple[str, ...] = ()
    """Files that are not there, that the model may have, and that would change its settings or its template."""


class _PermanentFailure(TokenloomError):
    """A download failed in a way that another try would not mend."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


def snapshot(name: str, need_template: bool = False) -> Snapshot:
    """The files of `model` or `model@revision`. A complete copy in the cache costs no request.

    Where the Hub fails, a copy that may only lack a chat template is good enough, unless `need_template`.
    """
    if folder := hub_lookup_cache.recall(name):
        return Snapshot(folder)
    model, _, revision = name.partition("@")
    revision = revision or "main"
    found = _cached(model, revision)
    if found is None or found.unknown:
        try:
            # A partial copy is completed at its own commit, so that its vocabulary stays the same.
            found = Snapshot(_download(model, found.folder.name if found else revision))
        except (_PermanentFailure, urls.Unreachable) as error:
            if found is None:
                raise _not_available(name, error) from None
            if need_template or set(found.unknown) & set(_SETTINGS):
                raise _incomplete(name, found, error) from None
            return found
    hub_lookup_cache.remember(name, revision, found.folder)
    return found


def _cached(model: str, revision: str) -> Snapshot | None:
    """What huggingface_hub has cached of the model, found without a request."""
    from huggingface_hub import try_to_load_from_cache

    try:
        vocabulary = try_to_load_from_cache(model, "tokenizer.json", revision=revision)
    except ValueError:  # not a model's name, which the download reports
        return None
    if not isinstance(vocabulary, str):
        return None
    folder = Path(vocabulary).parent
    files = _cached_listing(model, folder.name) or _FILES
    unknown = [file for file in files if try_to_load_from_cache(model, file, revision=folder.name) is None]
    superseded = _superseded(folder)
    return Snapshot(folder, tuple(file for file in unknown if file not in superseded))


def _cached_listing(model: str, commit: str) -> list[str]:
    """The tokenizer's files, if a recent client has recorded which the model has. Else nothing."""
    with contextlib.suppress(Exception):  # older clients have neither the function nor its error
        from huggingface_hub import get_cached_repo_tree

        return [
            "tokenizer.json",
            *_files_to_fetch([file.path for file in get_cached_repo_tree(model, revision=commit)]),
        ]
    return []


def _files_to_fetch(listed: list[str]) -> list[str]:
    """The tokenizer's files. Named templates go first, or an interrupted download would look complete without them."""
    return [*filter(_NAMED_TEMPLATE.fullmatch, listed), *(file for file in _FILES if file in listed)]


def _superseded(folder: Path) -> set[str]:
    """The files that those in the folder take precedence over."""
    config = {}
    with contextlib.suppress(OSError, ValueError, TypeError):  # damage is reported when the folder is read
        config = dict(json.loads((folder / "tokenizer_config.json").read_bytes()))
    superseded = set()
    if "added_tokens_decoder" in config:
        superseded.add("special_tokens_map.json")
    if config.get("chat_template") or (folder / TEMPLATE).is_file():
        superseded.update(PROCESSOR_FILES)
    return superseded


def _download(model: str, revision: str) -> Path:
    """Retries while the Hub is busy. Without a connection it fails at once, so an offline machine does not wait."""

    def attempt() -> Path:
        try:
            return _fetch(model, revision)
        except (TokenloomError, urls.Transient):
            raise
        except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
            status = urls.status_of(error)
            if status and (status == 429 or status >= 500):
                raise
            raise _PermanentFailure(urls.cause_of(error), status) from None

    return urls.retried(model, attempt)


def _fetch(model: str, revision: str) -> Path:
    """Downloads file by file. When the Hub fails, `snapshot_download` can return a cached copy that lacks files."""
    from huggingface_hub import hf_hub_download, model_info

    info = model_info(model, revision=revision, timeout=10)
    listed = [sibling.rfilename for sibling in info.siblings or ()]
    if "tokenizer.json" not in listed:
        raise TokenloomError(
            f'The Hugging Face model "{model}" has no tokenizer.json. Give the path of its SentencePiece .model, or '
            "convert it: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER), and give that folder."
        )
    # Asked for by the revision's name, so that the cache records its commit.
    folder = Path(hf_hub_download(model, "tokenizer.json", revision=revision)).parent
    if folder.name != info.sha:
        raise urls.Transient("the model changed while it was downloaded")
    for file in _files_to_fetch(listed):
        hf_hub_download(model, file, revision=info.sha)
    _record_absent(folder, set(_FILES).difference(listed))
    return folder


def _record_absent(folder: Path, files: set[str]) -> None:
    """Marks files that the commit lacks, as the client does after a 404 from the Hub, but not one from every mirror."""
    marks = folder.parents[1] / ".no_exist" / folder.name
    with contextlib.suppress(OSError):  # a read-only cache
        marks.mkdir(parents=True, exist_ok=True)
        for file in files:
            (marks / file).touch()


def _not_available(name: str, error: TokenloomError) -> TokenloomError:
    from huggingface_hub import constants

    if isinstance(error, _PermanentFailure) and error.status in (401, 403, 404):
        return TokenloomError(
            f'The tokenizer "{name}" is no file or folder here, and no Hugging Face model that you may read. Check the '
            "spelling. For a gated or private model, ask for access and set HF_TOKEN."
        )
    return TokenloomError(
        f'The tokenizer "{name}" is no file or folder here, is not in the Hugging Face cache '
        f"({constants.HF_HUB_CACHE}), and cannot be downloaded ({error}). Run once with a connection, or give the "
        "path of a copy."
    )


def _incomplete(name: str, found: Snapshot, error: TokenloomError) -> TokenloomError:
    settings = [file for file in found.unknown if file in _SETTINGS]
    lost = "its special tokens are" if settings else "its chat template is"
    other = "" if settings else ", or set template to a file or to builtin"
    return TokenloomError(
        f'The cached copy of "{name}" lacks {", ".join(settings or found.unknown)}, which the model may have, so '
        f"{lost} not known. The Hub cannot be asked ({error}). Run once with a connection (and HF_TOKEN, for a gated "
        f"model){other}. If the copy is whole, give its folder in place of the name: {found.folder}"
    )
