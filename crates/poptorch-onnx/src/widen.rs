//! A model of 16-bit floats as one of `f32`, in which small gradients and updates survive.

use poptorch_tensor::DType;

use crate::error::Result;
use crate::lossless::Lossless;
use crate::proto::{GraphProto, ModelProto, NodeProto};
use crate::tensor::{ELEMENT_TYPES, element_type};

/// The attributes that hold the code of an element type.
const TYPE_ATTRIBUTES: &[&str] = &["to", "dtype", "output_dtype", "stash_type", "softmax_precision", "precision"];

pub(crate) fn widen(model: &mut ModelProto) -> Result<()> {
    in_graph(model.main_mut());
    model.functions.iter_mut().for_each(|function| in_nodes(&mut function.node));
    model.visit_tensors(&mut |tensor| {
        if let Some(code) = wider(tensor.data_type().into()) {
            let value = tensor.value()?.cast(DType::F32)?;
            tensor.data_type = Some(code);
            tensor.set_data(&value);
        }
        Ok(())
    })
}

/// The code of `f32`, if `code` is that of a narrower float.
fn wider(code: i64) -> Option<i32> {
    element_type(code, "").ok().filter(|&dtype| dtype.is_half())?;
    ELEMENT_TYPES.iter().find(|(_, dtype)| *dtype == DType::F32).map(|&(code, _)| code)
}

fn in_graph(graph: &mut GraphProto) {
    let declared = graph.input.iter_mut().chain(&mut graph.output).chain(&mut graph.value_info);
    for ty in declared.filter_map(|info| info.ty.as_mut()?.tensor_type.as_mut()) {
        ty.elem_type = wider(ty.elem_type().into()).or(ty.elem_type);
    }
    in_nodes(&mut graph.node);
}

fn in_nodes(nodes: &mut [Lossless<NodeProto>]) {
    for attribute in nodes.iter_mut().flat_map(|node| &mut node.attribute) {
        attribute.g.iter_mut().for_each(|graph| in_graph(graph));
        if let Some(code) = wider(attribute.i()).filter(|_| TYPE_ATTRIBUTES.contains(&attribute.name())) {
            attribute.i = Some(code.into());
        }
    }
}
