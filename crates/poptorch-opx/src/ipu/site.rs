//! One op, as its [`Opx`](super::Opx) sees it.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use poptorch_ir::Attributes;
use poptorch_primitive::{Computation, Layout, Primitive};
use poptorch_program::ipu::IpuTarget;
use poptorch_tensor::DType;

use super::{OpxError, Settings};
use crate::LowerError;

/// What all the ops of one lowering share.
#[derive(Debug)]
pub(super) struct Shared<'a> {
    pub(super) target: &'a IpuTarget,
    pub(super) settings: &'a Settings,
    pub(super) caches: RefCell<HashMap<TypeId, Box<dyn Any>>>,
}

/// One op in a graph, and the IPU that it is lowered for. Operands are numbered inputs first, then outputs.
#[derive(Debug)]
pub struct Site<'a> {
    pub(super) shared: &'a Shared<'a>,
    pub(super) computation: Computation,
    pub(super) label: Arc<str>,
    pub(super) ipu: usize,
    pub(super) stored: Vec<DType>,
    pub(super) views: Vec<Layout>,
    /// The inputs that are views of weights.
    pub(super) weights: Vec<usize>,
    pub(super) attributes: Option<Attributes>,
    /// The share of memory that the op, or else its IPU, has been given.
    pub(super) memory_proportion: Option<f64>,
}

impl<'a> Site<'a> {
    /// The primitive and the types of its operands.
    pub fn computation(&self) -> &Computation {
        &self.computation
    }

    /// The layer that it came from, or else its kind.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Its kind, such as `matmul`, or a call's name.
    pub fn kind(&self) -> &str {
        match self.computation.primitive() {
            Primitive::Call(call) => &call.name,
            other => other.name(),
        }
    }

    /// A custom op's attributes.
    pub fn attributes(&self) -> Option<&Attributes> {
        self.attributes.as_ref()
    }

    /// The element type in which each operand is kept, which may have 16 bits where the computation says `f32`.
    pub fn stored(&self) -> &[DType] {
        &self.stored
    }

    /// How `input` views the tensor behind it, were that row-major. A stride of 0 marks a broadcast axis.
    pub fn input_view(&self, input: usize) -> &Layout {
        &self.views[input]
    }

    /// All the IPUs.
    pub fn target(&self) -> &'a IpuTarget {
        self.shared.target
    }

    /// The tiles on which the op runs: those of its IPU that are not kept for input and output.
    pub fn tiles(&self) -> Range<usize> {
        let all = self.target().tiles_of(self.ipu);
        all.start..all.end - self.shared.settings.execution.options.io_tiles()
    }

    /// The tiles on which an operand belongs. One that has not been placed belongs with the op.
    pub fn operand_tiles(&self, _operand: usize) -> Range<usize> {
        self.tiles()
    }

    /// The share of a tile's memory that the op may use while it runs.
    pub fn available_memory_proportion(&self) -> f64 {
        self.memory_proportion.unwrap_or(self.shared.settings.available_memory_proportion)
    }

    /// Works on the one `T` that all ops of this lowering share, such as a table of plans.
    pub fn with_cache<T: Any + Default, R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let taken = self.shared.caches.borrow_mut().remove(&TypeId::of::<T>());
        let mut cache: Box<T> = taken.and_then(|cache| cache.downcast().ok()).unwrap_or_default();
        let result = work(&mut cache);
        self.shared.caches.borrow_mut().insert(TypeId::of::<T>(), cache);
        result
    }

    pub(super) fn blame(&self, problem: OpxError) -> LowerError {
        let layer = if *self.label == *self.kind() { String::new() } else { format!(" `{}`", self.label) };
        LowerError::Opx { op: format!("{}{layer}", self.kind()), problem: problem.into() }
    }
}
