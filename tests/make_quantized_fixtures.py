"""Write tests/quantized: python tests/make_quantized_fixtures.py AUTO_GPTQ_FOLDER

The argument is the unpacked wheel of auto-gptq 0.7.1, of which one module is imported.

model                    a tiny Mixtral whose queries have more than one group of bitsandbytes' blocks
nf4, fp4.safetensors     its layer's matrices after bitsandbytes has quantized and restored them
gptq                     the same model packed by auto-gptq, with groups and activation order
gptq.safetensors         the matrices that auto-gptq computes with
expected.json            transformers' loss on the first step's rows with each of the three
"""

import importlib.util
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from fixture_variants import EXPERTS, Variant
from make_fixtures import ROWS_PER_STEP, backward, make_model, make_rows, write_json

FOLDER = Path(__file__).parent / "quantized"
GROUP_SIZE = 16
SHAPE = {"num_hidden_layers": 1, "intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 2}
VARIANT = Variant("mixtral", EXPERTS | SHAPE | {"num_attention_heads": 17, "head_dim": 32})


def is_packed(name: str, tensor: torch.Tensor) -> bool:
    return ".layers." in name and tensor.ndim == 2 and not name.endswith("gate.weight")


def through_bitsandbytes(weight: torch.Tensor, kind: str) -> torch.Tensor:
    # The blocks are the same in any shape, and its CPU kernel restores a row wrongly unless it is whole blocks.
    blocks = quantize_4bit(weight.reshape(-1, 64), quant_type=kind, compress_statistics=True)
    restored: torch.Tensor = dequantize_4bit(*blocks).reshape(weight.shape)
    return restored


def through_gptq(library: Any, weight: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    """The packed tensors, and the matrix that they stand for. Values are rounded to nearest."""
    outputs, inputs = weight.shape
    groups = (torch.randperm(inputs) // GROUP_SIZE).int()
    members = torch.stack([weight[:, groups == group] for group in range(inputs // GROUP_SIZE)], 1)
    scales = (members.abs().amax(-1) / 6).half().float()
    zeros = torch.randint(7, 10, scales.shape).float()
    linear = torch.nn.Linear(inputs, outputs, bias=False)
    linear.weight.data = weight
    packed = library.QuantLinear(4, GROUP_SIZE, inputs, outputs, False, weight_dtype=torch.float32)
    packed.pack(linear, scales, zeros, groups)
    tensors = {name: tensor.contiguous() for name, tensor in packed.state_dict().items()}
    return tensors | {"scales": packed.scales.half()}, packed(torch.eye(inputs)).T.contiguous()


def loss_with(weights: dict[str, torch.Tensor]) -> float:
    scratch = FOLDER / "scratch"
    shutil.copytree(FOLDER / "model", scratch)
    save_file(weights, scratch / "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32, experts_implementation="eager")
    loss: float = backward(model, make_rows()[:ROWS_PER_STEP], 1)["loss"]
    shutil.rmtree(scratch)
    return loss


def main(auto_gptq: Path) -> None:
    spec = importlib.util.spec_from_file_location("qlinear", auto_gptq / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    assert spec and spec.loader
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)

    shutil.rmtree(FOLDER, ignore_errors=True)
    make_model(VARIANT, 0).to(VARIANT.dtype).save_pretrained(FOLDER / "model")
    stored = load_file(FOLDER / "model/model.safetensors")
    matrices = {name: tensor.float() for name, tensor in stored.items() if is_packed(name, tensor)}
    restored = {kind: {n: through_bitsandbytes(it, kind) for n, it in matrices.items()} for kind in ["nf4", "fp4"]}

    restored["gptq"], packed = {}, {name: tensor for name, tensor in stored.items() if name not in matrices}
    for name, matrix in matrices.items():
        tensors, restored["gptq"][name] = through_gptq(library, matrix)
        packed |= {name.replace("weight", part): tensor for part, tensor in tensors.items()}
    (FOLDER / "gptq").mkdir()
    save_file(packed, FOLDER / "gptq/model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "desc_act": True, "sym": False}
    config = json.loads((FOLDER / "model/config.json").read_text())
    write_json(FOLDER / "gptq/config.json", config | {"quantization_config": settings})

    for kind, weights in restored.items():
        save_file(weights, FOLDER / f"{kind}.safetensors")
    write_json(FOLDER / "expected.json", {kind: loss_with(stored | weights) for kind, weights in restored.items()})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
