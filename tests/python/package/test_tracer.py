"""Views, in-place changes, `no_grad` and refusals in a capture, against eager PyTorch."""

import numpy as np
import pytest
import torch
from compiled import assert_like_eager, run_compiled

import poptorch


def assign_to_slices(x, y):
    x[1:, ::2] = y[0, :2]
    x[0] = 7
    x[-1, 1] += y[1, 1]
    return x * y


def view_sees_later_change(x, y):
    row, flat = x.t()[1], x.view(-1)
    x.mul_(y.detach())
    flat[5:] += 1
    return row + 0, flat


def reshape_copies_only_if_it_must(x, y):
    x.reshape(-1).add_(1)
    y.t().reshape(-1).add_(1)
    return x + y


def write_through_chunks(x, y):
    first, second = x.chunk(2, dim=1)
    first.add_(y[:, :2])
    second.zero_()
    return x.unbind(1)


def change_under_no_grad(x, y):
    z = x + y
    with torch.no_grad():
        z.mul_(3)
        frozen = x * y
    return z * frozen


def change_through_detach_and_data(x, y):
    z = x + y
    z.detach().add_(1)
    z.data[0] = 2
    return z * x.detach()


def set_data_leaves_earlier_aliases(x, y):
    z = x + y
    kept, row = z.detach(), z[0]
    z.data = z.data.sign()
    return kept, row + 0, z * y


def set_data_shares_the_new_memory(x, y):
    z, new = x + y, y.detach() * 2
    z.data = new
    new.add_(1)
    z[0] += x[1]
    return z + 0, new


def set_data_changes_type_and_shape(x, y):
    z = x.long()
    z.data = y.t()[1:] / 4
    return z, z.shape[0], z.element_size(), z.t() * x[:, 1:]


def unneeded_freezing_loses_no_gradient(x, y):
    total = torch.zeros(3, 4).requires_grad_(False)
    total += x
    return total * torch.Tensor(y), total.requires_grad


def reshape_in_place(x, y):
    z = x * y
    z.unsqueeze_(0).transpose_(1, 2).squeeze_(0)
    return z.t_()[:, 1], z.shape[0]


def out_arguments(x, y):
    same, resized = torch.empty(3, 4), torch.empty(0)
    torch.add(x.detach(), 1, out=same)
    torch.mul(same, y.detach(), out=resized)
    return resized


def strided_windows(x, y):
    z = x + y
    z.as_strided((2, 2), (1, 4), 1).mul_(2)
    return z, z[1].as_strided((2, 3), (1, 1))


def constants_steer_python(x, y):
    steps = torch.arange(4) + 1
    return x * steps[1].item() + steps.tolist()[3] if steps[0] else y


def list_of_scalars(x, y):
    return torch.tensor([[x[0, 0], 2.0], [y[1, 1], x[2, 2]]]) * y[:2, :2]


@pytest.mark.parametrize(
    "function",
    [
        assign_to_slices,
        view_sees_later_change,
        reshape_copies_only_if_it_must,
        write_through_chunks,
        change_under_no_grad,
        change_through_detach_and_data,
        set_data_leaves_earlier_aliases,
        set_data_shares_the_new_memory,
        set_data_changes_type_and_shape,
        unneeded_freezing_loses_no_gradient,
        reshape_in_place,
        out_arguments,
        strided_windows,
        constants_steer_python,
        list_of_scalars,
    ],
)
@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_follows_eager(function):
    x, y = torch.randn(3, 4, requires_grad=function is not write_through_chunks), torch.randn(3, 4, requires_grad=True)
    assert_like_eager(function, x, y.detach() if function is write_through_chunks else y)


def test_unsupported_operators_are_listed_at_once_with_their_lines():
    def function(x):
        y = torch.special.airy_ai(x)
        return torch.special.bessel_y1(y) + 1

    line = function.__code__.co_firstlineno
    with pytest.raises(poptorch.Error, match="Unsupported ops found") as raised:
        run_compiled(function, [torch.ones(2)])
    first, second = str(raised.value).splitlines()[1:]
    assert "airy_ai" in first and f"test_tracer.py:{line + 1}" in first
    assert "bessel_y1" in second and f"test_tracer.py:{line + 2}" in second


@pytest.mark.parametrize(
    "read", [bool, float, torch.Tensor.item, torch.Tensor.tolist, lambda x: torch.FloatTensor([x])]
)
def test_reading_data_in_python_is_refused(read):
    with pytest.raises(poptorch.Error, match="reads a tensor's elements"):
        run_compiled(lambda x: read(x), [torch.ones(())])


def test_changing_an_outer_tensor_is_refused_and_leaves_it_whole():
    outer = torch.ones(2)
    with pytest.raises(poptorch.Error, match="register_buffer"):
        run_compiled(lambda x: outer[:1].add_(x), [torch.ones(1)])
    assert outer.tolist() == [1, 1]


def test_a_tensor_that_outlives_its_capture_says_so():
    kept = []
    run_compiled(lambda x: kept.append(x + 1), [torch.ones(1)])
    with pytest.raises(poptorch.Error, match="has no values"):
        kept[0] + 1


def test_wrong_arguments_get_pytorchs_error():
    with pytest.raises(RuntimeError, match="broadcast|must match"):
        run_compiled(torch.add, [torch.ones(2), torch.ones(3)])


@pytest.mark.parametrize("to_array", [lambda x: x.numpy(), np.asarray])
@pytest.mark.parametrize("outer", [None, torch.ones(2)])
def test_a_constants_array_is_read_only(to_array, outer):
    def array():
        return to_array(torch.ones(2) if outer is None else outer)

    assert_like_eager(lambda x: x * float(array().sum()), torch.randn(2))
    with pytest.raises(ValueError, match="read-only"):
        run_compiled(lambda x: array().fill(2), [torch.ones(2)])


def test_retain_grad_points_to_anchors():
    with pytest.raises(poptorch.Error, match="anchorTensor"):
        run_compiled(lambda x: (x * 2).retain_grad(), [torch.ones(2)])
