"""Runs the `flashover` command as a child process, which neither outlives its caller nor leaves rows behind."""

import contextlib
import importlib.metadata
import os
import selectors
import shutil
import signal
import subprocess
import sysconfig
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ._console import Console
from ._rewards import RewardServer

_BINARY_VARIABLE = "FLASHOVER_BINARY"
# A call's arguments are its whole job.
_JOB_VARIABLES = ("SFT_TRAINER_CONFIG_JSON_ENV_VAR", "SFT_TRAINER_CONFIG_JSON_PATH")
# `timeout -s INT` signals a process and then its group. An interrupt this soon after the first is that same request.
_ECHO_SECONDS = 0.1
# Its input ends when Python does, however that happens. The last line names the child that is still running, if any.
_JANITOR = 'while read -r line; do child=$line; done; [ -z "$child" ] || kill -TERM "$child"; rm -rf -- "$1"'


class FlashoverError(RuntimeError):
    """A job was refused or a run failed. The text is the command's own message."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The command's exit status as a shell reports it, or None if it did not start."""


def find_binary() -> str:
    """The command of this same installation. One on the path might be of another version."""
    if named := os.environ.get(_BINARY_VARIABLE):
        return os.path.abspath(os.path.expanduser(named))
    # The first is where `pip install --target` puts it.
    places = [Path(__file__).parents[1] / "bin" / "flashover"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        places += [
            Path(file.locate()) for file in importlib.metadata.files("flashover") or [] if file.name == "flashover"
        ]
    places.append(Path(sysconfig.get_path("scripts")) / "flashover")
    for place in places:
        if place.is_file():
            return str(place.resolve())
    raise FlashoverError(f"the flashover command was not found: install the wheel, or name it in {_BINARY_VARIABLE}")


class Run(contextlib.AbstractContextManager["Run"]):
    """One run of the command, with a folder that only this user can enter."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="flashover-")).absolute()
        self._janitor = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "flashover-janitor", self.folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._child: subprocess.Popen[bytes] | None = None
        self._interrupted_at: float | None = None

    def __exit__(self, *_: object) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()
        shutil.rmtree(self.folder, ignore_errors=True)
        # Closing its input would not do: a reward function's forked workers may hold that open.
        self._janitor.kill()
        self._janitor.communicate()

    def execute(
        self,
        arguments: list[str],
        variables: dict[str, str],
        rewards: RewardServer | None = None,
        shows_output: bool = False,
    ) -> bytes:
        """Runs the command to its end, and returns its standard output unless that is shown."""
        with Console(shows_output) as console, self._passing_on_interrupts():
            child = self._start(arguments, variables | (rewards.variables if rewards else {}), console)
            try:
                _serve(child, console, rewards)
            except BaseException:
                # Such as `sys.exit` in a handler of SIGTERM. The run still saves, unless this is the second Ctrl-C.
                if self._interrupted_at is None:
                    child.terminate()
                    if rewards is not None:
                        rewards.stop_listening()
                    _serve(child, console, None)
                raise
        status = child.returncode if child.returncode >= 0 else 128 - child.returncode
        if self._interrupted_at is not None and status in (0, 128 + signal.SIGINT):
            raise KeyboardInterrupt
        if status != 0:
            raise FlashoverError(self._message(child.returncode), status) from (rewards.failure if rewards else None)
        return bytes(console.output)

    def _start(self, arguments: list[str], variables: dict[str, str], console: Console) -> "subprocess.Popen[bytes]":
        environment = {name: value for name, value in os.environ.items() if name not in _JOB_VARIABLES}
        environment |= variables | {"TERMINATION_LOG_FILE": str(self.folder / "error.log")}
        binary = find_binary()
        try:
            self._child = console.start([binary, *arguments], environment)
        except OSError as error:
            raise FlashoverError(f"cannot start {binary}: {error.strerror}") from error
        assert self._janitor.stdin is not None
        self._janitor.stdin.write(b"%d\n" % self._child.pid)
        return self._child

    @contextlib.contextmanager
    def _passing_on_interrupts(self) -> Iterator[None]:
        """Holds back the first KeyboardInterrupt, so that a reward function can finish the step that is to be saved."""

        def interrupt(*_: object) -> None:
            if self._child is not None and self._interrupted_at is None:
                self._interrupted_at = time.monotonic()
                self._child.send_signal(signal.SIGINT)
            elif self._interrupted_at is None or time.monotonic() - self._interrupted_at > _ECHO_SECONDS:
                raise KeyboardInterrupt

        is_ours = threading.current_thread() is threading.main_thread() and callable(signal.getsignal(signal.SIGINT))
        earlier = signal.signal(signal.SIGINT, interrupt) if is_ours else None
        try:
            yield
        finally:
            if is_ours:
                signal.signal(signal.SIGINT, earlier)

    def _message(self, code: int) -> str:
        with contextlib.suppress(FileNotFoundError):
            message = (self.folder / "error.log").read_text("utf-8", "replace").replace(f"{self.folder}/", "")
            # What follows a mistake in the syntax is about the command line.
            return (message.removeprefix("error: ").split("\n\nUsage:")[0] if code == 2 else message).strip()
        with contextlib.suppress(ValueError):
            if code < 0:
                hint = ", which the system sends when memory runs out" if code == -signal.SIGKILL else ""
                return f"flashover was ended by {signal.Signals(-code).name}{hint}"
            return f"{signal.Signals(code - 128).name} stopped the run; the same call continues from its checkpoint"
        return f"flashover ended with status {code}"


def _serve(child: "subprocess.Popen[bytes]", console: Console, rewards: RewardServer | None) -> None:
    """Shows the child's output and answers its reward commands, until it ends."""
    with selectors.DefaultSelector() as selector:
        for stream in console.streams():
            selector.register(stream, selectors.EVENT_READ)
        if rewards is not None and rewards.listener is not None:
            selector.register(rewards.listener, selectors.EVENT_READ, rewards.answer)
        while True:
            # The ends of its streams do not tell, since a process that it started may keep them open.
            has_ended = child.poll() is not None
            ready = selector.select(0 if has_ended else 0.05)
            if has_ended and not ready:
                return
            for key, _ in ready:
                if key.data is not None:
                    key.data()
                elif not console.read(key.fd):
                    selector.unregister(key.fd)
