"""PyTorch's losses against eager PyTorch, and that each marks its result as the loss."""

import math

import pytest
import torch
from compiled import assert_like_eager, run_compiled
from torch import nn
from torch.nn import functional as F

import poptorch
from poptorch._capture.tracer import Tracer

CLOSE = {"rtol": 1e-4, "atol": 1e-5}

#: Each letter is a kind of operand.
OPERANDS = {
    "x": lambda: torch.randn(4, 3, requires_grad=True),
    "p": lambda: torch.rand(4, 3, requires_grad=True),
    "v": lambda: torch.randn(4, requires_grad=True),
    "s": lambda: torch.tensor([1.0, -1, -1, 1]),
    "c": lambda: torch.tensor([2, 0, 1, 2]),
    "i": lambda: torch.tensor([2, -100, 1, 0]),
    "m": lambda: torch.tensor([[2, 0, -1], [-1, 1, 2], [1, 1, 0], [0, -1, 2]]),
    "X": lambda: torch.randn(4, 3, 2, requires_grad=True),
    "C": lambda: torch.randint(3, [4, 2]),
}

LOSSES = [
    ("BCELoss(weights, {})", "pp"),
    ("BCEWithLogitsLoss(weights, pos_weight=weights, {})", "xp"),
    ("CosineEmbeddingLoss(0.1, {})", "xxs"),
    ("CrossEntropyLoss({})", "xi"),
    ("CrossEntropyLoss(weights, ignore_index=1, label_smoothing=0.2, {})", "XC"),
    ("CrossEntropyLoss(weights, label_smoothing=0.2, {})", "xp"),
    ("GaussianNLLLoss(full=True, eps=0.3, {})", "xxp"),
    ("HingeEmbeddingLoss({})", "vs"),
    ("HuberLoss(delta=0.7, {})", "xx"),
    ("KLDivLoss({})", "xp"),
    ("L1Loss({})", "xx"),
    ("MarginRankingLoss(0.2, {})", "vvs"),
    ("MSELoss({})", "xx"),
    ("MultiLabelMarginLoss({})", "xm"),
    ("MultiLabelSoftMarginLoss(weights, {})", "xp"),
    ("MultiMarginLoss(2, 0.5, weights, {})", "xc"),
    ("NLLLoss(weights, {})", "xi"),
    ("NLLLoss(ignore_index=0, {})", "XC"),
    ("PoissonNLLLoss({})", "xp"),
    ("SmoothL1Loss(beta=0.5, {})", "xx"),
    ("SoftMarginLoss({})", "vs"),
    ("TripletMarginLoss(swap=True, {})", "xxx"),
    ("TripletMarginWithDistanceLoss({})", "xxx"),
]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def marking(loss):
    """`loss`, checking in a capture that its result is the one final loss."""

    def function(*operands):
        result = loss(*operands)
        if type(result) is not torch.Tensor:
            tracer = poptorch._active.tracer()
            assert [each.id for each in tracer.final_losses()] == [tracer.read(result).id]
        return result

    return function


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("source", "kinds"), LOSSES)
def test_a_loss_agrees_and_is_marked(source, kinds, reduction):
    loss = eval(source.format(f"reduction={reduction!r}"), vars(nn) | {"weights": torch.tensor([0.5, 2, 1])})
    assert_like_eager(marking(loss), *(OPERANDS[kind]() for kind in kinds), **CLOSE)


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss", "kl_div"])
def test_a_loss_that_is_finished_in_python_is_marked_there(name):
    settings = {"reduction": "batchmean"} if name == "kl_div" else {"weight": torch.rand(4, 3)}
    loss = marking(lambda x, target: getattr(F, name)(x, target, **settings))
    assert_like_eager(loss, OPERANDS["x"](), OPERANDS["p"](), **CLOSE)


def test_binary_cross_entropy_is_bounded_at_certainty():
    certain = torch.tensor([0.0, 0, 1, 1], requires_grad=True)
    assert_like_eager(nn.BCELoss(reduction="none"), certain, torch.tensor([0.0, 1, 0, 1]))


@pytest.mark.parametrize("label", [-100, -1, 3])
@pytest.mark.parametrize(
    "loss", [nn.CrossEntropyLoss(ignore_index=1), nn.NLLLoss(ignore_index=1), nn.MultiMarginLoss()]
)
def test_a_label_that_names_no_class_is_an_error(loss, label):
    with pytest.raises(poptorch.Error):
        run_compiled(loss, [torch.randn(2, 3), torch.tensor([0, label])])


def test_poptorchs_types_allow_narrow_labels_and_mixed_floats():
    tracer = Tracer(is_training=False, has_poptorch_types=True)
    with tracer.tracing():
        x, labels = tracer.input("x", torch.float16, [2, 3]), tracer.input("labels", torch.int32, [2])
        logits = F.linear(x, torch.ones(4, 3))
        assert (logits.dtype, F.cross_entropy(logits, labels).dtype) == (torch.float32, torch.float32)
    with pytest.raises(RuntimeError, match="Long"):
        run_compiled(F.cross_entropy, [torch.randn(2, 3), torch.tensor([0, 1], dtype=torch.int32)])


PADDED = torch.tensor([[1, 1, 2], [3, -1, 9], [0, 0, 0], [2, 2, 2]])
JOINED = torch.tensor([1, 1, 2, 3, 2, 2, 2])
#: The last row needs five steps, and has four.
DURATIONS, COUNTS = [6, 3, 2, 4], [3, 1, 0, 3]


@pytest.mark.parametrize("targets", [PADDED, JOINED], ids=["padded", "joined"])
@pytest.mark.parametrize(("reduction", "zero_infinity"), [("mean", True), ("sum", True), ("none", False)])
def test_ctc_agrees_for_lengths_of_either_kind(targets, reduction, zero_infinity):
    loss = marking(nn.CTCLoss(reduction=reduction, zero_infinity=zero_infinity))
    x = torch.randn(6, 4, 4).log_softmax(2).requires_grad_()
    assert_like_eager(loss, x, targets, torch.tensor(DURATIONS), torch.tensor(COUNTS), **CLOSE)
    assert_like_eager(lambda x, targets: loss(x, targets, DURATIONS, COUNTS), x, targets, **CLOSE)


def test_ctc_takes_one_sequence_with_a_class_that_cannot_occur():
    x = torch.randn(5, 4).index_fill(1, torch.tensor([2]), -math.inf).log_softmax(1)
    assert_like_eager(nn.CTCLoss(blank=3), x, torch.tensor([0, 1]), torch.tensor(5), torch.tensor(2), **CLOSE)


@pytest.mark.parametrize(("duration", "count"), [(4, 1), (-1, 1), (3, 3), (3, -1)])
def test_a_ctc_length_out_of_range_is_an_error(duration, count):
    lengths = [torch.tensor([duration]), torch.tensor([count])]
    with pytest.raises(poptorch.Error):
        run_compiled(F.ctc_loss, [torch.randn(3, 1, 4), torch.tensor([[1, 2]]), *lengths])
