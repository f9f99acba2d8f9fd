"""Check a trainer's first-step gradients against transformers': python gradients.py DIR DATA FILE

FILE holds a model's raw gradients as safetensors, under the checkpoint's tensor names. Exits 1 if any strays.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.core_model_loading import revert_weight_conversion

import peer
from shapes import EXAMPLES_PER_STEP

MIN_COSINE, MAX_NORM_ERROR = 0.99, 0.03


def reference(model: Any, rows: list[peer.Row]) -> dict[str, torch.Tensor]:
    model.gradient_checkpointing_enable()
    quarter, labelled = len(rows) // 4, peer.count_targets(rows)
    for at in range(0, len(rows), quarter):
        (peer.padded_loss(model, rows[at : at + quarter]) / labelled).backward()
    for parameter in model.parameters():
        parameter.data, parameter.grad = parameter.grad, None
    gradients: dict[str, torch.Tensor] = dict(model.named_parameters())
    # Qwen3.5 is published as transformers holds it. For the others, this is what saving does to names and layouts.
    if not model.config.model_type.startswith("qwen3_5"):
        gradients = revert_weight_conversion(model, gradients)
    return {name: gradient.detach() for name, gradient in gradients.items()}


def compare(got: torch.Tensor, want: torch.Tensor) -> tuple[float, float]:
    """Their cosine, and the ratio of their norms."""
    got, want = got.to(want.device).double().flatten(), want.double().flatten()
    return float(got @ want / (got.norm() * want.norm())), float(got.norm() / want.norm())


def agree(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor], names_strays: bool = True) -> bool:
    """Prints the tensors that stray, and a summary."""
    strays, worst_cosine, worst_norm_error = 0, 1.0, 0.0
    for name, want in theirs.items():
        cosine, ratio = compare(ours[name], want)
        worst_cosine, worst_norm_error = min(worst_cosine, cosine), max(worst_norm_error, abs(ratio - 1))
        if not (cosine >= MIN_COSINE and abs(ratio - 1) <= MAX_NORM_ERROR):
            if names_strays:
                print(f"{name}: cosine {cosine:.4f}, norm ratio {ratio:.3f}")
            strays += 1
    print(
        f"{len(theirs) - strays} of {len(theirs)} gradients agree;",
        f"lowest cosine {worst_cosine:.4f}, largest norm error {worst_norm_error:.1%}",
    )
    return strays == 0


if __name__ == "__main__":
    root, data = Path(sys.argv[1]), sys.argv[2]
    first_step = peer.read_rows(root / f"{data}.jsonl")[: EXAMPLES_PER_STEP[data]]
    sys.exit(not agree(load_file(sys.argv[3]), reference(peer.load(root / "model", "grouped"), first_step)))
