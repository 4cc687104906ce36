//! From an expression to instructions on slots.

use poptorch_primitive::{BinaryOp, Expr, ExprNode, UnaryOp};
use poptorch_tensor::DType;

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
#[derive(Debug)]
pub(super) enum Source {
    Slot(usize),
    Constant([f32; MAX_LANES]),
}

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

#[derive(Clone, Copy, Debug)]
pub(super) enum Operation {
    Unary(UnaryOp),
    Binary(BinaryOp),
    Select,
    Copy,
    IsNotZero,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Instruction {
    pub(super) operation: Operation,
    pub(super) result: usize,
    /// Padded by repeating the first.
    pub(super) operands: [usize; 3],
}

impl Routine {
    /// `None` unless `f32` lanes can hold every value.
    pub(crate) fn new(expr: &Expr) -> Option<Self> {
        let (nodes, first_output) = (expr.nodes(), expr.args().len());
        let returns_argument = |&node: &usize| matches!(nodes[node].0, ExprNode::Arg(_));
        // Storing one output could destroy an argument that another returns.
        let is_hazardous = expr.outputs().len() > 1 && expr.outputs().iter().any(returns_argument);
        let extra_nodes = if is_hazardous { expr.outputs().len() } else { 0 };
        if !expr.fits_f32_lanes() || expr.outputs().is_empty() || nodes.len() + extra_nodes > Expr::MAX_NODES {
            return None;
        }
        let (mut nodes, mut results) = (nodes.to_vec(), expr.outputs().to_vec());
        for result in results.iter_mut().filter(|result| is_hazardous && returns_argument(result)) {
            nodes.push((ExprNode::Cast(*result), nodes[*result].1));
            *result = nodes.len() - 1;
        }
        let mut last_read = vec![0; nodes.len()];
        nodes.iter().enumerate().for_each(|(at, (node, _))| node.operands().for_each(|read| last_read[read] = at));
        results.iter().for_each(|&result| last_read[result] = usize::MAX);

        let dtypes = expr.args().iter().copied().chain(expr.output_types()).collect();
        let mut routine =
            Self { dtypes, sources: vec![], arguments: vec![], instructions: vec![], outputs: vec![], slots: 0 };
        routine.assign(&nodes, &last_read)?;
        for (number, &node) in results.iter().enumerate() {
            let is_own =
                routine.instructions.iter().any(|made| made.result == node) && !results[..number].contains(&node);
            let own_slot = match routine.sources[node] {
                Source::Slot(slot) if is_own => Some(slot),
                _ => None,
            };
            let later = routine.arguments.iter().map(|argument| argument.node).filter(|&read| last_read[read] > node);
            let arguments_read_later = later.collect();
            routine.outputs.push(Output { operand: first_output + number, node, own_slot, arguments_read_later });
        }
        Some(routine)
    }

    fn assign(&mut self, nodes: &[(ExprNode, DType)], last_read: &[usize]) -> Option<()> {
        // Which value each reusable slot holds. Arguments keep theirs, as they may last from chunk to chunk.
        let mut holders: Vec<(usize, usize)> = Vec::new();
        for (at, &(node, dtype)) in nodes.iter().enumerate() {
            let operation = match node {
                ExprNode::Constant(bytes) => {
                    self.sources
                        .push(Source::Constant([dtype.read(&bytes[..dtype.size()]).to_f64() as f32; MAX_LANES]));
                    continue;
                }
                ExprNode::Arg(operand) => {
                    self.arguments.push(Argument { operand, node: at, slot: self.slots });
                    self.sources.push(Source::Slot(self.slots));
                    self.slots += 1;
                    continue;
                }
                ExprNode::Unary(op, _) if super::arithmetic::has_unary(op) => Operation::Unary(op),
                ExprNode::Binary(op, ..) if super::arithmetic::has_binary(op) => Operation::Binary(op),
                ExprNode::Select(..) => Operation::Select,
                ExprNode::Cast(_) if dtype == DType::Bool => Operation::IsNotZero,
                ExprNode::Cast(_) => Operation::Copy,
                _ => return None,
            };
            let mut operands = [node.operands().next()?; 3];
            operands.iter_mut().zip(node.operands()).for_each(|(slot, operand)| *slot = operand);
            self.instructions.push(Instruction { operation, result: at, operands });
            let free = holders.iter().position(|&(_, holder)| last_read[holder] <= at).unwrap_or_else(|| {
                holders.push((self.slots, at));
                self.slots += 1;
                holders.len() - 1
            });
            holders[free].1 = at;
            self.sources.push(Source::Slot(holders[free].0));
        }
        Some(())
    }

    /// The number of arguments and outputs.
    pub(crate) fn operands(&self) -> usize {
        self.dtypes.len()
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
