//! Lowers the ops of each graph in their order.

use std::collections::{HashMap, HashSet};

use poptorch_ir::TensorId;
use poptorch_options::Options;
use poptorch_primitive::Primitive;
use poptorch_program::ipu::{Action, Mapping, Step, TileProgramBuilder, cost};
use poptorch_program::{Operand, Storage, VariableId};
use poptorch_tensor::TensorType;

use super::emit::Emitter;
use super::results::{Destination, Goals};
use super::scope::{How, Op, Scope};
use super::spread::{Part, Plan};
use super::transfers::Away;
use super::{GrowCx, Opx, OpxError, Settings, ViewChanger, checks};
use crate::LowerError;

pub(super) struct Lowering<'a> {
    pub(super) scopes: &'a [Scope<'a>],
    pub(super) plan: &'a Plan,
    pub(super) settings: &'a Settings,
    pub(super) emitter: Emitter,
    /// One for each scope.
    pub(super) frames: Vec<Frame>,
    /// What each state is called in each routine that has it.
    pub(super) state_tensors: HashMap<&'a str, Vec<(usize, TensorId)>>,
    /// The tensors whose layouts are being chosen, each waiting for the next.
    pub(super) choosing: Vec<(usize, TensorId)>,
    /// The scope of the part that is being lowered.
    pub(super) current: usize,
    /// Where each link is that has been sent.
    pub(super) sent: HashMap<String, Away>,
    /// By name and IPU, the variables of state that some part does not work on directly.
    pub(super) homes: HashMap<(String, usize), Away>,
    /// The latest copy that was fetched of each state, and by which part.
    pub(super) recent: HashMap<String, (Operand, &'a Part)>,
    /// The fetches of the present part that need not wait for the part before it.
    pub(super) preloads: Vec<Step>,
}

/// How far one graph has been lowered.
#[derive(Default)]
pub(super) struct Frame {
    pub(super) places: Vec<Option<Operand>>,
    /// For each variable, the last node that reads a tensor in it.
    pub(super) busy_until: HashMap<VariableId, usize>,
    /// The variables that must hold the graph's results at its end, and so are not for others to take.
    pub(super) reserved: HashSet<VariableId>,
    /// The tensors that lie in storage of another shape.
    pub(super) storages: HashMap<TensorId, (ViewChanger, Operand)>,
    /// The inputs that have yet to be streamed in.
    pub(super) unloaded: HashMap<TensorId, Operand>,
    /// The sources that have yet to be brought from elsewhere.
    pub(super) unfetched: HashMap<TensorId, Away>,
    pub(super) goals: Goals,
    pub(super) now: usize,
}

impl Frame {
    pub(super) fn place(&self, tensor: TensorId) -> Operand {
        self.places[tensor.index()].clone().expect("producers come before their consumers")
    }

    /// Whether no node after the present one reads `variable`.
    pub(super) fn is_done_with(&self, variable: VariableId) -> bool {
        self.busy_until.get(&variable).is_none_or(|&last| last <= self.now)
    }
}

