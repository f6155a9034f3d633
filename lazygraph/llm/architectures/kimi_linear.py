"""Kimi Linear: delta attention that decays by channel, latent attention, and experts."""

from __future__ import annotations

from lazygraph import nn

from ..config import Config, layer_count
from ..layers.decoder import FULL, LINEAR, Block, Decoder, FeedForward, layer_types, rms_norm
from ..layers.latent import LatentAttention
from ..layers.mixture import Mixture


def build(config: Config) -> Decoder:
    config = _standard(config)
    norm, kinds = rms_norm(config), layer_types(config, lambda at: at == 0 or at % 4 != 0)
    first_sparse = config.size("first_k_dense_replace", 1, least=0)
    usual = ["dense" if at < first_sparse else "sparse" for at in range(len(kinds))]
    sparsity = config.each("mlp_layer_types", len(kinds), "dense", "sparse", default=usual)

    def mixer(kind: str) -> nn.Module:
        if kind == FULL:
            return LatentAttention(config)
        return nn.KimiDeltaAttention(
            config.size("hidden_size"),
            heads=config.size("linear_num_heads", 32),
            head_dim=config.size("linear_head_dim", 128),
            conv_size=config.size("linear_conv_kernel_dim", 4),
            eps=config.number("rms_norm_eps"),
        )

    def mlp(kind: str) -> nn.Module:
        if kind == "dense":
            return FeedForward(config)
        shared = config.size("num_shared_experts", 1, least=0)  # which make one wider network
        return Mixture(config, shared * config.size("moe_intermediate_size"), biased=True)

    layers = [Block(config, norm, mixer(a), mlp(b)) for a, b in zip(kinds, sparsity)]
    return Decoder(config, norm, layers, rotary=None)


def _standard(config: Config) -> Config:
    """The published checkpoint has names of its own for settings."""
    config.choice("moe_router_activation_func", "sigmoid")
    config.choice("mla_use_nope", True)
    for name in ("num_expert_group", "n_group", "moe_layer_freq"):
        config.choice(name, 1)
    linear = config.typed("linear_attn_config", dict, {})
    own = {
        "linear_num_heads": linear.get("num_heads"),
        "linear_head_dim": linear.get("head_dim"),
        "linear_conv_kernel_dim": linear.get("short_conv_kernel_size"),
        "norm_topk_prob": config.get("moe_renormalize"),
        "num_experts_per_tok": config.get("num_experts_per_token"),
        "num_shared_experts": config.get("n_shared_experts"),
    }
    if "full_attn_layers" in linear and not config.get("layer_types"):
        full = config.updated(linear).typed("full_attn_layers", list)
        own["layer_types"] = [
            FULL if at + 1 in full else LINEAR for at in range(layer_count(config))
        ]
    config = config.updated({name: value for name, value in own.items() if value is not None})
    defaults = {"rms_norm_eps": 1e-5, "norm_topk_prob": True, "routed_scaling_factor": 2.446}
    return config.updated({name: config.get(name, value) for name, value in defaults.items()})
