//! Routines in which one value passes through every instruction, and so need never leave its registers.

use poptorch_tensor::DType;

use super::compile::Source;
use super::{Operation, Routine};

/// One instruction of a chain, with its operands after the first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Link<'a> {
    pub(crate) operation: Operation,
    pub(crate) inputs: [Option<Input<'a>>; 2],
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Input<'a> {
    /// The argument with this number, which is not the first.
    Argument(usize),
    Constant(&'a f32),
}

impl Routine {
    /// The instructions, if all operands are `f32` and the one output is the first argument taken through each in turn.
    pub(crate) fn as_chain(&self) -> Option<impl Iterator<Item = Link<'_>>> {
        let argument =
            |value: usize| self.arguments.iter().find(|known| known.node == value).map(|known| known.operand);
        let input = move |value: usize| match &self.sources[value] {
            Source::Constant(lanes) => Some(Input::Constant(&lanes.0[0])),
            Source::Slot(_) => argument(value).filter(|&number| number > 0).map(Input::Argument),
        };
        let ([first, rest @ ..], [output]) = (&self.instructions[..], &self.outputs[..]) else { return None };
        let is_chain = self.dtypes.iter().all(|&dtype| dtype == DType::F32)
            && argument(first.operands[0]) == Some(0)
            && rest.iter().all(|instruction| !instruction.loads)
            && output.node == rest.last().unwrap_or(first).result
            && self.instructions.iter().flat_map(|each| &each.reads()[1..]).all(|&value| input(value).is_some());
        let links = self.instructions.iter().map(move |instruction| Link {
            operation: instruction.operation,
            inputs: [1, 2].map(|at| instruction.reads().get(at).and_then(|&value| input(value))),
        });
        is_chain.then_some(links)
    }
}
