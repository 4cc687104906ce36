//! Brings a part the tensors that are kept elsewhere, and sends away what it makes for others.
//!
//! Elsewhere is another IPU, the IO tiles, a stash or memory off chip. What is brought gets scratch on the part's own
//! tiles, laid out for its readers, and arrives just before the first of them.

use poptorch_ir::{NodeKind, State, TensorId};
use poptorch_options::Overlap;
use poptorch_primitive::Layout;
use poptorch_program::ipu::{Action, Lane, Step};
use poptorch_program::{Operand, Storage, VariableId};
use poptorch_tensor::TensorType;

use super::driver::Lowering;
use super::scope::FOR_EVER;
use super::spread::{Keeping, Link, NEAR_PHASES, class_of};
use crate::LowerError;

/// Where a tensor is kept, other than where it is used.
#[derive(Clone)]
pub(super) enum Away {
    OnTiles(Operand),
    OffChip(VariableId, Keeping),
    /// An input that arrives on the IO tiles in this lane.
    Streamed(Operand, Lane),
}

impl<'a> Lowering<'a> {
    /// The link that `tensor` is the input for, if it is one.
    pub(super) fn link_of(&self, scope: usize, tensor: TensorId) -> Option<(&'a str, &'a Link)> {
        let graph = self.scopes[scope].graph;
        let NodeKind::Input(input) = graph.node(graph.producer(tensor)).kind() else { return None };
        Some((&input.name, self.plan.links.get(&input.name)?))
    }

    /// Whether the part of `scope` works on the state's own variable.
    pub(super) fn is_at_home(&self, scope: usize, state: &State) -> bool {
        let ipu = self.scopes[scope].part.ipu;
        self.keeping_of(state) == Keeping::OnComputeTiles && self.plan.home(state, ipu) == ipu
    }

    /// Gives a source that is kept elsewhere its place, and says whether it is such a one.
    pub(super) fn allocate_brought(&mut self, scope: usize, tensor: TensorId) -> Result<bool, LowerError> {
        let here = &self.scopes[scope];
        let (ty, ipu) = (here.ty(tensor), here.part.ipu);
        let (name, away) = match (here.graph.node(here.graph.producer(tensor)).kind(), self.link_of(scope, tensor)) {
            (_, Some((key, link))) => (&link.name, self.sent[key].clone()),
            (NodeKind::State(state), _) if !self.is_at_home(scope, state) => (&state.name, self.home_of(state, ipu)?),
            (NodeKind::Input(input), _) if here.exits.is_none() => {
                let Some(lane) = self.overlap(self.options().overlapped_inputs(), &input.name) else {
                    return Ok(false);
                };
                (
                    &input.name,
                    Away::Streamed(self.on_io_tiles(ipu, &input.name, Storage::Input(input.name.clone()), ty)?, lane),
                )
            }
            _ => return Ok(false),
        };
        let state = here.graph.state(tensor);
        let near = self.recent.get(name).filter(|(_, part)| {
            let are_near = part.phase.zip(here.part.phase).is_some_and(|(early, late)| late <= early + NEAR_PHASES);
            state.is_some() && scope == self.current && part.ipu == ipu && are_near
        });
        let (place, is_borrowed) = match (&away, near) {
            (_, Some((place, _))) => (place.clone(), false),
            (Away::OnTiles(place), _) if state.is_none() && self.emitter.is_on_compute_tiles(place, ipu) => {
                (place.clone(), true)
            }
            _ => {
                let mapping = self.choose_or_linear(scope, tensor)?.mapping;
                let place = self.emitter.program.variable(name, Storage::Scratch, ty.clone(), mapping);
                self.frames[scope].unfetched.insert(tensor, away);
                (place, false)
            }
        };
        // A later part may read the same variable.
        let may_stay = state.is_some() && here.part.phase.is_some() && here.graph.updates().all(|(it, _)| it != tensor);
        if is_borrowed || may_stay {
            self.frames[scope].busy_until.insert(place.variable, FOR_EVER);
        }
        self.bind(scope, tensor, place);
        Ok(true)
    }

