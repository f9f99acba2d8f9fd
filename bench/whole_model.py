"""Write a model of Qwen3-30B-A3B's shape in which one layer's random weights serve all 48: python whole_model.py DIR

PyTorch's own format stores a tensor once however many names it has, so the file takes 2.3 GiB in place of 57.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shapes import SHAPES, WHOLE_EXAMPLES, WHOLE_STEPS
from workload import configure, random_model, write_data

LAYERS = 48


def write_repeated(folder: Path, shape: dict[str, Any], layers: int) -> None:
    one = random_model(shape | {"num_hidden_layers": 1})
    tensors = {name: tensor.cpu() for name, tensor in one.state_dict().items()}
    repeated = {
        name.replace("layers.0.", f"layers.{layer}."): tensor
        for layer in range(layers)
        for name, tensor in tensors.items()
    }
    configure(shape | {"num_hidden_layers": layers, "architectures": [type(one).__name__]}).save_pretrained(folder)
    torch.save(repeated, folder / "pytorch_model.bin")


def main(root: Path) -> None:
    shape = SHAPES["qwen3-moe-4-layers"]
    write_repeated(root / "model", shape, LAYERS)
    write_data(root / "long.jsonl", np.full(WHOLE_EXAMPLES * WHOLE_STEPS, 4096), 0.0, shape["vocab_size"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
