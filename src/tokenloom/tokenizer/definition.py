"""A tokenizer's whole content, as plain files."""

import json
from dataclasses import dataclass, field

import xxhash

from tokenloom.hashing import digest


@dataclass(frozen=True)
class Definition:
    """All that is needed to run a tokenizer. `name` is for messages; only the content makes the fingerprint."""

    family: str
    name: str = field(compare=False)
    files: dict[str, bytes] = field(compare=False, repr=False)
    fingerprint: str

    @classmethod
    def of(cls, family: str, name: str, files: dict[str, bytes]) -> "Definition":
        """The definition that these files make."""
        hashes = {file: xxhash.xxh3_128_hexdigest(content) for file, content in files.items()}
        return cls(family, name, files, digest("tokenizer", family, hashes))


def json_file(value: object) -> bytes:
    """A JSON file whose bytes depend on the value alone."""
    return json.dumps(value, sort_keys=True, indent=1).encode()
