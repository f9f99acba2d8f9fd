"""Time a PyTorch stack on the benchmark: python peer.py DIR STACK DATA:MICRO[:ckpt][:exact][:lora] ...

Full fine-tune, bf16, fused AdamW, clipping at 1.0, examples in file order. One JSON line per case.
MICRO is the examples in a micro-batch; with several, as in 4/2, each is tried if the last ran out of memory.
`ckpt` turns gradient checkpointing on.
`lora` trains PEFT's adapters on attention and experts instead.
`exact` keeps fp32 master weights and moments: slower, and the reference for the loss curve.

stock     transformers, a loop over experts, padded batches
grouped   transformers' default: torch grouped_mm experts, padded batches
fms       fms-acceleration's ScatterMoE kernels, padding-free, Liger's norm, RoPE and loss
liger     Liger's fused MoE, padding-free, Liger's norm, RoPE and loss
compiled  grouped_mm experts, padding-free, each layer under torch.compile, Liger's loss

On the hybrid shapes, `compiled` has the scan kernels of peer_scans.py, and on the newer ones peer_attention.py and
peer_layers.py. `fms` and `liger` take GraniteMoe only.
TIMED_STEPS in the environment shortens a run.
"""

import gc
import importlib
import importlib.util
import json
import os
import statistics
import sys
import time
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AutoModelForCausalLM, logging
from transformers.models.granitemoe import modeling_granitemoe as granite

from peer_attention import Packing, packed_attention
from peer_layers import compile_layers
from peer_scans import SCANS, hide_scan_kernels
from shapes import EXAMPLES_PER_STEP, LEARNING_RATE, LORA, NEWER_TYPES, STEPS, WARM_STEPS

TIMED_STEPS = int(os.environ.get("TIMED_STEPS", STEPS - WARM_STEPS))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# These bound a reference's memory: the tokens in a batch, and the chunk of transformers' plain Mamba-2.
REFERENCE_TOKENS, REFERENCE_CHUNK = 4096, 64

Row = dict[str, list[int]]


