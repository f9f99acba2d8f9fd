"""Write a model of gpt-oss-20b's whole shape, in its published MXFP4 form: python mxfp4_model.py DIR

As in deep_model.py, only the first layer's experts are real, and the others' are holes in their files.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deep_model import ROWS, write_layers
from shapes import NEWER, SHAPES
from workload import configure, random_model, write_data

LAYERS, TOKENS = 24, 2048
QUANTIZATION = dict(
    quant_method="mxfp4",
    modules_to_not_convert=["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"],
)


def main(root: Path, shape: dict[str, Any]) -> None:
    folder, tensors = root / "model", random_model(shape | {"num_hidden_layers": 1}).state_dict()
    for name in ("model.layers.0.mlp.experts.gate_up_proj", "model.layers.0.mlp.experts.down_proj"):
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        # Around 2^-7, which gives the weights their usual deviation of 0.02.
        tensors[f"{name}_scales"] = torch.randint(119, 122, groups, dtype=torch.uint8)
    whole = dict(num_hidden_layers=LAYERS, quantization_config=QUANTIZATION, architectures=["GptOssForCausalLM"])
    configure(shape | whole | {"dtype": "bfloat16"}).save_pretrained(folder)
    write_layers(folder, tensors, LAYERS, lambda name: name.endswith(("_blocks", "_scales")))
    write_data(root / "long.jsonl", np.full(ROWS, TOKENS), 0.0, shape["vocab_size"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), SHAPES[NEWER[0]])
