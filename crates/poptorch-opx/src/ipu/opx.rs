//! The contract between the lowering and the code that lowers one kind of op.

use poptorch_primitive::{Layout, PrimitiveError, View};
use poptorch_program::Operand;
use poptorch_program::ipu::{Mapping, Work};
use poptorch_tensor::{Shape, TensorType};

use super::{CreateCx, GrowCx, Site};

/// Lowers one kind of op for IPUs. Only [`grow`](Self::grow) is required.
///
/// The other methods help to lay out the tensors that no op computes. An op can *create* an input, which is to say how
/// it wants that mapped to tiles, or *unwind* the mapping that a later op wants for its output into one for its input.
pub trait Opx: Send + Sync {
    /// Emits the op's steps, and returns where each output is.
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError>;

    /// The number of independent parts that [`grow_part`](Self::grow_part) adds after [`grow`](Self::grow).
    fn parts(&self, _op: &Site) -> usize {
        0
    }

    /// The work of one part, given the `outputs` that `grow` returned. All parts run in one compute step.
    fn grow_part(&self, _cx: &mut GrowCx, part: usize, _outputs: &[Operand]) -> Result<Vec<Work>, OpxError> {
        Err(OpxError::NoPart { part })
    }

    /// What the op does for the layout of `input`.
    fn creator_type(&self, _op: &Site, _input: usize) -> CreatorType {
        CreatorType::DeadEnd
    }

    /// Of the ops that can create a tensor, those with the highest priority go first.
    fn priority(&self, _op: &Site, _input: usize) -> f64 {
        0.0
    }

    /// Sets of the op's other inputs, of which any one must exist before it can create `input`. The first set that can
    /// be had is used. By default there is one set, which is empty.
    fn must_exist_before_create(&self, _op: &Site, _input: usize) -> Vec<Vec<usize>> {
        vec![Vec::new()]
    }

    /// The mapping that the op wants for `input`, or for its storage if it has a [view changer](Self::view_changer).
    fn create_input(&self, _cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        Err(OpxError::NoCreator { input })
    }

    /// Whether creating `input` gives the same layout as creating `other_input` of an op with the same primitive, so
    /// that only the first need be asked. By default, if they agree in all types and the op depends on nothing.
    fn creates_equivalent(&self, op: &Site, input: usize, other: &Site, other_input: usize) -> bool {
        (op.computation(), input) == (other.computation(), other_input)
            && self.must_exist_before_create(op, input).iter().all(Vec::is_empty)
    }

    /// The storage that the op wants for `input`, if that is shaped otherwise than the tensor.
    fn view_changer(&self, _op: &Site, _input: usize) -> Option<ViewChanger> {
        None
    }

    /// Whether a layout of `output` says how to lay out `input`.
    fn can_unwind(&self, op: &Site, input: usize, _output: usize) -> bool {
        matches!(self.creator_type(op, input), CreatorType::Unwind | CreatorType::CreateOrUnwind)
    }

    /// The mapping of `input` that suits this `mapping` of `output`. Either may leave elements out. `None` if it
    /// cannot be described, which rules out the creator that asked.
    fn unwind_layout(
        &self,
        _op: &Site,
        input: usize,
        output: usize,
        _mapping: &Mapping,
    ) -> Result<Option<Mapping>, OpxError> {
        Err(OpxError::NoUnwind { input, output })
    }

    /// The elements of `input` behind a `region` of `output`. A region is a mapping whose tiles mean nothing, so
    /// [`unwind_layout`](Self::unwind_layout) serves unless there is a quicker way.
    fn unwind_region(
        &self,
        op: &Site,
        input: usize,
        output: usize,
        region: &Mapping,
    ) -> Result<Option<Mapping>, OpxError> {
        self.unwind_layout(op, input, output, region)
    }

    /// Whether `output` is laid out for its consumers, as a weight is, before the op grows. It is then
    /// [wanted](GrowCx::wanted).
    fn is_output_created_externally(&self, _op: &Site, _output: usize) -> bool {
        false
    }

    /// Whether `output` may be a view of `input` although that [lives on](GrowCx::input_dies).
    fn aliases(&self, _op: &Site, _input: usize, _output: usize) -> bool {
        false
    }
}

/// What an op does for the layout of one of its inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CreatorType {
    /// It has a layout that it wants.
    Create,
    /// It passes on what is wanted for its outputs.
    Unwind,
    /// Both.
    CreateOrUnwind,
    /// Neither.
    DeadEnd,
    /// The ops inside it decide. Only loops and conditionals have any.
    Delegate,
    /// Those decide, and so do the ops that read what it carries through.
    DelegateOrUnwind,
}

/// Storage that is shaped otherwise than its tensor, and the views that lead from the one to the other.
///
/// Elements of the storage that the tensor does not use are zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ViewChanger {
    storage: Shape,
    views: Vec<View>,
}

impl ViewChanger {
    /// Storage of this shape, of which `views`, applied in turn, pick the tensor.
    pub fn new(storage: impl Into<Shape>, views: impl IntoIterator<Item = View>) -> Self {
        Self { storage: storage.into(), views: views.into_iter().collect() }
    }

    /// The storage's shape.
    pub fn storage(&self) -> &Shape {
        &self.storage
    }

    /// Where the elements of a tensor of type `ty` lie in the storage.
    pub(super) fn layout(&self, ty: &TensorType) -> Result<Layout, OpxError> {
        let misfit = || OpxError::ViewChanger { storage: self.storage.clone().into(), tensor: ty.shape.clone().into() };
        TensorType::new(ty.dtype, &self.storage).bytes().map_err(|_| misfit())?;
        let mut layout = Layout::row_major(&self.storage);
        for view in &self.views {
            poptorch_primitive::Primitive::View(view.clone()).infer(&[TensorType::new(ty.dtype, layout.shape())])?;
            layout = view.apply(&layout).ok_or_else(misfit)?;
        }
        if *layout.shape() == ty.shape && layout.is_injective() { Ok(layout) } else { Err(misfit()) }
    }
}

/// Why an [`Opx`] gave up, or how it broke the contract. The lowering adds the op's name.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum OpxError {
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Primitive(#[from] PrimitiveError),
    #[error("it cannot be lowered for IPUs; run the model on the CPU")]
    NoOpx,
    #[error("its Opx says that it can create input {input}; implement `create_input`")]
    NoCreator { input: usize },
    #[error("its Opx says that it can unwind output {output} to input {input}; implement `unwind_layout`")]
    NoUnwind { input: usize, output: usize },
    #[error("its Opx says that it has a part {part}; implement `grow_part`")]
    NoPart { part: usize },
    #[error("its Opx makes input {input} depend on input {other}; name only the op's other inputs")]
    Dependency { input: usize, other: usize },
    #[error("its Opx's mapping for input {input} does not fit shape {shape} and the target; map each element once")]
    Mapping { input: usize, shape: Shape },
    #[error("its Opx's view changer does not lead from {storage} to {tensor}; pick each element once, by strides")]
    ViewChanger { storage: Box<Shape>, tensor: Box<Shape> },
    #[error("its Opx returned {found} outputs; return all {expected}")]
    OutputCount { expected: usize, found: usize },
    #[error("its Opx returned {found} as output {output}; return {expected}")]
    OutputType { output: usize, expected: Box<TensorType>, found: Box<TensorType> },
    #[error("output {output} overlaps input {input}, which is still needed; copy it, or declare it in `aliases`")]
    Alias { input: usize, output: usize },
}
