"""Write tests/fixtures by running transformers and PyTorch's AdamW: python tests/make_fixtures.py [NAME ...]

rows.jsonl    ragged pretokenized examples, which every model trains on in order
job.json      the training job, in Flashover's keys
rope.json     rotary frequencies for full-size configurations
NAME/model    a tiny model with random weights
NAME/stacked  the same with its experts as transformers 5 holds them in memory (some models)
NAME/gradients.safetensors  the first step's raw gradients
NAME/trained.safetensors    the weights after the last step
NAME/expected.json          each step's loss and gradient norm, the job's batch keys, and a greedy continuation
"""

import copy
import json
import math
import random
import shutil
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, get_scheduler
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


@dataclass
class Variant:
    model_type: str
    config: Json
    dtype: torch.dtype = torch.bfloat16
    micro_batches: int = 1
    stacked_too: bool = False
    with_uncertainty: bool = False
    shard_size: str = "1GB"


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
    config = AutoConfig.for_model(variant.model_type, **copy.deepcopy(SHAPE | variant.config))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn_like(parameter)
        if parameter.ndim == 1:
            value = 0.3 * noise + (0 if name.endswith("bias") else 1)
        else:
            value = 1.5 * noise / parameter.shape[-1] ** 0.5
        parameter.data.copy_(value.to(variant.dtype))
    for module in model.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_pre_hook(lambda router, x: check_margin(x[0] @ router.weight.T, router.top_k))
    return model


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


def save_tensors(model: Any, path: Path, gradients: bool) -> None:
    """Go through save_pretrained, so that the names and layouts are transformers' own."""
    twin = copy.deepcopy(model)
    if gradients:
        for target, source in zip(twin.parameters(), model.parameters(), strict=True):
            target.data.copy_(source.grad)
    with tempfile.TemporaryDirectory() as folder:
        twin.save_pretrained(folder)
        shutil.copyfile(Path(folder) / "model.safetensors", path)


def train(model: Any, rows: list[Json], micro_batches: int, folder: Path) -> list[Json]:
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
        step = backward(model, rows[start : start + ROWS_PER_STEP], micro_batches)
        if not steps:
            save_tensors(model, folder / "gradients.safetensors", gradients=True)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), JOB["max_grad_norm"])
        steps.append(step | {"grad_norm": norm.item(), "learning_rate": schedule.get_last_lr()[0]})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    save_tensors(model, folder / "trained.safetensors", gradients=False)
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
    stored = copy.deepcopy(model).to(variant.dtype)
    stored.save_pretrained(folder / "model", max_shard_size=variant.shard_size)
    if variant.stacked_too:
        stored.save_pretrained(folder / "stacked", save_original_format=False)
    expected = {
        "parameter_count": model.num_parameters(),
        "per_device_train_batch_size": ROWS_PER_STEP // variant.micro_batches,
        "gradient_accumulation_steps": variant.micro_batches,
        "prompt": PROMPT,
        "continuation": continue_greedily(model),
        **({"uncertainty": uncertainty(model, rows)} if variant.with_uncertainty else {}),
        "steps": train(model, rows, variant.micro_batches, folder),
    }
    write_json(folder / "expected.json", expected)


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


if __name__ == "__main__":
    main(sys.argv[1:] or list(VARIANTS))
