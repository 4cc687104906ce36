//! Going through a graph, and choosing how each op is written.

use std::collections::HashMap;

use poptorch_ir::{Dim, Graph, GraphError, Node, NodeId, NodeKind, Op, OpError, TensorId};
use poptorch_primitive::{Primitive, View};
use poptorch_tensor::{DType, Shape, Tensor, TensorType};

use super::rules::{self, Applied};
use super::writer::{Port, Wire, Writer};
use super::{control, primitives};
use crate::error::{ModelProblem, Result};

/// What is known of a tensor.
#[derive(Clone, Debug)]
pub(super) struct Value {
    pub(super) wire: Wire,
    /// Its type for the sample sizes. If it is open, only the element type and the number of axes hold for others.
    pub(super) ty: TensorType,
    pub(super) is_open: bool,
    /// Its value for the sample sizes, if that follows from constants and shapes.
    sample: Option<Tensor>,
    /// Whether it has that value for all sizes.
    is_constant: bool,
    /// The tensor that it is a broadcast of.
    narrow: Option<(Wire, Shape)>,
}

impl Value {
    pub(super) fn new(wire: Wire, ty: TensorType, is_open: bool) -> Self {
        Self { wire, ty, is_open, sample: None, is_constant: false, narrow: None }
    }

    fn of_constant(w: &Writer, value: &Tensor) -> Self {
        let unknown = Self::new(w.constant(value.clone()), value.ty().clone(), false);
        Self { sample: Some(value.clone()), is_constant: true, ..unknown }
    }

    pub(super) fn rank(&self) -> usize {
        self.ty.shape.rank()
    }

    pub(super) fn before_broadcast(&self) -> (Wire, &Shape) {
        self.narrow.as_ref().map_or((self.wire, &self.ty.shape), |(wire, shape)| (*wire, shape))
    }

    pub(super) fn constant(&self) -> Option<&Tensor> {
        self.sample.as_ref().filter(|_| self.is_constant)
    }

    pub(super) fn constant_ints(&self) -> Option<Vec<i64>> {
        let ints = self.constant()?.scalars();
        Some(ints.map(|value| i64::try_from(value.to_i128()).unwrap_or(i64::MAX)).collect())
    }

    pub(super) fn port(&self) -> Port {
        let dims = self.ty.shape.iter().map(|&size| if self.is_open { Dim::Any } else { size.into() });
        Port { wire: self.wire, dims: dims.collect() }
    }
}

/// Writes a graph that has an input for each of `operands`, and gives its outputs.
pub(super) fn inline(w: &Writer, graph: &Graph, operands: &[Value]) -> Result<Vec<Value>> {
    walk(w, graph, graph.inputs().map(|(input, _)| input).zip(operands.iter().cloned()).collect())
}

/// Writes what the outputs of `graph` need, and gives them. `values` holds its inputs, weights and buffers.
pub(super) fn walk(w: &Writer, graph: &Graph, mut values: HashMap<TensorId, Value>) -> Result<Vec<Value>> {
    if let Some((_, node)) = graph.nodes().find(|(_, node)| node.kind().name() == "host_call") {
        return Err(needs_user_code(node));
    }
    let is_needed = graph.ancestors(graph.outputs().map(|(_, output)| output));
    let outer_label = w.label.borrow().clone();
    for (id, node) in graph.nodes().filter(|(id, _)| is_needed[id.index()]) {
        let operands: Vec<_> = node.inputs().iter().map(|input| values[input].clone()).collect();
        w.label.replace(node.label().map(String::from).or_else(|| outer_label.clone()));
        let results = match node.kind() {
            _ if values.contains_key(&node.outputs()[0]) => continue,
            NodeKind::Constant(value) => vec![Value::of_constant(w, value)],
            // The random state, which nothing in the file reads: its runtime draws the numbers.
            NodeKind::State(state) => vec![Value::new(w.constant(state.value()?), state.ty.clone(), false)],
            NodeKind::Op(op) => write_op(w, graph, id, op, &operands)?,
            _ => write_primitive(w, graph, node, &operands)?,
        };
        for (&output, result) in node.outputs().iter().zip(results) {
            if let Some(name) = graph.name(output) {
                w.hints.borrow_mut().entry(result.wire).or_insert_with(|| name.into());
            }
            values.insert(output, result);
        }
    }
    w.label.replace(outer_label);
    Ok(graph.outputs().map(|(_, output)| values[&output].clone()).collect())
}

