//! The graphs of one program, with all that is known about their ops before anything is laid out.

use std::borrow::Cow;
use std::collections::HashMap;

use poptorch_ir::{Called, Graph, Node, NodeKind, Role, TensorId};
use poptorch_primitive::{Computation, Layout, Primitive, View};
use poptorch_tensor::{DType, TensorType};

use super::assemble::AssembleOpx;
use super::collective::CollectiveOpx;
use super::function::FunctionOpx;
use super::site::Shared;
use super::spread::{Part, collective_of};
use super::view::{self, ViewOpx};
use super::{Calls, CreatorType, Opx, OpxError, Site, ops, product};
use crate::LowerError;

/// The position of a read that comes after every node.
pub(super) const FOR_EVER: usize = usize::MAX;

/// The graph of a routine, or of a body inside one.
pub(super) struct Unit<'a> {
    graph: Cow<'a, Graph>,
    part: &'a Part,
    functions: HashMap<usize, FunctionOpx>,
    controls: HashMap<usize, Control>,
    /// Where each node comes in the whole program.
    positions: Vec<usize>,
    /// For a body, the tensor of the graph around it that each result becomes.
    exits: Option<Vec<(TensorId, (usize, TensorId))>>,
}

/// A call that has graphs inside it.
pub(super) enum Control {
    Loop { trips: usize, carried: usize, body: Body },
    If { then: Body, otherwise: Body },
}

pub(super) struct Body {
    pub(super) scope: usize,
    /// Its inputs in the call's order, where the schedule has kept them.
    pub(super) arguments: Vec<Option<TensorId>>,
    pub(super) results: Vec<TensorId>,
}

/// Gathers the graphs of a program. A unit's number is that of its [`Scope`].
pub(super) struct Units<'a, 'c, E> {
    pub(super) units: Vec<Unit<'a>>,
    calls: Calls<'c, E>,
    position: usize,
}

impl<'a, 'c, E: From<LowerError>> Units<'a, 'c, E> {
    pub(super) fn new(calls: Calls<'c, E>) -> Self {
        Self { units: Vec::new(), calls, position: 0 }
    }

    /// Adds `graph`, whose widened copies are separate, and the bodies inside it, and returns its number.
    pub(super) fn add(&mut self, graph: Cow<'a, Graph>, part: &'a Part) -> Result<usize, E> {
        let (mut functions, mut controls, mut positions) = (HashMap::new(), HashMap::new(), Vec::new());
        for (id, node) in graph.nodes() {
            positions.push(self.position);
            self.position += 1;
            let Some(Primitive::Call(call)) = node.primitive().filter(|it| collective_of(it).is_none()) else {
                continue;
            };
            let refuse = |problem| LowerError::Opx { op: call.name.clone(), problem: Box::new(problem) };
            let control = match self.calls.registry.resolve(call).map_err(LowerError::from)? {
                Called::Host(function) => {
                    functions.insert(id.index(), FunctionOpx::Host(function));
                    continue;
                }
                Called::Custom { function, attributes } => {
                    functions.insert(id.index(), FunctionOpx::Custom(function, attributes));
                    continue;
                }
                Called::Loop { trips, carried, body } => {
                    let trips = usize::try_from(trips).map_err(|error| refuse(OpxError::Failed(error.to_string())))?;
                    Control::Loop { trips, carried, body: self.add_body(&body, part)? }
                }
                Called::If { then, otherwise, .. } => {
                    Control::If { then: self.add_body(&then, part)?, otherwise: self.add_body(&otherwise, part)? }
                }
                _ => return Err(refuse(OpxError::NoOpx).into()),
            };
            controls.insert(id.index(), control);
        }
        for (id, node) in graph.nodes() {
            for body in controls.get(&id.index()).map_or_else(Vec::new, Control::bodies) {
                let outer = node.outputs().iter().map(|&output| (self.units.len(), output));
                self.units[body.scope].exits = Some(body.results.iter().copied().zip(outer).collect());
            }
        }
        self.units.push(Unit { graph, part, functions, controls, positions, exits: None });
        Ok(self.units.len() - 1)
    }

    fn add_body(&mut self, body: &Graph, part: &'a Part) -> Result<Body, E> {
        let scheduled = (self.calls.schedule)(body)?;
        let scope = self.add(Cow::Owned(ops::separate(&scheduled).map_err(LowerError::from)?.into_owned()), part)?;
        let graph = &self.units[scope].graph;
        let inputs: HashMap<_, _> = graph.inputs().map(|(tensor, input)| (&input.name, tensor)).collect();
        let outputs: HashMap<_, _> = graph.outputs().collect();
        let arguments: Vec<_> = body.inputs().map(|(_, input)| inputs.get(&input.name).copied()).collect();
        let results: Option<_> = body.outputs().map(|(name, _)| outputs.get(name).copied()).collect();
        let is_closed = arguments.iter().flatten().count() == inputs.len() && graph.states().next().is_none();
        let problem = OpxError::Failed("its schedule must keep its inputs and outputs, and add no state".into());
        let refusal = || LowerError::Opx { op: "the body of a call".into(), problem: problem.into() };
        Ok(Body { scope, arguments, results: results.filter(|_| is_closed).ok_or_else(refusal)? })
    }
}

