"""A job on a tiny model, and a way to run it in another Python."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_TESTS = Path(__file__).parents[2] / "tests"

MODEL: dict[str, Any] = {
    "model_name_or_path": str(_TESTS / "fixtures/llama/model"),
    "tokenizer_name_or_path": str(_TESTS / "preferences/tokenizer"),
    "device": "cpu",
}
JOB: dict[str, Any] = MODEL | {
    "output_dir": "out",
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
}
ENDLESS = JOB | {"max_steps": 10**6, "save_strategy": "no"}
ROWS = [
    {"prompt": f"{word}:", "completion": "yes"} for word in ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen"]
]
HELD_OUT = [{"prompt": f"{word}:", "completion": "yes"} for word in ["owl", "pig"]]


def job(**changes: Any) -> dict[str, Any]:
    return JOB | changes


def script(body: str) -> str:
    """A program that has `flashover`, `JOB`, `ENDLESS` and `ROWS`."""
    return f"import flashover, signal, sys\nJOB, ENDLESS, ROWS = {JOB!r}, {ENDLESS!r}, {ROWS!r}\n{body}"


def start(body: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """Runs that program as a shell would, in a process group that Ctrl-C goes to."""
    body = f"signal.signal(signal.SIGINT, signal.default_int_handler)\n{body}"
    return subprocess.Popen([sys.executable, "-c", script(body)], start_new_session=True, **streams)


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it did not happen within a minute"
        time.sleep(0.02)


def has_stepped() -> bool:
    log = Path("out/training_logs.jsonl")
    return log.exists() and log.stat().st_size > 0


def saved_steps() -> list[int]:
    return sorted(int(folder.name.split("-")[1]) for folder in Path("out").glob("checkpoint-*"))


def write_rows(name: str, rows: list[dict[str, Any]]) -> Path:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)
