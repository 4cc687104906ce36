//! Follows each routine, to see that nothing is read before it has a value.

use poptorch_tensor::DType;

use super::work::{Writes, check_output, check_work};
use super::{Checked, require};
use crate::ipu::{Action, Step, TileError, TileProgram, TileVariable};
use crate::{Operand, Storage, VariableId};

pub(super) fn check(program: &TileProgram) -> Result<(), TileError> {
    let mut is_streamed = vec![false; program.variables().len()];
    for step in program.moments() {
        if let Action::Load(variables) | Action::Store(variables) = &step.action {
            for id in variables {
                program.declared(*id).map_err(|problem| of_step(step, format!("a streamed variable {problem}")))?;
                is_streamed[id.index()] = true;
            }
        }
    }
    let is_given = |(id, variable): (VariableId, &TileVariable)| match variable.storage {
        Storage::Constant(_) | Storage::State(_) => true,
        Storage::Input(_) => !is_streamed[id.index()],
        _ => false,
    };
    let mut flow = Flow { program, has_value: program.variables().map(is_given).collect(), gained: Vec::new() };
    for routine in program.routines() {
        flow.steps(&routine.steps)?;
        for id in flow.forget_since(0) {
            let variable = program.variable(id);
            flow.has_value[id.index()] =
                variable.is_handed_on() || (variable.storage != Storage::Scratch && !is_streamed[id.index()]);
        }
    }
    Ok(())
}

/// `id` is off chip, and holds what `operand` does.
fn check_off_chip(program: &TileProgram, id: VariableId, operand: &Operand) -> Checked {
    let TileVariable { name, ty, is_off_chip, .. } =
        program.declared(id).map_err(|problem| format!("a variable {problem}"))?;
    require(*is_off_chip, || format!("`{name}` is not off chip; copy it instead"))?;
    let (dtype, shape) = (program.variable(operand.variable).ty.dtype, operand.layout.shape());
    require(dtype == ty.dtype && shape.elements() == ty.shape.elements(), || {
        format!("`{name}` is {ty}, but the operand on tiles is {dtype}{shape}; give one of the same type and size")
    })
}

fn of_step(step: &Step, problem: String) -> TileError {
    TileError::Step { label: step.label.to_string(), problem }
}

struct Flow<'a> {
    program: &'a TileProgram,
    /// By variable: whether some path to here writes some of it.
    has_value: Vec<bool>,
    /// The variables that this routine has given a value, in order.
    gained: Vec<VariableId>,
}

impl Flow<'_> {
    fn steps(&mut self, steps: &[Step]) -> Result<(), TileError> {
        for step in steps {
            self.action(&step.action).map_err(|problem| of_step(step, problem))?;
            let before = self.gained.len();
            match &step.action {
                Action::If { then, otherwise, .. } => {
                    self.steps(then)?;
                    let by_then = self.forget_since(before);
                    self.steps(otherwise)?;
                    by_then.into_iter().for_each(|id| self.gain(id));
                }
                Action::Repeat { count: 0, body } => {
                    self.steps(body)?;
                    self.forget_since(before);
                }
                action => action.bodies().into_iter().try_for_each(|body| self.steps(body))?,
            }
        }
        Ok(())
    }

    /// Checks what an action itself does, without the steps inside it.
    fn action(&mut self, action: &Action) -> Checked {
        let (program, mut writes) = (self.program, Writes::default());
        match action {
            Action::Compute(works) => {
                for work in works {
                    if check_work(program, work, &mut writes)? {
                        work.inputs().into_iter().try_for_each(|input| self.read(input))?;
                    }
                }
            }
            Action::Load(variables) => {
                for &id in variables {
                    let TileVariable { name, storage, .. } = program.variable(id);
                    let is_input = matches!(storage, Storage::Input(_));
                    require(is_input, || format!("it loads `{name}`, which is not an input; declare it as one"))?;
                    self.gain(id);
                }
            }
            Action::Store(variables) => {
                for &id in variables {
                    let TileVariable { name, storage, ty, .. } = program.variable(id);
                    let is_output = matches!(storage, Storage::Output(_) | Storage::Loss);
                    require(is_output, || format!("it stores `{name}`, which is not an output; copy it to one"))?;
                    self.read_elements(id, ty.shape.elements())?;
                }
            }
            Action::Fetch { from, to } => {
                check_output(program, to, 0).map_err(|problem| format!("its destination {problem}"))?;
                check_off_chip(program, *from, to)?;
                self.read_elements(*from, to.layout.shape().elements())?;
                writes.all_of(to, 1);
            }
            Action::Evict { from, to } => {
                program.holder(from, 0).map_err(|problem| format!("its source {problem}"))?;
                check_off_chip(program, *to, from)?;
                self.read(from)?;
                self.gain(*to);
            }
            Action::Host { inputs, outputs, .. } | Action::Collective { inputs, outputs, .. } => {
                for (at, input) in inputs.iter().enumerate() {
                    program.holder(input, 0).map_err(|problem| format!("input {at} {problem}"))?;
                    self.read(input)?;
                }
                for (at, output) in outputs.iter().enumerate() {
                    check_output(program, output, 0).map_err(|problem| format!("output {at} {problem}"))?;
                    writes.all_of(output, 1);
                }
                if let Action::Collective { collective, .. } = action {
                    let pairs = |(x, y): (&Operand, &Operand)| {
                        program.variable(x.variable).ty.dtype == program.variable(y.variable).ty.dtype
                            && collective.admits(x.layout.shape().elements(), y.layout.shape().elements())
                    };
                    require(inputs.len() == outputs.len() && inputs.iter().zip(outputs).all(pairs), || {
                        "its outputs do not match its inputs; give each input one, of its type and of the right size"
                            .into()
                    })?;
                }
            }
            Action::If { condition, .. } => {
                let variable = program.holder(condition, 0).map_err(|problem| format!("its condition {problem}"))?;
                let (dtype, shape) = (variable.ty.dtype, condition.layout.shape());
                require(dtype == DType::Bool && shape.elements() == 1, || {
                    format!("its condition `{}` is {dtype}{shape}; give it one bool", variable.name)
                })?;
                self.read(condition)?;
            }
            Action::Unchanged { operands, .. } => {
                for (name, operand) in operands {
                    program.holder(operand, 0).map_err(|problem| format!("`{name}` {problem}"))?;
                }
            }
            Action::Repeat { .. } | Action::Serial(_) => {}
        }
        writes.finish(program)?.into_iter().for_each(|id| self.gain(id));
        Ok(())
    }

    fn read(&self, operand: &Operand) -> Checked {
        self.read_elements(operand.variable, operand.layout.shape().elements())
    }

    fn read_elements(&self, id: VariableId, elements: usize) -> Checked {
        require(elements == 0 || self.has_value[id.index()], || match self.program.variable(id) {
            TileVariable { name, storage: Storage::Input(_), .. } => {
                format!("it reads `{name}` before it is loaded; load it in an earlier step of this routine")
            }
            TileVariable { name, .. } => {
                format!("it reads `{name}` before it is written; write it in an earlier step of this routine")
            }
        })
    }

    fn gain(&mut self, id: VariableId) {
        if !std::mem::replace(&mut self.has_value[id.index()], true) {
            self.gained.push(id);
        }
    }

    fn forget_since(&mut self, count: usize) -> Vec<VariableId> {
        let forgotten = self.gained.split_off(count);
        forgotten.iter().for_each(|id| self.has_value[id.index()] = false);
        forgotten
    }
}
