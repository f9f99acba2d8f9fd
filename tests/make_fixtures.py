"""Write tests/fixtures by running transformers and PyTorch's AdamW: python tests/make_fixtures.py [NAME ...]

rows.jsonl    ragged pretokenized examples, which every model trains on in order
job.json      the training job, in Flashover's keys
rope.json     rotary frequencies for full-size configurations
bf16_errors.json  for each model, the largest relative error of transformers' own gradients in bf16
NAME/model    a tiny model with random weights
NAME/stacked  the same in transformers 5's other layout, with its experts stacked or not (some models)
NAME/gradients.safetensors  the first step's raw gradients
NAME/trained.safetensors    the weights after the last step
NAME/expected.json          each step's loss and gradient norm, the job's batch keys, and a greedy continuation
"""

import copy
import json
import math
import random
import re
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, get_scheduler
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

Json = dict[str, Any]

FIXTURES = Path(__file__).parent / "fixtures"
VOCABULARY = 67
ROWS_PER_STEP = 4
JOB: Json = {
    "max_steps": 5,
    "learning_rate": 0.003,
    "lr_scheduler_type": "linear",
    "warmup_steps": 2,
    "weight_decay": 0.5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "max_grad_norm": 1.0,
    "train_sampling_strategy": "sequential",
}
PROMPT, NEW_TOKENS = [5, 17, 3, 42, 9], 12
# Two correct implementations may break a closer contest differently, between experts or between next tokens.
MIN_MARGIN = 2e-4
UNTRAINED = re.compile(r"^mtp\.|\.visual\.|correction_bias$|expert_bias$")

SHAPE: Json = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": None,
}
GRANITE: Json = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.25,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
}
EXPERTS: Json = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 8}
QWEN_EXPERTS: Json = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
BALANCE: Json = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
GPT_NEOX: Json = {"num_attention_heads": 2, "num_key_value_heads": 2}
WINDOW: Json = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
LINEAR: Json = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
YARN: Json = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3: Json = YARN | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}
# A scan's first output can be close to zero, and with the usual epsilon its norm then magnifies every rounding.
SCAN_EPSILON = 0.01
DELTA_NET: Json = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rms_norm_eps": SCAN_EPSILON,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
}
MULTIMODAL_ROPE: Json = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
QWEN3_5: Json = DELTA_NET | {
    "rope_parameters": MULTIMODAL_ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
QWEN_SHARED: Json = QWEN_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
TOWER: Json = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
}
GRANITE_HYBRID: Json = GRANITE | {
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "shared_intermediate_size": 16,
    "rms_norm_eps": SCAN_EPSILON,
    "mamba_n_heads": 4,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}
NEMOTRON: Json = {
    "head_dim": 8,
    "layer_norm_epsilon": SCAN_EPSILON,
    "mamba_num_heads": 4,
    "mamba_head_dim": 8,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "pad_token_id": 0,
}
NEMOTRON_EXPERTS: Json = {
    "hybrid_override_pattern": "ME*E",
    "n_routed_experts": 6,
    "moe_intermediate_size": 8,
    "moe_shared_expert_intermediate_size": 16,
    "moe_latent_size": 16,
    "routed_scaling_factor": 2.5,
}
LFM2: Json = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "pad_token_id": 0}


@dataclass
class Variant:
    model_type: str
    config: Json
    dtype: torch.dtype = torch.bfloat16
    micro_batches: int = 1
    stacked_too: bool = False
    with_uncertainty: bool = False
    shard_size: str = "1GB"
    # transformers lets a recurrent layer's state cross from one packed row to the next, so each row runs alone.
    is_recurrent: bool = False

    @property
    def is_multimodal(self) -> bool:
        return self.model_type in ("qwen3_5", "qwen3_5_moe")

    @property
    def is_converted(self) -> bool:
        """Whether it is published in another layout than transformers 5 has in memory."""
        return not self.model_type.startswith("qwen3_5")


def hybrid(model_type: str, config: Json, stacked_too: bool = False) -> Variant:
    return Variant(model_type, config, stacked_too=stacked_too, is_recurrent=True)


