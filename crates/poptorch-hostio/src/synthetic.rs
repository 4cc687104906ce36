use std::f64::consts::TAU;

use poptorch_options::SyntheticData;
use poptorch_tensor::{DType, Scalar, Tensor, TensorError, TensorType};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Made-up values for the input `name`, which depend on nothing but the arguments. None if `data` is `Off`.
///
/// Random floats are standard normal, or uniform from 0 to 1, and random booleans are true half of the time. Integers
/// are always 0, the one value that is sure to be a valid label or index.
pub fn synthetic_input(
    data: SyntheticData,
    seed: u64,
    name: &str,
    ty: &TensorType,
) -> Result<Option<Tensor>, TensorError> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    random.set_stream(name.bytes().fold(0, |hash: u64, byte| hash.wrapping_mul(257).wrapping_add(byte.into())));
    let draw: fn(&mut ChaCha8Rng) -> Scalar = match data {
        SyntheticData::Off => return Ok(None),
        _ if data == SyntheticData::Zeros || ty.dtype.is_integer() => return Tensor::zeros(ty.clone()).map(Some),
        _ if ty.dtype == DType::Bool => |random| random.random::<bool>().into(),
        SyntheticData::RandomNormal => |random| {
            let (radius, angle): (f64, f64) = (1.0 - random.random::<f64>(), random.random());
            ((-2.0 * radius.ln()).sqrt() * (TAU * angle).cos()).into()
        },
        _ => |random| random.random::<f64>().into(),
    };
    Tensor::from_scalars(ty.clone(), (0..ty.shape.elements()).map(|_| draw(&mut random))).map(Some)
}
