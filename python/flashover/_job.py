"""Writes keyword arguments as the command's flags, and finds what a job has written."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._rows import plain

StrPath = str | os.PathLike[str]

# Every user of a machine can read a command line, but not an environment.
_SECRETS = {"hub_token": "HF_TOKEN", "push_to_hub_token": "HF_TOKEN", "mlflow_tracking_uri": "MLFLOW_TRACKING_URI"}
# Flags of `generate` and `eval`. They are no keys of a job, so there is nothing for None to unset.
_OPTIONS = ("accuracy", "batch_size")


def command_line(command: str, job: StrPath | None, keys: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The command's arguments, and the variables that hold its secrets."""
    arguments, variables = [command], {}
    if job is not None:
        if not isinstance(job, str | os.PathLike):
            raise TypeError(f"`job` is the path of a file, not a {type(job).__name__}; pass keys as `**keys`")
        path = os.path.expanduser(job)
        arguments.append(f"./{path}" if path.startswith("-") else path)
    for key, given in keys.items():
        try:
            value = plain(given, nan=float("nan"))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{key}: {error}") from None
        if key in _SECRETS and value:
            variables[_SECRETS[key]], value = str(value), None
        if value is not None or key not in _OPTIONS:
            arguments += _flag(key, value)
    return arguments, variables


def _flag(key: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    texts = [item if isinstance(item, str) else json.dumps(item) for item in items] or ["null"]
    if len(texts) == 1:
        return [f"--{key}={texts[0]}"]
    for text in texts:
        if re.match(r"-[^\d]", text):
            raise ValueError(f"{key}: {text!r} would be read as a flag; write this list in a job's file")
    return [f"--{key}", *texts]


class Outputs:
    """Where a training job writes. The command judges the job, so nothing is refused here before it has run."""

    def __init__(self, job: StrPath | None, keys: Mapping[str, Any]) -> None:
        self._working_folder = Path.cwd()
        self._keys = dict(keys)
        self._failure: Exception | None = None
        try:
            self._keys = {**_read(job), **keys} if job is not None else self._keys
        except Exception as error:
            self._failure = error

    def folder(self) -> Path:
        return self._path("output_dir") or self._working_folder / "trainer_output"

    def model(self) -> Path | None:
        is_saved = self._trains() and self._is_on("save_final_model", True)
        return (self._path("save_model_dir") or self.folder()) if is_saved else None

    def state(self) -> dict[str, Any]:
        # After a dry run, the folder may hold an earlier run's.
        return dict(json.loads((self.folder() / "trainer_state.json").read_bytes())) if self._trains() else {}

    def _trains(self) -> bool:
        return not self._is_on("dry_run", False) and not self._is_on("do_dataprocessing_only", False)

    def _is_on(self, key: str, default: bool) -> bool:
        text = self._text(key)
        return text.strip().lower() in ("true", "yes", "on", "t", "y", "1") if text else default

    def _path(self, key: str) -> Path | None:
        text = self._text(key)
        return self._working_folder / os.path.expanduser(text) if text else None

    def _text(self, key: str) -> str:
        if self._failure is not None:
            raise RuntimeError("the run has finished, but Python cannot read its job's file") from self._failure
        value = plain(self._keys.get(key))
        return "" if value is None else str(value)


def _read(job: StrPath) -> Any:
    content = Path(job).expanduser().read_bytes()
    try:
        return json.loads(content)
    except ValueError:
        import yaml

        return yaml.safe_load(content)
