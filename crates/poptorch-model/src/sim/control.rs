//! One run of a routine: its control flow, its streams, and the coming and going of its variables.

use std::ops::RangeInclusive;

use poptorch_primitive::Function;
use poptorch_program::ipu::{Action, Lifetime, Step, TileProgram};
use poptorch_program::{Operand, VariableId};
use poptorch_tensor::{Tensor, TensorType};

use super::SimError;
use super::compute::{call, compute, overlap, unwritten};
use super::machine::{Machine, Selection};
use super::replicas::{Peers, combine};
use super::tile::poisoned;

/// When each variable that comes and goes is given memory.
#[derive(Debug)]
pub(super) struct Schedule {
    /// In the order in which they begin.
    lives: Vec<(VariableId, RangeInclusive<usize>)>,
    /// The first moment of each routine.
    beginnings: Vec<usize>,
}

impl Schedule {
    pub(super) fn new(program: &TileProgram, lifetimes: &[Lifetime]) -> Self {
        let mut lives = Vec::new();
        for ((id, _), lifetime) in program.variables().zip(lifetimes) {
            if let Lifetime::During(span) = lifetime {
                lives.push((id, span.clone()));
            }
        }
        lives.sort_by_key(|(_, span)| *span.start());
        let mut beginnings = vec![0];
        for (number, routine) in program.routines().iter().enumerate() {
            beginnings.push(beginnings[number] + moments(&routine.steps));
        }
        Self { lives, beginnings }
    }
}

pub(super) struct Run<'a> {
    program: &'a TileProgram,
    schedule: &'a Schedule,
    machine: &'a mut Machine,
    host: &'a mut [Option<Tensor>],
    peers: Option<&'a Peers>,
    alive: Vec<&'a (VariableId, RangeInclusive<usize>)>,
    /// The number of the schedule's lives that have begun.
    begun: usize,
}

impl<'a> Run<'a> {
    pub(super) fn new(
        program: &'a TileProgram,
        schedule: &'a Schedule,
        machine: &'a mut Machine,
        host: &'a mut [Option<Tensor>],
        peers: Option<&'a Peers>,
    ) -> Self {
        Self { program, schedule, machine, host, peers, alive: Vec::new(), begun: 0 }
    }

    pub(super) fn routine(mut self, number: usize) -> Result<(), SimError> {
        self.steps(&self.program.routines()[number].steps, self.schedule.beginnings[number]).map(drop)
    }

    /// Runs `steps` from `moment`, and returns the moment after them.
    fn steps(&mut self, steps: &[Step], mut moment: usize) -> Result<usize, SimError> {
        for step in steps {
            self.enter(moment)?;
            self.step(step, moment + 1)?;
            moment += moments(std::slice::from_ref(step));
        }
        Ok(moment)
    }

    /// Leaves memory to just the variables that are alive at `moment`, to which a branch or a loop may have jumped.
    fn enter(&mut self, moment: usize) -> Result<(), SimError> {
        let has_lived_on = |span: &RangeInclusive<usize>| *span.start() < moment && moment <= *span.end();
        for (variable, _) in self.alive.extract_if(.., |(_, span)| !has_lived_on(span)) {
            self.machine.free(*variable);
        }
        let lives = &self.schedule.lives;
        self.begun = self.begun.min(lives.partition_point(|(_, span)| *span.start() < moment));
        for life @ (variable, span) in lives[self.begun..].iter().take_while(|(_, span)| *span.start() <= moment) {
            if span.contains(&moment) {
                self.machine.allocate(*variable)?;
                self.alive.push(life);
            }
            self.begun += 1;
        }
        Ok(())
    }

