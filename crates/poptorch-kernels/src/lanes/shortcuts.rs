//! Instructions that do the work of two, or do it more cheaply.

use poptorch_primitive::ExprNode;
use poptorch_tensor::DType;

use super::Activation;
use super::arithmetic::{Instruction, Operation};

/// `results` are the values that must still be made.
pub(super) fn shorten(instructions: &mut Vec<Instruction>, nodes: &[(ExprNode, DType)], results: &[usize]) {
    let constant = |value: usize| match nodes[value] {
        (ExprNode::Constant(bytes), dtype) => Some(dtype.read(&bytes[..dtype.size()]).to_f64()),
        _ => None,
    };
    for root in (0..nodes.len()).rev() {
        let Some(at) = instructions.iter().position(|instruction| instruction.result == root) else { continue };
        if let Some(found) = Activation::at(nodes, root, results) {
            instructions[at] = Instruction::new(Operation::Activate(found.activation), root, &[found.operand]);
            instructions.retain(|instruction| !found.nodes[1..].contains(&instruction.result));
        }
    }
    for instruction in instructions.iter_mut() {
        let is_limit = instruction.arity == 2 && constant(instruction.operands[1]).is_some_and(|limit| !limit.is_nan());
        instruction.operation = match instruction.operation {
            Operation::Max if is_limit => Operation::AtLeast,
            Operation::Min if is_limit => Operation::AtMost,
            other => other,
        };
    }
    for at in (0..instructions.len()).rev() {
        let inner = instructions[at];
        let mut users = instructions.iter_mut().filter(|user| user.reads().contains(&inner.result));
        let (Some(user), None, false) = (users.next(), users.next(), results.contains(&inner.result)) else { continue };
        if let Some(both) = joined(&inner, user, constant) {
            *user = both;
            instructions.remove(at);
        }
    }
}

/// One instruction for `inner` and its only `user`.
fn joined(inner: &Instruction, user: &Instruction, constant: impl Fn(usize) -> Option<f64>) -> Option<Instruction> {
    let ([a, b, _], [first, second, third]) = (inner.operands, user.operands);
    if user.reads().iter().filter(|&&read| read == inner.result).count() > 1 {
        return None;
    }
    let other = if first == inner.result { second } else { first };
    let new = |operation, operands: &[usize]| Some(Instruction::new(operation, user.result, operands));
    match (inner.operation, user.operation) {
        (Operation::Mul, Operation::Add) => new(Operation::MulAdd, &[a, b, other]),
        (Operation::Mul, Operation::Sub) if second == inner.result => new(Operation::MulSubFrom, &[a, b, first]),
        (Operation::Erf, Operation::Add) if constant(other) == Some(1.0) => new(Operation::OnePlusErf, &[a]),
        (Operation::LessEqual, Operation::Select)
            if first == inner.result && constant(second).is_some_and(|value| value.to_bits() == 0) =>
        {
            new(Operation::Masked, &[third, a, b])
        }
        _ => None,
    }
}
