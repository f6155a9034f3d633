"""Layers, with PyTorch's names, arguments and state-dict keys."""

from . import functional
from .activations import (
    ELU,
    GELU,
    GLU,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from .convolution import CausalConv1d, Conv1d, Conv2d
from .delta_net import DeltaNetState, GatedDeltaNet, KimiDeltaAttention
from .experts import Experts, StackedLinear
from .layers import Dropout, Embedding, Flatten, Identity, Linear
from .losses import (
    BCELoss,
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HuberLoss,
    L1Loss,
    MSELoss,
    NLLLoss,
    SmoothL1Loss,
)
from .module import Module, ModuleList, Sequential
from .norms import BatchNorm1d, BatchNorm2d, LayerNorm, RMSNorm
from .pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    MaxPool1d,
    MaxPool2d,
)
from .recurrent import GRU, LSTM, GRUCell, LSTMCell

__all__ = [
    "ELU", "GELU", "GLU", "GRU", "LSTM", "AdaptiveAvgPool1d", "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d", "AdaptiveMaxPool2d", "AvgPool1d", "AvgPool2d", "BCELoss",
    "BCEWithLogitsLoss", "BatchNorm1d", "BatchNorm2d", "CausalConv1d", "Conv1d", "Conv2d",
    "CrossEntropyLoss", "DeltaNetState", "Dropout", "Embedding", "Experts", "Flatten", "GRUCell",
    "GatedDeltaNet", "Hardsigmoid", "Hardswish", "Hardtanh", "HuberLoss", "Identity",
    "KimiDeltaAttention", "L1Loss", "LSTMCell", "LayerNorm", "LeakyReLU", "Linear", "LogSigmoid",
    "LogSoftmax", "MSELoss", "MaxPool1d", "MaxPool2d", "Mish", "Module", "ModuleList", "NLLLoss",
    "RMSNorm", "ReLU", "ReLU6", "Sequential", "SiLU", "Sigmoid", "SmoothL1Loss", "Softmax",
    "Softplus", "StackedLinear", "Tanh", "functional",
]  # fmt: skip
