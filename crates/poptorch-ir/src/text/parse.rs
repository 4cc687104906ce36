use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use poptorch_tensor::{DType, Scalar, Tensor, TensorType};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{PRIMITIVE_PREFIX, is_word_character};
use crate::{Builder, Dim, Graph, GraphError, NodeKind, Op, OpError, Role, State, TensorId};

type Parsed<T> = Result<T, Box<dyn std::error::Error>>;

impl FromStr for Graph {
    type Err = GraphError;

    fn from_str(text: &str) -> Result<Self, GraphError> {
        Self::from_outline(text, &[])
    }
}

impl Graph {
    /// Reads the text of an [`outline`](Self::outline), with the bytes of its tensors.
    pub fn from_outline(text: &str, values: &[&[u8]]) -> Result<Self, GraphError> {
        let mut parser = Parser { builder: Builder::verbatim(), tensors: HashMap::new(), rest: "", values };
        for (line, text) in (1..).zip(text.lines().map(str::trim)).filter(|(_, text)| !text.is_empty()) {
            parser.rest = text;
            parser.line().map_err(|problem| GraphError::Parse { line, problem: problem.to_string() })?;
        }
        Ok(parser.builder.finish())
    }
}

/// Bare digits number a tensor or fix a dimension; anything else is a name.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Word {
    Number(usize),
    Name(String),
}

impl Word {
    fn text(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Name(name) => name.clone(),
        }
    }
}

struct Parser<'a> {
    builder: Builder,
    tensors: HashMap<Word, TensorId>,
    rest: &'a str,
    /// What each `*` still to come stands for.
    values: &'a [&'a [u8]],
}

impl<'a> Parser<'a> {
    fn line(&mut self) -> Parsed<()> {
        if self.rest.starts_with('%') {
            self.node()?;
        } else {
            match self.bare()? {
                "output" => {
                    let (name, tensor) = (self.word()?.text(), self.tensor()?);
                    self.builder.output(&name, tensor)?;
                }
                "loss" => {
                    let loss = self.tensor()?;
                    self.builder.set_loss(loss)?;
                }
                "update" => {
                    let (state, value) = (self.tensor()?, self.tensor()?);
                    self.builder.update(state, value)?;
                }
                other => {
                    return Err(format!("a line starts with `%`, `output`, `loss` or `update`, not `{other}`").into());
                }
            }
        }
        if self.rest.is_empty() { Ok(()) } else { Err(self.expected("the end of the line")) }
    }

    fn node(&mut self) -> Parsed<()> {
        let mut names = Vec::new();
        while self.eat('%') {
            names.push(self.word()?);
        }
        self.expect('=')?;
        let (kind, name) = (self.bare()?, names[0].text());
        let outputs = if kind == "input" {
            let (dtype, dims) = self.declared_type()?;
            vec![self.builder.input(&name, dtype, dims)?]
        } else if kind == "constant" {
            let (_, value) = self.typed_values()?;
            vec![self.builder.constant(value.ok_or("a constant needs its values, as in `= [1.0,2.0]`")?)]
        } else if let Some(role) = Role::ALL.into_iter().find(|role| role.name() == kind) {
            let (ty, initial) = self.typed_values()?;
            vec![self.builder.state(State { name, role, ty, initial })?]
        } else {
            self.application(kind)?
        };
        if outputs.len() != names.len() {
            return Err(format!("`{kind}` has {} outputs but {} are named", outputs.len(), names.len()).into());
        }
        for (name, output) in names.into_iter().zip(outputs) {
            if let Word::Name(name) = &name {
                self.builder.suggest_name(output, name);
            }
            if self.tensors.insert(name.clone(), output).is_some() {
                return Err(format!("`%{}` is defined twice", name.text()).into());
            }
        }
        Ok(())
    }

    fn application(&mut self, kind: &str) -> Parsed<Vec<TensorId>> {
        let (mut inputs, mut attributes) = (Vec::new(), Map::new());
        while self.rest.starts_with('%') {
            inputs.push(self.tensor()?);
        }
        while self.rest.starts_with(is_word_character) {
            let key = self.bare()?;
            self.expect('=')?;
            attributes.insert(key.into(), self.json()?);
        }
        let label = self.eat('@').then(|| self.word()).transpose()?;
        self.builder.origin = self.eat('#').then(|| self.json().map(Arc::new)).transpose()?;
        self.builder.set_label(label.map(|label| label.text()).as_deref());
        let described = |name: &str| Value::Object(Map::from_iter([(name.into(), attributes.into())]));
        let outputs = match kind.strip_prefix(PRIMITIVE_PREFIX) {
            Some(name) => self.builder.primitive(serde_json::from_value(described(name))?, &inputs)?,
            None if Op::names().all(|name| name != kind) => return Err(format!("there is no op `{kind}`").into()),
            None => {
                let wrong =
                    |_| format!("these are not the attributes of `{kind}`; print a graph that uses it to see them");
                let op = Op(serde_json::from_value(described(kind)).map_err(wrong)?);
                match self.builder.apply_many(op.clone(), &inputs) {
                    Err(GraphError::Op { problem, .. }) if matches!(*problem, OpError::Unregistered { .. }) => {
                        return self.unchecked(op, &inputs);
                    }
                    outputs => outputs?.to_vec(),
                }
            }
        };
        if self.eat(':') {
            for &output in &outputs {
                let stated = self.fixed_type()?;
                if self.builder.graph().ty(output) != Some(&stated) {
                    return Err(
                        format!("`{kind}` gives {}, not {stated}", self.builder.graph().describe(output)).into()
                    );
                }
            }
        }
        Ok(outputs)
    }

