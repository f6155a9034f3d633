"""Optimisers against PyTorch's, files of tensors, and resuming a run."""

import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from oracle import open_device

import lazygraph as lg
from lazygraph import nn, optim

START = np.random.default_rng(0).standard_normal((3, 5), np.float32)
GRADS = np.random.default_rng(1).standard_normal((4, 3, 5), np.float32)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"betas": (0.0, 0.9), "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
)
def test_steps_match_pytorch_while_the_rate_changes(device, name, options):
    weights, peer = {"layers": [lg.asarray(START)]}, torch.tensor(START, requires_grad=True)
    ours, theirs = (
        getattr(optim, name)(weights, **options),
        getattr(torch.optim, name)([peer], **options),
    )
    step = lg.jit(lambda grad: ours.step({"layers": [grad]}))
    for grad, rate in zip(GRADS, (0.5, 0.1, 0.3, 0.2)):
        ours.lr = theirs.param_groups[0]["lr"] = rate
        peer.grad = torch.tensor(grad)
        step(grad), theirs.step()
        np.testing.assert_allclose(weights["layers"][0].numpy(), peer.detach(), 1e-6, 1e-6)
    assert (step.captures, int(ours.steps), float(ours.lr)) == (1, 4, np.float32(0.2))


@pytest.mark.parametrize(("limit", "order"), [(1, 2), (100, 2), (1, np.inf)])
def test_clipping_matches_pytorch(limit, order):
    peers = [torch.zeros(3, 5) for _ in GRADS]
    for peer, grad in zip(peers, GRADS):
        peer.grad = torch.tensor(grad)
    expected = torch.nn.utils.clip_grad_norm_(peers, limit, order)
    clipped, norm = optim.clip_grad_norm(dict(enumerate(lg.asarray(GRADS))), limit, order)
    np.testing.assert_allclose(norm.numpy(), expected, 1e-6)
    np.testing.assert_allclose(
        [clipped[n].numpy() for n in range(4)], [p.grad for p in peers], 1e-6
    )
    assert np.array_equal(optim.clip_grad_value([lg.asarray(START)], 0.5)[0], START.clip(-0.5, 0.5))


def test_strided_half_and_scalar_parameters_are_updated():
    whole = lg.asarray(START)
    weights = [whole.T[::2], lg.ones((), lg.bfloat16)]
    optim.SGD(weights, lr=0.5, momentum=0.5).step([lg.asarray(GRADS[0]).T[::2], lg.ones(())])
    assert np.array_equal(whole, START - GRADS[0] * np.float32([0.5, 0, 0.5, 0, 0.5]))
    assert weights[1].item() == 0.5


def test_a_step_changes_all_or_nothing():
    model = nn.Linear(5, 3)
    optimizer, before = optim.SGD(model, lr=1), model.weight.numpy()
    with pytest.raises(ValueError, match="no gradient for 'bias'"):
        optimizer.step({"weight": lg.ones((3, 5))})
    with pytest.raises(ValueError, match=r"bias should have shape \(3,\)"):
        optimizer.step({"weight": lg.ones((3, 5)), "bias": lg.ones(1)})
    assert np.array_equal(model.weight, before) and int(optimizer.steps) == 0
    with pytest.raises(ValueError, match="lr must be"):
        optimizer.lr = -1


def test_files_open_in_pytorch_and_back(device, tmp_path):
    x, path = lg.asarray(START), tmp_path / "x.safetensors"
    tensors = {"view": x.T[::-1], "half": x.astype(lg.bfloat16), "one": x[0, 0] > 0, "none": x[:0]}
    lg.save(tensors, path)
    read = safetensors.torch.load_file(path)
    assert torch.equal(read["view"], torch.tensor(START).T.flip(0))
    assert torch.equal(read["half"], torch.tensor(START).bfloat16())
    for key, value in lg.load(path).items():
        assert (value.dtype, value.device) == (tensors[key].dtype, x.device)
        assert np.array_equal(value, tensors.pop(key))
    assert not tensors


def test_an_interrupted_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path, link = tmp_path / "x.safetensors", tmp_path / "latest"
    lg.save({"x": START}, path)
    path.chmod(0o640)
    link.symlink_to(path)

    def interrupted(arrays, draft):
        draft.write_bytes(b"half")
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(safetensors.numpy, "save_file", interrupted)
        lg.save({"x": -START}, path)
    assert np.array_equal(lg.load(path)["x"], START) and set(tmp_path.iterdir()) == {path, link}
    lg.save({"x": -START}, link)
    assert np.array_equal(lg.load(path)["x"], -START) and path.stat().st_mode & 0o777 == 0o640


