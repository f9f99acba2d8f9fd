"""Convert the example jobs of Axolotl and LLaMA-Factory, and try each with `train --dry_run`.

    python convert_examples.py BINARY TOKENIZER AXOLOTL LLAMA_FACTORY

AXOLOTL and LLAMA_FACTORY are those projects' source folders, each with its `examples`. TOKENIZER is a folder with the
tokenizer of a chat model. Nothing is downloaded: a tiny model of the same family stands in for each model, and rows of
the same form for each data set that is not at hand. It prints a line for each job, and then the counts.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

FIXTURES = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
# Families that Flashover lacks and whose names resemble those below, and releases in formats that it does not read.
UNTRAINABLE = r"-vl|vision|llama-4|gemma-3n|qwen-7b|qwen3\.8-flash|glm-4\.6v|nvfp4|bnb-nf4|awq|aqlm|nemotron-3-super"
# The first pattern that a model's name matches gives the fixture that stands in for it.
FAMILIES = {
    r"qwen3\.[58]-.*-a\d+b": "qwen3_5_moe",
    r"qwen3\.[58]": "qwen3_5",
    r"qwen3-next": "qwen3_next_moe",
    r"qwen3-.*-a\d+b": "qwen3_moe",
    r"qwen3|plano-orchestrator": "qwen3",
    r"qwen1\.5-moe": "qwen2_moe",
    r"qwen2|deepcoder|preview-qwen": "qwen2",
    r"llama|yi-34b|smollm2|orpheus": "llama",
    r"mixtral": "mixtral",
    r"mistral-small-4": "mistral4_moe",
    r"ministral-3|mistral-medium-3\.5|mistral-small-3\.1|magistral-small-2509|shieldstral": "ministral3",
    r"mistral-7b|ministral-8b|magistral|devstral": "mistral",
    r"gemma-3-(1b|270m)": "gemma3_text",
    r"gemma-3": "gemma3",
    r"gemma-4-e": "gemma4_edge",
    r"gemma-4-12b": "gemma4_unified",
    r"gemma-4-26b": "gemma4_moe",
    r"gemma-4": "gemma4_text",
    r"gpt-oss": "gpt_oss_moe",
    r"glm-4\.7-flash": "glm4_moe_lite",
    r"glm-4\.5": "glm4_moe",
    r"deepseek-v2": "deepseek_v2_moe",
    r"deepseek-v3": "deepseek_v3_moe",
    r"granite-4": "granite_hybrid_moe",
    r"nemotron-3(-nano|\.5)": "nemotron_h_moe",
    r"lfm2-8b": "lfm2_moe",
    r"lfm2": "lfm2",
    r"minimax-m2": "minimax_m2_moe",
    r"pythia|redpajama": "gpt_neox",
}
MEDIA_DATA = r"llava|vision|audio|rlhf-v"
# Enough for the layers that the examples name, and for the ranks that they divide heads and experts among.
ENLARGED = {
    "mixtral": {"num_hidden_layers": 56},
    "llama": {"num_attention_heads": 8, "num_key_value_heads": 8},
    "qwen3_moe": {"num_local_experts": 8},
}


@dataclass
class Outcome:
    converts: bool = False
    lost: list[str] = field(default_factory=list)
    has_model: bool = False
    passes: bool = False
    refusal: str = ""


def is_training_job(job: dict[str, Any]) -> bool:
    """The folders also hold settings for launchers, clouds, inference and export."""
    return "base_model" in job or "train_dataset" in job or bool(job.get("do_train"))


def lost_keys(converted: str) -> list[str]:
    """The keys under the heading for what changes the learning, in the comments at the top."""
    section = re.search(r"this changes what the model learns:\n((?:# .*\n)+)", converted)
    items = section[1].replace("\n#  ", "").splitlines() if section else []
    return [key for item in items for key in item.removeprefix("# - ").split(": ")[0].split(", ")]


def stand_in_model(name: str, tokenizer: Path, folder: Path) -> Path | None:
    """A dry run reads only a model's config and its tokenizer."""
    family = next((fixture for pattern, fixture in FAMILIES.items() if re.search(pattern, name.lower())), None)
    if family is None or re.search(UNTRAINABLE, name.lower()):
        return None
    config = json.loads((FIXTURES / family / "model" / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(vocab_size=1 << 18, max_position_embeddings=1 << 20)
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    text.update(ENLARGED.get(family, {}))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    for file in tokenizer.glob("tokenizer*.json"):
        shutil.copy(file, folder)
    return folder


def stand_in_row(path: str, entry: dict[str, Any], job: dict[str, Any], alpaca: dict[str, str]) -> dict[str, Any]:
    """An Alpaca row, in the form that the source job's `entry` says its data set has."""
    kind, question, answer = str(entry.get("type")), f"{alpaca['instruction']} {alpaca['input']}", alpaca["output"]
    role, content = ("from", "value") if entry.get("field_messages") == "conversations" else ("role", "content")
    user, assistant = ("human", "gpt") if role == "from" else ("user", "assistant")
    asked, good = {role: user, content: question}, {role: assistant, content: answer}
    bad, column = {role: assistant, content: "No."}, entry.get("field_messages", "messages")
    if re.search(MEDIA_DATA, path.lower()):
        return {"messages": [{"role": "user", "content": [{"type": "image"}]}, good], "images": ["picture.png"]}
    if job.get("rl") == "kto":
        return {"prompt": question, "completion": answer, "label": len(answer) % 2 == 0}
    if job.get("rl") == "dpo" and kind.startswith("chat_template"):
        return {column: [asked], "chosen": good, "rejected": bad}
    if job.get("rl"):
        return {"prompt": question, "chosen": [asked, good], "rejected": [asked, bad]}
    if kind in ("completion", "pretrain"):
        return {entry.get("field", "text"): answer}
    return {column: [asked, good]} if kind == "chat_template" else alpaca


def replace_data(job: dict[str, Any], source: dict[str, Any], folder: Path, rows: list[dict[str, str]]) -> None:
    """Point `job`, or its data_config, at stand-ins for the data sets that are not at hand."""
    entries = (source.get("pretraining_dataset") or source.get("datasets") or []) + (source.get("test_datasets") or [])

    def local(path: str, number: int) -> str:
        if (folder / path).exists():
            return path
        entry, file = entries[number] if entries else {}, folder / f"rows_{number}.jsonl"
        file.write_text("".join(json.dumps(stand_in_row(path, entry, source, row)) + "\n" for row in rows))
        return str(file)

    for number, key in enumerate(["training_data_path", "validation_data_path"]):
        if key in job:
            job[key] = local(job[key], number)
    if "data_config_path" in job:
        file = folder / job["data_config_path"]
        config = yaml.safe_load(file.read_text())
        for number, dataset in enumerate(config["datasets"]):
            dataset["data_paths"] = [local(dataset["data_paths"][0], number)]
            dataset.pop("dataset_split_name", None)
        file.write_text(yaml.safe_dump(config))


def attempt(file: Path, root: Path, arguments: argparse.Namespace, rows: list[dict[str, str]]) -> Outcome:
    source, outcome = yaml.safe_load(file.read_text()), Outcome()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def run(*words: str | Path) -> bool:
            variables = os.environ | {"HF_HUB_OFFLINE": "1"}
            done = subprocess.run([arguments.binary, *words], cwd=folder, env=variables, capture_output=True, text=True)
            (folder / "output").write_text(done.stdout)
            outcome.refusal = " ".join(done.stderr.rpartition("error: ")[2].split())[:200] if done.returncode else ""
            return done.returncode == 0

        # The jobs' paths start at the project's folder.
        for child in root.iterdir():
            (folder / child.name).symlink_to(child)
        outcome.converts = run("convert", file)
        if not outcome.converts:
            return outcome
        converted = (folder / "output").read_text()
        job, outcome.lost = yaml.safe_load(converted), lost_keys(converted)
        model = stand_in_model(job["model_name_or_path"], arguments.tokenizer, folder / "stand_in")
        if model is None:
            outcome.refusal = "Flashover does not train this model"
            return outcome
        outcome.has_model = True
        for key in ["model_revision", "tokenizer_name_or_path", "push_to_hub", "hub_model_id"]:
            job.pop(key, None)
        job["model_name_or_path"] = str(model)
        replace_data(job, source, folder, rows)
        (folder / "job.yaml").write_text(yaml.safe_dump(job))
        outcome.passes = run("train", "job.yaml", "--dry_run", "--device", "cuda", "--memory_limit_gib", "80")
    return outcome


def summarize(project: str, outcomes: list[Outcome]) -> None:
    print(f"\n{project}: {len(outcomes)} training jobs")
    for label, count in [
        ("convert", sum(it.converts for it in outcomes)),
        ("convert with nothing of consequence lost", sum(it.converts and not it.lost for it in outcomes)),
        ("convert and are for a model that Flashover trains", sum(it.has_model for it in outcomes)),
        ("pass the dry run", sum(it.passes for it in outcomes)),
        ("pass it with nothing of consequence lost", sum(it.passes and not it.lost for it in outcomes)),
    ]:
        print(f"  {count:4} ({count / len(outcomes):4.0%}) {label}")
    lost = Counter(key for it in outcomes for key in set(it.lost))
    print("  lost:", ", ".join(f"{key} {count}" for key, count in lost.most_common()), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ["binary", "tokenizer", "axolotl", "llama_factory"]:
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    arguments = parser.parse_args()
    rows = json.loads((arguments.llama_factory / "data" / "alpaca_en_demo.json").read_text())
    for project, root in [("Axolotl", arguments.axolotl), ("LLaMA-Factory", arguments.llama_factory)]:
        outcomes = []
        for file in sorted((root / "examples").rglob("*.y*ml")):
            if is_training_job(yaml.safe_load(file.read_text())):
                outcomes.append(outcome := attempt(file, root, arguments, rows))
                verdict = "passes" if outcome.passes else f"refused: {outcome.refusal}"
                print(file.relative_to(root), f"lost: {' '.join(outcome.lost)}", verdict, sep="\t", flush=True)
        summarize(project, outcomes)


if __name__ == "__main__":
    main()
