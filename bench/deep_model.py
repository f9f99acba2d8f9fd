"""Write a model of Qwen3-30B-A3B's shape without its 57 GiB: python deep_model.py DIR

One layer's weights are real. Every other layer's file has the same attention, norms and router, and a hole in place of
the experts, which reads as zeros. That changes nothing about memory.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save, save_file

from shapes import SHAPES
from workload import write_data, write_model

LAYERS, ROWS = 48, 8
DTYPES = {torch.bfloat16: "BF16", torch.uint8: "U8"}


def write_layer(path: Path, real: bytes, holes: dict[str, torch.Tensor], layer: int) -> None:
    length = int.from_bytes(real[:8], "little")
    header, end = json.loads(real[8 : 8 + length]), len(real) - 8 - length
    for name, tensor in holes.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).replace("layers.0.", f"layers.{layer}.").encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + real[8 + length :])
        file.truncate(8 + len(text) + end)


def write_layers(folder: Path, tensors: dict[str, torch.Tensor], layers: int, is_hole: Callable[[str], bool]) -> None:
    """`tensors` are those of a model with one layer."""
    save_file(tensors, folder / "layer-0.safetensors")
    own = {name: tensor for name, tensor in tensors.items() if "layers.0." in name}
    holes = {name: tensor for name, tensor in own.items() if is_hole(name)}
    real = save({name: tensor for name, tensor in own.items() if name not in holes})
    files = dict.fromkeys(tensors, "layer-0.safetensors")
    for layer in range(1, layers):
        write_layer(folder / f"layer-{layer}.safetensors", real, holes, layer)
        files |= {name.replace("layers.0.", f"layers.{layer}."): f"layer-{layer}.safetensors" for name in own}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def main(root: Path) -> None:
    folder, shape = root / "model", SHAPES["qwen3-moe-4-layers"]
    write_model(folder, shape | {"num_hidden_layers": 1})
    write_layers(folder, load_file(folder / "model.safetensors"), LAYERS, lambda name: ".experts." in name)
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    write_data(root / "long.jsonl", np.full(ROWS, 4096), 0.0, shape["vocab_size"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
