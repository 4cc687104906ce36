//! Rules that wait for their operands' shapes.

use poptorch_ir::{Composer, GraphError, TensorId};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::error::Result;
use crate::export::verbatim;
use crate::node::Node;

/// What a late rule gives: the node's outputs.
pub(crate) type Late = Result<Vec<TensorId>, GraphError>;

impl Node<'_, '_> {
    /// So many `outputs`, which `build` makes from the `required` and `optional` operands when the graph is specialised.
    ///
    /// Attributes must be read before, so that a model's obstacles are all found when it is opened.
    pub(crate) fn later<const N: usize, const M: usize>(
        &mut self,
        required: [TensorId; N],
        optional: [Option<TensorId>; M],
        outputs: usize,
        build: impl Fn(&mut Composer, [TensorId; N], [Option<TensorId>; M]) -> Late + Send + Sync + 'static,
    ) -> Result<Vec<TensorId>> {
        let inputs: Vec<_> = required.into_iter().chain(optional.into_iter().flatten()).collect();
        self.later_on_all(&inputs, outputs, move |g, inputs| {
            let mut given = inputs[N..].iter().copied();
            build(g, std::array::from_fn(|at| inputs[at]), optional.map(|operand| operand.and_then(|_| given.next())))
        })
    }

    /// As [`later`](Self::later), for any number of operands.
    pub(crate) fn later_on_all(
        &mut self,
        inputs: &[TensorId],
        outputs: usize,
        build: impl Fn(&mut Composer, &[TensorId]) -> Late + Send + Sync + 'static,
    ) -> Result<Vec<TensorId>> {
        let digest = Sha256::digest(self.proto.encode_to_vec());
        let hash: String = digest[..12].iter().map(|byte| format!("{byte:02x}")).collect();
        let (name, mut key) = (self.proto.op_type(), format!("{}:{hash}", self.opset));
        let is_whole = self.inputs.iter().flatten().eq(inputs) && outputs == self.proto.output.len();
        if let Some(node) = is_whole.then(|| verbatim::key_of(self.proto, self.opset)).flatten() {
            key = format!("{key}:node={node}");
        }
        Ok(self.defer(name, &key, inputs, outputs, build)?)
    }
}
