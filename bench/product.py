"""Runs the flashover binary on a job, and measures it from outside."""

import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shapes import LEARNING_RATE, STEPS, WARM_STEPS

BINARY = os.environ.get("FLASHOVER", str(Path(__file__).parent.parent / "target" / "release" / "flashover"))


@dataclass
class Run:
    """`steps` are the entries of `log_history`, and `seen_at` the seconds from launch to each one's log line."""

    steps: list[dict[str, float]]
    seen_at: list[float]
    driver_gib: list[float]
    output: str

    def losses(self) -> list[float]:
        return [step["loss"] for step in self.steps]

    def summary(self) -> dict[str, Any]:
        warm = min(WARM_STEPS, len(self.steps) - 1)
        timed = self.steps[warm:]
        tokens = self.steps[-1]["num_tokens"] - self.steps[warm - 1]["num_tokens"]
        return dict(
            tokens_per_s=round(statistics.median(step["tokens_per_second"] for step in timed)),
            outside_tokens_per_s=round(tokens / (self.seen_at[-1] - self.seen_at[warm - 1])),
            peak_gib=round(self.steps[-1]["peak_memory_gib"], 1),
            driver_gib=round(max(self.driver_gib, default=0), 1),
            loss=[round(loss, 4) for loss in self.losses()],
            grad_norm=[round(step["grad_norm"], 3) for step in self.steps],
        )


@contextmanager
def driver_memory() -> Iterator[list[float]]:
    """Once the block ends, the list holds the first GPU's used memory every 50 ms, in GiB."""
    samples: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=50"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as monitor:
        try:
            yield samples
        finally:
            monitor.terminate()
        samples.extend(int(mebibytes) / 1024 for mebibytes in monitor.communicate()[0].split())


@functools.cache
def saves_by_default() -> bool:
    """Whether the binary keeps a model unless told not to. An older one, run for comparison, refuses that key."""
    return "save_final_model" in subprocess.check_output([BINARY, "train", "--help"], text=True)


def logged_steps(output_dir: Path) -> list[dict[str, float]]:
    history = json.loads((output_dir / "trainer_state.json").read_text())["log_history"]
    return [entry for entry in history if "loss" in entry]


def train(model: Path, data: Path, examples_per_step: int, env: dict[str, str] | None = None, **keys: Any) -> Run:
    """Trains with the benchmark's settings, except where `keys` differ. A `plugins` key becomes a framework file."""
    with tempfile.TemporaryDirectory() as folder, driver_memory() as driver_gib:
        job = dict(
            model_name_or_path=str(model.resolve()),
            training_data_path=str(data.resolve()),
            output_dir="out",
            per_device_train_batch_size=examples_per_step,
            max_steps=STEPS,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_strategy="steps",
            logging_steps=1,
            save_strategy="no",
        )
        if saves_by_default() and "save_model_dir" not in keys:
            job["save_final_model"] = False
        if "plugins" in keys:
            Path(folder, "framework.json").write_text(json.dumps({"plugins": keys.pop("plugins")}))
            job["acceleration_framework_config_file"] = "framework.json"
        Path(folder, "job.json").write_text(json.dumps(job | keys))
        command, launched = [os.path.abspath(BINARY), "train", "job.json"], time.perf_counter()
        with subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            lines = [(time.perf_counter() - launched, line) for line in process.stdout or []]
        output = "".join(line for _, line in lines)
        if process.returncode:
            sys.exit(f"flashover ended with status {process.returncode}:\n{output}")
        steps = logged_steps(Path(folder, keys.get("output_dir", "out")))
    return Run(steps, [seconds for seconds, line in lines if "grad_norm" in line], driver_gib, output)
