"""Where to find what a user of NumPy or PyTorch looks for in the namespace, and does not."""

import numpy as np

_INSTEAD = {
    "cat": "use lg.concat",
    "ndarray": "the class is lg.Tensor",
    "no_grad": "only lg.grad differentiates, and lg.stop_gradient makes a constant",
    "manual_seed": "use lg.random.seed",
    "set_default_device": "use lg.configure(device=...), or set LAZYGRAPH_DEVICE",
    **{name: f"use lg.random.{name}" for name in ["rand", "randn", "randint"]},
    **{
        name: f"use lazygraph.nn.functional.{name}"
        for name in ["sigmoid", "relu", "softmax", "log_softmax"]
    },
    **{
        name: f"it is not imported until you ask: `from lazygraph import {name}`"
        for name in ["distributed", "llm", "nn", "optim", "testing"]
    },
}


def missing(module: str, name: str) -> AttributeError:
    """For a name that one of our modules lacks. Its twin in NumPy may have it."""
    twin = np.linalg if module.endswith(".linalg") else np
    hint = _INSTEAD.get(name)
    if hint is None and not name.startswith("_") and callable(vars(twin).get(name)):
        hint = f"{twin.__name__}.{name} can take tensors, which it evaluates and copies to the host"
    return AttributeError(f"module {module!r} has no attribute {name!r}" + f"; {hint}" * bool(hint))
