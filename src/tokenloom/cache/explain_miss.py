"""Says why a source is a miss, by comparing it with the last time that it was prepared."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.cache.cache import Cache
from tokenloom.hashing import digest
from tokenloom.storage.disk import write_note

_FILES_NAMED = 5


@dataclass(frozen=True)
class SourceHistory:
    """What decides a source's store today, and the cache's note of what decided it last time."""

    cache: Cache
    recipe: Path
    """The recipe's file, or its folder if it has none."""
    source: str
    key: str
    settings: dict[str, Any]
    files: Callable[[], dict[str, list[str]]]
    """Gives the split and the content of each input, by its name."""

    def remember(self) -> None:
        """Notes today's facts for the next comparison."""
        last = self._last()
        if last is None or last["key"] != self.key:
            write_note(self._path, self._encoded())

    def changes(self) -> list[str]:
        """One phrase for each difference from last time."""
        last = self._last()
        if last is None:
            return ["it has not been prepared in this cache"]
        now = json.loads(self._encoded())
        found = _changed_settings(last["settings"], now["settings"]) + _changed_files(last["files"], now["files"])
        return found or ["its store was removed from the cache"]

    @property
    def _path(self) -> Path:
        return self.cache.root / "recent" / f"{digest(str(self.recipe.resolve()), self.source)}.json"

    def _encoded(self) -> bytes:
        return json.dumps({"key": self.key, "settings": self.settings, "files": self.files()}).encode()

    def _last(self) -> dict[str, Any] | None:
        try:
            last = json.loads(self._path.read_bytes())
            return {"key": last["key"], "settings": dict(last["settings"]), "files": dict(last["files"])}
        except (OSError, ValueError, KeyError, TypeError):
            return None


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changed = [key for key in sorted(old.keys() | new.keys()) if old.get(key) != new.get(key)]
    found = []
    for owner in sorted({key.partition("'s ")[0] for key in changed if _is_hashed_part(key)}):
        parts = [key for key in changed if key.startswith(f"{owner}'s ")]
        before, now = (any(key.startswith(f"{owner}'s ") for key in keys) for keys in (old, new))
        if before != now:
            found.append(f"{owner} was {'added' if now else 'removed'}")
            changed = [key for key in changed if key not in parts]
        elif any(key.startswith(f"{owner}'s file ") for key in parts):  # which says why its code changed
            changed = [key for key in changed if not key.startswith(f"{owner}'s code")]
    for key in changed:
        if _is_hashed_part(key):
            is_file = "'s file " in key
            verb = (
                "changed" if not is_file else "is new" if key not in old else "was edited" if key in new else "is gone"
            )
            found.append(f"{key} {verb}")
        elif key in ("tokenizer", "template"):  # their values are hashes
            found.append(f"the {key} changed")
        else:
            found.append(f"{key} changed from {_shown(old.get(key))} to {_shown(new.get(key))}")
    return found


def _is_hashed_part(key: str) -> bool:
    """Whether a setting is a part of a user's function whose value is a hash, such as "map's file clean.py"."""
    return key.partition("'s ")[2].startswith(("code ", "file ", "data ", "argument "))


def _changed_files(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    found = []
    for verb, names in (
        ("added", [name for name in new if name not in old]),
        ("removed", [name for name in old if name not in new]),
        ("edited", [name for name in new if name in old and old[name] != new[name]]),
    ):
        if names:
            more = f" and {len(names) - _FILES_NAMED:,} more" if len(names) > _FILES_NAMED else ""
            found.append(f"{verb}: {', '.join(names[:_FILES_NAMED])}{more}")
    return found


def _shown(value: object) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)
