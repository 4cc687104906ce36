//! Gives sources their variables, as late as possible, so that their creators can depend on what has been computed.

use poptorch_ir::{NodeKind, TensorId};
use poptorch_primitive::{Layout, Region};
use poptorch_program::ipu::{Action, Lane, Step};
use poptorch_program::{Operand, Storage};
use poptorch_tensor::{Tensor, TensorType};

use super::choose::Choice;
use super::driver::Lowering;
use super::scope::{How, Op};
use crate::LowerError;

/// The most tensors whose layouts wait on one another at a time.
const MOST_WAITING: usize = 64;

impl<'a> Lowering<'a> {
    /// Where `tensor` is, with its value. This emits whatever was put off: a load, or a copy for a reshape.
    pub(super) fn operand(&mut self, scope: usize, tensor: TensorId) -> Result<Operand, LowerError> {
        let (first, views) = self.pending_views(scope, tensor);
        self.allocate_source(scope, first)?;
        self.load(scope, first)?;
        self.fetch(scope, first)?;
        for op in views {
            if let How::Opx(opx) = op.how {
                self.grow(scope, op, opx)?;
            }
        }
        Ok(self.frames[scope].place(tensor))
    }

    /// Whether `tensor` has been made, or is a source that can be laid out now.
    pub(super) fn can_exist(&self, scope: usize, tensor: TensorId) -> bool {
        let (here, root) = (&self.scopes[scope], self.scopes[scope].roots[tensor.index()]);
        let is_unsent = self.link_of(scope, root).is_some_and(|(key, _)| !self.sent.contains_key(key));
        let is_argument = is_unsent || (here.exits.is_some() && here.graph.constant(root).is_none());
        let is_free = self.choosing.len() < MOST_WAITING && !self.choosing.contains(&(scope, root));
        self.frames[scope].places[root.index()].is_some() || (here.producer(root).is_none() && !is_argument && is_free)
    }

    /// Where a tensor that [can exist](Self::can_exist) is or will be, unless that takes a copy. It emits nothing.
    pub(super) fn peek(&mut self, scope: usize, tensor: TensorId) -> Result<Option<Operand>, LowerError> {
        let (first, views) = self.pending_views(scope, tensor);
        self.allocate_source(scope, first)?;
        let Operand { variable, layout, .. } = self.frames[scope].place(first);
        let layout = views.iter().try_fold(layout, |layout, op| op.view.as_ref()?.apply(&layout));
        Ok(layout.map(|layout| Operand::new(variable, layout)))
    }

    /// The views that have yet to be taken to reach `tensor`, in order, and the tensor at which they start.
    fn pending_views(&self, scope: usize, mut tensor: TensorId) -> (TensorId, Vec<&'a Op<'a>>) {
        let (here, mut views) = (&self.scopes[scope], Vec::new());
        while let (None, Some(op)) = (&self.frames[scope].places[tensor.index()], here.producer(tensor)) {
            views.push(op);
            tensor = op.node.inputs()[0];
        }
        views.reverse();
        (tensor, views)
    }

    /// Gives an input, a state or a constant its variable, unless it has one.
    pub(super) fn allocate_source(&mut self, scope: usize, tensor: TensorId) -> Result<(), LowerError> {
        if self.frames[scope].places[tensor.index()].is_some() {
            return Ok(());
        }
        let outer = std::mem::replace(&mut self.emitter.ipu, self.scopes[scope].part.ipu);
        if !self.allocate_brought(scope, tensor)? {
            self.allocate_own(scope, tensor)?;
        }
        self.emitter.ipu = outer;
        Ok(())
    }

