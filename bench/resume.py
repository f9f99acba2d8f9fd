"""Check that a resumed run has the bits of one that never stopped: python resume.py MODEL DATA.jsonl [CASE...]

DATA is pretokenized. Each case trains six steps, and then the last three again from the third's checkpoint. Exits 1 if
a loss, a gradient norm or a saved tensor differs.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import product

STEPS, EXAMPLES = 6, 4
# A small budget gives a step several passes, whose gradients are summed with stochastic rounding.
COMMON: dict[str, Any] = dict(
    max_steps=STEPS,
    gradient_accumulation_steps=2,
    token_budget=64,
    learning_rate=1e-3,
    train_sampling_strategy="random",
    save_strategy="steps",
    save_steps=STEPS // 2,
)
LORA: dict[str, Any] = dict(peft_method="lora", lora_dropout=0.1)
CASES: dict[str, dict[str, Any]] = {
    "full": {},
    "master": dict(torch_dtype="float32"),
    "8-bit": dict(optim="adamw_8bit"),
    "top-layer": dict(trainable_layers="1"),
    "lora": LORA,
    "nf4": dict(LORA, bnb_qlora="nf4"),
    "expert-lora": dict(LORA, lora_dropout=0.0, target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    "recomputed": dict(gradient_checkpointing=True),
    "2-ranks": dict(num_processes=2, zero_stage=2, memory_limit_gib=8),
}


def outcome(model: Path, data: Path, output: Path, **keys: Any) -> dict[str, object]:
    run = product.train(model, data, EXAMPLES, output_dir=str(output), **COMMON | keys)
    logged = {key: [step[key] for step in run.steps] for key in ("loss", "grad_norm")}
    saved = {path.name: path.read_bytes() for path in (output / f"checkpoint-{STEPS}").rglob("*.safetensors")}
    steps_taken = STEPS // 2 if "resume_from_checkpoint" in keys else STEPS
    assert saved and len(run.seen_at) == steps_taken, run.output
    return {**logged, **saved}


def resumes_exactly(model: Path, data: Path, case: str) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        straight = outcome(model, data, folder / "straight", **CASES[case])
        halfway = str(folder / "straight" / f"checkpoint-{STEPS // 2}")
        resumed = outcome(model, data, folder / "resumed", resume_from_checkpoint=halfway, **CASES[case])
    differing = [key for key, value in straight.items() if resumed.get(key) != value]
    print(f"{model}, {case}:", f"differs in {', '.join(differing)}" if differing else "the same bits", flush=True)
    return not differing


if __name__ == "__main__":
    if len(sys.argv) < 3 or not CASES.keys() >= set(sys.argv[3:]):
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    cases = sys.argv[3:] or ["full", "lora"]
    verdicts = [resumes_exactly(Path(sys.argv[1]), Path(sys.argv[2]), case) for case in cases]
    sys.exit(not all(verdicts))
