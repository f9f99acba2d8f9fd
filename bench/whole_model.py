"""Write a model of Qwen3-30B-A3B's shape in which one layer's random weights serve all 48: python whole_model.py DIR

PyTorch's own format stores a tensor once however many names it has, so the files take 6 GiB in place of 57.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shapes import SHAPES, WHOLE_EXAMPLES, WHOLE_STEPS
from workload import configure, random_model, write_data

# The reader refuses a file whose tensors are over 16 times its size.
LAYERS, LAYERS_IN_A_FILE = 48, 12


def write_repeated(folder: Path, shape: dict[str, Any], layers: int) -> None:
    one = random_model(shape | {"num_hidden_layers": 1})
    tensors = {name: tensor.cpu() for name, tensor in one.state_dict().items()}
    own = {name: tensors.pop(name) for name in list(tensors) if "layers.0." in name}
    shards = {"others.bin": tensors}
    for layer in range(layers):
        shard = shards.setdefault(f"layers-{layer // LAYERS_IN_A_FILE}.bin", {})
        shard |= {name.replace("layers.0.", f"layers.{layer}."): tensor for name, tensor in own.items()}
    configure(shape | {"num_hidden_layers": layers, "architectures": [type(one).__name__]}).save_pretrained(folder)
    for file, shard in shards.items():
        torch.save(shard, folder / file)
    files = {name: file for file, shard in shards.items() for name in shard}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main(root: Path) -> None:
    shape = SHAPES["qwen3-moe-4-layers"]
    write_repeated(root / "model", shape, LAYERS)
    write_data(root / "long.jsonl", np.full(WHOLE_EXAMPLES * WHOLE_STEPS, 4096), 0.0, shape["vocab_size"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
