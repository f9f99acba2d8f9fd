"""Writes tests/released: what the first release left on disk, which every later one must open and resume.

Usage: python tests/make_released_fixtures.py FLASHOVER, where FLASHOVER is the binary built from commit c520156.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).resolve().parent
COMMON = {
    "model_name_or_path": "model",
    "device": "cpu",
    "max_steps": 4,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.003,
    "logging_strategy": "steps",
    "logging_steps": 3,
    "save_strategy": "steps",
    "save_steps": 2,
}
JOBS = {
    "layer": {
        "training_data_path": "rows.jsonl",
        "validation_data_path": "held_out.jsonl",
        "trainable_layers": "1",
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
    },
    "adapter": {
        "data_config_path": "stream.json",
        "peft_method": "lora",
        "r": 2,
        "bnb_qlora": "nf4",
        "optim": "adamw_8bit",
    },
}
STREAM = {"dataprocessor": {"streaming": True}, "datasets": [{"name": "rows", "data_paths": ["rows.jsonl"]}]}


def main(flashover: str) -> None:
    """Runs in a folder of its own with relative paths, so that none of this machine's is recorded."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(TESTS / "fixtures/llama/model", folder / "model")
        rows = (TESTS / "fixtures/rows.jsonl").read_text().splitlines(keepends=True)
        (folder / "rows.jsonl").write_text("".join(rows[:16]))
        (folder / "held_out.jsonl").write_text("".join(rows[16:]))
        (folder / "stream.json").write_text(json.dumps(STREAM) + "\n")
        for name, keys in JOBS.items():
            places = {"output_dir": f"{name}/out", "save_model_dir": f"{name}/tuned"}
            (folder / f"{name}.json").write_text(json.dumps(COMMON | keys | places) + "\n")
            subprocess.run([flashover, "train", f"{name}.json"], cwd=folder, check=True)
            (folder / name / "out/training.svg").unlink()
        merge = [flashover, "merge", "--adapter", "adapter/tuned", "--output_dir", "merged"]
        subprocess.run(merge, cwd=folder, check=True)
        shutil.rmtree(folder / "model")
        shutil.rmtree(TESTS / "released", ignore_errors=True)
        shutil.copytree(folder, TESTS / "released")


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()))
