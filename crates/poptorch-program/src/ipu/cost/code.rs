//! The memory that code and vertices take. All of it is always live.
//!
//! The one published breakdown is of a single addition on an ipu1; the other sizes are estimates scaled from it.

use std::hash::{DefaultHasher, Hash, Hasher};

use poptorch_primitive::{Expr, ExprNode, Primitive, Product};
use poptorch_tensor::DType;

use crate::ipu::{Blocks, Method};

/// What every tile holds whatever it runs: 3,168 bytes of stacks, and the control code that starts a program.
pub const TILE_BASE_BYTES: u64 = 3168 + 700;
/// The code with which a tile takes part in one step: a sync, and the calls of its exchange and its vertices.
pub const CONTROL_CODE_BYTES: u64 = 16;
/// The code with which a tile sends or receives one message.
pub const EXCHANGE_CODE_BYTES: u64 = 8;
/// The code with which a tile takes part in one transfer to or from the host.
pub const HOST_CODE_BYTES: u64 = 96;

/// A loop's start and end, and each operation in it: an addition comes to the published 140 bytes.
const LOOP_BYTES: u64 = 108;
const OPERATION_BYTES: u64 = 32;

/// The code of one kind of vertex. A tile keeps one copy for each key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct VertexCode {
    /// Equal for vertices that share their code. It means nothing outside this process.
    pub key: u64,
    /// Its size.
    pub bytes: u64,
}

/// The code that the vertices of `blocks` run. `stored` is the type of each operand's variable.
pub fn vertex_code(blocks: &Blocks, stored: &[DType]) -> VertexCode {
    let primitive = blocks.computation.primitive();
    let (kind, own_bytes, expr) = match primitive {
        _ if blocks.method == Method::Copy => return code("copy", 0),
        Primitive::Map(map) => ("map", LOOP_BYTES, Some(&map.expr)),
        Primitive::Reduce(reduce) => ("reduce", 4 * LOOP_BYTES, Some(&reduce.expr)),
        Primitive::Contraction(contraction) => {
            let (kind, bytes) = match (blocks.method, &contraction.product) {
                (Method::Vector, _) => ("multiply-accumulate", 800),
                (_, Product::Matmul) => ("matrix unit", 1200),
                _ => ("sliding matrix unit", 2000),
            };
            (kind, bytes, Some(&contraction.epilogue))
        }
        Primitive::Call(call) => return custom_code(&call.name),
        other => (other.name(), 6 * LOOP_BYTES, None),
    };
    // Constants are fields of the vertex, so loops that differ only in them are one loop.
    let operations: Vec<_> = expr.map_or(&[][..], Expr::nodes).iter().filter(|(node, _)| is_operation(node)).collect();
    code((kind, &operations, stored), own_bytes + OPERATION_BYTES * operations.len() as u64)
}

/// The code of a vertex of the user's own, whose real size is unknown.
pub fn custom_code(name: &str) -> VertexCode {
    code(("custom", name), 4 * LOOP_BYTES)
}

/// The state of one vertex with this many operands: a pointer to each, and a count.
pub fn vertex_state_bytes(operands: usize) -> u64 {
    4 * (operands as u64 + 1)
}

fn is_operation(node: &ExprNode) -> bool {
    !matches!(node, ExprNode::Arg(_) | ExprNode::Constant(_) | ExprNode::Cast(_))
}

fn code(identity: impl Hash, bytes: u64) -> VertexCode {
    let mut hasher = DefaultHasher::new();
    identity.hash(&mut hasher);
    VertexCode { key: hasher.finish(), bytes }
}
