"""Refreshes the `parameters` fields of tests/published_models.json with transformers' counts.

A count covers the text decoder and its head, a tied head once. It leaves out towers, prediction layers and what
transformers holds as buffers: the routers' selection biases and Gemma 4's `layer_scalar`.

Usage: python tests/count_published_models.py
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

MODELS = Path(__file__).resolve().parent / "published_models.json"
# Types that transformers knows only under another name.
ALIASES = {"kimi_k2": "deepseek_v3"}


def count(config: dict[str, Any]) -> int:
    """Takes the tie from the decoder's own settings: Mistral 3's wrapper defaults to tied even where it is not."""
    settings = copy.deepcopy(config.get("text_config", config))
    model_type = settings.pop("model_type")
    text = AutoConfig.for_model(ALIASES.get(model_type, model_type), **settings)
    with torch.device("meta"):
        decoder = AutoModel.from_config(text)
    head = 0 if text.tie_word_embeddings else text.vocab_size * text.hidden_size
    return head + sum(parameter.numel() for parameter in decoder.parameters())


def main() -> None:
    models = json.loads(MODELS.read_text())
    for name, model in models.items():
        model["parameters"] = count(model["config"])
        print(f"{name}: {model['parameters']:,} (advertised {model['advertised_billions']}B)")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(model)}" for name, model in models.items())
    MODELS.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
