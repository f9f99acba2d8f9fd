"""Write a benchmark's model and data: python workload.py DIR [SHAPE]

DIR/model           seeded random bf16 weights in the Hugging Face layout; by default of Granite 3B-A800M's shape
DIR/instruct.jsonl  short examples of uneven length, the prompt masked; 128 to a step
DIR/long.jsonl      4096-token examples; 8 to a step
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from shapes import EXAMPLES_PER_STEP, HEADLINE, SHAPES, STEPS


def write_model(folder: Path, shape: dict[str, Any]) -> None:
    config = AutoConfig.for_model(
        **shape, max_position_embeddings=4096, bos_token_id=0, eos_token_id=0, pad_token_id=0, use_cache=False
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Freshly initialised attention is almost uniform, which would hide a wrong kernel: sharpen it.
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight.data *= 4
        # A fresh scan forgets within a token or two. These steps are Mamba-2's own, from 0.001 to 0.1.
        if name.endswith("dt_bias"):
            weight.data.uniform_(-6.9, -2.3)
    model.save_pretrained(folder)


def write_data(path: Path, lengths: np.ndarray, masked_share: float, vocabulary: int) -> None:
    """Token ids follow Zipf's law, as text does, so that experts are loaded unevenly."""
    rng = np.random.default_rng(1)
    weights = 1.0 / np.arange(1, vocabulary)
    ids = 1 + rng.choice(vocabulary - 1, size=int(lengths.sum()), p=weights / weights.sum())
    with path.open("w") as out:
        for example in np.split(ids, np.cumsum(lengths)[:-1]):
            row, cut = example.tolist(), int(len(example) * masked_share)
            print(json.dumps({"input_ids": row, "labels": [-100] * cut + row[cut:]}), file=out)


def write_workload(root: Path, shape: dict[str, Any]) -> None:
    write_model(root / "model", shape)
    count = {data: examples * STEPS for data, examples in EXAMPLES_PER_STEP.items()}
    uneven = np.random.default_rng(0).lognormal(4.8, 0.6, count["instruct"]).clip(16, 1024).astype(int)
    write_data(root / "instruct.jsonl", uneven, 0.4, shape["vocab_size"])
    write_data(root / "long.jsonl", np.full(count["long"], 4096), 0.0, shape["vocab_size"])


if __name__ == "__main__":
    write_workload(Path(sys.argv[1]), SHAPES[sys.argv[2] if len(sys.argv) > 2 else HEADLINE])