    /// `inside` is the moment of the first step inside it.
    fn step(&mut self, step: &Step, inside: usize) -> Result<(), SimError> {
        match &step.action {
            Action::Compute(works) => compute(self.machine, step, works),
            Action::Load(variables) => variables.iter().try_for_each(|&variable| self.load(variable)),
            Action::Store(variables) => variables.iter().try_for_each(|&variable| self.store(step, variable)),
            Action::Host { function, inputs, outputs } => self.call_host(step, function, inputs, outputs),
            Action::Fetch { from, to } => match self.machine.fetch(*from).cloned() {
                Some(value) => self.upload(step, std::slice::from_ref(to), &[value]),
                None => Err(SimError::NoValue { variable: self.program.variable(*from).name.clone() }),
            },
            Action::Evict { from, to } => self.download(step, from).map(|value| self.machine.evict(*to, value)),
            Action::Collective { collective, inputs, outputs } => {
                let given = inputs.iter().map(|input| self.download(step, input)).collect::<Result<_, _>>()?;
                let types: Vec<_> = outputs.iter().map(|output| self.type_of(output)).collect();
                self.upload(step, outputs, &combine(*collective, self.peers, given, &types)?)
            }
            Action::Repeat { count, body } => (0..*count).try_for_each(|_| self.steps(body, inside).map(drop)),
            Action::Serial(trips) => trips.iter().try_fold(inside, |moment, trip| self.steps(trip, moment)).map(drop),
            Action::If { condition, then, otherwise } => match self.download(step, condition)?.bytes() {
                [0] => self.steps(otherwise, inside + moments(then)).map(drop),
                _ => self.steps(then, inside).map(drop),
            },
            Action::Unchanged { operands, body } => {
                let before: Vec<_> = operands.iter().map(|(_, x)| self.bits(x)).collect::<Result<_, _>>()?;
                self.steps(body, inside)?;
                for ((name, operand), before) in operands.iter().zip(before) {
                    if self.bits(operand)?.0 != before.0 {
                        return Err(SimError::Changed { label: step.label.to_string(), operand: name.clone() });
                    }
                }
                Ok(())
            }
            _ => Err(SimError::of_call(step, &step.op, "the simulator knows no such action".into())),
        }
    }

    fn load(&mut self, variable: VariableId) -> Result<(), SimError> {
        let declared = self.program.variable(variable);
        match &self.host[variable.index()] {
            Some(value) => self.machine.fill(variable, value.bytes()),
            None if declared.ty.shape.elements() == 0 => {}
            None => return Err(SimError::NoValue { variable: declared.name.clone() }),
        }
        Ok(())
    }

    fn store(&mut self, step: &Step, variable: VariableId) -> Result<(), SimError> {
        let value = self.machine.contents(variable)?.ok_or_else(|| unwritten(self.machine, step, variable))?;
        self.host[variable.index()] = Some(value);
        Ok(())
    }

    fn call_host(
        &mut self,
        step: &Step,
        function: &Function,
        inputs: &[Operand],
        outputs: &[Operand],
    ) -> Result<(), SimError> {
        let inputs: Vec<_> = inputs.iter().map(|input| self.download(step, input)).collect::<Result<_, _>>()?;
        let mut results: Vec<_> = outputs.iter().map(|x| poisoned(self.type_of(x))).collect::<Result<_, _>>()?;
        call(function, &inputs, &mut results).map_err(|problem| SimError::of_call(step, &step.op, problem))?;
        self.upload(step, outputs, &results)
    }

    fn upload(&mut self, step: &Step, outputs: &[Operand], results: &[Tensor]) -> Result<(), SimError> {
        for (output, result) in outputs.iter().zip(results) {
            if !self.machine.upload(&self.select(output), result.bytes()) {
                return Err(overlap(self.machine, step, output.variable));
            }
        }
        self.machine.end_step();
        Ok(())
    }

    fn download(&self, step: &Step, operand: &Operand) -> Result<Tensor, SimError> {
        let (value, is_written) = self.bits(operand)?;
        if is_written { Ok(value) } else { Err(unwritten(self.machine, step, operand.variable)) }
    }

    /// What an operand holds, and whether all of it has been written.
    fn bits(&self, operand: &Operand) -> Result<(Tensor, bool), SimError> {
        let mut value = Tensor::zeros(self.type_of(operand))?;
        let is_written = self.machine.download(&self.select(operand), value.bytes_mut());
        Ok((value, is_written))
    }

    fn select(&self, Operand { variable, layout, .. }: &Operand) -> Selection {
        self.machine.select(*variable, layout, 0, &Vec::from_iter(0..layout.shape().rank()))
    }

    fn type_of(&self, operand: &Operand) -> TensorType {
        TensorType::new(self.program.variable(operand.variable).ty.dtype, operand.layout.shape())
    }
}

/// However a run ends, the next finds only what stays on the tiles.
impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.alive.iter().for_each(|(variable, _)| self.machine.free(*variable));
        self.machine.end_step();
    }
}

fn moments(steps: &[Step]) -> usize {
    steps.iter().map(|step| 1 + step.action.bodies().into_iter().map(moments).sum::<usize>()).sum()
}
