//! The text form of an expression: argument types, then values used more than once, then the outputs.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use poptorch_tensor::{DType, Scalar};

use super::term::too_long;
use crate::error::invalid;
use crate::{BinaryOp, Expr, ExprNode, PrimitiveError, Term, UnaryOp};

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut uses = vec![0; self.nodes.len()];
        for used in self.nodes.iter().flat_map(|(node, _)| node.operands()).chain(self.outputs.iter().copied()) {
            uses[used] += 1;
        }
        write!(f, "({}) ", self.args.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(","))?;
        let (mut texts, mut named) = (Vec::<String>::new(), 0);
        for (&(node, dtype), uses) in self.nodes.iter().zip(uses) {
            let operands = node.operands().map(|at| texts[at].as_str()).collect::<Vec<_>>().join(",");
            let mut text = match node {
                ExprNode::Arg(number) => format!("a{number}"),
                ExprNode::Constant(bytes) => match dtype.read(&bytes[..dtype.size()]) {
                    // The shortest text for an f32, unless reading it as an f64 first would round it differently.
                    Scalar::Float(x) if dtype == DType::F32 && survives(x as f32) => format!("{:?}:f32", x as f32),
                    value => format!("{value}:{dtype}"),
                },
                ExprNode::Unary(op, _) => format!("{}({operands})", op.name()),
                ExprNode::Binary(op, ..) => format!("{}({operands})", op.name()),
                ExprNode::Select(..) => format!("select({operands})"),
                ExprNode::Cast(_) => format!("{dtype}({operands})"),
            };
            if uses > 1 && !operands.is_empty() {
                write!(f, "t{named}={text}; ")?;
                text = format!("t{named}");
                named += 1;
            }
            texts.push(text);
        }
        f.write_str(&self.outputs.iter().map(|&at| texts[at].as_str()).collect::<Vec<_>>().join(", "))
    }
}

fn survives(value: f32) -> bool {
    value.to_string().parse::<f64>().is_ok_and(|parsed| parsed as f32 == value)
}

impl FromStr for Expr {
    type Err = PrimitiveError;

    fn from_str(text: &str) -> Result<Self, PrimitiveError> {
        let compact: String = text.split_whitespace().collect();
        let (args, body) = compact.strip_prefix('(').and_then(|rest| rest.split_once(')')).ok_or(unexpected(text))?;
        let args = args.split_terminator(',').map(str::parse).collect::<Result<Vec<DType>, _>>()?;
        let (definitions, outputs) = body.rsplit_once(';').unwrap_or(("", body));
        let mut parser = Parser { rest: "", names: HashMap::new(), calls: 0 };
        for definition in definitions.split_terminator(';') {
            let (name, value) = definition.split_once('=').ok_or_else(|| unexpected(definition))?;
            let [term] = parser.whole_list(value)?.try_into().map_err(|_| unexpected(value))?;
            parser.names.insert(name, term);
        }
        Self::new(&args, &parser.whole_list(outputs)?)
    }
}

struct Parser<'a> {
    rest: &'a str,
    names: HashMap<&'a str, Term>,
    /// Counted to bound the depth of recursion.
    calls: usize,
}

impl<'a> Parser<'a> {
    fn whole_list(&mut self, text: &'a str) -> Result<Vec<Term>, PrimitiveError> {
        self.rest = text;
        let terms = self.list()?;
        if self.rest.is_empty() { Ok(terms) } else { Err(unexpected(self.rest)) }
    }

    fn list(&mut self) -> Result<Vec<Term>, PrimitiveError> {
        let mut terms = vec![self.term()?];
        while self.eat(',') {
            terms.push(self.term()?);
        }
        Ok(terms)
    }

    fn term(&mut self) -> Result<Term, PrimitiveError> {
        let (word, rest) = self.rest.split_at(self.rest.find(['(', ',', ')']).unwrap_or(self.rest.len()));
        self.rest = rest;
        if self.eat('(') {
            self.calls += 1;
            if self.calls > Expr::MAX_NODES {
                return Err(too_long());
            }
            let operands = self.list()?;
            return self.eat(')').then(|| call(word, &operands)).flatten().ok_or_else(|| unexpected(word));
        }
        if let Some((value, dtype)) = word.split_once(':') {
            return Ok(Term::constant(dtype.parse()?, value.parse::<Scalar>()?));
        }
        let arg = || word.strip_prefix('a')?.parse().ok().map(Term::arg);
        self.names.get(word).cloned().or_else(arg).ok_or_else(|| unexpected(word))
    }

    fn eat(&mut self, expected: char) -> bool {
        self.rest.strip_prefix(expected).map(|rest| self.rest = rest).is_some()
    }
}

fn call(name: &str, operands: &[Term]) -> Option<Term> {
    match operands {
        [x] => match UnaryOp::ALL.iter().find(|op| op.name() == name) {
            Some(&op) => Some(x.unary(op)),
            None => name.parse().ok().map(|dtype| x.cast(dtype)),
        },
        [a, b] => BinaryOp::ALL.iter().find(|op| op.name() == name).map(|&op| a.binary(op, b)),
        [condition, a, b] if name == "select" => Some(condition.select(a, b)),
        _ => None,
    }
}

fn unexpected(text: &str) -> PrimitiveError {
    invalid("expression", format!("`{text}` is not understood; write it like `(f32) max(a0,0.0:f32)`"))
}

impl From<Expr> for String {
    fn from(expr: Expr) -> Self {
        expr.to_string()
    }
}

impl TryFrom<String> for Expr {
    type Error = PrimitiveError;

    fn try_from(text: String) -> Result<Self, PrimitiveError> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_print_and_parse_back() {
        let sum = Term::arg(0) + Term::arg(1).cast(DType::F32);
        let outputs = [sum.less(0.1).select(f64::NEG_INFINITY, &sum), 1.0 / sum.exp()];
        let expr = Expr::new(&[DType::F32, DType::U8], &outputs).unwrap();
        let text = "(f32,u8) t0=add(a0,f32(a1)); select(lt(t0,0.1:f32),-inf:f32,t0), div(1.0:f32,exp(t0))";
        assert_eq!(expr.to_string(), text);
        assert_eq!(text.parse(), Ok(expr));
    }

    #[test]
    fn malformed_expressions_are_errors() {
        let deep = format!("(f32) {}a0{}", "neg(".repeat(100_000), ")".repeat(100_000));
        for text in
            ["", "(f32)", "(f32) a1", "(f32) add(a0)", "(f32,i32) add(a0,a1)", "(i32) exp(a0)", "(f32) a0)", &deep]
        {
            assert!(text.parse::<Expr>().is_err(), "{text}");
        }
    }
}
