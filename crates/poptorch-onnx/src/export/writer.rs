//! ONNX nodes in the making. Values are numbered here, and get their names when the file is encoded.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use poptorch_ir::Dim;
use poptorch_tensor::{DType, Scalar, Tensor};

use crate::lossless::Lossless;
use crate::proto::AttributeProto;

/// Ops that ONNX Runtime runs on every element type, or that take only one.
const ANY_TYPE: &str = "And Cast Concat Flatten Gather GatherElements GatherND Identity If Loop NonZero Not Or Reshape \
    Shape Slice Squeeze Transpose Unsqueeze Xor";

/// Ops that ONNX defines for floats alone.
const FLOATS_ONLY: &str = "Conv ConvTranspose MaxPool";

/// A value in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Wire {
    pub(super) id: usize,
    pub(super) dtype: DType,
}

impl Wire {
    /// An optional operand that is left out.
    pub(super) const NONE: Self = Self { id: 0, dtype: DType::Bool };
}

/// An input or output of a graph.
#[derive(Clone, Debug)]
pub(super) struct Port {
    pub(super) wire: Wire,
    pub(super) dims: Vec<Dim>,
}

/// The main graph, or the body of a loop or a branch.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) inputs: Vec<Port>,
    pub(super) steps: Vec<Step>,
    pub(super) outputs: Vec<Port>,
}

#[derive(Debug)]
pub(super) struct Step {
    pub(super) op: &'static str,
    pub(super) label: Option<String>,
    pub(super) inputs: Vec<Wire>,
    pub(super) outputs: Vec<Wire>,
    pub(super) attributes: Vec<(&'static str, Attribute)>,
}

#[derive(Debug)]
pub(super) enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    Texts(Vec<String>),
    Tensor(Tensor),
    Graph(Block),
    /// One that was read from a file, with its name.
    Copy(Box<Lossless<AttributeProto>>),
}

/// Its methods take `&self`, so that formulas nest.
#[derive(Default)]
pub(super) struct Writer {
    last_id: Cell<usize>,
    /// The names that must be kept.
    pub(super) names: RefCell<HashMap<String, Wire>>,
    /// The names that values had in the graph, which they keep if those are free.
    pub(super) hints: RefCell<HashMap<Wire, String>>,
    pub(super) initializers: RefCell<Vec<(Wire, Tensor)>>,
    /// They are nodes of the main graph, so that no reader takes them for weights.
    pub(super) constants: RefCell<HashMap<Tensor, Wire>>,
    pub(super) label: RefCell<Option<String>>,
    steps: RefCell<Vec<Step>>,
}

impl Writer {
    pub(super) fn wire(&self, dtype: DType) -> Wire {
        self.last_id.set(self.last_id.get() + 1);
        Wire { id: self.last_id.get(), dtype }
    }

    pub(super) fn named(&self, name: &str, dtype: DType) -> Wire {
        let wire = self.wire(dtype);
        self.names.borrow_mut().insert(name.into(), wire);
        wire
    }

    pub(super) fn initializer(&self, name: &str, value: Tensor) -> Wire {
        let wire = self.named(name, value.dtype());
        self.initializers.borrow_mut().push((wire, value));
        wire
    }

    /// `x`, or a copy of it, under `name`; `None` if another value has that name.
    pub(super) fn output(&self, name: &str, x: Wire) -> Option<Wire> {
        if let Some(&other) = self.names.borrow().get(name) {
            return (other == x).then_some(x);
        }
        let is_taken = self.names.borrow().values().any(|&wire| wire == x);
        let wire = if is_taken { self.op("Identity", &[x]) } else { x };
        self.names.borrow_mut().insert(name.into(), wire);
        Some(wire)
    }

    pub(super) fn take_steps(&self) -> Vec<Step> {
        self.steps.take()
    }

