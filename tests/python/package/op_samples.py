"""Runs the `float32` samples of PyTorch's own `op_db`, forward and backward. Each must agree, or be refused.

Usage: cargo xtask torch-ops [PATTERN]

PATTERN is a regular expression, searched for in each operator's name. An operator on integers alone takes `int64`.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import torch
from compiled import run_compiled, run_eager
from torch.utils import _pytree as pytree

import poptorch

# What PopTorch documents beyond Core ATen, by the names in `op_db` without `nn.functional.`.
DOCUMENTED = """
    __getitem__ addcdiv argsort bernoulli bilinear bincount binary_cross_entropy binary_cross_entropy_with_logits
    batch_norm bucketize cartesian_prod cdist celu chunk clamp_max clamp_min conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d cosine_embedding_loss count_nonzero cross cross_entropy ctc_loss cumprod dropout
    embedding_bag expand_as exponential floor_divide frac glu grid_sample group_norm hardshrink hinge_embedding_loss
    index_fill index_reduce instance_norm interpolate kl_div l1_loss layer_norm linalg.matrix_norm linalg.norm
    linalg.vector_norm linear log_softmax logsumexp margin_ranking_loss masked_fill matmul max_pool1d max_pool2d
    max_pool3d median meshgrid mish mse_loss new_ones new_zeros nll_loss norm normal one_hot ones ones_like pad
    poisson_nll_loss prelu reshape roll rrelu selu silu smooth_l1_loss soft_margin_loss softmax softplus softshrink
    softsign split square stack std std_mean t take_along_dim tensordot threshold transpose triplet_margin_loss
    true_divide unbind uniform upsample_bilinear upsample_nearest var_mean zeros zeros_like all adaptive_avg_pool2d
    adaptive_avg_pool3d native_batch_norm unfold linalg.cross __radd__ __rand__ __rdiv__ __rmatmul__ __rmod__ __rmul__
    __ror__ __rpow__ __rsub__ __rxor__ logsigmoid
"""

# The entries that reach an operator of Core ATen under another name.
CORE_BY_OTHER_NAMES = "alias_copy fft.irfft fft.rfft pdist to"

# How far a result may be off: in proportion to itself, and to the greatest element.
TOLERANCES = {
    torch.float64: (1e-7, 1e-9),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 2e-3),
    torch.bfloat16: (3e-2, 2e-2),
}

BY_FLOAT64 = "only with PyTorch's result in float64"

# Their elements are drawn, or are whatever was in memory, so only types and shapes can agree. Other tests check laws.
UNPREDICTABLE = re.compile(
    r".*(dropout.*|empty.*|rrelu|fractional_max_pool.d)|rand.*|bernoulli|cauchy|exponential|geometric|log_normal"
    r"|multinomial|normal|uniform|.*multi_head_attention_forward"
)


def operators(pattern="", everything=False, dtype=torch.float32):
    """The entries of `op_db` for Core ATen and for what PopTorch documents, or for `everything`."""
    from torch.testing._internal import common_methods_invocations as invocations

    # It saves and restores the generator's state, which is no part of the operator.
    invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    packets = (getattr(torch.ops.aten, name, None) for name in dir(torch.ops.aten))
    packets = [packet for packet in packets if hasattr(packet, "overloads")]
    core = {p.__name__ for p in packets if any(torch.Tag.core in getattr(p, name).tags for name in p.overloads())}
    names = core | set(DOCUMENTED.split()) | set(CORE_BY_OTHER_NAMES.split())
    return [
        op
        for op in invocations.op_db
        if (everything or op.name.removeprefix("nn.functional.") in names)
        and type_for(op, dtype) in op.supported_dtypes("cpu")
        and re.search(pattern, op.full_name)
    ]


def type_for(op, dtype):
    return torch.int64 if dtype == torch.float32 and dtype not in op.supported_dtypes("cpu") else dtype


def samples_of(op, dtype=torch.float32):
    dtype = type_for(op, dtype)
    has_gradient = dtype.is_floating_point and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    return list(op.sample_inputs("cpu", dtype, requires_grad=has_gradient))


def assert_close(found, expected, dtype=torch.float32):
    for value, wanted in zip(found, expected, strict=True):
        is_float = isinstance(wanted, torch.Tensor) and wanted.is_floating_point() and wanted.numel()
        # Sums in another order differ by the rounding of their largest terms.
        scale = max(wanted.nan_to_num(0, 0, 0).abs().max().item(), 1) if is_float else 0
        # A result is no more exact than the operands that it was computed from.
        rtol, atol = max(TOLERANCES[wanted.dtype], TOLERANCES.get(dtype, (0, 0))) if is_float else (0, 0)
        torch.testing.assert_close(value, wanted, rtol=rtol, atol=atol * scale, equal_nan=True)


def agrees_with_float64(function, inputs, found, expected, dtype):
    """Whether it is PyTorch's own rounding that is out of tolerance, as its results for wider inputs tell."""
    try:
        results, slopes, _ = run_eager(function, [x.double() if x.is_floating_point() else x for x in inputs])
        pairs = zip(results + slopes, expected, strict=True)
        assert_close(found, [x.to(like.dtype) if isinstance(x, torch.Tensor) else x for x, like in pairs], dtype)
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return False
    return True


