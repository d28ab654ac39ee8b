import io

from rich.console import Console

from scm.runtime import console


def test_a_log_has_the_time_left_when_steps_take_minutes(monkeypatch):
    now = 0
    log = io.StringIO()
    monkeypatch.setattr(console, "_console", lambda: Console(file=log, force_terminal=False, get_time=lambda: now))
    with console.progress("Work", 10) as advance:
        for _ in range(3):
            now += 120
            advance()
    assert log.getvalue().splitlines() == ["Work: 1/10", "Work: 2/10, 0:16:00 left", "Work: 3/10, 0:14:00 left"]
