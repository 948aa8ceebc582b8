"""Text to token ids and back. `define` gathers a tokenizer's content, and `load` makes it run.

Importing this package loads no engine.
"""

from tokenloom.tokenizer.base import Tokenizer
from tokenloom.tokenizer.definition import Definition
from tokenloom.tokenizer.families import define, load

__all__ = ["Definition", "Tokenizer", "define", "load"]
