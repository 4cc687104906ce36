//! What a graph's nodes are.

use std::fmt;
use std::sync::Arc;

use poptorch_primitive::Primitive;
use poptorch_tensor::{DType, Tensor, TensorError, TensorType};
use smallvec::SmallVec;

use crate::origin::Origin;
use crate::{Op, TensorId};

pub(crate) type Tensors = SmallVec<[TensorId; 4]>;

/// A source of tensors, or a step that makes tensors from others.
#[derive(Clone, Debug)]
pub struct Node {
    pub(crate) kind: NodeKind,
    pub(crate) inputs: Tensors,
    pub(crate) outputs: Tensors,
    pub(crate) origin: Option<Arc<Origin>>,
}

/// What a [`Node`] is.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum NodeKind {
    /// A tensor that the caller gives at each step.
    Input(Input),
    /// A tensor that lasts from step to step.
    State(State),
    /// A tensor that is part of the program.
    Constant(Tensor),
    /// An op that is yet to be expanded.
    Op(Op),
    /// A primitive, ready for lowering.
    Primitive(Primitive),
}

impl NodeKind {
    /// The word for it in messages and in the text form.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Input(_) => "input",
            Self::State(state) => state.role.name(),
            Self::Constant(_) => "constant",
            Self::Op(op) => op.name(),
            Self::Primitive(primitive) => primitive.name(),
        }
    }
}

impl Node {
    /// What the node is.
    pub fn kind(&self) -> &NodeKind {
        &self.kind
    }

    /// The primitive, if the node is one.
    pub fn primitive(&self) -> Option<&Primitive> {
        match &self.kind {
            NodeKind::Primitive(primitive) => Some(primitive),
            _ => None,
        }
    }

    /// The tensors that it reads.
    pub fn inputs(&self) -> &[TensorId] {
        &self.inputs
    }

    /// The tensors that it makes; at least one.
    pub fn outputs(&self) -> &[TensorId] {
        &self.outputs
    }
}

/// The size of an input along one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size, but the same wherever this name is used.
    Open(String),
    /// Any size.
    Any,
    /// Any number of axes, of any sizes. It must be the input's only dimension.
    Rest,
}

impl Dim {
    /// An open dimension called `name`.
    pub fn open(name: impl Into<String>) -> Self {
        Self::Open(name.into())
    }

    /// The size, if it is fixed.
    pub fn size(&self) -> Option<usize> {
        match self {
            Self::Fixed(size) => Some(*size),
            _ => None,
        }
    }
}

impl From<usize> for Dim {
    fn from(size: usize) -> Self {
        Self::Fixed(size)
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Open(name) => f.write_str(&crate::text::word(name)),
            Self::Any => f.write_str("?"),
            Self::Rest => f.write_str("*"),
        }
    }
}

/// An input as declared. It prints as its type, such as `f32[batch,3]`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Input {
    /// The name by which it is given.
    pub name: String,
    /// Its element type.
    pub dtype: DType,
    /// Its size along each axis.
    pub dims: Vec<Dim>,
}

impl Input {
    /// Its type, if no dimension is open.
    pub fn fixed_type(&self) -> Option<TensorType> {
        Some(TensorType::new(self.dtype, self.dims.iter().map(Dim::size).collect::<Option<Vec<_>>>()?))
    }

    /// Whether it says how many axes it has.
    pub fn has_rank(&self) -> bool {
        self.dims != [Dim::Rest]
    }

    pub(crate) fn of_type(name: &str, ty: &TensorType) -> Self {
        Self { name: name.into(), dtype: ty.dtype, dims: ty.shape.iter().map(|&size| size.into()).collect() }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]", self.dtype, self.dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(","))
    }
}

/// What a [`State`] tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// The optimizer trains it.
    Weight,
    /// Part of the model, but not trained: running statistics and frozen weights.
    Buffer,
    /// The optimizer's own: moments, step counts and the learning rate.
    Optimizer,
    /// The seed and the step's number, from which random ops draw.
    Random,
}

impl Role {
    pub(crate) const ALL: [Self; 4] = [Self::Weight, Self::Buffer, Self::Optimizer, Self::Random];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Weight => "weight",
            Self::Buffer => "buffer",
            Self::Optimizer => "optimizer_state",
            Self::Random => "random_state",
        }
    }
}

/// A tensor that lasts from step to step.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct State {
    /// The name by which it is read, written and saved.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// Its element type and shape.
    pub ty: TensorType,
    /// Its first value; `None` stands for zeros.
    pub initial: Option<Tensor>,
}

const ACCUMULATOR: &str = "Accum___";
const PART: &str = "___part";

impl State {
    /// State that starts as `value`.
    pub fn new(name: impl Into<String>, role: Role, value: Tensor) -> Self {
        Self { name: name.into(), role, ty: value.ty().clone(), initial: Some(value) }
    }

    /// State that starts as zeros, which take no memory until they are needed.
    pub fn zeros(name: impl Into<String>, role: Role, ty: TensorType) -> Self {
        Self { name: name.into(), role, ty, initial: None }
    }

    /// Where the gradients of `weight` add up between updates. One that several IPUs use has a `part` on each, from 0.
    pub fn accumulator(weight: &str, part: usize, ty: TensorType) -> Self {
        let suffix = if part == 0 { String::new() } else { format!("{PART}{part}") };
        Self::zeros(format!("{ACCUMULATOR}{weight}{suffix}"), Role::Optimizer, ty)
    }

    /// The name of the weight whose [accumulator](Self::accumulator) this is, if it is one.
    pub fn accumulated_weight(&self) -> Option<&str> {
        let weight = self.name.strip_prefix(ACCUMULATOR).filter(|_| self.role == Role::Optimizer)?;
        Some(weight.rsplit_once(PART).map_or(weight, |(weight, _)| weight))
    }

    /// Its first value.
    pub fn value(&self) -> Result<Tensor, TensorError> {
        self.initial.clone().map_or_else(|| Tensor::zeros(self.ty.clone()), Ok)
    }
}
