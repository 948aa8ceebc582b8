"""A program that prepares each source of a JSON file under a cap on memory and CPU time, and prints what happened."""

import json
import resource
import sys
from pathlib import Path

import tokenloom as tl


def outcome(source):
    try:
        return tl.prepare({"tokenizer": "bytes", "sources": {"a": source}})["a"]["train"].num_tokens
    except tl.TokenloomError as error:
        return str(error)


if __name__ == "__main__":
    path, megabytes, seconds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    resource.setrlimit(resource.RLIMIT_DATA, (megabytes << 20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)
    print(json.dumps({name: outcome(source) for name, source in json.loads(Path(path).read_text()).items()}))
