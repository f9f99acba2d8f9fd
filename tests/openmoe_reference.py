"""OpenMoE in plain PyTorch, written from ColossalAI's definition of late 2023. transformers has no such model.

It runs a micro-batch without padding: attention sees one sequence at a time, and the experts see all tokens in order.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu


def shapes_of(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Every tensor of a checkpoint."""
    hidden, width, experts = config["hidden_size"], config["intermediate_size"], config["num_experts"]
    queries = config["num_attention_heads"] * config["head_dim"]
    mlp = {"gate_proj": (2 * width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    matrix = (config["vocab_size"], hidden)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": matrix, "lm_head.weight": matrix}
    shapes["model.norm.weight"] = (hidden,)
    for layer in range(config["num_hidden_layers"]):
        is_sparse = (layer + 1) % config["moe_layer_interval"] == 0
        own: dict[str, tuple[int, ...]] = {f"self_attn.{part}_proj.weight": (queries, hidden) for part in "qkv"}
        own["self_attn.o_proj.weight"] = (hidden, queries)
        own |= {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        own |= {f"{'extra_mlp' if is_sparse else 'mlp'}.{name}.weight": shape for name, shape in mlp.items()}
        if is_sparse:
            own["pre_extra_mlp_layernorm.weight"] = (hidden,)
            own["mlp.gate_weight"] = (experts, hidden)
            own["mlp.experts.wi_gate"] = (experts, hidden, 2 * width)
            own["mlp.experts.wi_up"] = (experts, hidden, width)
            own["mlp.experts.wo"] = (experts, width, hidden)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    return shapes


def gated(gates: Tensor, up: Tensor) -> Tensor:
    linear, gate = gates.chunk(2, -1)
    return linear * silu(gate) * up


class OpenMoe:
    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor]) -> None:
        self.config, self.weights = config, weights
        self.router_losses: list[Tensor] = []
        self.router_logits: list[Tensor] = []
        self.dropped = 0

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.weights[f"{name}.weight"] * x * (x.square().mean(-1, True) + self.config["rms_norm_eps"]).rsqrt()

    def linear(self, name: str, x: Tensor) -> Tensor:
        return x @ self.weights[f"{name}.weight"].T

    def mlp(self, name: str, x: Tensor) -> Tensor:
        activated = gated(self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x))
        return self.linear(f"{name}.down_proj", activated)

    def attention(self, name: str, x: Tensor) -> Tensor:
        size = self.config["head_dim"]
        angles = (torch.arange(len(x))[:, None] / 10000 ** (torch.arange(0, size, 2) / size)).repeat(1, 2)
        query, key, value = (self.linear(f"{name}.{p}_proj", x).view(len(x), -1, size).transpose(0, 1) for p in "qkv")

        def rotate(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, -1)
            return heads * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

        attended = scaled_dot_product_attention(rotate(query), rotate(key), value, is_causal=True, scale=1.0)
        return self.linear(f"{name}.o_proj", attended.transpose(0, 1).flatten(1))

    def mixture(self, name: str, x: Tensor, capacity_factor: float | None) -> Tensor:
        config, experts, top_k = self.config, self.config["num_experts"], self.config["router_topk"]
        logits = x @ self.weights[f"{name}.gate_weight"].T
        probabilities, chosen = logits.softmax(-1), logits.topk(top_k).indices
        load = torch.nn.functional.one_hot(chosen, experts).amax(1).float().mean(0)
        balance, z_loss = experts**2 * (load * probabilities.mean(0)).mean(), logits.logsumexp(-1).square().mean()
        self.router_losses.append(config["router_aux_loss_factor"] * balance + config["router_z_loss_factor"] * z_loss)
        self.router_logits.append(logits)

        capacity = len(x)
        if capacity_factor is not None:
            capacity = math.floor(top_k * capacity_factor * len(x) / experts)
            capacity = max(capacity + capacity % 2, config["router_min_capacity"])
        gates, up, down = (self.weights[f"{name}.experts.{part}"] for part in ["wi_gate", "wi_up", "wo"])
        output = torch.zeros_like(x)
        for expert in range(experts):
            # Every first choice queues before any second choice.
            queue = (expert == chosen.T).nonzero()[:, 1]
            tokens, self.dropped = queue[:capacity], self.dropped + len(queue[capacity:])
            result = gated(x[tokens] @ gates[expert], x[tokens] @ up[expert]) @ down[expert]
            output = output.index_add(0, tokens, probabilities[tokens, expert, None] * result)
        return output

    def logits(self, sequences: list[list[int]], capacity_factor: float | None) -> Tensor:
        self.router_losses, self.router_logits = [], []
        x = self.weights["model.embed_tokens.weight"][[token for ids in sequences for token in ids]]
        for layer in range(self.config["num_hidden_layers"]):
            name = f"model.layers.{layer}"
            normed = self.norm(f"{name}.input_layernorm", x).split([len(ids) for ids in sequences])
            x = x + torch.cat([self.attention(f"{name}.self_attn", sequence) for sequence in normed])
            if f"{name}.mlp.gate_weight" in self.weights:
                x = x + self.mixture(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x), capacity_factor)
                x = x + self.mlp(f"{name}.extra_mlp", self.norm(f"{name}.pre_extra_mlp_layernorm", x))
            else:
                x = x + self.mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", x))
        return self.linear("lm_head", self.norm("model.norm", x))

    def training_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """T5X's: smoothed labels less their own entropy, and the square of the log-sum-exp."""
        smoothing = self.config["label_smoothing"]
        labels = torch.full_like(logits, smoothing / (logits.shape[1] - 1)).scatter(1, targets[:, None], 1 - smoothing)
        divergence = (labels * (labels.log() - logits.log_softmax(-1))).sum(-1)
        losses: Tensor = divergence + self.config["z_loss_factor"] * logits.logsumexp(-1).square()
        return losses
