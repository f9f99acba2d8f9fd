"""Check a trainer's first-step gradients against transformers': python gradients.py DIR DATA FILE [OPTIONS]

FILE holds a model's raw gradients as safetensors, under the checkpoint's tensor names. Exits 1 if any strays.
"""

import argparse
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
    labelled = peer.count_targets(rows)
    for batch in peer.small_batches(rows):
        (peer.padded_loss(model, batch) / labelled).backward()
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
    if not (got.any() or want.any()):
        # An expert that no token chose.
        return 1.0, 1.0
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DIR")
    parser.add_argument("data", choices=EXAMPLES_PER_STEP)
    parser.add_argument("dump", metavar="FILE")
    parser.add_argument("--examples", type=int, help="in the step, if not the benchmark's number")
    parser.add_argument("--float32", action="store_true", help="compare with transformers in float32, not bf16")
    arguments = parser.parse_args()
    examples = arguments.examples or EXAMPLES_PER_STEP[arguments.data]
    rows = peer.read_rows(arguments.root / f"{arguments.data}.jsonl")[:examples]
    theirs = reference(peer.load_reference(arguments.root / "model", torch.bfloat16), rows)
    if arguments.float32:
        exact = reference(peer.load_reference(arguments.root / "model", torch.float32), rows)
        # How far rounding alone moves a gradient, to read beside ours.
        print("transformers in bf16: ", end="")
        agree(theirs, exact, names_strays=False)
        theirs = exact
    sys.exit(not agree(load_file(arguments.dump), theirs))


if __name__ == "__main__":
    main()
