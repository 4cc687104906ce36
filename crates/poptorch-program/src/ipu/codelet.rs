//! Vertices of the user's own, whose fields are known by name.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use poptorch_primitive::{CallError, Function};
use poptorch_tensor::{Element, TensorView, TensorViewMut};

use super::{TileError, Vertex};
use crate::Operand;

type Body = dyn Fn(&mut Fields) -> Result<(), CallError> + Send + Sync;

/// The code of a kind of vertex. [`connect`](Self::connect) makes one vertex of it.
///
/// ```
/// use poptorch_program::ipu::Codelet;
///
/// let add_up = Codelet::new("add_up", |fields| {
///     let total = fields.output::<f32>("total")?;
///     total[0] = fields.input_list::<f32>("parts")?.into_iter().flatten().sum();
///     Ok(())
/// });
/// ```
#[derive(Clone)]
pub struct Codelet {
    name: String,
    body: Arc<Body>,
}

/// An operand, or a list of them, under the name by which a [`Codelet`] asks for it.
#[derive(Clone, Debug)]
pub struct Field {
    name: String,
    inputs: Option<Vec<Operand>>,
    outputs: Option<Vec<Operand>>,
}

/// What a running vertex has been connected to. Each tensor is row-major, and of its variable's element type.
#[derive(Debug)]
pub struct Fields<'a, 'b> {
    names: &'a Names,
    inputs: &'a [TensorView<'a>],
    /// Each is handed out once, so that a vertex can hold several at a time.
    outputs: Vec<Option<&'a mut TensorViewMut<'b>>>,
}

/// Which of a vertex's tensors belong to each field.
#[derive(Debug, Default)]
struct Names {
    inputs: Vec<(String, Range<usize>)>,
    outputs: Vec<(String, Range<usize>)>,
    /// The input with whose value each in-out tensor starts, and that output.
    carried: Vec<(usize, usize)>,
}

impl Codelet {
    /// Code that runs `body`. An error from it stops the program.
    pub fn new(
        name: impl Into<String>,
        body: impl Fn(&mut Fields) -> Result<(), CallError> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), body: Arc::new(body) }
    }

    /// A vertex of this code on `tile`. It is estimated at one cycle, until [`Vertex::with_cycles`] says otherwise.
    pub fn connect(&self, tile: usize, fields: impl IntoIterator<Item = Field>) -> Result<Vertex, TileError> {
        let (mut names, mut inputs, mut outputs) = (Names::default(), Vec::new(), Vec::new());
        for field in fields {
            if names.inputs.iter().chain(&names.outputs).any(|(known, _)| *known == field.name) {
                return Err(TileError::Field { vertex: self.name.clone(), field: field.name });
            }
            let add = |operands: Option<Vec<_>>, all: &mut Vec<_>, names: &mut Vec<_>| {
                let start = all.len();
                all.extend(operands?.into_iter().map(|operand: Operand| (field.name.clone(), operand)));
                names.push((field.name.clone(), start..all.len()));
                Some(start..all.len())
            };
            let read = add(field.inputs, &mut inputs, &mut names.inputs);
            let written = add(field.outputs, &mut outputs, &mut names.outputs);
            names.carried.extend(read.unwrap_or_default().zip(written.unwrap_or_default()));
        }
        let body = Arc::clone(&self.body);
        let function = Function::new(move |inputs, outputs| {
            for &(input, output) in &names.carried {
                outputs[output].bytes_mut().copy_from_slice(inputs[input].bytes());
            }
            body(&mut Fields { names: &names, inputs, outputs: outputs.iter_mut().map(Some).collect() })
        });
        Ok(Vertex { inputs, outputs, ..Vertex::new(&self.name, function, tile) })
    }
}

impl fmt::Debug for Codelet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Codelet").field(&self.name).finish()
    }
}

impl Field {
    /// A tensor that the vertex reads.
    pub fn input(name: impl Into<String>, operand: Operand) -> Self {
        Self::input_list(name, [operand])
    }

