"""However the calling Python ends, the run is saved and its rows are removed."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from flashover import train
from jobs import ROWS, has_stepped, job, saved_steps, start, wait_until

Caller = Callable[[str], "subprocess.Popen[bytes]"]


@pytest.fixture
def training() -> Iterator[Caller]:
    """Starts a Python that runs some code and then trains without end, and waits for its first step."""
    callers = []

    def begin(code: str) -> "subprocess.Popen[bytes]":
        callers.append(start(f"{code}\nflashover.train(train_dataset=ROWS, **ENDLESS)"))
        wait_until(has_stepped)
        return callers[-1]

    yield begin
    for caller in callers:
        caller.kill()
        caller.wait()


def test_ctrl_c_saves_before_it_is_raised_and_the_run_continues(training: Caller) -> None:
    caller = training("")
    os.killpg(caller.pid, signal.SIGINT)
    # That is how Python ends on a KeyboardInterrupt.
    assert caller.wait(60) == -signal.SIGINT
    [step] = saved_steps()
    result = train(train_dataset=ROWS, **job(max_steps=step + 1))
    assert result.metrics["step"] == step + 1 and not list(Path("out").glob("abandoned-*"))


def test_an_exit_from_a_signal_handler_waits_for_the_save(training: Caller) -> None:
    caller = training("signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))")
    caller.terminate()
    assert caller.wait(60) == 7
    assert len(saved_steps()) == 1


def test_the_rows_are_private_and_do_not_outlive_a_killed_python(training: Caller, temporary: Path) -> None:
    caller = training("")
    [rows] = temporary.glob("flashover-*/train_dataset.json")
    assert rows.parent.stat().st_mode & 0o077 == 0
    os.killpg(caller.pid, signal.SIGKILL)
    wait_until(lambda: not rows.parent.exists() and Path("out/trainer_state.json").exists())
    assert len(saved_steps()) == 1
