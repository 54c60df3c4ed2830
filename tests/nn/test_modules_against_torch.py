import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tilework as tw
from tilework import nn

IMAGE, ROWS = (3, 4, 6, 5), (5, 8)


def layer(name, shape, *arguments, **options):
    return pytest.param(name, shape, arguments, options, id=name)


LAYERS = [
    layer("Linear", ROWS, 8, 3),
    layer("Conv1d", (2, 4, 9), 4, 6, 3, padding="same", padding_mode="circular", groups=2),
    layer("Conv2d", IMAGE, 4, 5, (3, 2), 2, 1, bias=False),
    layer("ConvTranspose1d", (2, 4, 5), 4, 6, 3, 2, 1, 1, 2),
    layer("BatchNorm1d", ROWS, 8, momentum=None),
    layer("BatchNorm2d", IMAGE, 4, momentum=0.3),
    layer("BatchNorm3d", (*IMAGE, 2), 4, affine=False, track_running_stats=False),
    layer("InstanceNorm1d", ROWS, 5),
    layer("InstanceNorm2d", IMAGE, 4, momentum=0.3, affine=True, track_running_stats=True),
    layer("LayerNorm", IMAGE, (6, 5), bias=False),
    layer("RMSNorm", ROWS, 8),
    layer("GroupNorm", IMAGE, 2, 4),
    layer("PReLU", IMAGE, 4),
    layer("MaxPool2d", IMAGE, 3, 2, 1),
    layer("AvgPool1d", (2, 4, 9), 2, ceil_mode=True),
    layer("AdaptiveAvgPool2d", IMAGE, 1),
    layer("Upsample", IMAGE, scale_factor=2),
    layer("Flatten", IMAGE, 1, 2),
    layer("Unflatten", ROWS, 1, (2, -1)),
]
ACTIVATIONS = (
    "ReLU GELU SiLU Sigmoid Tanh LeakyReLU ELU Hardtanh ReLU6 Hardsigmoid Hardswish Softplus "
    "LogSigmoid Mish Identity"
)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def pair(name, *arguments, **options):
    torch.manual_seed(0)
    ours, theirs = (getattr(each, name)(*arguments, **options) for each in (nn, torch.nn))
    assert [*ours.state_dict()] == [*theirs.state_dict()]
    assert [*ours.named_parameters()] == [*dict(theirs.named_parameters())]
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def assert_matches(ours, theirs):
    assert ours.shape == theirs.shape
    assert_allclose(ours, theirs.detach(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "shape", "arguments", "options"), LAYERS)
def test_a_layer_follows_pytorch_in_training_and_after(name, shape, arguments, options):
    ours, theirs = pair(name, *arguments, **options)
    run = tw.jit(ours)
    for seed, is_training in enumerate([True, True, False]):
        x = normal(*shape, seed=seed) + seed
        ours.train(is_training), theirs.train(is_training)
        assert_matches(run(tw.asarray(x)), theirs(torch.tensor(x)))
    for own, other in zip(ours.buffers(), theirs.buffers(), strict=True):
        assert_matches(own, other)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (400, 300)),
        ("Embedding", (400, 300)),
        ("Conv3d", (20, 300, 3)),
        ("ConvTranspose2d", (20, 300, 3)),
        ("MultiheadAttention", (300, 3)),
        ("BatchNorm1d", (4,)),
        ("GRU", (200, 100)),
    ],
)
def test_a_layer_starts_from_pytorchs_distribution(name, arguments):
    tw.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (getattr(each, name)(*arguments).state_dict() for each in (nn, torch.nn))
    tw.evaluate(ours)
    for key, x in theirs.items():
        assert_same_distribution(ours[key], x)


def assert_same_distribution(ours, theirs):
    points = [0.02, 0.25, 0.5, 0.75, 0.98]
    own, other = (np.quantile(np.asarray(x), points) for x in (ours, theirs))
    assert_allclose(own, other, atol=3 * (other[-1] - other[0]) / math.sqrt(ours.size))