VARIANTS = {
    "llama": Variant("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3}, shard_size="10KB"),
    "llama_biased": Variant(
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4, "rope_parameters": LINEAR},
        dtype=torch.float32,
    ),
    "mistral": Variant("mistral", {"sliding_window": 5, "head_dim": 6, "num_key_value_heads": 1}, dtype=torch.float16),
    "mixtral": Variant("mixtral", EXPERTS | {"sliding_window": 7}, stacked_too=True),
    "mixtral_balanced": Variant("mixtral", EXPERTS | BALANCE),
    "granite": Variant("granite", GRANITE),
    "granite_moe": Variant(
        "granitemoe", GRANITE | EXPERTS | {"num_hidden_layers": 3}, stacked_too=True, with_uncertainty=True
    ),
    "granite_moe_shared": Variant("granitemoeshared", GRANITE | EXPERTS | {"shared_intermediate_size": 12}),
    "qwen2": Variant("qwen2", WINDOW | {"rope_parameters": YARN}),
    "qwen3": Variant("qwen3", {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen2_moe": Variant("qwen2_moe", QWEN_EXPERTS | WINDOW | {"shared_expert_intermediate_size": 12}),
    "qwen3_moe": Variant(
        "qwen3_moe",
        QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 12, "mlp_only_layers": [0]},
        stacked_too=True,
    ),
    "qwen3_moe_balanced": Variant(
        "qwen3_moe", QWEN_EXPERTS | BALANCE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}, micro_batches=2
    ),
    "olmoe": Variant("olmoe", {"num_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 8, "pad_token_id": 1}),
    "gpt_neox": Variant("gpt_neox", GPT_NEOX | {"pad_token_id": 1}, dtype=torch.float16),
    "gpt_neox_sequential": Variant(
        "gpt_neox",
        GPT_NEOX
        | {
            "use_parallel_residual": False,
            "hidden_act": "gelu_fast",
            "layer_norm_eps": 0.01,
            "rope_parameters": LINEAR | {"partial_rotary_factor": 0.75},
        },
    ),
    "qwen3_5": hybrid("qwen3_5", QWEN3_5 | {"tie_word_embeddings": True}),
    "qwen3_5_text": hybrid("qwen3_5_text", QWEN3_5 | {"linear_num_key_heads": 4, "attention_bias": True}),
    "qwen3_5_moe": hybrid("qwen3_5_moe", QWEN3_5 | QWEN_SHARED),
    "qwen3_5_moe_text": hybrid("qwen3_5_moe_text", QWEN3_5 | QWEN_SHARED, stacked_too=True),
    "qwen3_next_moe": hybrid("qwen3_next", DELTA_NET | QWEN_SHARED | {"mlp_only_layers": [1]}),
    "granite_hybrid": hybrid(
        "granitemoehybrid",
        GRANITE_HYBRID
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2, "mamba_proj_bias": True},
    ),
    "granite_hybrid_moe": hybrid("granitemoehybrid", GRANITE_HYBRID | EXPERTS),
    "nemotron_h": hybrid("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*M", "use_conv_bias": False}),
    "nemotron_h_moe": hybrid("nemotron_h", NEMOTRON | NEMOTRON_EXPERTS, stacked_too=True),
    "lfm2": hybrid("lfm2", LFM2 | {"conv_bias": True, "intermediate_size": 30, "block_multiple_of": 8}),
    "lfm2_moe": hybrid("lfm2_moe", LFM2 | QWEN_EXPERTS | {"num_experts": 4, "num_dense_layers": 1}, stacked_too=True),
}

FULL_SIZE_ROPES: list[Json] = [
    {"rope_theta": 1500000.0},
    {"rope_theta": 10000.0, "rope_scaling": {"type": "linear", "factor": 4.0}},
    {
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}},
    {
        "rope_theta": 150000.0,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 16.0,
            "beta_slow": 2.0,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
            "truncate": False,
        },
    },
]


class CloseContest(Exception):
    """Rounding could change which expert or token wins."""


def check_margin(scores: torch.Tensor, winners: int) -> None:
    top = scores.detach().topk(winners + 1).values
    if (top[..., -2] - top[..., -1]).min() < MIN_MARGIN:
        raise CloseContest


