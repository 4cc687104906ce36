//! Reading the values of flags. Each error is the cure.

use std::num::NonZeroUsize;

pub(crate) fn finite(text: &str) -> Result<f64, &'static str> {
    text.trim().parse().ok().filter(|value: &f64| value.is_finite()).ok_or("give a number")
}

pub(crate) fn share(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|value| (0.1..=1.0).contains(value)).ok_or("give a number from 0.1 to 1")
}

pub(crate) fn not_negative(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|value| (0.0..=f32::MAX.into()).contains(value)).ok_or("give a number, 0 or more")
}

pub(crate) fn positive(text: &str) -> Result<f64, &'static str> {
    not_negative(text).ok().filter(|&value| value > 0.0).ok_or("give a number above 0")
}

pub(crate) fn up_to_one(text: &str) -> Result<f64, &'static str> {
    positive(text).ok().filter(|&value| value <= 1.0).ok_or("give a number above 0, up to 1")
}

pub(crate) fn two_numbers(text: &str) -> Result<(f64, f64), &'static str> {
    let parse = |(first, second): (&str, &str)| first.trim().parse().ok().zip(second.trim().parse().ok());
    text.split_once(',').and_then(parse).ok_or("give two numbers, as in 0.9,0.999")
}

pub(crate) fn fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&value| value > 0.0 && value < 1.0).ok_or("give a number above 0 and below 1")
}

pub(crate) fn seconds(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&value| value > 0.0 && value <= 3600.0).ok_or("give a number above 0, up to 3600")
}

pub(crate) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write it as KEY=VALUE")
}

pub(crate) fn shape(text: &str) -> Result<(String, Vec<usize>), &'static str> {
    const FORM: &str = "write the input's name and sizes of 1 or more, as in x=1,3,224,224";
    let (name, sizes) = text.rsplit_once('=').ok_or(FORM)?;
    let sizes = sizes.split(',').map(|size| size.trim().parse().map(NonZeroUsize::get).map_err(|_| FORM));
    Ok((name.into(), sizes.collect::<Result<_, _>>()?))
}
