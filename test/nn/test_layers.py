"""Layers against PyTorch's: the state-dict keys, the results, and every gradient."""

import copy
import math

import numpy as np
import pytest
import torch

import lazygraph as lg
from lazygraph import nn
from lazygraph.nn import functional


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def leaves(tree):
    return [x for part in tree for x in leaves(part)] if isinstance(tree, tuple) else [tree]


def assert_close(got, expected, note=""):
    expected = expected.detach().numpy()
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), note
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(initial=1)
    np.testing.assert_allclose(got.numpy(), expected, 1e-5, 1e-5 * scale, err_msg=note)


def twins(build):
    """The layer from each library, with the same weights, none of them a constant."""
    torch.manual_seed(0)
    ours, theirs = build(nn), build(torch.nn)
    for parameter in theirs.parameters():
        parameter.data += torch.randn_like(parameter) / 8
    state = {key: value.numpy() for key, value in theirs.state_dict().items()}
    assert list(ours.state_dict()) == list(state)
    ours.load_state_dict(state)
    return ours, theirs


def compare(ours, theirs, x, *others):
    """`x` is differentiated if it is real, and the others are not."""
    is_real = x.dtype.kind == "f"
    peer_x = torch.tensor(x, requires_grad=is_real)
    theirs.zero_grad()
    expected = leaves(theirs(peer_x, *map(torch.tensor, others)))
    weights = [np.asarray(normal(1, *y.shape)[0]) for y in expected]
    torch.autograd.backward(expected, list(map(torch.tensor, weights)))

    def total(layer, x):
        results = leaves(layer(x, *map(lg.asarray, others)))
        return sum((y * lg.asarray(w)).sum() for y, w in zip(results, weights)), results

    differentiated = lg.grad(total, (0, 1) if is_real else (0,), has_aux=True)
    (grads, *of_x), results = lg.jit(differentiated)(ours, lg.asarray(x))
    for got, wanted in zip([*results, *of_x], [*expected, *[peer_x.grad] * is_real], strict=True):
        assert_close(got, wanted)
    assert list(grads) == [key for key, _ in theirs.named_parameters()]
    for key, parameter in theirs.named_parameters():
        assert_close(grads[key], parameter.grad, key)
    for key, buffer in theirs.named_buffers():
        assert_close(ours.state_dict()[key], buffer, key)


def check(source, *inputs):
    compare(*twins(lambda nn: eval(source, {**vars(nn)})), *inputs)


IMAGES, SIGNALS, STEPS = normal(2, 4, 9, 8), normal(2, 4, 11), normal(3, 2, 4)
LABELS = np.array([[3, -100, 0, 1, 1, 2, 0, 3, 3, 2, 1], [0] * 11])
TOKENS = np.array([[1, 0, 4], [1, 1, 2]])
CHANCES = 1 / (1 + np.exp(-SIGNALS[::-1]))
KINKS = np.array([-100, -6, -3, -1, -0.3, 0, 0.3, 1, 3, 6, 25, 100], np.float32)

