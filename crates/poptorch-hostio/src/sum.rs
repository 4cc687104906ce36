use poptorch_tensor::{DType, Scalar};

/// Adds each element of `part` to that of `total`, in `dtype`, as [`Returned::Sum`](crate::Returned::Sum) does.
///
/// Neither needs to be aligned. Integers wrap, and the sum of booleans is their disjunction.
pub fn add_elements(dtype: DType, total: &mut [u8], part: &[u8]) {
    match dtype {
        DType::F32 => add(total, part, |a, b| (f32::from_ne_bytes(a) + f32::from_ne_bytes(b)).to_ne_bytes()),
        DType::F64 => add(total, part, |a, b| (f64::from_ne_bytes(a) + f64::from_ne_bytes(b)).to_ne_bytes()),
        _ => {
            for (total, part) in total.chunks_exact_mut(dtype.size()).zip(part.chunks_exact(dtype.size())) {
                let (a, b) = (dtype.read(total), dtype.read(part));
                let sum = match dtype.is_float() {
                    true => Scalar::Float(a.to_f64() + b.to_f64()),
                    false => Scalar::Int(a.to_i128() + b.to_i128()),
                };
                dtype.write(sum, total);
            }
        }
    }
}

fn add<const N: usize>(total: &mut [u8], part: &[u8], sum: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    for (total, part) in total.as_chunks_mut().0.iter_mut().zip(part.as_chunks().0) {
        *total = sum(*total, *part);
    }
}
