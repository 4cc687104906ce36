//! What a frontend needs that records ops as another program runs them, with every shape known.

use poptorch_primitive::{Primitive, Term};
use poptorch_tensor::Tensor;

use crate::ops::{Backward, Kind};
use crate::{Builder, Graph, GraphError, NodeId, NodeKind, Op, OpError, Rewriter, TensorId};

impl Builder {
    /// A builder for inputs of fixed shapes, in which every tensor has a type as soon as it is made: small ops on
    /// constants fold, and composite ops become their parts.
    pub fn specialising() -> Self {
        Self { is_specialising: true, ..Self::default() }
    }

    /// Adds the gradients for `inputs`, given pairs of a tensor and its own gradient. There is none for an input that
    /// no pair depends on.
    ///
    /// The builder must be a [`specialising`](Self::specialising) one. No input may be a constant, as what that feeds
    /// has been folded; [`fork`](Self::fork) it first. The gradients are made of primitives, so they have no gradients
    /// themselves.
    ///
    /// ```
    /// # use poptorch_ir::Builder;
    /// # use poptorch_tensor::{DType, Tensor};
    /// let mut g = Builder::specialising();
    /// let x = g.input("x", DType::F32, [2])?;
    /// let square = g.mul(x, x)?;
    /// let seed = g.constant(Tensor::new([2], &[1.0_f32, 10.0])?);
    /// let slope = g.pull_back(&[(square, seed)], &[x])?[0].expect("the square depends on x");
    /// g.output("slope", slope)?;
    /// let results = g.finish().evaluate(&[("x", Tensor::new([2], &[3.0_f32, 4.0])?)])?;
    /// assert_eq!(results.outputs[0].1.values::<f32>()?, [6.0, 80.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pull_back(
        &mut self,
        seeds: &[(TensorId, TensorId)],
        inputs: &[TensorId],
    ) -> Result<Vec<Option<TensorId>>, GraphError> {
        self.check_own(inputs)?;
        if inputs.iter().any(|&input| self.graph.constant(input).is_some()) {
            let problem = "a constant has no gradient; make it an input".into();
            return Err(self.blame("pull_back", inputs, OpError::Refused { problem }));
        }
        let (varies, nodes) = self.graph.downstream_of(inputs);
        let mut gradients = vec![None; self.graph.tensor_count()];
        for &(tensor, seed) in seeds {
            self.check_own(&[tensor, seed])?;
            if self.graph.ty(tensor) != self.graph.ty(seed) {
                let problem = "a gradient must have the type of its tensor".into();
                return Err(self.blame("pull_back", &[tensor, seed], OpError::Refused { problem }));
            }
            if varies[tensor.index()] {
                self.add_to(&mut gradients[tensor.index()], seed)?;
            }
        }
        let origin = self.origin.clone();
        let outcome = nodes.into_iter().rev().try_for_each(|node| self.pull_through(node, &varies, &mut gradients));
        self.origin = origin;
        outcome.map(|()| inputs.iter().map(|input| gradients[input.index()]).collect())
    }

    fn pull_through(
        &mut self,
        id: NodeId,
        varies: &[bool],
        gradients: &mut [Option<TensorId>],
    ) -> Result<(), GraphError> {
        let node = self.graph.node(id).clone();
        let of_outputs: Vec<_> = node.outputs.iter().map(|output| gradients[output.index()]).collect();
        if of_outputs.iter().all(Option::is_none) {
            return Ok(());
        }
        self.origin.clone_from(&node.origin);
        for (number, input) in node.inputs.iter().enumerate().filter(|(_, input)| varies[input.index()]) {
            if let Some(part) = self.gradient_of(&node.kind, number, (&node.inputs, &node.outputs), &of_outputs)? {
                self.add_to(&mut gradients[input.index()], part)?;
            }
        }
        Ok(())
    }

    fn add_to(&mut self, total: &mut Option<TensorId>, part: TensorId) -> Result<(), GraphError> {
        *total = Some(match *total {
            Some(sum) => self.map(&[sum, part], &[Term::arg(0) + Term::arg(1)])?[0],
            None => part,
        });
        Ok(())
    }

    /// Adds the gradient for operand number `input` of a node of this `kind`.
    pub(crate) fn gradient_of(
        &mut self,
        kind: &NodeKind,
        input: usize,
        (inputs, outputs): (&[TensorId], &[TensorId]),
        output_gradients: &[Option<TensorId>],
    ) -> Result<Option<TensorId>, GraphError> {
        let name = if let NodeKind::Op(op) = kind { op.title() } else { kind.name() };
        if let NodeKind::Op(Op(Kind::CustomCall(custom))) = kind {
            let gradient = custom.differentiate(self, input, (inputs, outputs), output_gradients);
            return gradient.map_err(|problem| self.blame(name, inputs, problem));
        }
        if let NodeKind::Op(Op(Kind::OwnGradient(own))) = kind {
            let gradient = own.differentiate(self, input, inputs, output_gradients);
            return gradient.map_err(|problem| self.blame(name, inputs, problem));
        }
        self.emit(name, inputs, |cx| match (kind, output_gradients) {
            (NodeKind::Op(op), [Some(dy), others @ ..]) if others.iter().all(Option::is_none) => {
                op.gradient(cx, &Backward { inputs, input, y: outputs[0], dy: *dy })
            }
            _ => Err(OpError::NoGradient),
        })
    }

    /// A [detached](Self::detach) copy of `x` that never folds, so that [`pull_back`](Self::pull_back) can give the
    /// gradient for just the uses of this copy, even if `x` is a constant.
    pub fn fork(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        self.check_own(&[x])?;
        let ty = self.graph.ty(x).cloned().ok_or_else(|| self.blame("fork", &[x], OpError::OpenShape))?;
        let same = Op(crate::ops::Detach {}.into());
        Ok(self.graph.push(NodeKind::Op(same), &[x], [Some(ty)], self.origin.clone())[0])
    }
}

