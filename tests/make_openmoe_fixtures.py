"""Write tests/openmoe from the PyTorch reference: python tests/make_openmoe_fixtures.py

Each folder is laid out as those of make_fixtures.py. NAME/pickled has the same weights as PyTorch saves them.
"""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import get_scheduler

from make_fixtures import (
    JOB,
    NEW_TOKENS,
    PROMPT,
    ROWS_PER_STEP,
    SHAPE,
    CloseContest,
    Json,
    check_margin,
    make_rows,
    write_json,
)
from openmoe_reference import OpenMoe, shapes_of

FOLDER = Path(__file__).parent / "openmoe"
BATCH_SIZE = 2
CONFIG: Json = SHAPE | {
    "architectures": ["OpenMoeForCausalLM"],
    "model_type": "llama",
    "hidden_act": "swiglu",
    "hidden_size": 16,
    "intermediate_size": 8,
    "head_dim": 6,
    "num_attention_heads": 2,
    "num_hidden_layers": 4,
    "moe_layer_interval": 2,
    "num_experts": 4,
    "rms_norm_eps": 1e-6,
    "router_capacity_factor_train": 0.9,
    "router_capacity_factor_eval": 1.1,
    "router_min_capacity": 4,
    "router_aux_loss_factor": 0.3,
    "router_z_loss_factor": 0.05,
    "label_smoothing": 0.1,
    "z_loss_factor": 0.02,
}


def run(model: OpenMoe, rows: list[Json], capacity_factor: float | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits that predict a target, and the targets."""
    logits = model.logits([row["input_ids"] for row in rows], capacity_factor)
    for scores in model.router_logits:
        check_margin(scores, 1)
        check_margin(scores, model.config["router_topk"])
    targets = torch.tensor([label for row in rows for label in [*row["labels"][1:], -100]])
    return logits[targets != -100], targets[targets != -100]


def train(model: OpenMoe, rows: list[Json], folder: Path) -> list[Json]:
    weights = model.weights
    groups = [{"params": [it], "weight_decay": JOB["weight_decay"] * (it.ndim > 1)} for it in weights.values()]
    betas = (JOB["adam_beta1"], JOB["adam_beta2"])
    optimizer = torch.optim.AdamW(groups, JOB["learning_rate"], betas, JOB["adam_epsilon"])
    schedule = get_scheduler(JOB["lr_scheduler_type"], optimizer, JOB["warmup_steps"], JOB["max_steps"])
    steps: list[Json] = []
    for start in range(0, len(rows), ROWS_PER_STEP):
        losses, router_losses = [], []
        for first in range(start, start + ROWS_PER_STEP, BATCH_SIZE):
            scored = run(model, rows[first : first + BATCH_SIZE], CONFIG["router_capacity_factor_train"])
            losses.append(model.training_losses(*scored))
            router_losses += model.router_losses
        loss = torch.cat(losses).mean() + torch.stack(router_losses).mean()
        torch.autograd.backward(loss)
        if not steps:
            gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
            save_file(gradients, folder / "gradients.safetensors")
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), JOB["max_grad_norm"])
        steps.append({"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": schedule.get_last_lr()[0]})
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    save_file(weights, folder / "trained.safetensors")
    return steps


def write_variant(folder: Path, config: Json, seed: int) -> None:
    torch.manual_seed(seed)
    stored = {}
    for name, shape in shapes_of(config).items():
        noise = torch.randn(shape)
        stored[name] = (1 + 0.3 * noise if len(shape) == 1 else noise / config["hidden_size"] ** 0.5).bfloat16()
    for name in ["model", "pickled"]:
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(stored, folder / "model/model.safetensors")
    # As in checkpoints that were converted from JAX, the matrices are transposed views of their storage.
    views = {name: it.mT.contiguous().mT if it.ndim > 1 else it for name, it in stored.items()}
    torch.save(views, folder / "pickled/pytorch_model.bin")

    model, rows = OpenMoe(config, {name: it.float().requires_grad_() for name, it in stored.items()}), make_rows()
    eval_loss = torch.nn.functional.cross_entropy(*run(model, rows[:4], config["router_capacity_factor_eval"]))
    if not model.dropped:
        raise CloseContest
    ids = list(PROMPT)
    for _ in range(NEW_TOKENS):
        logits = model.logits([ids], None)[-1]
        check_margin(logits, 1)
        ids.append(int(logits.argmax()))
    expected = {
        "per_device_train_batch_size": BATCH_SIZE,
        "gradient_accumulation_steps": ROWS_PER_STEP // BATCH_SIZE,
        "eval_loss": eval_loss.item(),
        "prompt": PROMPT,
        "continuation": ids[len(PROMPT) :],
        "steps": train(model, rows, folder),
    }
    write_json(folder / "expected.json", expected)


def main() -> None:
    torch.set_num_threads(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    for top_k in [1, 2]:
        for seed in range(100):
            try:
                write_variant(FOLDER / f"top_{top_k}", CONFIG | {"router_topk": top_k}, seed)
                break
            except CloseContest:
                continue
        else:
            raise SystemExit(f"top {top_k}: every seed has a close contest")


if __name__ == "__main__":
    main()
