"""The `tokenloom` command. Each subcommand is a function in the module of its name, listed in COMMANDS.

Those modules import the library inside their functions, so that `--help` loads none of it.
"""

import importlib
import io
import sys
from collections.abc import Sequence

COMMANDS = ["prepare", "plan", "show", "find", "exposure", "report", "verify", "export", "cache", "schema"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    import typer

    from tokenloom.cli.examples import epilog
    from tokenloom.cli.failures import reported
    from tokenloom.cli.prepare import with_ray_address

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app = typer.Typer(
        help="Raw files in, training batches out.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )

    def say_version(asked: bool) -> None:
        if asked:
            from importlib.metadata import version

            print(f"tokenloom {version('tokenloom')}")
            raise typer.Exit

    version_option = typer.Option(
        False, "--version", callback=say_version, is_eager=True, help="Show the version and exit."
    )

    @app.callback()
    def start(version: bool = version_option) -> None:
        pass

    for name in COMMANDS:
        app.command(name, epilog=epilog(name))(reported(getattr(importlib.import_module(f"{__name__}.{name}"), name)))
    try:
        app(with_ray_address(sys.argv[1:] if arguments is None else arguments), prog_name="tokenloom")
    except SystemExit as end:
        return int(end.code or 0)
    return 0