    /// Brings `tensor` to its place, if that has yet to be done.
    pub(super) fn fetch(&mut self, scope: usize, tensor: TensorId) -> Result<(), LowerError> {
        let Some(away) = self.frames[scope].unfetched.remove(&tensor) else { return Ok(()) };
        let (here, to) = (&self.scopes[scope], self.frames[scope].place(tensor));
        let (name, ipu, first_step) =
            (self.emitter.variable(&to).name.clone(), here.part.ipu, self.emitter.steps.len());
        match away {
            Away::OnTiles(from) => self.emitter.compute(&name, "copy", self.emitter.copy(&from, &to)?),
            Away::Streamed(from, lane) => {
                self.push(&name, "load", Action::Load(vec![from.variable]), lane);
                self.copy_by_io(&name, ipu, &from, &to)?;
            }
            Away::OffChip(from, keeping) => {
                if matches!(keeping, Keeping::OffChip { loads_by_io: true, .. }) {
                    let staged = self.on_io_tiles(ipu, &name, Storage::Scratch, here.ty(tensor))?;
                    self.push(&name, "fetch", Action::Fetch { from, to: staged.clone() }, Lane::Io(ipu));
                    self.copy_by_io(&name, ipu, &staged, &to)?;
                } else {
                    self.push(&name, "fetch", Action::Fetch { from, to: to.clone() }, Lane::All);
                }
                if self.settings.execution.preloads() && here.part.phase.is_some() {
                    self.preloads.extend(self.emitter.steps.drain(first_step..));
                }
            }
        }
        if let Some(state) = here.graph.state(tensor) {
            self.recent.insert(state.name.clone(), (to, here.part));
        }
        Ok(())
    }

    /// Sends `result` on, as the link of this `key`.
    pub(super) fn send_link(&mut self, scope: usize, result: TensorId, key: &str) -> Result<(), LowerError> {
        let (here, link, from) = (&self.scopes[scope], &self.plan.links[key], self.operand(scope, result)?);
        let (ty, ipu) = (here.ty(result).clone(), here.part.ipu);
        let away = match link.keeping {
            Keeping::OffChip { .. } => {
                Away::OffChip(self.emitter.program.off_chip(&link.name, Storage::Scratch, ty, link.depth), link.keeping)
            }
            Keeping::OnComputeTiles if link.depth == 1 => Away::OnTiles(from.clone()),
            Keeping::OnIoTiles if link.depth == 1 => {
                Away::OnTiles(self.on_io_tiles(ipu, &link.name, Storage::Scratch, &ty)?)
            }
            keeping => {
                let mapping = match keeping {
                    Keeping::OnIoTiles => self.emitter.next_on_io_tiles(ipu, &link.name, &ty)?,
                    _ => self.emitter.mapping_like(&from),
                };
                Away::OnTiles(self.emitter.program.stash(&link.name, ty, mapping, link.depth))
            }
        };
        self.send(ipu, &link.name, &from, &away)?;
        self.sent.insert(key.into(), away);
        Ok(())
    }

    /// Makes `value` that of a `state` which is kept elsewhere.
    pub(super) fn send_home(&mut self, scope: usize, value: TensorId, state: TensorId) -> Result<(), LowerError> {
        let here = &self.scopes[scope];
        if here.last_reads[state.index()] > self.frames[scope].now {
            self.operand(scope, state)?;
        }
        let (from, state) = (self.operand(scope, value)?, here.graph.state(state).expect("only state is updated"));
        let home = self.home_of(state, here.part.ipu)?;
        self.send(here.part.ipu, &state.name, &from, &home)
    }

    /// Streams `from` to the host by way of the IO tiles, if the output `name` is to overlap. Says whether it is.
    pub(super) fn store_overlapped(&mut self, scope: usize, name: &str, from: &Operand) -> Result<bool, LowerError> {
        let Some(lane) = self.overlap(self.options().overlapped_outputs(), name) else { return Ok(false) };
        let (ipu, ty) = (self.scopes[scope].part.ipu, self.emitter.ty(from));
        let staged = self.on_io_tiles(ipu, name, Storage::Output(name.into()), &ty)?;
        self.copy_by_io(name, ipu, from, &staged)?;
        self.push(name, "store", Action::Store(vec![staged.variable]), lane);
        Ok(true)
    }