def check(op, sample, dtype=torch.float32):
    """Returns `agreed`, `refused` or `wrong`, and why; or `invalid` if PyTorch cannot run it on plain tensors."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(at, x) for at, x in enumerate(leaves)], structure)
        return op(first, *args, **kwargs)

    inputs = [leaves[at] for at in places]
    try:
        expected, expected_slopes, seeds = run_eager(function, inputs)
    except Exception as error:
        return "invalid", repr(error)
    try:
        found, slopes = run_compiled(function, inputs, seeds)
    except Exception as error:
        is_refusal = type(error) is poptorch.Error and "bug" not in str(error)
        return "refused" if is_refusal else "wrong", f"{type(error).__name__}: {error}"
    is_drawn = UNPREDICTABLE.fullmatch(op.name) or sample.kwargs.get("dropout_p")
    for side, values, wanted in [("forward", found, expected), ("backward", slopes, expected_slopes)]:
        try:
            if is_drawn:
                assert [(x.dtype, x.shape) for x in values] == [(x.dtype, x.shape) for x in wanted]
            else:
                assert_close(values, wanted, dtype)
        except (AssertionError, TypeError, ValueError) as difference:
            if not is_drawn and agrees_with_float64(
                function, inputs, found + slopes, expected + expected_slopes, dtype
            ):
                return "agreed", BY_FLOAT64
            return "wrong", f"{side}: {difference}"
    return "agreed", ""


def check_all(op, limit=None, dtype=torch.float32):
    """The verdict, reason and sample for each of an operator's samples, or for `limit` of them, evenly spread."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = samples_of(op, dtype)
        step = -(-len(samples) // limit) if limit and samples else 1
        return [(*check(op, sample, dtype), sample) for sample in samples[::step]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--everything", action="store_true", help="also the operators that are not promised")
    parser.add_argument("--limit", type=int, help="the most samples to run of each operator")
    parser.add_argument("--shown", type=int, default=2, help="how many of an operator's failures to describe")
    parser.add_argument("--dtypes", default="float32", help="the types of the samples, with commas between them")
    args = parser.parse_args()
    torch.set_num_threads(1)
    total = Counter()
    dtypes = [getattr(torch, name) for name in args.dtypes.split(",")]
    chosen = [(op, dtype) for dtype in dtypes for op in operators(args.pattern, args.everything, dtype)]
    for op, dtype in chosen:
        verdicts = check_all(op, args.limit, dtype)
        counts = Counter(verdict for verdict, *_ in verdicts)
        total += counts
        if closer := sum(reason == BY_FLOAT64 for _, reason, _ in verdicts):
            print(f"{op.full_name}, {type_for(op, dtype)}: {closer} agreed {BY_FLOAT64}", flush=True)
        failures = sorted((each for each in verdicts if each[0] != "agreed"), key=lambda each: each[0], reverse=True)
        if failures:
            print(f"{op.full_name}, {type_for(op, dtype)}: {dict(counts)}", flush=True)
        for verdict, reason, sample in failures[: args.shown]:
            print(f"    {verdict}: {' '.join(reason.split())[:300]}\n        {sample.summary()[:300]}")
    count = total.total() - total["invalid"]
    print(
        f"{total['agreed']} of {count} agreed ({total['agreed'] / max(count, 1):.1%}), {total['refused']} refused, "
        f"{total['wrong']} wrong; PyTorch itself could not run {total['invalid']} more"
    )
    return 1 if total["wrong"] or not count else 0


if __name__ == "__main__":
    sys.exit(main())
