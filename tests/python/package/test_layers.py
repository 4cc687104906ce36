"""PyTorch's layers against eager PyTorch: results, gradients and updated statistics."""

import math
from functools import partial

import pytest
import torch
from compiled import assert_like_eager, run_compiled
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, rnn

import poptorch

aten = torch.ops.aten
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def floats(*shape):
    return torch.randn(shape, requires_grad=True)


def assert_module_like_eager(module, *inputs, call=lambda run, *inputs: run(*inputs)):
    """Its parameters and buffers are made inputs, so that their gradients and changes are compared too."""
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    with torch.no_grad():
        for each in state.values():
            each += torch.rand(each.shape) / 4 if each.is_floating_point() else 2

    def function(*tensors):
        given = dict(zip(state, tensors, strict=False))
        return call(
            lambda *args, **kwargs: torch.func.functional_call(module, given, args, kwargs), *tensors[len(state) :]
        )

    assert_like_eager(function, *state.values(), *inputs, **CLOSE)


LAYERS = [
    ("Linear(4, 3)", [2, 5, 4]),
    ("Linear(4, 3, bias=False)", [4]),
    ("Linear(4, 3)", [0, 4]),
    ("Bilinear(3, 4, 2)", [2, 5, 3], [2, 5, 4]),
    ("Conv1d(2, 4, 4, padding='same')", [2, 7]),
    ("Conv2d(4, 6, (3, 2), stride=2, padding=1, groups=2)", [2, 4, 7, 6]),
    ("Conv2d(2, 3, 3, padding=1, padding_mode='reflect')", [1, 2, 5, 5]),
    ("Conv2d(2, 3, 3)", [0, 2, 5, 5]),
    ("Conv3d(2, 3, 2, dilation=(2, 1, 1), bias=False)", [1, 2, 4, 3, 3]),
    ("ConvTranspose1d(2, 3, 2, dilation=3, output_padding=2)", [2, 2, 4]),
    ("ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1, groups=2)", [4, 3, 3]),
    ("ConvTranspose3d(2, 2, 2, stride=2)", [1, 2, 2, 2, 3]),
    ("MaxPool1d(3, 2, 1, dilation=2, return_indices=True)", [2, 9]),
    ("MaxPool2d(3, 2, 1, ceil_mode=True)", [2, 2, 6, 7]),
    ("MaxPool3d(2, return_indices=True)", [1, 2, 4, 5, 4]),
    ("AvgPool1d(3, 2, 1, count_include_pad=False)", [2, 2, 8]),
    ("AvgPool2d(3, 2, 1, ceil_mode=True)", [2, 6, 7]),
    ("AvgPool3d(2, ceil_mode=True, divisor_override=3)", [1, 2, 3, 4, 5]),
    ("AdaptiveAvgPool1d(7)", [2, 2, 5]),
    ("AdaptiveAvgPool2d(1)", [2, 3, 4, 4]),
    ("AdaptiveAvgPool3d((2, None, 2))", [2, 4, 3, 6]),
    ("AdaptiveMaxPool2d((3, 2), return_indices=True)", [2, 2, 7, 5]),
    ("LPPool2d(2, 2)", [1, 2, 4, 4]),
    ("Upsample(scale_factor=2)", [1, 2, 3, 3]),
    ("Upsample(size=82)", [1, 1, 14]),
    ("Upsample(size=(5, 3), mode='nearest-exact')", [1, 2, 3, 7]),
    ("Upsample(scale_factor=1.7, mode='bilinear')", [1, 2, 3, 4]),
    ("Upsample(size=(7, 2), mode='bicubic', align_corners=True)", [1, 2, 3, 4]),
    ("Upsample(size=3, mode='trilinear')", [1, 2, 2, 4, 3]),
    ("GroupNorm(2, 4)", [2, 4, 3, 3]),
    ("LayerNorm([3, 4])", [2, 3, 4]),
    ("LayerNorm(4, elementwise_affine=False)", [3, 4]),
    ("RMSNorm(4)", [2, 3, 4]),
    ("RNN(3, 4, num_layers=2, bias=False)", [4, 2, 3]),
    ("RNN(3, 4, nonlinearity='relu', bidirectional=True)", [4, 3], [2, 4]),
    ("GRU(3, 4, num_layers=2, bidirectional=True, batch_first=True)", [2, 4, 3], [4, 2, 4]),
    ("LSTM(3, 4, num_layers=2, bidirectional=True)", [4, 2, 3]),
    ("LSTM(3, 4, num_layers=2, bidirectional=True, proj_size=2)", [3, 2, 3]),
    ("LSTM(3, 4, num_layers=2, dropout=1)", [3, 2, 3]),
    ("RNNCell(3, 4)", [2, 3], [2, 4]),
    ("GRUCell(3, 4)", [3], [4]),
    ("LSTMCell(3, 4, bias=False)", [2, 3]),
]

