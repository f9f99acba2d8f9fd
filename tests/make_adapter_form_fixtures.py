"""Write tests/adapter_forms, the less usual forms of an adapter: python tests/make_adapter_form_fixtures.py

NAME/              an adapter as PEFT saves it, or as it did with transformers 4
NAME.safetensors   the raw gradients of those that adapt the embedding and the head
expected.json      for each, its base model and PEFT's loss on the first step's rows; and that loss for the adapter
                   `experts` of tests/adapters after each of some edits to its config
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from make_adapter_fixtures import FOLDER as ADAPTERS
from make_adapter_fixtures import load_base
from make_fixtures import FIXTURES, ROWS_PER_STEP, Json, backward, make_rows, write_json

FOLDER = Path(__file__).parent / "adapter_forms"
TOKENS = ["embed_tokens", "lm_head"]
GROWN_VOCABULARY = 70
# The base model, and PEFT's keys. Those named "grown" have new tokens.
SAVED: dict[str, tuple[str, Json]] = {
    "grown": ("qwen3_moe", {"target_modules": ["q_proj"], "modules_to_save": TOKENS}),
    "grown_embedding": ("llama", {"target_modules": ["q_proj"], "modules_to_save": TOKENS[:1]}),
    "grown_factors": ("llama", {"target_modules": TOKENS[:1]}),
    "token_factors": ("llama", {"target_modules": ["q_proj", *TOKENS]}),
    "tied_token_factors": ("llama", {"target_modules": TOKENS, "ensure_weight_tying": True}),
    "head_factors": ("gpt_neox", {"target_modules": ["lm_head"]}),
    "bare_weights": (
        "llama",
        {
            "target_modules": [],
            "target_parameters": ["q_proj.weight", "v_proj.weight"],
            "alpha_pattern": {"q_proj.weight": 11, "v_proj": 17},
        },
    ),
}
# The base model, and the modules of transformers 4 that have factors.
EACH_EXPERT = {
    "each_expert": ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"]),
    "each_qwen_expert": ("qwen3_moe", ["gate_proj", "up_proj", "down_proj"]),
}
EDITS: list[Json] = [
    {"target_modules": ["q_proj"]},
    {"target_modules": r"(?!.*\.1\.).*\.[qk]_proj"},
    {"target_parameters": ["gate.weight"]},
    {"exclude_modules": ["layers.0.self_attn.v_proj", "o_proj"]},
    {"layers_to_transform": 0},
    {"layers_to_transform": [1], "layers_pattern": "layers"},
    {"alpha_pattern": {"down_proj": 7, "gate": 9}},
    {"use_rslora": True},
]


def loss_of(model: Any, rows: list[Json] | None = None) -> float:
    model.enable_input_require_grads()
    loss: float = backward(model, rows or make_rows()[:ROWS_PER_STEP], 1)["loss"]
    return loss


def base_for(name: str, base: str) -> Any:
    model = load_base(FIXTURES / base / "model")
    if name.startswith("grown"):
        model.resize_token_embeddings(GROWN_VOCABULARY, mean_resizing=False)
    return model


def write_saved(name: str, base: str, keys: Json) -> None:
    model = get_peft_model(base_for(name, base), LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **keys))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.peft_config["default"].base_model_name_or_path = "model"
    model.save_pretrained(FOLDER / name, save_embedding_layers=name != "bare_weights")
    (FOLDER / name / "README.md").unlink()
    if name == "token_factors":
        loss_of(model)
        gradients = {key: it.grad for key, it in model.named_parameters() if it.grad is not None}
        saved = get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
        save_file(saved, FOLDER / f"{name}.safetensors")


def write_each_expert(name: str, base: str, modules: list[str]) -> None:
    """transformers 4 has a module for each matrix of the published checkpoint."""
    tensors = {}
    for key, weight in sorted(load_file(FIXTURES / base / "model/model.safetensors").items()):
        module = key.removesuffix(".weight")
        if module.rpartition(".")[2] in modules:
            tensors[f"base_model.model.{module}.lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            tensors[f"base_model.model.{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    (FOLDER / name).mkdir()
    save_file(tensors, FOLDER / name / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "model", "r": 2}
    write_json(FOLDER / name / "adapter_config.json", config | {"lora_alpha": 3, "target_modules": modules})


def loss_after(edit: Json) -> float:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(ADAPTERS / "experts/adapter", folder, dirs_exist_ok=True)
        config = Path(folder) / "adapter_config.json"
        write_json(config, json.loads(config.read_text()) | edit)
        return loss_of(PeftModel.from_pretrained(load_base(FIXTURES / "mixtral/model"), folder))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name, (base, keys) in SAVED.items():
        write_saved(name, base, keys)
    for name, (base, modules) in EACH_EXPERT.items():
        write_each_expert(name, base, modules)
    forms = {
        name: {"base": base, "loss": loss_of(PeftModel.from_pretrained(base_for(name, base), FOLDER / name))}
        for name, (base, _) in [*SAVED.items(), *EACH_EXPERT.items()]
    }
    write_json(FOLDER / "expected.json", {"forms": forms, "edits": [[edit, loss_after(edit)] for edit in EDITS]})


if __name__ == "__main__":
    main()
