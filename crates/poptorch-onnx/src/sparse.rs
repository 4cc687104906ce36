//! Sparse initializers and constants, which become dense when a model is opened.

use poptorch_tensor::{DType, Tensor};

use crate::error::{ModelProblem, Result};
use crate::lossless::Lossless;
use crate::proto::{AttributeKind, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto};

/// A few bytes of a file can describe a tensor of any size.
const MOST_BYTES: usize = i32::MAX as usize;

pub(crate) fn make_dense(model: &mut ModelProto) -> Result<()> {
    in_graph(model.main_mut())?;
    model.functions.iter_mut().try_for_each(|function| in_nodes(&mut function.node))
}

fn in_graph(graph: &mut GraphProto) -> Result<()> {
    for sparse in std::mem::take(&mut graph.sparse_initializer) {
        let tensor = dense(&sparse, sparse.values.as_ref().map_or("", |values| values.name()))?;
        // These would declare it to be sparse still.
        graph.value_info.retain(|info| info.name() != tensor.name());
        graph.input.retain(|info| info.name() != tensor.name());
        graph.initializer.push(tensor.into());
    }
    in_nodes(&mut graph.node)
}

fn in_nodes(nodes: &mut [Lossless<NodeProto>]) -> Result<()> {
    for node in nodes {
        let constant = (node.op_type() == "Constant").then(|| node.title().to_owned());
        for attribute in &mut node.attribute {
            attribute.g.iter_mut().try_for_each(|graph| in_graph(graph))?;
            let Some(title) = constant.as_ref().filter(|_| attribute.name() == "sparse_value") else { continue };
            if let Some(sparse) = attribute.sparse_tensor.take() {
                attribute.t = Some(dense(&sparse, title)?.into());
                (attribute.name, attribute.kind) = (Some("value".into()), Some(AttributeKind::Tensor as i32));
            }
        }
    }
    Ok(())
}

fn dense(sparse: &SparseTensorProto, title: &str) -> Result<TensorProto> {
    let invalid = |detail: &str| ModelProblem::invalid(format!("the sparse tensor `{title}` {detail}"));
    let stored = sparse.values.as_ref().ok_or_else(|| invalid("has no values"))?;
    let (dims, name, data_type) = (sparse.dims.clone(), stored.name.clone(), stored.data_type);
    let mut tensor = TensorProto { dims, name, data_type, ..TensorProto::default() };
    let (ty, values) = (tensor.ty()?, stored.value()?);
    if !ty.bytes().is_ok_and(|bytes| bytes <= MOST_BYTES) {
        return Err(ModelProblem::unsupported("a sparse tensor of over 2 GB when it is dense", title));
    }
    let (count, size) = (values.shape().elements(), ty.dtype.size());
    let mut value = Tensor::zeros(ty.clone())?;
    if count > 0 {
        let indices = sparse.indices.as_ref().ok_or_else(|| invalid("has no indices"))?.value()?;
        // An index is either a position among all the elements, or one along each axis.
        let sizes = match indices.shape()[..] {
            [found] if found == count => vec![ty.shape.elements()],
            [found, rank] if found == count && rank == ty.shape.rank() && rank > 0 => ty.shape.to_vec(),
            _ => return Err(invalid("does not have one index for each value")),
        };
        if !indices.dtype().is_integer() {
            return Err(invalid("has indices that are not integers"));
        }
        let (indices, target) = (indices.cast(DType::I64)?, value.bytes_mut());
        let indices = indices.values::<i64>()?.chunks_exact(sizes.len());
        for (index, element) in indices.zip(values.bytes().chunks_exact(size)) {
            let position = index.iter().zip(&sizes).try_fold(0, |position, (&at, &size)| {
                usize::try_from(at).ok().filter(|&at| at < size).map(|at| position * size + at)
            });
            let position = position.ok_or_else(|| invalid(&format!("has the index {index:?}, outside its shape")))?;
            target[position * size..][..size].copy_from_slice(element);
        }
    }
    tensor.set_data(&value);
    Ok(tensor)
}
