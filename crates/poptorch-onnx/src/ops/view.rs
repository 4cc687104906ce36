//! Constants, shapes, and ops that only change a shape.

use poptorch_ir::{ReducedAxes, ZeroSize};
use poptorch_tensor::{DType, Tensor};

use super::{Outputs, one};
use crate::node::Node;
use crate::proto::AttributeKind;

pub(super) fn constant(n: &mut Node) -> Outputs {
    let floats = n.attribute("value_floats", AttributeKind::Floats)?.map(|attribute| &attribute.floats);
    let forms = [
        n.tensor("value")?,
        n.int("value_int")?.map(|value| Tensor::scalar(DType::I64, value)),
        n.float("value_float")?.map(|value| Tensor::scalar(DType::F32, value)),
        n.ints("value_ints")?.map(|values| Tensor::new([values.len()], values)).transpose()?,
        floats.map(|values| Tensor::new([values.len()], values)).transpose()?,
    ];
    if n.proto.attribute.len() != 1 {
        return Err(n.invalid("needs exactly one value"));
    }
    // A string or a sparse value gives no output, and is refused as an attribute.
    Ok(forms.into_iter().flatten().map(|value| n.constant(value)).collect())
}

pub(super) fn constant_of_shape(n: &mut Node) -> Outputs {
    let ([shape], value) = (n.operands()?, n.tensor("value")?.unwrap_or(Tensor::scalar(DType::F32, 0.0)));
    let value = value.reshape([]).map_err(|_| n.invalid("needs a `value` of one element"))?;
    let value = n.constant(value);
    one(n.expand(value, shape))
}

pub(super) fn shape(n: &mut Node) -> Outputs {
    let [x] = n.operands()?;
    let shape = n.shape(x)?;
    match (n.int("start")?, n.int("end")?) {
        (None, None) => Ok(vec![shape]),
        (start, end) => one(n.slice(shape, [start.unwrap_or(0)], [end.unwrap_or(i64::MAX)], [], [])),
    }
}

pub(super) fn size(n: &mut Node) -> Outputs {
    let [x] = n.operands()?;
    let shape = n.shape(x)?;
    one(n.reduce_product(shape, [], ReducedAxes::Drop))
}

pub(super) fn reshape(n: &mut Node) -> Outputs {
    let [x, shape] = n.operands()?;
    let zero = if n.flag("allowzero")? { ZeroSize::Empty } else { ZeroSize::Copied };
    one(n.reshape_with(x, shape, zero))
}

pub(super) fn flatten(n: &mut Node) -> Outputs {
    let ([x], axis) = (n.operands()?, n.int("axis")?.unwrap_or(1));
    one(n.flatten(x, axis))
}

pub(super) fn transpose(n: &mut Node) -> Outputs {
    let ([x], order) = (n.operands()?, n.ints("perm")?.unwrap_or_default());
    one(n.transpose(x, order))
}

pub(super) fn squeeze(n: &mut Node) -> Outputs {
    let ([x], axes) = (n.operands()?, n.list("axes", 1, 13)?);
    let axes = axes.map_or_else(|| n.vector(&[]), Ok)?;
    one(n.squeeze(x, axes))
}

pub(super) fn unsqueeze(n: &mut Node) -> Outputs {
    let ([x], axes) = (n.operands()?, n.list("axes", 1, 13)?);
    let axes = n.given("axes", axes)?;
    one(n.unsqueeze(x, axes))
}
