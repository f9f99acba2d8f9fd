"""Compiles the peer's layers for the newer families, once for each kind of layer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class BiasRows(torch.autograd.Function):
    """`bias[experts]`. Indexing's own backward pass adds thousands of rows onto each expert's, one at a time."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(experts)
        ctx.count = len(bias)
        return bias[experts]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [experts] = ctx.saved_tensors
        chosen = experts[:, None] == torch.arange(ctx.count, device=grad.device)
        return chosen.to(grad.dtype).T @ grad, None


def biased_experts(self: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """gpt-oss's experts as transformers' grouped_mm has them, but for the biases' gradients."""
    experts, order = chosen.flatten().sort()
    ends = (experts[:, None] <= torch.arange(self.num_experts, device=x.device)).sum(0).int()
    gate_up = F.grouped_mm(x[order // chosen.shape[1]], self.gate_up_proj, offs=ends)
    hidden = self._apply_gate(gate_up + BiasRows.apply(self.gate_up_proj_bias, experts))
    out = F.grouped_mm(hidden, self.down_proj, offs=ends) + BiasRows.apply(self.down_proj_bias, experts)
    back = torch.empty_like(order)
    back[order] = torch.arange(order.shape[0], device=x.device)
    return (out[back].view(*chosen.shape, -1) * weights[..., None]).sum(1)


def gemma_router(self: Any, x: Tensor) -> tuple[None, Tensor, Tensor]:
    """Gemma 4's router without indexing, whose backward pass torch 2.11 can miscompile here."""
    scores = self.proj(self.norm(x) * self.scale * self.scalar_root_size).float()
    chosen = scores.detach().topk(self.config.top_k_experts).indices
    is_chosen = chosen[..., None] == torch.arange(scores.shape[1], device=x.device)
    weights = (is_chosen * scores[:, None]).sum(-1).softmax(-1)
    return None, weights * (is_chosen * self.per_expert_scale.float()).sum(-1), chosen


def compiled_for_any_length(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    compiled = torch.compile(forward)

    def call(hidden: Tensor, *others: Any, **named: Any) -> Tensor:
        for tensor in (hidden, named["position_ids"], *named["position_embeddings"]):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return compiled(hidden, *others, **named)

    return call


def compile_layers(model: Any) -> None:
    for layer in model.model.layers:
        if model.config.model_type == "gpt_oss":
            type(layer.mlp.experts).forward = biased_experts
        if model.config.model_type == "gemma4_text":
            type(layer.router).forward = gemma_router
            # No layer of the 26B borrows keys and values, and one that stored them would need a graph of its own.
            layer.self_attn.store_full_length_kv = False
        layer.forward = compiled_for_any_length(layer.forward)
