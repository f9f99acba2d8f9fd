"""Runs the manual's commands and jobs that need no GPU or download, and checks its links.

Each page gets a folder of its own, where its blocks run in order. Tiny models stand in for those of the Hub, so this
shows that a command is accepted and ends well, and not that its model learns. A block is saved as a file if the text
before it ends in the file's name, as in "save this as `job.yaml`:".

Usage: python tests/run_manual.py BINARY [PAGE ...]
"""

import argparse
import json
import os
import re
import shutil
import string
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# Each Hub model's fixture, and the number of layers that the manual's jobs count on.
STAND_INS = {
    "EleutherAI/pythia-70m": ("gpt_neox", 6),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("llama", None),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", None),
    "Qwen/Qwen3-0.6B": ("qwen3", None),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", None),
    "ibm-granite/granite-3.1-1b-a400m-instruct": ("granite_moe", 24),
    "ibm-granite/granite-4.0-350m": ("granite", 24),
    "openai/gpt-oss-20b": ("gpt_oss_moe", None),
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# Lines that are left out of their block.
SKIPPED_LINES = {
    r"^cargo ": "it compiles",
    r"^(pip|maturin|docker) ": "it downloads or builds packages",
    r"^python bench/": "it is a benchmark",
    r"^(vllm|curl|lm_eval|srun) ": "it needs another program",
    r"\bwandb\b|^flashover upload|--push_to_hub": "it needs an account",
    r"^flashover generate job.yaml$": "it needs a terminal",
}
# Blocks that are left out whole.
SKIPPED_BLOCKS = {
    r"^#SBATCH": "it needs Slurm",
    r"^  custom:": "it needs the plugin to be compiled",
    r"^      wandb:": "it needs an account",
    r"data_paths: \[HuggingFaceH4/": "it downloads a data set",
}
# Pages that go on in the folder that another has left.
SEQUELS = {"serve-the-result.md": "tune-a-chat-model.md"}
PLANNING_FLAGS = "--dry_run --device cuda --memory_limit_gib 78"


@dataclass
class Report:
    ran: int = 0
    notes: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def deepen(weights: Path, layers: int) -> None:
    """Fills a safetensors file up to that many layers with copies of its first."""
    contents = weights.read_bytes()
    start = 8 + struct.unpack("<Q", contents[:8])[0]
    header, data = json.loads(contents[8:start]), bytearray(contents[start:])
    for name, tensor in list(header.items()):
        for layer in range(layers):
            copy = name.replace(".layers.0.", f".layers.{layer}.")
            if copy not in header:
                begin, end = tensor["data_offsets"]
                header[copy] = tensor | {"data_offsets": [len(data), len(data) + end - begin]}
                data += data[begin:end]
    text = json.dumps(header).encode()
    weights.write_bytes(struct.pack("<Q", len(text)) + text + data)


def tokenizer() -> dict[str, object]:
    """One token for each character, within the fixtures' 67."""
    special = ["<|unknown|>", "<|turn|>", "<|end|>"]
    tokens = special + list(string.ascii_lowercase + string.digits + " \n.,!?'\":;-+*/=()")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": token} | flags for index, token in enumerate(special)],
        "normalizer": {"type": "Lowercase"},
        "decoder": {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "unk_token": special[0],
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": [],
        },
    }


def fill_hub_cache(cache: Path) -> None:
    commit = "0" * 40
    for name, (fixture, layers) in STAND_INS.items():
        repository = cache / f"models--{name.replace('/', '--')}"
        model = repository / "snapshots" / commit
        shutil.copytree(ROOT / "tests/fixtures" / fixture / "model", model)
        write(repository / "refs/main", commit)
        config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 8192, "eos_token_id": 2}
        if layers:
            config["num_hidden_layers"] = layers
            deepen(model / "model.safetensors", layers)
        write(model / "config.json", json.dumps(config))
        write(model / "generation_config.json", json.dumps({"eos_token_id": 2, "max_new_tokens": 8}))
        write(model / "tokenizer.json", json.dumps(tokenizer()))
        write(model / "tokenizer_config.json", json.dumps({"eos_token": "<|end|>", "chat_template": CHAT_TEMPLATE}))