impl<'a> Lowering<'a> {
    pub(super) fn new(
        scopes: &'a [Scope<'a>],
        plan: &'a Plan,
        settings: &'a Settings,
        program: TileProgramBuilder,
    ) -> Result<Self, LowerError> {
        let mut state_tensors: HashMap<_, Vec<(usize, TensorId)>> = HashMap::new();
        for (number, scope) in scopes.iter().enumerate() {
            for (tensor, state) in scope.graph.states() {
                let known = state_tensors.entry(&*state.name).or_default();
                if let Some(first) = known.first().map(|&(at, x)| scopes[at].ty(x)).filter(|first| **first != state.ty)
                {
                    let (first, second) = (first.clone().into(), state.ty.clone().into());
                    return Err(LowerError::StateType { name: state.name.clone(), first, second });
                }
                known.push((number, tensor));
            }
        }
        let frame = |scope: &Scope| Frame { places: vec![None; scope.graph.tensor_count()], ..Frame::default() };
        let frames = scopes.iter().map(frame).collect();
        let emitter = Emitter::new(program, settings.execution.options.io_tiles());
        let (choosing, current, sent, homes, recent, preloads) = Default::default();
        Ok(Self {
            scopes,
            plan,
            settings,
            emitter,
            frames,
            state_tensors,
            choosing,
            current,
            sent,
            homes,
            recent,
            preloads,
        })
    }

    pub(super) fn options(&self) -> &'a Options {
        &self.settings.execution.options
    }

    /// The steps of a part.
    pub(super) fn part(&mut self, scope: usize) -> Result<Vec<Step>, LowerError> {
        let graph = self.scopes[scope].graph;
        (self.current, self.emitter.ipu) = (scope, self.scopes[scope].part.ipu);
        let outputs = graph.outputs().map(|(name, tensor)| match self.plan.links.contains_key(name) {
            true => (tensor, Destination::Link(name.into())),
            false => (tensor, Destination::Host(Storage::Output(name.into()), None)),
        });
        let loss = graph.loss().map(|loss| (loss, Destination::Host(Storage::Loss, None)));
        let updates = graph.updates().map(|(state, value)| {
            let is_here = graph.state(state).is_some_and(|state| self.is_at_home(scope, state));
            (value, if is_here { Destination::State(state) } else { Destination::Home(state) })
        });
        let steps = self.steps(scope, outputs.chain(loss).chain(updates).collect())?;
        // What nothing reads still has a variable, by which the caller knows it.
        let unread = graph.inputs().map(|(tensor, _)| tensor).chain(graph.states().map(|(tensor, _)| tensor));
        unread.into_iter().try_for_each(|tensor| self.allocate_source(scope, tensor))?;
        Ok(steps)
    }

    /// The steps that run a graph and take each of its `results` where it belongs.
    pub(super) fn steps(
        &mut self,
        scope: usize,
        results: Vec<(TensorId, Destination)>,
    ) -> Result<Vec<Step>, LowerError> {
        let (outer, here) = (std::mem::take(&mut self.emitter.steps), &self.scopes[scope]);
        self.frames[scope].goals = Goals::new(here, results);
        for (now, op) in here.ops.iter().enumerate().filter_map(|(now, op)| Some((now, op.as_ref()?))) {
            self.frames[scope].now = now;
            let is_empty = op.site.computation().outputs().iter().all(|ty| ty.shape.contains(&0));
            match op.how {
                // A view waits for its first reader, so that the tensor behind it can wait too.
                _ if op.view.is_some() => continue,
                How::Control(control) => self.control(scope, op, control)?,
                _ if is_empty && !op.site.computation().primitive().can_fault() => self.bind_empty(scope, op),
                How::Opx(opx) => self.grow(scope, op, opx)?,
            }
            op.node.outputs().iter().try_for_each(|&made| self.store_views_of(scope, made))?;
        }
        self.deliver(scope)?;
        Ok(std::mem::replace(&mut self.emitter.steps, outer))
    }

    pub(super) fn bind(&mut self, scope: usize, tensor: TensorId, place: Operand) {
        let frame = &mut self.frames[scope];
        let until = frame.busy_until.entry(place.variable).or_default();
        *until = self.scopes[scope].last_reads[tensor.index()].max(*until);
        frame.places[tensor.index()] = Some(place);
    }

    /// Gives each output of `op` that has no place yet, and so no elements, a variable.
    pub(super) fn bind_empty(&mut self, scope: usize, op: &Op) {
        for &tensor in op.node.outputs() {
            if self.frames[scope].places[tensor.index()].is_none() {
                let place = self.scratch(scope, tensor, op, Mapping::new([]));
                self.bind(scope, tensor, place);
            }
        }
    }

    /// A variable for `tensor`, which `op` makes.
    pub(super) fn scratch(&mut self, scope: usize, tensor: TensorId, op: &Op, mapping: Mapping) -> Operand {
        let (name, storage, ty) = self.scratch_declaration(scope, tensor, op);
        self.emitter.program.variable(name, storage, ty, mapping)
    }

    pub(super) fn scratch_declaration(&self, scope: usize, tensor: TensorId, op: &Op) -> (String, Storage, TensorType) {
        let here = &self.scopes[scope];
        let ty = TensorType::new(here.stored[tensor.index()], &here.ty(tensor).shape);
        (here.graph.name(tensor).unwrap_or(op.site.label()).into(), Storage::Scratch, ty)
    }

    /// Where the inputs of `op` are. A call gets none that is kept in fewer bits than the graph says.
    pub(super) fn inputs(&mut self, scope: usize, op: &Op) -> Result<Vec<Operand>, LowerError> {
        let mut inputs = op.node.inputs().iter().map(|&x| self.operand(scope, x)).collect::<Result<Vec<_>, _>>()?;
        if let Primitive::Call(_) = op.site.computation().primitive() {
            for (input, ty) in inputs.iter_mut().zip(op.site.computation().inputs()) {
                if self.emitter.ty(input) != *ty {
                    let (name, mapping) = (format!("{} widened", op.site.label()), self.emitter.mapping_like(input));
                    let wide = self.emitter.program.variable(name, Storage::Scratch, ty.clone(), mapping);
                    self.emitter.compute(op.site.label(), "copy", self.emitter.copy(input, &wide)?);
                    *input = wide;
                }
            }
        }
        Ok(inputs)
    }

    pub(super) fn grow(&mut self, scope: usize, op: &'a Op<'a>, opx: &dyn Opx) -> Result<(), LowerError> {
        let (site, inputs) = (&op.site, self.inputs(scope, op)?);
        let storage = |(input, tensor): (usize, _)| {
            let (changer, whole) = self.frames[scope].storages.get(tensor)?;
            // Its producer was free to make it elsewhere.
            let is_there = inputs[input].variable == whole.variable;
            (is_there && opx.view_changer(site, input).as_ref() == Some(changer)).then(|| whole.clone())
        };
        let storages = op.node.inputs().iter().enumerate().map(storage).collect();
        let (mut wanted, mut declarations) = (Vec::new(), Vec::new());
        for (output, &tensor) in op.node.outputs().iter().enumerate() {
            let mut place = if op.view.is_some() { None } else { self.wanted(scope, tensor, op, &inputs)? };
            if place.is_none() && opx.is_output_created_externally(site, output) {
                place = Some(self.external_output(scope, tensor, op)?);
            }
            declarations.push(Some(self.declaration(scope, tensor, op)));
            wanted.push(place);
        }
        let (dies, first_step) = (self.dying(scope, op, &inputs), self.emitter.steps.len());
        let (emitter, declared) = (&mut self.emitter, Vec::new());
        let mut cx = GrowCx { site, emitter, inputs, dies, storages, wanted, declarations, declared };
        let outputs = grow_checked(&mut cx, opx, self.settings).map_err(|problem| site.blame(problem))?;
        // Only its own steps tell what a custom op computes.
        if !matches!(site.computation().primitive(), Primitive::Call(_)) {
            credit(&mut cx.emitter.steps[first_step..], &mut cost::useful_flops(site.computation()));
        }
        if self.settings.modify_checking {
            checks::watch_inputs(&mut cx, first_step, |input| {
                self.scopes[scope].graph.describe(op.node.inputs()[input])
            });
        }
        for (output, variable) in std::mem::take(&mut cx.declared) {
            self.adopt(scope, op.node.outputs()[output], variable);
        }
        op.node.outputs().iter().zip(outputs).for_each(|(&tensor, place)| self.bind(scope, tensor, place));
        Ok(())
    }

    /// A variable for an output that its consumers lay out.
    fn external_output(&mut self, scope: usize, tensor: TensorId, op: &Op) -> Result<Operand, LowerError> {
        let choice = self.choose_or_linear(scope, tensor)?;
        let (name, storage, ty) = self.declaration(scope, tensor, op);
        let Some(storage) = choice.storage else {
            let whole = self.emitter.program.variable(name, storage, ty, choice.mapping);
            self.adopt(scope, tensor, whole.variable);
            let layout = poptorch_primitive::Layout::row_major(&self.scopes[scope].ty(tensor).shape);
            return Ok(Operand::new(whole.variable, layout));
        };
        let place = self.storage(scope, tensor, name, storage);
        self.emitter.compute(op.site.label(), "fill", self.emitter.zero(&self.frames[scope].storages[&tensor].1)?);
        Ok(place)
    }

    /// For each input, whether `op` may overwrite it.
    fn dying(&self, scope: usize, op: &Op, inputs: &[Operand]) -> Vec<bool> {
        let (frame, computation) = (&self.frames[scope], op.site.computation());
        // For each variable, its first input, and whether those that follow let it be overwritten.
        let mut readers: HashMap<VariableId, (usize, bool)> = HashMap::new();
        for (number, input) in inputs.iter().enumerate() {
            let (first, agree) = readers.entry(input.variable).or_insert((number, true));
            let are_elementwise = computation.is_elementwise_in(*first) && computation.is_elementwise_in(number);
            *agree &= *first == number || (are_elementwise && input.layout.is_equivalent(&inputs[*first].layout));
        }
        let dies = |input: &Operand| {
            self.emitter.variable(input).storage == Storage::Scratch
                && frame.is_done_with(input.variable)
                && !frame.reserved.contains(&input.variable)
                && input.layout.is_injective()
                && readers[&input.variable].1
        };
        inputs.iter().map(dies).collect()
    }
}

/// Credits the first compute step among `steps` with `flops`, and the others with none.
fn credit(steps: &mut [Step], flops: &mut u64) {
    for step in steps {
        match &mut step.action {
            Action::Serial(trips) => trips.iter_mut().for_each(|trip| credit(trip, flops)),
            Action::Compute(_) => step.flops = Some(std::mem::take(flops)),
            _ => {}
        }
    }
}

fn grow_checked(cx: &mut GrowCx, opx: &dyn Opx, settings: &Settings) -> Result<Vec<Operand>, OpxError> {
    let outputs = opx.grow(cx)?;
    checks::check_types(cx, &outputs)?;
    let mut work = Vec::new();
    for part in 0..opx.parts(cx) {
        work.extend(opx.grow_part(cx, part, &outputs)?);
    }
    cx.compute(work);
    if settings.alias_checking {
        checks::check_aliases(cx, opx, &outputs)?;
    }
    Ok(outputs)
}