def test_initializers_draw_from_pytorchs_distributions():
    tw.manual_seed(0), torch.manual_seed(0)
    for name, *arguments in [
        ("xavier_normal_", 2.0),
        ("kaiming_uniform_", 0.3),
        ("kaiming_normal_", 0, "fan_out", "relu"),
        ("trunc_normal_", 1.0, 2.0, 0.5, 6.0),
    ]:
        ours = getattr(nn.init, name)(tw.zeros((200, 100, 5)), *arguments)
        theirs = getattr(torch.nn.init, name)(torch.zeros(200, 100, 5), *arguments)
        assert_same_distribution(ours, theirs)


@pytest.mark.parametrize("shape", [(9, 4), (3, 2, 4)])
def test_orthogonal_weights_are_so_along_their_shorter_side(shape):
    tw.manual_seed(0)
    x = tw.zeros(shape)
    assert nn.init.orthogonal_(x, 2.0) is x and (x.shape, x.dtype) == (shape, tw.float32)
    assert_allclose(np.linalg.svd(x.numpy().reshape(shape[0], -1))[1], 2, rtol=1e-6)


def test_one_hot_matches_and_refuses_an_id_outside_the_classes():
    ids = np.array([[0, 3], [2, 2]])
    for function, count in ((nn.one_hot, -1), (tw.jit(nn.one_hot), 6)):
        expected = torch.nn.functional.one_hot(torch.tensor(ids), count).numpy()
        np.testing.assert_array_equal(
            function(tw.asarray(ids), count).numpy(), expected, strict=True
        )
    for stray in (-1, 6):
        with pytest.raises(tw.IndexOutOfRangeError):
            nn.one_hot(tw.asarray([[0, stray], [1, 1]]), 6).numpy()


def test_activations_and_their_gradients_match_at_the_corners():
    points = np.array([[-90, -3, -1, -0.3, 0, 0.4, 1, 3, 6, 25, 90]], np.float32)
    layers = [pair(name) for name in ACTIVATIONS.split()] + [pair("LogSoftmax", dim=1)]

    @tw.jit
    def run(x):
        return [(f(x), tw.grad(lambda x, f=f: f(x).sum())(x)) for f, _ in layers]

    for (y, gradient), (_, theirs) in zip(run(tw.asarray(points)), layers, strict=True):
        x = torch.tensor(points, requires_grad=True)
        assert_matches(y, theirs(x))
        assert_matches(gradient, torch.autograd.grad(theirs(x).sum(), x)[0])


def flat(tree):
    return [x for part in tree for x in flat(part)] if isinstance(tree, tuple | list) else [tree]


def converted(tree, convert):
    return [converted(x, convert) for x in tree] if isinstance(tree, list) else convert(tree)


def assert_trains_alike(ours, theirs, inputs, device=None):
    def loss(model, inputs):
        results = flat(model(*inputs))
        return sum((y * y).mean() for y in results), results

    given = converted(inputs, lambda x: tw.asarray(x, device=device))
    step = tw.jit(tw.grad(loss, has_aux=True))
    gradients, results = step(ours.to(device), given)
    total, expected = loss(theirs, converted(inputs, torch.tensor))
    total.backward()
    expected += [x.grad for x in theirs.parameters()]
    for own, other in zip([*results, *gradients.values()], expected, strict=True):
        assert_matches(own, other)
    return step


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        (
            "LSTM",
            {"num_layers": 2, "bidirectional": True, "batch_first": True},
            [normal(2, 3, 4), [normal(4, 2, 5), normal(4, 2, 5, seed=1)]],
        ),
        ("GRU", {"bias": False}, [normal(3, 4)]),
        ("RNNCell", {"nonlinearity": "relu"}, [normal(2, 4), normal(2, 5)]),
        ("LSTMCell", {}, [normal(4)]),
        ("GRUCell", {}, [normal(2, 4), normal(2, 5)]),
    ],
)
def test_a_recurrent_layer_and_its_gradients_match(name, options, inputs):
    assert_trains_alike(*pair(name, 4, 5, **options), inputs)


