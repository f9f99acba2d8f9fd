"""Write tests/adapters by running PEFT on the fixtures: python tests/make_adapter_fixtures.py [NAME ...]

NAME/adapter                an adapter with random factors, as PEFT saves it
NAME/gradients.safetensors  its raw gradients on the first step's rows
NAME/merged.safetensors     the weights after PEFT's merge_and_unload (for the adapter on experts, and DoRA)
NAME/expected.json          the base model's name, the loss, and the Flashover keys that make the same adapter
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from fixture_variants import VARIANTS as BASES
from make_fixtures import FIXTURES, ROWS_PER_STEP, Json, backward, make_rows, save_tensors, unfloor_steps, write_json

FOLDER = Path(__file__).parent / "adapters"
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
# The base model, and the keys that PEFT and Flashover share.
VARIANTS: dict[str, tuple[str, Json]] = {
    "experts": (
        "mixtral",
        {
            "r": 2,
            "lora_alpha": 5,
            "target_modules": ATTENTION,
            "target_parameters": [*EXPERTS, "gate.weight"],
            "rank_pattern": {"k_proj": 3, "experts.down_proj": 5},
            "alpha_pattern": {"layers.1.self_attn.q_proj": 7, "experts.gate_up_proj": 3},
        },
    ),
    "one_stack": (
        "granite_moe",
        {"r": 3, "lora_alpha": 4, "use_rslora": True, "target_modules": ["v_proj"], "target_parameters": EXPERTS[1:]},
    ),
    "dora": (
        "llama_biased",
        {"r": 2, "lora_alpha": 4, "use_dora": True, "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj"]},
    ),
    "tied": ("llama", {"r": 4, "lora_alpha": 8, "target_modules": ["up_proj"], "modules_to_save": ["embed_tokens"]}),
    "untied": ("qwen3", {"r": 1, "lora_alpha": 1, "target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "all_linear": (
        "gpt_neox",
        {"r": 2, "lora_alpha": 4, "target_modules": "all-linear", "modules_to_save": ["final_layer_norm"]},
    ),
    "delta_net": (
        "qwen3_5_moe",
        {
            "r": 2,
            "lora_alpha": 4,
            "target_modules": ["q_proj", "in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj"],
            "target_parameters": EXPERTS,
        },
    ),
    # AutoModelForCausalLM leaves the vision tower out, and names the decoder otherwise.
    "text_only": ("qwen3_5", {"r": 2, "lora_alpha": 4, "target_modules": r"model\.layers\..*\.(in_proj_b|o_proj)"}),
    "mamba": (
        "nemotron_h_moe",
        {
            "r": 2,
            "lora_alpha": 4,
            "target_modules": ["in_proj", "fc1_latent_proj"],
            "target_parameters": ["experts.up_proj", "experts.down_proj"],
        },
    ),
    "gpt_oss": ("gpt_oss_moe", {"r": 2, "lora_alpha": 3, "target_modules": ATTENTION, "target_parameters": EXPERTS}),
    "latent": (
        "deepseek_v3_moe",
        {
            "r": 2,
            "lora_alpha": 4,
            "target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
        },
    ),
    "gemma4": (
        "gemma4_moe",
        {
            "r": 2,
            "lora_alpha": 4,
            "target_modules": [*ATTENTION, "gate_proj", "up_proj", "down_proj", "router.proj"],
            "target_parameters": EXPERTS,
        },
    ),
}


def load_base(folder: Path, text_only: bool = False) -> Any:
    config = (folder / "config.json").read_text() if (folder / "config.json").exists() else ""
    # transformers lists Mistral 4's decoder among the models with images, even without a tower.
    with_images = ("vision_config" in config and not text_only) or '"mistral4"' in config
    auto = AutoModelForImageTextToText if with_images else AutoModelForCausalLM
    options = dict(dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
    return unfloor_steps(auto.from_pretrained(folder, **options))


def write_variant(folder: Path, base: str, keys: Json) -> None:
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", ensure_weight_tying=folder.name == "tied", **keys)
    model = get_peft_model(load_base(FIXTURES / base / "model", folder.name == "text_only"), config)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.peft_config["default"].base_model_name_or_path = "model"
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "adapter/README.md").unlink()

    loss = backward(model, make_rows()[:ROWS_PER_STEP], 1)["loss"]
    gradients = {
        name: it if it.grad is None else it.grad for name, it in model.named_parameters(remove_duplicate=False)
    }
    saved = get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
    save_file({name: tensor.clone() for name, tensor in saved.items()}, folder / "gradients.safetensors")
    write_json(folder / "expected.json", {"base": base, "loss": loss, "keys": keys})
    if folder.name in ("experts", "dora"):
        model.zero_grad()
        save_tensors(model.merge_and_unload(), BASES[base], folder / "merged.safetensors", gradients=False)


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names:
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        write_variant(FOLDER / name, *VARIANTS[name])


if __name__ == "__main__":
    main(sys.argv[1:] or list(VARIANTS))