    /// The nodes that `build` adds, as a graph of their own with the outputs that it gives.
    pub(super) fn block<E>(&self, inputs: Vec<Port>, build: impl FnOnce() -> Result<Vec<Port>, E>) -> Result<Block, E> {
        let outer = self.steps.take();
        // A graph may return neither an outer value nor one value twice.
        let copied = |port: Port| Port { wire: self.op("Identity", &[port.wire]), ..port };
        let outputs = build().map(|outputs| outputs.into_iter().map(copied).collect());
        let steps = self.steps.replace(outer);
        Ok(Block { inputs, steps, outputs: outputs? })
    }

    pub(super) fn constant(&self, value: Tensor) -> Wire {
        *self.constants.borrow_mut().entry(value).or_insert_with_key(|value| self.wire(value.dtype()))
    }

    pub(super) fn scalar(&self, dtype: DType, value: impl Into<Scalar>) -> Wire {
        self.constant(Tensor::scalar(dtype, value))
    }

    pub(super) fn ints<T: Int>(&self, values: impl IntoIterator<Item = T>) -> Wire {
        let values: Vec<_> = values.into_iter().map(Int::to_i64).collect();
        self.constant(Tensor::new([values.len()], &values).expect("the shape is the number of values"))
    }

    pub(super) fn cast(&self, x: Wire, dtype: DType) -> Wire {
        if x.dtype == dtype { x } else { self.node("Cast", &[x]).element_type("to", dtype).typed(dtype) }
    }

    pub(super) fn reshape(&self, x: Wire, shape: &[usize]) -> Wire {
        self.node("Reshape", &[x, self.ints(shape.iter().copied())]).flag("allowzero", shape.contains(&0)).one()
    }

    pub(super) fn transpose(&self, x: Wire, order: impl IntoIterator<Item = usize>) -> Wire {
        let order: Vec<_> = order.into_iter().collect();
        if order.is_sorted() { x } else { self.node("Transpose", &[x]).ints("perm", order).one() }
    }

    pub(super) fn expand(&self, x: Wire, shape: &[usize]) -> Wire {
        self.op("Expand", &[x, self.ints(shape.iter().copied())])
    }

    pub(super) fn unsqueeze<T: Int>(&self, x: Wire, axes: impl IntoIterator<Item = T>) -> Wire {
        let axes: Vec<_> = axes.into_iter().collect();
        if axes.is_empty() { x } else { self.op("Unsqueeze", &[x, self.ints(axes)]) }
    }

    pub(super) fn shape(&self, x: Wire) -> Wire {
        self.node("Shape", &[x]).typed(DType::I64)
    }

    /// The size of `x` along `axis`, as a vector of one.
    pub(super) fn size(&self, x: Wire, axis: usize) -> Wire {
        self.node("Shape", &[x]).int("start", axis).int("end", axis + 1).typed(DType::I64)
    }

    /// The numbers from 0 up to, but without, the scalar `end`.
    pub(super) fn count_to(&self, end: Wire) -> Wire {
        self.op("Range", &[self.scalar(DType::I64, 0.0), end, self.scalar(DType::I64, 1.0)])
    }

    /// A node with no attributes, whose one result has the type of its data.
    pub(super) fn op(&self, op: &'static str, inputs: &[Wire]) -> Wire {
        self.node(op, inputs).one()
    }

    /// A node with no attributes that gives booleans.
    pub(super) fn test(&self, op: &'static str, inputs: &[Wire]) -> Wire {
        self.node(op, inputs).typed(DType::Bool)
    }

    pub(super) fn node(&self, op: &'static str, inputs: &[Wire]) -> Draft<'_> {
        let given = inputs.iter().rposition(|&input| input != Wire::NONE).map_or(0, |last| last + 1);
        let (label, inputs) = (self.label.borrow().clone(), inputs[..given].to_vec());
        Draft { w: self, step: Step { op, label, inputs, outputs: Vec::new(), attributes: Vec::new() } }
    }
}

/// A node that is being given its attributes.
#[must_use]
pub(super) struct Draft<'a> {
    w: &'a Writer,
    step: Step,
}

