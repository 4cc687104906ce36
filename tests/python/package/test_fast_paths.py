"""Models that are large enough for the optimisations that tiny ones never meet, against PyTorch in float64."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import poptorch


def options(**settings):
    chosen = poptorch.Options()
    for key, value in settings.items():
        chosen._Popart.set(key, value)
    return chosen


def assert_near(found, expected, tolerance=2e-5):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * max(1, expected.abs().max())


class Scored(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        y = self.model(x)
        return poptorch.identity_loss((y.sin().sum() / y.numel() ** 0.5), "none")


def assert_like_pytorch(model, x, threads=(1, 2, 3, 16)):
    """Inference, before and after packing, and a step that moves each weight by its gradient."""
    exact, wide = copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x
    expected = exact.eval()(wide).detach()
    y = exact.train()(wide)
    (y.sin().sum() / y.numel() ** 0.5).backward()
    results = []
    for count in threads:
        own = copy.deepcopy(model)
        runner = poptorch.inferenceModel(copy.deepcopy(model).eval(), options(threads=count))
        outputs = [runner(x) for _ in range(6)]
        assert torch.equal(outputs[0], outputs[-1])
        assert_near(outputs[-1], expected)
        trainer = poptorch.trainingModel(Scored(own), options(threads=count), torch.optim.SGD(own.parameters(), lr=1))
        trainer(x)
        trainer.copyWeightsToHost()
        results.append([outputs[0], *(weight.detach().clone() for weight in own.parameters())])
    for found, weight in zip(results[0][1:], exact.parameters(), strict=True):
        assert_near(found, weight.detach() - (0 if weight.grad is None else weight.grad), 1e-4)
    for other in results[1:]:
        assert all(torch.equal(a, b) for a, b in zip(results[0], other, strict=True))


class Decoder(nn.Module):
    def __init__(self, width, heads, keep=slice(None)):
        super().__init__()
        self.heads, self.keep, self.embed = heads, keep, nn.Embedding(3000, width)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, ids):
        x = self.embed(ids)
        parts = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.attend(x).chunk(3, -1))
        x = x + F.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)
        return (x + self.mix(x))[:, self.keep]


@pytest.mark.parametrize(
    ("batch", "length", "width", "heads", "keep"),
    [(6, 128, 96, 3, slice(None)), (1, 301, 70, 2, slice(None)), (5, 77, 64, 4, -1), (3, 150, 48, 1, slice(3, 99, 7))],
)
def test_a_decoder(batch, length, width, heads, keep):
    torch.manual_seed(0)
    assert_like_pytorch(Decoder(width, heads, keep), torch.randint(3000, (batch, length)))


@pytest.mark.parametrize(("images", "side", "size", "stride"), [(1, 112, 3, 2), (1, 101, 3, 1), (3, 57, 5, 2)])
def test_an_inverted_residual_block(images, side, size, stride):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(12, 72, 1), nn.BatchNorm2d(72), nn.SiLU(),
        nn.Conv2d(72, 72, size, stride, size // 2, groups=72), nn.BatchNorm2d(72), nn.SiLU(),
        nn.Conv2d(72, 20, 1),
    )  # fmt: skip
    assert_like_pytorch(model, torch.randn(images, 12, side, side))


@pytest.mark.parametrize("activation", [nn.GELU("tanh"), F.silu, lambda x: x * x.cos() + x])
@pytest.mark.parametrize(
    "choose",
    [
        lambda y: y.masked_fill(y < y.topk(3, 1)[0][:, -1:], 0.0),
        lambda y: y * (y >= y.amax(1, keepdim=True)),
        lambda y: y * (y - y.amax(1, keepdim=True) == 0),
        lambda y: torch.where(y == F.max_pool1d(y, 3, 1, 1), y, 0),
    ],
)
def test_the_backward_pass_chooses_as_the_forward_pass_did(activation, choose):
    class Choosing(nn.Sequential):
        def forward(self, x):
            return self[1](choose(activation(self[0](x))))

    torch.manual_seed(0)
    assert_like_pytorch(Choosing(nn.Linear(20, 256), nn.Linear(256, 5)), torch.randn(256, 20), threads=[2])


def test_a_recurrent_layer():
    class Last(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    torch.manual_seed(0)
    assert_like_pytorch(Last(30, 70, 2, batch_first=True), torch.randn(3, 9, 30))


class Picking(nn.Module):
    """Random layers and views, of whose result only a part is read."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.linear, self.norm = seed, nn.Linear(6, 6), nn.LayerNorm(6)

    def forward(self, x):
        choose = random.Random(self.seed)
        x = self.linear(x)
        steps = [
            self.linear,
            self.norm,
            torch.tanh,
            lambda x: x + x.mean(choose.randrange(3), keepdim=True),
            lambda x: x * self.linear.bias,
            lambda x: x.softmax(choose.randrange(3)),
            lambda x: x.transpose(0, 1),
            lambda x: x.reshape(choose.choice([2, 3, 4]), -1, 6),
            lambda x: x @ x.transpose(1, 2) @ x / 9,
            lambda x: x.flip(1),
        ]
        for _ in range(choose.randrange(1, 6)):
            x = choose.choice(steps)(x)
        parts = [slice(None), slice(None), 0, -1, slice(1, None, 2), slice(0, 2)]
        return x[tuple(choose.choice(parts) for _ in range(3))]


