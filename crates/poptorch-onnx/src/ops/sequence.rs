//! Sequences and optionals, which exist only until the graph is specialised.

use poptorch_ir::{Composer, GraphError, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::control::required_graph;
use super::{Outputs, Table};
use crate::error::Result;
use crate::import::Form;
use crate::node::Node;
use crate::proto::AttributeKind;

pub(super) const OPS: Table = &[
    ("ConcatFromSequence", 11, concat),
    ("Optional", 15, optional),
    ("OptionalGetElement", 15, get_element),
    ("OptionalHasElement", 15, has_element),
    ("SequenceAt", 11, at),
    ("SequenceConstruct", 11, construct),
    ("SequenceEmpty", 11, empty),
    ("SequenceErase", 11, erase),
    ("SequenceInsert", 11, insert),
    ("SequenceLength", 11, length),
    ("SequenceMap", 17, map),
    ("SplitToSequence", 11, split),
];

/// Whether input number `at` of `op` may be a sequence or an optional.
pub(crate) fn takes_any_form(op: &str, at: usize) -> bool {
    match op {
        "Loop" => at >= 2,
        "SequenceMap" => true,
        "SequenceConstruct" | "SplitToSequence" => false,
        _ => at == 0 && (op == "Identity" || OPS.iter().any(|(name, ..)| *name == op)),
    }
}

fn empty(n: &mut Node) -> Outputs {
    // Nothing can read the element type of a sequence that has no elements.
    n.int("dtype")?;
    let made = n.later([], [], 1, |g, [], []| Ok(vec![g.list(&[])?]));
    sequences(n, made)
}

fn construct(n: &mut Node) -> Outputs {
    let items = n.all_operands()?;
    let made = n.later_on_all(&items, 1, |g, items| Ok(vec![g.list(items)?]));
    sequences(n, made)
}

fn at(n: &mut Node) -> Outputs {
    let operands = n.operands()?;
    n.later(operands, [], 1, |g, [sequence, at], []| {
        let items = items(g, sequence)?;
        Ok(vec![items[position(g, Some(at), items.len(), items.len())?]])
    })
}

fn insert(n: &mut Node) -> Outputs {
    let (operands, at) = (n.operands()?, n.optional(2));
    let made = n.later(operands, [at], 1, |g, [sequence, item], [at]| {
        let mut items = items(g, sequence)?;
        if let Some(&first) = items.first().filter(|&&first| g.dtype(first) != g.dtype(item)) {
            return Err(g.refuse(format!("the sequence holds {}, not {}", g.dtype(first), g.dtype(item))));
        }
        items.insert(position(g, at, items.len(), items.len() + 1)?, item);
        Ok(vec![g.list(&items)?])
    });
    sequences(n, made)
}

fn erase(n: &mut Node) -> Outputs {
    let (operands, at) = (n.operands()?, n.optional(1));
    let made = n.later(operands, [at], 1, |g, [sequence], [at]| {
        let mut items = items(g, sequence)?;
        items.remove(position(g, at, items.len(), items.len())?);
        Ok(vec![g.list(&items)?])
    });
    sequences(n, made)
}

fn length(n: &mut Node) -> Outputs {
    let operands = n.operands()?;
    n.later(operands, [], 1, |g, [sequence], []| {
        let count = items(g, sequence)?.len() as i64;
        Ok(vec![g.constant(Tensor::scalar(DType::I64, count))])
    })
}

fn concat(n: &mut Node) -> Outputs {
    let (operands, axis, stacks) = (n.operands()?, n.int("axis")?, n.flag("new_axis")?);
    let axis = n.given("axis", axis)?;
    n.later(operands, [], 1, move |g, [sequence], []| {
        let items = items(g, sequence)?;
        if items.is_empty() {
            return Err(g.refuse("the sequence is empty, so the result has no shape"));
        }
        let parts = items.into_iter().map(|item| if stacks { g.unsqueeze(item, [axis]) } else { Ok(item) });
        let parts = parts.collect::<Result<Vec<_>, _>>()?;
        Ok(vec![g.concat(&parts, axis)?])
    })
}

fn split(n: &mut Node) -> Outputs {
    let (operands, given, axis) = (n.operands()?, n.optional(1), n.int("axis")?.unwrap_or(0));
    let drops_axis = !n.flag_or_true("keepdims")? && given.is_none();
    let made = n.later(operands, [given], 1, move |g, [whole], [given]| {
        let length = g.dims(whole)[g.axis(whole, axis)?] as i64;
        let mut sizes = given.map_or_else(|| Ok(vec![1]), |given| g.known_ints("sizes", given))?;
        if let ([size @ (1..)], true) = (&sizes[..], given.is_none_or(|given| g.dims(given).rank() == 0)) {
            let starts = (0..length).step_by(usize::try_from(*size).unwrap_or(usize::MAX));
            g.check_unrolled((length as usize).div_ceil(*size as usize), "parts")?;
            sizes = starts.map(|start| (length - start).min(*size)).collect();
        }
        if sizes.iter().any(|size| !(0..=length).contains(size)) || sizes.iter().sum::<i64>() != length {
            return Err(g.refuse(format!("the sizes {sizes:?} must add up to {length}, and none be negative")));
        }
        let (mut parts, mut start) = (Vec::new(), 0);
        for size in sizes {
            let part = g.slice(whole, [start], [start + size], [axis], [1])?;
            parts.push(if drops_axis { g.squeeze(part, [axis])? } else { part });
            start += size;
        }
        Ok(vec![g.list(&parts)?])
    });
    sequences(n, made)
}

fn map(n: &mut Node) -> Outputs {
    let (given, graph) = (n.all_operands()?, required_graph(n, "body")?);
    let (count, captures) = (given.len(), n.captures(&[graph])?);
    let body = n.body(&vec![Form::Tensor; count], &captures, |inner, arguments| inner.subgraph(graph, arguments))?;
    let operands = [given, captures.values].concat();
    let (end, operands) = (operands.len(), n.with_random_state(operands, &[&body])?);
    let made = n.later_on_all(&operands, graph.output.len(), move |g, x| {
        let (length, lists) = (items(g, x[0])?.len(), x[..count].iter().map(|&x| g.items(x)).collect::<Vec<_>>());
        if lists.iter().flatten().any(|items| items.len() != length) {
            return Err(g.refuse("its sequences must be equally long"));
        }
        let (mut results, mut own) = (vec![Vec::new(); body.forms.len()], x[..end].to_vec());
        for at in 0..length {
            own.iter_mut().zip(&lists).for_each(|(x, items)| *x = items.as_ref().map_or(*x, |items| items[at]));
            results.iter_mut().zip(g.inline(&body.graph, &own)?).for_each(|(items, item)| items.push(item));
        }
        results.iter().map(|items| g.list(items)).collect()
    });
    sequences(n, made)
}

/// An optional that has an element is that element.
fn optional(n: &mut Node) -> Outputs {
    let (element, ty) = (n.optional(0), n.attribute("type", AttributeKind::Type)?.and_then(|ty| ty.tp.as_ref()));
    let is_sequence = match element {
        Some(element) => n.importer.form(element) == Form::Sequence,
        None => n.given("type", ty)?.tensor_type.is_none(),
    };
    let made = n.later([], [element], 1, |g, [], [element]| Ok(vec![element.map_or_else(|| g.absent(), Ok)?]))?;
    Ok(n.importer.with_forms(made, [if is_sequence { Form::Sequence } else { Form::Optional }]))
}

fn has_element(n: &mut Node) -> Outputs {
    let optional = if n.opset < 18 { Some(n.required(0)?) } else { n.optional(0) };
    n.later([], [optional], 1, |g, [], [optional]| {
        let has_it = optional.is_some_and(|optional| !g.is_absent(optional));
        Ok(vec![g.constant(Tensor::scalar(DType::Bool, has_it))])
    })
}

fn get_element(n: &mut Node) -> Outputs {
    let [optional] = n.operands()?;
    let made = n.later([optional], [], 1, |g, [optional], []| match g.is_absent(optional) {
        true => Err(g.refuse("the optional is empty")),
        false => Ok(vec![optional]),
    });
    if n.importer.form(optional) == Form::Sequence { sequences(n, made) } else { made }
}

fn sequences(n: &mut Node, made: Outputs) -> Outputs {
    Ok(n.importer.with_forms(made?, std::iter::repeat(Form::Sequence)))
}

fn items(g: &Composer, sequence: TensorId) -> Result<Vec<TensorId>, GraphError> {
    g.items(sequence).ok_or_else(|| g.refuse("its first operand must be a sequence"))
}

/// One of so many `places` in a sequence of `length`: the last, unless `given`. A negative one counts from the end.
fn position(g: &mut Composer, given: Option<TensorId>, length: usize, places: usize) -> Result<usize, GraphError> {
    let given = given.map_or(Ok(places as i64 - 1), |given| single(g, "position", given))?;
    let from_start = usize::try_from(if given < 0 { given + length as i64 } else { given }).ok();
    let outside = || g.refuse(format!("position {given} is outside a sequence of {length}"));
    from_start.filter(|&at| at < places).ok_or_else(outside)
}

/// The value of `x`, which must be one integer.
pub(super) fn single(g: &mut Composer, what: &'static str, x: TensorId) -> Result<i64, GraphError> {
    match g.known_ints(what, x)?[..] {
        [value] => Ok(value),
        _ => Err(g.refuse(format!("its {what} must be a single number, but is {}", g.ty(x)))),
    }
}
