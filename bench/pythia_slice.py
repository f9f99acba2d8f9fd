"""Pythia's loss and gradients on a GPU beside exact ones.

python pythia_slice.py cut DIR MODEL DATA.jsonl   keeps every layer, and the tokens of DATA's first pretokenized rows
python pythia_slice.py check DIR                  needs a GPU, but only the 40 MB of DIR
"""

import json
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
MAX_LOSS_ERROR = 0.001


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


def reference(folder: Path, dtype: torch.dtype, attention: str) -> tuple[float, dict[str, torch.Tensor]]:
    """transformers' loss and gradients."""
    model, rows = peer.load(folder, "stock", dtype), peer.read_rows(folder / "examples.jsonl")
    model.set_attn_implementation(attention)
    with torch.no_grad():
        loss = float(peer.padded_loss(model, rows)) / peer.count_targets(rows)
    return loss, {name.replace("lm_head", "embed_out"): it for name, it in gradients.reference(model, rows).items()}


def check(folder: Path) -> None:
    # On a GPU, the backward pass of PyTorch's fused attention is too coarse for Pythia's scores, even in float32.
    exact_loss, exact = reference(folder, torch.float64, "eager")
    dump = (folder / "gradients.out").resolve()
    [our_loss] = product.train(
        folder, folder / "examples.jsonl", EXAMPLES, max_steps=1, dump_gradients=str(dump)
    ).losses()
    ours = load_file(dump)
    dump.unlink()
    results = {"Flashover": (our_loss, ours)}
    for dtype, attention in ((torch.float32, "eager"), (torch.float32, "sdpa"), (torch.bfloat16, "sdpa")):
        results[f"transformers in {dtype}, {attention}"] = reference(folder, dtype, attention)
    print(f"transformers in float64: loss {exact_loss:.4f}")
    verdicts = {}
    for name, (loss, own) in results.items():
        print(f"{name}: loss {loss:.4f}; ", end="")
        verdicts[name] = gradients.agree(own, exact, names_strays=False)
    sys.exit(not (abs(our_loss - exact_loss) <= MAX_LOSS_ERROR and verdicts["Flashover"]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cut", folder, model_name, data]:
            cut(Path(folder), model_name, Path(data))
        case ["check", folder]:
            check(Path(folder))
        case _:
            sys.exit(__doc__)
