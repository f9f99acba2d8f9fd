"""Shows the command's log and progress: on a terminal as they are, and elsewhere through Python's own streams."""

import codecs
import contextlib
import fcntl
import html
import os
import re
import struct
import subprocess
import sys
import termios
import time
import tty
from collections.abc import Callable
from typing import Any

_COLUMNS = 120
_SECONDS_BETWEEN_FRAMES = 0.2
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_ERASURE = re.compile(r"(?:\r|\x1b\[[\d;?]*[A-Za-z])+")
_BAR = re.compile(r"(.*?) ([█░]+) (.*)")


class Console(contextlib.AbstractContextManager["Console"]):
    """The child's standard streams. Its results are either shown, or gathered in `output`."""

    def __init__(self, shows_output: bool) -> None:
        self.output = bytearray()
        self._shows_output = shows_output
        self._readers: dict[int, Callable[[bytes], object]] = {}
        self._notebook = _Notebook() if _is_notebook() else None

    def __exit__(self, *_: object) -> None:
        for stream in self._readers:
            os.close(stream)
        if self._notebook is not None:
            self._notebook.close()

    def start(self, command: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        with contextlib.ExitStack() as childs_ends:

            def connect(ends: tuple[int, int], reader: Callable[[bytes], object]) -> int:
                self._readers[ends[0]] = reader
                childs_ends.callback(os.close, ends[1])
                return ends[1]

            stdout = stderr = None
            if self._notebook is not None:
                stderr = connect(_open_terminal(), _decoding(self._notebook.write))
                environment = environment | {"TERM": "xterm"}
            elif not _is_terminal(sys.stderr, 2):
                stderr = connect(os.pipe(), _decoding(lambda text: _write(sys.stderr, text)))
            if not self._shows_output:
                stdout = connect(os.pipe(), self.output.extend)
            elif self._notebook is not None or not _is_terminal(sys.stdout, 1):
                stdout = connect(os.pipe(), _decoding(lambda text: _write(sys.stdout, text)))
            # Only the dashboard reads keys.
            stdin = None if stdout is None else subprocess.DEVNULL
            # In Python's session it would get each Ctrl-C twice, and take that for an order not to save.
            return subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, env=environment, start_new_session=True
            )

    def streams(self) -> list[int]:
        return list(self._readers)

    def read(self, stream: int) -> bool:
        """Passes on what `stream` has. False at its end."""
        try:
            data = os.read(stream, 1 << 16)
        except OSError:
            # That is how a terminal ends.
            return False
        self._readers[stream](data)
        return bool(data)


class _Notebook:
    """Reads what the command draws on a terminal: lines go to the cell's log, and bars to a display that is updated."""

    def __init__(self) -> None:
        self._pending = ""
        self._display: Any = None
        self._drawn_at = 0.0

    def write(self, text: str) -> None:
        *lines, rest = _COLOUR.sub("", self._pending + text).split("\n")
        for line in lines:
            # Bars have no line end, and are erased before anything else is written.
            _write(sys.stdout, _ERASURE.split(line)[-1] + "\n")
        *frames, self._pending = _ERASURE.split(rest)
        # The last may have been read only in part.
        whole = [frame for frame in [*frames, self._pending] if frame and len(frame) % _COLUMNS == 0]
        if whole and time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_FRAMES:
            rows = (whole[-1][start : start + _COLUMNS] for start in range(0, len(whole[-1]), _COLUMNS))
            self._draw("".join(_as_html(*bar.groups()) for row in rows if (bar := _BAR.match(row))))

    def close(self) -> None:
        if self._display is not None:
            self._draw("")

    def _draw(self, bars: str) -> None:
        from IPython.display import HTML, display

        self._drawn_at = time.monotonic()
        if self._display is None:
            self._display = display(HTML(bars), display_id=True)
        else:
            self._display.update(HTML(bars))


def _as_html(label: str, bar: str, figures: str) -> str:
    progress = f'<progress value="{bar.count("█")}" max="{len(bar)}" style="width: 20em"></progress>'
    return f"<div>{html.escape(label)} {progress} {html.escape(figures.strip())}</div>"


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _is_terminal(stream: Any, number: int) -> bool:
    """Whether `stream` is still the process's own stream of that number, and a terminal."""
    try:
        return bool(stream.fileno() == number and stream.isatty())
    except (AttributeError, OSError, ValueError):
        return False


def _open_terminal() -> tuple[int, int]:
    """The command draws bars only on one."""
    ours, childs = os.openpty()
    tty.setraw(childs)
    fcntl.ioctl(childs, termios.TIOCSWINSZ, struct.pack("4H", 24, _COLUMNS, 0, 0))
    return ours, childs


def _decoding(write: Callable[[str], object]) -> Callable[[bytes], object]:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return lambda data: write(decoder.decode(data))


def _write(stream: Any, text: str) -> None:
    # A run trains on when its reader has gone.
    with contextlib.suppress(AttributeError, OSError, ValueError):
        stream.write(text)
        stream.flush()