    fn allocate_own(&mut self, scope: usize, tensor: TensorId) -> Result<(), LowerError> {
        let here = &self.scopes[scope];
        let (node, ty) = (here.graph.node(here.graph.producer(tensor)), here.ty(tensor));
        let name = here.graph.name(tensor).map(Into::into).or_else(|| node.provenance()).unwrap_or("constant".into());
        let Choice { mapping, storage } = self.choose_or_linear(scope, tensor)?;
        match (node.kind(), storage) {
            // The host reads and writes state in its own shape, so that ignores a view changer.
            (NodeKind::State(state), _) => {
                let whole =
                    self.emitter.program.variable(name, Storage::State(state.name.clone()), ty.clone(), mapping);
                for (scope, tensor) in self.state_on(state, here.part.ipu) {
                    self.bind(scope, tensor, whole.clone());
                }
            }
            (NodeKind::Constant(value), None) => {
                let whole = self.emitter.program.variable(name, Storage::Constant(value.clone()), ty.clone(), mapping);
                self.bind(scope, tensor, whole);
            }
            (NodeKind::Constant(value), Some((changer, mapping, layout))) => {
                let stored = TensorType::new(ty.dtype, changer.storage());
                let value = Storage::Constant(placed(value, &stored, &layout)?);
                let whole = self.emitter.program.variable(name, value, stored, mapping);
                self.bind(scope, tensor, Operand::new(whole.variable, layout));
                self.frames[scope].storages.insert(tensor, (changer, whole));
            }
            (_, storage) => {
                let streamed =
                    self.emitter.program.variable(&*name, Storage::Input(name.to_string()), ty.clone(), mapping);
                let place = storage.map(|storage| self.storage(scope, tensor, format!("{name} storage"), storage));
                self.bind(scope, tensor, place.unwrap_or_else(|| streamed.clone()));
                self.frames[scope].unloaded.insert(tensor, streamed);
            }
        }
        Ok(())
    }

    pub(super) fn choose_or_linear(&mut self, scope: usize, tensor: TensorId) -> Result<Choice, LowerError> {
        let here = &self.scopes[scope];
        let ty = TensorType::new(here.stored[tensor.index()], &here.ty(tensor).shape);
        let choice = self.choose(scope, tensor)?;
        Ok(choice.unwrap_or_else(|| Choice { mapping: self.emitter.next_linear(&ty), storage: None }))
    }

    /// Makes the scratch storage that a view changer asks for, and returns the place of `tensor` in it.
    pub(super) fn storage(
        &mut self,
        scope: usize,
        tensor: TensorId,
        name: String,
        (changer, mapping, layout): (super::ViewChanger, poptorch_program::ipu::Mapping, Layout),
    ) -> Operand {
        let ty = TensorType::new(self.scopes[scope].stored[tensor.index()], changer.storage());
        let whole = self.emitter.program.variable(name, Storage::Scratch, ty, mapping);
        self.frames[scope].storages.insert(tensor, (changer, whole.clone()));
        Operand::new(whole.variable, layout)
    }

    /// Streams `tensor` in, if it is an input that has not been. Loads that follow each other share a transfer.
    fn load(&mut self, scope: usize, tensor: TensorId) -> Result<(), LowerError> {
        let Some(streamed) = self.frames[scope].unloaded.remove(&tensor) else { return Ok(()) };
        let name = self.emitter.variable(&streamed).name.clone();
        match self.emitter.steps.last_mut() {
            _ if self.settings.synthetic_data => {}
            Some(Step { action: Action::Load(variables), lane: Lane::All, .. }) => variables.push(streamed.variable),
            _ => self.emitter.steps.push(Step::new(&*name, "load", Action::Load(vec![streamed.variable]))),
        }
        if let Some((_, storage)) = self.frames[scope].storages.get(&tensor) {
            self.emitter.compute(&name, "fill", self.emitter.zero(storage)?);
            self.emitter.compute(&name, "copy", self.emitter.copy(&streamed, &self.frames[scope].place(tensor))?);
        }
        Ok(())
    }
}

/// Zeros of type `storage`, with `value` where `layout` says.
fn placed(value: &Tensor, storage: &TensorType, layout: &Layout) -> Result<Tensor, LowerError> {
    let mut placed = Tensor::zeros(storage.clone()).map_err(poptorch_primitive::PrimitiveError::from)?;
    let (size, bytes) = (value.dtype().size(), placed.bytes_mut());
    let mut elements = value.bytes().chunks(size);
    Region::whole(value.shape()).for_each(|index| {
        let element = elements.next().expect("a tensor has an element at each index");
        bytes[layout.position(index) as usize * size..][..size].copy_from_slice(element);
    });
    Ok(placed)
}
