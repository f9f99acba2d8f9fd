"""The suite that compares Flashover with Unsloth."""

import json
import subprocess
from pathlib import Path
from typing import Any

from after_tuning import write_words
from harness import SHORT_RUN, Benchmark, command
from shapes import LORA

SHAPE, LEAD = "qwen3-moe-4-layers", 1.5
# What trains, the data, and the options at which Unsloth is fastest.
CASES = [("lora", "long", ["8", "--padded"]), ("lora", "instruct", ["128"]), ("full", "long", ["4", "--padded"])]


def time_unsloth(folder: Path, *case: str) -> dict[str, Any]:
    printed = subprocess.check_output(command("peer_unsloth.py", folder, *case), text=True)
    return dict(json.loads(printed.splitlines()[-1]))


def unsloth(benchmark: Benchmark) -> None:
    """LoRA and a full fine-tune beside Unsloth's. It needs requirements-unsloth.txt on PYTHONPATH."""
    folder = benchmark.workload(SHAPE)
    write_words(folder, SHAPE)
    for mode, data, options in CASES:
        case, keys = ("LoRA", dict(LORA, peft_method="lora")) if mode == "lora" else ("full", {})
        benchmark.ours(SHAPE, data, case, max_steps=SHORT_RUN, **keys)
        benchmark.record(
            shape=SHAPE, data=data, stack="unsloth", case=case, **time_unsloth(folder, mode, data, *options)
        )
        ours, theirs = (row["tokens_per_s"] for row in benchmark.rows[-2:])
        benchmark.require(ours >= LEAD * theirs, f"{case}, {data}: {ours / theirs:.2f} times Unsloth's speed")