fn write_op(w: &Writer, graph: &Graph, id: NodeId, op: &Op, operands: &[Value]) -> Result<Vec<Value>> {
    let node = graph.node(id);
    if op.name() == "custom" {
        return Err(needs_user_code(node));
    }
    // The op in a form that holds for all sizes, if it has one, and for the sample sizes.
    let fixed = with_values(operands, |x| x.constant().cloned());
    let general = operands.iter().all(|x| !x.is_open).then(|| graph.isolate(id, &fixed).ok()).flatten();
    let sampled = match &general {
        Some(general) if operands.iter().all(|x| x.is_constant || x.sample.is_none()) => general.clone(),
        _ => sample(graph, id, operands)?,
    };
    if let Some(values) = general.as_ref().and_then(folded) {
        return Ok(values.iter().map(|value| Value::of_constant(w, value)).collect());
    }

    let types: Vec<_> = sampled.outputs().filter_map(|(_, output)| sampled.ty(output).cloned()).collect();
    let applied = Applied { w, op, operands, results: &types, sampled: &sampled };
    let direct = control::write(&applied, &graph.bodies(id, &fixed)?).transpose()?.or_else(|| rules::write(&applied));
    let through = |parts: &Graph, operands| inline(w, parts, operands).map(|it| it.iter().map(|x| x.wire).collect());
    let wires: Vec<_> = match (direct, &general) {
        (Some(wires), _) => wires,
        // The formula for one element serves every shape, as ONNX's ops broadcast too.
        _ if op.is_elementwise() => {
            let scalar = |x: &Value| Value::new(x.wire, TensorType::new(x.ty.dtype, []), false);
            let scalars: Vec<_> = operands.iter().map(scalar).collect();
            let formula = graph.isolate(id, &with_values(&scalars, |_| None))?.expand()?;
            inline(w, &formula, &scalars)?.iter().map(|result| result.wire).collect()
        }
        (_, Some(parts)) if Op::composite_names().any(|name| name == op.name()) => through(parts, operands)?,
        (_, Some(alone)) => through(&alone.expand()?, operands)?,
        _ if operands.iter().any(|x| x.is_open || (x.sample.is_some() && !x.is_constant)) => {
            return Err(ModelProblem::NeedsFixedShapes { op: title(node) });
        }
        _ => return Err(needs_data(title(node))),
    };
    let is_open = general.is_none() && op.name() != "shape";
    let results = wires.into_iter().zip(types).zip(sampled.outputs()).map(|((wire, ty), (_, output))| Value {
        sample: sampled.constant(output).cloned(),
        ..Value::new(w.cast(wire, ty.dtype), ty, is_open)
    });
    Ok(results.collect())
}

fn with_values(operands: &[Value], value: impl Fn(&Value) -> Option<Tensor>) -> Vec<(TensorType, Option<Tensor>)> {
    operands.iter().map(|x| (x.ty.clone(), value(x))).collect()
}

