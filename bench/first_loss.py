"""Print transformers' loss for the first step of each data set, in float32: python first_loss.py DIR

In bf16 its own loss strays by more than the benchmark allows on the newer shapes, so it cannot be the reference.
"""

import json
import sys
from pathlib import Path

import torch

import peer
from shapes import EXAMPLES_PER_STEP


@torch.no_grad()
def main(root: Path) -> None:
    model, losses = peer.load_reference(root / "model", torch.float32), {}
    for data, examples in EXAMPLES_PER_STEP.items():
        rows = peer.read_rows(root / f"{data}.jsonl")[:examples]
        total = sum(float(peer.padded_loss(model, batch)) for batch in peer.small_batches(rows))
        losses[data] = round(total / peer.count_targets(rows), 4)
    print(json.dumps(losses))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