WITH_TWO_MODES = [
    ("BatchNorm1d(3)", [5, 3]),
    ("BatchNorm1d(3, momentum=None)", [4, 3, 2]),
    ("BatchNorm2d(3, momentum=0.3, affine=False)", [2, 3, 4, 4]),
    ("BatchNorm3d(2, track_running_stats=False)", [2, 2, 2, 3, 2]),
    ("SyncBatchNorm(3, momentum=None)", [4, 3]),
    ("InstanceNorm1d(3)", [3, 5]),
    ("InstanceNorm2d(3, affine=True, track_running_stats=True)", [2, 3, 4, 4]),
    ("InstanceNorm3d(2, track_running_stats=True)", [2, 2, 2, 3, 2]),
    ("MultiheadAttention(4, 2, kdim=3, vdim=5, add_bias_kv=True)", [3, 2, 4], [5, 2, 3], [5, 2, 5]),
    ("TransformerEncoderLayer(4, 2, 6, 0.0, 'gelu', batch_first=True, norm_first=True)", [2, 3, 4]),
]


@pytest.mark.parametrize("row", LAYERS, ids=lambda row: row[0])
def test_a_layer_agrees(row):
    assert_module_like_eager(eval(row[0], vars(nn).copy()), *(floats(*shape) for shape in row[1:]))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("row", WITH_TWO_MODES, ids=lambda row: row[0])
def test_a_layer_agrees_in_each_mode(row, is_training):
    module = eval(row[0], vars(nn).copy()).train(is_training)
    assert_module_like_eager(module, *(floats(*shape) for shape in row[1:]))


@pytest.mark.parametrize("dim", [0, 1, 2, None])
def test_weight_norm_agrees(dim):
    assert_module_like_eager(parametrizations.weight_norm(nn.Conv1d(2, 3, 2), dim=dim), floats(2, 2, 4))


def test_a_batch_norm_that_runs_twice_counts_both_batches():
    assert_module_like_eager(nn.BatchNorm1d(3, momentum=None), floats(4, 3), call=lambda run, x: run(run(x) * x))


@pytest.mark.parametrize("is_training", [True, False])
def test_a_transformer_takes_masks_that_are_inputs(is_training):
    model = nn.Transformer(4, 2, 1, 1, 6, dropout=0.0, batch_first=True).train(is_training)
    future, padding = torch.ones(3, 3).triu(1).bool(), torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]]).bool()

    def call(run, source, target, future, padding):
        return run(source, target, tgt_mask=future, src_key_padding_mask=padding, memory_key_padding_mask=padding)

    assert_module_like_eager(model, floats(2, 4, 4), floats(2, 3, 4), future, padding, call=call)


@pytest.mark.parametrize("layer", [nn.GRU(3, 4, 2, bidirectional=True), nn.LSTM(3, 4, bidirectional=True, proj_size=2)])
def test_sequences_of_known_lengths_are_packed(layer):
    def call(run, x):
        packed, last = run(rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False))
        return rnn.pad_packed_sequence(packed, padding_value=7, total_length=5), last

    assert_module_like_eager(layer, floats(3, 4, 3), call=call)


class Tagger(nn.Module):
    """Its layers look at a tensor's device, at a buffer's value and at a weight that a hook makes."""

    def __init__(self):
        super().__init__()
        self.recurrent, self.norm = nn.LSTM(3, 4), nn.BatchNorm1d(4, momentum=None)
        self.head = nn.utils.weight_norm(nn.Linear(4, 2))

    def forward(self, x, labels):
        packed, _ = self.recurrent(rnn.pack_padded_sequence(x, [3, 2]))
        return F.cross_entropy(self.head(self.norm(packed.data)), labels)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_such_layers_train_in_a_wrapped_model():
    model, twin = Tagger(), Tagger()
    twin.load_state_dict(model.state_dict())
    step = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(3):
        batch = torch.randn(3, 2, 3), torch.randint(2, [5])
        optimizer.zero_grad()
        (loss := twin(*batch)).backward()
        optimizer.step()
        torch.testing.assert_close(step(*batch), loss, **CLOSE)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **CLOSE)


