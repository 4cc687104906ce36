//! Integers of 2 and 4 bits and floats of 4 and 8, which no tensor holds. Where nothing can tell the difference, the
//! importer sees a wider type with the same values; anywhere else they are refused.

use std::borrow::Cow;
use std::collections::HashMap;

use poptorch_tensor::{DType, Scalar, Shape, Tensor, TensorType};

use crate::proto::{AttributeKind, AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto};
use crate::tensor::ELEMENT_TYPES;

/// The attribute by which a QuantizeLinear that now gives bytes is told how many of their bits it may use.
pub(super) const BITS: &str = "poptorch.bits";

/// A type's code in `TensorProto.DataType`, its bits, the type that stands in for it, and the value of a bit pattern.
type Narrow = (i32, usize, DType, fn(u8) -> f64);

const TYPES: &[Narrow] = &[
    (17, 8, DType::F16, |bits| if bits & 0x7f == 0x7f { f64::NAN } else { small_float(bits, 4, 3, 7) }),
    (18, 8, DType::F16, |bits| if bits == 0x80 { f64::NAN } else { small_float(bits, 4, 3, 8) }),
    (19, 8, DType::F16, |bits| DType::F16.read(&(u16::from(bits) << 8).to_ne_bytes()).to_f64()),
    (20, 8, DType::F16, |bits| if bits == 0x80 { f64::NAN } else { small_float(bits, 5, 2, 16) }),
    (21, 4, DType::U8, f64::from),
    (22, 4, DType::I8, |bits| f64::from((bits << 4) as i8 >> 4)),
    (23, 4, DType::F16, |bits| small_float(bits, 2, 1, 1)),
    (24, 8, DType::F32, |bits| if bits == 0xff { f64::NAN } else { 2_f64.powi(i32::from(bits) - 127) }),
    (25, 2, DType::U8, f64::from),
    (26, 2, DType::I8, |bits| f64::from((bits << 6) as i8 >> 6)),
];

fn small_float(bits: u8, exponent_bits: u8, fraction_bits: u8, bias: i32) -> f64 {
    let (exponent, fraction) = ((bits >> fraction_bits) % (1 << exponent_bits), bits % (1 << fraction_bits));
    let significand = f64::from(fraction) / f64::from(1 << fraction_bits) + f64::from(exponent.min(1));
    let size = significand * 2_f64.powi(i32::from(exponent.max(1)) - bias);
    if bits >> (exponent_bits + fraction_bits) == 0 { size } else { -size }
}

fn narrow(code: i64) -> Option<&'static Narrow> {
    TYPES.iter().find(|(known, ..)| i64::from(*known) == code)
}

/// `model` with wider types for the narrow initializers, and results of QuantizeLinear, that are only converted.
pub(crate) fn widen_narrow_types(model: &ModelProto) -> Cow<'_, ModelProto> {
    let graph = model.main();
    let stored: HashMap<_, _> = graph
        .initializer
        .iter()
        .filter_map(|tensor| Some((tensor.name(), narrow(tensor.data_type().into())?)))
        .collect();
    // The narrow integers that a node makes.
    let made = |node: &NodeProto| {
        let asked = node.attribute.iter().find(|attribute| attribute.name() == "output_dtype");
        let of_zero = node.input.get(2).and_then(|zero| stored.get(zero.as_str()).copied());
        let narrow = of_zero.or_else(|| narrow(asked?.i()));
        narrow.filter(|(_, _, wide, _)| node.op_type() == "QuantizeLinear" && wide.is_integer())
    };
    if stored.is_empty() && graph.node.iter().all(|node| made(node).is_none()) {
        return Cow::Borrowed(model);
    }
    let mut other_reads = reads(graph);
    for node in graph.node.iter().filter(|node| matches!(node.op_type(), "Cast" | "DequantizeLinear")) {
        node.input.iter().for_each(|name| *other_reads.entry(name).or_insert(1) -= 1);
    }
    let mut wide = model.clone();
    for (node, new) in graph.node.iter().zip(&mut wide.main_mut().node) {
        let is_converted =
            node.output.iter().all(|name| other_reads.get(name.as_str()).is_none_or(|&count| count <= 0));
        let Some(&(_, bits, dtype, _)) = made(node).filter(|_| is_converted) else { continue };
        node.input.iter().skip(2).for_each(|zero| *other_reads.entry(zero).or_insert(1) -= 1);
        new.attribute.retain(|attribute| attribute.name() != "output_dtype");
        new.attribute.push(integer(BITS, bits as i64).into());
        if node.input.get(2).is_none_or(String::is_empty) {
            new.attribute.push(integer("output_dtype", code_of(dtype).into()).into());
        }
    }
    for tensor in &mut wide.main_mut().initializer {
        let narrow = stored.get(tensor.name()).filter(|_| other_reads.get(tensor.name()) == Some(&0));
        if let Some(&&(_, _, dtype, _)) = narrow {
            // Data that does not fit is left out, which is then reported as it is for any type.
            let (value, name, dims) =
                (narrow.and_then(|narrow| decode(tensor, narrow)), tensor.name.take(), tensor.dims.clone());
            **tensor = TensorProto { name, dims, data_type: Some(code_of(dtype)), ..TensorProto::default() };
            value.iter().for_each(|value| tensor.set_data(value));
        }
    }
    Cow::Owned(wide)
}

fn reads(graph: &GraphProto) -> HashMap<&str, i64> {
    let mut counts = HashMap::new();
    graph.reads().for_each(|name| *counts.entry(name).or_default() += 1);
    counts
}

fn code_of(dtype: DType) -> i32 {
    ELEMENT_TYPES.iter().find(|(_, known)| *known == dtype).map_or(0, |&(code, _)| code)
}

fn integer(name: &str, value: i64) -> AttributeProto {
    AttributeProto {
        name: Some(name.into()),
        i: Some(value),
        kind: Some(AttributeKind::Int as i32),
        ..Default::default()
    }
}

fn decode(tensor: &TensorProto, &(_, bits, dtype, value): &Narrow) -> Option<Tensor> {
    let shape: Shape = tensor.dims.iter().map(|&size| usize::try_from(size).ok()).collect::<Option<_>>()?;
    let listed: Vec<_> = tensor.int32_data.iter().map(|&byte| byte as u8).collect();
    let (bytes, per_byte) = (tensor.raw_data.as_deref().unwrap_or(&listed), 8 / bits);
    if bytes.len() != shape.elements().div_ceil(per_byte) {
        return None;
    }
    // What each byte becomes.
    let fields = (0..256 * per_byte).map(|at| (((at / per_byte) >> (at % per_byte * bits)) % (1 << bits)) as u8);
    let table = fields.map(|field| Scalar::Float(value(field)));
    let table = Tensor::from_scalars(TensorType::new(dtype, [256, per_byte]), table).ok()?;
    let (mut wide, size) = (Tensor::zeros(TensorType::new(dtype, shape)).ok()?, per_byte * dtype.size());
    for (place, &byte) in wide.bytes_mut().chunks_mut(size).zip(bytes) {
        place.copy_from_slice(&table.bytes()[usize::from(byte) * size..][..place.len()]);
    }
    Some(wide)
}
