//! Common activations, found in an expression and run as one instruction.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::sync::LazyLock;

use poptorch_primitive::{BinaryOp, Expr, ExprNode, Term, UnaryOp};
use poptorch_tensor::DType;

use crate::simd::{Several, Simd, memory};

const GELU_CUBIC: f64 = 0.044_715;
const GELU_SLOPE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Activation {
    Silu,
    Sigmoid,
    Gelu,
    GeluTanh,
    HardSwish,
}

/// An activation in an expression: the node that it is of, and the nodes that it stands for, its result first.
pub(super) struct Found {
    pub(super) activation: Activation,
    pub(super) operand: usize,
    pub(super) nodes: Vec<usize>,
}

static PATTERNS: LazyLock<[(Activation, Expr); 5]> = LazyLock::new(|| {
    let x = Term::arg(0);
    let sigmoid = 1.0 / (x.unary(UnaryOp::Neg).unary(UnaryOp::Exp) + 1.0);
    let curve = ((&x + &x * &x * &x * GELU_CUBIC) * GELU_SLOPE).unary(UnaryOp::Tanh);
    let terms = [
        (Activation::Silu, &x * &sigmoid),
        (Activation::Sigmoid, sigmoid),
        (Activation::Gelu, &x * (((&x * FRAC_1_SQRT_2).unary(UnaryOp::Erf) + 1.0) * 0.5)),
        (Activation::GeluTanh, &x * 0.5 * (curve + 1.0)),
        (Activation::HardSwish, &x * (&x + 3.0).max(0.0).min(6.0) / 6.0),
    ];
    terms.map(|(activation, term)| (activation, Expr::new(&[DType::F32], &[term]).expect("a float's function")))
});

impl Activation {
    /// The activation whose result is node `root`, if nothing else needs the steps to it. The `results` are needed.
    pub(super) fn at(nodes: &[(ExprNode, DType)], root: usize, results: &[usize]) -> Option<Found> {
        PATTERNS.iter().find_map(|(activation, pattern)| {
            let mut search = Search { nodes, pattern: pattern.nodes(), operand: None, steps: Vec::new() };
            search.matches(root, pattern.outputs()[0]).then_some(())?;
            let others = nodes.iter().enumerate().filter(|(at, _)| !search.steps.contains(at));
            let mut needed = others.flat_map(|(_, (node, _))| node.operands()).chain(results.iter().copied());
            let is_alone = needed.all(|node| !search.steps[1..].contains(&node));
            is_alone.then_some(())?;
            Some(Found { activation: *activation, operand: search.operand?, nodes: search.steps })
        })
    }

    #[inline(always)]
    pub(super) fn of<S: Simd, const N: usize>(self, simd: S, x: [S::Vector; N]) -> [S::Vector; N] {
        let each = Several::<S, N>(simd);
        match self {
            Self::Silu => each.div(x, each.one_plus_exp(each.neg(x))),
            Self::Sigmoid => each.div(each.splat(1.0), each.one_plus_exp(each.neg(x))),
            Self::Gelu => {
                let twice = each.one_plus_erf(each.mul(x, each.splat(FRAC_1_SQRT_2 as f32)));
                each.mul(x, each.mul(twice, each.splat(0.5)))
            }
            // Half of one plus a `tanh` is the sigmoid of twice its argument.
            Self::GeluTanh => {
                let [cubic, linear] = [GELU_CUBIC, 1.0].map(|factor| (-2.0 * GELU_SLOPE * factor) as f32);
                let power = each.mul(x, each.mul_add(each.mul(x, x), each.splat(cubic), each.splat(linear)));
                each.div(x, each.one_plus_exp(power))
            }
            Self::HardSwish => {
                let gate = each.at_most(each.at_least(each.add(x, each.splat(3.0)), each.splat(0.0)), each.splat(6.0));
                each.div(each.mul(x, gate), each.splat(6.0))
            }
        }
    }

    /// Applies it, in place, to so many `rows` of vectors that are `down` apart, each with so many `lanes` in its last.
    ///
    /// # Safety
    /// Those are valid to read and write.
    #[inline(always)]
    pub(crate) unsafe fn apply<S: Simd, const VECTORS: usize>(
        self,
        simd: S,
        corner: *mut f32,
        down: isize,
        [rows, lanes]: [usize; 2],
    ) {
        simd.compile(
            #[inline(always)]
            move || {
                for first in (0..rows * VECTORS).step_by(4) {
                    let (mut places, mut four) = ([(corner, 0); 4], [simd.splat(0.0); 4]);
                    for (at, (place, x)) in (first..).zip(places.iter_mut().zip(&mut four)) {
                        // The last vector stands in for those that are missing.
                        let at = at.min(rows * VECTORS - 1);
                        let (row, vector) = (at / VECTORS, at % VECTORS);
                        let count = if vector + 1 < VECTORS { S::LANES } else { lanes };
                        *place = (corner.wrapping_offset(row as isize * down).wrapping_add(vector * S::LANES), count);
                        // SAFETY: promised by the caller.
                        *x = unsafe { memory::load(simd, place.0, 1, count) };
                    }
                    for ((place, count), y) in places.into_iter().zip(self.of(simd, four)) {
                        // SAFETY: promised by the caller.
                        unsafe { memory::store(simd, place, 1, count, y) };
                    }
                }
            },
        );
    }
}

struct Search<'a> {
    nodes: &'a [(ExprNode, DType)],
    pattern: &'a [(ExprNode, DType)],
    operand: Option<usize>,
    steps: Vec<usize>,
}

impl Search<'_> {
    /// Whether node `at` is the pattern's node `wanted`. If not, it forgets what it found on the way.
    fn matches(&mut self, at: usize, wanted: usize) -> bool {
        let (operand, steps, (node, dtype)) = (self.operand, self.steps.len(), self.nodes[at]);
        let orders: &[[usize; 2]] = match (node, self.pattern[wanted].0) {
            _ if dtype != DType::F32 => &[],
            (_, ExprNode::Arg(_)) => return *self.operand.get_or_insert(at) == at,
            (ExprNode::Constant(found), ExprNode::Constant(wanted)) => return found == wanted,
            (ExprNode::Unary(op, a), ExprNode::Unary(wanted, _)) if op == wanted => &[[a, a]],
            (ExprNode::Binary(op @ (BinaryOp::Add | BinaryOp::Mul), a, b), ExprNode::Binary(wanted, ..))
                if op == wanted =>
            {
                &[[a, b], [b, a]]
            }
            (ExprNode::Binary(op, a, b), ExprNode::Binary(wanted, ..)) if op == wanted => &[[a, b]],
            _ => &[],
        };
        let pattern = self.pattern[wanted].0;
        orders.iter().any(|order| {
            self.steps.push(at);
            let is_same = order.iter().zip(pattern.operands()).all(|(&at, wanted)| self.matches(at, wanted));
            if !is_same {
                self.operand = operand;
                self.steps.truncate(steps);
            }
            is_same
        })
    }
}