EVERYWHERE = {
    "Sequential(Conv2d(4, 6, 3, padding=1, bias=False), BatchNorm2d(6), ReLU(), MaxPool2d(3, 2, 1),"
    " Conv2d(6, 4, (2, 3), (2, 1), (1, 2), (1, 2), groups=2), AdaptiveAvgPool2d(1), Flatten(),"
    " Identity(), Linear(4, 3))": [IMAGES],
    "Sequential(Conv1d(4, 8, 3, groups=4), SiLU(), AvgPool1d(2))": [SIGNALS],
    "Sequential(Embedding(5, 6, padding_idx=0), LayerNorm(6), GELU(), RMSNorm(6))": [TOKENS],
    "GRU(4, 3)": [STEPS],
    "LSTM(4, 3, batch_first=True)": [STEPS],
    "CrossEntropyLoss(label_smoothing=0.1)": [SIGNALS, LABELS],
}
OPTIONS = {
    "Conv2d(4, 70, 1, stride=2)": [IMAGES],
    "Conv2d(4, 3, (4, 3), padding='same', dilation=(1, 2), padding_mode='reflect')": [IMAGES[0]],
    "Conv1d(4, 2, 5, stride=3, padding=2, padding_mode='circular')": [SIGNALS],
    "MaxPool2d((2, 3), padding=1, dilation=(2, 1), ceil_mode=True)": [IMAGES.round()],  # with ties
    "MaxPool1d(9, 2, 3)": [SIGNALS.round()],
    "AvgPool2d(3, 2, 1, ceil_mode=True)": [IMAGES],
    "AvgPool1d(9, 4, 2, ceil_mode=True, count_include_pad=False)": [SIGNALS[0]],
    "AdaptiveAvgPool2d((None, 3))": [IMAGES],
    "AdaptiveMaxPool2d((3, 5))": [IMAGES.round()],
    "LayerNorm((4, 11), bias=False)": [SIGNALS],
    "BatchNorm1d(4)": [SIGNALS],
    "BatchNorm1d(4, affine=False, track_running_stats=False).eval()": [SIGNALS[..., 0]],
    "GRU(4, 3, 2, bias=False, bidirectional=True)": [STEPS, normal(4, 2, 3)],
    "LSTM(4, 3, 2, dropout=1.0, bidirectional=True)": [STEPS[:, 0]],
    "GRUCell(4, 3)": [STEPS[0], normal(2, 3)],
    "LSTMCell(4, 3)": [STEPS[0, 0]],
    "CrossEntropyLoss(label_smoothing=0.2, reduction='sum')": [SIGNALS, CHANCES],
    "NLLLoss(ignore_index=0, reduction='none')": [SIGNALS, LABELS.clip(0)],
    "BCELoss()": [CHANCES, CHANCES[::-1].copy()],
    "BCEWithLogitsLoss()": [KINKS, np.linspace(0, 1, 12, dtype=np.float32)],
    **{f"{loss}": [SIGNALS, CHANCES] for loss in ["MSELoss()", "L1Loss(reduction='sum')"]},
    **{f"{loss}": [SIGNALS, CHANCES] for loss in ["SmoothL1Loss(beta=0.5)", "HuberLoss(delta=2)"]},
}
ACTIVATIONS = [
    "ReLU()", "ReLU6()", "LeakyReLU(0.2)", "ELU(0.5)", "GELU()", "GELU('tanh')", "SiLU()", "Mish()",
    "Sigmoid()", "LogSigmoid()", "Tanh()", "Hardtanh()", "Hardsigmoid()", "Hardswish()", "GLU()",
    "Softplus()", "Softplus(2, 5)", "Softmax(0)", "LogSoftmax(0)",
]  # fmt: skip
OPTIONS |= dict.fromkeys(ACTIVATIONS, (KINKS,))


@pytest.mark.parametrize("source", EVERYWHERE)
def test_layers_match_pytorch(device, source):
    check(source, *EVERYWHERE[source])


@pytest.mark.parametrize("source", OPTIONS)
def test_options_match_pytorch(thorough_device, source):
    check(source, *OPTIONS[source])


def test_weighted_losses_match_pytorch(thorough_device):
    weight, tensor = np.array([0.5, 2, 1, 3], np.float32), {nn: lg.asarray, torch.nn: torch.tensor}
    labels = twins(lambda nn: nn.CrossEntropyLoss(tensor[nn](weight), label_smoothing=0.3))
    compare(*labels, SIGNALS, LABELS)
    binary = twins(lambda nn: nn.BCEWithLogitsLoss(pos_weight=tensor[nn](weight)))
    compare(*binary, SIGNALS[..., 0], CHANCES[..., 0])


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_tracks_batches_and_then_uses_them(thorough_device, momentum):
    ours, theirs = twins(lambda nn: nn.BatchNorm2d(4, momentum=momentum))
    for shift in (1, 5):
        compare(ours, theirs, IMAGES * shift + shift)
    compare(ours.eval(), theirs.eval(), IMAGES)


