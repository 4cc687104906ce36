//! The table of ONNX ops, each with the rule that maps it onto the builder's.

mod control;
mod elementwise;
mod functions;
mod index;
mod layers;
mod losses;
mod ngrams;
mod norm;
mod optimizers;
#[cfg(test)]
mod page;
mod patterns;
mod products;
mod quantised;
mod random;
mod recurrent;
mod scatter;
mod sequence;
mod sorting;
mod totals;
mod transformer;
mod view;
mod vision;

use poptorch_ir::{Builder as B, GraphError, TensorId};

use self::elementwise::{binary, fold, swapped, unary, with_alpha};
pub(crate) use self::quantised::widen_narrow_types;
pub(crate) use self::sequence::takes_any_form;
use crate::error::{ModelProblem, Result};
use crate::node::Node;

/// A node's outputs. A rule leaves out the optional ones that it does not implement.
type Outputs = Result<Vec<TensorId>>;
type Rule = fn(&mut Node) -> Outputs;
type Built = Result<TensorId, GraphError>;

/// Each op, the opset that introduced it, and its rule. An op of another domain is named as in `com.microsoft.Gelu`.
type Table = &'static [(&'static str, i64, Rule)];

/// Every family of ops.
const TABLES: &[Table] = &[
    // One on each line.
    OPS,
    control::OPS,
    sequence::OPS,
    losses::OPS,
    ngrams::OPS,
    optimizers::OPS,
    products::OPS,
    quantised::OPS,
    random::OPS,
    recurrent::OPS,
    vision::OPS,
    functions::OPS,
    totals::OPS,
    sorting::OPS,
    scatter::OPS,
    patterns::OPS,
    transformer::OPS,
];

const OPS: Table = &[
    ("Abs", 1, |n| unary(n, B::abs)),
    ("Add", 1, |n| binary(n, B::add)),
    ("And", 1, |n| binary(n, B::and)),
    ("BatchNormalization", 1, norm::batch_norm),
    ("Cast", 1, elementwise::cast),
    ("CastLike", 15, elementwise::cast_like),
    ("Ceil", 1, |n| unary(n, B::ceil)),
    ("Celu", 12, elementwise::celu),
    ("Clip", 1, elementwise::clip),
    ("Concat", 1, index::concat),
    ("Constant", 1, view::constant),
    ("ConstantOfShape", 9, view::constant_of_shape),
    ("Conv", 1, layers::conv),
    ("Div", 1, |n| binary(n, B::div)),
    ("Elu", 1, |n| with_alpha(n, 1.0, B::elu)),
    ("Equal", 1, |n| binary(n, B::equal)),
    ("Erf", 9, |n| unary(n, B::erf)),
    ("Exp", 1, |n| unary(n, B::exp)),
    ("Expand", 8, |n| binary(n, B::expand)),
    ("Flatten", 1, view::flatten),
    ("Floor", 1, |n| unary(n, B::floor)),
    ("Gather", 1, index::gather),
    ("GlobalAveragePool", 1, |n| unary(n, B::global_average_pool)),
    ("GlobalMaxPool", 1, |n| unary(n, B::global_max_pool)),
    ("Greater", 1, |n| swapped(n, B::less)),
    ("GreaterOrEqual", 12, |n| swapped(n, B::less_equal)),
    ("HardSigmoid", 1, elementwise::hard_sigmoid),
    ("HardSwish", 14, |n| unary(n, B::hard_swish)),
    ("Identity", 1, |n| one(n.required(0))),
    ("IsNaN", 9, |n| unary(n, |b, x| elementwise::differs(b, x, x))),
    ("LeakyRelu", 1, |n| with_alpha(n, 0.01, B::leaky_relu)),
    ("Less", 1, |n| binary(n, B::less)),
    ("LessOrEqual", 12, |n| binary(n, B::less_equal)),
    ("Log", 1, |n| unary(n, B::log)),
    ("MatMul", 1, |n| binary(n, B::matmul)),
    ("Max", 1, |n| one(fold(n, B::max))),
    ("Mean", 1, elementwise::mean),
    ("Min", 1, |n| one(fold(n, B::min))),
    ("Mish", 18, |n| unary(n, elementwise::mish)),
    ("Mul", 1, |n| binary(n, B::mul)),
    ("Neg", 1, |n| unary(n, B::neg)),
    ("Not", 1, |n| unary(n, B::not)),
    ("Or", 1, |n| binary(n, B::or)),
    ("PRelu", 1, |n| binary(n, B::prelu_broadcast)),
    ("Pow", 1, |n| binary(n, B::pow)),
    ("Reciprocal", 1, |n| unary(n, B::reciprocal)),
    ("Relu", 1, |n| unary(n, B::relu)),
    ("Reshape", 1, view::reshape),
    ("Selu", 1, elementwise::selu),
    ("Shape", 1, view::shape),
    ("Sigmoid", 1, |n| unary(n, B::sigmoid)),
    ("Size", 1, view::size),
    ("Slice", 1, index::slice),
    ("Softplus", 1, |n| unary(n, B::softplus)),
    ("Softsign", 1, elementwise::softsign),
    ("Sqrt", 1, |n| unary(n, B::sqrt)),
    ("Squeeze", 1, view::squeeze),
    ("Sub", 1, |n| binary(n, B::sub)),
    ("Sum", 1, |n| one(fold(n, B::add))),
    ("Swish", 24, elementwise::swish),
    ("Tanh", 1, |n| unary(n, B::tanh)),
    ("Transpose", 1, view::transpose),
    ("Unsqueeze", 1, view::unsqueeze),
    ("Where", 9, elementwise::select),
    ("Xor", 1, |n| binary(n, elementwise::differs)),
];

/// The opset that introduced `op`, and its rule.
pub(crate) fn find(op: &str) -> Option<(i64, Rule)> {
    TABLES.iter().copied().flatten().find(|(name, ..)| *name == op).map(|&(_, since, rule)| (since, rule))
}

fn one(output: Result<TensorId, impl Into<ModelProblem>>) -> Outputs {
    Ok(vec![output.map_err(Into::into)?])
}