impl Graph {
    /// The value of `tensor` in a specialised graph, if it depends on constants alone, however large they are.
    pub fn constant_value(&self, tensor: TensorId) -> Result<Option<Tensor>, GraphError> {
        if let Some(value) = self.constant(tensor) {
            return Ok(Some(value.clone()));
        }
        let is_needed = self.ancestors([tensor]);
        let needed = || self.nodes().filter(|(id, _)| is_needed[id.index()]);
        if needed().any(|(_, node)| matches!(node.kind, NodeKind::Input(_) | NodeKind::State(_))) {
            return Ok(None);
        }
        let mut rewriter = Rewriter::new(self);
        needed().try_for_each(|(id, _)| rewriter.expand(id))?;
        let graph = rewriter.graph();
        if graph.nodes().any(|(_, node)| matches!(node.primitive(), Some(Primitive::Call(_)))) {
            return Ok(None);
        }
        let values = graph.interpret(&[rewriter.get(tensor)], &[]);
        let fail = |(_, problem)| self.blame("constant", None, &[tensor], problem);
        Ok(values.map_err(fail)?.pop())
    }

    /// For each tensor, whether a path of floats leads to it from `sources`; and the nodes on those paths, in order.
    fn downstream_of(&self, sources: &[TensorId]) -> (Vec<bool>, Vec<NodeId>) {
        let is_float = |tensor: TensorId| self.ty(tensor).is_some_and(|ty| ty.dtype.is_float());
        let (mut varies, mut nodes) = (vec![false; self.tensor_count()], Vec::new());
        sources.iter().for_each(|&source| varies[source.index()] = is_float(source));
        for (id, node) in self.nodes() {
            let is_detach = matches!(&node.kind, NodeKind::Op(op) if op.is_detach());
            if !is_detach && node.inputs.iter().any(|input| varies[input.index()]) {
                node.outputs.iter().for_each(|&output| varies[output.index()] = is_float(output));
                nodes.push(id);
            }
        }
        (varies, nodes)
    }
}
