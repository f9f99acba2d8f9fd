"""Train a small GraniteMoe from random weights with Flashover and PyTorch: python curve.py DIR DATA.jsonl [fp8]

DATA is pretokenized for Granite's vocabulary. PyTorch keeps fp32 master weights. Exits 1 if the loss curves part.
With `fp8`, it compares Flashover's held-out loss after training with and without FP8, on the rows that follow.
Rounding alone moves that by about 1% from run to run, so it takes the mean over several seeds.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import peer
import product
from shapes import GRANITE
from workload import write_model

SHAPE = dict(
    GRANITE,
    hidden_size=256,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=8,
    num_experts_per_tok=2,
    intermediate_size=256,
    logits_scaling=1.0,
)
STEPS, EXAMPLES, LEARNING_RATE = 300, 8, 1e-3
WINDOW, TOLERANCE = 25, 0.01
HELD_OUT_ROWS, SEEDS = 200, 4


def pytorch_losses(folder: Path, rows: list[peer.Row]) -> list[float]:
    model = peer.load(folder, "grouped")
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, lr=LEARNING_RATE, weight_decay=0.0)
    losses = []
    for step in range(STEPS):
        batch = rows[step * EXAMPLES : (step + 1) * EXAMPLES]
        loss = peer.padded_loss(model, batch) / peer.count_targets(batch)
        loss.backward()
        peer.update(optimizer, weights, masters)
        losses.append(loss.item())
    return losses


def held_out_loss(folder: Path, data: Path, held_out: Path, seed: int, fp8: bool) -> float:
    with tempfile.TemporaryDirectory() as saved:
        keys: dict[str, Any] = dict(max_steps=STEPS, learning_rate=LEARNING_RATE, seed=seed, fp8=fp8)
        product.train(folder, data, EXAMPLES, save_model_dir=saved, **keys)
        scoring = [product.BINARY, "eval", "--model_name_or_path", saved, "--validation_data_path", str(held_out)]
        return float(json.loads(subprocess.check_output(scoring))["eval_loss"])


def compare_fp8(folder: Path, data: Path) -> None:
    held_out, means = folder / "held_out.jsonl", []
    held_out.write_text("".join(data.read_text().splitlines(keepends=True)[STEPS * EXAMPLES :][:HELD_OUT_ROWS]))
    for name, fp8 in (("bf16", False), ("FP8", True)):
        losses = [held_out_loss(folder, data, held_out, seed, fp8) for seed in range(SEEDS)]
        means.append(statistics.mean(losses))
        print(f"{name}: the held-out loss is {means[-1]:.4f}, from {min(losses):.4f} to {max(losses):.4f}", flush=True)
    sys.exit(not abs(means[1] / means[0] - 1) <= TOLERANCE)


def compare_pytorch(folder: Path, data: Path) -> None:
    ours = product.train(folder, data, EXAMPLES, max_steps=STEPS, learning_rate=LEARNING_RATE).losses()
    theirs, parted = pytorch_losses(folder, peer.read_rows(data)), False
    for start in range(0, STEPS, WINDOW):
        our_mean, their_mean = (statistics.mean(losses[start : start + WINDOW]) for losses in (ours, theirs))
        print(f"steps {start + 1}-{start + WINDOW}: Flashover {our_mean:.4f}, PyTorch {their_mean:.4f}")
        parted |= not abs(our_mean / their_mean - 1) <= TOLERANCE
    sys.exit(parted)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    write_model(Path(sys.argv[1]), SHAPE)
    (compare_fp8 if "fp8" in sys.argv[3:] else compare_pytorch)(Path(sys.argv[1]), Path(sys.argv[2]))
