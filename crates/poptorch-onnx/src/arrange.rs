//! Putting a model that has just been read into the one form that the rest of the crate expects. It computes the same.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use crate::error::Result;
use crate::functions::{self, Reach};
use crate::proto::{GraphProto, ModelProto};
use crate::scope::Names;

/// Inlines local functions, sorts nodes, and moves the subgraphs' weights into the main graph.
pub(crate) fn arrange(model: &mut ModelProto) -> Result<()> {
    functions::inline(model, Reach::SameOpsets)?;
    model.main_mut().visit_graphs(&mut sort_nodes);
    // Before version 4, each would have to become an input too.
    if model.ir_version.is_none_or(|version| version >= 4) {
        hoist_initializers(model.main_mut());
    }
    Ok(())
}

/// Puts each node after those that it reads from, and otherwise keeps the order. A cycle is left for import to name.
pub(crate) fn sort_nodes(graph: &mut GraphProto) {
    let outputs =
        graph.node.iter().enumerate().flat_map(|(at, node)| node.output.iter().map(move |name| (&**name, at)));
    let producers: HashMap<_, _> = outputs.collect();
    let (mut waits, mut readers) = (vec![0_usize; graph.node.len()], vec![Vec::new(); graph.node.len()]);
    for (at, node) in graph.node.iter().enumerate() {
        for &producer in node.reads().filter_map(|name| producers.get(name)) {
            waits[at] += 1;
            readers[producer].push(at);
        }
    }
    let mut ready: BinaryHeap<_> = (0..waits.len()).filter(|&at| waits[at] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(at)) = ready.pop() {
        order.push(at);
        for &reader in &readers[at] {
            waits[reader] -= 1;
            ready.extend((waits[reader] == 0).then_some(Reverse(reader)));
        }
    }
    if order.len() == graph.node.len() && !order.is_sorted() {
        graph.node = order.into_iter().map(|at| std::mem::take(&mut graph.node[at])).collect();
    }
}

/// In the main graph, float initializers can be trained and saved like any other. The subgraphs then capture them.
fn hoist_initializers(main: &mut GraphProto) {
    if main.node.iter().all(|node| node.subgraphs().next().is_none()) {
        return;
    }
    let (mut names, mut hoisted) = (Names::of(main), Vec::new());
    let mut hoist = |graph: &mut GraphProto| {
        let inputs: HashSet<_> = graph.input.iter().map(|input| input.name().to_owned()).collect();
        let (mut own, others): (Vec<_>, _) = (std::mem::take(&mut graph.initializer).into_iter())
            .partition(|tensor| tensor.is_float() && !inputs.contains(tensor.name()));
        graph.initializer = others;
        let mut renamed = HashMap::new();
        for tensor in &mut own {
            if names.repeated.contains(tensor.name()) {
                let name = names.claim(tensor.name());
                renamed.insert(tensor.name.replace(name.clone()).unwrap_or_default(), name);
            }
        }
        graph.rename(&mut |name| renamed.get(name).into_iter().for_each(|new| name.clone_from(new)));
        // Other readers do not let a subgraph return an outer value as it is.
        for output in graph.output.iter_mut().filter(|output| own.iter().any(|tensor| tensor.name() == output.name())) {
            let copy = names.claim(output.name());
            graph.node.push(functions::identity(output.name(), &copy));
            output.name = Some(copy);
        }
        hoisted.extend(own);
    };
    main.node.iter_mut().flat_map(|node| node.subgraphs_mut()).for_each(|graph| graph.visit_graphs(&mut hoist));
    main.initializer.extend(hoisted);
}
