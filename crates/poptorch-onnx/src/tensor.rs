//! Tensors as ONNX stores them.

use poptorch_tensor::{DType, Scalar, Shape, Tensor, TensorType};

use crate::error::{ModelProblem, Result};
use crate::proto::TensorProto;
use crate::stored::swap_unless_little_endian;

/// Typed fields of fewer numbers stay as they are.
const FEWEST_HELD: usize = 256;

/// Element types by their codes in `TensorProto.DataType`.
pub(crate) const ELEMENT_TYPES: [(i32, DType); 13] = [
    (1, DType::F32),
    (2, DType::U8),
    (3, DType::I8),
    (4, DType::U16),
    (5, DType::I16),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
    (12, DType::U32),
    (13, DType::U64),
    (16, DType::BF16),
];

/// The element type with this `code`, as the node or tensor `place` uses it.
pub(crate) fn element_type(code: i64, place: &str) -> Result<DType> {
    let found = ELEMENT_TYPES.iter().find(|(known, _)| i64::from(*known) == code);
    found.map(|(_, dtype)| *dtype).ok_or_else(|| {
        let feature = match code {
            8 => "strings".into(),
            14 | 15 => "complex numbers".into(),
            17..=20 | 23 | 24 | 27 | 28 => "floats of 8 bits or fewer".into(),
            21 | 22 | 25 | 26 => "integers of 4 bits or fewer".into(),
            _ => format!("element type {code}"),
        };
        ModelProblem::unsupported(feature, place)
    })
}

impl TensorProto {
    pub(crate) fn ty(&self) -> Result<TensorType> {
        let shape: Result<Shape, _> = self.dims.iter().map(|&size| usize::try_from(size)).collect();
        let negative = |_| ModelProblem::invalid(format!("tensor `{}` has the shape {:?}", self.name(), self.dims));
        Ok(TensorType::new(element_type(self.data_type().into(), self.name())?, shape.map_err(negative)?))
    }

    pub(crate) fn is_float(&self) -> bool {
        element_type(self.data_type().into(), "").is_ok_and(DType::is_float)
    }

    /// The tensor. Memory is taken only once the data is seen to be there.
    pub(crate) fn value(&self) -> Result<Tensor> {
        let ty = self.ty()?;
        if let Some(held) = self.held.as_ref().filter(|held| *held.ty() == ty) {
            return Ok(held.clone());
        }
        let value = match (&self.raw_data, ty.dtype) {
            (Some(bytes), DType::Bool) => Tensor::from_scalars(ty, bytes.iter().map(|&byte| (byte != 0).into())),
            (Some(bytes), dtype) => Tensor::from_bytes(ty, bytes).map(|mut tensor| {
                swap_unless_little_endian(tensor.bytes_mut(), dtype);
                tensor
            }),
            (None, DType::F32) => Tensor::new(ty.shape, &self.float_data),
            (None, DType::F64) => Tensor::new(ty.shape, &self.double_data),
            (None, DType::I64) => Tensor::new(ty.shape, &self.int64_data),
            (None, DType::U32 | DType::U64) => {
                Tensor::from_scalars(ty, self.uint64_data.iter().map(|&value| Scalar::Int(value.into())))
            }
            // Each number holds the bits of a float, not its value.
            (None, DType::F16 | DType::BF16) => {
                let bytes: Vec<_> = self.int32_data.iter().flat_map(|&bits| (bits as u16).to_ne_bytes()).collect();
                Tensor::from_bytes(ty, &bytes)
            }
            (None, _) => Tensor::from_scalars(ty, self.int32_data.iter().map(|&value| i64::from(value).into())),
        };
        value.map_err(|_| {
            ModelProblem::invalid(format!(
                "the data of tensor `{}` does not fit its shape {:?}",
                self.name(),
                self.dims
            ))
        })
    }

    /// Replaces the data by `value`, which has the same type and is shared, not copied.
    pub(crate) fn set_data(&mut self, value: &Tensor) {
        self.clear_data();
        self.held = Some(value.clone());
    }

    pub(crate) fn clear_data(&mut self) {
        let (dims, name) = (std::mem::take(&mut self.dims), self.name.take());
        *self = Self { dims, name, data_type: self.data_type, ..Self::default() };
    }

    /// Turns a long list of numbers into a tensor now, so that graphs need no copies of it.
    pub(crate) fn hold_typed_data(&mut self) {
        let integers = self.int32_data.len() + self.int64_data.len() + self.uint64_data.len();
        if integers + self.float_data.len() + self.double_data.len() >= FEWEST_HELD
            && let Ok(value) = self.value()
        {
            self.set_data(&value);
        }
    }
}