def flat_attention(
    module: torch.nn.Module,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: None,
    scaling: float,
    bounds: torch.Tensor | None = None,
    longest: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Causal attention over a batch of equal rows (SDPA) or one flattened row (FlashAttention)."""
    if bounds is None:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        return out.transpose(1, 2), None
    q, k, v = (t[0].transpose(0, 1) for t in (q, k, v))
    out = torch.ops.aten._flash_attention_forward(
        q, k, v, bounds, bounds, longest, longest, 0.0, True, False, scale=scaling
    )[0]
    return out[None], None


def use_fms_experts() -> None:
    # The package's __init__ files need transformers 4; its kernels need only torch and Triton.
    spec = importlib.util.find_spec("fms_acceleration_moe")
    if spec is None or spec.origin is None:
        sys.exit("the fms stack needs: pip install --no-deps fms-acceleration-moe")
    root = Path(spec.origin).parent
    package = types.ModuleType("fms_kernels")
    package.__path__ = [str(root / "utils/scattermoe_utils/khd")]
    sys.modules["fms_kernels"] = package
    ops = importlib.import_module("fms_kernels.kernels.ops")

    def forward(self: Any, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        sorted_experts, order = torch.sort(experts.flatten())
        route = (sorted_experts, order, *ops.padded_block_indices(sorted_experts, self.num_experts))
        up, down = self.gate_up_proj.transpose(1, 2), self.down_proj.transpose(1, 2)
        gate, value = ops.scattered_experts(x, up, experts.shape[1], *route, grouped_out=True).chunk(2, -1)
        return ops.scattered_experts(F.silu(gate) * value, down, 1, *route, gates=weights, grouped_in=True)

    granite.GraniteMoeExperts.forward = forward


def use_liger_experts() -> None:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    granite.GraniteMoeExperts.forward = lambda self, x, experts, weights: LigerFusedMoEFunction.apply(
        x, self.gate_up_proj, self.down_proj, experts.int(), weights
    )


def use_liger_norm_and_rope() -> None:
    from liger_kernel.transformers.functional import liger_rms_norm
    from liger_kernel.transformers.rope import liger_rotary_pos_emb

    granite.GraniteMoeRMSNorm.forward = lambda self, x: liger_rms_norm(x, self.weight, self.variance_epsilon)
    granite.apply_rotary_pos_emb = liger_rotary_pos_emb


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_targets(rows: list[Row]) -> int:
    return sum(label != -100 for row in rows for label in row["labels"][1:])


def small_batches(rows: list[Row]) -> Iterator[list[Row]]:
    """Rows of like length, as many at a time as a reference has room for."""
    rows = sorted(rows, key=lambda row: -len(row["input_ids"]))
    while rows:
        size = max(1, REFERENCE_TOKENS // len(rows[0]["input_ids"]))
        yield rows[:size]
        rows = rows[size:]


def load(folder: Path, stack: str, dtype: torch.dtype = torch.bfloat16, lora: bool = False) -> Any:
    logging.disable_progress_bar()
    config = json.loads((folder / "config.json").read_text())
    dense = not (config.get("num_experts_per_tok") or config.get("top_k_experts"))
    is_newer = config["model_type"] in NEWER_TYPES
    AttentionInterface.register("flat", packed_attention if is_newer else flat_attention)
    # SDPA has no sinks.
    padded = "eager" if config["model_type"] == "gpt_oss" else "sdpa"
    model = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=dtype,
        device_map=DEVICE,
        attn_implementation=padded if stack in ("stock", "grouped") else "flat",
        experts_implementation="eager" if stack == "stock" or dense else "grouped_mm",
    )
    if lora:
        from peft import LoraConfig, inject_adapter_in_model

        inject_adapter_in_model(LoraConfig(**LORA), model)
    if stack == "compiled" and is_newer:
        compile_layers(model)
    elif stack == "compiled":
        for layer in model.model.layers:
            layer.compile()
    return model.train()


def load_reference(folder: Path, dtype: torch.dtype) -> Any:
    """The model with nothing but transformers' own code."""
    hide_scan_kernels()
    model = load(folder, "grouped", dtype)
    if model.config.model_type == "gpt_oss":
        # The grouped experts round their biases' gradients after every token.
        model.set_experts_implementation("eager")
    for module in model.modules():
        if hasattr(module, "chunk_size"):
            module.chunk_size = REFERENCE_CHUNK
    return model


def padded_loss(model: Any, rows: list[Row]) -> torch.Tensor:
    def pad(key: str, value: int) -> torch.Tensor:
        width = max(len(row[key]) for row in rows)
        return torch.tensor([row[key] + [value] * (width - len(row[key])) for row in rows]).to(DEVICE)

    # Padding is on the right and attention is causal, so no mask is needed: the faster SDPA path.
    return model(input_ids=pad("input_ids", 0), labels=pad("labels", -100), num_items_in_batch=1).loss


def flat_loss(model: Any, rows: list[Row]) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    lengths = [len(row["input_ids"]) for row in rows]
    ids = torch.tensor([t for row in rows for t in row["input_ids"]]).to(DEVICE)
    targets = torch.tensor([t for row in rows for t in row["labels"][1:] + [-100]])
    kept = (targets != -100).nonzero()[:, 0]
    inputs: dict[str, Any]
    if model.config.model_type in NEWER_TYPES:
        Packing.set(lengths, DEVICE)
        places = torch.arange(len(ids), device=DEVICE) - Packing.device_starts
        inputs = dict(input_ids=ids[None], position_ids=places[None])
    elif len(set(lengths)) == 1:
        inputs = dict(input_ids=ids.view(len(rows), -1))
    else:
        places = torch.cat([torch.arange(n) for n in lengths])[None].to(DEVICE)
        inputs = dict(
            input_ids=ids[None],
            longest=1024,
            position_ids=places,
            bounds=torch.tensor([0] + lengths).cumsum(0).int().to(DEVICE),
        )
        if model.config.model_type in SCANS:
            inputs.update(places=places, sequence_ids=((places == 0).cumsum(1) - 1).int())
    targets, kept = targets[kept].to(DEVICE), kept.to(DEVICE)
    hidden = model.model(**inputs).last_hidden_state.flatten(0, 1)[kept]
    if hasattr(model.config, "logits_scaling"):
        hidden = hidden / model.config.logits_scaling
    # An odd vocabulary puts cuBLAS on a slow path: pad it with rows that can never win.
    vocab, extra = model.config.vocab_size, -model.config.vocab_size % 64
    weight, bias = model.lm_head.weight, None
    if extra:
        weight, bias = F.pad(weight, (0, 0, 0, extra)), hidden.new_zeros(vocab + extra)
        bias[vocab:] = -1e4
    cap = getattr(model.config, "final_logit_softcapping", None)
    return liger_fused_linear_cross_entropy(
        hidden, weight, targets, bias, reduction="sum", softcap=cap, chunk_mem_const=8
    )


@torch.no_grad()
def update(optimizer: torch.optim.Optimizer, weights: list[torch.Tensor], masters: list[torch.Tensor]) -> torch.Tensor:
    if masters is not weights:
        for weight, master in zip(weights, masters, strict=True):
            master.grad, weight.grad = weight.grad.float(), None
    norm = torch.nn.utils.clip_grad_norm_(masters, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if masters is not weights:
        torch._foreach_copy_(weights, masters)
    return norm


def now() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def run(root: Path, stack: str, case: str) -> dict[str, Any]:
    data, micro, *options = case.split(":")
    rows = read_rows(root / f"{data}.jsonl")
    size, loss_of = EXAMPLES_PER_STEP[data], padded_loss if stack in ("stock", "grouped") else flat_loss
    model = load(root / "model", stack, lora="lora" in options)
    if "ckpt" in options:
        model.gradient_checkpointing_enable()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    masters = [w.detach().float() for w in weights] if "exact" in options else weights
    optimizer = torch.optim.AdamW(masters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    losses, norms, rates = [], [], []
    for step in range(WARM_STEPS + TIMED_STEPS):
        batch, start, total = rows[step * size : (step + 1) * size], now(), 0.0
        labelled = count_targets(batch)
        for at in range(0, size, int(micro)):
            loss = loss_of(model, batch[at : at + int(micro)]) / labelled
            loss.backward()
            total += loss.detach()
        norm = update(optimizer, weights, masters)
        rates.append(sum(len(row["input_ids"]) for row in batch) / (now() - start))
        losses.append(round(float(total), 4))
        norms.append(round(float(norm), 3))
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
    return dict(
        tokens_per_s=round(statistics.median(rates[WARM_STEPS:])),
        peak_gib=round(peak / 2**30, 1),
        loss=losses,
        grad_norm=norms,
    )


def report(root: Path, stack: str, case: str) -> bool:
    """Prints the case's line, and says whether it fitted in memory."""
    began = time.perf_counter()
    try:
        result = run(root, stack, case)
    except torch.OutOfMemoryError:
        result = dict(error="out of memory")
    print(json.dumps(dict(stack=stack, case=case, **result, wall_s=round(time.perf_counter() - began))), flush=True)
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return "error" not in result


def main(root: Path, stack: str, cases: list[str]) -> None:
    if stack in ("fms", "liger"):
        use_liger_norm_and_rope()
        (use_fms_experts if stack == "fms" else use_liger_experts)()
    model_type = json.loads((root / "model/config.json").read_text())["model_type"]
    if stack == "compiled" and model_type in SCANS:
        SCANS[model_type]()
        # A hybrid has two kinds of layer, each in several graphs.
        torch._dynamo.config.recompile_limit = 64
    for case in cases:
        data, micros, *options = case.split(":")
        for micro in micros.split("/"):
            if report(root, stack, ":".join([data, micro, *options])):
                break


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
