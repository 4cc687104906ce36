"""Printing a tensor while the model runs."""

import json
import math
import sys
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _core
from .._active import ACTIVE
from ..poptorch_core import Error
from .common import apply_custom, check_integers, check_tensors

_FORMATS = ("auto", "fixed", "scientific", "none")


class _Style(NamedTuple):
    summarise_threshold: int
    edge_items: int
    max_line_width: int
    digits: int
    float_format: str
    separator: str
    open_bracket: str
    close_bracket: str


def ipu_print_tensor(
    tensor: torch.Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> torch.Tensor:
    """`tensor`, which a compiled model prints to standard error if it uses the result.

    Its gradient is printed as `<title>_gradient`. Of a tensor with more elements than `summarise_threshold`, only
    `edge_items` at each end of each dimension are shown. A threshold or a width of 0 sets no limit.
    """
    check_tensors("ipu_print_tensor", tensor=tensor)
    sizes = {"summarise_threshold": summarise_threshold, "edge_items": edge_items, "max_line_width": max_line_width}
    check_integers("ipu_print_tensor", **sizes, digits=digits)
    texts = separator, open_bracket, close_bracket
    if min(*sizes.values(), digits) < 0 or not all(isinstance(each, str) for each in (title, *texts)):
        raise Error("the counts of poptorch.ipu_print_tensor must not be negative, and its texts must be strings")
    if float_format not in _FORMATS:
        raise Error(f"`float_format` must be one of {_FORMATS}, not {float_format!r}")
    active = ACTIVE.get()
    if active is None:
        return tensor
    style = _Style(summarise_threshold, edge_items, max_line_width, digits, float_format, *texts)
    # Its place keeps it from being merged with an equal print.
    attributes = {"title": title, "style": json.dumps(style), "place": _core.node_count(active.builder)}
    if print_gradient:
        attributes["gradient_title"] = f"{title}_gradient"
    return apply_custom(("poptorch", "print", 1), [tensor], attributes)[0]


def show(tensor: torch.Tensor, title: str, style: str) -> None:
    """What the native op calls."""
    settings = _Style(*json.loads(style))
    is_short = 0 < settings.summarise_threshold < tensor.numel()
    text = _nested(tensor, _spelling(tensor, settings), settings, is_short, 0)
    print(f"{title}: {text}" if title else text, file=sys.stderr, flush=True)


def _spelling(tensor: torch.Tensor, style: _Style) -> Callable[[Any], str]:
    if not tensor.is_floating_point() or style.float_format == "none":
        return str
    is_scientific = style.float_format == "scientific"
    if style.float_format == "auto":
        sizes = tensor[tensor.isfinite() & (tensor != 0)].abs().double()
        low, high = (sizes.min().item(), sizes.max().item()) if sizes.numel() else (math.inf, 0.0)
        is_scientific = high >= 1e8 or low < 1e-4
    return f"{{:.{style.digits}{'e' if is_scientific else 'f'}}}".format


def _nested(x: torch.Tensor, spell: Callable[[Any], str], style: _Style, is_short: bool, depth: int) -> str:
    if x.ndim == 0:
        return spell(x.item())
    edge, length = style.edge_items, len(x)
    shown = [*range(edge), None, *range(length - edge, length)] if is_short and length > 2 * edge else range(length)
    items = ["..." if at is None else _nested(x[at], spell, style, is_short, depth + 1) for at in shown]
    if x.ndim > 1:
        rows = textwrap.indent(f"{style.separator.rstrip()}\n".join(items), " ")
        return f"{style.open_bracket}\n{rows}\n{style.close_bracket}"
    lines = [style.open_bracket]
    for at, item in enumerate(items):
        piece = item + (style.separator if at + 1 < len(items) else "")
        if at and 0 < style.max_line_width <= depth + len(lines[-1] + piece.rstrip()):
            lines[-1:] = [lines[-1].rstrip(), " " * len(style.open_bracket)]
        lines[-1] += piece
    return "\n".join(lines) + style.close_bracket
