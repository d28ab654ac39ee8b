"""The `scm` command: its subcommands, and how an error ends it."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from scm.cli import doctor, models, scoring, timesteps, training
from scm.errors import DeviceLost, Interrupted, UserError, unmasked
from scm.runtime.openmp import limit_spin_waiting

COMMANDS: dict[str, Callable[..., None]] = {
    "train": training.train,
    "sample": models.sample,
    "eval": scoring.evaluate,
    "report": scoring.report,
    "convert": models.convert,
    "timesteps": timesteps.compare,
    "ablate": training.ablate,
    "edit": models.edit,
    "tune": scoring.tune,
    "export": models.export,
    "doctor": doctor.doctor,
}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"scm {metadata.version('scm')}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train and use continuous-time consistency models."""


def application(only: Callable[..., None] | None = None) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    if not only:
        app.callback()(_options)
    for name, command in COMMANDS.items():
        if only in (None, command):
            app.command(name)(command)
    return app


def _origin(error: BaseException) -> BaseException:
    return _origin(error.__cause__) if error.__cause__ else error


@atexit.register  # before any library's handler, and so run after them
def _hush_triton() -> None:
    """It would list the objects that `main` freezes as leaks."""
    if "triton" in sys.modules:
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def main(only: Callable[..., None] | None = None) -> None:
    """With `only`, the command line holds just that command's arguments."""
    limit_spin_waiting()
    if isinstance(sys.stdout, io.TextIOWrapper):  # YAML and JSON are UTF-8 in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with unmasked(DeviceLost):
            application(only)()
    except Interrupted as stop:
        print(stop.message, file=sys.stderr)
        sys.exit(128 + stop.signal)
    except (UserError, OSError) as error:
        if os.environ.get("SCM_TRACEBACK"):
            raise
        foreign = not isinstance(_origin(error), UserError)
        hint = " (SCM_TRACEBACK=1 shows where this arose)" if foreign else ""
        print(f"error: {' '.join(str(error).split())}{hint}", file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # collecting torch's objects on the way out would take up to a second
