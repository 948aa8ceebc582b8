"""`python -m tokenloom` is the `tokenloom` command."""

import sys

from tokenloom.cli import main

if __name__ == "__main__":
    sys.exit(main())
