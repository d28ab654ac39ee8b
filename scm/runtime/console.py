"""Messages and progress bars. They go to standard error, from the first process only."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache

from rich.console import Console


@cache
def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _first() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if _first():
        _console().print(message)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note="")`. A terminal gets a bar; a log gets a line every half minute."""
    from rich import progress as bars

    text = bars.TextColumn("{task.description}", markup=False)
    remark = bars.TextColumn("{task.fields[note]}", markup=False)
    columns = text, bars.BarColumn(), bars.MofNCompleteColumn(), bars.TimeRemainingColumn(), remark
    live = _console().is_terminal and _first()
    period = math.inf  # the speed is then that of the last 1,000 steps; rich's own 30 s may not hold two
    bar = bars.Progress(
        *columns, console=_console(), transient=True, refresh_per_second=2, speed_estimate_period=period
    )
    handle = bar.add_task(title, total=total, completed=done, note="")
    task = bar.tasks[0]
    said = bar.get_time()

    def advance(count: int = 1, note: str = "") -> None:
        nonlocal said
        bar.update(handle, advance=count, note=note or task.fields["note"])
        if not live and bar.get_time() - said > 30:
            said = bar.get_time()
            left = "" if task.time_remaining is None else f", {timedelta(seconds=task.time_remaining)} left"
            say(f"{title}: {task.completed}/{total}{left}  {task.fields['note']}".rstrip())

    if live:
        bar.start()
    try:
        yield advance
    finally:
        if live:
            bar.stop()
