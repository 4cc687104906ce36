"""The `_foreach` operators, grouped products and `histc` of integers, against eager PyTorch."""

import pytest
import torch
from compiled import assert_like_eager, run_compiled
from torch.testing import assert_close

import poptorch


def test_every_foreach_operator_follows_eager():
    def arguments(schema, x, y):
        lists = iter([[x * 1, y * 1], [x.flip(0), y.flip(0)], [x * x, y * y]])
        others = {"number": 0.5, "List[number]": [0.5, 2], "Tensor": torch.tensor(0.5)}
        if "addc" in schema.name:
            others["Tensor"] = torch.tensor([0.5, 2])
        kinds = [str(each.type) for each in schema.arguments if not each.kwarg_only]
        return [
            next(lists) if kind == "List[Tensor]" else others[kind]
            for kind in kinds
            if kind in ("List[Tensor]", *others)
        ]

    schemas = [each for each in torch._C._jit_get_all_schemas() if each.name.startswith("aten::_foreach")]
    schemas = [each for each in schemas if "out" not in each.overload_name]
    assert len(schemas) > 100

    def function(x, y):
        results = {}
        for schema in schemas:
            args = arguments(schema, x, y)
            operator = getattr(getattr(torch.ops.aten, schema.name[6:]), schema.overload_name or "default")
            results[str(operator)] = operator(*args) or args[0]
        return results

    assert_like_eager(function, torch.rand(2, 2) * 0.8 + 0.1, torch.rand(3, 3) * 0.8 + 0.1, rtol=1e-4, atol=1e-5)


def test_foreach_operators_have_gradients_and_check_their_lists():
    def function(x, y):
        return torch._foreach_norm(torch._foreach_add([x, y], [y, x * x], alpha=2)), torch._foreach_maximum([x], 0)

    x, y = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    assert_like_eager(function, x, y)
    with pytest.raises(RuntimeError, match="lists of one length"):
        run_compiled(lambda x, y: torch._foreach_add([x, y], [x]), [x, y])


def by_loop(a, b, ends):
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if a.ndim == b.ndim:
        return torch.stack([a[:, span] @ b[span] for span in spans])
    if a.ndim == 3:
        return by_loop(b.T, a.mT, ends).T
    parts = [a[span] @ matrix for span, matrix in zip(spans, b, strict=True)]
    return torch.cat([*parts, torch.zeros(len(a) - ends[-1], b.shape[2])])


@pytest.mark.parametrize(
    ("rows", "ends"),
    [(9, [1, 5, 9]), (9, [0, 9, 9]), (9, [4, 4, 6]), (2, [0, 1, 1, 2]), (7, [1, 2, 3, 7]), (0, [0, 0])],
)
def test_grouped_products_follow_a_loop(rows, ends):
    groups, offsets = len(ends), torch.tensor(ends, dtype=torch.int32)
    for shapes in [((rows, 4), (groups, 4, 8)), ((groups, 8, 4), (4, rows)), ((4, rows), (rows, 8))]:
        a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
        expected = by_loop(a, b, ends)
        seed = torch.randn(expected.shape)
        (found, *_), slopes = run_compiled(torch._grouped_mm, [a, b, offsets], [seed])
        assert_close([found, *slopes], [expected, *torch.autograd.grad(expected, [a, b], seed)])


def test_a_grouped_product_follows_eager_and_stops_at_bad_offsets():
    a, b = torch.randn(8, 4), torch.randn(2, 4, 8)
    assert_like_eager(torch._grouped_mm, a, b, torch.tensor([3, 8], dtype=torch.int32))
    assert_like_eager(torch._grouped_mm, a.view(2, 4, 4), b)
    for ends in [[5, 3], [3, 9], [-1, 8]]:
        with pytest.raises(poptorch.Error, match="out of range"):
            run_compiled(torch._grouped_mm, [a, b, torch.tensor(ends, dtype=torch.int32)])


@pytest.mark.parametrize("settings", [(4, 0, 3), (3, -2, 7), (5, 0, 0)])
def test_histc_counts_integers_as_it_does_floats(settings):
    x = torch.randint(-4, 9, (50,), dtype=torch.int32)
    (found, _), _ = run_compiled(lambda x: torch.histc(x, *settings), [x])
    assert_close(found, torch.histc(x.double(), *settings).int())
