//! The services that an [`Opx`](super::Opx) gets.

use std::ops::Deref;

use poptorch_primitive::{Layout, Primitive, View};
use poptorch_program::ipu::{Action, Grid, Mapping, Step, TileVariable, Work};
use poptorch_program::{Operand, Storage, VariableId};
use poptorch_tensor::{DType, Tensor, TensorType};

use super::emit::Emitter;
use super::{OpxError, Site};

/// An op that is asked for the layout of an input. It dereferences to the op's [`Site`].
#[derive(Debug)]
pub struct CreateCx<'a> {
    pub(super) site: &'a Site<'a>,
    pub(super) emitter: &'a Emitter,
    pub(super) inputs: Vec<(usize, Operand)>,
}

impl CreateCx<'_> {
    /// One of the inputs in the set of [dependencies](super::Opx::must_exist_before_create) that was met.
    pub fn input(&self, input: usize) -> Option<&Operand> {
        self.inputs.iter().find(|(number, _)| *number == input).map(|(_, operand)| operand)
    }

    /// The inputs of that set, with their numbers.
    pub fn dependencies(&self) -> impl Iterator<Item = (usize, &Operand)> {
        self.inputs.iter().map(|(number, operand)| (*number, operand))
    }

    /// The variable that `operand` views.
    pub fn variable_of(&self, operand: &Operand) -> &TileVariable {
        self.emitter.variable(operand)
    }

    /// As [`GrowCx::mapping_of`].
    pub fn mapping_of(&self, operand: &Operand) -> Option<Mapping> {
        self.emitter.mapping_of(operand)
    }

    /// As [`GrowCx::next_linear`].
    pub fn next_linear(&self, ty: &TensorType) -> Mapping {
        self.emitter.next_linear(ty)
    }
}

impl<'a> Deref for CreateCx<'a> {
    type Target = Site<'a>;

    fn deref(&self) -> &Self::Target {
        self.site
    }
}

/// An op that is being lowered. It dereferences to the op's [`Site`].
#[derive(Debug)]
pub struct GrowCx<'a> {
    pub(super) site: &'a Site<'a>,
    pub(super) emitter: &'a mut Emitter,
    pub(super) inputs: Vec<Operand>,
    pub(super) dies: Vec<bool>,
    pub(super) storages: Vec<Option<Operand>>,
    pub(super) wanted: Vec<Option<Operand>>,
    /// The name, storage and type of each output's variable, until that is made.
    pub(super) declarations: Vec<Option<(String, Storage, TensorType)>>,
    /// The variables that have been made from those, each with the number of its output.
    pub(super) declared: Vec<(usize, VariableId)>,
}

impl<'a> GrowCx<'a> {
    /// The op, borrowed for longer than `self`.
    pub fn site(&self) -> &'a Site<'a> {
        self.site
    }

    /// Where each input is.
    pub fn inputs(&self) -> &[Operand] {
        &self.inputs
    }

    /// Whether the op may overwrite `input`: it is scratch, it is no broadcast, no later op reads its variable, and
    /// any other input in that variable is the same elements, read elementwise.
    pub fn input_dies(&self, input: usize) -> bool {
        self.dies[input]
    }

    /// All the storage behind `input`, if it was made as this op's [view changer](super::Opx::view_changer) asks.
    pub fn input_storage(&self, input: usize) -> Option<&Operand> {
        self.storages[input].as_ref()
    }

    /// Where `output` had best be made, which saves a copy: state that may change now, or an output that was
    /// [created externally](super::Opx::is_output_created_externally).
    ///
    /// An input may be the same elements, but only one that is read elementwise. So write it in the op's last step.
    pub fn wanted(&self, output: usize) -> Option<&Operand> {
        self.wanted[output].as_ref()
    }

    /// A new row-major variable for `output`, in its stored type and under a name that the user knows.
    pub fn output(&mut self, output: usize, mapping: Mapping) -> Operand {
        let operand = self.computation().inputs().len() + output;
        let own = TensorType::new(self.stored()[operand], &self.computation().operands()[operand].shape);
        let layout = Layout::row_major(&own.shape);
        let (name, storage, ty) =
            self.declarations[output].take().unwrap_or((self.label().into(), Storage::Scratch, own));
        let variable = self.emitter.program.variable(name, storage, ty, mapping).variable;
        self.declared.push((output, variable));
        Operand::new(variable, layout)
    }

