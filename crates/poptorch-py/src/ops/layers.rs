//! Products, layers and losses.

use poptorch_ir::{
    Activation, Alignment, Attention, BatchNorm, Builder, Conv, ConvTranspose, Gemm, GridSample, Interpolation,
    LayerNorm, LossSettings, Nearest, Padding, Pool, Recurrent, RecurrentOperands, Resize, ScoreStage,
};
use pyo3::prelude::*;

use super::tensors::BORDERS;
use super::{Applied, Call, many, one};

/// PyTorch's coefficient for bicubic interpolation.
const CUBIC: f64 = -0.75;

/// Pillow's, which PyTorch follows when it antialiases.
const ANTIALIASED_CUBIC: f64 = -0.5;

const INTERPOLATIONS: &[(&str, Interpolation)] = &[
    ("floor", Interpolation::Nearest(Nearest::Floor)),
    ("half_up", Interpolation::Nearest(Nearest::HalfUp)),
    ("half_even", Interpolation::Nearest(Nearest::HalfEven)),
    ("linear", Interpolation::Linear),
    ("cubic", Interpolation::Cubic(CUBIC)),
    ("antialiased_cubic", Interpolation::Cubic(ANTIALIASED_CUBIC)),
];

pub(super) fn apply(g: &mut Builder, call: &Call) -> Applied {
    let (x, axis) = (|at| call.operand(at), || call.get::<i64>("axis"));
    one(match call.name {
        "matmul" => g.matmul(x(0)?, x(1)?),
        "linear" => g.gemm(x(0)?, x(1)?, call.optional(2), Gemm::default().transpose_b()),
        "einsum" => g.einsum(&call.get::<String>("equation")?, &call.rest(0)?),
        "det" => g.det(x(0)?),
        "attention" => g.attention(call.array(0)?, &call.rest(3)?, attention(call)?),
        "attention_scores" => {
            let stages = [("masked", ScoreStage::Masked), ("probabilities", ScoreStage::Probabilities)];
            let stage = call.choice("stage", &stages)?;
            g.attention_with_scores(call.array(0)?, &call.rest(3)?, attention(call)?, stage).map(|(_, scores)| scores)
        }
        "recurrent" => return many(g.recurrent(x(0)?, recurrent_operands(call)?, recurrent(call)?)),
        "dropout" => g.dropout_training(x(0)?, call.get("ratio")?),
        "softmax" => g.softmax(x(0)?, axis()?),
        "log_softmax" => g.log_softmax(x(0)?, axis()?),

        "conv" => g.conv(x(0)?, x(1)?, call.optional(2), conv(call)?),
        "conv_transpose" => g.conv_transpose(x(0)?, x(1)?, call.optional(2), conv_transpose(call)?),
        "pool" => g.pool(x(0)?, pool(call)?),
        "max_pool_indices" => g.max_pool_indices(x(0)?, pool(call)?),
        "global_average_pool" => g.global_average_pool(x(0)?),
        "resize" => g.resize(x(0)?, &call.ints("sizes")?[..], resize(call)?),
        "grid_sample" => g.grid_sample(x(0)?, x(1)?, grid_sample(call)?),

        "batch_norm" => g.batch_norm(x(0)?, call.array(1)?, BatchNorm::default().epsilon(call.get("epsilon")?)),
        "batch_norm_training" => {
            let norm = BatchNorm::default().epsilon(call.get("epsilon")?).momentum(call.get("momentum")?);
            return many(g.batch_norm_training(x(0)?, call.array(1)?, norm));
        }
        "layer_norm" => g.layer_norm(x(0)?, call.optional(1), call.optional(2), layer_norm(call)?),
        "rms_norm" => g.rms_norm(x(0)?, call.optional(1), layer_norm(call)?),
        "group_norm" => g.group_norm(x(0)?, call.array(1)?, call.get("groups")?, call.get("epsilon")?),

        "cross_entropy" => g.cross_entropy(x(0)?, x(1)?),
        "cross_entropy_with" => g.cross_entropy_with(x(0)?, x(1)?, call.optional(2), loss(call)?),
        "nll" => g.nll(x(0)?, x(1)?),
        "nll_with" => g.nll_with(x(0)?, x(1)?, call.optional(2), loss(call)?),
        _ => return Ok(None),
    })
}