def write_readers_files(folder: Path) -> None:
    """The files that pages take their reader to have."""

    def lines(rows: list[dict[str, object]]) -> str:
        return "".join(json.dumps(row) + "\n" for row in rows)

    sums = [(f"{number} plus {number}?", str(2 * number)) for number in range(40)]
    pairs = lines([{"question": question, "answer": answer} for question, answer in sums])
    table = "question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in sums)
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in sums]
    chats = lines([{"messages": messages} for messages in turns])
    prose = "to be, or not to be, that is the question.\n" * 100
    sources = ["FreeLaw", "Other"] * 200
    files = {
        "chats.jsonl": chats,
        "data/gsm8k/test.jsonl": pairs.replace("plus", "and"),
        "data/gsm8k/train.jsonl": pairs,
        "data/humaneval/problems.jsonl": lines([{"prompt": q, "canonical_solution": a} for q, a in sums]),
        "data/shakespeare.txt": prose,
        "maths.txt": table.replace(",", " "),
        "maths/sums.jsonl": pairs,
        "pairs.jsonl": lines([{"prompt": q, "chosen": a, "rejected": "no"} for q, a in sums]),
        "pile/part.jsonl": lines([{"text": "some words", "meta": {"pile_set_name": name}} for name in sources]),
        "plays.txt": prose,
        "problems.csv": table,
        "qlora.yml": "base_model: Qwen/Qwen3-0.6B\nadapter: qlora\nload_in_4bit: true\nlora_r: 8\nlora_alpha: 16\n"
        "lora_target_linear: true\nlearning_rate: 0.0002\ndatasets: [{path: chats.jsonl, type: chat_template}]\n",
        "questions.csv": table,
        "questions.jsonl": pairs,
        "test.csv": table,
        "test.jsonl": chats,
        "train.jsonl": chats,
    }
    for name, text in files.items():
        write(folder / name, text)


class Page:
    """One page's blocks, run in its own copy of the reader's folder."""

    def __init__(self, path: Path, folder: Path, environment: dict[str, str]) -> None:
        self.path, self.folder, self.environment = path, folder, environment
        self.text = path.read_text()
        self.report = Report()

    def run(self) -> Report:
        blocks = list(BLOCK.finditer(self.text))
        if any("flashover init" in block[2] for block in blocks):
            (self.folder / "job.yaml").unlink()
            (self.folder / "pirate.jsonl").unlink()
        for block in blocks:
            line = self.text.count("\n", 0, block.start()) + 1
            self.run_block(f"{self.path.relative_to(ROOT)}:{line}", block)
            if self.report.failures:
                break
        return self.report

    def run_block(self, place: str, block: re.Match[str]) -> None:
        language, body = block[1], block[2]
        named = re.search(r"`([\w/-]+\.(?:ya?ml|jsonl))`:\s*\Z", self.text[: block.start()])
        if reason := reason_to_skip(SKIPPED_BLOCKS, body):
            self.report.notes.append(f"{place}: skipped the block, since {reason}")
        elif named and language != "sh":
            write(self.folder / named[1], body)
        elif language == "sh":
            lines = [self.adapt(place, line) for line in body.replace("\\\n", "").splitlines()]
            self.shell(place, "\n".join(lines))
            for name in re.findall(r"^cd (\S+)$", body, re.MULTILINE):
                self.folder /= name
        elif language == "yaml":
            self.try_yaml(place, body)
        elif language == "python":
            self.report.notes.append(f"{place}: skipped the block, since it needs Python packages")

    def adapt(self, place: str, line: str) -> str:
        line = line.replace("cargo run --release -- train sample-configs", "flashover train sample-configs")
        line = line.removeprefix("target/release/") if line.startswith("target/release/flashover ") else line
        if reason := reason_to_skip(SKIPPED_LINES, line):
            self.report.notes.append(f"{place}: skipped `{shorten(line, 70)}`, since {reason}")
            return ""
        if line.startswith("flashover train") and "--num_processes" in line and "--dry_run" not in line:
            self.report.notes.append(f"{place}: only planned `{shorten(line, 70)}`, since it needs several GPUs")
            line = f"{line} {PLANNING_FLAGS}"
        self.report.ran += "flashover " in line
        return line

    def try_yaml(self, place: str, body: str) -> None:
        """Takes a step of a whole job, and a dry run of a framework file or a `data_config`."""
        keys = set(re.findall(r"^(\w+):", body, re.MULTILINE))
        write(self.folder / "block.yaml", body)
        if "model_name_or_path" in keys:
            command = "flashover train block.yaml --max_steps 1 --max_new_tokens 8 --output_dir $(mktemp -d -p .)"
        elif "plugins" in keys:
            command = "flashover train job.yaml --dry_run --acceleration_framework_config_file block.yaml"
        elif "datasets" in keys:
            write(self.folder / "block.yaml", body.replace(".jsonl.zst", ".jsonl").replace(".parquet", ".jsonl"))
            command = "flashover train job.yaml --dry_run --training_data_path null --data_config_path block.yaml"
        else:
            self.report.notes.append(f"{place}: skipped the block, since it is only a part of a file")
            return
        self.report.ran += 1
        self.shell(place, command)

    def shell(self, place: str, script: str) -> None:
        ran = bash(script, self.folder, self.environment)
        if ran.returncode != 0:
            self.report.failures.append(f"{place}: status {ran.returncode} from\n{script}\n{ran.stderr[-1500:]}")


