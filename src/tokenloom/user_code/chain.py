"""Several of a user's functions under one key of a recipe."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom.user_code.function import UserFunction
from tokenloom.user_code.map_calls import Steps


@dataclass(frozen=True)
class Chain:
    """Functions of which each takes the results of the one before it."""

    functions: tuple[UserFunction, ...]

    @property
    def parts(self) -> dict[str, str]:
        """Those of each function's key. A chain of one has the key of its function."""
        if len(self.functions) == 1:
            return self.functions[0].parts
        numbered = enumerate(self.functions, 1)
        return {f"{name} (function {number})": part for number, one in numbered for name, part in one.parts.items()}

    @property
    def steps(self) -> Steps:
        return [(function.label, function.function) for function in self.functions]

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for function in self.functions:
                stack.enter_context(function.running())
            yield

    @contextlib.contextmanager
    def keeping_key(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for function in self.functions:
                stack.enter_context(function.keeping_key())
            yield
