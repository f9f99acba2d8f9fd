"""Time full fine-tunes of Pythia's shapes, from random weights: python pythia_speed.py DIR"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import product
from workload import write_data

# The hidden size, the layers and the heads.
SHAPES = {"70M": (512, 6, 8), "410M": (1024, 24, 16), "1.4B": (2048, 24, 16)}
STEPS, EXAMPLES, LENGTH, VOCABULARY = 6, 16, 2048, 50304


def write_model(folder: Path, hidden: int, layers: int, heads: int) -> None:
    sizes = dict(hidden_size=hidden, intermediate_size=4 * hidden, num_hidden_layers=layers, num_attention_heads=heads)
    config = AutoConfig.for_model("gpt_neox", **sizes, vocab_size=VOCABULARY, max_position_embeddings=LENGTH)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def main(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    write_data(root / "rows.jsonl", np.full(STEPS * EXAMPLES, LENGTH), 0.0, VOCABULARY)
    for name, shape in SHAPES.items():
        write_model(root / name, *shape)
        result = product.train(root / name, root / "rows.jsonl", EXAMPLES, max_steps=STEPS).summary()
        print(f"Pythia {name}: {result['tokens_per_s']:,} tokens/s, {result['driver_gib']} GiB", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