def make_rows() -> list[Json]:
    rng = random.Random(0)
    rows = []
    for index in range(ROWS_PER_STEP * JOB["max_steps"]):
        length = [37, 2, 11, 20][index] if index < ROWS_PER_STEP else rng.randint(3, 30)
        # Small ids repeat often, the padding ids 0 and 1 among them.
        ids = [rng.randrange(rng.choice([4, VOCABULARY])) for _ in range(length)]
        prompt = rng.randrange(length // 2 + 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def make_model(variant: Variant, seed: int) -> Any:
    """Fresh weights are so small that attention is uniform and routing a toss-up; these keep activations near 1."""
    settings = copy.deepcopy(SHAPE | variant.config)
    if variant.is_multimodal:
        tied = settings.get("tie_word_embeddings", False)
        settings = {"text_config": settings, "vision_config": dict(TOWER), "tie_word_embeddings": tied}
    config = AutoConfig.for_model(variant.model_type, **settings)
    auto = AutoModelForImageTextToText if variant.is_multimodal else AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", experts_implementation="eager")
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.ndim == 1:
            # Some norms add the one themselves, and start from zeros.
            value = 0.3 * noise + (0 if name.endswith(("bias", "A_log")) or not parameter.any() else 1)
        else:
            value = 1.5 * noise / parameter.shape[-1] ** 0.5
        parameter.data.copy_(value.to(variant.dtype))
    for name, buffer in model.named_buffers():
        if name.endswith("bias"):
            buffer.copy_(0.1 * torch.randn_like(buffer))
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_pre_hook(check_router)
    return unfloor_steps(model)


def unfloor_steps(model: Any) -> Any:
    """transformers floors Nemotron's step at time_step_min, which the published models do not."""
    for module in model.modules():
        if type(module).__name__ == "NemotronHMamba2Mixer":
            module.time_step_limit = (0.0, math.inf)
    return model


def check_router(router: Any, inputs: tuple[Any, ...]) -> None:
    scores = inputs[0] @ router.weight.T
    bias = getattr(router, "e_score_correction_bias", inputs[1] if len(inputs) > 1 else None)
    check_margin(scores if bias is None else scores.sigmoid() + bias, router.top_k)


def save_model(model: Any, variant: Variant, folder: Path, dtype: torch.dtype, other_layout: bool = False) -> None:
    """As it is published: a router's bias stays float32, and Qwen3.5 has layers that transformers does not load."""
    stored = copy.deepcopy(model)
    for parameter in stored.parameters():
        parameter.data = parameter.data.to(dtype)
    original = variant.is_converted != other_layout
    stored.save_pretrained(folder, max_shard_size=variant.shard_size, save_original_format=original)
    if variant.is_multimodal:
        tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.arange(6.0).view(2, 3).to(dtype)}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def pad(rows: list[Json]) -> dict[str, torch.Tensor]:
    def column(values: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in values], True, filler)

    return {
        "input_ids": column([row["input_ids"] for row in rows], 0),
        "labels": column([row["labels"] for row in rows], -100),
        "attention_mask": column([[1] * len(row["labels"]) for row in rows], 0),
    }


def backward(model: Any, rows: list[Json], micro_batches: int) -> Json:
    """Accumulate one step's gradients. The balance loss is averaged over micro-batches, where Trainer sums it."""
    targets = sum(label != -100 for row in rows for label in row["labels"][1:])
    size = len(rows) // micro_batches
    total, balance_losses = 0.0, []
    for start in range(0, len(rows), size):
        output = model(**pad(rows[start : start + size]), num_items_in_batch=targets, use_cache=False)
        loss = output.loss
        if getattr(output, "aux_loss", None) is not None:
            loss = loss - model.config.router_aux_loss_coef * output.aux_loss * (1 - 1 / micro_batches)
            balance_losses.append(output.aux_loss.item())
        loss.backward()
        total += loss.item()
    return {"loss": total, "targets": targets, "balance_losses": balance_losses}


def save_tensors(model: Any, variant: Variant, path: Path, gradients: bool) -> None:
    """Go through save_pretrained, so that the names and layouts are transformers' own."""
    twin = copy.deepcopy(model)
    if gradients:
        for target, source in zip(twin.parameters(), model.parameters(), strict=True):
            target.data.copy_(source.data if source.grad is None else source.grad)
    with tempfile.TemporaryDirectory() as folder:
        save_model(twin, replace(variant, shard_size="1GB"), Path(folder), torch.float32)
        tensors = load_file(Path(folder) / "model.safetensors")
        kept = {name: tensor for name, tensor in tensors.items() if not (gradients and UNTRAINED.search(name))}
        save_file(kept, path, {"format": "pt"})


def train(model: Any, rows: list[Json], variant: Variant, folder: Path) -> list[Json]:
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)  # type: ignore[arg-type]
    groups = [
        {"params": [parameter], "weight_decay": JOB["weight_decay"] * (name in decayed)}
        for name, parameter in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(
        groups, JOB["learning_rate"], (JOB["adam_beta1"], JOB["adam_beta2"]), JOB["adam_epsilon"]
    )
    schedule = get_scheduler(JOB["lr_scheduler_type"], optimizer, JOB["warmup_steps"], JOB["max_steps"])
    steps: list[Json] = []
    for start in range(0, len(rows), ROWS_PER_STEP):
        micro_batches = ROWS_PER_STEP if variant.is_recurrent else variant.micro_batches
        step = backward(model, rows[start : start + ROWS_PER_STEP], micro_batches)
        if not steps:
            save_tensors(model, variant, folder / "gradients.safetensors", gradients=True)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), JOB["max_grad_norm"])
        steps.append(step | {"grad_norm": norm.item(), "learning_rate": schedule.get_last_lr()[0]})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    save_tensors(model, variant, folder / "trained.safetensors", gradients=False)
    return steps


