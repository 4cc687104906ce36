//! Writing expressions as Rust arithmetic.

use std::collections::HashMap;
use std::rc::Rc;

use poptorch_tensor::{DType, Scalar};

use super::arithmetic::check_boolean;
use crate::error::{check_same_type, invalid};
use crate::{BinaryOp, Expr, ExprNode, PrimitiveError, UnaryOp};

/// An expression being written; [`Expr::new`] checks it. A plain number takes the type of the term that it meets.
#[derive(Clone, Debug)]
pub struct Term(Rc<Tree>);

#[derive(Debug)]
enum Tree {
    Arg(usize),
    Constant(Option<DType>, Scalar),
    Unary(UnaryOp, Term),
    Binary(BinaryOp, Term, Term),
    Select(Term, Term, Term),
    Cast(DType, Term),
}

impl Term {
    /// The argument with this number.
    pub fn arg(number: usize) -> Self {
        Self(Rc::new(Tree::Arg(number)))
    }

    /// The argument's number, if the term is just an argument.
    pub fn as_arg(&self) -> Option<usize> {
        match *self.0 {
            Tree::Arg(number) => Some(number),
            _ => None,
        }
    }

    /// A constant of a given type.
    pub fn constant(dtype: DType, value: impl Into<Scalar>) -> Self {
        Self(Rc::new(Tree::Constant(Some(dtype), value.into())))
    }

    /// `op(self)`.
    pub fn unary(&self, op: UnaryOp) -> Self {
        Self(Rc::new(Tree::Unary(op, self.clone())))
    }

    /// `op(self, other)`.
    pub fn binary(&self, op: BinaryOp, other: impl Into<Self>) -> Self {
        Self(Rc::new(Tree::Binary(op, self.clone(), other.into())))
    }

    /// `then` where this term is true, else `otherwise`.
    pub fn select(&self, then: impl Into<Self>, otherwise: impl Into<Self>) -> Self {
        Self(Rc::new(Tree::Select(self.clone(), then.into(), otherwise.into())))
    }

    /// The term converted to `dtype`.
    pub fn cast(&self, dtype: DType) -> Self {
        Self(Rc::new(Tree::Cast(dtype, self.clone())))
    }
}

macro_rules! shorthands {
    (unary: $($unary:ident $Unary:ident),*; binary: $($binary:ident $Binary:ident),*) => {
        impl Term {
            $(#[doc = concat!("[`UnaryOp::", stringify!($Unary), "`].")]
            pub fn $unary(&self) -> Self {
                self.unary(UnaryOp::$Unary)
            })*
            $(#[doc = concat!("[`BinaryOp::", stringify!($Binary), "`].")]
            pub fn $binary(&self, other: impl Into<Self>) -> Self {
                self.binary(BinaryOp::$Binary, other)
            })*
        }
    };
}

shorthands! {
    unary: neg Neg, abs Abs, sqrt Sqrt, exp Exp, log Log, tanh Tanh, erf Erf, sin Sin, cos Cos;
    binary: pow Pow, max Max, min Min, less Less, less_equal LessEqual, equal Equal, and And, or Or
}