def test_the_steps_of_a_long_sequence_share_their_kernels(device):
    ours, theirs = pair("RNN", 4, 5)
    step = assert_trains_alike(ours, theirs, [normal(60, 2, 4)], device)
    (compiled,) = step.compiled.values()
    assert len(compiled.program.kernels) < 60


@pytest.mark.parametrize(
    ("kind", "options", "inputs"),
    [
        ("Encoder", {"activation": "gelu"}, [normal(3, 2, 8), normal(3, 3)]),
        ("Decoder", {"norm_first": True, "batch_first": True}, [normal(2, 3, 8), normal(2, 4, 8)]),
    ],
)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_and_its_gradients_match(kind, options, inputs):
    layers = pair(f"Transformer{kind}Layer", 8, 2, 16, 0.0, **options)
    ours, theirs = (
        getattr(library, f"Transformer{kind}")(layer, 2, library.LayerNorm(8))
        for library, layer in zip((nn, torch.nn), layers, strict=True)
    )
    torch.nn.init.normal_(theirs.norm.weight)
    ours.load_state_dict(theirs.state_dict())
    assert_trains_alike(ours, theirs, inputs)


def test_functions_stay_finite_where_they_saturate():
    x = np.array([[-95, -89, -30, 0.5, 30], [0, 0, 0, 0, 0]], np.float32)

    def functions(library, x):
        return [
            library.binary_cross_entropy(library.sigmoid(x), (x == x) * 1.0, reduction="none"),
            library.normalize(x, 3, eps=0.1),
            library.cosine_similarity(x, x[:1] + 9, eps=0.1),
        ]

    def loss(library, x):
        return sum(y.sum() for y in functions(library, x))

    ours = tw.jit(lambda x: [tw.grad(loss, 1)(nn, x), *functions(nn, x)[1:]])(tw.asarray(x))
    given, library = torch.tensor(x, requires_grad=True), torch.nn.functional
    theirs = [*torch.autograd.grad(loss(library, given), given), *functions(library, given)[1:]]
    for own, other in zip(ours, theirs, strict=True):
        assert_matches(own, other)


def test_losses_and_their_gradients_match():
    x, y, weight = normal(4, 5) * 2, normal(4, 5, seed=1), np.abs(normal(5, seed=2))
    y[0, 0], classes = x[0, 0], np.array([4, -100, 0, 0])
    chances = np.clip(y / 2 + 0.5, 0, 1)
    cases = [
        ("MSELoss", x, y, {}),
        ("L1Loss", x, y, {"reduction": "sum"}),
        ("SmoothL1Loss", x, y, {"beta": 0.5}),
        ("HuberLoss", x, y, {"delta": 2.0, "reduction": "none"}),
        ("BCELoss", 1 / (1 + np.exp(x)), chances, {"weight": weight}),
        ("BCEWithLogitsLoss", np.round(x) * 40, chances, {"pos_weight": weight}),
        ("KLDivLoss", x, chances, {"reduction": "batchmean"}),
        ("KLDivLoss", x, y, {"reduction": "sum", "log_target": True}),
        ("NLLLoss", x, classes, {"weight": weight}),
        ("CrossEntropyLoss", x, classes, {"weight": weight, "label_smoothing": 0.1}),
    ]

    def build(library, convert, name, x, target, options):
        options = {k: convert(v) if v is weight else v for k, v in options.items()}
        return getattr(library, name)(**options), convert(x), convert(target)

    built = [build(nn, tw.asarray, *case) for case in cases]
    assert not any(loss.parameters() for loss, _, _ in built)
    run = tw.jit(
        lambda cases: [tw.value_and_grad(lambda *a, f=f: f(*a).sum())(*a) for f, *a in cases]
    )
    for case, (value, gradient) in zip(cases, run(built), strict=True):
        loss, x, target = build(torch.nn, torch.tensor, *case)
        expected = loss(x.requires_grad_(), target).sum()
        assert_matches(value, expected)
        assert_matches(gradient, torch.autograd.grad(expected, x)[0])