impl Draft<'_> {
    pub(super) fn with(mut self, name: &'static str, value: Attribute) -> Self {
        self.step.attributes.push((name, value));
        self
    }

    pub(super) fn int(self, name: &'static str, value: impl Int) -> Self {
        self.with(name, Attribute::Int(value.to_i64()))
    }

    /// An attribute that is 0 unless it is given.
    pub(super) fn flag(self, name: &'static str, is_set: bool) -> Self {
        if is_set { self.int(name, true) } else { self }
    }

    pub(super) fn ints<T: Int>(self, name: &'static str, values: impl IntoIterator<Item = T>) -> Self {
        self.with(name, Attribute::Ints(values.into_iter().map(Int::to_i64).collect()))
    }

    pub(super) fn float(self, name: &'static str, value: f64) -> Self {
        self.with(name, Attribute::Float(value as f32))
    }

    pub(super) fn text(self, name: &'static str, value: &str) -> Self {
        self.with(name, Attribute::Text(value.into()))
    }

    pub(super) fn element_type(self, name: &'static str, dtype: DType) -> Self {
        self.int(name, i64::from(super::encode::code(dtype)))
    }

    /// Adds the node, with one result of the type of its data.
    pub(super) fn one(self) -> Wire {
        self.many(&[None])[0]
    }

    pub(super) fn typed(self, dtype: DType) -> Wire {
        self.many(&[Some(dtype)])[0]
    }

    /// Adds the node, with a result of each of `types`, where `None` stands for the type of its data.
    ///
    /// Data of a type for which runtimes seldom have the op goes through a wider one that holds it exactly.
    pub(super) fn many(self, types: &[Option<DType>]) -> Vec<Wire> {
        let Self { w, mut step } = self;
        let first = usize::from(step.op == "Where");
        let narrow = step.inputs.get(first).map_or(DType::F32, |data| data.dtype);
        let wide = working_type(step.op, narrow);
        for input in step.inputs.iter_mut().skip(first).filter(|input| input.dtype == narrow && **input != Wire::NONE) {
            *input = w.cast(*input, wide);
        }
        let outputs = Self { w, step }.unwidened(&types.iter().map(|dtype| dtype.unwrap_or(wide)).collect::<Vec<_>>());
        outputs.into_iter().zip(types).map(|(output, dtype)| w.cast(output, dtype.unwrap_or(narrow))).collect()
    }

    /// Adds the node on its operands as they are, with a result of each of `types`.
    pub(super) fn unwidened(mut self, types: &[DType]) -> Vec<Wire> {
        self.step.outputs = types.iter().map(|&dtype| self.w.wire(dtype)).collect();
        let outputs = self.step.outputs.clone();
        self.w.steps.borrow_mut().push(self.step);
        outputs
    }
}

fn working_type(op: &str, dtype: DType) -> DType {
    let is_among = |ops: &str| ops.split(' ').any(|known| known == op);
    match dtype {
        DType::F32 | DType::F64 | DType::F16 => dtype,
        _ if is_among(ANY_TYPE) => dtype,
        DType::BF16 => DType::F32,
        _ if is_among(FLOATS_ONLY) => {
            if op == "MaxPool" && dtype.size() < 4 {
                DType::F32
            } else {
                DType::F64
            }
        }
        // Bits must keep their width.
        _ if op.starts_with("Bit") => dtype,
        // These give the same bits for signed numbers.
        DType::U64 if is_among("CumSum Expand Pad ReduceProd ReduceSum Where") => DType::I64,
        DType::U32 => DType::I64,
        _ if dtype.size() < 4 => DType::I32,
        _ => dtype,
    }
}

/// What an integer attribute or operand is made from.
pub(super) trait Int {
    fn to_i64(self) -> i64;
}

macro_rules! ints {
    ($($Type:ty),*) => {$(
        impl Int for $Type {
            fn to_i64(self) -> i64 {
                i64::try_from(i128::try_from(self).unwrap_or(i128::MAX)).unwrap_or(i64::MAX)
            }
        }
    )*};
}

ints!(bool, i32, i64, isize, u64, usize);
