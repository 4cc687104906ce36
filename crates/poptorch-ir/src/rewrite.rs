use crate::node::Tensors;
use crate::{Builder, Graph, GraphError, Node, NodeId, NodeKind, TensorId};

/// Builds a new graph from an old one. A pass visits the old nodes, producers first, and copies, replaces or skips
/// each; all rewiring is done here.
#[derive(Debug)]
pub struct Rewriter<'a> {
    old: &'a Graph,
    new: Builder,
    /// What each old tensor became.
    successors: Vec<Option<TensorId>>,
}

impl<'a> Rewriter<'a> {
    /// Starts an empty successor to `old`.
    pub fn new(old: &'a Graph) -> Self {
        let mut new = Builder::verbatim();
        new.graph = old.successor();
        Self { old, new, successors: vec![None; old.tensor_count()] }
    }

    /// The new graph so far.
    pub fn graph(&self) -> &Graph {
        self.new.graph()
    }

    /// The builder of the new graph, set to give what it adds the label, location and attributes of the old `node`.
    pub fn builder_for(&mut self, node: NodeId) -> &mut Builder {
        self.new.origin = self.old.node(node).origin.clone();
        &mut self.new
    }

    pub(crate) fn builder(&mut self) -> &mut Builder {
        &mut self.new
    }

    /// What the old `tensor` became.
    ///
    /// # Panics
    /// If its producer has been neither copied nor replaced.
    pub fn get(&self, tensor: TensorId) -> TensorId {
        self.successors[tensor.index()].expect("a pass visits producers before their consumers")
    }

    /// What the inputs of the old `node` became.
    pub fn inputs(&self, node: NodeId) -> Vec<TensorId> {
        self.old.node(node).inputs.iter().map(|&input| self.get(input)).collect()
    }

    /// Makes `new` stand for the `old` tensor, whose name it takes if it has none.
    pub fn bind(&mut self, old: TensorId, new: TensorId) {
        self.successors[old.index()] = Some(new);
        let name = &mut self.new.graph.tensors[new.index()].name;
        if name.is_none() {
            name.clone_from(&self.old.tensors[old.index()].name);
        }
    }

    /// Makes `outputs` stand for those of the old `node`.
    pub fn replace(&mut self, node: NodeId, outputs: &[TensorId]) {
        self.old.node(node).outputs.iter().zip(outputs).for_each(|(&old, &new)| self.bind(old, new));
    }

    /// Carries the old `node` over as it is.
    pub fn copy(&mut self, node: NodeId) {
        let Node { kind, inputs, outputs, origin } = self.old.node(node);
        if matches!(kind, NodeKind::Input(_) | NodeKind::State(_)) {
            self.new.source_names.extend(self.old.name(outputs[0]).map(String::from));
        }
        let inputs: Tensors = inputs.iter().map(|&input| self.get(input)).collect();
        let types = outputs.iter().map(|&output| self.old.ty(output).cloned());
        let copies = self.new.graph.push(kind.clone(), &inputs, types, origin.clone());
        self.replace(node, &copies);
    }

    /// Carries the old `node` over with its types inferred afresh, for operands whose types may have changed.
    pub fn reapply(&mut self, node: NodeId) -> Result<(), GraphError> {
        let inputs = self.inputs(node);
        let outputs = match self.old.node(node).kind() {
            NodeKind::Op(op) => self.builder_for(node).apply_many(op.clone(), &inputs)?.to_vec(),
            NodeKind::Primitive(primitive) => self.builder_for(node).primitive(primitive.clone(), &inputs)?,
            _ => {
                self.copy(node);
                return Ok(());
            }
        };
        self.replace(node, &outputs);
        Ok(())
    }

    /// Carries the old `node` over, as primitives if it is an op.
    pub fn expand(&mut self, node: NodeId) -> Result<(), GraphError> {
        let NodeKind::Op(op) = self.old.node(node).kind() else {
            self.copy(node);
            return Ok(());
        };
        let inputs = self.inputs(node);
        let outputs = self.builder_for(node).emit(op.title(), &inputs, |cx| op.expand(cx, &inputs))?;
        self.replace(node, &outputs);
        Ok(())
    }

    /// Adds the gradient for the float input number `input` of the old `node`, which has been carried over.
    ///
    /// `output_gradients` are tensors of the new graph, one for each output that has any. The result is `None` where
    /// the gradient is zero by definition, as for a comparison; where it is not known, it is an error.
    pub fn gradient(
        &mut self,
        node: NodeId,
        input: usize,
        output_gradients: &[Option<TensorId>],
    ) -> Result<Option<TensorId>, GraphError> {
        let old = self.old.node(node);
        let inputs = self.inputs(node);
        let outputs: Tensors = old.outputs.iter().map(|&output| self.get(output)).collect();
        self.builder_for(node).gradient_of(&old.kind, input, (&inputs, &outputs), output_gradients)
    }

    /// The new graph, with the old one's outputs, loss and updates.
    pub fn finish(mut self) -> Result<Graph, GraphError> {
        let outputs = self.old.outputs().map(|(name, tensor)| (name.into(), self.get(tensor))).collect();
        self.new.graph.outputs = outputs;
        if let Some(loss) = self.old.loss() {
            self.new.set_loss(self.get(loss))?;
        }
        for (state, value) in self.old.updates() {
            self.new.update(self.get(state), self.get(value))?;
        }
        Ok(self.new.finish())
    }
}
