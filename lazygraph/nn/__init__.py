"""Layers, with PyTorch's names, arguments and state-dict keys."""

from . import functional
from .delta_net import DeltaNetState, GatedDeltaNet
from .layers import CausalConv1d, Embedding, Linear, RMSNorm
from .module import Module, ModuleList, Sequential

__all__ = [
    "CausalConv1d", "DeltaNetState", "Embedding", "GatedDeltaNet", "Linear", "Module",
    "ModuleList", "RMSNorm", "Sequential", "functional",
]  # fmt: skip