def reason_to_skip(reasons: dict[str, str], text: str) -> str | None:
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, text, re.MULTILINE)), None)


def bash(script: str, folder: Path, environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    return subprocess.run(command, cwd=folder, env=environment, input="", capture_output=True, text=True, timeout=300)


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> list[str]:
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: the link {link} leads nowhere")
    return broken


def run_pages(binary: Path, pages: list[Path], scratch: Path) -> list[Report]:
    (scratch / "bin").mkdir()
    (scratch / "bin/flashover").symlink_to(binary)
    fill_hub_cache(scratch / "hub")
    environment = {
        "PATH": f"{scratch / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(scratch),
        "HF_HUB_CACHE": str(scratch / "hub"),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
        # Pages run side by side, and the models are too small to share among threads.
        "RAYON_NUM_THREADS": "1",
    }
    start = scratch / "start"
    write_readers_files(start)
    setup = "flashover init\nflashover train job.yaml --max_steps 1 --output_dir out/first --save_model_dir out/model"
    if (ran := bash(setup, start, environment)).returncode != 0:
        sys.exit(f"the job of `flashover init` fails:\n{ran.stderr}")
    shutil.copytree(ROOT / "sample-configs", start / "sample-configs", dirs_exist_ok=True)

    def run(page: Path) -> Report:
        folder = shutil.copytree(start, scratch / "pages" / page.relative_to(ROOT).with_suffix(""))
        if page.name in SEQUELS:
            Page(page.with_name(SEQUELS[page.name]), folder, environment).run()
        return Page(page, folder, environment).run()

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(run, pages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("pages", type=Path, nargs="*", help="by default, README.md and all of docs/")
    arguments = parser.parse_args()
    pages = [page.resolve() for page in arguments.pages] or [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    with tempfile.TemporaryDirectory() as scratch:
        reports = run_pages(arguments.binary.resolve(), pages, Path(scratch))

    notes = [note for report in reports for note in report.notes]
    failures = [failure for report in reports for failure in report.failures]
    failures += [link for page in pages for link in broken_links(page)]
    print(*notes, *(f"\nFAILED {failure}" for failure in failures), sep="\n")
    commands = sum(report.ran for report in reports)
    print(f"{len(pages)} pages: {commands} commands ran, {len(notes)} were skipped, and {len(failures)} checks failed")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
