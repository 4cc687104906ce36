//! The ops. Each file holds its ops' builder methods, expansions and gradients; the table below lists them.
//!
//! An op has no separate shape rule: its outputs' types are those of its expansion, so the two cannot disagree.

mod attention;
mod cast;
mod codes;
mod conv;
mod einsum;
mod elements;
mod elementwise;
mod fill;
mod formulas;
mod half;
mod image;
mod index;
mod layer_norm;
mod log_sum_exp;
mod loss;
mod matmul;
mod norm;
mod patterns;
mod pool;
mod prelu;
mod random;
mod recurrent;
mod reduce;
mod routines;
mod scan;
mod serial;
mod slices;
mod sliding;
mod softmax;
mod sort;
mod unfold;
mod view;
mod weighted_loss;

use poptorch_primitive::Span;
use poptorch_tensor::{Shape, TensorType};
use serde::{Deserialize, Serialize};

pub use attention::{Attention, ScoreStage};
pub use conv::Conv;
pub use formulas::Formulas;
pub use image::{Alignment, Border, ConvTranspose, Fourier, GridSample, Interpolation, Nearest, Resize};
pub use layer_norm::LayerNorm;
pub use matmul::Gemm;
pub use norm::{BatchNorm, RunningVariance};
pub use pool::Pool;
pub use random::RANDOM_STATE;
pub use recurrent::{Activation, Recurrent, RecurrentOperands};
pub use reduce::ReducedAxes;
pub(crate) use reduce::Statistic;
pub(crate) use routines::Routine;
pub use routines::{BoxFormat, RegionPool};
pub use serial::Serialisation;
pub use sliding::Padding;
pub(crate) use view::Detach;
pub use view::ZeroSize;
pub use weighted_loss::LossSettings;

use crate::calls::{control, custom, host, own_gradient};
use crate::compose::{self, Composite};
use crate::emit::Emitter;
use crate::node::Tensors;
use crate::{Graph, Input, NodeKind, OpError, TensorId};

macro_rules! ops {
    ($($name:literal $module:ident::$Op:ident,)*) => {
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub(crate) enum Kind {
            $(#[serde(rename = $name)] $Op($module::$Op),)*
            #[serde(untagged)]
            Elementwise(elementwise::Elementwise),
        }

        $(impl From<$module::$Op> for Kind {
            fn from(op: $module::$Op) -> Self {
                Self::$Op(op)
            }
        })*

        impl Op {
            /// The op's name in messages and in the text form, such as `matmul`.
            pub fn name(&self) -> &'static str {
                match &self.0 {
                    $(Kind::$Op(_) => $name,)*
                    Kind::Elementwise(op) => op.name(),
                }
            }

            /// The name of every op.
            pub fn names() -> impl Iterator<Item = &'static str> {
                [$($name),*].into_iter().chain(elementwise::NAMES.iter().copied())
            }

            /// The name of every op that specialisation replaces by others.
            pub fn composite_names() -> impl Iterator<Item = &'static str> {
                [$(($name, <$module::$Op>::is_composite())),*].into_iter().filter_map(|(name, is)| is.then_some(name))
            }

            pub(crate) fn rules(&self) -> &dyn Rules {
                match &self.0 {
                    $(Kind::$Op(op) => op,)*
                    Kind::Elementwise(op) => op,
                }
            }
        }
    };
}

ops! {
    "arg_extreme" sort::ArgExtreme,
    "argsort" sort::Argsort,
    "attention" attention::Attention,
    "batch_norm" norm::BatchNorm,
    "batch_norm_training" norm::BatchNormTraining,
    "bit_cast" cast::BitCast,
    "cast" cast::Cast,
    "cast_like" cast::CastLike,
    "class_loss" loss::ClassLoss,
    "class_losses" loss::ClassLosses,
    "codes" codes::Codes,
    "concat" index::Concat,
    "conv" conv::Conv,
    "conv_transpose" image::ConvTranspose,
    "custom" custom::CustomCall,
    "deferred" compose::Deferred,
    "det" routines::Determinant,
    "detach" view::Detach,
    "dft" image::Dft,
    "dropout" random::Dropout,
    "einsum" einsum::Einsum,
    "expand" view::Expand,
    "fill" fill::Fill,
    "flatten" view::Flatten,
    "gather" index::Gather,
    "gather_elements" elements::GatherElements,
    "gather_nd" slices::GatherNd,
    "gemm" matmul::Gemm,
    "global_pool" reduce::GlobalPool,
    "grid_sample" image::GridSample,
    "group_norm" image::GroupNorm,
    "host_call" host::HostCall,
    "if" control::If,
    "iota" patterns::Iota,
    "layer_norm" layer_norm::LayerNorm,
    "log_sum_exp" log_sum_exp::LogSumExp,
    "loop" control::Loop,
    "lp_pool" image::LpPool,
    "matmul" matmul::Matmul,
    "max_pool_indices" image::MaxPoolIndices,
    "non_max_suppression" routines::NonMaxSuppression,
    "nonzero" sort::Nonzero,
    "one_hot" patterns::OneHot,
    "own_gradient" own_gradient::OwnGradient,
    "pad" index::Pad,
    "pad_with" image::PadWith,
    "pool" pool::Pool,
    "pool_regions" routines::RegionPool,
    "pow" cast::Pow,
    "prelu" prelu::Prelu,
    "random" random::Random,
    "range" patterns::Range,
    "recurrent" recurrent::Unrolled,
    "reduce" reduce::Reduce,
    "reshape" view::Reshape,
    "resize" image::Resize,
    "rms_norm" layer_norm::RmsNorm,
    "scan" scan::Scan,
    "scatter" slices::Scatter,
    "scatter_elements" elements::ScatterElements,
    "scatter_nd" slices::ScatterNd,
    "shape" view::ShapeOf,
    "slice" index::Slice,
    "softmax" softmax::Softmax,
    "squeeze" view::Squeeze,
    "suppress" routines::Suppress,
    "tile" patterns::Tile,
    "transpose" view::Transpose,
    "triangle" patterns::Triangle,
    "unfold" unfold::Unfold,
    "unsqueeze" view::Unsqueeze,
    "value_loss" loss::ValueLoss,
    "weighted_class_loss" weighted_loss::WeightedClassLoss,
}

