"""Write tests/preferences by running TRL's trainers on the fixtures: python tests/make_preference_fixtures.py

tokenizer/        a token for each character, and a chat template
ROWS.jsonl        random words, in the order in which TRL takes them; every step has all of them
CASE.safetensors  the raw gradients of the last step
expected.json     each case's model, rows and keys, and what TRL logged in each step
"""

import json
import random
import shutil
import string
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

from fixture_variants import VARIANTS as BASES
from make_fixtures import FIXTURES, Json, save_tensors, write_json

FOLDER = Path(__file__).parent / "preferences"
ROWS, STEPS = 8, 3
TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
# A large epsilon keeps Adam from scaling up rounding noise.
SHARED_KEYS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": ROWS,
    "learning_rate": 0.003,
    "lr_scheduler_type": "constant",
    "adam_epsilon": 1e-3,
    "max_grad_norm": 1.0,
    "train_sampling_strategy": "sequential",
}
LOGGED = [
    "loss",
    "grad_norm",
    "kl",
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "rewards/accuracies",
    "mean_token_accuracy",
    "logps/chosen",
    "logps/rejected",
]
OTHER_DPO_LOSSES = ["sigmoid_norm", "hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"]


@dataclass
class Case:
    objective: str
    rows: str
    keys: Json = field(default_factory=dict)
    base: str = "llama"
    adapter: str | None = None
    has_gradients: bool = False


# TRL adds a mixture's balance loss by default, and that depends on how a step is split.
UNBALANCED = {"router_aux_loss_coef": 0.0}
CASES = {
    "dpo": Case("dpo", "pairs", has_gradients=True),
    "dpo_adapter": Case("dpo", "chats", UNBALANCED, base="mixtral", adapter="experts", has_gradients=True),
    "kto": Case("kto", "judged", UNBALANCED, base="mixtral", has_gradients=True),
    "balanced": Case("dpo", "pairs", {"router_aux_loss_coef": 0.1}, base="mixtral"),
    "kto_weighted": Case("kto", "judged", {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.25}),
    "apo_zero_unpaired": Case("kto", "judged", {"loss_type": "apo_zero_unpaired"}),
    "robust": Case("dpo", "pairs", {"loss_type": ["robust"], "label_smoothing": 0.1}),
    "exo_pair": Case("dpo", "pairs", {"loss_type": ["exo_pair"], "label_smoothing": 0.01}),
    "with_sft": Case("dpo", "chats", {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.7, 0.2]}),
    **{name: Case("dpo", "pairs", {"loss_type": [name], "beta": 0.2}) for name in OTHER_DPO_LOSSES},
}


def make_tokenizer() -> Any:
    vocabulary = ["</s>", *" :", *string.ascii_lowercase]
    characters = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters, eos_token="</s>", chat_template=TEMPLATE)


def make_rows() -> dict[str, list[Json]]:
    generator = random.Random(0)

    def word() -> str:
        return "".join(generator.choices(string.ascii_lowercase, k=generator.randint(2, 9)))

    def turns(*roles: str) -> list[Json]:
        return [{"role": role, "content": word()} for role in roles]

    def chat() -> Json:
        prompt = turns("user", "assistant", "user")
        return {"chosen": prompt + turns("assistant"), "rejected": prompt + turns("assistant")}

    return {
        "pairs": [{"prompt": word(), "chosen": f" {word()}", "rejected": f" {word()}"} for _ in range(ROWS)],
        "chats": [chat() for _ in range(ROWS)],
        "judged": [{"prompt": word(), "completion": f" {word()}", "label": number % 3 > 0} for number in range(ROWS)],
    }


def save_gradients(model: Any, base: str, adapter: str | None, path: Path) -> None:
    if adapter is None:
        save_tensors(model, BASES[base], path, gradients=True)
        return
    named = model.named_parameters(remove_duplicate=False)
    gradients = {name: it if it.grad is None else it.grad for name, it in named}
    saved = get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
    save_file({name: tensor.clone() for name, tensor in saved.items()}, path)


def run_case(name: str, case: Case, rows: list[Json], scratch: str) -> Json:
    def load() -> Any:
        return AutoModelForCausalLM.from_pretrained(FIXTURES / case.base / "model", dtype=torch.float32)

    model, reference = load(), None if case.adapter else load()
    if case.adapter:
        model = PeftModel.from_pretrained(
            model, FOLDER.parent / "adapters" / case.adapter / "adapter", is_trainable=True
        )
    config, trainer_type = (DPOConfig, DPOTrainer) if case.objective == "dpo" else (KTOConfig, KTOTrainer)
    own = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "logging_steps": 1, "save_strategy": "no"}
    trainer = trainer_type(
        model,
        reference,
        config(scratch, **own, **SHARED_KEYS, **case.keys, disable_tqdm=True),
        train_dataset=Dataset.from_list(rows),
        processing_class=make_tokenizer(),
    )
    backward = trainer.accelerator.backward

    def saving_backward(*arguments: Any, **keywords: Any) -> None:
        backward(*arguments, **keywords)
        if case.has_gradients and trainer.state.global_step == STEPS - 1:
            save_gradients(model, case.base, case.adapter, FOLDER / f"{name}.safetensors")

    trainer.accelerator.backward = saving_backward
    trainer.train()
    # KTO shuffles its rows once, and pairs each with the one before.
    if case.objective == "kto":
        rows = rows_as_shuffled(rows, trainer.args.seed)
    (FOLDER / f"{case.rows}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    steps = trainer.state.log_history[:STEPS]
    logged = {key: [step[key] for step in steps] for key in LOGGED if key in steps[0]}
    return {**vars(case), "keys": {"objective": case.objective, **SHARED_KEYS, **case.keys}, "logged": logged}


def rows_as_shuffled(rows: list[Json], seed: int) -> list[Json]:
    return list(Dataset.from_list(rows).shuffle(seed=seed))


def main() -> None:
    torch.set_num_threads(1)
    shutil.rmtree(FOLDER, ignore_errors=True)
    make_tokenizer().save_pretrained(FOLDER / "tokenizer")
    rows = make_rows()
    with tempfile.TemporaryDirectory() as scratch:
        expected = {name: run_case(name, case, rows[case.rows], scratch) for name, case in CASES.items()}
    write_json(FOLDER / "expected.json", expected)


if __name__ == "__main__":
    main()
