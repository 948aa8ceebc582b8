"""tokenloom beside its peers, on one machine in one run.

`suites/` says what to measure, `harness` runs each trial in a new process, and `report` prints the tables.
"""
