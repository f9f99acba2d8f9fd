"""Write a model of Qwen3-30B-A3B's shape without its 57 GiB: python deep_model.py DIR

One layer's weights are real. Every other layer's file has the same attention, norms and router, and a hole in place of
the experts, which reads as zeros. That changes nothing about memory.
"""

import json
import sys
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save, save_file

from shapes import SHAPES
from workload import write_data, write_model

LAYERS, ROWS = 48, 8


def write_layer(path: Path, real: bytes, experts: dict[str, list[int]], layer: int) -> None:
    length = int.from_bytes(real[:8], "little")
    header, end = json.loads(real[8 : 8 + length]), len(real) - 8 - length
    for name, shape in experts.items():
        start, end = end, end + 2 * shape[0] * shape[1]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).replace("layers.0.", f"layers.{layer}.").encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + real[8 + length :])
        file.truncate(8 + len(text) + end)


def main(root: Path) -> None:
    folder, shape = root / "model", SHAPES["qwen3-moe-4-layers"]
    write_model(folder, shape | {"num_hidden_layers": 1})
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors, folder / "layer-0.safetensors")
    (folder / "model.safetensors").unlink()
    own = {name: tensor for name, tensor in tensors.items() if "layers.0." in name}
    experts = {name: list(tensor.shape) for name, tensor in own.items() if ".experts." in name}
    real = save({name: tensor for name, tensor in own.items() if name not in experts})
    files = dict.fromkeys(tensors, "layer-0.safetensors")
    for layer in range(1, LAYERS):
        write_layer(folder / f"layer-{layer}.safetensors", real, experts, layer)
        files |= {name.replace("layers.0.", f"layers.{layer}."): f"layer-{layer}.safetensors" for name in own}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": LAYERS}))
    write_data(root / "long.jsonl", np.full(ROWS, 4096), 0.0, shape["vocab_size"])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