    /// A tensor that the vertex must fill.
    pub fn output(name: impl Into<String>, operand: Operand) -> Self {
        Self::output_list(name, [operand])
    }

    /// An output that starts with its present value. It is exchanged and buffered as an input and as an output.
    pub fn in_out(name: impl Into<String>, operand: Operand) -> Self {
        Self::in_out_list(name, [operand])
    }

    /// Any number of [inputs](Self::input).
    pub fn input_list(name: impl Into<String>, operands: impl IntoIterator<Item = Operand>) -> Self {
        Self { name: name.into(), inputs: Some(operands.into_iter().collect()), outputs: None }
    }

    /// Any number of [outputs](Self::output).
    pub fn output_list(name: impl Into<String>, operands: impl IntoIterator<Item = Operand>) -> Self {
        Self { name: name.into(), inputs: None, outputs: Some(operands.into_iter().collect()) }
    }

    /// Any number of [in-outs](Self::in_out).
    pub fn in_out_list(name: impl Into<String>, operands: impl IntoIterator<Item = Operand>) -> Self {
        let field = Self::input_list(name, operands);
        Self { outputs: field.inputs.clone(), ..field }
    }
}

impl<'a, 'b> Fields<'a, 'b> {
    /// The elements of an input.
    pub fn input<T: Element>(&self, name: &str) -> Result<&'a [T], CallError> {
        only(name, self.input_list(name)?)
    }

    /// The elements of each tensor in a list of inputs.
    pub fn input_list<T: Element>(&self, name: &str) -> Result<Vec<&'a [T]>, CallError> {
        self.input_tensors(name)?.iter().map(|tensor| tensor.values().map_err(|error| of_field(name, error))).collect()
    }

    /// The one or more tensors of an input, for their shapes or their bytes.
    pub fn input_tensors(&self, name: &str) -> Result<&'a [TensorView<'a>], CallError> {
        Ok(&self.inputs[find(&self.names.inputs, "input", name)?])
    }

    /// The elements of an output or an in-out. Each field can be asked for once.
    pub fn output<T: Element>(&mut self, name: &str) -> Result<&'a mut [T], CallError> {
        only(name, self.output_list(name)?)
    }

    /// The elements of each tensor in a list of outputs or in-outs.
    pub fn output_list<T: Element>(&mut self, name: &str) -> Result<Vec<&'a mut [T]>, CallError> {
        let tensors = self.output_tensors(name)?.into_iter();
        tensors.map(|tensor| tensor.values_mut().map_err(|error| of_field(name, error))).collect()
    }

    /// The one or more tensors of an output or an in-out, for their shapes or their bytes.
    pub fn output_tensors(&mut self, name: &str) -> Result<Vec<&'a mut TensorViewMut<'b>>, CallError> {
        let tensors = self.outputs[find(&self.names.outputs, "output", name)?].iter_mut().map(Option::take);
        tensors.collect::<Option<_>>().ok_or_else(|| of_field(name, "it was asked for twice; keep the first answer"))
    }
}

fn find(fields: &[(String, Range<usize>)], kind: &str, name: &str) -> Result<Range<usize>, CallError> {
    fields.iter().find(|(known, _)| known == name).map(|(_, tensors)| tensors.clone()).ok_or_else(|| {
        let known: Vec<_> = fields.iter().map(|(known, _)| known).collect();
        format!("it has no {kind} `{name}`; connect one, or ask for one of {known:?}").into()
    })
}

fn only<T>(name: &str, list: Vec<T>) -> Result<T, CallError> {
    let one = <[T; 1]>::try_from(list).map(|[one]| one);
    one.map_err(|list| of_field(name, format!("it holds {} tensors; ask for it as a list", list.len())))
}

fn of_field(name: &str, problem: impl fmt::Display) -> CallError {
    format!("field `{name}`: {problem}").into()
}
