"""Runs reward functions in the caller's own process and thread, for the commands that stand for them in the job."""

import asyncio
import contextlib
import functools
import inspect
import json
import math
import os
import re
import shlex
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

RewardFunction = Callable[..., Iterable[Any] | Awaitable[Iterable[Any]]]
"""TRL's `f(prompts, completions, completion_ids, **columns)`, which gives a number or None for each completion."""
Reward = str | RewardFunction

_SOCKET = "rewards"
# It names the script that starts the relay. A path in the command would make each call another job, and go on its card.
_VARIABLE = "FLASHOVER_PYTHON_REWARDS"
_PLURALS = {"prompt": "prompts", "completion": "completions"}


class RewardServer(contextlib.AbstractContextManager["RewardServer"]):
    """Listens in a folder that only this user can enter, once it has a function."""

    def __init__(self, folder: Path) -> None:
        self.listener: socket.socket | None = None
        self.failure: Exception | None = None
        self.variables: dict[str, str] = {}
        self._folder = folder
        self._functions: dict[str, RewardFunction] = {}
        self._loop: asyncio.AbstractEventLoop | None = None

    def __exit__(self, *_: object) -> None:
        self.stop_listening()
        if self._loop is not None and not self._loop.is_running():
            self._loop.close()

    def commands(self, rewards: Reward | Sequence[Reward]) -> list[str]:
        """The job's `reward_funcs`. The last word of a command is its name in the log and in checkpoints."""
        entries = [rewards] if isinstance(rewards, str) or callable(rewards) else list(rewards)
        taken = {Path(entry.split()[-1]).stem for entry in entries if isinstance(entry, str) and entry.strip()}
        commands = []
        for entry in entries:
            if isinstance(entry, str):
                commands.append(entry)
            elif callable(entry):
                name = _name_of(entry, taken | self._functions.keys())
                self._functions[name] = entry
                commands.append(f'sh "${{{_VARIABLE}:?}}" {name}')
            else:
                raise TypeError(f"reward_funcs takes functions, names and command lines, not a {type(entry).__name__}")
        if self._functions:
            self._listen()
        return commands

    def answer(self) -> None:
        """Scores the batch of the command that is waiting."""
        assert self.listener is not None
        with self.listener.accept()[0] as connection, connection.makefile("rb") as request:
            connection.settimeout(None)
            try:
                name = request.readline().decode().strip()
                rewards = self._score(name, [json.loads(line) for line in request])
                reply = "ok\n" + "".join(f"{json.dumps(reward)}\n" for reward in rewards)
            except Exception as error:
                self.failure = self.failure or error
                reply = f"failed\n{type(error).__name__}: {error}"
            # The run may have given up waiting, and says so itself.
            with contextlib.suppress(OSError):
                connection.sendall(reply.encode(errors="replace"))

    def stop_listening(self) -> None:
        """Makes the commands fail from now on, so that none waits for ever."""
        if self.listener is not None:
            self.listener.close()
            self.listener = None

    def _listen(self) -> None:
        relay = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_relay.py")), str(self._folder / _SOCKET)]
        script = self._folder / "relay.sh"
        script.write_bytes(os.fsencode(f'exec {shlex.join(relay)} "$1"\n'))
        self.variables[_VARIABLE] = str(script)
        self.listener = socket.socket(socket.AF_UNIX)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            # A socket's path may have only about 100 bytes.
            is_short = len(os.fsencode(self._folder / _SOCKET)) < 100
            self.listener.bind(f"{self._folder if is_short else f'/proc/self/fd/{folder}'}/{_SOCKET}")
        finally:
            os.close(folder)
        self.listener.listen()

    def _score(self, name: str, rows: list[dict[str, Any]]) -> list[float | None]:
        columns = dict.fromkeys(column for row in rows for column in row)
        arguments = {column: [row.get(column) for row in rows] for column in columns}
        arguments |= {plural: arguments.pop(column) for column, plural in _PLURALS.items()}
        result = self._functions[name](**arguments)
        if inspect.isawaitable(result):
            result = self._wait_for(result)
        if isinstance(result, str) or not isinstance(result, Iterable):
            raise TypeError(f"{name} must return a list with a number or None for each completion, not {result!r}")
        rewards = [_number(reward, name) for reward in result]
        if len(rewards) != len(rows):
            raise ValueError(f"{name} returned {len(rewards)} rewards for {len(rows)} completions")
        return rewards

    def _wait_for(self, result: Awaitable[Any]) -> Any:
        # One loop for the whole run, since clients are tied to theirs. A notebook's thread runs another already.
        self._loop = self._loop or asyncio.new_event_loop()
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(self._loop.run_until_complete, result).result()
        except KeyboardInterrupt:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise
        finally:
            thread.shutdown(wait=False)


def _name_of(function: Any, taken: set[str]) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    own = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__)) or "reward"
    names = [own, *(f"{own}_{number}" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)


def _number(reward: Any, name: str) -> float | None:
    if reward is None:
        return None
    if not hasattr(reward, "__float__") or math.isinf(reward):
        raise ValueError(f"{name} returned {reward!r}, and a reward must be a finite number or None")
    # TRL takes NaN for None too.
    return None if math.isnan(reward) else float(reward)
