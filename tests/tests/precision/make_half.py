"""Writes half.txt: one graph for each op and 16-bit type, with what PyTorch's CPU kernels make of it as constants.

An f32 weight of zeros is added to each operand before it is cast, so that one step of SGD shows its gradient.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16", torch.int64: "i64"}
SLIDING = 'sliding={"strides":[1],"dilations":[1],"padding":{"explicit":[[0,0]]}}'


def literal(tensor: Tensor) -> str:
    values = ",".join(f"{value:.7g}" for value in tensor.detach().flatten().tolist())
    return f"{TYPES[tensor.dtype]}[{','.join(map(str, tensor.shape))}] = [{values}]"


def floats(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).round(decimals=2)


def case(
    dtype: torch.dtype, op: str, settings: str, operands: Sequence[Tensor], function: Callable[..., Tensor]
) -> str:
    narrow = [x.to(dtype).requires_grad_() if x.is_floating_point() else x for x in operands]
    y = function(*narrow)
    dy = floats(*y.shape).to(dtype)
    y.backward(dy)
    lines = []
    for at, (x, cast) in enumerate(zip(operands, narrow, strict=True)):
        if cast.grad is None:
            lines.append(f"%x{at} = constant {literal(x)}")
        else:
            lines += [f"%w{at} = weight f32[{','.join(map(str, x.shape))}]", f"%given{at} = constant {literal(x)}"]
            lines += [f"%sum{at} = add %given{at} %w{at}", f'%x{at} = cast %sum{at} to="{TYPES[dtype]}"']
            lines.append(f"%gradient_w{at} = constant {literal(cast.grad)}")
    names = " ".join(f"%x{at}" for at in range(len(operands)))
    lines += [f"%y = {op} {names} {settings}".rstrip(), f"%expected = constant {literal(y)}"]
    lines += [f"%dy = constant {literal(dy.float())}", '%wide = cast %y to="f32"', "%terms = mul %wide %dy"]
    lines += ["%all = constant i64[0] = []", '%loss = reduce %terms %all statistic="sum" reduced="drop"']
    return "\n".join([*lines, "output y %y", "loss %loss"])


ROWS: list[tuple[str, str, Callable[[], list[Tensor]], Callable[..., Tensor]]] = [
    ("mul", "", lambda: [floats(3, 4), floats(4)], torch.mul),
    ("sigmoid", "", lambda: [floats(8, scale=3)], torch.sigmoid),
    ("gelu", "", lambda: [floats(8)], F.gelu),
    ("softplus", "", lambda: [floats(8, scale=3)], F.softplus),
    ("leaky_relu", "slope=0.1", lambda: [floats(8)], lambda x: F.leaky_relu(x, 0.1)),
    ("softmax", 'kind="plain" axis=1', lambda: [floats(2, 6)], lambda x: x.softmax(1)),
    (
        "gemm", "transposed=[false,true] alpha=1.0 beta=1.0",
        lambda: [floats(2, 20), floats(3, 20), floats(3)], F.linear,
    ),
    ("conv", f"{SLIDING} groups=1", lambda: [floats(1, 3, 6), floats(2, 3, 3), floats(2)], F.conv1d),
    (
        "pool", f'pooling="max" size=[2] {SLIDING} rounding="floor"',
        lambda: [floats(1, 2, 6)], lambda x: F.max_pool1d(x, 2, 1),
    ),
    # The sum of these overflows an f16, but their mean does not.
    (
        "reduce", 'statistic="mean" reduced="drop"',
        lambda: [floats(2, 16, scale=100).round() + 5000, torch.tensor([1])], lambda x, _: x.mean(1),
    ),
    ("gather", "axis=0", lambda: [floats(3, 2), torch.tensor([2, 0, 2, 2])], lambda x, rows: x[rows]),
    ("class_loss", 'scores="logits"', lambda: [floats(3, 5), torch.tensor([0, 4, 2])], F.cross_entropy),
    ("value_loss", 'penalty="squared"', lambda: [floats(8), floats(8)], F.mse_loss),
]  # fmt: skip

torch.manual_seed(0)
cases = [
    case(dtype, op, settings, operands(), function)
    for dtype in [torch.float16, torch.bfloat16]
    for op, settings, operands, function in ROWS
]
Path(__file__).with_name("half.txt").write_text("\n\n".join(cases) + "\n")
