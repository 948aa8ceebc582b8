"""Says why a source is a miss, by comparing it with the last time that it was prepared."""

import json
from pathlib import Path
from typing import Any

from tokenloom.hashing import digest
from tokenloom.preparing.job import Job
from tokenloom.storage.publish import write_note

_NAMED = 5


def _path(job: Job) -> Path:
    recipe = job.recipe
    return job.cache.root / "recent" / f"{digest(str((recipe._file or recipe._base).resolve()), job.name)}.json"


def _facts(job: Job) -> dict[str, Any]:
    files = {item.name: [split, item.content] for split, items in job.inputs.items() for item in items}
    return dict(json.loads(json.dumps({"key": job.key, "settings": job.encoding | job.selection, "files": files})))


def _last(job: Job) -> dict[str, Any] | None:
    try:
        last = json.loads(_path(job).read_bytes())
        return {"key": last["key"], "settings": dict(last["settings"]), "files": dict(last["files"])}
    except (OSError, ValueError, KeyError, TypeError):
        return None


def remember(job: Job) -> None:
    if (last := _last(job)) is None or last["key"] != job.key:
        write_note(_path(job), json.dumps(_facts(job)).encode())


def changes(job: Job) -> list[str]:
    last, now = _last(job), _facts(job)
    if last is None:
        return ["it has not been prepared in this cache"]
    found = []
    for key in sorted(last["settings"].keys() | now["settings"].keys()):
        old, new = last["settings"].get(key), now["settings"].get(key)
        if old != new and key in ("tokenizer", "template"):
            found.append(f"the {key} changed")
        elif old != new:
            found.append(f"{key} changed from {_shown(old)} to {_shown(new)}")
    old, new = last["files"], now["files"]
    for verb, names in (
        ("added", [name for name in new if name not in old]),
        ("removed", [name for name in old if name not in new]),
        ("edited", [name for name in new if name in old and old[name] != new[name]]),
    ):
        if names:
            more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
            found.append(f"{verb}: {', '.join(names[:_NAMED])}{more}")
    return found or ["its store was removed from the cache"]


def _shown(value: object) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)
