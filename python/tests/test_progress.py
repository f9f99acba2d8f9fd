"""What a run shows in a terminal, in a notebook, and in Python's own streams."""

import contextlib
import os
import re
import signal
import sys
from typing import Any

import pytest
from jupyter_client.manager import start_new_kernel

from flashover import train
from jobs import JOB, ROWS, saved_steps, script, start


def test_the_log_goes_to_pythons_standard_error(capsys: pytest.CaptureFixture[str]) -> None:
    handler = signal.getsignal(signal.SIGINT)
    train(train_dataset=ROWS, **JOB)
    shown = capsys.readouterr()
    assert shown.err.count("{'loss': ") == 4 and "\x1b" not in shown.err and not shown.out
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_terminal_shows_the_commands_bar() -> None:
    ours, theirs = os.openpty()
    caller = start("flashover.train(train_dataset=ROWS, **JOB)", stderr=theirs, env=os.environ | {"TERM": "xterm"})
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while data := terminal.read(4096):
            shown += data
    assert caller.wait(60) == 0
    assert re.search(r"training [█░]+ \d/4", shown.decode())


def test_a_notebook_shows_a_bar_and_a_clean_log_and_its_stop_button_saves(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    manager, client = start_new_kernel()
    log: list[str] = []
    bars: list[str] = []

    def show(message: dict[str, Any]) -> None:
        if message["msg_type"] == "stream":
            log.append(message["content"]["text"])
        elif message["msg_type"] in ("display_data", "update_display_data"):
            was_training = any("loss" in bar for bar in bars)
            bars.append(message["content"]["data"]["text/html"])
            if "loss" in bars[-1] and not was_training:
                manager.interrupt_kernel()

    try:
        cell = script("flashover.train(train_dataset=ROWS, **ENDLESS)")
        reply = client.execute_interactive(cell, output_hook=show, timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["ename"] == "KeyboardInterrupt"
    assert any(re.match(r"<div>training <progress .*> \d+/1000000 .* loss \d", bar) for bar in bars) and not bars[-1]
    [step] = saved_steps()
    assert len(re.findall(r"(?m)^\{'loss': ", "".join(log))) == step
    assert not re.search("[\x1b\r░]", "".join(log))
