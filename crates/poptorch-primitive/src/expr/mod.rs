//! Fused elementwise expressions.

mod arithmetic;
mod term;
mod text;

use poptorch_tensor::{DType, Scalar};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use arithmetic::{BinaryOp, UnaryOp};
pub(crate) use arithmetic::{add, check_number, multiply};
pub use term::Term;

use crate::{Fault, PrimitiveError};

/// Room for an expression's values on the stack, so that plain loops allocate nothing.
pub(crate) type Values = SmallVec<[Scalar; Expr::MAX_NODES]>;

/// A typed function from some scalars to others, stored as a list in which each value is computed once.
///
/// It prints as, and parses from, text such as `(f32,f32) t0=add(a0,a1); t0, max(t0,0.0:f32)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Expr {
    args: Vec<DType>,
    nodes: Vec<(ExprNode, DType)>,
    outputs: Vec<usize>,
}

/// One value of an [`Expr`]. Operands are positions of earlier nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ExprNode {
    /// The argument with this number.
    Arg(usize),
    /// A constant, as the bytes that [`DType::read`] decodes.
    Constant([u8; 8]),
    /// A function of one value.
    Unary(UnaryOp, usize),
    /// A function of two values of one type.
    Binary(BinaryOp, usize, usize),
    /// The second value where the first is true, else the third.
    Select(usize, usize, usize),
    /// The value converted to the node's type.
    Cast(usize),
}

impl ExprNode {
    /// The positions of the nodes that this one reads.
    pub fn operands(self) -> impl Iterator<Item = usize> {
        let (operands, count) = match self {
            Self::Arg(_) | Self::Constant(_) => ([0; 3], 0),
            Self::Unary(_, x) | Self::Cast(x) => ([x, 0, 0], 1),
            Self::Binary(_, a, b) => ([a, b, 0], 2),
            Self::Select(condition, a, b) => ([condition, a, b], 3),
        };
        operands.into_iter().take(count)
    }
}

impl Expr {
    /// The most nodes that one expression may have.
    pub const MAX_NODES: usize = 96;
    /// The most arguments and outputs, together, that one expression may have.
    pub const MAX_OPERANDS: usize = 20;

    /// Checks and flattens `outputs`, given the types of the arguments.
    pub fn new(args: &[DType], outputs: &[Term]) -> Result<Self, PrimitiveError> {
        term::flatten(args, outputs)
    }

    /// Returns its one argument.
    pub fn identity(dtype: DType) -> Self {
        Self { args: vec![dtype], nodes: vec![(ExprNode::Arg(0), dtype)], outputs: vec![0] }
    }

    /// Whether it only returns its one argument.
    pub fn is_identity(&self) -> bool {
        matches!(self.args[..], [dtype] if *self == Self::identity(dtype))
    }

    /// The types of the arguments.
    pub fn args(&self) -> &[DType] {
        &self.args
    }

    /// Every value with its type, operands before their users.
    pub fn nodes(&self) -> &[(ExprNode, DType)] {
        &self.nodes
    }

    /// The positions of the nodes that are returned.
    pub fn outputs(&self) -> &[usize] {
        &self.outputs
    }

    /// The types of the outputs.
    pub fn output_types(&self) -> impl Iterator<Item = DType> + '_ {
        self.outputs.iter().map(|&node| self.nodes[node].1)
    }

    /// The outputs as terms over `args`, which is how expressions are fused.
    ///
    /// # Panics
    /// If there are too few arguments.
    pub fn apply(&self, args: &[Term]) -> Vec<Term> {
        let mut terms: Vec<Term> = Vec::with_capacity(self.nodes.len());
        for &(node, dtype) in &self.nodes {
            terms.push(match node {
                ExprNode::Arg(arg) => args[arg].clone(),
                ExprNode::Constant(bytes) => Term::constant(dtype, dtype.read(&bytes[..dtype.size()])),
                ExprNode::Unary(op, x) => terms[x].unary(op),
                ExprNode::Binary(op, a, b) => terms[a].binary(op, &terms[b]),
                ExprNode::Select(condition, a, b) => terms[condition].select(&terms[a], &terms[b]),
                ExprNode::Cast(x) => terms[x].cast(dtype),
            });
        }
        self.outputs.iter().map(|&node| terms[node].clone()).collect()
    }

    /// The same function of only the arguments that it reads, and their old numbers.
    pub fn without_unused_args(mut self) -> (Self, Vec<usize>) {
        let used: Vec<_> =
            (0..self.args.len()).filter(|&arg| self.nodes.contains(&(ExprNode::Arg(arg), self.args[arg]))).collect();
        for (node, _) in &mut self.nodes {
            if let ExprNode::Arg(arg) = node {
                *arg = used.partition_point(|earlier| earlier < arg);
            }
        }
        self.args = used.iter().map(|&arg| self.args[arg]).collect();
        (self, used)
    }

    /// Whether `f32` lanes can hold every value: each is an `f32` or a boolean, or an argument cast straight to `f32`.
    /// An `f16` or a `bf16` fits too, as long as no arithmetic is done in that type.
    pub fn fits_f32_lanes(&self) -> bool {
        let fits = |node: usize| matches!(self.nodes[node].1, DType::F32 | DType::Bool);
        let is_held = |node: usize| fits(node) || self.nodes[node].1.is_half();
        self.outputs.iter().all(|&node| is_held(node))
            && self.nodes.iter().enumerate().all(|(at, &(node, dtype))| match node {
                ExprNode::Arg(_) => true,
                ExprNode::Cast(_) if dtype == DType::F32 => true,
                ExprNode::Constant(_) | ExprNode::Cast(_) | ExprNode::Select(..) => {
                    is_held(at) && node.operands().all(is_held)
                }
                _ => fits(at) && node.operands().all(fits),
            })
    }

    pub(crate) fn can_fault(&self) -> bool {
        use BinaryOp::{Div, Pow, Rem};
        let can_fail = |node: &ExprNode| matches!(node, ExprNode::Binary(Div | Pow | Rem, ..));
        self.nodes.iter().any(|(node, dtype)| dtype.is_integer() && can_fail(node))
    }

    /// Fills `values` with the value of each node, each rounded to its type.
    pub(crate) fn evaluate(&self, values: &mut Values, arg: impl Fn(usize) -> Scalar) -> Result<(), Fault> {
        values.clear();
        for &(node, dtype) in &self.nodes {
            let value = match node {
                ExprNode::Arg(number) => arg(number),
                ExprNode::Constant(bytes) => dtype.read(&bytes[..dtype.size()]),
                ExprNode::Unary(op, x) => op.apply(values[x]),
                ExprNode::Binary(op, a, b) => op.apply(values[a], values[b])?,
                ExprNode::Select(condition, a, b) => values[if values[condition].is_true() { a } else { b }],
                ExprNode::Cast(x) => values[x],
            };
            values.push(dtype.cast(value));
        }
        Ok(())
    }
}