/// The op for the sample sizes. Where sizes depend on data, some is made up: ones, or a shape of -1 and ones.
fn sample(graph: &Graph, id: NodeId, operands: &[Value]) -> Result<Graph> {
    match graph.isolate(id, &with_values(operands, |x| x.sample.clone())) {
        Err(error) if error.needs_data() => {}
        Err(GraphError::Op { problem, .. }) if *problem == OpError::NotSpecialised => {
            return Err(ModelProblem::NeedsFixedShapes { op: title(graph.node(id)) });
        }
        outcome => return Ok(outcome?),
    }
    let made_up = |first: i64| {
        let ones = |x: &Value| {
            let values = (0..x.ty.shape.elements()).map(|at| if at == 0 { first } else { 1 }.into());
            Tensor::from_scalars(x.ty.clone(), values).ok()
        };
        graph.isolate(id, &with_values(operands, |x| x.sample.clone().or_else(|| ones(x)))).ok()
    };
    made_up(1).or_else(|| made_up(-1)).ok_or_else(|| needs_data(title(graph.node(id))))
}

/// The outputs' values, if each is a constant or has no elements.
fn folded(graph: &Graph) -> Option<Vec<Tensor>> {
    let empty = |output| Tensor::zeros(graph.ty(output).filter(|ty| ty.shape.elements() == 0)?.clone()).ok();
    graph.outputs().map(|(_, output)| graph.constant(output).cloned().or_else(|| empty(output))).collect()
}

fn write_primitive(w: &Writer, graph: &Graph, node: &Node, operands: &[Value]) -> Result<Vec<Value>> {
    let types: Vec<_> = node.outputs().iter().filter_map(|&output| graph.ty(output).cloned()).collect();
    let wires = match node.primitive() {
        Some(Primitive::Call(call)) => control::call(w, graph, call, operands).transpose()?,
        _ if types.iter().all(|ty| ty.shape.elements() == 0) => {
            types.iter().map(|ty| Some(w.constant(Tensor::zeros(ty.clone()).ok()?))).collect()
        }
        primitive => primitive.and_then(|primitive| primitives::write(w, primitive, operands, &types)),
    };
    let reason = "the opset has nothing to build it from; compute it outside the graph";
    let wires = wires.ok_or_else(|| ModelProblem::Inexpressible { op: title(node), reason })?;
    let is_broadcast = matches!(node.primitive(), Some(Primitive::View(View::Broadcast(_))));
    let narrow = is_broadcast.then(|| operands[0].before_broadcast()).map(|(wire, shape)| (wire, shape.clone()));
    let value =
        |(wire, ty): (_, TensorType)| Value { narrow: narrow.clone(), ..Value::new(w.cast(wire, ty.dtype), ty, false) };
    Ok(wires.into_iter().zip(types).map(value).collect())
}

fn needs_user_code(node: &Node) -> ModelProblem {
    ModelProblem::Inexpressible { op: title(node), reason: "a file cannot hold its code; export a graph without it" }
}

pub(super) fn needs_data(op: String) -> ModelProblem {
    ModelProblem::Inexpressible { op, reason: "its sizes depend on data; make the operands that shape it constants" }
}

/// What messages call the node.
fn title(node: &Node) -> String {
    let settings = if let NodeKind::Op(op) = node.kind() { op.settings().parse().ok() } else { None };
    let settings: serde_json::Value = settings.unwrap_or_default();
    let own_names = [&settings["name"], &settings["function"], &settings["op"]["name"]];
    let name = match node.primitive() {
        Some(Primitive::Call(call)) => &call.name,
        _ => own_names.into_iter().find_map(serde_json::Value::as_str).unwrap_or(node.kind().name()),
    };
    node.provenance().map_or_else(|| format!("op {name}"), |place| format!("op {name} at `{place}`"))
}

/// `x` as the vector of `i64` that ONNX wants for a shape or for axes; nothing if it is empty.
pub(super) fn list(w: &Writer, x: &Value) -> Option<Wire> {
    match x.constant_ints() {
        _ if !x.is_open && x.ty.shape.elements() == 0 => None,
        Some(values) => Some(w.ints(values)),
        None if x.rank() == 1 => Some(w.cast(x.wire, DType::I64)),
        None => Some(w.op("Reshape", &[w.cast(x.wire, DType::I64), w.ints([-1])])),
    }
}