def test_packed_convolutions_copy_no_windows(device):
    """Deep enough for two trips, each of whole runs, and with rows that do not fill a tile."""

    def build(nn):
        first = nn.Conv2d(4, 200, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2, 1)
        return nn.Sequential(
            *first, nn.Conv2d(200, 5, 3, padding=1), nn.Flatten(), nn.Linear(60, 2)
        )

    ours, theirs = twins(build)
    result = ours.pack()(lg.asarray(IMAGES))
    windows = 2 * 4 * 3 * 9 * 200 * 4  # bytes, were they copied
    assert lg.plan(result).peak_bytes < windows
    assert_close(result, theirs(torch.tensor(IMAGES)))


def test_a_held_value_between_convolutions_keeps_its_order(thorough_device):
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()))
    inner, expected = ours(lg.asarray(IMAGES)), theirs(torch.tensor(IMAGES))
    doubled = inner * 2
    del inner
    assert_close(ours(doubled) + doubled, theirs(expected * 2) + expected * 2)
    assert_close(doubled, expected * 2)


def test_gradients_for_each_example(thorough_device):
    ours, theirs = twins(lambda nn: nn.Sequential(nn.Conv2d(4, 2, 3, 2, 1), nn.MaxPool2d(2)))
    grads = lg.vmap(lambda x: lg.grad(lambda model: model(x).sum())(ours))(lg.asarray(IMAGES))
    theirs(torch.tensor(IMAGES[1])).sum().backward()
    assert_close(grads["0.weight"][1], theirs[0].weight.grad)


def test_a_convolution_takes_a_run_time_length(thorough_device):
    ours, theirs = twins(lambda nn: nn.Conv1d(4, 6, 3, 2, 1, groups=2))
    length = lg.variable("length", 1, 11).bind(8)
    expected = theirs(torch.tensor(SIGNALS[..., :8])).detach()
    np.testing.assert_allclose(ours(lg.asarray(SIGNALS)[..., :length]), expected, atol=1e-5)


def test_jit_sees_a_layer_appended():
    run = lg.jit(model := nn.Sequential(nn.Identity()))
    assert run(lg.asarray(-1.0)).item() == -1
    model.append(nn.ReLU())
    assert run(lg.asarray(-1.0)).item() == 0


def test_nothing_is_loaded_into_a_packed_model():
    model = nn.Sequential(nn.RMSNorm(2), nn.Linear(2, 2, bias=False)).pack()
    with pytest.raises(ValueError, match=r"1\.weight: a packed weight"):
        model.load_state_dict({"0.weight": np.zeros(2), "1.weight": np.zeros((2, 2))})
    assert model[0].weight.tolist() == [1, 1]


def test_max_pool_passes_nan_on(thorough_device):
    x = np.array([[1, math.nan, 3, 2, -math.inf, -math.inf]], np.float32)
    assert_close(functional.max_pool1d(lg.asarray(x), 2), torch.max_pool1d(torch.tensor(x), 2))


def test_jit_sees_train_and_eval(device):
    model, x = nn.Sequential(nn.Dropout(0.25)), lg.ones(4000)
    run = lg.jit(lambda x: model(x))
    lg.random.seed(0)
    first, second = run(x).numpy(), run(x).numpy()
    assert set(first) == {0, np.float32(4 / 3)} and abs((first == 0).mean() - 0.25) < 0.03
    assert (first != second).any()
    model.eval()
    assert (run(x).numpy() == 1).all()
    model.train()
    assert (run(x).numpy() == 0).any()


def test_inplace_writes_its_argument():
    x = lg.asarray([-1.0, 2.0])
    functional.relu(x, inplace=True)
    assert x.tolist() == [0, 2]


