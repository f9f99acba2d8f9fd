"""Write tests/trl_jobs by running TRL's own scripts on job files: python tests/make_trl_job_fixtures.py

rows/         data sets, as folders that `datasets` loads by name; every step has all of a set's training rows
NAME.yaml     a job for `trl sft` or `trl dpo`
expected.json each job's command, and the losses and gradient norms that TRL logged
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from make_fixtures import FIXTURES, Json, write_json
from make_preference_fixtures import make_rows, make_tokenizer

FOLDER = Path(__file__).parent / "trl_jobs"
SHARED_KEYS = {
    "model_name_or_path": "model",
    "output_dir": "out",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "max_steps": 2,
    "per_device_train_batch_size": 6,
    "adam_epsilon": 1e-3,
    "logging_steps": 1,
    "save_strategy": "steps",
    "save_steps": 2,
}
CARD = """---
configs:
  - config_name: chats
    data_files: [{split: train_sft, path: chats.jsonl}, {split: test_sft, path: held_out.jsonl}]
  - config_name: pairs
    data_files: [{split: train, path: pairs.jsonl}]
  - config_name: completions
    data_files: [{split: train, path: completions.jsonl}]
  - config_name: texts
    data_files: [{split: train, path: texts.jsonl}]
---
"""
TEMPLATE = (
    "{% for message in messages %}{{ message.role[:2] }} {% if message.role == 'assistant' %}{% generation %}"
    "{{ message.content }}{{ eos_token }}{% endgeneration %}{% else %}{{ message.content }}{{ eos_token }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}as {% endif %}"
)
CHATS = {"dataset_config": "chats", "dataset_train_split": "train_sft", "dataset_test_split": "test_sft"}
LORA = {"use_peft": True, "lora_alpha": 8, "lora_dropout": 0.0, "lora_target_modules": ["q_proj", "v_proj"]}
JOBS: dict[str, tuple[str, Json]] = {
    "chats": ("sft", {**CHATS, "eval_strategy": "steps", "eval_steps": 2, "use_peft": False, "lora_r": 4}),
    "answers": ("sft", {**CHATS, "assistant_only_loss": True, "chat_template_path": "chat.jinja", "eval_steps": 1}),
    "smoothed": ("sft", {"dataset_config": "completions", "label_smoothing_factor": 0.2, "pad_token": ":"}),
    "prompts": ("sft", {"dataset_config": "completions", "completion_only_loss": False, "eos_token": ":"}),
    "texts": ("sft", {"dataset_config": "texts", "dataset_text_field": "body", "max_length": 12}),
    # An adapter's first factor is random, so only its first loss is the same.
    "adapter": ("dpo", {"dataset_config": "pairs", **LORA, "max_steps": 1, "save_steps": 1}),
    "pairs": ("dpo", {"dataset_config": "pairs", "learning_rate": 0.003, "loss_type": "hinge"}),
}


def write_rows() -> None:
    rows = make_rows()
    chats, pairs = [{"messages": row["chosen"]} for row in rows["chats"]], rows["pairs"][:6]
    completions = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs]
    texts = [{"body": row["prompt"] + row["chosen"]} for row in pairs]
    (FOLDER / "rows").mkdir(parents=True)
    (FOLDER / "rows/README.md").write_text(CARD)
    sets = {"chats": chats[:6], "held_out": chats[6:], "pairs": pairs, "completions": completions, "texts": texts}
    for name, own in sets.items():
        (FOLDER / f"rows/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


def run_job(name: str, command: str, keys: Json) -> Json:
    (FOLDER / f"{name}.yaml").write_text(yaml.safe_dump({**SHARED_KEYS, "dataset_name": "rows", **keys}))
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(FOLDER, scratch, dirs_exist_ok=True)
        shutil.copytree(FIXTURES / "llama/model", f"{scratch}/model")
        make_tokenizer().save_pretrained(f"{scratch}/model")
        script = [sys.executable, "-m", f"trl.scripts.{command}", "--config", f"{name}.yaml"]
        subprocess.run(script, cwd=scratch, check=True)
        log = json.loads(next(Path(scratch).glob("out/*/trainer_state.json")).read_text())["log_history"]
    compared = ["loss", "learning_rate"] + ([] if name == "adapter" else ["grad_norm", "eval_loss"])
    return {"command": command, "logged": {key: [it[key] for it in log if key in it] for key in compared}}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    write_rows()
    (FOLDER / "chat.jinja").write_text(TEMPLATE)
    write_json(FOLDER / "expected.json", {name: run_job(name, *job) for name, job in JOBS.items()})


if __name__ == "__main__":
    main()
