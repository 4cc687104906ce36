"""Scaled dot-product attention, and the fused forms of PyTorch's transformer layers."""

import math
from typing import Any

import torch

from .._capture.callers import running_frame
from .._capture.functions import intercepts
from .layer_operands import broadcast_shape, common_type, dropped, require, require_fit, require_floats, widened
from .norms import layer_norm
from .products import linear
from .table import rule, value
from .value import Value, op, pull_back, where


class _Attention:
    """The checked operands of one attention."""

    def __init__(
        self, qkv: list[Value], mask: Value | None, is_causal: bool, scale: float | None, shares_heads: bool
    ) -> None:
        self.dtype = common_type(*qkv)
        query, key, values = self.qkv = [x.to(self.dtype) for x in qkv]
        require_floats(query, "attention")
        shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(values.shape)}"
        require(min(x.ndim for x in qkv) >= 2 + shares_heads, f"attention needs more dimensions than {shapes}")
        require(query.shape[-1] == key.shape[-1] and key.shape[-2] == values.shape[-2], f"{shapes} do not fit")
        batches = [x.shape[:-2] for x in qkv]
        if shares_heads:
            divides = all(batch[-1] and query.shape[-3] % batch[-1] == 0 for batch in batches[1:])
            require(divides, f"the heads of the key and the value must divide those of the query, but got {shapes}")
            batches = [(*batch[:-1], query.shape[-3]) for batch in batches]
        scores = [*broadcast_shape(*batches), query.shape[-2], key.shape[-2]]
        if mask is not None:
            require(mask.dtype == torch.bool or mask.dtype.is_floating_point, "attn_mask must be booleans or floats")
            require_fit(mask, scores, "attn_mask")
        self.masks = [] if mask is None else [mask]
        scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
        self.settings = {"causal": is_causal, "scale": scale}

    def result(self) -> Value:
        return op("attention", *self.qkv, *self.masks, **self.settings)

    def scores(self, stage: str) -> Value:
        return op("attention_scores", *map(widened, self.qkv), *self.masks, stage=stage, **self.settings)

    def mixed(self, weights: Value) -> Value:
        """The values, weighted. The heads that share one are stacked, so that it is not copied."""
        values = widened(self.qkv[2])
        if min(weights.ndim, values.ndim) < 3 or not 1 < values.shape[-3] < weights.shape[-3]:
            return (weights @ values).to(self.dtype)
        *batch, heads, queries, keys = weights.shape
        y = weights.reshape([*batch, values.shape[-3], heads // values.shape[-3] * queries, keys]) @ values
        return y.reshape([*y.shape[:-3], heads, queries, y.shape[-1]]).to(self.dtype)


@rule("scaled_dot_product_attention", is_checked=False)
def attention(
    q: Value, k: Value, v: Value, mask: Value | None, ratio: float, is_causal: bool, scale: float, enable_gqa: bool
) -> Value:
    layer = _Attention([q, k, v], mask, is_causal, scale, enable_gqa)
    return layer.mixed(dropped(layer.scores("probabilities"), ratio)) if ratio else layer.result()


def _flash(qkv: list[Value], ratio: float, is_causal: bool, mask: Value | None, scale: float | None) -> _Attention:
    require(ratio == 0, "scaled_dot_product_attention_flash_attention: Currently do not support dropout > 0")
    return _Attention(qkv, mask, is_causal, scale, shares_heads=True)


@rule("_scaled_dot_product_flash_attention_for_cpu", is_checked=False)
def flash_attention(
    q: Value, k: Value, v: Value, ratio: float, is_causal: bool, attn_mask: Value | None, scale: float | None
) -> tuple[Value, Value]:
    layer = _flash([q, k, v], ratio, is_causal, attn_mask, scale)
    totals = layer.scores("masked").detach().reduce("log_sum_exp", [-1])
    return layer.result(), where(totals.eq(-math.inf), 0, totals)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward", is_checked=False)
def flash_attention_backward(
    seed: Value, *arguments: Any, attn_mask: Value | None, scale: float | None
) -> tuple[Value, ...]:
    *qkv, _, _, ratio, is_causal = arguments
    return tuple(pull_back(lambda *qkv: _flash(list(qkv), ratio, is_causal, attn_mask, scale).result(), qkv, seed))


def _multi_head(
    inputs: list[Value], width: int, heads: int, parameters: list[Value], mask: Value | None, mask_type: int | None
) -> tuple[Value, _Attention]:
    weight, bias, last_weight, last_bias = parameters
    require(all(x.ndim == 3 for x in inputs) and width % heads == 0, "expected 3D inputs, and heads of equal width")
    qkv = []
    for at, x in enumerate(inputs):
        projected = linear(x, *(each.slice(0, at * width, (at + 1) * width) for each in (weight, bias)))
        qkv.append(projected.reshape([*x.shape[:2], heads, width // heads]).movedim(2, 1))
    if mask is not None:
        # These kernels hide a key wherever the mask is not zero. Type 1 is a mask of padding, `[batch, keys]`.
        mask = ~mask.to(torch.bool)
        mask = mask.unsqueeze(1).unsqueeze(1) if mask_type == 1 and mask.ndim == 2 else mask
    layer = _Attention(qkv, mask, False, None, False)
    return linear(layer.result().movedim(1, 2).reshape(inputs[0].shape), last_weight, last_bias), layer


@rule("_native_multi_head_attention", is_checked=False)
def multi_head_attention(q: Value, k: Value, v: Value, width: int, heads: int, *rest: Any) -> tuple[Value | None, ...]:
    *parameters, mask, needs_weights, averages, mask_type = rest
    y, layer = _multi_head([q, k, v], width, heads, parameters, mask, mask_type)
    return y, layer.scores("probabilities").mean([1] if averages else []).to(y.dtype) if needs_weights else None


@rule("_transformer_encoder_layer_fwd", is_checked=False)
def encoder_layer(x: Value, width: int, heads: int, *rest: Any) -> Value:
    projections, (uses_gelu, norms_first, epsilon), (mask, mask_type) = list(rest[:4]), rest[4:7], rest[15:]
    first_norm, second_norm, inner, outer = (rest[at : at + 2] for at in range(7, 15, 2))

    def attend(x: Value) -> Value:
        return _multi_head([x] * 3, width, heads, projections, mask, mask_type)[0]

    def feed(x: Value) -> Value:
        return linear(op("gelu" if uses_gelu else "relu", linear(x, *inner)), *outer)

    for block, (weight, bias) in [(attend, first_norm), (feed, second_norm)]:
        if norms_first:
            x = x + block(layer_norm(x, [width], weight, bias, epsilon))
        else:
            x = layer_norm(x + block(x), [width], weight, bias, epsilon)
    return x


@intercepts(torch.Tensor.all)
def _all(func: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`nn.Transformer` asks in Python whether a mask is causal, only as a hint. It is told no if that is not known."""
    is_hint = running_frame("torch.nn.modules.transformer", "_detect_is_causal_mask") is not None
    return False if is_hint and value(x).known() is None else func(x, *args, **kwargs)
