"""The peer's attention over a packed row, with windows, sinks and unusual heads. To check it: python peer_attention.py

Equal sequences without a window go to cuDNN, and the rest to FlashAttention. Neither takes heads over 256, which are
multiplied out a block of queries at a time. The choice is hidden from torch.compile inside an operator, so that one
graph serves every micro-batch.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
WIDEST_FUSED_HEAD, QUERY_BLOCK = 256, 512


class Packing:
    """The sequences of the micro-batch in flight: set it before the forward pass, and keep it through the backward."""

    lengths: list[int]
    # Where each token's sequence starts, on the host and on the device.
    starts: Tensor
    device_starts: Tensor
    bounds: Tensor

    @classmethod
    def set(cls, lengths: list[int], device: str) -> None:
        bounds = torch.tensor([0, *itertools.accumulate(lengths)])
        cls.lengths, cls.starts = lengths, bounds[:-1].repeat_interleave(bounds.diff())
        cls.bounds, cls.device_starts = bounds.int().to(device), cls.starts.to(device)


# In every kernel, tensors are [tokens, heads, size], the logsumexp is [heads, tokens], and a window of 0 is none.
class Flash:
    """Values narrower than keys are padded."""

    @staticmethod
    def arguments(window: int, scale: float) -> tuple[tuple[Any, ...], dict[str, Any]]:
        longest = max(Packing.lengths)
        options = dict(scale=scale, window_size_left=window - 1, window_size_right=0)
        return (Packing.bounds, Packing.bounds, longest, longest, 0.0, not window), options

    @staticmethod
    def widen(it: Tensor, like: Tensor) -> Tensor:
        extra = like.shape[-1] - it.shape[-1]
        return F.pad(it, (0, extra)) if extra else it

    @classmethod
    def forward(cls, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> list[Tensor]:
        layout, options = cls.arguments(window, scale)
        out, lse, *_ = aten._flash_attention_forward.default(q, k, cls.widen(v, q), *layout, False, **options)
        return [out[..., : v.shape[-1]], lse]

    @classmethod
    def backward(
        cls, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int, scale: float
    ) -> list[Tensor]:
        (layout, options), size = cls.arguments(window, scale), v.shape[-1]
        grad, v, out = (cls.widen(it, q) for it in (grad, v, out))
        no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        dq, dk, dv = aten._flash_attention_backward.default(grad, q, k, v, out, lse, *layout, *no_dropout, **options)
        return [dq, dk, dv[..., :size]]


class Cudnn:
    has_refused = False

    @staticmethod
    def rows(*tensors: Tensor) -> list[Tensor]:
        return [it.unflatten(0, (len(Packing.lengths), -1)).transpose(1, 2) for it in tensors]

    @classmethod
    def forward(cls, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> list[Tensor]:
        kernel = aten._scaled_dot_product_cudnn_attention.default
        out, lse, *_ = kernel(*cls.rows(q, k, v), None, True, 0.0, True, False, scale=scale)
        return [out.transpose(1, 2).flatten(0, 1), lse.transpose(0, 1).flatten(1)]

    @classmethod
    def backward(
        cls, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int, scale: float
    ) -> list[Tensor]:
        kernel, length = aten._scaled_dot_product_cudnn_attention_backward.default, Packing.lengths[0]
        lse = lse.view(len(lse), -1, length).transpose(0, 1).contiguous()[..., None]
        seed = q.new_empty((), dtype=torch.int64)
        tensors = (*cls.rows(grad, q, k, v, out), lse, seed, seed, None, None, None)
        return [it.transpose(1, 2).flatten(0, 1) for it in kernel(*tensors, length, length, 0.0, True, scale=scale)]


class Blocks:
    """cuBLAS on each block of queries and the keys that it can see. It gives no logsumexp, and so takes no sinks."""

    @staticmethod
    def group(it: Tensor, k: Tensor) -> Tensor:
        """[key heads, tokens × the query heads of each, size]"""
        return it.unflatten(1, (k.shape[1], -1)).transpose(0, 1).flatten(1, 2)

    @staticmethod
    def ungroup(it: Tensor, tokens: int) -> Tensor:
        return it.unflatten(1, (tokens, -1)).transpose(0, 1).flatten(1, 2)

    @staticmethod
    def weights(q: Tensor, k: Tensor, window: int) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each block's rows of the grouped `q` and `k`, and its softmax."""
        tokens, share = k.shape[1], q.shape[1] // k.shape[1]
        places = torch.arange(tokens, device=q.device)
        earliest = Packing.device_starts.maximum(places - window + 1) if window else Packing.device_starts
        for start in range(0, tokens, QUERY_BLOCK):
            end = min(start + QUERY_BLOCK, tokens)
            # cuBLAS is slow on unaligned rows.
            rows, keys = slice(start * share, end * share), slice(int(Packing.starts[start]) // 64 * 64, end)
            unseen = (places[keys] > places[start:end, None]) | (places[keys] < earliest[start:end, None])
            scores = q[:, rows] @ k[:, keys].mT
            scores.unflatten(1, (-1, share)).masked_fill_(unseen[:, None], -torch.inf)
            yield rows, keys, scores.softmax(-1)

    @classmethod
    def forward(cls, q: Tensor, k: Tensor, v: Tensor, window: int, scale: float) -> list[Tensor]:
        tokens, lse = len(q), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
        q, k, v = (cls.group(it, k) for it in (q, k * scale, v))
        out = torch.cat([weights @ v[:, keys] for _, keys, weights in cls.weights(q, k, window)], 1)
        return [cls.ungroup(out, tokens), lse]

    @classmethod
    def backward(
        cls, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int, scale: float
    ) -> list[Tensor]:
        tokens = len(q)
        grad, q, k, v = (cls.group(it, k) for it in (grad, q, k * scale, v))
        dq, dk, dv = [], k.new_zeros(k.shape), v.new_zeros(v.shape)
        for rows, keys, weights in cls.weights(q, k, window):
            scores = aten._softmax_backward_data(grad[:, rows] @ v[:, keys].mT, weights, -1, weights.dtype)
            dq.append(scores @ k[:, keys])
            dk[:, keys] += scores.mT @ q[:, rows]
            dv[:, keys] += weights.mT @ grad[:, rows]
        return [cls.ungroup(it, tokens) for it in (torch.cat(dq, 1), dk * scale, dv)]


def by_best_kernel(q: Tensor, window: int, call: Callable[[Any], list[Tensor]]) -> list[Tensor]:
    if q.shape[-1] > WIDEST_FUSED_HEAD:
        return call(Blocks)
    if not window and len(set(Packing.lengths)) == 1 and not Cudnn.has_refused:
        try:
            return call(Cudnn)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            print(f"cuDNN refused, so the peer takes the slower FlashAttention: {error}", file=sys.stderr)
            Cudnn.has_refused = True
    return call(Flash)


@torch.library.custom_op("peer::attend", mutates_args=())
def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the logsumexp. Both include the sinks, which makes the kernels' own backward passes exact."""
    out, lse = by_best_kernel(q, window, lambda kernel: kernel.forward(q, k, v, window, scale))
    if sinks is not None:
        of_keys, lse = lse, torch.logaddexp(lse, sinks.float()[:, None])
        out.mul_((of_keys - lse).exp().T.contiguous()[..., None])
    return out.contiguous(), lse.contiguous()


@torch.library.custom_op("peer::attend_backward", mutates_args=())
def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, window: int, scale: float
) -> list[Tensor]:
    gradients = by_best_kernel(q, window, lambda kernel: kernel.backward(grad, q, k, v, out, lse, window, scale))
    return [it.contiguous() for it in gradients]


def keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]


def differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, sinks, out, lse = ctx.saved_tensors
    if sinks is not None:
        shares = (sinks.float()[:, None] - lse).exp()
        sinks = -(shares.T * (grad.float() * out).sum(-1)).sum(0).to(sinks.dtype)
    return *attend_backward(grad.contiguous(), q, k, v, out, lse, *ctx.settings), sinks, None, None


def empty_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = q.shape[:2]
    return q.new_empty((tokens, heads, v.shape[-1])), q.new_empty((heads, tokens), dtype=torch.float32)


attend.register_fake(empty_results)
attend_backward.register_fake(lambda grad, q, k, v, *_: [it.new_empty(it.shape) for it in (q, k, v)])
attend.register_autograd(differentiate, setup_context=keep_for_backward)


def packed_attention(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """For transformers' AttentionInterface."""
    q, k, v = (it[0].transpose(0, 1).contiguous() for it in (q, k, v))
    return attend(q, k, v, s_aux, sliding_window or 0, scaling)[0][None], None


def plain_attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int, scale: float) -> Tensor:
    k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    places = torch.arange(len(q), device=q.device)
    back = places[:, None] - places
    unseen = (back < 0) | (back >= (window or len(q))) | (places < Packing.device_starts[:, None])
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(unseen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v)


