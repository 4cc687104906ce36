"""What the `float32` samples of `op_db` miss: special values, kinks, ties and other types."""

import math
from functools import partial

import pytest
import torch
from compiled import assert_like_eager, run_compiled, run_eager
from torch import special
from torch.nn import functional as F

import poptorch
from poptorch._capture.operator import operator_for

aten = torch.ops.aten

SPECIAL = [
    math.nan,
    math.inf,
    -math.inf,
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    2.5,
    -2.5,
    3.0,
    -3.0,
    6.0,
    30.0,
    -30.0,
    200.0,
]


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = {
    **named(torch, "abs acos acosh angle asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 expm1"),
    **named(torch, "floor frac isfinite isinf isnan isneginf isposinf lgamma log log10 log1p log2 logical_not logit"),
    **named(torch, "nan_to_num neg reciprocal round rsqrt sigmoid sign signbit sin sinc sinh sqrt square tanh trunc"),
    **named(special, "entr erfcx log_ndtr ndtri"),
    **named(F, "celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6 rrelu selu"),
    **named(F, "silu softplus softshrink softsign"),
    **{f"pow {power}": partial(torch.pow, exponent=power) for power in [0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5]},
    "power of 2": lambda x: 2**x,
    "clamp": lambda x: x.clamp(-1, 3),
    "clamp from below": lambda x: x.clamp(min=1),
    "clamp from above": lambda x: x.clamp(max=1),
    "clamp to one value": lambda x: x.clamp(1, 1),
    "clamp crossed": lambda x: x.clamp(3, -1),
    "clamp_min": lambda x: x.clamp_min(1),
    "threshold": lambda x: F.threshold(x, 1, -7),
    "celu with another alpha": lambda x: F.celu(x, 0.3),
    "logit with eps": lambda x: x.logit(0.25),
    "nan_to_num with numbers": lambda x: x.nan_to_num(1, 2, -3),
    "frexp": torch.frexp,
}

BINARY = {
    **named(torch, "add atan2 clamp_max clamp_min copysign div eq fmax fmin fmod ge gt hypot le logaddexp logaddexp2"),
    **named(torch, "logical_and logical_xor lt maximum minimum mul ne nextafter pow remainder sub xlogy"),
    "xlog1py": special.xlog1py,
    "div floor": partial(torch.div, rounding_mode="floor"),
    "div trunc": partial(torch.div, rounding_mode="trunc"),
    "clamp between": lambda x, y: x.clamp(y, y.new_tensor(3.0)),
    "clamp under": lambda x, y: x.clamp(y.new_tensor(1.0), y),
    "where": lambda x, y: torch.where(x > y, x, y),
}

# Their zeros have a sign that IEEE 754 or C defines.
SIGNED = "abs ceil floor neg round sqrt trunc add atan2 copysign div fmod mul nextafter sub where"


