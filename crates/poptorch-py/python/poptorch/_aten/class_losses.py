"""The losses whose targets are classes."""

import torch

from .._active import tracer
from .layer_operands import along, cast, common_type, require, require_floats, unwrapped, widened
from .losses import MEAN, NONE, loss, reduced, with_backward
from .numerics import working_type
from .value import Value, full, op, where

#: The label that the builder's losses leave out.
_SKIPPED = -100


def require_integers(labels: Value, what: str) -> None:
    allowed = (torch.int64, torch.uint8, *([torch.int32] if tracer().has_poptorch_types else []))
    require(labels.dtype in allowed, f"expected {what} of scalar type Long but found {labels.dtype}")


def _classes(x: Value, weight: Value | None) -> int:
    require_floats(x, "a class loss")
    require(x.ndim, "a class loss needs an input of at least 1 dimension")
    classes = x.shape[min(x.ndim - 1, 1)]
    require(weight is None or weight.shape == (classes,), f"weight should be defined for all {classes} classes or none")
    common_type(x, weight)
    return classes


def _batch(x: Value, target: Value, ignored: int) -> tuple[Value, Value]:
    """Scores `[batch, classes, …]`, and labels in which just the ignored ones are those that the builder leaves out."""
    require_integers(target, "a target")
    if x.ndim == 1 and target.numel == 1:
        x, target = x.unsqueeze(0), target.reshape([1])
    if x.ndim > 1 and target.ndim and x.shape[0] != target.shape[0]:
        raise ValueError(f"Expected input batch_size ({x.shape[0]}) to match target batch_size ({target.shape[0]}).")
    expected = x.shape[:1] + x.shape[2:]
    require(x.ndim > 1 and target.shape == expected, f"Expected target size {list(expected)}, got {list(target.shape)}")
    if ignored == _SKIPPED:
        return x, target.to(torch.int64) if target.dtype == torch.uint8 else target
    # A label of -100 now names no class, so it is changed to another that stops the step.
    labels = target.to(torch.int64)
    return x, where(labels.eq(ignored), _SKIPPED, where(labels.eq(_SKIPPED), _SKIPPED - 1, labels))


def _labelled(kind: str, x: Value, labels: Value, weight: Value | None, reduction: int) -> Value:
    if weight is None and reduction == MEAN:
        return op(kind, x, labels)
    return op(f"{kind}_with", x, labels, weight, ignored=_SKIPPED, reduction=["none", "mean", "sum"][reduction])


def _total_weight(labels: Value, weight: Value | None, dtype: torch.dtype) -> Value:
    counts = labels.ne(_SKIPPED)
    shares = full([], 1, dtype) if weight is None else op("gather", weight.to(dtype), where(counts, labels, 0), axis=0)
    return where(counts, shares, 0).sum()


def _unbatched(losses: Value, x: Value) -> Value:
    return (losses.reshape([]) if x.ndim == 1 else losses).to(x.dtype)


