//! Gives every tensor a place, node by node.

use std::collections::HashMap;

use poptorch_ir::{Graph, Node, NodeKind, TensorId};
use poptorch_primitive::{Computation, Layout, Primitive, PrimitiveError, Product, View};
use poptorch_program::{Operand, Program, ProgramError, Storage, Target, VariableId};
use poptorch_tensor::TensorType;

use crate::emit::Emitter;
use crate::{layout, uses};

/// Why a graph cannot be lowered.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum LowerError {
    #[error("{tensor} has no fixed shape; specialise the graph before lowering it")]
    OpenShape { tensor: String },
    #[error("the op `{op}` is not a primitive; expand the graph before lowering it")]
    NotExpanded { op: &'static str },
    #[error("programs cannot yet be lowered for {target:?}; choose the CPU")]
    Target { target: Target },
    #[error(transparent)]
    Primitive(#[from] PrimitiveError),
    #[error("lowering made an invalid program, which is a bug worth reporting: {0}")]
    Program(#[from] ProgramError),
    #[error("{op}: {problem}")]
    Opx { op: String, problem: Box<crate::ipu::OpxError> },
    #[error("state `{name}` is {first} in one routine and {second} in another; give it one type")]
    StateType { name: String, first: Box<TensorType>, second: Box<TensorType> },
    #[error("the available memory proportion is {found}; give a number from 0 to 1")]
    MemoryProportion { found: f64 },
    #[error("{io_tiles} IO tiles leave none of an IPU's {tiles} for computing; lower `numIOTiles`, or use more tiles")]
    TooManyIoTiles { io_tiles: usize, tiles: usize },
    #[error("`{tensor}` is to pass through the IO tiles, but there are none; set `numIOTiles` to 32 or more")]
    NoIoTiles { tensor: String },
    #[error(
        "{state} is read in stage {read} and updated in stage {written}, so in a pipeline later micro-batches would \
         read an old value; put both in one stage, or set `execution_mode` to Sharded"
    )]
    StateAcrossStages { state: String, read: usize, written: usize },
    #[error(transparent)]
    Graph(#[from] poptorch_ir::GraphError),
    #[error(transparent)]
    Tile(#[from] poptorch_program::ipu::TileError),
}

/// Lowers a specialised, expanded graph, keeping the order of its nodes.
///
/// No state changes before the last node that can fault has run.
pub fn lower(graph: &Graph, target: &Target) -> Result<Program, LowerError> {
    let Target::Cpu(cpu) = target else { return Err(LowerError::Target { target: target.clone() }) };
    let mut lowering = Lowering {
        graph,
        emitter: Emitter::new(cpu),
        places: vec![None; graph.tensor_count()],
        wanted: vec![None; graph.tensor_count()],
        hints: layout::hints(graph),
        last_reads: uses::last_reads(graph),
        last_fault: uses::last_fault(graph),
        reusable_from: HashMap::new(),
        states: HashMap::new(),
    };
    lowering.declare_sources()?;
    let results = lowering.declare_results()?;
    lowering.unwind_destinations()?;
    for (id, node) in graph.nodes() {
        let name = if let Some(Primitive::Call(call)) = node.primitive() { &call.name } else { node.kind().name() };
        lowering.emitter.label = node.provenance().unwrap_or(name.into());
        lowering.emitter.is_past_faults = lowering.last_fault < Some(id.index());
        match node.primitive() {
            Some(Primitive::View(view)) => lowering.view(view, node)?,
            Some(call @ Primitive::Call(_)) => lowering.call(call, node)?,
            Some(primitive) => lowering.compute(primitive, node, id.index())?,
            None => {}
        }
    }
    lowering.deliver(&results)?;
    Ok(lowering.emitter.finish()?)
}

struct Lowering<'a> {
    graph: &'a Graph,
    emitter: Emitter<'a>,
    places: Vec<Option<Operand>>,
    /// Where a tensor must end up, and so had best be made.
    wanted: Vec<Option<Operand>>,
    hints: Vec<Option<Layout>>,
    last_reads: Vec<usize>,
    last_fault: Option<usize>,
    /// For each scratch variable that one tensor fills, the last node that reads it.
    reusable_from: HashMap<VariableId, usize>,
    /// For each state variable, the last node that reads its old value.
    states: HashMap<VariableId, usize>,
}

impl<'a> Lowering<'a> {
    fn ty(&self, tensor: TensorId) -> Result<&'a TensorType, LowerError> {
        self.graph.ty(tensor).ok_or_else(|| LowerError::OpenShape { tensor: self.graph.describe(tensor) })
    }

    fn place(&self, tensor: TensorId) -> Operand {
        self.places[tensor.index()].clone().expect("producers come before their consumers")
    }

    fn declare_sources(&mut self) -> Result<(), LowerError> {
        for (_, node) in self.graph.nodes() {
            let storage = match node.kind() {
                NodeKind::Input(input) => Storage::Input(input.name.clone()),
                NodeKind::State(state) => Storage::State(state.name.clone()),
                NodeKind::Constant(value) => Storage::Constant(value.clone()),
                NodeKind::Primitive(_) => continue,
                other => return Err(LowerError::NotExpanded { op: other.name() }),
            };
            let tensor = node.outputs()[0];
            let place = self.emitter.external(storage, self.ty(tensor)?);
            if self.graph.state(tensor).is_some() {
                self.states.insert(place.variable, self.last_reads[tensor.index()]);
            }
            self.places[tensor.index()] = Some(place);
        }
        Ok(())
    }

    /// Each tensor that leaves the step, with its destination. Outputs come before updates.
    fn declare_results(&mut self) -> Result<Vec<(TensorId, Operand)>, LowerError> {
        let outputs = self.graph.outputs().map(|(name, tensor)| (tensor, Storage::Output(name.into())));
        let mut results = Vec::new();
        for (tensor, storage) in outputs.chain(self.graph.loss().map(|loss| (loss, Storage::Loss))) {
            results.push((tensor, self.emitter.external(storage, self.ty(tensor)?)));
        }
        results.extend(self.graph.updates().map(|(state, value)| (value, self.place(state))));
        results.iter().for_each(|(tensor, destination)| self.wanted[tensor.index()] = Some(destination.clone()));
        Ok(results)
    }

    fn unwind_destinations(&mut self) -> Result<(), LowerError> {
        for (_, node) in self.graph.nodes().rev() {
            let Some(Primitive::View(view)) = node.primitive() else { continue };
            let input = node.inputs()[0];
            if let (None, Some(wanted)) = (&self.wanted[input.index()], &self.wanted[node.outputs()[0].index()]) {
                let unwound = layout::unwind(view, &self.ty(input)?.shape, &wanted.layout);
                self.wanted[input.index()] = unwound.map(|layout| Operand::new(wanted.variable, layout));
            }
        }
        Ok(())
    }

    fn view(&mut self, view: &View, node: &Node) -> Result<(), LowerError> {
        let (ty, mut source) = (self.ty(node.inputs()[0])?, self.place(node.inputs()[0]));
        if view.apply(&source.layout).is_none() {
            let dense = self.emitter.scratch(ty.dtype, Layout::row_major(&ty.shape));
            self.emitter.copy(ty.dtype, source, dense.clone())?;
            self.reusable_from.insert(dense.variable, self.last_reads[node.outputs()[0].index()]);
            source = dense;
        }
        let layout = view.apply(&source.layout).expect("every view of a row-major layout is a layout");
        self.places[node.outputs()[0].index()] = Some(Operand::new(source.variable, layout));
        Ok(())
    }

    fn compute(&mut self, primitive: &Primitive, node: &Node, now: usize) -> Result<(), LowerError> {
        let types = node.inputs().iter().map(|&input| self.ty(input).cloned()).collect::<Result<_, _>>()?;
        let computation = Computation::new(primitive.clone(), types)?;
        let inputs: Vec<_> = node.inputs().iter().map(|&input| self.place(input)).collect();
        let mut outputs = Vec::new();
        for (number, &tensor) in node.outputs().iter().enumerate() {
            let wanted = self.wanted[tensor.index()].take();
            let place = match wanted.filter(|wanted| self.may_write(wanted, &computation, &inputs, now)) {
                Some(destination) => destination,
                None => {
                    let layout = layout::settle(
                        layout::preferred(&computation, &inputs, number),
                        self.hints[tensor.index()].take(),
                    );
                    let place = self.scratch_for(&computation, &inputs, &outputs, layout, now);
                    self.reusable_from.insert(place.variable, self.last_reads[tensor.index()]);
                    place
                }
            };
            self.places[tensor.index()] = Some(place.clone());
            outputs.push(place);
        }
        Ok(self.emitter.compute(computation, inputs, outputs)?)
    }

    /// A function sees plain row-major tensors, and as it can fail, it never writes state.
    fn call(&mut self, call: &Primitive, node: &Node) -> Result<(), LowerError> {
        let is_plain = |place: &Operand| place.layout.is_equivalent(&Layout::row_major(place.layout.shape()));
        let (mut types, mut inputs, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for &input in node.inputs() {
            let (ty, mut place) = (self.ty(input)?, self.place(input));
            if !is_plain(&place) {
                let dense = self.emitter.scratch(ty.dtype, Layout::row_major(&ty.shape));
                self.emitter.copy(ty.dtype, std::mem::replace(&mut place, dense.clone()), dense)?;
            }
            types.push(ty.clone());
            inputs.push(place);
        }
        for &output in node.outputs() {
            let (ty, wanted) = (self.ty(output)?, self.wanted[output.index()].take());
            let wanted = wanted.filter(|wanted| is_plain(wanted) && !self.states.contains_key(&wanted.variable));
            let place = wanted.unwrap_or_else(|| self.emitter.scratch(ty.dtype, Layout::row_major(&ty.shape)));
            self.places[output.index()] = Some(place.clone());
            outputs.push(place);
        }
        self.emitter.call(Computation::new(call.clone(), types)?, [inputs, outputs].concat());
        Ok(())
    }

    fn may_write(&self, destination: &Operand, computation: &Computation, inputs: &[Operand], now: usize) -> bool {
        self.states.get(&destination.variable).is_none_or(|&last_read| {
            last_read <= now && self.last_fault < Some(now) && is_safe_in_place(destination, computation, inputs)
        })
    }

    /// The place of an input that dies here, which is still in cache, or else a new variable.
    fn scratch_for(
        &mut self,
        computation: &Computation,
        inputs: &[Operand],
        taken: &[Operand],
        layout: Layout,
        now: usize,
    ) -> Operand {
        let dtype = computation.outputs()[taken.len()].dtype;
        // A convolution that narrows may end a chain, whose other blocks still read the lines beside this one's.
        let narrows = matches!(computation.primitive(), Primitive::Contraction(it) if matches!(it.product, Product::Conv(_)))
            && layout.shape()[1] < computation.inputs()[0].shape[1];
        let dying = inputs.iter().zip(computation.inputs()).find(|(input, ty)| {
            !narrows
                && ty.dtype == dtype
                && input.layout.is_equivalent(&layout)
                && self.reusable_from.get(&input.variable).is_some_and(|&last_read| last_read <= now)
                && taken.iter().all(|other| other.variable != input.variable)
                && is_safe_in_place(input, computation, inputs)
        });
        match dying {
            Some((input, _)) => Operand::new(input.variable, layout),
            None => self.emitter.scratch(dtype, layout),
        }
    }

    /// Copies the results that were not made where they belong.
    fn deliver(&mut self, results: &[(TensorId, Operand)]) -> Result<(), LowerError> {
        self.emitter.label = "results".into();
        let mut pending: Vec<_> = results.iter().map(|(tensor, to)| (*tensor, self.place(*tensor), to)).collect();
        pending.retain(|(_, from, to)| from.variable != to.variable || !from.layout.is_equivalent(&to.layout));
        let overwritten: std::collections::HashSet<_> = pending.iter().map(|(_, _, to)| to.variable).collect();
        // One state's new value may be another's old one, which must be saved before either changes.
        for (tensor, from, to) in &mut pending {
            if self.states.contains_key(&to.variable) && overwritten.contains(&from.variable) {
                let ty = self.ty(*tensor)?;
                let saved = self.emitter.scratch(ty.dtype, Layout::row_major(&ty.shape));
                self.emitter.copy(ty.dtype, std::mem::replace(from, saved.clone()), saved)?;
            }
        }
        for (tensor, from, to) in pending {
            self.emitter.copy(self.ty(tensor)?.dtype, from, to.clone())?;
        }
        Ok(())
    }
}

fn is_safe_in_place(output: &Operand, computation: &Computation, inputs: &[Operand]) -> bool {
    let mut sharing = inputs.iter().enumerate().filter(|(_, input)| input.variable == output.variable);
    sharing.all(|(number, input)| computation.is_elementwise_in(number) && input.layout.is_equivalent(&output.layout))
}