def test_sequences_of_unknown_lengths_are_refused():
    with pytest.raises(poptorch.Error, match="needs the lengths of packed sequences when the model is compiled"):
        run_compiled(lambda x, n: rnn.pack_padded_sequence(x, n).data, [floats(4, 2, 3), torch.tensor([4, 2])])


BLIND = torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]).bool()


@pytest.mark.parametrize("ratio", [0, 1e-12], ids=["whole", "with dropout"])
@pytest.mark.parametrize("mask", [None, BLIND, torch.where(BLIND, torch.arange(4.0), -math.inf).requires_grad_()])
def test_attention_with_shared_heads_and_a_query_that_sees_nothing(mask, ratio):
    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, dropout_p=ratio, is_causal=mask is None, enable_gqa=True)

    masks = [] if mask is None else [mask]
    assert_like_eager(attend, floats(2, 4, 3, 5), floats(2, 2, 4, 5), floats(2, 2, 4, 6), *masks, **CLOSE)


def test_attention_drops_weights_and_scales_the_rest():
    def attend(query, value):
        return F.scaled_dot_product_attention(query, query, value, dropout_p=0.25)

    (weights, *_), _ = run_compiled(attend, [torch.zeros(1, 64, 2), torch.eye(64)[None]])
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / 64 / 0.75]))
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("norms_first", [True, False])
@pytest.mark.parametrize("mask", ["src_key_padding_mask", "src_mask"])
def test_the_fused_transformer_operators_agree(mask, norms_first):
    """`torch.compile` finds them in a layer that is evaluated without gradients."""
    layer, x = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), torch.randn(3, 3, 4)
    attention, hidden = layer.self_attn, torch.ones(3, 3).triu(1).bool()
    masks = (None, hidden) if mask == "src_key_padding_mask" else (hidden, None)
    merged, kind = attention.merge_masks(*masks, x)
    rest = [p for part in (layer.norm1, layer.norm2, layer.linear1, layer.linear2) for p in part.parameters()]

    def function(x, merged, *weights):
        return (
            torch._native_multi_head_attention(x, x, x, 4, 2, *weights[:4], merged, True, norms_first, kind),
            torch._transformer_encoder_layer_fwd(
                x, 4, 2, *weights[:4], True, norms_first, 1e-5, *weights[4:], merged, kind
            ),
        )

    assert_like_eager(function, x, merged, *(p.detach() for p in [*attention.parameters(), *rest]), **CLOSE)


@pytest.mark.parametrize(("beta", "alpha"), [(1, 1), (0.5, -2), (0, 3)])
def test_baddbmm_scales_broadcasts_and_with_no_beta_reads_no_nan(beta, alpha):
    start = (torch.randn(3, 1) if beta else torch.full([3, 1], math.nan)).requires_grad_()
    operands = start, floats(2, 3, 4), floats(2, 4, 5)
    assert_like_eager(lambda *operands: torch.baddbmm(*operands, beta=beta, alpha=alpha), *operands)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2, 1, return_indices=True), nn.AdaptiveMaxPool2d(3, True)])
def test_the_first_of_equal_maxima_wins(pool):
    assert_module_like_eager(pool, torch.randint(2, [2, 2, 4, 5]).float().requires_grad_())


@pytest.mark.parametrize("rank", [2, 3])
def test_a_fractional_pool_follows_its_samples(rank):
    pool, samples = getattr(F, f"fractional_max_pool{rank}d"), torch.rand(2, 2, rank)

    def function(x, samples):
        return pool(x, 2, output_size=3, return_indices=True, _random_samples=samples)

    assert_like_eager(function, floats(2, 2, *[7, 9, 6][:rank]), samples)


def test_a_reflected_grid_keeps_a_point_just_before_a_pixel_in_its_cell():
    grid = torch.tensor([[[[-0.769230842590332, 0.1]]]], requires_grad=True)
    sample = partial(F.grid_sample, padding_mode="reflection", align_corners=False)
    assert_like_eager(sample, floats(1, 1, 2, 13), grid, **CLOSE)


def _convolution(dy, x, w, is_transposed):
    return aten.convolution_backward(dy, x, w, [2], [2], [1], [1], is_transposed, [0], 1, [True, True, True])


def _max_pool(dy, x, other):
    settings = [2, 2], [1, 1], [0, 0], [1, 1], False
    return aten.max_pool2d_with_indices_backward(dy, x, *settings, aten.max_pool2d_with_indices(other, *settings)[1])


