"""Mixtures of experts: how a token chooses among them, and the expert that all tokens share."""

from __future__ import annotations

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn.functional import linear, sigmoid, softmax

from ..config import Config
from .decoder import FeedForward


class Router(nn.Module):
    """Its weight stays float32, since a rounding error here picks another expert.

    Scores are a softmax. If `biased` they are sigmoids, and a bias sways only the choice.
    """

    def __init__(self, config: Config, biased: bool) -> None:
        count = config.size("num_experts", config.get("num_local_experts"))
        if (chosen := config.size("num_experts_per_tok")) > count:
            config.refuse("num_experts_per_tok", f"is {chosen}, of only {count} experts")
        self.count, self.chosen = count, chosen
        self.normalized = config.choice("norm_topk_prob", False, True)
        self.scale = config.number("routed_scaling_factor", 1)
        self.weight = lg.zeros((count, config.size("hidden_size")))
        self.e_score_correction_bias = lg.zeros(count) if biased else None

    def forward(self, x: lg.Tensor) -> tuple[lg.Tensor, lg.Tensor]:
        """Each token's experts, and their weights."""
        logits, bias = linear(x, self.weight), self.e_score_correction_bias
        scores = softmax(logits) if bias is None else sigmoid(logits)
        _, chosen = lg.top_k(logits if bias is None else scores + bias, self.chosen)
        weights = lg.take_along_axis(scores, chosen, axis=-1)
        if self.normalized:
            weights = weights / (weights.sum(-1, keepdims=True) + 1e-20)
        return chosen, weights * self.scale


class Mixture(nn.Module):
    """With a `shared_size`, every token also passes one more expert, which may be `gated`."""

    def __init__(
        self, config: Config, shared_size: int = 0, gated: bool = False, biased: bool = False
    ) -> None:
        config.choice("hidden_act", "silu", "swish")
        width = config.size("hidden_size")
        self.gate = Router(config, biased)
        self.experts = nn.Experts(self.gate.count, width, config.size("moe_intermediate_size"))
        self.shared_expert = FeedForward(config, shared_size) if shared_size else None
        self.shared_expert_gate = nn.Linear(width, 1, bias=False) if gated else None

    def forward(self, x: lg.Tensor) -> lg.Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        out = self.experts(tokens, *self.gate(tokens)).reshape(x.shape)
        if self.shared_expert is None:
            return out
        gate = sigmoid(self.shared_expert_gate(x)) if self.shared_expert_gate else 1
        return out + gate * self.shared_expert(x)