def test_a_certain_and_wrong_probability_has_a_finite_loss():
    p, target = tw.asarray([0.0, 1.0, 0.0]), tw.asarray([1.0, 0.0, 0.0])
    assert nn.binary_cross_entropy(p, target, reduction="none").tolist() == [100, 100, 0]


def test_the_padding_row_of_an_embedding_stays_zero():
    table = nn.Embedding(4, 2, padding_idx=-1)
    gradient = tw.grad(lambda table: table(tw.asarray([3, 1, 1])).sum())(table)["weight"]
    assert table.weight[3].tolist() == [0, 0] and gradient[:, 0].tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize(
    ("options", "query", "key"),
    [({"batch_first": True}, (2, 3, 8), None), ({"kdim": 6, "vdim": 6}, (3, 2, 8), (3, 2, 6))],
)
def test_multihead_attention_matches_with_both_masks(options, query, key):
    ours, theirs = pair("MultiheadAttention", 8, 2, **options)
    masks = {
        "key_padding_mask": np.arange(6).reshape(2, 3) == 5,
        "attn_mask": ~np.tri(3, dtype=bool),
    }

    def run(module, convert):
        q = convert(normal(*query))
        k = q if key is None else convert(normal(*key, seed=1))
        return module(q, k, k, **{name: convert(x) for name, x in masks.items()})

    for own, other in zip(run(ours, tw.asarray), run(theirs, torch.tensor), strict=True):
        assert_matches(own, other)


def test_dropout_draws_afresh_in_a_jitted_function_as_it_does_outside(device):
    dropout, x, traces = nn.Dropout(0.25), tw.ones(4000, device=device), []
    jitted = tw.jit(lambda x: traces.append(1) or dropout(x))
    runs = []
    for functions in ([dropout] * 3, [jitted] * 3, [jitted, dropout, jitted]):
        tw.manual_seed(1)
        runs.append([function(x).tolist() for function in functions])
    assert runs[0] == runs[1] == runs[2] and runs[0][0] != runs[0][1] and len(traces) == 1
    assert_allclose(np.unique(runs), [0, 4 / 3])
    assert abs(np.mean(runs) - 1) < 0.02
    dropout.eval()
    assert jitted(x).tolist() == x.tolist()


def test_recomputing_drops_the_same_elements():
    def loss(x):
        return tw.recompute(lambda x: nn.dropout(x * x))(x).sum()

    for run in (tw.value_and_grad(loss), tw.jit(tw.value_and_grad(loss))):
        x = tw.arange(64.0)
        value, gradient = run(x)
        assert value.item() == (gradient.numpy() * x.numpy() / 2).sum()
        assert run(x)[1].tolist() != gradient.tolist()


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), tw.ArgumentError, "divisor"),
        (lambda: nn.MaxPool2d(), tw.ArgumentError, "kernel_size"),
        (lambda: nn.Sequential([nn.ReLU()]), tw.DTypeError, "modules"),
        (lambda: nn.Dropout(1.5)(tw.ones(2)), tw.ArgumentError, "from 0 to 1"),
        (lambda: nn.BatchNorm2d(3)(tw.ones((2, 3))), tw.ShapeError, "4 axes"),
        (lambda: nn.LayerNorm(3)(tw.ones((3, 2))), tw.ShapeError, "last axes"),
        (lambda: nn.mse_loss(tw.ones((3, 1)), tw.ones(3)), tw.ShapeError, "target"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