@pytest.mark.parametrize("seed", range(40))
def test_only_a_part_is_read(seed):
    torch.manual_seed(seed)
    assert_like_pytorch(Picking(seed), torch.randn(3, 8, 6), threads=[2])


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_run_of_zeros_still_meets_what_is_not_finite(value):
    class Product(nn.Module):
        def forward(self, a, b):
            return a @ b

    torch.manual_seed(0)
    a, b = torch.rand(3, 100, 100).tril(), torch.rand(3, 100, 70)
    b[1, 90, 5] = value
    torch.testing.assert_close(
        poptorch.inferenceModel(Product())(a, b), (a[..., None] * b[:, None]).sum(2), equal_nan=True
    )


@pytest.mark.parametrize("megabytes", [0, 1, 1024])
def test_packed_weights_follow_the_weights(megabytes):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(400, 500), nn.Tanh(), nn.Linear(500, 300)), torch.randn(20, 400)
    runner = poptorch.inferenceModel(model, options(max_packed_megabytes=megabytes))
    trainer = poptorch.trainingModel(Scored(model), optimizer=torch.optim.SGD(model.parameters(), lr=0.1))

    def check():
        outputs = [runner(x) for _ in range(6)]
        for output in outputs:
            assert_near(output, model(x).detach())

    check()
    model.load_state_dict({name: -2 * weight for name, weight in model.state_dict().items()})
    runner.copyWeightsToDevice()
    check()
    trainer(x)
    trainer.copyWeightsToHost()
    runner.copyWeightsToDevice()
    check()


def rounded(x):
    return x.detach().bfloat16().double()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda: nn.Linear(301, 130), (77, 301)), (lambda: nn.Conv2d(50, 70, 3, stride=2, padding=1), (2, 50, 15, 13))],
)
def test_bf16_products_round_their_factors_and_nothing_else(layer, shape):
    torch.manual_seed(0)
    model, x = layer(), torch.randn(shape)
    exact = copy.deepcopy(model).double()
    exact.weight.data = rounded(model.weight)
    settings = {"product_precision": "bf16", "instruction_set": "portable16"}
    runner = poptorch.inferenceModel(model, options(**settings))
    for _ in range(6):
        assert_near(runner(x), exact(rounded(x)).detach())
    assert (runner(x) - model(x)).abs().max() > 1e-3

    y = exact(rounded(x))
    y.backward(rounded(y.cos() / y.numel() ** 0.5))
    expected = model.weight.detach() - exact.weight.grad
    poptorch.trainingModel(Scored(model), options(**settings), torch.optim.SGD(model.parameters(), lr=1))(x)
    # A gradient that lies on a tie may round either way.
    assert_near(model.weight.detach(), expected, 3e-4)
    assert not torch.equal(model.weight.detach().double(), rounded(model.weight))
