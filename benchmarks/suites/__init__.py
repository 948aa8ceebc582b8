"""Every module here is a suite: it has a `build(workspace) -> Suite`, and its docstring opens its report.

Each trial imports its suite's module, so import peers inside the function that uses them and before its stopwatch
starts. Then no contestant pays for another's memory.
"""
