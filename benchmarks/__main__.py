"""Measures tokenloom beside its peers. Markdown goes to stdout and progress to stderr.

The exit status is 1 if a trial failed or token counts differ. A missed goal is only reported.
"""

import argparse
import importlib
import importlib.metadata
import math
import os
import pkgutil
import platform
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks import corpus, gpt2, harness, report, suites
from benchmarks.workspace import Workspace

DEFAULT_REPEAT = 5
DEFAULT_BUDGET_SECONDS = 25
PACKAGES = (
    "tokenloom",
    "numpy",
    "fastokens",
    "tokenizers",
    "tiktoken",
    "datasets",
    "datatrove",
    "litdata",
    "grain",
    "gigatoken",
    "zephon",
    "rensa",
)


def parse_arguments() -> argparse.Namespace:
    known = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--corpus", type=Path, metavar="FILE", help='JSONL with a "text" field')
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="real sample data: gsm8k_test.jsonl, kto_en_demo.json, dpo_en_demo.json, c4_demo.jsonl, "
        "fastchat_dummy_conversation.json, math500_limo_eval.jsonl",
    )
    parser.add_argument(
        "--repeat",
        type=int,
        metavar="N",
        help=f"runs of each contestant; default {DEFAULT_REPEAT}, fewer once they take {DEFAULT_BUDGET_SECONDS} s",
    )
    parser.add_argument(
        "--only", action="append", metavar="NAME", help="only contestants with this in their name; may be repeated"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in known]:
        parser.error(f"no suite {unknown[0]!r}; choose from {', '.join(known)}")
    if arguments.corpus and not arguments.corpus.is_file():
        parser.error(f"--corpus: {arguments.corpus} is not a file")
    if arguments.data and not arguments.data.is_dir():
        parser.error(f"--data: {arguments.data} is not a folder")
    if arguments.repeat is not None and arguments.repeat < 1:
        parser.error(f"--repeat must be at least 1, got {arguments.repeat}")
    arguments.suites = arguments.suites or known
    return arguments


def print_conditions(workspace: Workspace, *, stand_in: bool) -> None:
    versions = []
    for package in PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    name = "no --corpus was given, so the source of Python's standard library" if stand_in else workspace.corpus.name
    print("# Benchmarks\n")
    print(f"- Corpus: {name}, {workspace.corpus.stat().st_size / 1e6:,.1f} MB.")
    print(f"- Machine: {workspace.cores} cores, {platform.system()} on {platform.machine()}.")
    print(f"- Python {platform.python_version()}, {', '.join(versions)}.")
    print("- Each figure is the median of the runs, with their range in brackets. Each run is a new process.")
    print("- Peak memory is resident memory summed over the process tree, so a page that workers share counts in each.")
    if not harness.can_pin():
        print("- This system cannot pin a process to a core, so the suites that ask for one core could use all.")


def run_suite(name: str, workspace: Workspace, arguments: argparse.Namespace) -> list[harness.Result] | None:
    """None if no contestant was asked for."""
    module = importlib.import_module(f"{suites.__name__}.{name}")
    suite = module.build(workspace)
    wanted = [part.lower() for part in arguments.only or [""]]
    contestants = [each for each in suite.contestants if any(part in each.name.lower() for part in wanted)]
    if not contestants:
        return None
    print(f"\n## {name}\n\n{module.__doc__.strip()}", flush=True)
    if suite.skipped:
        print(f"\nSkipped: {suite.skipped}\n\n{report.goals_table(suite, [])}", flush=True)
        return []
    workspace.shared.mkdir()
    with suite.service():
        results = harness.measure(
            contestants,
            workspace,
            one_core=suite.one_core,
            repeat=arguments.repeat or DEFAULT_REPEAT,
            budget_seconds=math.inf if arguments.repeat else DEFAULT_BUDGET_SECONDS,
        )
    shutil.rmtree(workspace.shared)
    print(f"\n{report.results_table(suite, results)}", flush=True)
    if suite.goals:
        print(f"\n{report.goals_table(suite, results)}", flush=True)
    for problem in report.problems(results):
        print(f"\n**{problem}**", flush=True)
    return results


def main() -> int:
    arguments = parse_arguments()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory(prefix="benchmarks-") as name:
        folder = Path(name)
        path = arguments.corpus or corpus.write_texts(folder / "stdlib.jsonl", corpus.standard_library_texts())
        workspace = Workspace(
            corpus=path.resolve(),
            data=arguments.data and arguments.data.resolve(),
            gpt2=gpt2.download(folder / "gpt2"),
            shared=folder / "shared",
            lasting=folder / "lasting",
            cores=len(os.sched_getaffinity(0)) if harness.can_pin() else os.cpu_count() or 1,
        )
        print_conditions(workspace, stand_in=arguments.corpus is None)
        outcomes = [run_suite(suite, workspace, arguments) for suite in arguments.suites]
    if all(results is None for results in outcomes):
        print(f"No contestant has {' or '.join(arguments.only)} in its name.", file=sys.stderr)
        return 2
    return int(any(report.problems(results) for results in outcomes if results))


if __name__ == "__main__":
    sys.exit(main())
