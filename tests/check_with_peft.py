"""Train adapters with Flashover and load them in PEFT: python tests/check_with_peft.py target/release/flashover

It needs PyTorch, transformers and PEFT, and fails unless PEFT computes Flashover's loss to 1e-4.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from peft import PeftModel
from safetensors.torch import load_file, save_file

from make_adapter_fixtures import VARIANTS, load_base
from make_adapter_form_fixtures import loss_of
from make_fixtures import FIXTURES, Json, make_rows, write_json

FAMILIES = sorted(path.parent.name for path in FIXTURES.glob("*/model") if not path.parent.name.endswith("balanced"))
CASES: list[tuple[str, Json]] = [
    # A job takes no regular expression for its targets, though a stored adapter may have one.
    *(case for case in VARIANTS.values() if ".*" not in case[1].get("target_modules", "")),
    *((family, {"target_modules": "all-linear"}) for family in FAMILIES),
    ("mixtral", {"target_modules": ["w1", "w3", "gate"], "trainable_layers": 1}),
    ("granite_moe", {"target_modules": ["router", "input_linear"], "modules_to_save": ["lm_head", "norm"]}),
    ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
    ("gpt_neox", {"modules_to_save": ["embed_out"]}),
    ("mixtral", {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "layers_to_transform": [1]}),
]
# These get a base that never learned its end token, whose rows then train too.
UNTRAINED: list[tuple[str, Json]] = [("llama", {}), ("qwen3_moe", {"use_rslora": True}), ("gpt_neox", {})]
END = 2


def with_untrained_end(base: Path, folder: Path) -> Path:
    shutil.copytree(base, folder)
    (file,) = (path for path in folder.glob("*.safetensors") if any("embed" in name for name in load_file(path)))
    tensors = load_file(file)
    for name in tensors:
        if "embed" in name:
            tensors[name][END] = tensors[name][END + 1]
    save_file(tensors, file, metadata={"format": "pt"})
    flags = dict.fromkeys(["normalized", "single_word", "lstrip", "rstrip"], False)
    tokenizer = {
        "added_tokens": [{"id": END, "content": "</s>", "special": True} | flags],
        "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "</s>": END}, "unk_token": "a"},
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    return folder


def difference(binary: str, base: Path, keys: Json, folder: Path) -> float:
    rows = str(FIXTURES / "rows.jsonl")
    job = {"model_name_or_path": str(base), "training_data_path": rows, "peft_method": "lora", "learning_rate": 0.01}
    (folder / "job.json").write_text(json.dumps(job | keys | {"device": "cpu", "log_level": "error"}))
    subprocess.run([binary, "train", "job.json", "--save_model_dir", "adapter"], cwd=folder, check=True)
    scoring = [binary, "eval", "job.json", "--model_name_or_path", "adapter", "--validation_data_path", rows]
    ours: float = json.loads(subprocess.check_output(scoring, cwd=folder))["eval_loss"]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        model = PeftModel.from_pretrained(load_base(base), folder / "adapter")
    errors = [abs(ours / loss_of(model, make_rows()) - 1)]
    if base.is_relative_to(folder):
        assert "lm_head" in model.peft_config["default"].rank_pattern, "the end token's rows did not train"
        # By itself, transformers loads no other form of trained rows.
        errors.append(abs(ours / loss_of(load_base(folder / "adapter"), make_rows()) - 1))
    return max(errors)


def main(binary: str) -> None:
    worst = 0.0
    for index, (family, keys) in enumerate(CASES + UNTRAINED):
        with tempfile.TemporaryDirectory() as folder:
            base = FIXTURES / family / "model"
            if index >= len(CASES):
                base = with_untrained_end(base, Path(folder) / "base")
            error = difference(binary, base, keys, Path(folder))
        print(f"{error:.1e} {family} {keys}")
        worst = max(worst, error)
    sys.exit(0 if worst <= 1e-4 else f"PEFT's loss differs by {worst:.1e}")


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()))
