//! Where a graph reads its values, and what for.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::names::{is_modules_own, is_traced};
use super::purpose::Purpose;
use crate::lossless::Lossless;
use crate::proto::{GraphProto, ModelProto, NodeProto};

/// Functions that call each other more deeply than this are taken to use their inputs as plain operands.
const DEEPEST_CALL: usize = 16;

/// One reading of a value by one node of the main graph.
#[derive(Clone, Copy, Debug)]
pub(super) struct Use {
    pub(super) node: usize,
    /// Absent if the value is read inside the node's subgraph or function.
    pub(super) input: Option<usize>,
    pub(super) purpose: Purpose,
}

/// The uses of each value whose elements are read, in the graph's order.
pub(super) type Uses<'a> = HashMap<&'a str, Vec<Use>>;

pub(super) fn uses(model: &ModelProto) -> Uses<'_> {
    let (functions, mut uses) = (Functions::of(model), Uses::new());
    for (at, node) in model.main().node.iter().enumerate() {
        functions.visit(node, &mut |name, input, purpose| {
            if purpose != Purpose::Type {
                uses.entry(name).or_default().push(Use { node: at, input, purpose });
            }
        });
    }
    if is_traced(model) {
        free_settings(model.main(), &mut uses);
    }
    uses
}

/// Makes plain operands of the exponents and clip bounds that are the module's tensors, or are computed.
fn free_settings(graph: &GraphProto, uses: &mut Uses) {
    let named = graph.initializer.iter().map(|tensor| tensor.name()).filter(|name| is_modules_own(name));
    let computed = graph.node.iter().filter(|node| node.op_type() != "Constant").flat_map(|node| &node.output);
    for name in named.chain(computed.map(String::as_str)) {
        for at in uses.get_mut(name).into_iter().flatten() {
            if at.purpose == Purpose::Setting && matches!(graph.node[at.node].op_type(), "Clip" | "Pow") {
                at.purpose = Purpose::Operand;
            }
        }
    }
}

/// For each local function, by its domain and name, the purposes of each of its inputs.
#[derive(Default, PartialEq)]
struct Functions<'a>(HashMap<(&'a str, &'a str), Vec<BTreeSet<Purpose>>>);

impl<'a> Functions<'a> {
    fn of(model: &'a ModelProto) -> Self {
        let mut known = Self::default();
        // Each round sees one call deeper.
        for _ in 0..DEEPEST_CALL {
            let functions = model.functions.iter().map(|function| {
                let mut found = HashMap::<_, BTreeSet<_>>::new();
                let mut note = |name: &'a str, _, purpose| _ = found.entry(name).or_default().insert(purpose);
                function.node.iter().for_each(|node| known.visit(node, &mut note));
                function.output.iter().for_each(|name| note(name, None, Purpose::Operand));
                let purposes = function.input.iter().map(|name| found.remove(name.as_str()).unwrap_or_default());
                ((function.domain(), function.name()), purposes.collect())
            });
            let deeper = Self(functions.collect());
            if deeper == known {
                break;
            }
            known = deeper;
        }
        known
    }

    /// Shows `read` each name that `node` reads, its position if `node` is a plain op that lists it, and its purpose.
    fn visit(&self, node: &'a NodeProto, read: &mut dyn FnMut(&'a str, Option<usize>, Purpose)) {
        let function = self.0.get(&(node.domain(), node.op_type()));
        for (input, name) in node.input.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            match function.and_then(|purposes| purposes.get(input)) {
                Some(purposes) => purposes.iter().for_each(|&purpose| read(name, None, purpose)),
                None => read(name, Some(input), Purpose::of(node, input)),
            }
        }
        for graph in subgraphs(node) {
            graph.node.iter().for_each(|inner| self.visit(inner, &mut |name, _, purpose| read(name, None, purpose)));
            graph.output.iter().for_each(|output| read(output.name(), None, Purpose::Operand));
        }
    }
}

pub(crate) fn subgraphs(node: &NodeProto) -> impl Iterator<Item = &Lossless<GraphProto>> {
    node.attribute.iter().filter_map(|attribute| attribute.g.as_ref())
}

/// Which values can be trained, going by the paths that lead from them.
pub(super) struct Paths<'a> {
    /// The values that a shape is computed from, with no help from the data.
    pub(super) shape_sources: HashSet<&'a str>,
    /// The values that a gradient could reach from an output.
    pub(super) differentiable: HashSet<&'a str>,
}

impl<'a> Paths<'a> {
    pub(super) fn of(graph: &'a GraphProto, uses: &Uses<'a>) -> Self {
        let mut reads = vec![Vec::new(); graph.node.len()];
        for (&name, all) in uses {
            all.iter().for_each(|at| reads[at.node].push((name, at.purpose)));
        }
        let nodes = || graph.node.iter().zip(&reads);
        let makes = |node: &NodeProto, any: &HashSet<&str>| node.output.iter().any(|name| any.contains(name.as_str()));

        let mut data: HashSet<_> = graph.input.iter().map(|input| input.name()).collect();
        graph.initializer.iter().for_each(|tensor| _ = data.remove(tensor.name()));
        for (node, reads) in nodes() {
            if reads.iter().any(|(name, _)| data.contains(name)) {
                data.extend(node.output.iter().map(String::as_str));
            }
        }

        let mut shape_sources = HashSet::new();
        let mut differentiable: HashSet<_> = graph.output.iter().map(|output| output.name()).collect();
        for (node, reads) in nodes().rev() {
            // The layers that predict a length are weights all the same.
            let makes_shape = makes(node, &shape_sources) && !makes(node, &data);
            let has_gradient = makes(node, &differentiable);
            for &(name, purpose) in reads {
                shape_sources.extend((makes_shape || purpose == Purpose::Shape).then_some(name));
                differentiable.extend((has_gradient && purpose.takes_gradient()).then_some(name));
            }
        }
        Self { shape_sources, differentiable }
    }
}

pub(super) fn has_purpose(uses: &[Use], purpose: Purpose) -> bool {
    uses.iter().any(|at| at.purpose == purpose)
}

/// The node that makes each value.
pub(super) fn producers(graph: &GraphProto) -> HashMap<&str, &NodeProto> {
    graph.node.iter().flat_map(|node| node.output.iter().map(move |name| (name.as_str(), &**node))).collect()
}
