//! Takes a graph's results where they belong: to the host, into state, or into the variables of the call around it.

use std::collections::{HashMap, HashSet};

use poptorch_ir::TensorId;
use poptorch_primitive::Layout;
use poptorch_program::ipu::{Action, Lane, Step};
use poptorch_program::{Operand, Storage, VariableId};
use poptorch_tensor::TensorType;

use super::driver::Lowering;
use super::emit::is_whole;
use super::scope::{Op, Scope};
use crate::LowerError;

#[derive(Clone)]
pub(super) enum Destination {
    /// A variable with this storage, once there is one.
    Host(Storage, Option<VariableId>),
    State(TensorId),
    /// State that is kept elsewhere.
    Home(TensorId),
    /// Later parts, by the link of this name.
    Link(String),
    /// All of a variable of the graph outside.
    Outer(Operand),
}

/// The results of one graph.
#[derive(Default)]
pub(super) struct Goals {
    results: Vec<(TensorId, Destination)>,
    /// The result that a tensor becomes by views that only rearrange, and the tensor's layout in that.
    sources: HashMap<TensorId, (usize, Layout)>,
    /// The results for elsewhere that have yet to be sent, by the tensor that they are views of.
    unsent: HashMap<TensorId, Vec<usize>>,
}

impl Goals {
    /// Where a tensor is more than one result, it is made for the last.
    pub(super) fn new(scope: &Scope, results: Vec<(TensorId, Destination)>) -> Self {
        let (mut sources, mut unsent) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for (number, (tensor, destination)) in results.iter().enumerate() {
            if !matches!(destination, Destination::Home(_) | Destination::Link(_)) {
                sources.insert(*tensor, (number, Layout::row_major(&scope.ty(*tensor).shape)));
            }
            if !matches!(destination, Destination::State(_) | Destination::Outer(_)) {
                unsent.entry(scope.roots[tensor.index()]).or_default().push(number);
            }
        }
        for op in scope.ops.iter().flatten().rev() {
            let (Some(view), Some((number, layout))) = (&op.view, sources.get(&op.node.outputs()[0])) else { continue };
            let (input, number) = (op.node.inputs()[0], *number);
            if let Some(layout) = crate::layout::unwind(view, &scope.ty(input).shape, layout) {
                sources.entry(input).or_insert((number, layout));
            }
        }
        Self { results, sources, unsent }
    }
}

