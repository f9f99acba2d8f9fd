"""Time a quick-start job on the CPU beside transformers: python cpu.py JOB.yaml

Both train the same layers in float32 on the same batches, with AdamW and clipping. Loading and saving are not timed.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch
import yaml
from transformers import AutoModelForCausalLM

import peer
from product import BINARY, saves_by_default


def flashover(job_file: Path, folder: Path, *flags: str) -> None:
    command = [BINARY, "train", str(job_file), "--device", "cpu", "--log_level", "warning"]
    command += ["--save_final_model", "false"] if saves_by_default() else []
    subprocess.run([*command, "--output_dir", str(folder), "--save_model_dir", "null", *flags], check=True)


def transformers_run(job: dict[str, Any], rows: list[peer.Row], experts: str) -> tuple[float, float]:
    """The seconds of all steps, and the first step's loss."""
    model = AutoModelForCausalLM.from_pretrained(
        job["model_name_or_path"], dtype=torch.float32, experts_implementation=experts
    ).train()
    if "trainable_layers" in job:
        first, last = map(int, job["trainable_layers"].split("-"))
        model.requires_grad_(False).model.layers[first : last + 1].requires_grad_(True)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=float(job["learning_rate"]), weight_decay=0.0, fused=True)
    size, losses, started = job["per_device_train_batch_size"], [], time.perf_counter()
    for start in list(range(0, len(rows), size)) * job["num_train_epochs"]:
        batch = rows[start : start + size]
        loss = peer.padded_loss(model, batch) / peer.count_targets(batch)
        loss.backward()
        peer.update(optimizer, weights, weights)
        losses.append(loss.item())
    return time.perf_counter() - started, losses[0]


def main(job_file: Path) -> None:
    peer.DEVICE = "cpu"
    job = yaml.safe_load(job_file.read_text())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flashover(job_file, folder, "--do_dataprocessing_only")
        rows = pyarrow.parquet.read_table(folder / "train_dataset").to_pylist()
        flashover(job_file, folder, "--train_sampling_strategy", "sequential")
        history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    print(f"Flashover: {history[-1]['train_runtime']:.1f} s, first loss {history[0]['loss']:.4f}", flush=True)
    seconds, loss = transformers_run(job, rows, "grouped_mm" if "expert_imbalance" in history[0] else "eager")
    print(f"transformers: {seconds:.1f} s, first loss {loss:.4f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
