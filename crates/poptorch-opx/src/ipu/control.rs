//! Loops and conditionals, whose bodies are lowered in place.

use poptorch_primitive::{Expr, Term};
use poptorch_program::ipu::{Action, Method, Step};
use poptorch_program::{Operand, Storage};
use poptorch_tensor::{DType, TensorType};

use super::driver::Lowering;
use super::results::Destination;
use super::scope::{Body, Control, FOR_EVER, Op};
use crate::LowerError;

impl Lowering<'_> {
    pub(super) fn control(&mut self, scope: usize, op: &Op, control: &Control) -> Result<(), LowerError> {
        let inputs = self.inputs(scope, op)?;
        let (action, outputs) = match control {
            Control::Loop { trips, carried, body } => {
                self.repeat(scope, op, *trips, body, inputs.split_at(*carried))?
            }
            Control::If { then, otherwise } => {
                let mut outputs = Vec::new();
                for &tensor in &op.node.outputs()[..then.results.len()] {
                    let mapping = self.choose_or_linear(scope, tensor)?.mapping;
                    outputs.push(self.scratch(scope, tensor, op, mapping));
                }
                let mut branch = |body| self.body(body, &[], &inputs[1..], &outputs);
                (
                    Action::If { condition: inputs[0].clone(), then: branch(then)?, otherwise: branch(otherwise)? },
                    outputs,
                )
            }
        };
        self.emitter.steps.push(Step::new(op.site.label(), op.site.kind(), action));
        op.node.outputs().iter().zip(outputs).for_each(|(&tensor, place)| self.bind(scope, tensor, place));
        self.bind_empty(scope, op);
        Ok(())
    }

    /// Emits what comes before a loop, and returns the loop and the variables that it carries.
    fn repeat(
        &mut self,
        scope: usize,
        op: &Op,
        count: usize,
        body: &Body,
        (initial, captures): (&[Operand], &[Operand]),
    ) -> Result<(Action, Vec<Operand>), LowerError> {
        let (label, ty) = (op.site.label(), TensorType::new(DType::I64, []));
        let mapping = self.emitter.next_linear(&ty);
        let trip = self.emitter.program.variable(format!("{label} trip"), Storage::Scratch, ty, mapping);
        let is_counted = body.arguments[0].is_some_and(|x| self.scopes[body.scope].last_reads[x.index()] > 0);
        let (mut carried, mut setup) = (Vec::new(), if is_counted { self.emitter.zero(&trip)? } else { Vec::new() });
        for ((first, argument), &output) in initial.iter().zip(&body.arguments[1..]).zip(op.node.outputs()) {
            let choice = argument.map(|argument| self.choose(body.scope, argument)).transpose()?.flatten();
            let mapping = choice.map_or_else(|| self.emitter.mapping_like(first), |choice| choice.mapping);
            let variable = self.scratch(scope, output, op, mapping);
            setup.extend(self.emitter.copy(first, &variable)?);
            carried.push(variable);
        }
        self.emitter.compute(label, "copy", setup);
        let mut steps = self.body(body, &[std::slice::from_ref(&trip), &carried].concat(), captures, &carried)?;
        if is_counted {
            let next =
                self.emitter.map(&Expr::new(&[DType::I64], &[Term::arg(0) + 1.0])?, &[&trip; 2], Method::Vector)?;
            steps.push(Step::new(label, "map", Action::Compute(next)));
        }
        Ok((Action::Repeat { count, body: steps }, carried))
    }

    /// The steps of `body`, which may write only `outputs` of all that it is given.
    fn body(
        &mut self,
        body: &Body,
        own: &[Operand],
        captures: &[Operand],
        outputs: &[Operand],
    ) -> Result<Vec<Step>, LowerError> {
        let (given, frame) = (own.iter().chain(captures), &mut self.frames[body.scope]);
        frame.reserved.extend(outputs.iter().map(|output| output.variable));
        let borrowed = given.clone().filter(|place| !frame.reserved.contains(&place.variable));
        frame.busy_until.extend(borrowed.map(|place| (place.variable, FOR_EVER)));
        for (argument, place) in body.arguments.iter().zip(given) {
            argument.iter().for_each(|&argument| self.bind(body.scope, argument, place.clone()));
        }
        let destinations = outputs.iter().cloned().map(Destination::Outer);
        self.steps(body.scope, body.results.iter().copied().zip(destinations).collect())
    }
}
