"""Write tests/rollouts by running TRL's GRPO and distillation on the fixtures: python tests/make_rollout_fixtures.py

TRL draws with PyTorch's generator, so here its sampler is replaced by Flashover's rule on transformers' logits. Both
then train on the same answers.

prompts.jsonl     random words
CASE.safetensors  the raw gradients of the last step
expected.json     each case's model and keys, and what TRL logged in each step
"""

import json
import random
import re
import shutil
import string
import struct
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from datasets import Dataset
from peft import PeftModel
from transformers import AutoModelForCausalLM
from trl import DistillationConfig, DistillationTrainer, GRPOConfig, GRPOTrainer

from make_fixtures import FIXTURES, Json, write_json
from make_preference_fixtures import UNBALANCED, make_tokenizer, save_gradients

FOLDER = Path(__file__).parent / "rollouts"
STEPS, SEED, LENGTH = 3, 1, 12
SHARED_KEYS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": 8,
    "learning_rate": 0.003,
    "lr_scheduler_type": "constant",
    "adam_epsilon": 1e-3,
    "max_grad_norm": 1.0,
    "max_completion_length": LENGTH,
    "seed": SEED,
}
PATTERN = "[aeiou].*[a-m]"
# The second does what `counted` does, and the test writes it.
REWARDS = {"reward_funcs": ["regex", "sh counted.sh"], "reward_pattern": PATTERN}
GROUPS = {"num_generations": 4, "reward_weights": [1.0, 0.25]}
LOGGED = [
    "loss",
    "grad_norm",
    "kl",
    "reward",
    "reward_std",
    "rewards/regex/mean",
    "rewards/counted/std",
    "frac_reward_zero_std",
    "completions/mean_length",
    "completions/clipped_ratio",
]


@dataclass
class Case:
    keys: Json = field(default_factory=dict)
    base: str = "llama"
    adapter: str | None = None
    teacher: str | None = None
    has_gradients: bool = False


CASES = {
    "dapo": Case({"beta": 0.2, "temperature": 1.5}, has_gradients=True),
    "adapter": Case({"beta": 0.2, "loss_type": "grpo", **UNBALANCED}, "mixtral", "experts", has_gradients=True),
    "dr_grpo": Case({"loss_type": "dr_grpo", "scale_rewards": "none", "temperature": 2.0}),
    "masked": Case({"scale_rewards": "batch", "mask_truncated_completions": True, "temperature": 3.0}),
    "reverse_kl": Case(teacher="qwen2", has_gradients=True),
    "jensen_shannon": Case({"beta": 0.3, "temperature": 1.5}, "mixtral", teacher="granite", has_gradients=True),
    "forward_kl": Case({"beta": 0.0}, teacher="qwen2"),
}


def regex(completions: list[str], **_: Any) -> list[float]:
    return [float(bool(re.search(PATTERN, text))) for text in completions]


def counted(completion_ids: list[list[int]], **_: Any) -> list[float | None]:
    """The last token's id, unless that is below 20."""
    return [ids[-1] if ids[-1] >= 20 else None for ids in completion_ids]


def hashed(*numbers: int) -> int:
    return int(xxhash.xxh3_64_intdigest(struct.pack(f"<{len(numbers)}Q", *numbers)))


@torch.no_grad()
def sample(model: Any, prompt: list[int], stream: int, temperature: float, stops: list[int]) -> list[int]:
    seed, ids = hashed(SEED, stream, *prompt), list[int]()
    while len(ids) < LENGTH and not (ids and ids[-1] in stops):
        logits = model(torch.tensor([prompt + ids])).logits[0, -1].double()
        sums, share = (logits / temperature).softmax(0).cumsum(0), (hashed(seed, len(ids)) >> 40) / 2**24
        assert (sums - share).abs().min() > 2e-6, "a draw lies within rounding of a token's edge; change the seed"
        ids.append(int((sums <= share).sum()))
    return ids


def run_case(name: str, case: Case, rows: list[Json], scratch: str) -> Json:
    def load(base: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(str(FIXTURES / base / "model"), dtype=torch.float32)

    model = load(case.base)
    if case.adapter:
        folder = FOLDER.parent / "adapters" / case.adapter / "adapter"
        model = PeftModel.from_pretrained(model, folder, is_trainable=True)
    own = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1, "save_strategy": "no"}
    own |= {"disable_dropout": True, "shuffle_dataset": False, "disable_tqdm": True, **SHARED_KEYS, **case.keys}
    shared = {"train_dataset": Dataset.from_list(rows), "processing_class": make_tokenizer()}
    if case.teacher:
        trainer = DistillationTrainer(model, load(case.teacher), DistillationConfig(scratch, **own), **shared)
        keys: Json = {"objective": "distillation", "teacher_model_name_or_path": "teacher"}
    else:
        trainer = GRPOTrainer(model, [regex, counted], GRPOConfig(scratch, **own, **GROUPS), **shared)
        keys = {"objective": "grpo", **REWARDS, **GROUPS}
    generate, backward = trainer._generate_single_turn, trainer.accelerator.backward

    def fixed_generate(prompts: list[list[int]], *arguments: Any, **keywords: Any) -> Any:
        first, stops = (trainer.state.global_step + 1) << 32, trainer.eos_token_ids
        answers = [sample(model, it, first + at, trainer.temperature, stops) for at, it in enumerate(prompts)]
        drawn = generate(prompts, *arguments, **keywords)
        return (answers, *drawn[1:]) if isinstance(drawn, tuple) else answers

    def saving_backward(*arguments: Any, **keywords: Any) -> None:
        backward(*arguments, **keywords)
        if case.has_gradients and trainer.state.global_step == STEPS - 1:
            save_gradients(model, case.base, case.adapter, FOLDER / f"{name}.safetensors")

    trainer._generate_single_turn, trainer.accelerator.backward = fixed_generate, saving_backward
    trainer.train()
    steps = trainer.state.log_history[:STEPS]
    logged = {key: [step[key] for step in steps] for key in LOGGED if key in steps[0]}
    keys |= {"train_sampling_strategy": "sequential", **SHARED_KEYS, **case.keys}
    return {**vars(case), "rows": "prompts", "keys": keys, "logged": logged}


def main() -> None:
    torch.set_num_threads(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    generator = random.Random(0)
    words = ["".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 20))) for _ in range(24)]
    rows = [{"prompt": word} for word in words]
    (FOLDER / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with tempfile.TemporaryDirectory() as scratch:
        write_json(FOLDER / "expected.json", {name: run_case(name, it, rows, scratch) for name, it in CASES.items()})


if __name__ == "__main__":
    main()
