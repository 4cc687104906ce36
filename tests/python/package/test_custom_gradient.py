"""`torch.autograd.Function`, checkpoints, `no_grad` and `detach`, against eager PyTorch."""

import copy
import threading

import pytest
import torch
from compiled import assert_like_eager, run_compiled
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import poptorch


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x

    @staticmethod
    def backward(ctx, dy):
        return -ctx.scale * dy, None


class ClippedSign(Function):
    @staticmethod
    def forward(x, limit=0.5):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)
        ctx.limit = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy):
        x, y = ctx.saved_tensors
        return dy * (x.abs() < ctx.limit) + y, None


class Several(Function):
    @staticmethod
    def forward(ctx, x, y):
        fixed = x - y
        ctx.mark_non_differentiable(fixed)
        ctx.save_for_backward(x * 1, None, y)
        return x * y, "text", x > y, fixed, x + y

    @staticmethod
    def backward(ctx, first, text, flags, fixed, last):
        assert text is None
        x, _, y = ctx.saved_tensors
        x += 3
        dy = (first * x).double() if ctx.needs_input_grad[1] else 1 / 0
        return first * y + 5 * last + fixed + flags, dy


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return dy * 7


class Constant(Function):
    @staticmethod
    def forward(ctx, x):
        return torch.ones(x.shape)

    @staticmethod
    def vjp(ctx, dy):
        return reverse(dy, 2.0) + torch.tensor([1.0, 2, 3, 4])


class AsksTheTensors(Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        ctx.wants_x = x.requires_grad
        return x + y

    @staticmethod
    def backward(ctx, dy):
        return dy * 2 if ctx.wants_x else None, dy * 3 if ctx.saved_tensors[0].requires_grad else None


class NoBackward(Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1


# Taken before any capture, as models do.
reverse = Reverse.apply


def change_a_view_in_place(x, y):
    z = x * y
    row = InPlace.apply(z[1])
    return z, row


def no_gradient_wanted(x, y):
    with torch.no_grad():
        frozen = reverse(x, 3.0)
    return frozen * x, reverse(y.detach(), 1.0) * y, NoBackward.apply(x).detach()


CASES = {
    "returns its input": lambda x, y: reverse(x * y, 0.3) * x,
    "twice": lambda x, y: reverse(reverse(x, 2.0) * y, 3.0),
    "setup_context": lambda x, y: (ClippedSign.apply(x) * y, ClippedSign.apply(y, limit=1.0)),
    "several results": lambda x, y: Several.apply(x, y)[::2],
    "an unused result": lambda x, y: (lambda results: results[4] * results[3])(Several.apply(x, y)),
    "a broadcast gradient": lambda x, y: Several.apply(x, y[0])[0],
    "a constant result": lambda x, y: Constant.apply(x) * y,
    "requires_grad": lambda x, y: AsksTheTensors.apply(x * y, y * 2),
    "in place": change_a_view_in_place,
    "no gradient wanted": no_gradient_wanted,
    "checkpoint": lambda x, y: checkpoint(lambda a, b: reverse(a, 2.0) * b * y, x, b=y, use_reentrant=False),
}


@pytest.mark.parametrize("case", CASES)
def test_follows_eager(case):
    torch.manual_seed(0)
    assert_like_eager(CASES[case], torch.randn(3, 4, requires_grad=True), torch.randn(3, 4, requires_grad=True))


@pytest.mark.parametrize(
    "call", [lambda f, x: checkpoint(f, x, use_reentrant=True), lambda f, x: CheckpointFunction.apply(f, True, x)]
)
def test_a_reentrant_checkpoint_is_inlined(call):
    x, seed = torch.tensor([1.0, 2], requires_grad=True), torch.ones(2)
    _, [slope] = run_compiled(lambda x: call(lambda a: (a * a, a), x), [x], [seed, seed])
    assert slope.tolist() == [3, 5]


def test_needs_input_grad_tells_which_gradients_to_make():
    with pytest.raises(poptorch.Error, match="backward of `Several` cannot be compiled: ZeroDivisionError"):
        run_compiled(
            lambda x, y: Several.apply(x, y)[0], [torch.ones(2, requires_grad=True), torch.ones(2)], [torch.ones(2)]
        )


def with_backward(backward):
    def forward(ctx, x):
        ctx.x = x
        return x + 1

    return type("Odd", (Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}).apply


def changes_what_the_backward_reads(x):
    z = x * 2
    y = with_backward(lambda ctx, dy: dy * ctx.x)(z)
    z.add_(1)
    return y


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (NoBackward.apply, "must implement either the backward"),
        (with_backward(lambda ctx, dy: (dy, dy)), "incorrect number of gradients"),
        (with_backward(lambda ctx, dy: dy[:1]), "invalid gradient"),
        (with_backward(lambda ctx, dy: dy if dy.sum() > 0 else -dy), "reads a tensor's elements"),
        (with_backward(lambda ctx, dy: ctx.x.add_(dy)), "changes a tensor from outside it"),
        (changes_what_the_backward_reads, "is still to read it"),
    ],
)
def test_a_backward_that_cannot_be_captured_is_refused(function, words):
    with pytest.raises(poptorch.Error, match=words):
        run_compiled(lambda x: function(x * 1), [torch.ones(2, requires_grad=True)], [torch.ones(2)])


def test_a_library_op_is_unsupported():
    @torch.library.custom_op("poptorch_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    with pytest.raises(poptorch.Error, match=r"(?s)Unsupported ops found.*poptorch_tests.twice"):
        run_compiled(twice, [torch.ones(2)])


def test_other_threads_and_later_calls_keep_pytorchs_own():
    slopes = []

    def eager():
        x = torch.ones(1, requires_grad=True)
        checkpoint(reverse, x, 2.0, use_reentrant=True).backward()
        slopes.append(x.grad.item())

    def function(x):
        thread = threading.Thread(target=eager)
        thread.start()
        thread.join()
        return x

    run_compiled(function, [torch.ones(1)])
    eager()
    assert slopes == [-2, -2]
    assert "__getattribute__" not in vars(type(Function))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.teacher, self.frozen, self.last = (nn.Linear(4, 4) for _ in range(4))
        self.gate = nn.Parameter(torch.randn(4) / 2)

    def forward(self, x):
        with torch.no_grad():
            target = self.teacher(x)
        hidden = reverse(self.first(x), 0.5) * ClippedSign.apply(self.gate) + self.frozen(x).detach()
        return poptorch.identity_loss((checkpoint(self.last, hidden, use_reentrant=True) - target) ** 2, "mean")


@pytest.mark.parametrize("is_saved", [False, True])
def test_training_with_no_grad_detach_and_own_backward_follows_eager(is_saved, tmp_path):
    torch.manual_seed(0)
    eager, x = Model(), torch.randn(5, 4)
    model = copy.deepcopy(eager)
    trainer = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1))
    if is_saved:
        trainer.compileAndExport(str(tmp_path / "model.poptorch"), x)
        trainer = poptorch.load(str(tmp_path / "model.poptorch"))
    optimizer = torch.optim.SGD(eager.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        loss = eager(x)
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(trainer(x), loss.detach())
    torch.testing.assert_close(dict(trainer.model.state_dict()), dict(eager.state_dict()))
