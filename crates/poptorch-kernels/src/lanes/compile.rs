//! From an expression to instructions on slots.

use poptorch_primitive::{Expr, ExprNode};
use poptorch_tensor::DType;

use super::arithmetic::{Instruction, Operation};
use super::shortcuts::shorten;
use crate::nest::MAX_OPERANDS;
use crate::simd::MAX_LANES;

/// An expression, ready to run on `f32` lanes. Values are numbered as the expression's nodes are.
#[derive(Debug)]
pub(crate) struct Routine {
    /// The types of the arguments, then of the outputs.
    pub(super) dtypes: Vec<DType>,
    pub(super) sources: Vec<Source>,
    pub(super) arguments: Vec<Argument>,
    pub(super) instructions: Vec<Instruction>,
    pub(super) outputs: Vec<Output>,
    pub(super) slots: usize,
}

/// Where a value is, unless it is read or written in its operand's own memory.
#[derive(Clone, Debug)]
pub(super) enum Source {
    Slot(usize),
    Constant(Box<Repeated>),
}

/// One value, for every lane of a pair of vectors.
#[derive(Clone, Debug)]
#[repr(align(64))]
pub(super) struct Repeated(pub(super) [f32; 2 * MAX_LANES]);

#[derive(Debug)]
pub(super) struct Argument {
    pub(super) operand: usize,
    pub(super) node: usize,
    pub(super) slot: usize,
}

#[derive(Debug)]
pub(super) struct Output {
    pub(super) operand: usize,
    pub(super) node: usize,
    /// The value's slot, if an instruction makes it for this output and so may write it in place.
    pub(super) own_slot: Option<usize>,
    /// Writing early must not destroy these.
    pub(super) arguments_read_later: Vec<usize>,
}

impl Routine {
    /// `None` unless `f32` lanes can hold every value.
    pub(crate) fn new(expr: &Expr) -> Option<Self> {
        let (nodes, mut results) = (expr.nodes(), expr.outputs().to_vec());
        if !expr.fits_f32_lanes() || results.is_empty() {
            return None;
        }
        let (mut instructions, mut values) = (translate(nodes)?, nodes.len());
        shorten(&mut instructions, nodes, &results);
        // Storing one output could destroy an argument that another returns; and only instructions work in place.
        let needs_copy =
            |(node, dtype)| matches!(node, ExprNode::Arg(_)) && (expr.outputs().len() > 1 || dtype == DType::F32);
        for result in results.iter_mut().filter(|result| needs_copy(nodes[**result])) {
            instructions.push(Instruction::new(Operation::Copy, values, &[*result]));
            (*result, values) = (values, values + 1);
        }
        chain(&mut instructions, &results);
        let mut last_read = vec![0; values];
        instructions.iter().for_each(|step| step.reads().iter().for_each(|&read| last_read[read] = step.result));
        results.iter().for_each(|&result| last_read[result] = usize::MAX);

        let (dtypes, sources) =
            (expr.args().iter().copied().chain(expr.output_types()).collect(), vec![Source::Slot(0); values]);
        let mut routine = Self { dtypes, sources, arguments: vec![], instructions, outputs: vec![], slots: 0 };
        routine.assign_slots(nodes, &last_read);
        for (number, &node) in results.iter().enumerate() {
            let is_own =
                routine.instructions.iter().any(|made| made.result == node) && !results[..number].contains(&node);
            let own_slot = match routine.sources[node] {
                Source::Slot(slot) if is_own => Some(slot),
                _ => None,
            };
            let later = routine.arguments.iter().map(|argument| argument.node).filter(|&read| last_read[read] > node);
            let arguments_read_later = later.collect();
            routine.outputs.push(Output { operand: expr.args().len() + number, node, own_slot, arguments_read_later });
        }
        Some(routine)
    }

    /// Arguments keep their slots, as they may last from chunk to chunk. Results share the others.
    fn assign_slots(&mut self, nodes: &[(ExprNode, DType)], last_read: &[usize]) {
        for (at, &(node, dtype)) in nodes.iter().enumerate() {
            if let ExprNode::Constant(bytes) = node {
                self.sources[at] =
                    Source::Constant(Box::new(Repeated([dtype.read(&bytes[..dtype.size()]).to_f64() as f32; _])));
            } else if let ExprNode::Arg(operand) = node {
                self.sources[at] = Source::Slot(self.arguments.len());
                self.arguments.push(Argument { operand, node: at, slot: self.arguments.len() });
            }
        }
        let mut holders: Vec<usize> = Vec::new();
        for &Instruction { result, .. } in &self.instructions {
            let free = holders.iter().position(|&holder| last_read[holder] <= result).unwrap_or(holders.len());
            holders.resize(holders.len().max(free + 1), result);
            (holders[free], self.sources[result]) = (result, Source::Slot(self.arguments.len() + free));
        }
        self.slots = self.arguments.len() + holders.len();
    }

    /// The types of the arguments, then of the outputs.
    pub(crate) fn dtypes(&self) -> &[DType] {
        &self.dtypes
    }

    /// Each operand's corner, moved by its offset in elements.
    #[inline]
    pub(crate) fn moved(
        &self,
        corners: &[*mut u8; MAX_OPERANDS],
        offsets: &[isize; MAX_OPERANDS],
    ) -> [*mut u8; MAX_OPERANDS] {
        let mut moved = *corners;
        for ((corner, offset), dtype) in moved.iter_mut().zip(offsets).zip(&self.dtypes) {
            *corner = corner.wrapping_offset(offset * dtype.size() as isize);
        }
        moved
    }
}

fn translate(nodes: &[(ExprNode, DType)]) -> Option<Vec<Instruction>> {
    let is_read = |value: usize| nodes.iter().any(|(node, _)| node.operands().any(|operand| operand == value));
    let mut instructions = Vec::new();
    for (result, &(node, dtype)) in nodes.iter().enumerate() {
        let operation = match node {
            ExprNode::Constant(_) | ExprNode::Arg(_) => continue,
            ExprNode::Unary(op, _) => Operation::of_unary(op),
            ExprNode::Binary(op, ..) => Operation::of_binary(op)?,
            ExprNode::Select(..) => Operation::Select,
            ExprNode::Cast(_) if dtype == DType::Bool => Operation::IsNotZero,
            // A value that is only stored is rounded as it is.
            ExprNode::Cast(_) if dtype == DType::F16 && is_read(result) => Operation::RoundToF16,
            ExprNode::Cast(_) if dtype == DType::BF16 && is_read(result) => Operation::RoundToBf16,
            ExprNode::Cast(_) => Operation::Copy,
            _ => return None,
        };
        instructions.push(Instruction::new(operation, result, &node.operands().collect::<Vec<_>>()));
    }
    Some(instructions)
}

/// Passes each result to the next instruction in registers where it can, and stores only those read from memory.
fn chain(instructions: &mut [Instruction], results: &[usize]) {
    for at in 1..instructions.len() {
        let (before, next) = (instructions[at - 1].result, &mut instructions[at]);
        if let Some(place) = next.reads().iter().position(|&read| read == before)
            && let Some(swapped) = next.operation.swapped(place)
        {
            next.operation = swapped;
            next.operands.swap(0, place);
        }
        next.loads = next.operands[0] != before;
    }
    let from_memory = instructions.iter().flat_map(|step| &step.reads()[usize::from(!step.loads)..]);
    let stored: Vec<_> = from_memory.chain(results).copied().collect();
    instructions.iter_mut().for_each(|step| step.stores = stored.contains(&step.result));
}
