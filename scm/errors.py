"""Errors that the user can mend. The command line prints each as one line, with no traceback."""

import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

SLIPS = (AssertionError, AttributeError, LookupError, NameError, TypeError, ZeroDivisionError)


class UserError(ValueError):
    """Bad input, or a run that cannot go on."""


class Diverged(UserError):
    """Training met a run of non-finite steps."""


class NothingGained(Diverged):
    """A run ended with no model that is better than its start."""


class DeviceLost(UserError):
    """A kernel's fault has ended this process's use of the GPU."""


class Interrupted(BaseException):
    """A signal stopped training, after a checkpoint."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.message = message
        self.signal = signal


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def unknown(what: str, name: str, known: Iterable[str], min_similarity: float = 0.7) -> UserError:
    known = list(known)
    near = get_close_matches(name, known, n=1, cutoff=min_similarity)
    hint = f"did you mean '{near[0]}'?" if near else f"choose from: {', '.join(known) or 'none'}"
    return UserError(f"unknown {what} '{name}'; {hint}")


def brief(error: BaseException) -> str:
    """A library's error, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


@contextmanager
def explained(context: str, *expected: type[Exception]) -> Iterator[None]:
    """Report what a library raises over the user's input as `context: cause`.

    A slip of our own is no fault of the user's, and keeps its traceback, unless its type is `expected` of bad input.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        ours = frame.f_globals.get("__name__", "").startswith("scm.")
        if ours and isinstance(error, SLIPS) and not isinstance(error, expected):
            raise
        raise UserError(f"{context}: {' '.join(str(error).split())[:300] or type(error).__name__}") from error


@contextmanager
def unmasked(kind: type[Exception]) -> Iterator[None]:
    """Raise an error of this kind itself, even if tidying up after it has raised others."""
    try:
        yield
    except Exception as error:
        earlier = error.__context__
        while earlier and not isinstance(earlier, kind):
            earlier = earlier.__context__
        if earlier:
            raise earlier from None
        raise


def optional(module: str, extra: str) -> Any:
    """Import a module that only one of the project's extras installs."""
    with explained(f'this needs the {extra} extra (pip install ".[{extra}]" in the checkout)'):
        return import_module(module)
