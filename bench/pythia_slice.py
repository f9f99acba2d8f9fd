"""Pythia's loss on a GPU beside float32's.

python pythia_slice.py cut DIR MODEL DATA.jsonl   keeps every layer, and the tokens of DATA's first pretokenized rows
python pythia_slice.py check DIR                  needs a GPU, but only the 40 MB of DIR
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import gradients
import peer
import product

EXAMPLES = 16


def cut(folder: Path, model_name: str, data: Path) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float16)
    rows = peer.read_rows(data)[:EXAMPLES]
    kept = sorted({token for row in rows for token in row["input_ids"]})
    for matrix in (model.get_input_embeddings(), model.get_output_embeddings()):
        matrix.weight.data = matrix.weight.data[kept]
    model.config.vocab_size = len(kept)
    model.save_pretrained(folder)
    renumbered = {old: new for new, old in enumerate(kept)} | {-100: -100}
    lines = (json.dumps({key: [renumbered[it] for it in row[key]] for key in ("input_ids", "labels")}) for row in rows)
    (folder / "examples.jsonl").write_text("\n".join(lines))


def check(folder: Path) -> None:
    examples, dump = folder / "examples.jsonl", (folder / "gradients.out").resolve()
    rows, results = peer.read_rows(examples), {}
    for dtype in (torch.float32, torch.bfloat16):
        model = peer.load(folder, "stock", dtype)
        with torch.no_grad():
            loss = float(peer.padded_loss(model, rows)) / peer.count_targets(rows)
        results[dtype] = (
            loss,
            {n.replace("lm_head", "embed_out"): it for n, it in gradients.reference(model, rows).items()},
        )
        print(f"transformers in {dtype}: loss {loss:.4f}")
    exact, exact_gradients = results[torch.float32]
    scoring = ["eval", "--model_name_or_path", str(folder), "--validation_data_path", str(examples)]
    ours = json.loads(subprocess.check_output([product.BINARY, *scoring, "--log_level", "error"]))["eval_loss"]
    print(f"Flashover: loss {ours:.4f}")
    product.train(folder, examples, EXAMPLES, max_steps=1, dump_gradients=str(dump))
    for name, own in (("transformers in bf16", results[torch.bfloat16][1]), ("Flashover", load_file(dump))):
        print(f"{name}: ", end="")
        gradients.agree(own, exact_gradients, names_strays=False)
    dump.unlink()
    sys.exit(abs(ours - exact) > 0.02)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cut", folder, model_name, data]:
            cut(Path(folder), model_name, Path(data))
        case ["check", folder]:
            check(Path(folder))
        case _:
            sys.exit(__doc__)