macro_rules! operators {
    ($($Trait:ident $method:ident),*) => {$(
        impl<T: Into<Term>> std::ops::$Trait<T> for &Term {
            type Output = Term;
            fn $method(self, other: T) -> Term {
                self.binary(BinaryOp::$Trait, other)
            }
        }

        impl<T: Into<Term>> std::ops::$Trait<T> for Term {
            type Output = Term;
            fn $method(self, other: T) -> Term {
                self.binary(BinaryOp::$Trait, other)
            }
        }

        impl std::ops::$Trait<Term> for f64 {
            type Output = Term;
            fn $method(self, other: Term) -> Term {
                Term::from(self).binary(BinaryOp::$Trait, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);

impl From<f64> for Term {
    fn from(value: f64) -> Self {
        Self(Rc::new(Tree::Constant(None, value.into())))
    }
}

impl From<&Term> for Term {
    fn from(term: &Term) -> Self {
        term.clone()
    }
}

pub(super) fn flatten(args: &[DType], outputs: &[Term]) -> Result<Expr, PrimitiveError> {
    if outputs.is_empty() || args.len() + outputs.len() > Expr::MAX_OPERANDS {
        let problem = format!("it needs an output, and at most {} arguments and outputs", Expr::MAX_OPERANDS);
        return Err(invalid("expression", problem));
    }
    let mut flattener = Flattener { args, nodes: Vec::new(), seen: HashMap::new(), depth: 0 };
    let outputs = outputs.iter().map(|term| flattener.visit(term, None)).collect::<Result<_, _>>()?;
    Ok(Expr { args: args.to_vec(), nodes: flattener.nodes, outputs })
}

struct Flattener<'a> {
    args: &'a [DType],
    nodes: Vec<(ExprNode, DType)>,
    seen: HashMap<*const Tree, usize>,
    depth: usize,
}

impl Flattener<'_> {
    /// The position of `term`'s node. `context` is the type that a plain number takes.
    fn visit(&mut self, term: &Term, context: Option<DType>) -> Result<usize, PrimitiveError> {
        let is_shared = Rc::strong_count(&term.0) > 1 && !matches!(*term.0, Tree::Arg(_) | Tree::Constant(..));
        if is_shared && let Some(&position) = self.seen.get(&Rc::as_ptr(&term.0)) {
            return Ok(position);
        }
        self.depth += 1;
        if self.depth.max(self.nodes.len() + 1) > Expr::MAX_NODES {
            return Err(too_long());
        }
        let node = self.node(&term.0, context)?;
        self.depth -= 1;
        let position = self.nodes.iter().position(|known| *known == node).unwrap_or_else(|| {
            self.nodes.push(node);
            self.nodes.len() - 1
        });
        if is_shared {
            self.seen.insert(Rc::as_ptr(&term.0), position);
        }
        if position < Expr::MAX_NODES { Ok(position) } else { Err(too_long()) }
    }

    fn node(&mut self, tree: &Tree, context: Option<DType>) -> Result<(ExprNode, DType), PrimitiveError> {
        Ok(match tree {
            &Tree::Arg(number) => {
                let missing =
                    PrimitiveError::OperandCount { expected: number.saturating_add(1), found: self.args.len() };
                (ExprNode::Arg(number), *self.args.get(number).ok_or(missing)?)
            }
            Tree::Constant(dtype, value) => {
                let untyped = || invalid("expression", format!("{value} has no type; write it as a `Term::constant`"));
                let (dtype, mut bytes) = (dtype.or(context).ok_or_else(untyped)?, [0; 8]);
                dtype.write(*value, &mut bytes[..dtype.size()]);
                (ExprNode::Constant(bytes), dtype)
            }
            Tree::Unary(op, x) => {
                let x = self.visit(x, None)?;
                (ExprNode::Unary(*op, x), op.result_type(self.nodes[x].1)?)
            }
            Tree::Binary(op, a, b) => {
                let (a, b) = self.pair(a, b)?;
                (ExprNode::Binary(*op, a, b), op.result_type(self.nodes[a].1)?)
            }
            Tree::Select(condition, a, b) => {
                let condition = self.visit(condition, None)?;
                check_boolean(self.nodes[condition].1)?;
                let (a, b) = self.pair(a, b)?;
                (ExprNode::Select(condition, a, b), self.nodes[a].1)
            }
            Tree::Cast(dtype, x) => {
                let x = self.visit(x, Some(*dtype))?;
                if self.nodes[x].1 == *dtype { self.nodes[x] } else { (ExprNode::Cast(x), *dtype) }
            }
        })
    }

    /// Two operands of one type.
    fn pair(&mut self, a: &Term, b: &Term) -> Result<(usize, usize), PrimitiveError> {
        // A plain number on the left borrows its type from the right, but keeps its place in the list,
        // so that the order of nodes does not depend on how constants were written.
        let context = match *a.0 {
            Tree::Constant(None, _) => Some(self.type_of(b)?),
            _ => None,
        };
        let a = self.visit(a, context)?;
        let b = self.visit(b, Some(self.nodes[a].1))?;
        check_same_type(self.nodes[a].1, self.nodes[b].1)?;
        Ok((a, b))
    }

    fn type_of(&self, mut term: &Term) -> Result<DType, PrimitiveError> {
        let typed = |a: &'_ Term| !matches!(*a.0, Tree::Constant(None, _));
        loop {
            term = match &*term.0 {
                Tree::Arg(number) if *number < self.args.len() => return Ok(self.args[*number]),
                Tree::Constant(Some(dtype), _) | Tree::Cast(dtype, _) => return Ok(*dtype),
                Tree::Binary(BinaryOp::Less | BinaryOp::LessEqual | BinaryOp::Equal, ..) => return Ok(DType::Bool),
                Tree::Unary(_, x) => x,
                Tree::Binary(_, a, b) | Tree::Select(_, a, b) => {
                    if typed(a) {
                        a
                    } else {
                        b
                    }
                }
                _ => {
                    return Err(invalid(
                        "expression",
                        "neither operand has a type; use an argument or a `Term::constant`",
                    ));
                }
            };
        }
    }
}

pub(super) fn too_long() -> PrimitiveError {
    invalid("expression", format!("it has more than {} values; split it in two", Expr::MAX_NODES))
}
