"""Write tests/encoded by letting transformers dequantize tiny models: python tests/make_encoded_fixtures.py [NAME ...]

NAME/model  a model in MXFP4 or FP8, as its makers would publish it
NAME/dense  the same model as transformers dequantizes it, in float32
"""

import json
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from fixture_variants import GPT_OSS, Json, Variant
from fixture_variants import VARIANTS as BASES
from make_fixtures import make_model, save_model

Tensors = dict[str, torch.Tensor]

FOLDER = Path(__file__).parent / "encoded"
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
BLOCK = [4, 8]
# Its blocks are cut short on both sides, as this projection's last rows are in DeepSeek-V3. transformers infers the
# block size from the number of scales, so only a tensor that it does not load can have such blocks.
PREDICTION_WEIGHT, PREDICTION_SHAPE = "model.layers.2.self_attn.kv_a_proj_with_mqa.weight", [10, 20]


def encode_mxfp4(name: str, weight: torch.Tensor) -> Tensors:
    """Random codes, so that all sixteen occur, with scales that keep the weights near their usual size."""
    experts, inputs, outputs = weight.shape
    groups = (experts, outputs, inputs // 32)
    return {
        f"{name}_blocks": torch.randint(256, (*groups, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(121, 125, groups, dtype=torch.uint8),
    }


def spread(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Each weight's scale."""
    return scales.repeat_interleave(BLOCK[0], 0).repeat_interleave(BLOCK[1], 1)[: shape[0], : shape[1]]


def encode_fp8_blocks(name: str, weight: torch.Tensor) -> Tensors:
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / FP8_MAX
    return {name: (weight / spread(scales, weight.shape)).to(FP8), f"{name}_scale_inv": scales}


def encode_fp8_tensor(name: str, weight: torch.Tensor) -> Tensors:
    scale = (weight.abs().max() / FP8_MAX).bfloat16()
    return {
        name: (weight / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8),
        f"{name}_scale_inv": scale,
        name.removesuffix("weight") + "activation_scale": (0.01 + 0.1 * torch.rand(())).bfloat16(),
    }


@dataclass
class Encoding:
    variant: Variant
    encoded_names: str
    encode: Callable[[str, torch.Tensor], Tensors]
    quantization_config: Json
    has_prediction_layer: bool = False


ENCODINGS = {
    "mxfp4": Encoding(
        Variant(
            "gpt_oss", GPT_OSS | {"hidden_size": 64, "intermediate_size": 32, "head_dim": 8, "num_local_experts": 3}
        ),
        r"experts\.(gate_up|down)_proj$",
        encode_mxfp4,
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    ),
    "fp8": Encoding(
        BASES["deepseek_v3_moe"],
        r"(?<!eh)_proj(_with_mqa)?\.weight$",
        encode_fp8_blocks,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
        has_prediction_layer=True,
    ),
    "fp8_per_tensor": Encoding(
        BASES["ministral3"],
        r"^language_model\..*_proj\.weight$",
        encode_fp8_tensor,
        {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "dequantize": False,
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        },
    ),
}


def write_encoded(folder: Path, encoding: Encoding) -> None:
    variant = encoding.variant
    save_model(make_model(variant, 0), variant, folder, variant.dtype)
    weights = load_file(folder / "model.safetensors")
    if encoding.has_prediction_layer:
        weights[PREDICTION_WEIGHT] = torch.randn(PREDICTION_SHAPE)
    tensors: Tensors = {}
    for name, weight in weights.items():
        tensors |= encoding.encode(name, weight.float()) if re.search(encoding.encoded_names, name) else {name: weight}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": encoding.quantization_config}
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def write_dense(source: Path, folder: Path, encoding: Encoding) -> None:
    variant = encoding.variant
    config_class = Mxfp4Config if encoding.quantization_config["quant_method"] == "mxfp4" else FineGrainedFP8Config
    loaded = variant.auto_class.from_pretrained(
        source, dtype=torch.float32, quantization_config=config_class(dequantize=True)
    )
    # A fresh model, which has no quantization to remember when it is saved.
    model = make_model(variant, 1)
    model.load_state_dict(loaded.state_dict())
    save_model(model, variant, folder, torch.float32)
    if encoding.has_prediction_layer:
        encoded, tensors = (load_file(it / "model.safetensors") for it in (source, folder))
        codes = encoded[PREDICTION_WEIGHT].float()
        tensors[PREDICTION_WEIGHT] = codes * spread(encoded[f"{PREDICTION_WEIGHT}_scale_inv"], codes.shape)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name in names:
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        write_encoded(FOLDER / name / "model", ENCODINGS[name])
        write_dense(FOLDER / name / "model", FOLDER / name / "dense", ENCODINGS[name])


if __name__ == "__main__":
    main(sys.argv[1:] or list(ENCODINGS))
