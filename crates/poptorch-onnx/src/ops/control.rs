//! Branches and loops.

use poptorch_ir::{Builder, Composer, Graph, GraphError, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::{Outputs, Table, sequence};
use crate::error::Result;
use crate::import::Form;
use crate::later::Late;
use crate::node::Node;
use crate::proto::{GraphProto, ValueInfoProto};
use crate::tensor::element_type;

pub(super) const OPS: Table = &[("If", 1, branch), ("Loop", 1, repeat), ("Scan", 8, scan)];

pub(super) fn required_graph<'a>(n: &mut Node<'_, 'a>, name: &'static str) -> Result<&'a GraphProto> {
    let graph = n.subgraph(name)?;
    n.given(name, graph)
}

fn branch(n: &mut Node) -> Outputs {
    let ([condition], graphs) = (n.operands()?, [required_graph(n, "then_branch")?, required_graph(n, "else_branch")?]);
    let captures = n.captures(&graphs)?;
    let [then, otherwise] = graphs.map(|graph| n.body(&[], &captures, |inner, _| inner.subgraph(graph, &[])));
    let (then, otherwise, count) = (then?, otherwise?, captures.values.len());
    if [&then, &otherwise].iter().any(|body| body.forms.len() != n.proto.output.len()) {
        return Err(n.invalid("must have as many outputs as each of its branches"));
    }
    let forms: Vec<_> = then.forms.iter().zip(&otherwise.forms).map(|(&a, &b)| a.max(b)).collect();
    let operands = n.with_random_state([&[condition], &captures.values[..]].concat(), &[&then, &otherwise])?;
    let outputs = n.later_on_all(&operands, forms.len(), move |g, x| {
        g.branch(x[0], &then.graph, &otherwise.graph, &x[1..=count])
    })?;
    Ok(n.importer.with_forms(outputs, forms))
}

fn repeat(n: &mut Node) -> Outputs {
    let (limit, condition, graph) = (n.optional(0), n.optional(1), required_graph(n, "body")?);
    let initial = (2..n.proto.input.len()).map(|at| n.required(at)).collect::<Result<Vec<_>>>()?;
    let (carried, captures) = (initial.len(), n.captures(&[graph])?);
    if graph.output.len() <= carried {
        return Err(n.invalid("has a body that does not give its condition and each value that it carries"));
    }
    let is_counted = limit.is_some() && condition.is_none();
    let forms: Vec<_> = [Form::Tensor].into_iter().chain(initial.iter().map(|&x| n.importer.form(x))).collect();
    let body = n.body(&forms, &captures, |inner, arguments| {
        let yes = truth(&mut inner.builder);
        let mut arguments = [&[arguments[0], yes], &arguments[1..]].concat();
        // The specification has scalars here, but some exporters declare vectors of one element.
        for (argument, declared) in arguments.iter_mut().zip(&graph.input).take(2) {
            let shape = declared.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref()?.shape.as_ref());
            if shape.is_some_and(|shape| shape.dim.len() == 1) {
                *argument = inner.builder.reshape(*argument, [1])?;
            }
        }
        let mut outputs = inner.subgraph(graph, &arguments)?;
        if is_counted {
            outputs[0] = yes;
        }
        Ok(outputs)
    })?;
    if body.forms[1 + carried..].iter().any(|&form| form != Form::Tensor) {
        return Err(n.invalid("has a scan output that is no tensor"));
    }
    let limit = limit.unwrap_or_else(|| n.constant(Tensor::scalar(DType::I64, i64::MAX)));
    let (condition, forms) = (condition.unwrap_or_else(|| truth(n)), body.forms[1..].to_vec());
    let operands = [&[limit, condition], &initial[..], &captures.values].concat();
    let (end, operands) = (operands.len(), n.with_random_state(operands, &[&body])?);
    let empties: Vec<_> = graph.output[1 + carried..].iter().map(|output| empty_stack(output)).collect();
    let outputs = n.later_on_all(&operands, forms.len(), move |g, x| {
        let limit = sequence::single(g, "number of trips", x[0])?.max(0).unsigned_abs();
        let mut results = g.iterate(&body.graph, limit, x[1], &x[2..2 + carried], &x[2 + carried..end])?;
        for (stack, empty) in results[carried..].iter_mut().zip(&empties) {
            if let Some((dtype, sizes)) = empty.as_ref().filter(|_| *g.dims(*stack) == [0]) {
                *stack = g.zeros(*dtype, &sizes[..])?;
            }
        }
        Ok(results)
    })?;
    Ok(n.importer.with_forms(outputs, forms))
}