impl Lowering<'_> {
    /// The place in state or in an outer variable at which `op` can safely make `tensor` now.
    pub(super) fn wanted(
        &mut self,
        scope: usize,
        tensor: TensorId,
        op: &Op,
        inputs: &[Operand],
    ) -> Result<Option<Operand>, LowerError> {
        let (here, frame) = (&self.scopes[scope], &self.frames[scope]);
        let Some((number, layout)) = frame.goals.sources.get(&tensor).cloned() else { return Ok(None) };
        let whole = match frame.goals.results[number].1.clone() {
            Destination::State(state) if here.last_fault < Some(frame.now) => self.operand(scope, state)?,
            Destination::Outer(whole) => whole,
            _ => return Ok(None),
        };
        let mut sharing = inputs.iter().enumerate().filter(|(_, input)| input.variable == whole.variable);
        let is_safe = self.frames[scope].is_done_with(whole.variable)
            && self.emitter.ty(&whole).dtype == here.stored[tensor.index()]
            && sharing.all(|(at, x)| op.site.computation().is_elementwise_in(at) && x.layout.is_equivalent(&layout));
        Ok(is_safe.then(|| Operand::new(whole.variable, layout)))
    }

    /// The name, storage and type for a new variable for `tensor`: a result's own, if it can be streamed as it is.
    pub(super) fn declaration(&self, scope: usize, tensor: TensorId, op: &Op) -> (String, Storage, TensorType) {
        let (here, goals) = (&self.scopes[scope], &self.frames[scope].goals);
        let direct = goals.sources.get(&tensor).and_then(|(number, layout)| match &goals.results[*number] {
            (result, Destination::Host(storage, None)) => {
                let ty = here.ty(*result);
                let overlaps = self.overlap(self.options().overlapped_outputs(), name_of(storage)).is_some();
                let fits = is_whole(layout, ty) && ty.dtype == here.stored[tensor.index()] && !overlaps;
                fits.then(|| (name_of(storage).into(), storage.clone(), ty.clone()))
            }
            _ => None,
        });
        direct.unwrap_or_else(|| self.scratch_declaration(scope, tensor, op))
    }

    /// Notes that `variable` was made from the [`declaration`](Self::declaration) of `tensor`.
    pub(super) fn adopt(&mut self, scope: usize, tensor: TensorId, variable: VariableId) {
        let (goals, made) = (&mut self.frames[scope].goals, self.emitter.program.draft().variable(variable));
        let Some(&(number, _)) = goals.sources.get(&tensor) else { return };
        match &mut goals.results[number].1 {
            Destination::Host(storage, known) if *storage == made.storage => *known = Some(variable),
            _ => {}
        }
    }

    /// Sends off the results that are views of `tensor`.
    pub(super) fn store_views_of(&mut self, scope: usize, tensor: TensorId) -> Result<(), LowerError> {
        for number in self.frames[scope].goals.unsent.remove(&tensor).unwrap_or_default() {
            match self.frames[scope].goals.results[number].clone() {
                (result, Destination::Host(storage, known)) => self.store(scope, result, &storage, known)?,
                (result, Destination::Home(state)) => self.send_home(scope, result, state)?,
                (result, Destination::Link(key)) => self.send_link(scope, result, &key)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// Streams `result` out, from its `known` variable if it has one. Stores that follow each other share a transfer.
    fn store(
        &mut self,
        scope: usize,
        result: TensorId,
        storage: &Storage,
        known: Option<VariableId>,
    ) -> Result<(), LowerError> {
        let (from, ty, name) = (self.operand(scope, result)?, self.scopes[scope].ty(result), name_of(storage));
        if *storage != Storage::Loss && self.store_overlapped(scope, name, &from)? {
            return Ok(());
        }
        let variable = known.unwrap_or_else(|| {
            let mapping = self.emitter.mapping_like(&from);
            self.emitter.program.variable(name, storage.clone(), ty.clone(), mapping).variable
        });
        let to = Operand::new(variable, Layout::row_major(&ty.shape));
        if !is_same(&from, &to) {
            self.emitter.compute(name, "copy", self.emitter.copy(&from, &to)?);
        }
        match self.emitter.steps.last_mut() {
            _ if self.settings.synthetic_data => {}
            Some(Step { action: Action::Store(variables), lane: Lane::All, .. }) => variables.push(variable),
            _ => self.emitter.steps.push(Step::new(name, "store", Action::Store(vec![variable]))),
        }
        Ok(())
    }

    /// Delivers the results that were not made where they belong.
    pub(super) fn deliver(&mut self, scope: usize) -> Result<(), LowerError> {
        let mut pending = Vec::new();
        for (tensor, destination) in self.frames[scope].goals.results.clone() {
            let to = match destination {
                Destination::Host(..) | Destination::Home(_) | Destination::Link(_) => {
                    self.store_views_of(scope, self.scopes[scope].roots[tensor.index()])?;
                    continue;
                }
                Destination::State(state) => self.operand(scope, state)?,
                Destination::Outer(whole) => whole,
            };
            pending.push((self.operand(scope, tensor)?, to));
        }
        pending.retain(|(from, to)| !is_same(from, to));
        // One result may be the old value of another's destination, which must be saved before either changes.
        let overwritten: HashSet<_> = pending.iter().map(|(_, to)| to.variable).collect();
        let (mut saves, mut copies) = (Vec::new(), Vec::new());
        for (mut from, to) in pending {
            if overwritten.contains(&from.variable) {
                let saved = self.emitter.scratch_like(format!("{} saved", self.emitter.variable(&from).name), &from);
                saves.extend(self.emitter.copy(&from, &saved)?);
                from = saved;
            }
            copies.extend(self.emitter.copy(&from, &to)?);
        }
        self.emitter.compute("results", "copy", saves);
        self.emitter.compute("results", "copy", copies);
        Ok(())
    }
}

fn is_same(a: &Operand, b: &Operand) -> bool {
    a.variable == b.variable && a.layout.is_equivalent(&b.layout)
}

fn name_of(storage: &Storage) -> &str {
    if let Storage::Output(name) = storage { name } else { "loss" }
}
