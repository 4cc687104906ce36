//! Examples, split and cut into batches.

use std::collections::HashSet;
use std::iter::FusedIterator;
use std::ops::Range;

use poptorch_tensor::{Tensor, TensorType};

use crate::shuffle::{Purpose, permutation};
use crate::{DataError, Rows};

/// Named arrays whose first axes count the same examples, or rows. There is always at least one row.
///
/// Clones share the arrays.
#[derive(Clone, Debug)]
pub struct Dataset {
    arrays: Vec<(String, Rows)>,
    rows: usize,
}

/// Some rows of a [`Dataset`], in memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Batch {
    tensors: Vec<(String, Tensor)>,
    rows: usize,
}

/// The order in which [`Dataset::batches`] visits the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// As they are stored.
    Sequential,
    /// Shuffled, in the same way on every machine.
    Shuffled {
        /// The run's seed.
        seed: u64,
        /// Each epoch has an order of its own, which does not depend on the epochs before it.
        epoch: u64,
    },
}

impl Dataset {
    /// Gathers tensors or streamed [`Rows`] that have distinct names and agree on their first axis.
    pub fn new(arrays: impl IntoIterator<Item = (impl Into<String>, impl Into<Rows>)>) -> Result<Self, DataError> {
        let arrays: Vec<(String, Rows)> = arrays.into_iter().map(|(name, array)| (name.into(), array.into())).collect();
        let (first, array) = arrays.first().ok_or(DataError::NoData)?;
        let rows = rows_of(first, array)?;
        let mut names = HashSet::new();
        for (name, array) in &arrays {
            if !names.insert(name) {
                return Err(DataError::DuplicateName { name: name.clone() });
            }
            let other_rows = rows_of(name, array)?;
            if other_rows != rows {
                let (first, other) = (first.clone(), name.clone());
                return Err(DataError::RowCounts { first, first_rows: rows, other, other_rows });
            }
        }
        if arrays.iter().all(|(_, array)| array.shape().elements() == 0) {
            return Err(DataError::NoData);
        }
        Ok(Self { arrays, rows })
    }

    /// The number of examples.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The array called `name`.
    pub fn get(&self, name: &str) -> Option<&Rows> {
        self.iter().find_map(|(known, array)| (known == name).then_some(array))
    }

    /// The names and arrays, in the order they were given.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Rows)> + Clone {
        self.arrays.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The names and types of a batch of so many `rows`.
    pub fn batch_types(&self, rows: usize) -> Vec<(&str, TensorType)> {
        self.iter().map(|(name, array)| (name, array.batch_type(rows))).collect()
    }

    /// Whether any of its arrays is read as it is needed.
    pub fn is_streamed(&self) -> bool {
        self.iter().any(|(_, array)| array.in_memory().is_none())
    }

    /// Holds back a random `fraction` of the rows, rounded to the nearest row, and returns `(kept, held back)`.
    ///
    /// Rows stay in their order within each part. It is an error if either part would be empty.
    pub fn split(&self, fraction: f64, seed: u64) -> Result<(Self, Self), DataError> {
        if !(fraction > 0.0 && fraction < 1.0) {
            return Err(DataError::Fraction { fraction });
        }
        let count = (fraction * self.rows as f64).round() as usize;
        if count == 0 || count >= self.rows {
            return Err(DataError::EmptySplit { fraction, rows: self.rows });
        }
        let mut order = permutation(self.rows, Purpose::Split, seed, 0);
        let (held_back, kept) = order.split_at_mut(count);
        held_back.sort_unstable();
        kept.sort_unstable();
        Ok((self.subset(kept)?, self.subset(held_back)?))
    }

    /// One pass over every row, `batch_size` at a time. The last batch has whatever rows are left.
    pub fn batches(&self, batch_size: usize, order: Order) -> Result<Batches<'_>, DataError> {
        if batch_size == 0 {
            return Err(DataError::ZeroBatchSize);
        }
        let rows = self.row_numbers(order);
        Ok(Batches { dataset: self, rows, batch_size, remaining: 0..self.rows.div_ceil(batch_size) })
    }

    /// Every row's number, in `order`.
    pub fn row_numbers(&self, order: Order) -> Vec<usize> {
        match order {
            Order::Sequential => (0..self.rows).collect(),
            Order::Shuffled { seed, epoch } => permutation(self.rows, Purpose::Batches, seed, epoch),
        }
    }

    /// A copy of the `rows` with these numbers, of which there must be at least one.
    pub fn select(&self, rows: &[usize]) -> Result<Batch, DataError> {
        if rows.is_empty() {
            return Err(DataError::NoData);
        }
        let tensors = self.iter().map(|(name, array)| Ok((name.into(), array.select(rows)?)));
        Ok(Batch { tensors: tensors.collect::<Result<_, DataError>>()?, rows: rows.len() })
    }

    fn subset(&self, rows: &[usize]) -> Result<Self, DataError> {
        let arrays = self.iter().map(|(name, array)| Ok((name.into(), array.subset(rows)?)));
        Ok(Self { arrays: arrays.collect::<Result<_, DataError>>()?, rows: rows.len() })
    }
}

impl Batch {
    /// The number of examples.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The tensor called `name`.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.iter().find_map(|(known, tensor)| (known == name).then_some(tensor))
    }

    /// The names and tensors, in the dataset's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Tensor)> + Clone {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

impl IntoIterator for Dataset {
    type Item = (String, Rows);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.arrays.into_iter()
    }
}

fn rows_of(name: &str, array: &Rows) -> Result<usize, DataError> {
    array.shape().first().copied().ok_or_else(|| DataError::NoRowAxis { name: name.into() })
}

/// The iterator of [`Dataset::batches`]. Batches that are skipped, as when a run resumes, are never read.
#[derive(Clone, Debug)]
pub struct Batches<'a> {
    dataset: &'a Dataset,
    rows: Vec<usize>,
    batch_size: usize,
    remaining: Range<usize>,
}

impl Iterator for Batches<'_> {
    type Item = Result<Batch, DataError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<Self::Item> {
        let rows = self.rows.chunks(self.batch_size).nth(self.remaining.nth(skipped)?)?;
        Some(self.dataset.select(rows))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.remaining.size_hint()
    }
}

impl ExactSizeIterator for Batches<'_> {}

impl FusedIterator for Batches<'_> {}