def assert_like_eager_at_special_values(name, function, *inputs):
    expected, expected_slopes, seeds = run_eager(function, inputs)
    found, slopes = run_compiled(function, inputs, seeds)
    torch.testing.assert_close(found, expected, equal_nan=True, rtol=1e-5, atol=1e-6)
    if name.split()[0] in SIGNED.split():
        assert torch.equal(found[0].nan_to_num().signbit(), expected[0].nan_to_num().signbit())
    # A slope has a meaning only at finite operands with a finite result.
    is_plain = torch.stack([x.isfinite() for x in [*inputs, expected[0]]]).all(0)
    for slope, wanted in zip(slopes, expected_slopes, strict=True):
        chosen = is_plain & ~wanted.isnan()
        torch.testing.assert_close(slope[chosen], wanted[chosen], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_special_value(name):
    assert_like_eager_at_special_values(name, UNARY[name], torch.tensor(SPECIAL, requires_grad=True))


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_special_values(name):
    pairs = torch.cartesian_prod(torch.tensor(SPECIAL[:-3]), torch.tensor(SPECIAL[:-3]))
    assert_like_eager_at_special_values(name, BINARY[name], *(x.clone().requires_grad_() for x in pairs.T))


SERIES = {
    **{name: (getattr(special, name), -25, 25) for name in ["erfc", "erfcx", "log_ndtr", "i0", "i0e", "i1", "i1e"]},
    "erfinv": (torch.erfinv, -1 + 1e-12, 1 - 1e-12),
    "erfinv near zero": (torch.erfinv, -1e-20, 2e-20),
    "ndtri": (special.ndtri, 1e-200, 1 - 1e-12),
    "lgamma": (torch.lgamma, -20.123, 50),
    "digamma": (torch.digamma, -20.123, 50),
    "polygamma": (partial(torch.polygamma, 3), -20.123, 50),
    "zeta": (partial(special.zeta, 2.5), 0.01, 50),
}


@pytest.mark.parametrize("name", SERIES)
def test_series_are_good_for_float64(name):
    function, low, high = SERIES[name]
    x = torch.linspace(low, high, 97, dtype=torch.float64, requires_grad=True)
    expected, expected_slopes, seeds = run_eager(function, [x])
    found, slopes = run_compiled(function, [x], seeds)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=0)
    # PyTorch's own trigamma has only eight digits.
    torch.testing.assert_close(slopes, expected_slopes, rtol=1e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    counts = torch.arange(30, dtype=dtype)
    assert_like_eager(lambda x, y: (x.log2(), y.log10()), 2**counts, 10 ** counts[:11], rtol=0, atol=0)


EXACT = {
    **named(torch, "add bitwise_and bitwise_or bitwise_xor eq ge logical_or lt maximum minimum mul"),
    "where": lambda x, y: torch.where(x > y, x, y),
    "not": lambda x, _: ~x,
    "sign": lambda x, _: x.sign(),
    "masked_fill": lambda x, y: x.masked_fill(x > y, 1),
    "totals": lambda x, _: (x.sum(), x.prod(0), x.cumsum(0), x.any(), x.all(0), x.count_nonzero()),
    "extremes": lambda x, _: (x.amax(), x.min(0), x.max(0), x.cummax(0), x.cummin(0)),
    "with numbers": lambda x, _: (x + 1, x * 2.5, x > 0.5, x / 2, x.exp(), x.isnan(), x.isfinite()),
}
ON_INTEGERS = {
    **named(torch, "floor_divide fmod gcd lcm remainder sub"),
    "div trunc": partial(torch.div, rounding_mode="trunc"),
    "powers": lambda x, y: (x**2, x**0, x**5, 2 ** y.abs(), x ** y.abs(), x**0.5),
    "shifts": lambda x, y: (x << y.abs(), x >> 1, x.__ilshift__(1), y.__irshift__(1)),
    "rounding": lambda x, _: (x.floor(), x.ceil(), x.round(), x.trunc(), x.abs(), -x, x.relu(), x.clamp(1, 5)),
}


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_and_booleans(dtype):
    x, y = torch.tensor([7, -7, 0, 7, -7, 1, 0, 60]).to(dtype), torch.tensor([2, 2, 3, -2, -2, 1, -1, 4]).to(dtype)
    functions = EXACT | ({} if dtype == torch.bool else ON_INTEGERS)
    assert_like_eager(lambda x, y: {name: f(x.clone(), y.clone()) for name, f in functions.items()}, x, y)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_are_rounded_once(dtype):
    x = (torch.randn(4, 600, generator=torch.Generator().manual_seed(0)) * 20 + 100).to(dtype)

    def function(x):
        # Each has a sum or a square on its way that is beyond `float16`.
        wide = (
            x.mean(),
            x.var(1),
            x.norm(dim=1),
            x.logsumexp(1),
            torch.hypot(x * 4, x),
            torch.addcmul(x, x, x, value=0.01),
        )
        return *wide, x.softmax(1), x.sum(dtype=torch.float32), x * 1e-8 * 1e5, (x / 0).nan_to_num(), x.nextafter(-x)

    assert_like_eager(function, x)


REDUCTIONS = {
    **named(torch, "amax amin cummax cummin cumprod cumsum logsumexp max min nansum prod std var argmax argmin"),
    **{f"norm {p}": partial(lambda x, dim, p: x.norm(p, dim), p=p) for p in [0, 0.5, 1, 2, 3, -1, math.inf, -math.inf]},
    "whole": lambda x, _: (x.max(), x.min(), x.argmax(), x.argmin(keepdim=True)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_at_ties_zeros_and_nan(name):
    ties = torch.tensor([[0.0, 0, 0, 0], [2, 2, -2, 1], [1, 0, 3, 3], [0, 5, 0, 5], [4, 4, 4, 4]], requires_grad=True)
    odd = torch.tensor([[1, math.nan, 3, math.nan], [math.inf, 1, math.inf, 0], [-math.inf] * 4])
    assert_like_eager(lambda *given: [REDUCTIONS[name](x, 1) for x in given], ties, odd)


def test_masked_scores_leak_no_nan():
    x = torch.tensor([[1.0, -math.inf, 2], [-math.inf] * 3], requires_grad=True)
    assert_like_eager(lambda x: (aten._safe_softmax(x, 1), x[0].softmax(0), x[0].logaddexp(x.new_zeros(3))), x)


BACKWARD = {
    "elu_backward": lambda dy, x: aten.elu_backward(dy, 0.5, 2, 3, False, x),
    "elu_backward from its result": lambda dy, x: aten.elu_backward(dy, 0.5, 2, 3, True, x),
    "gelu_backward": partial(aten.gelu_backward, approximate="tanh"),
    "glu_backward": lambda dy, x: aten.glu_backward(dy[:4], x, 0),
    "log_sigmoid_backward": lambda dy, x: aten.log_sigmoid_backward(dy, x, aten.log_sigmoid_forward(x)[1]),
    "_prelu_kernel_backward": lambda dy, x: aten._prelu_kernel_backward(dy, x, dy[:1]),
    "rrelu_with_noise_backward": lambda dy, x: aten.rrelu_with_noise_backward(dy, x, x, 0.1, 0.3, False, False),
    **{
        name: partial(lambda dy, x, name, rest: getattr(aten, name)(dy, x, *rest), name=name, rest=rest)
        for name, *rest in [
            ("_log_softmax_backward_data", 0, torch.float32),
            ("_softmax_backward_data", 0, torch.float32),
            ("hardshrink_backward", 0.5),
            ("hardsigmoid_backward",),
            ("hardswish_backward",),
            ("hardtanh_backward", -1, 3),
            ("leaky_relu_backward", 0.1, False),
            ("logit_backward", 0.1),
            ("mish_backward",),
            ("sigmoid_backward",),
            ("silu_backward",),
            ("softplus_backward", 2, 4),
            ("softshrink_backward", 0.5),
            ("tanh_backward",),
            ("threshold_backward", 0.5),
        ]
    },
}


@pytest.mark.parametrize("name", BACKWARD)
def test_backward_operators(name):
    assert_like_eager(BACKWARD[name], torch.linspace(-2, 3, 8), torch.tensor([-3, -1, -0.5, 0, 0.25, 0.5, 3, 4]))


def test_the_operators_of_borrowed_decompositions():
    from torch import _refs

    def function(x, y):
        unary = [getattr(_refs, name)(x) for name in ["abs", "erfc", "exp2", "isfinite", "rsqrt", "sign", "trunc"]]
        binary = [getattr(_refs, name)(x, y) for name in ["add", "atan2", "div", "fmod", "le", "maximum", "pow"]]
        return unary, binary, _refs.where(x > y, x, y), _refs.sum(x), _refs.amax(x), _refs.var(x), _refs.arange(1, 9, 2)

    assert_like_eager(function, torch.tensor([0.5, 2.5, 3.0]), torch.tensor([2.0, -1.5, 3.0]))


@pytest.mark.parametrize(
    "function",
    [torch.var, F.hardsigmoid, lambda x: x.lerp(x, 2), lambda x: x.round(decimals=-1), lambda x: x**-1],
)
def test_integers_are_errors_where_they_would_be_rounded_to_nonsense(function):
    with pytest.raises(RuntimeError, match="floating point|negative integer powers"):
        run_compiled(function, [torch.tensor([1, 25])])


def test_an_in_place_form_with_its_arguments_in_another_order():
    assert_like_eager(lambda x: x.polygamma_(2), torch.tensor([0.5, 3.0], requires_grad=True))


def test_assertions_are_checked_for_constants():
    run_compiled(lambda x: torch._assert_async(x.sum() > 0), [torch.ones(2)])
    with pytest.raises(RuntimeError, match="too few"):
        run_compiled(lambda x: torch._assert_async(torch.ones(2).sum() > 2, "too few"), [torch.ones(2)])


def test_a_gradient_that_pytorch_lacks_is_refused():
    with pytest.raises(poptorch.Error, match="no gradient for its first argument"):
        run_compiled(lambda x: special.zeta(x, 2), [torch.full([2], 3.0, requires_grad=True)], [torch.ones(2)])


def test_every_core_operator_is_defined():
    def is_defined(operator):
        form = operator.functional_form if operator.outs or operator.is_in_place else None
        return operator.entry is not None or operator.is_composite or (form and is_defined(operator_for(form)))

    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    overloads = [getattr(getattr(aten, name), form or "default") for name, _, form in (n.partition(".") for n in names)]
    core = [each for each in overloads if torch.Tag.core in each.tags]
    assert len(core) > 150
    missing = [str(each) for each in core if not is_defined(operator_for(each))]
    assert not missing, " ".join(missing)