def test_modules_name_move_and_load_their_tensors():
    model = nn.Sequential({"a": nn.Linear(2, 2), "b": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
    model.b.weight = model.a.weight
    model.register_buffer("mask", lg.ones(2), persistent=False)
    names = ["a.weight", "a.bias", "b.bias", "norm.weight", "norm.bias"]
    assert list(dict(model.named_parameters())) == names
    assert "mask" in dict(model.named_buffers()) and "mask" not in model.state_dict()

    wider = copy.deepcopy(model).to(lg.float64)
    assert wider.b.weight is wider.a.weight is not model.a.weight
    assert (wider.mask.dtype, wider.norm.num_batches_tracked.dtype) == (lg.float64, lg.int64)
    report = model[:2].load_state_dict({"a.bias": np.ones(2), "c": np.ones(1)}, strict=False)
    assert report == (["a.weight", "b.bias", "b.weight"], ["c"])
    assert model.a.bias.tolist() == [1, 1]


def test_a_module_moves_to_a_device(device):
    with lg.configure(device="cpu"):
        model = nn.BatchNorm1d(2)
    assert {x.device for x in model.to(device).state_dict().values()} == {lg.get_device(device)}


@pytest.mark.parametrize(
    ("source", "inputs", "error", "message"),
    [
        ("Conv2d(3, 2, 1)", [IMAGES], ValueError, r"conv2d: .* got \(2, 4, 9, 8\)"),
        ("Conv1d(4, 2, 7, dilation=2)", [SIGNALS], ValueError, "spans 13 does not fit"),
        ("Conv1d(4, 2, 3, stride=0)", [SIGNALS], ValueError, "stride should be"),
        ("MaxPool2d(2, padding=2)", [IMAGES], ValueError, "more than half"),
        ("LayerNorm(1)", [SIGNALS], ValueError, r"ends in \(1,\)"),
        ("BatchNorm1d(4)", [SIGNALS[:1, :, 0]], ValueError, "two values"),
        ("GRU(4, 3)", [STEPS, normal(1, 1, 3)], ValueError, "expected states"),
        ("MSELoss()", [normal(3, 1), normal(3)], ValueError, "target of shape"),
        ("MSELoss(reduction='max')", [SIGNALS, SIGNALS], ValueError, "mean, sum, none"),
        ("CrossEntropyLoss()", [normal(1, 3), [3]], IndexError, None),
        ("CrossEntropyLoss()", [normal(1, 3), [-1]], IndexError, None),
        ("Dropout(1.5)", [SIGNALS], ValueError, "from 0 to 1"),
        ("ReLU(slope=1)", [SIGNALS], TypeError, "ReLU: .*slope"),
    ],
)
def test_mistakes_are_named(source, inputs, error, message):
    with pytest.raises(error, match=message):
        eval(source, {**vars(nn)})(*map(lg.asarray, inputs)).numpy()


def test_pad_and_one_hot(thorough_device):
    x, classes = normal(1, 3, 4), np.array([[2, 0], [1, 2]])
    cases = [((2, 0, 0, 1), "constant", 7), ((1, 2), "reflect", None)]
    for options in [*cases, ((1, 2), "replicate", None), ((1, 2), "circular", None)]:
        expected = torch.nn.functional.pad(torch.tensor(x), *options)
        assert_close(functional.pad(lg.asarray(x), *options), expected)
    expected = torch.nn.functional.one_hot(torch.tensor(classes), 3)
    assert functional.one_hot(classes, 3).tolist() == expected.tolist()
    with pytest.raises(IndexError):
        functional.one_hot(classes, 2).numpy()
    with pytest.raises(IndexError):
        functional.one_hot(-lg.asarray(classes), 3).numpy()


def test_an_embedding_refuses_the_indices_that_pytorch_does(device):
    ours, theirs = nn.Embedding(200, 2), torch.nn.Embedding(200, 2)
    for wrong in (np.array([0, -1]), np.array([200]), np.array([-100], np.int32)):
        for layer, make in ((ours, lg.asarray), (theirs, torch.tensor)):
            with pytest.raises(IndexError):
                layer(make(wrong)).tolist()
    with pytest.raises(TypeError, match="integer indices, got bool"):
        ours(lg.ones(200, lg.bool))
    assert ours(np.array([127], np.int8)).tolist() == [ours.weight[127].tolist()]
    assert ours([]).shape == (0, 2)


def test_real_labels_are_named_as_the_cause():
    with pytest.raises(ValueError, match=r"expected integer labels .* got float32\[2\]"):
        functional.cross_entropy(lg.ones((2, 4)), lg.zeros(2))


def test_a_shared_layer_is_listed_once_and_saved_under_each_name():
    ours, theirs = (kind.Sequential(*[kind.Linear(2, 2)] * 2) for kind in (nn, torch.nn))
    assert dict(ours.named_modules()).keys() == dict(theirs.named_modules()).keys()
    assert list(ours.state_dict()) == list(theirs.state_dict())