    /// The lane in which the stream `name` overlaps, if it does.
    pub(super) fn overlap<'o>(
        &self,
        mut streams: impl Iterator<Item = (&'o str, Overlap)>,
        name: &str,
    ) -> Option<Lane> {
        let (_, overlap) = streams.find(|(known, _)| *known == name && !self.settings.synthetic_data)?;
        let has_iterations = overlap == Overlap::Iterations && self.options().device_iterations() > 1;
        Some(if has_iterations { Lane::BetweenIterations } else { Lane::BetweenMicroBatches })
    }

    fn send(&mut self, ipu: usize, name: &str, from: &Operand, away: &Away) -> Result<(), LowerError> {
        match *away {
            Away::OnTiles(ref to) | Away::Streamed(ref to, _) if to.variable == from.variable => {}
            Away::OnTiles(ref to) | Away::Streamed(ref to, _) => {
                self.emitter.compute(name, "copy", self.emitter.copy(from, to)?)
            }
            Away::OffChip(to, Keeping::OffChip { stores_by_io: true, .. }) => {
                let staged = self.on_io_tiles(ipu, name, Storage::Scratch, &self.emitter.ty(from))?;
                self.copy_by_io(name, ipu, from, &staged)?;
                self.push(name, "evict", Action::Evict { from: staged, to }, Lane::Io(ipu));
            }
            Away::OffChip(to, _) => self.push(name, "evict", Action::Evict { from: from.clone(), to }, Lane::All),
        }
        Ok(())
    }

    /// The variable of `state` that a part on `ipu` reads and writes from afar.
    pub(super) fn home_of(&mut self, state: &State, ipu: usize) -> Result<Away, LowerError> {
        let (keeping, storage) = (self.keeping_of(state), Storage::State(state.name.clone()));
        let ipu = if let Keeping::OffChip { .. } = keeping { 0 } else { self.plan.home(state, ipu) };
        if let Some(home) = self.homes.get(&(state.name.clone(), ipu)) {
            return Ok(home.clone());
        }
        let home = match keeping {
            Keeping::OffChip { .. } => {
                Away::OffChip(self.emitter.program.off_chip(&state.name, storage, state.ty.clone(), 1), keeping)
            }
            Keeping::OnIoTiles => Away::OnTiles(self.on_io_tiles(ipu, &state.name, storage, &state.ty)?),
            Keeping::OnComputeTiles => {
                let (scope, tensor) = self.state_on(state, ipu)[0];
                self.allocate_source(scope, tensor)?;
                let variable = self.frames[scope].place(tensor).variable;
                Away::OnTiles(Operand::new(variable, Layout::row_major(&state.ty.shape)))
            }
        };
        self.homes.insert((state.name.clone(), ipu), home.clone());
        Ok(home)
    }

    /// What `state` is in each scope on `ipu`.
    pub(super) fn state_on(&self, state: &State, ipu: usize) -> Vec<(usize, TensorId)> {
        self.state_tensors[&*state.name]
            .iter()
            .copied()
            .filter(|&(scope, _)| self.scopes[scope].part.ipu == ipu)
            .collect()
    }

    fn keeping_of(&self, state: &State) -> Keeping {
        Keeping::of(class_of(state), &state.ty, self.options())
    }

    fn on_io_tiles(
        &mut self,
        ipu: usize,
        name: &str,
        storage: Storage,
        ty: &TensorType,
    ) -> Result<Operand, LowerError> {
        let mapping = self.emitter.next_on_io_tiles(ipu, name, ty)?;
        Ok(self.emitter.program.variable(name, storage, ty.clone(), mapping))
    }

    fn copy_by_io(&mut self, name: &str, ipu: usize, from: &Operand, to: &Operand) -> Result<(), LowerError> {
        let copy = Action::Compute(self.emitter.copy(from, to)?);
        self.push(name, "copy", copy, Lane::Both(ipu));
        Ok(())
    }

    fn push(&mut self, name: &str, op: &str, action: Action, lane: Lane) {
        let mut step = Step::new(name, op, action);
        step.lane = lane;
        self.emitter.steps.push(step);
    }
}
