//! What ranks exchange between a device iteration's micro-batches and its update.
//!
//! First comes a short roll call, which tells every rank whether all can go on. The gradients follow in buckets.

use std::ops::Mul;
use std::slice;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use poptorch_tensor::{DType, bf16, f16};

use crate::{Bucket, Collectives, RankError};

/// A rank's side of the exchanges, with the memory that they need.
#[derive(Debug)]
pub struct Exchange {
    collectives: Arc<dyn Collectives>,
    /// Of `f64` for its alignment.
    bucket: Vec<f64>,
}

/// How the ranks' values of some state become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Combined {
    /// They are added.
    Sum,
    /// They are averaged.
    Mean,
    /// They are averaged, each by the weight of its rank's [`Tally`].
    WeightedMean,
}

/// What some micro-batches come to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Tally {
    /// How much they count.
    pub weight: f64,
    /// The sum of their losses, each times its weight.
    pub loss: f64,
}

impl Tally {
    /// Counts one more.
    #[inline]
    pub fn add(&mut self, loss: f64, weight: f64) {
        self.weight += weight;
        self.loss += loss * weight;
    }
}

/// State of floats that the present step has bound, and that is combined before each update.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shared {
    pub(crate) start: *mut u8,
    pub(crate) elements: usize,
    pub(crate) dtype: DType,
    pub(crate) combined: Combined,
}

impl Exchange {
    /// Exchanges over `collectives`.
    pub fn new(collectives: Arc<dyn Collectives>) -> Self {
        Self { bucket: vec![0.0; (collectives.bucket_bytes() / size_of::<f64>()).max(1)], collectives }
    }

    /// What it exchanges over.
    pub fn collectives(&self) -> &Arc<dyn Collectives> {
        &self.collectives
    }

    /// Takes the place of the next exchange, which then ends with [`RankError::Failed`] on the other ranks.
    #[cold]
    pub fn fail(&self, problem: String) {
        // The caller has an error of its own to report, whatever the others answer.
        let _ = self.roll_call(Some(problem), Tally::default(), 0);
    }

    /// Combines `shared`, and returns the sum of the ranks' tallies. `settings` must be the same on all.
    ///
    /// # Safety
    /// Each of `shared` is aligned, and may be written by nothing else during the call.
    pub(crate) unsafe fn run(&mut self, shared: &[Shared], own: Tally, settings: u64) -> Result<Tally, RankError> {
        let sizes = shared.iter().map(|state| state.elements as u64);
        let mark = sizes.fold(settings, |mark, size| mix(mark) ^ size);
        let all = self.roll_call(None, own, (mix(mark) >> 48) as u16)?;
        let factor = |state: &Shared| match state.combined {
            Combined::Sum => 1.0,
            Combined::Mean => 1.0 / self.collectives.ranks() as f64,
            Combined::WeightedMean => own.weight / all.weight,
        };
        if all.weight > 0.0 {
            let of_width = |is_wide| shared.iter().filter(move |state| (state.dtype == DType::F64) == is_wide);
            // SAFETY: the caller's promise is passed on.
            unsafe {
                in_buckets::<f32>(&*self.collectives, cast_slice_mut(&mut self.bucket), of_width(false), factor)?;
                in_buckets::<f64>(&*self.collectives, &mut self.bucket, of_width(true), factor)?;
            }
        }
        Ok(all)
    }

    fn roll_call(&self, problem: Option<String>, own: Tally, mark: u16) -> Result<Tally, RankError> {
        let mark = f64::from(mark);
        let mut sums = [f64::from(problem.is_some()), own.weight, own.loss, mark, mark * mark];
        self.collectives.all_reduce(Bucket::F64(&mut sums))?;
        let [failures, weight, loss, marks, squares] = sums;
        if failures > 0.0 {
            let first = self.collectives.first_complaint(problem)?;
            return Err(first.map_or(RankError::OutOfStep, |(rank, problem)| RankError::Failed { rank, problem }));
        }
        // The marks' variance is zero only if all are equal, and every rank comes to the same verdict on that.
        let are_equal = self.collectives.ranks() as u128 * squares as u128 == (marks as u128).pow(2);
        if are_equal { Ok(Tally { weight, loss }) } else { Err(RankError::OutOfStep) }
    }
}