def check(device: str) -> bool:
    """Each family's attention against float32, on equal and on uneven sequences."""
    # Key heads, key size, value size, window, sinks.
    cases = [(2, 64, 64, 128, True), (2, 64, 64, 0, True), (4, 256, 256, 128, False), (2, 512, 512, 0, False)]
    cases.append((8, 192, 128, 0, False))
    worst = []
    for (groups, key, value, window, has_sinks), lengths in itertools.product(cases, ([384] * 2, [300, 17, 290])):
        Packing.set(lengths, device)
        heads = [(8, value), (8, key), (groups, key), (groups, value)]
        grad, *ours = (torch.randn(sum(lengths), *it, device=device).bfloat16() for it in heads)
        ours += [torch.linspace(2, 8, 8, device=device).bfloat16()] * has_sinks
        exact = [it.float().requires_grad_() for it in ours]
        ours, rest = [it.requires_grad_() for it in ours], [None] * (not has_sinks) + [window, key**-0.5]
        got, want = attend(*ours, *rest)[0], plain_attention(*exact, *rest)
        gradients = torch.autograd.grad(got, ours, grad), torch.autograd.grad(want, exact, grad.float())
        pairs = [(got.detach(), want.detach()), *zip(*gradients, strict=True)]
        worst.append(float(torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max()))
        print(f"heads of {key}/{value}, window {window}, sinks {has_sinks}, {lengths}: error {worst[-1]:.4f}")
    return all(error < 0.02 for error in worst)


def time_wide_heads() -> None:
    """Gemma 4's global layer by blocks, and by the only fused kernel in PyTorch that takes it."""
    Packing.set([4096] * 2, "cuda")
    q, k, v = (torch.randn(8192, heads, 512, device="cuda").bfloat16().requires_grad_() for heads in (16, 2, 2))

    def fused() -> Tensor:
        return F.scaled_dot_product_attention(
            *Cudnn.rows(q, k.repeat_interleave(8, 1), v.repeat_interleave(8, 1)), is_causal=True
        )

    for name, run in (("blocks", lambda: attend(q, k, v, None, 0, 512**-0.5)[0]), ("memory-efficient kernel", fused)):
        for _ in range(3):
            start, out = time.perf_counter(), run()
            torch.autograd.grad(out, (q, k, v), out.detach())
            torch.cuda.synchronize()
        print(f"2 x 4096 tokens, heads of 512, {name}: {(time.perf_counter() - start) * 1000:.1f} ms")


if __name__ == "__main__":
    agrees = check("cuda")
    time_wide_heads()
    sys.exit(not agrees)
