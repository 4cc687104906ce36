//! Whether a batch can be cut into micro-batches and give the same, found by trying it on made-up data.
//!
//! It cannot if the loss is a sum or is weighted by the data, or if the rows affect each other.

use poptorch_compiler::{DType, DeviceKind, Error, Options, Outputs, Session, StepIo, Tensor, TensorType};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::Step;

/// Masks that are drawn at random may weigh the rows alike by chance.
const DRAWS: u64 = 6;

/// Why `whole` does not give what several of `part` do, if so.
pub(crate) fn objection(whole: &Step, part: &Step) -> Option<String> {
    let options = Options::default().with_device(DeviceKind::Cpu).with_max_packed_megabytes(0);
    let sessions = match whole.open(&options).and_then(|own| Ok([own.0, part.open(&options)?.0])) {
        Ok(sessions) => sessions,
        Err(error) => return Some(format!("it could not be checked on the CPU ({error})")),
    };
    let mut doubt = Some("its results on made-up data are not finite, so it could not be checked".to_owned());
    for draw in 0..DRAWS {
        match compare([whole, part], &sessions, draw) {
            Ok(Some(false)) if whole.trains() => return Some("the loss is not a plain mean over rows".into()),
            Ok(Some(false)) => return Some("an output is not made row by row".into()),
            Ok(Some(true)) => doubt = None,
            Ok(None) => {}
            Err(error) => doubt = doubt.map(|_| format!("it could not be checked on made-up data ({error})")),
        }
    }
    doubt
}

/// Whether the results agree, or `None` if those of the whole say nothing.
fn compare([whole, part]: [&Step; 2], sessions: &[Session; 2], draw: u64) -> Result<Option<bool>, Error> {
    let mut random = ChaCha8Rng::seed_from_u64(draw);
    let data = whole.inputs.iter().map(|(name, ty)| Ok((name.as_str(), made_up(ty, draw == 0, &mut random)?)));
    let data = data.collect::<Result<Vec<_>, Error>>()?;
    let results = |session: &Session, data: &[(&str, Tensor)]| -> Result<Vec<Tensor>, Error> {
        let io: StepIo = data.iter().map(|(name, value)| (*name, value)).collect();
        let listed = |outputs: Outputs| outputs.iter().map(|(_, value)| value.clone()).collect();
        Ok(if whole.trains() {
            vec![Tensor::scalar(DType::F64, session.evaluate(&io)?.loss)]
        } else {
            listed(session.infer(&io)?)
        })
    };
    let (expected, count) = (results(&sessions[0], &data)?, whole.rows() / part.rows());
    let mut found = vec![Vec::new(); expected.len()];
    for number in 0..count {
        let own = data.iter().zip(&part.inputs).map(|((name, all), (_, ty))| match ty.shape.first() {
            Some(&rows) => Ok((*name, all.select_rows(&(number * rows..(number + 1) * rows).collect::<Vec<_>>())?)),
            None => Ok((*name, all.clone())),
        });
        for (all, own) in found.iter_mut().zip(results(&sessions[1], &own.collect::<Result<Vec<_>, Error>>()?)?) {
            all.extend(own.scalars().map(|value| value.to_f64()));
        }
    }
    if whole.trains() {
        found[0] = vec![found[0].iter().sum::<f64>() / count as f64];
    }
    let is_narrow = sessions[0].weights().iter().any(|(_, value)| value.dtype().is_half());
    let tolerance = if is_narrow { 2e-2 } else { 1e-4 };
    let mut agree = true;
    for (found, expected) in found.iter().zip(&expected) {
        let expected: Vec<_> = expected.scalars().map(|value| value.to_f64()).collect();
        if expected.iter().any(|value| value.is_nan()) {
            return Ok(None);
        }
        let largest = expected.iter().filter(|it| it.is_finite()).fold(0.0, |largest, it| it.abs().max(largest));
        let is_close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= tolerance * largest;
        agree &= found.len() == expected.len() && found.iter().zip(&expected).all(is_close);
    }
    Ok(Some(agree))
}

/// Values that suit most inputs: floats that may be probabilities, and whole numbers of 0 and 1, or just `ones`.
fn made_up(ty: &TensorType, ones: bool, random: &mut ChaCha8Rng) -> Result<Tensor, Error> {
    let values = (0..ty.shape.elements()).map(|_| match ty.dtype.is_float() {
        true => random.random_range(0.05..0.95).into(),
        false => i64::from(ones || random.random_bool(0.6)).into(),
    });
    Ok(Tensor::from_scalars(ty.clone(), values)?)
}