    /// A new row-major variable. Its name is the op's label and its `purpose`, such as `partials`.
    pub fn scratch(&mut self, purpose: &str, ty: TensorType, mapping: Mapping) -> Operand {
        self.emitter.program.variable(format!("{} {purpose}", self.site.label), Storage::Scratch, ty, mapping)
    }

    /// A constant, mapped linearly.
    pub fn constant(&mut self, value: Tensor) -> Operand {
        let (ty, mapping) = (value.ty().clone(), self.next_linear(value.ty()));
        self.emitter.program.variable(format!("{} constant", self.site.label), Storage::Constant(value), ty, mapping)
    }

    /// Zeros that are one constant element, broadcast, and so cannot be written.
    pub fn zeros(&mut self, ty: &TensorType) -> Result<Operand, OpxError> {
        let zero = Tensor::zeros(TensorType::new(ty.dtype, [])).map_err(|error| OpxError::Failed(error.to_string()))?;
        let zero = self.constant(zero);
        self.broadcast(&zero, &ty.shape)
    }

    /// `operand` repeated to `shape` under NumPy's rules.
    pub fn broadcast(&self, operand: &Operand, shape: &[usize]) -> Result<Operand, OpxError> {
        let view = View::Broadcast(shape.into());
        Primitive::View(view.clone()).infer(&[self.emitter.ty(operand)])?;
        Ok(Operand::new(operand.variable, view.apply(&operand.layout).expect("a broadcast is always a layout")))
    }

    /// The variable that `operand` views.
    pub fn variable_of(&self, operand: &Operand) -> &TileVariable {
        self.emitter.variable(operand)
    }

    /// The element type in which `operand` is kept.
    pub fn dtype_of(&self, operand: &Operand) -> DType {
        self.variable_of(operand).ty.dtype
    }

    /// The mapping under which a row-major tensor has each element where `operand` has it, unless that is too ragged
    /// to describe. Its pieces may have any shape.
    pub fn mapping_of(&self, operand: &Operand) -> Option<Mapping> {
        self.emitter.mapping_of(operand)
    }

    /// The same as grids over the operand's own shape.
    pub fn grids_of(&self, operand: &Operand) -> Option<Vec<Grid>> {
        self.variable_of(operand).mapping.seen_through(&operand.layout)
    }

    /// A linear mapping that starts on the tile after the previous one ended.
    pub fn next_linear(&self, ty: &TensorType) -> Mapping {
        self.emitter.next_linear(ty)
    }

    /// Emits a step under the op's label.
    pub fn push(&mut self, action: Action) {
        self.emitter.steps.push(Step::new(self.site.label.clone(), self.site.kind(), action));
    }

    /// Emits a compute step, unless there is no work.
    pub fn compute(&mut self, work: impl IntoIterator<Item = impl Into<Work>>) {
        let work: Vec<_> = work.into_iter().map(Into::into).collect();
        if !work.is_empty() {
            self.push(Action::Compute(work));
        }
    }

    /// The steps that `emit` emits, for the body of an [`Action`], instead of emitting them.
    pub fn record(&mut self, emit: impl FnOnce(&mut Self) -> Result<(), OpxError>) -> Result<Vec<Step>, OpxError> {
        let outer = std::mem::take(&mut self.emitter.steps);
        let emitted = emit(self);
        let steps = std::mem::replace(&mut self.emitter.steps, outer);
        emitted.map(|()| steps)
    }

    /// Work that copies `from` to `to`, which has the same shape, on the tiles that keep `to`.
    pub fn copy_work(&self, from: &Operand, to: &Operand) -> Result<Vec<Work>, OpxError> {
        Ok(self.emitter.copy(from, to)?)
    }

    /// Emits that work as a step.
    pub fn copy(&mut self, from: &Operand, to: &Operand) -> Result<(), OpxError> {
        self.copy_work(from, to).map(|work| self.compute(work))
    }

    /// Emits a step that fills `to` with zeros.
    pub fn fill_zeros(&mut self, to: &Operand) -> Result<(), OpxError> {
        Ok(self.emitter.zero(to).map(|work| self.compute(work))?)
    }

    /// Emits a copy of `operand` to a new row-major variable on the same tiles.
    pub fn clone_and_copy(&mut self, operand: &Operand) -> Result<Operand, OpxError> {
        let clone = self.emitter.scratch_like(format!("{} copy", self.site.label), operand);
        self.copy(operand, &clone).map(|()| clone)
    }
}

impl<'a> Deref for GrowCx<'a> {
    type Target = Site<'a>;

    fn deref(&self) -> &Self::Target {
        self.site
    }
}