impl Control {
    pub(super) fn bodies(&self) -> Vec<&Body> {
        match self {
            Self::Loop { body, .. } => vec![body],
            Self::If { then, otherwise } => vec![then, otherwise],
        }
    }

    pub(super) fn creator_type(&self, input: usize) -> CreatorType {
        match self {
            Self::Loop { carried, .. } if input < *carried => CreatorType::DelegateOrUnwind,
            Self::If { .. } if input == 0 => CreatorType::DeadEnd,
            _ => CreatorType::Delegate,
        }
    }

    /// What the call's `input` is inside each body. A loop's body has the trip's number first, and a branch lacks the
    /// condition.
    pub(super) fn arguments(&self, input: usize) -> Vec<(usize, TensorId)> {
        let number = if let Self::Loop { .. } = self { Some(input + 1) } else { input.checked_sub(1) };
        let inside = |body: &Body| Some((body.scope, (*body.arguments.get(number?)?)?));
        self.bodies().into_iter().filter_map(inside).collect()
    }
}

/// One graph, ready to be lowered.
pub(super) struct Scope<'a> {
    pub(super) graph: &'a Graph,
    pub(super) part: &'a Part,
    /// By node; `None` for a source.
    pub(super) ops: Vec<Option<Op<'a>>>,
    /// For each tensor, the type in which it is kept.
    pub(super) stored: Vec<DType>,
    /// For each tensor, the one that it is a view of, or itself.
    pub(super) roots: Vec<TensorId>,
    /// For each tensor, the nodes that read it, in order, each with the number of the input.
    pub(super) uses: Vec<Vec<(usize, usize)>>,
    /// For each tensor, the last node that reads it or a view of it.
    pub(super) last_reads: Vec<usize>,
    pub(super) last_fault: Option<usize>,
    pub(super) exits: Option<&'a [(TensorId, (usize, TensorId))]>,
}

pub(super) struct Op<'a> {
    pub(super) node: &'a Node,
    pub(super) site: Site<'a>,
    pub(super) how: How<'a>,
    /// What it does, if it only views its input.
    pub(super) view: Option<View>,
    pub(super) position: usize,
}