def test_a_cut_file_is_refused(tmp_path):
    lg.save({"x": START}, path := tmp_path / "x.safetensors")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"cannot read .*x\.safetensors"):
        lg.load(path)


def test_the_documented_checkpoint_format_loads(tmp_path):
    """Files like this one are on users' disks."""
    one, path = np.ones(2, np.float32), tmp_path / "run.safetensors"
    file = {
        "model.weight": one * 2,
        "optimizer.lr": np.array(0.5, np.float32),
        "optimizer.step": np.array(7),
        "optimizer.weight.exp_avg": one * 3,
        "optimizer.weight.exp_avg_sq": one * 4,
        "random": np.array(5, np.uint64),
    }
    safetensors.numpy.save_file(file, path)
    optimizer = optim.AdamW(model := nn.RMSNorm(2))
    with pytest.raises(ValueError, match=r"unexpected weights optimizer\.weight\.exp_avg"):
        optim.load_checkpoint(path, model, optim.SGD(model))
    assert model.weight.tolist() == [1, 1]
    optim.load_checkpoint(path, model, optimizer)
    assert (model.weight.tolist(), int(optimizer.steps), int(lg.random.get_state())) == (
        [2, 2],
        7,
        5,
    )
    optim.save_checkpoint(path, model, optimizer)
    np.testing.assert_equal(safetensors.numpy.load_file(path), file)


RUN = """
import sys
import lazygraph as lg
from lazygraph import nn, optim

def run(path, steps, resume):
    lg.random.seed(int(resume))
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, 4, bias=False))
    optimizer = optim.AdamW(model, lr=0.1)
    if resume:
        optim.load_checkpoint(path, model, optimizer)

    @lg.jit
    def step():
        x = lg.random.uniform((8, 4))
        optimizer.step(lg.grad(lambda model: nn.functional.mse_loss(model(x), x))(model))

    for _ in range(steps):
        step()
        optimizer.lr *= 0.9
    optim.save_checkpoint(path, model, optimizer)
"""


def test_a_resumed_run_equals_an_unbroken_one(device, tmp_path):
    exec(RUN, names := {})
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    names["run"](whole, 6, resume=False)
    names["run"](halves, 3, resume=False)
    assert whole.read_bytes() != halves.read_bytes()
    command = [sys.executable, "-c", RUN + "run(sys.argv[1], 3, resume=True)", halves]
    subprocess.run(command, check=True, env=os.environ | {"LAZYGRAPH_DEVICE": device})
    assert whole.read_bytes() == halves.read_bytes()


def test_what_would_train_or_resume_wrongly_is_refused(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    second.weight = first.weight
    with pytest.raises(ValueError, match="a parameter comes twice"):
        optim.SGD({"first": first, "second": second})
    with pytest.raises(TypeError, match="give a device by keyword"):
        nn.RMSNorm(2, 1e-6, "cpu")

    optimizer, model = optim.SGD(first), [first, nn.Linear(2, 2).pack()]
    optim.save_checkpoint(tmp_path / "run.safetensors", model, optimizer)
    first.bias[...] = 7
    with pytest.raises(ValueError, match=r"load_checkpoint: model\.1\.weight"):
        optim.load_checkpoint(tmp_path / "run.safetensors", model, optimizer)
    assert first.bias.tolist() == [7, 7]

    optimizer.momentum = 0.9
    with pytest.raises(ValueError, match="made with no momentum"):
        optimizer.step(dict(first.named_parameters()))


def test_layers_in_plain_containers_are_trained_and_saved():
    model = nn.Module()
    model.stack = [nn.Linear(1, 1, bias=False), {"inner": nn.Linear(1, 1, bias=False)}]
    model._parent = [model]
    layers = [model.stack[0], model.stack[1]["inner"]]
    model.load_state_dict({"stack.0.weight": [[2.0]], "stack.1.inner.weight": [[3.0]]})
    grads = lg.grad(lambda _: layers[1](layers[0](lg.ones(1))).sum())(model)
    optim.SGD(model, lr=1).step(grads)
    assert [layer.weight.item() for layer in layers] == [-1, 1]
    assert not any(layer.training for layer in (model.eval(), *layers))
    with pytest.raises(TypeError, match=r"as lg\.load gives, got str"):
        model.load_state_dict("model.safetensors")


def test_a_model_that_moves_after_its_optimiser_is_made():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model)
    with pytest.raises(ValueError, match="move the model before"):
        optimizer.step(model.to(open_device("opencl")).state_dict())
    assert optimizer.steps.item() == 0