@torch.no_grad()
def continue_greedily(model: Any) -> list[int]:
    ids = list(PROMPT)
    for _ in range(NEW_TOKENS):
        logits = model(torch.tensor([ids]), use_cache=False).logits[0, -1]
        check_margin(logits, 1)
        ids.append(int(logits.argmax()))
    return ids[len(PROMPT) :]


@torch.no_grad()
def uncertainty(model: Any, rows: list[Json]) -> Json:
    """Online mixing's three entropy rewards, as means over the rows."""
    uniform, scores = math.log(VOCABULARY), []
    for row in rows:
        logs = model(torch.tensor([row["input_ids"]]), use_cache=False).logits[0, :-1].log_softmax(-1)
        entropy = -(logs.exp() * logs).sum(-1)
        varentropy = (logs.exp() * logs**2).sum(-1) - entropy**2
        scores.append([entropy.mean() / uniform, varentropy.mean() / uniform**2, entropy[-1] / uniform])
    mean, spread, last = torch.tensor(scores).mean(0).tolist()
    return {"entropy": mean, "entropy3_varent1": 0.75 * mean + 0.25 * spread, "entropy_last_token": last}


def write_variant(folder: Path, variant: Variant, rows: list[Json], seed: int) -> None:
    model = make_model(variant, seed)
    save_model(model, variant, folder / "model", variant.dtype)
    if variant.stacked_too:
        save_model(model, variant, folder / "stacked", variant.dtype, other_layout=True)
    expected = {
        "parameter_count": sum(it.numel() for name, it in model.named_parameters() if not UNTRAINED.search(name)),
        "per_device_train_batch_size": ROWS_PER_STEP // variant.micro_batches,
        "gradient_accumulation_steps": variant.micro_batches,
        "prompt": PROMPT,
        "continuation": continue_greedily(model),
        **({"uncertainty": uncertainty(model, rows)} if variant.with_uncertainty else {}),
        "steps": train(model, rows, variant, folder),
    }
    write_json(folder / "expected.json", expected)


def bf16_error(name: str, rows: list[Json]) -> float:
    variant, gradients = VARIANTS[name], []
    auto = AutoModelForImageTextToText if variant.is_multimodal else AutoModelForCausalLM
    for dtype in (torch.float32, torch.bfloat16):
        model = auto.from_pretrained(FIXTURES / name / "model", dtype=dtype, experts_implementation="eager")
        backward(unfloor_steps(model), rows, ROWS_PER_STEP if variant.is_recurrent else variant.micro_batches)
        gradients.append([it.grad.float() for it in model.parameters() if it.grad is not None])
    return round(max(float((low - exact).norm() / exact.norm()) for exact, low in zip(*gradients, strict=True)), 3)


def describe_rope(rope: Json) -> Json:
    shape = SHAPE | {"head_dim": 128, "max_position_embeddings": 131072}
    config = AutoConfig.for_model("llama", **shape, **copy.deepcopy(rope))
    rotary = LlamaRotaryEmbedding(config)
    return {
        "transformers_4": shape | {"model_type": "llama"} | rope,
        "transformers_5": config.to_diff_dict(),
        "frequencies": rotary.inv_freq.tolist(),
        "amplitude": rotary.attention_scaling,
    }


def write_json(path: Path, value: Json | list[Json]) -> None:
    path.write_text(json.dumps(value) + "\n")


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    FIXTURES.mkdir(exist_ok=True)
    rows = make_rows()
    (FIXTURES / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_json(FIXTURES / "job.json", JOB)
    write_json(FIXTURES / "rope.json", [describe_rope(rope) for rope in FULL_SIZE_ROPES])
    for name in names:
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        for seed in range(100):
            try:
                write_variant(FIXTURES / name, VARIANTS[name], rows, seed)
                break
            except CloseContest:
                continue
        else:
            raise SystemExit(f"{name}: every seed has a close contest")
        print(f"{name}: seed {seed}")
    write_json(FIXTURES / "bf16_errors.json", {name: bf16_error(name, rows[:ROWS_PER_STEP]) for name in VARIANTS})


if __name__ == "__main__":
    main(sys.argv[1:] or list(VARIANTS))