#[derive(Clone, Copy)]
pub(super) enum How<'a> {
    Opx(&'a dyn Opx),
    Control(&'a Control),
}

impl<'a> Scope<'a> {
    pub(super) fn new(unit: &'a Unit<'a>, shared: &'a Shared<'a>) -> Result<Self, LowerError> {
        let (graph, count) = (&*unit.graph, unit.graph.tensor_count());
        let mut scope = Self {
            graph,
            part: unit.part,
            ops: Vec::new(),
            stored: Vec::with_capacity(count),
            roots: Vec::with_capacity(count),
            uses: vec![Vec::new(); count],
            last_reads: vec![0; count],
            last_fault: graph
                .faulting_nodes()
                .filter(|&id| graph.node(id).primitive().and_then(collective_of).is_none())
                .last()
                .map(|id| id.index()),
            exits: unit.exits.as_deref(),
        };
        let mut views = Vec::with_capacity(count);
        for &tensor in graph.nodes().flat_map(|(_, node)| node.outputs()) {
            let ty = graph.ty(tensor).ok_or_else(|| LowerError::OpenShape { tensor: graph.describe(tensor) })?;
            views.push(Layout::row_major(&ty.shape));
            scope.stored.push(ty.dtype);
            scope.roots.push(tensor);
        }
        let narrow = ops::narrow_types(graph);
        for (id, node) in graph.nodes() {
            node.inputs().iter().enumerate().for_each(|(input, x)| scope.uses[x.index()].push((id.index(), input)));
            let op = match node.kind() {
                NodeKind::Input(_) | NodeKind::State(_) | NodeKind::Constant(_) => None,
                NodeKind::Primitive(primitive) => {
                    let view = scope.settle_outputs(node, &narrow, &mut views);
                    let site = scope.site(node, primitive, shared, &views, unit.functions.get(&id.index()))?;
                    let how = match unit.controls.get(&id.index()) {
                        Some(control) => How::Control(control),
                        None if view.is_some() => How::Opx(&ViewOpx),
                        None => How::Opx(opx_for(&site, unit.functions.get(&id.index()))?),
                    };
                    Some(Op { node, site, how, view, position: unit.positions[id.index()] })
                }
                other => return Err(LowerError::NotExpanded { op: other.name() }),
            };
            scope.ops.push(op);
        }
        scope.find_last_reads();
        Ok(scope)
    }

    pub(super) fn ty(&self, tensor: TensorId) -> &'a TensorType {
        self.graph.ty(tensor).expect("every type was checked when the scope was made")
    }

    /// The op that makes `tensor`, unless that is a source.
    pub(super) fn producer(&self, tensor: TensorId) -> Option<&Op<'a>> {
        self.ops[self.graph.producer(tensor).index()].as_ref()
    }

    /// Records how the outputs of `node` are kept, and returns its view if it is no more than one.
    fn settle_outputs(&mut self, node: &Node, narrow: &[Option<DType>], views: &mut [Layout]) -> Option<View> {
        if !matches!(node.primitive(), Some(Primitive::Call(_))) {
            node.outputs().iter().for_each(|y| self.stored[y.index()] = narrow[y.index()].unwrap_or(self.ty(*y).dtype));
        }
        let (&[x], &[y]) = (node.inputs(), node.outputs()) else { return None };
        let view = match node.primitive()? {
            Primitive::View(view) => view.clone(),
            Primitive::Map(map) if view::is_cast(&map.expr) && self.stored[x.index()] == self.stored[y.index()] => {
                View::Reshape(map.shape.clone())
            }
            _ => return None,
        };
        (self.stored[y.index()], self.roots[y.index()]) = (self.stored[x.index()], self.roots[x.index()]);
        view.apply(&views[x.index()]).into_iter().for_each(|layout| views[y.index()] = layout);
        Some(view)
    }

    fn site(
        &self,
        node: &Node,
        primitive: &Primitive,
        shared: &'a Shared<'a>,
        views: &[Layout],
        function: Option<&FunctionOpx>,
    ) -> Result<Site<'a>, LowerError> {
        let computation =
            Computation::new(primitive.clone(), node.inputs().iter().map(|&x| self.ty(x).clone()).collect())?;
        let name = if let Primitive::Call(call) = primitive { &call.name } else { primitive.name() };
        // A call gets its operands at the graph's own types.
        let stored =
            |&x: &TensorId| if let Primitive::Call(_) = primitive { self.ty(x).dtype } else { self.stored[x.index()] };
        let is_weight = |x: TensorId| self.graph.state(self.roots[x.index()]).is_some_and(|x| x.role == Role::Weight);
        Ok(Site {
            shared,
            computation,
            label: node.provenance().as_deref().unwrap_or(name).into(),
            stored: node.inputs().iter().chain(node.outputs()).map(stored).collect(),
            views: node.inputs().iter().map(|x| views[x.index()].clone()).collect(),
            weights: (0..node.inputs().len()).filter(|&input| is_weight(node.inputs()[input])).collect(),
            attributes: function.and_then(FunctionOpx::attributes).cloned(),
            ipu: self.part.ipu,
            memory_proportion: (node.attribute("available_memory", "proportion"))
                .or_else(|| node.attribute("multi_conv", "memory_proportion"))
                .and_then(|value| value.parse().ok())
                .or_else(|| shared.settings.execution.options.memory_proportion(self.part.ipu)),
        })
    }

    fn find_last_reads(&mut self) {
        let last = &mut self.last_reads;
        self.graph.results().for_each(|result| last[result.index()] = FOR_EVER);
        for (now, op) in self.ops.iter().enumerate().rev().filter_map(|(now, op)| Some((now, op.as_ref()?))) {
            let until = if op.view.is_some() { last[op.node.outputs()[0].index()].max(now) } else { now };
            op.node.inputs().iter().for_each(|input| last[input.index()] = last[input.index()].max(until));
        }
    }
}

fn opx_for<'a>(site: &Site<'a>, function: Option<&'a FunctionOpx>) -> Result<&'a dyn Opx, LowerError> {
    let registered = |name: &str| site.shared.settings.opxs.get(name).map(|opx| &**opx);
    let opx: Option<&dyn Opx> = match (site.computation.primitive(), function) {
        (_, Some(custom @ FunctionOpx::Custom(..))) => {
            let any_version = site.kind().rsplit_once(':').and_then(|(name, _)| registered(name));
            registered(site.kind()).or(any_version).or(Some(custom))
        }
        (_, Some(host)) => Some(host),
        (primitive, _) if collective_of(primitive).is_some() => Some(&CollectiveOpx),
        (Primitive::Assemble(_), _) => Some(&AssembleOpx),
        (primitive, _) => product::opx_for(primitive).or_else(|| ops::opx_for(primitive)),
    };
    opx.ok_or_else(|| site.blame(OpxError::NoOpx))
}