fn attention(call: &Call) -> PyResult<Attention> {
    let attention = Attention::default().scale(call.get("scale")?);
    Ok(if call.flag("causal")? { attention.causal(0) } else { attention })
}

fn recurrent_operands(call: &Call) -> PyResult<RecurrentOperands> {
    let setters = [
        RecurrentOperands::bias,
        RecurrentOperands::lengths,
        RecurrentOperands::hidden_state,
        RecurrentOperands::cell_state,
    ];
    let given = setters.into_iter().zip(3..).filter_map(|(set, at)| Some((set, call.optional(at)?)));
    Ok(given.fold(RecurrentOperands::new(call.operand(1)?, call.operand(2)?), |operands, (set, x)| set(operands, x)))
}

fn recurrent(call: &Call) -> PyResult<Recurrent> {
    let is_bidirectional = call.flag("bidirectional")?;
    let relu = Recurrent::plain().activations(&[Activation::Relu; 2][..1 + usize::from(is_bidirectional)]);
    let cells = [("tanh", Recurrent::plain()), ("relu", relu), ("gru", Recurrent::gru()), ("lstm", Recurrent::lstm())];
    let layer = call.choice("cell", &cells)?.pytorch_order();
    Ok(if is_bidirectional { layer.bidirectional() } else { layer })
}

/// `settings`, of any op that slides a window, with its strides, dilations and padding.
macro_rules! sliding {
    ($settings:expr, $call:expr) => {
        $settings
            .strides(&$call.sizes("strides")?)
            .dilations(&$call.sizes("dilations")?)
            .padding(Padding::Explicit($call.get("padding")?))
    };
}

fn conv(call: &Call) -> PyResult<Conv> {
    Ok(sliding!(Conv::default().groups(call.get("groups")?), call))
}

fn conv_transpose(call: &Call) -> PyResult<ConvTranspose> {
    let conv = ConvTranspose::default().groups(call.get("groups")?).output_padding(&call.sizes("output_padding")?);
    Ok(sliding!(conv, call))
}

fn pool(call: &Call) -> PyResult<Pool> {
    let size = call.sizes("size")?;
    let kinds = [
        ("max", Pool::max(&size)),
        ("average", Pool::average(&size)),
        ("average_without_padding", Pool::average_without_padding(&size)),
    ];
    let pool = sliding!(call.choice("kind", &kinds)?, call);
    Ok(if call.flag("ceil_mode")? { pool.ceil_mode() } else { pool })
}

fn resize(call: &Call) -> PyResult<Resize> {
    let alignments =
        [("half_pixel", Alignment::HalfPixel), ("origin", Alignment::Origin), ("corners", Alignment::Corners)];
    let resize = Resize::new(call.choice("interpolation", INTERPOLATIONS)?);
    let resize = resize.alignment(call.choice("alignment", &alignments)?);
    let resize = if call.flag("antialias")? { resize.antialias().exclude_outside() } else { resize };
    Ok(if let Some(scales) = call.maybe::<Vec<f64>>("scales")? { resize.scales(&scales) } else { resize })
}

fn grid_sample(call: &Call) -> PyResult<GridSample> {
    let mut sample = GridSample::new(call.choice("interpolation", INTERPOLATIONS)?);
    if call.settings.contains("border")? {
        sample = sample.border(call.choice("border", BORDERS)?);
    }
    Ok(if call.flag("align_corners")? { sample.align_corners() } else { sample })
}

fn layer_norm(call: &Call) -> PyResult<LayerNorm> {
    Ok(LayerNorm::default().first_axis(call.get("axis")?).epsilon(call.get("epsilon")?))
}

fn loss(call: &Call) -> PyResult<LossSettings> {
    let mean = LossSettings::default().ignoring(call.get("ignored")?);
    call.choice("reduction", &[("mean", mean), ("sum", mean.summed()), ("none", mean.unreduced())])
}
