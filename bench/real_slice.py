"""Check the kernels on a real Granite's outliers, which random weights lack.

python real_slice.py cut DIR MODEL DATA.jsonl   needs the real model, but no GPU
python real_slice.py check DIR                  needs only the 20 MB of DIR; on a CPU, it checks FP8's rounding alone

The slice is a model of one layer: a real layer's norms, attention and busiest experts. Its embedding table holds the
hidden states that enter that layer on the first rows of the pretokenized DATA, and its examples read them in order.
A token whose routing is a tie within bf16's rounding has no target: either choice is right, and their gradients differ.
"""

import copy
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

LAYER, EXPERTS, TOP_K, EXAMPLES = 12, 4, 2, 4
# Between router logits: four times the deviation of transformers' own in bf16.
TIE = 0.01
CASES: dict[str, dict[str, Any]] = {
    "this card's kernels": {},
    "the portable kernels": {"env": {"FLASHOVER_PORTABLE_KERNELS": "1"}},
    "FP8": {"fp8": True},
}


@torch.no_grad()
def write_examples(folder: Path, lengths: list[int]) -> None:
    model, routed = peer.load(folder, "stock", torch.float32), []
    router = model.model.layers[0].block_sparse_moe.router
    router.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[0]))
    with (folder / "examples.jsonl").open("w") as out:
        for ids in torch.arange(sum(lengths)).split(lengths):
            model(input_ids=ids[None].to(model.device))
            logits = (routed.pop() @ next(router.parameters()).T).topk(TOP_K + 1).values.cpu()
            is_tied = logits[:, -2] - logits[:, -1] < TIE
            labels = ids.masked_fill(is_tied.roll(1), -100)
            print(json.dumps({"input_ids": ids.tolist(), "labels": labels.tolist()}), file=out)


@torch.no_grad()
def cut(folder: Path, model_name: str, data: Path) -> None:
    real: Any = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).model
    real.layers = real.layers[: LAYER + 1]
    real.float()
    layer, entering, routed = real.layers[LAYER], [], []
    layer.input_layernorm.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0][0]))
    layer.block_sparse_moe.experts.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[1].flatten()))
    for row in peer.read_rows(data)[:EXAMPLES]:
        real(input_ids=torch.tensor([row["input_ids"]]), use_cache=False)
    states, busiest = torch.cat(entering), torch.cat(routed).bincount().topk(EXPERTS).indices
    print(f"the largest activation is {states.abs().max():.0f}, the median {states.abs().median():.2f}")

    config = copy.deepcopy(real.config)
    config.update(dict(num_hidden_layers=1, num_local_experts=EXPERTS, num_experts_per_tok=TOP_K, pad_token_id=None))
    config.update(
        dict(vocab_size=len(states), embedding_multiplier=1.0, tie_word_embeddings=False, attention_dropout=0.0)
    )
    torch.manual_seed(0)
    piece: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    kept = {name: value[busiest] if "block_sparse_moe" in name else value for name, value in layer.state_dict().items()}
    piece.model.layers[0].load_state_dict(kept)
    piece.model.embed_tokens.weight.copy_(states)
    piece.save_pretrained(folder)
    write_examples(folder, [len(example) for example in entering])


def check(folder: Path) -> None:
    examples, dump = folder / "examples.jsonl", (folder / "gradients.out").resolve()
    exact, passed = gradients.reference(peer.load(folder, "stock", torch.float32), peer.read_rows(examples)), True
    print("transformers in bf16, for comparison: ", end="")
    gradients.agree(gradients.reference(peer.load(folder, "stock"), peer.read_rows(examples)), exact)
    for name, keys in CASES.items():
        product.train(folder, examples, EXAMPLES, max_steps=1, dump_gradients=str(dump), **keys)
        print(f"{name}: ", end="")
        passed &= gradients.agree(load_file(dump), exact)
        dump.unlink()
    sys.exit(not passed)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["cut", folder, model_name, data]:
            cut(Path(folder), model_name, Path(data))
        case ["check", folder]:
            check(Path(folder))
        case _:
            sys.exit(__doc__)