/// What a loop with no trips stacks, going by the type that its body declares for one `part`.
fn empty_stack(part: &ValueInfoProto) -> Option<(DType, Vec<i64>)> {
    let ty = part.ty.as_ref()?.tensor_type.as_ref()?;
    let sizes = ty.shape.iter().flat_map(|shape| &shape.dim).map(|dim| dim.dim_value().max(0));
    Some((element_type(ty.elem_type().into(), "").ok()?, [0].into_iter().chain(sizes).collect()))
}

/// How a Scan goes through one of its inputs or outputs.
#[derive(Clone, Copy)]
struct Way {
    axis: i64,
    is_reversed: bool,
}

/// A Scan whose body takes the trip's number, the states, the whole inputs with their scanned axes first, and captures.
struct Scan {
    body: Graph,
    states: usize,
    inputs: Vec<Way>,
    outputs: Vec<Way>,
}

fn scan(n: &mut Node) -> Outputs {
    let (is_batched, graph) = (n.opset < 9, required_graph(n, "body")?);
    let lengths = if is_batched { n.optional(0) } else { None };
    let given = (usize::from(is_batched)..n.proto.input.len()).map(|at| n.required(at)).collect::<Result<Vec<_>>>()?;
    let scanned = n.int("num_scan_inputs")?.and_then(|count| usize::try_from(count).ok());
    let states = scanned.filter(|&count| count > 0).and_then(|count| given.len().checked_sub(count));
    let Some(states) = states.filter(|&states| states <= graph.output.len()) else {
        return Err(n.invalid("has a `num_scan_inputs` that does not fit its inputs and its body"));
    };
    let (scanned, stacked) = (given.len() - states, graph.output.len() - states);
    let (inputs, outputs) = match is_batched {
        true => (ways(n, scanned, None, Some("directions"))?, ways(n, stacked, None, None)?),
        false => (
            ways(n, scanned, Some("scan_input_axes"), Some("scan_input_directions"))?,
            ways(n, stacked, Some("scan_output_axes"), Some("scan_output_directions"))?,
        ),
    };
    let captures = n.captures(&[graph])?;
    let body = n.body(&vec![Form::Tensor; 1 + given.len()], &captures, |inner, x| {
        let mut arguments = x[1..].to_vec();
        for whole in &mut arguments[states..] {
            *whole = inner.builder.gather(*whole, x[0], 0)?;
        }
        Ok([vec![truth(&mut inner.builder)], inner.subgraph(graph, &arguments)?].concat())
    })?;
    if body.forms.iter().any(|&form| form != Form::Tensor) {
        return Err(n.invalid("has a body that gives what is no tensor"));
    }
    let operands = [given, captures.values].concat();
    let (end, operands) = (operands.len(), operands.into_iter().chain(lengths).collect());
    let operands = n.with_random_state(operands, &[&body])?;
    let scan = Scan { body: body.graph, states, inputs, outputs };
    n.later_on_all(&operands, graph.output.len(), move |g, x| match is_batched {
        true => scan.each_row(g, &x[..end], lengths.map(|_| x[end])),
        false => scan.run(g, &x[..end]),
    })
}

fn ways(n: &mut Node, count: usize, axes: Option<&'static str>, directions: Option<&'static str>) -> Result<Vec<Way>> {
    let mut list = |name: Option<&'static str>| match name.map(|name| n.ints(name)).transpose()?.flatten() {
        None | Some([]) => Ok(vec![0; count]),
        Some(values) if values.len() == count => Ok(values.to_vec()),
        Some(_) => Err(n.invalid(format!("needs {count} numbers in `{}`", name.unwrap_or_default()))),
    };
    let (axes, directions) = (list(axes)?, list(directions)?);
    if let Some(direction) = directions.iter().find(|direction| !matches!(direction, 0 | 1)) {
        n.refuse(format!("the direction {direction}"));
    }
    Ok(axes.into_iter().zip(directions).map(|(axis, direction)| Way { axis, is_reversed: direction == 1 }).collect())
}