/// An op with its attributes. The methods of [`Builder`](crate::Builder) make them.
#[derive(Clone, Debug, PartialEq)]
pub struct Op(pub(crate) Kind);

/// An op's outputs, from its expansion.
pub(crate) type Expansion = Result<Tensors, OpError>;

/// The gradient for one input; `None` where it is zero by definition, as for a comparison.
pub(crate) type Gradient = Result<Option<TensorId>, OpError>;

/// What each op defines.
pub(crate) trait Rules {
    fn output_count(&self) -> usize {
        1
    }

    /// Checks the operands and computes the outputs by primitives.
    fn expand(&self, cx: &mut Emitter, inputs: &[TensorId]) -> Expansion;

    /// The gradient for one float input. Work that several inputs share is merged later, as a common subexpression.
    fn gradient(&self, cx: &mut Emitter, at: &Backward) -> Gradient;

    /// The part of each operand from which the op itself computes the `wanted` part of its one output, if there is one.
    fn needs(&self, _operands: &[&Shape], _wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
        None
    }

    fn is_composite() -> bool
    where
        Self: Sized,
    {
        false
    }

    /// Itself, if it is made of other ops and has neither rule of its own.
    fn as_composite(&self) -> Option<&dyn Composite> {
        None
    }
}

/// An op that [`Rules::expand`] has accepted, on the way back.
pub(crate) struct Backward<'a> {
    pub(crate) inputs: &'a [TensorId],
    /// The number of the input whose gradient is asked for.
    pub(crate) input: usize,
    /// The first output.
    pub(crate) y: TensorId,
    /// Its gradient.
    pub(crate) dy: TensorId,
}

impl Backward<'_> {
    /// The input whose gradient is asked for.
    pub(crate) fn x(&self) -> TensorId {
        self.inputs[self.input]
    }
}

impl Op {
    /// The settings, if this is a batch norm that uses its running statistics outside training.
    pub fn as_batch_norm(&self) -> Option<&BatchNorm> {
        match &self.0 {
            Kind::BatchNorm(norm) => Some(norm),
            _ => None,
        }
    }

    /// Whether this is a [`detach`](crate::Builder::detach), which hides its operand from differentiation.
    pub fn is_detach(&self) -> bool {
        matches!(self.0, Kind::Detach(_))
    }

    /// The outputs' types, each `None` if it has to wait for specialisation.
    pub(crate) fn infer(&self, graph: &Graph, inputs: &[TensorId]) -> Result<Vec<Option<TensorType>>, OpError> {
        match self.expand_apart(graph, inputs) {
            Ok((apart, outputs)) => Ok(outputs.iter().map(|&output| apart.ty(output).cloned()).collect()),
            Err(OpError::OpenShape | OpError::NotConstant { .. }) => Ok(vec![None; self.rules().output_count()]),
            Err(problem) => Err(problem),
        }
    }

    /// The expansion in a graph of its own, where inputs stand for the operands that are not constants.
    pub(crate) fn expand_apart(&self, graph: &Graph, inputs: &[TensorId]) -> Result<(Graph, Tensors), OpError> {
        let (mut apart, operands) = graph.standing_in(inputs)?;
        let outputs = self.expand(&mut Emitter::new(&mut apart, None), &operands)?;
        Ok((apart, outputs))
    }
}

impl Graph {
    /// A graph of only `inputs`, in which inputs stand for those that are not constants.
    pub(crate) fn standing_in(&self, inputs: &[TensorId]) -> Result<(Self, Tensors), OpError> {
        let (mut apart, mut operands) = (Self::default(), Tensors::new());
        apart.registry = self.registry.clone();
        for &input in inputs {
            let ty = self.ty(input).ok_or(OpError::OpenShape)?;
            let stand_in = || NodeKind::Input(Input::of_type("", ty));
            let kind = self.constant(input).cloned().map_or_else(stand_in, NodeKind::Constant);
            operands.extend(apart.push(kind, &[], [Some(ty.clone())], None));
        }
        Ok((apart, operands))
    }
}

/// The part of an operand of `shape` that is broadcast to the `wanted` part of a result.
pub(crate) fn broadcast_part(shape: &[usize], wanted: &[Span]) -> Vec<Span> {
    let aligned = shape.iter().zip(&wanted[wanted.len() - shape.len()..]);
    aligned.map(|(&size, &span)| if size == 1 { Span::new(0, 1, 1) } else { span }).collect()
}

/// What an op that works element by element [needs](Rules::needs).
pub(crate) fn broadcast_parts(operands: &[&Shape], wanted: &[Span]) -> Option<Vec<Vec<Span>>> {
    Some(operands.iter().map(|shape| broadcast_part(shape, wanted)).collect())
}

pub(crate) fn one(output: Result<TensorId, OpError>) -> Expansion {
    Ok(Tensors::from_slice(&[output?]))
}
