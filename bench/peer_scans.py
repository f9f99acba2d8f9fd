"""Gives transformers' recurrent layers their authors' scan kernels, with packed sequences kept apart.

Gated DeltaNet takes fla-core 0.4.2, the last that runs on Hopper with Triton 3.6; it serves for timing only, since its
gated gradients are wrong there. Mamba-2 takes the Triton kernels of mamba-ssm's source. The convolutions and the gated
norms are left to torch.compile, since fla's tune themselves again for every size of batch.
"""

import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F


def hide_scan_kernels() -> None:
    """Leaves transformers its plain PyTorch scans. It looks for kernels when it first imports a model's code."""
    modules: dict[str, Any] = sys.modules
    modules.update(fla=None, mamba_ssm=None, causal_conv1d=None)


def kernel_of(package: str, module: str, name: str) -> Callable[..., Any]:
    """Skips the __init__ files, which import much more, and compiled extensions too."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        sys.exit(f"this shape's peer needs the package {package}")
    for folder in ("", ".ops", ".modules"):
        stand_in = sys.modules[package + folder] = types.ModuleType(package + folder)
        stand_in.__path__ = [spec.submodule_search_locations[0] + folder.replace(".", "/")]
    return torch.compiler.disable(getattr(importlib.import_module(f"{package}.ops.{module}"), name))


def convolve(x: torch.Tensor, conv: torch.nn.Conv1d, places: torch.Tensor | None) -> torch.Tensor:
    """[rows, tokens, channels]. `places` has each token's position in its sequence, if rows are packed."""
    taps = conv.weight[:, 0].float()
    total = x * taps[:, -1] if conv.bias is None else x * taps[:, -1] + conv.bias
    for back in range(1, taps.shape[1]):
        earlier = F.pad(x[:, :-back], (0, 0, back, 0)) * taps[:, -1 - back]
        total = total + (earlier if places is None else earlier * (places >= back)[..., None])
    return F.silu(total).to(x.dtype)


def use_delta_net_kernel() -> None:
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

    scan = kernel_of("fla", "gated_delta_rule", "chunk_gated_delta_rule")

    def forward(self: Any, hidden_states: torch.Tensor, **packing: Any) -> torch.Tensor:
        x = hidden_states
        qkv = convolve(self.in_proj_qkv(x), self.conv1d, packing.get("places"))
        q, k, v = qkv.split([self.key_dim, self.key_dim, self.value_dim], -1)
        q, k = (F.normalize(it.unflatten(-1, (self.num_k_heads, -1)).float(), dim=-1).to(x.dtype) for it in (q, k))
        q, k = (it.repeat_interleave(self.num_v_heads // self.num_k_heads, 2) for it in (q, k))
        v = v.unflatten(-1, (self.num_v_heads, -1)).contiguous()
        g = -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
        scanned = scan(q, k, v, g, self.in_proj_b(x).sigmoid(), cu_seqlens=packing.get("bounds"))[0]
        return self.out_proj(self.norm(scanned, self.in_proj_z(x).view_as(scanned)).flatten(2))

    qwen.Qwen3_5MoeGatedDeltaNet.forward = forward


def use_mamba_kernel() -> None:
    from transformers.models.granitemoehybrid import modeling_granitemoehybrid as granite

    scan = kernel_of("mamba_ssm", "triton.ssd_combined", "mamba_chunk_scan_combined")

    def forward(self: Any, hidden_states: torch.Tensor, **packing: Any) -> torch.Tensor:
        z, xbc, dt = self.in_proj(hidden_states).split([self.intermediate_size, self.conv_dim, self.num_heads], -1)
        state = self.n_groups * self.ssm_state_size
        x, b, c = convolve(xbc, self.conv1d, packing.get("places")).split([self.intermediate_size, state, state], -1)
        b, c = (it.unflatten(-1, (self.n_groups, -1)) for it in (b, c))
        options = dict(D=self.D, dt_bias=self.dt_bias, dt_softplus=True, seq_idx=packing.get("sequence_ids"))
        x, rates = x.unflatten(-1, (self.num_heads, -1)), -self.A_log.float().exp()
        return self.out_proj(self.norm(scan(x, dt, rates, b, c, self.chunk_size, **options).flatten(2), z))

    granite.GraniteMoeHybridMambaLayer.forward = forward


SCANS = {"qwen3_5_moe_text": use_delta_net_kernel, "granitemoehybrid": use_mamba_kernel}