impl Scan {
    fn run(&self, g: &mut Composer, operands: &[TensorId]) -> Late {
        let (initial, mut captures) = (&operands[..self.states], operands[self.states..].to_vec());
        for (x, way) in captures.iter_mut().zip(&self.inputs) {
            let axis = g.axis(*x, way.axis)?;
            *x = move_axis(g, *x, axis, 0)?;
            *x = way.turn(g, *x)?;
        }
        let lengths: Vec<_> = captures[..self.inputs.len()].iter().map(|&x| g.dims(x)[0]).collect();
        if lengths.iter().any(|&length| length != lengths[0]) {
            return Err(g.refuse(format!("its inputs have the lengths {lengths:?}, which must be equal")));
        }
        let yes = truth(g);
        let mut results = g.iterate(&self.body, lengths[0] as u64, yes, initial, &captures)?;
        for (y, way) in results[self.states..].iter_mut().zip(&self.outputs) {
            let (axis, turned) = (g.axis(*y, way.axis)?, way.turn(g, *y)?);
            *y = move_axis(g, turned, 0, axis)?;
        }
        Ok(results)
    }

    /// Opset 8 scans each row of a batch by itself, as far as its length, and pads what it stacks.
    fn each_row(&self, g: &mut Composer, operands: &[TensorId], lengths: Option<TensorId>) -> Late {
        let (given, dims) = (self.states + self.inputs.len(), g.dims(operands[self.states]));
        let [rows @ (1..), longest, ..] = dims[..] else {
            return Err(g.refuse(format!("a scanned input needs rows and a sequence axis, but has shape {dims}")));
        };
        g.check_unrolled(rows, "rows")?;
        let lengths =
            lengths.map_or_else(|| Ok(vec![longest as i64; rows]), |x| g.known_ints("sequence lengths", x))?;
        let has_rows = operands[..given].iter().all(|&x| g.dims(x).first() == Some(&rows));
        if !has_rows || lengths.len() != rows || lengths.iter().any(|length| !(0..=longest as i64).contains(length)) {
            return Err(g.refuse(format!("each input needs {rows} rows, and each row a length from 0 to {longest}")));
        }
        let mut results = vec![Vec::new(); self.states + self.outputs.len()];
        for (row, length) in (0_i64..).zip(lengths) {
            let (row, mut own) = (g.constant(Tensor::scalar(DType::I64, row)), operands.to_vec());
            for (at, x) in own[..given].iter_mut().enumerate() {
                let whole = g.gather(*x, row, 0)?;
                *x = if at < self.states { whole } else { g.slice(whole, [0], [length], [0], [1])? };
            }
            for (at, mut y) in self.run(g, &own)?.into_iter().enumerate() {
                if at >= self.states {
                    let mut amounts = vec![0; 2 * g.dims(y).rank()];
                    amounts[g.dims(y).rank()] = longest as i64 - length;
                    y = g.pad(y, &amounts[..])?;
                }
                results[at].push(g.unsqueeze(y, [0])?);
            }
        }
        results.iter().map(|rows| g.concat(rows, 0)).collect()
    }
}

impl Way {
    fn turn(self, g: &mut Composer, x: TensorId) -> Result<TensorId, GraphError> {
        if self.is_reversed { g.flip(x, 0) } else { Ok(x) }
    }
}

fn move_axis(g: &mut Composer, x: TensorId, from: usize, to: usize) -> Result<TensorId, GraphError> {
    let mut order: Vec<_> = (0..g.dims(x).rank() as i64).filter(|&axis| axis != from as i64).collect();
    order.insert(to, from as i64);
    if from == to { Ok(x) } else { g.transpose(x, &order) }
}

fn truth(g: &mut Builder) -> TensorId {
    g.constant(Tensor::scalar(DType::Bool, true))
}