fn mix(bits: u64) -> u64 {
    (bits ^ (bits >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// Sums `states`, each times its `factor`, as one long vector that passes through `bucket`.
///
/// # Safety
/// As for [`Exchange::run`].
unsafe fn in_buckets<'a, T: Number>(
    collectives: &dyn Collectives,
    bucket: &mut [T],
    states: impl Iterator<Item = &'a Shared> + Clone,
    factor: impl Fn(&Shared) -> f64,
) -> Result<(), RankError> {
    let total: usize = states.clone().map(|state| state.elements).sum();
    for first in (0..total).step_by(bucket.len()) {
        let end = total.min(first + bucket.len());
        // Each state's part of this bucket, and where that lies in it.
        let pieces = || {
            let placed = states.clone().scan(0, |at, state| Some((std::mem::replace(at, *at + state.elements), state)));
            placed.filter_map(|(at, state)| {
                let (from, to, size) = (at.max(first), end.min(at + state.elements), state.dtype.size());
                // SAFETY: the range lies in the state, and each slice is dropped before the next is made.
                let bytes =
                    || unsafe { slice::from_raw_parts_mut(state.start.add((from - at) * size), (to - from) * size) };
                (from < to).then(|| (state, bytes(), from - first..to - first))
            })
        };
        let mut fill = |room: &mut [u8]| {
            let room = cast_slice_mut(room);
            pieces().for_each(|(state, bytes, place)| T::load(&mut room[place], state.dtype, bytes, factor(state)));
        };
        let mut drain = |sums: &[u8]| {
            pieces().for_each(|(state, bytes, place)| T::store(&cast_slice(sums)[place], state.dtype, bytes));
        };
        collectives.all_reduce_between(T::bucket(&mut bucket[..end - first]), &mut fill, &mut drain)?;
    }
    Ok(())
}

/// What a bucket holds.
trait Number: Pod {
    fn bucket(values: &mut [Self]) -> Bucket<'_>;
    fn load(values: &mut [Self], dtype: DType, bytes: &[u8], factor: f64);
    fn store(values: &[Self], dtype: DType, bytes: &mut [u8]);
}

impl Number for f32 {
    fn bucket(values: &mut [Self]) -> Bucket<'_> {
        Bucket::F32(values)
    }

    fn load(values: &mut [Self], dtype: DType, bytes: &[u8], factor: f64) {
        match dtype {
            DType::F16 => scale::<f16, _>(values, bytes, factor as Self),
            DType::BF16 => scale::<bf16, _>(values, bytes, factor as Self),
            _ => scale::<Self, _>(values, bytes, factor as Self),
        }
    }

    fn store(values: &[Self], dtype: DType, bytes: &mut [u8]) {
        match dtype {
            DType::F16 => cast_slice_mut(bytes).iter_mut().zip(values).for_each(|(to, &x)| *to = f16::from_f32(x)),
            DType::BF16 => cast_slice_mut(bytes).iter_mut().zip(values).for_each(|(to, &x)| *to = bf16::from_f32(x)),
            _ => bytes.copy_from_slice(cast_slice(values)),
        }
    }
}

impl Number for f64 {
    fn bucket(values: &mut [Self]) -> Bucket<'_> {
        Bucket::F64(values)
    }

    fn load(values: &mut [Self], _: DType, bytes: &[u8], factor: f64) {
        scale::<Self, _>(values, bytes, factor);
    }

    fn store(values: &[Self], _: DType, bytes: &mut [u8]) {
        bytes.copy_from_slice(cast_slice(values));
    }
}

fn scale<S: Pod + Into<T>, T: Copy + Mul<Output = T>>(values: &mut [T], bytes: &[u8], factor: T) {
    values.iter_mut().zip(cast_slice::<_, S>(bytes)).for_each(|(value, &stored)| *value = stored.into() * factor);
}
