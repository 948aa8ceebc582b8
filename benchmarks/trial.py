"""The program that the harness starts: `python -m benchmarks.trial CALL RESULT`, two pickle files of its own."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    call, result = map(Path, sys.argv[1:])
    result.write_bytes(pickle.dumps(pickle.loads(call.read_bytes())()))