@loss("nll_loss", "nll_loss2d", "nll_loss_nd")
def nll_loss(x: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> Value:
    _classes(x, weight)
    return _unbatched(_labelled("nll", *_batch(x, target, ignored), weight, reduction), x)


@loss("nll_loss_forward", "nll_loss2d_forward")
def nll_loss_forward(x: Value, target: Value, weight: Value | None, reduction: int, ignored: int) -> tuple[Value, ...]:
    losses = nll_loss(x, target, weight, reduction, ignored)
    if reduction == NONE and x.ndim > 1:
        return losses, full([], 0, x.dtype)
    return losses, _total_weight(_batch(x, target, ignored)[1], weight, working_type(x.dtype)).detach().to(x.dtype)


@loss("cross_entropy_loss")
def cross_entropy(
    x: Value, target: Value, weight: Value | None, reduction: int, ignored: int, smoothing: float
) -> Value:
    classes = _classes(x, weight)
    require(0 <= smoothing <= 1, f"label_smoothing must be between 0.0 and 1.0. Got: {smoothing}")
    if x.shape == target.shape and (target.dtype.is_floating_point or x.ndim > 1):
        require(target.dtype.is_floating_point, f"Expected floating point class probabilities, got {target.dtype}")
        require(ignored < 0, "ignore_index is not supported for floating point target")
        dtype = torch.promote_types(x.dtype, target.dtype)
        shares = target.to(working_type(dtype))
        shares = shares * (1 - smoothing) + smoothing / max(classes, 1) if smoothing else shares
        surprises = _surprises(x.to(shares.dtype), weight) * shares
        return reduced(surprises.sum([min(x.ndim - 1, 1)]), reduction).to(dtype)

    scores, labels = _batch(x, target, ignored)
    if not smoothing:
        return _unbatched(_labelled("cross_entropy", scores, labels, weight, reduction), x)
    scores = widened(scores)
    even = where(labels.eq(_SKIPPED), 0, _surprises(scores, weight).sum([1]))
    even = even.sum() / _total_weight(labels, weight, even.dtype) if reduction == MEAN else reduced(even, reduction)
    sharp = _labelled("cross_entropy", scores, labels, weight, reduction)
    return _unbatched(sharp * (1 - smoothing) + even * (smoothing / max(classes, 1)), x)


def _surprises(logits: Value, weight: Value | None) -> Value:
    """The weighted loss that each class would give."""
    axis = min(logits.ndim - 1, 1)
    surprises = -op("log_softmax", logits, axis=axis)
    return surprises if weight is None else surprises * along(weight.to(logits.dtype), axis, logits.ndim)


def _rows(x: Value) -> Value:
    require_floats(x, "a margin loss")
    require(x.ndim <= 2 and 0 not in x.shape[-1:], f"Expected a non-empty vector or matrix, but got {list(x.shape)}")
    return widened(x).reshape([*[1] * (2 - x.ndim), *x.shape])


@loss("multi_margin_loss")
def multi_margin_loss(x: Value, target: Value, p: float, margin: float, weight: Value | None, reduction: int) -> Value:
    require(p in (1, 2), "only p == 1 and p == 2 supported")
    require_integers(target, "a target")
    rows = _rows(x)
    batch, classes = rows.shape
    require(target.ndim <= 1 and target.numel == batch, f"expected {batch} targets, but got {list(target.shape)}")
    labels = unwrapped(target.reshape([batch]), classes)
    excess = op("relu", margin - op("gather_elements", rows, labels.unsqueeze(1), axis=1) + rows)
    losses = where(op("one_hot", labels, classes=classes), 0, excess if p == 1 else excess * excess).mean([1])
    if (weight := cast(weight, rows.dtype)) is not None:
        require(weight.numel == classes, f"inconsistent weight size, expected {classes} but got {list(weight.shape)}")
        losses *= op("gather", weight.reshape([classes]), labels, axis=0)
    return reduced(losses.reshape(target.shape), reduction).to(x.dtype)


@loss("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    require_integers(target, "a target")
    rows = _rows(x)
    fits = target.numel == x.numel and target.shape[:-1] == x.shape[:-1]
    require(fits, f"inconsistent target size: {list(target.shape)} for input of size: {list(x.shape)}")
    labels = target.to(torch.int64).reshape(rows.shape)
    # A row's labels end at its first negative one.
    counts = op("cumsum", (labels < 0).to(torch.int64), axis=1).eq(0)
    labels, zeros = where(counts, labels, 0), full(rows.shape, 0, rows.dtype)
    is_target = op("scatter_elements", zeros, labels, counts.to(rows.dtype), axis=1, combine="max")
    excess = op("relu", 1 - op("gather_elements", rows, labels, axis=1).unsqueeze(2) + rows.unsqueeze(1))
    losses = where(counts.unsqueeze(2) & is_target.eq(0).unsqueeze(1), excess, 0).sum([1, 2]) / rows.shape[1]
    return reduced(losses.reshape(x.shape[:-1]), reduction).to(x.dtype), is_target.reshape(target.shape).to(x.dtype)


with_backward("nll_loss_backward", nll_loss, unused=1)
with_backward("nll_loss2d_backward", nll_loss, unused=1)
with_backward("multi_margin_loss_backward", multi_margin_loss)
with_backward("multilabel_margin_loss_backward", lambda *given: multilabel_margin_loss(*given)[0], unused=1)