    /// Text comes without a registry, so the types that it states for a custom op stand until it is specialised.
    fn unchecked(&mut self, op: Op, inputs: &[TensorId]) -> Parsed<Vec<TensorId>> {
        let are_stated = self.eat(':');
        let types = (0..op.rules().output_count()).map(|_| are_stated.then(|| self.fixed_type()).transpose());
        let types = types.collect::<Parsed<Vec<_>>>()?;
        types.iter().flatten().try_for_each(|ty| ty.bytes().map(drop))?;
        Ok(self.builder.graph.push(NodeKind::Op(op), inputs, types, self.builder.origin.clone()).to_vec())
    }

    fn typed_values(&mut self) -> Parsed<(TensorType, Option<Tensor>)> {
        let ty = self.fixed_type()?;
        if !self.eat('=') {
            return Ok((ty, None));
        }
        if self.eat('*') {
            let bytes = self.values.split_off_first().ok_or("no values were given for `*`")?;
            return Ok((ty.clone(), Some(Tensor::from_bytes(ty, bytes)?)));
        }
        let values = self.list(|parser| Ok(parser.bare()?.parse::<Scalar>()?))?;
        Ok((ty.clone(), Some(Tensor::from_scalars(ty, values.into_iter())?)))
    }

    fn fixed_type(&mut self) -> Parsed<TensorType> {
        let (dtype, dims) = self.declared_type()?;
        let shape: Option<Vec<_>> = dims.iter().map(Dim::size).collect();
        Ok(TensorType::new(dtype, shape.ok_or("only an input can have open dimensions")?))
    }

    fn declared_type(&mut self) -> Parsed<(DType, Vec<Dim>)> {
        let dtype = self.bare()?.parse()?;
        let dims = self.list(|parser| match parser.eat('?') {
            true => Ok(Dim::Any),
            false if parser.eat('*') => Ok(Dim::Rest),
            false => parser.word().map(|word| match word {
                Word::Number(size) => Dim::Fixed(size),
                Word::Name(name) => Dim::Open(name),
            }),
        })?;
        Ok((dtype, dims))
    }

    fn list<T>(&mut self, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        self.expect('[')?;
        let mut items = Vec::new();
        while !self.eat(']') {
            if !items.is_empty() {
                self.expect(',')?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn tensor(&mut self) -> Parsed<TensorId> {
        self.expect('%')?;
        let name = self.word()?;
        Ok(*self.tensors.get(&name).ok_or_else(|| format!("`%{}` is used before it is defined", name.text()))?)
    }

    fn word(&mut self) -> Parsed<Word> {
        if self.rest.starts_with('"') {
            return Ok(Word::Name(self.json()?));
        }
        let text = self.bare()?;
        Ok(if text.bytes().all(|byte| byte.is_ascii_digit()) {
            Word::Number(text.parse()?)
        } else {
            Word::Name(text.into())
        })
    }

    fn bare(&mut self) -> Parsed<&'a str> {
        match self.rest.find(|character| !is_word_character(character)).unwrap_or(self.rest.len()) {
            0 => Err(self.expected("a word")),
            length => Ok(self.advance(length)),
        }
    }

    fn json<T: DeserializeOwned>(&mut self) -> Parsed<T> {
        let mut stream = serde_json::Deserializer::from_str(self.rest).into_iter();
        let value = stream.next().ok_or_else(|| self.expected("a value"))??;
        self.advance(stream.byte_offset());
        Ok(value)
    }

    fn expect(&mut self, symbol: char) -> Parsed<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&format!("`{symbol}`"))) }
    }

    fn eat(&mut self, symbol: char) -> bool {
        self.rest.starts_with(symbol).then(|| self.advance(symbol.len_utf8())).is_some()
    }

    fn advance(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest.trim_start();
        taken
    }

    fn expected(&self, what: &str) -> Box<dyn std::error::Error> {
        format!("expected {what} at `{}`", self.rest.chars().take(30).collect::<String>()).into()
    }
}