def _layer_norm(dy, x, w, b):
    return aten.native_layer_norm_backward(dy, x, [4], *aten.native_layer_norm(x, [4], w, b, 0.1)[1:], w, b, [True] * 3)


def _group_norm(dy, x, w):
    statistics = aten.native_group_norm(x, w, None, 2, 4, 3, 2, 0.1)[1:]
    return aten.native_group_norm_backward(dy, x, *statistics, w, 2, 4, 3, 2, [True, True, False])


def _batch_norm(dy, x, w, mean, root, is_training):
    running = mean.clone(), root * root
    saved = aten.native_batch_norm(x, w, None, *running, is_training, 0.1, 0.1)[1:]
    return aten.native_batch_norm_backward(dy, x, w, *running, *saved, is_training, 0.1, [True] * 3)


def _attention(dy, *qkv):
    results = aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, True)
    return results, aten._scaled_dot_product_flash_attention_for_cpu_backward(dy, *qkv, *results, 0.0, True)


IMAGE = [1, 2, 4, 5]
BACKWARD = {
    "convolution": (lambda *x: _convolution(*x, False), [2, 2, 3], [2, 3, 5], [2, 3, 3]),
    "transposed convolution": (lambda *x: _convolution(*x, True), [2, 2, 9], [2, 3, 5], [3, 2, 3]),
    "max pool": (_max_pool, [1, 2, 3, 4], IMAGE, IMAGE),
    "average pool": (lambda *x: aten.avg_pool2d_backward(*x, [3], [2], [1], True, False, None), [1, 2, 3, 3], IMAGE),
    "adaptive pool": (aten._adaptive_avg_pool2d_backward, [1, 2, 3, 2], IMAGE),
    "layer norm": (_layer_norm, [2, 3, 4], [2, 3, 4], [4], [4]),
    "group norm": (_group_norm, [2, 4, 3], [2, 4, 3], [4]),
    "batch norm": (lambda *x: _batch_norm(*x, True), IMAGE, IMAGE, [2], [2], [2]),
    "evaluated batch norm": (lambda *x: _batch_norm(*x, False), IMAGE, IMAGE, [2], [2], [2]),
    "attention": (_attention, IMAGE, IMAGE, IMAGE, IMAGE),
    "resize": (lambda dy: aten.upsample_bilinear2d_backward(dy, [4, 5], [1, 2, 3, 2], False), IMAGE),
    "grid sample": (lambda *x: aten.grid_sampler_2d_backward(*x, 0, 1, False, [True] * 2), IMAGE, IMAGE, [1, 4, 5, 2]),
    "huber loss": (lambda *x: aten.huber_loss_backward(*x, 1, 0.5), [], [6], [6]),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_a_backward_operator_agrees(name):
    function, *shapes = BACKWARD[name]
    assert_like_eager(function, *map(torch.randn, shapes), **CLOSE)


MISTAKES = [
    (F.linear, "cannot be multiplied", [2, 3], [4, 5]),
    (torch.mm, "expected a 2D and a 2D", [2, 3, 3], [3, 3]),
    (torch.bmm, "same size", [1, 3, 3], [2, 3, 3]),
    (torch.addmm, "must fit", [2, 3, 3], [3, 3], [3, 3]),
    (lambda a, b: a @ b.double(), "same dtype", [3], [3]),
    (F.conv2d, "to have 3 channels", IMAGE, [1, 3, 1, 1]),
    (F.conv2d, "Kernel size", IMAGE, [1, 2, 5, 5]),
    (F.conv1d, "Expected 2D", IMAGE, [1, 2, 1]),
    (lambda x: F.max_pool2d(x, 2, padding=2), "at most half", IMAGE),
    (lambda x: F.avg_pool2d(x, 6), "too small", IMAGE),
    (lambda x: F.layer_norm(x, [4]), "normalized_shape", IMAGE),
    (lambda x, v: F.batch_norm(x, v, v), "needs 2 elements", IMAGE, [3]),
    (F.scaled_dot_product_attention, "do not broadcast", [4, 3, 2], [2, 3, 2], [2, 3, 2]),
]


@pytest.mark.parametrize("row", MISTAKES, ids=lambda row: row[1])
def test_a_mistake_raises_what_pytorch_does(row):
    function, message, *shapes = row
    inputs = [torch.randn(shape) for shape in shapes]
    with pytest.raises(RuntimeError):
        function(*inputs)
    with pytest.raises(RuntimeError, match=message):
        run_compiled(function, inputs)
