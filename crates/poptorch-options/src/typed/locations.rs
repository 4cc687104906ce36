//! Where tensors are kept on an IPU, and how they get there.

use crate::table::{Row, row};
use crate::value::Value;
use crate::{ExecutionMode, Options};

/// Tensors that are given a location together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TensorClass {
    /// What ops compute.
    Activation,
    /// Weights.
    Weight,
    /// The optimizer's state.
    Optimizer,
    /// Accumulated gradients.
    Accumulator,
}

/// One thing about where a [`TensorClass`] is kept on an IPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LocationField {
    /// Whether it stays in the tiles' memory.
    OnChip(bool),
    /// Whether each replica keeps only its share.
    ReplicatedTensorSharding(bool),
    /// Whether it is loaded through the tiles that only move data.
    IoTilesToLoad(bool),
    /// Whether it is stored on those tiles.
    IoTilesToStore(bool),
    /// Smaller tensors stay on chip.
    MinElementsForOffChip(usize),
    /// Smaller tensors are not shared out.
    MinElementsForReplicatedTensorSharding(usize),
}

/// All that is settled about where a [`TensorClass`] is kept. Each field is that of the [`LocationField`] like it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "`LocationField` documents them")]
pub struct TensorLocation {
    pub on_chip: bool,
    pub replicated_tensor_sharding: bool,
    pub io_tiles_to_load: bool,
    pub io_tiles_to_store: bool,
    pub min_elements_for_off_chip: usize,
    pub min_elements_for_replicated_tensor_sharding: usize,
}

/// The loop within which an input or an output is streamed while the IPU computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Overlap {
    /// None: the IPU waits for it.
    None,
    /// That over the micro-batches of one weight update.
    Accumulation,
    /// That over the device iterations too.
    Iterations,
}

fields! {
    /// The tiles of each IPU that only move data.
    "numIOTiles" => io_tiles, with_io_tiles: usize;
}

impl Options {
    /// Where `class` is kept. Phased execution keeps everything off chip unless `onChip` is set.
    pub fn tensor_location(&self, class: TensorClass) -> TensorLocation {
        let number = |name: &str| self.entry(class.row(), name).and_then(|text| text.parse::<usize>().ok());
        let is_on = |name: &str| number(name) == Some(1);
        TensorLocation {
            on_chip: number("onChip").map_or(self.strategy() != Some(ExecutionMode::Phased), |on| on == 1),
            replicated_tensor_sharding: is_on("useReplicatedTensorSharding"),
            io_tiles_to_load: is_on("useIOTilesToLoad"),
            io_tiles_to_store: is_on("useIOTilesToStore"),
            min_elements_for_off_chip: number("minElementsForOffChip").unwrap_or(2),
            min_elements_for_replicated_tensor_sharding: number("minElementsForReplicatedTensorSharding")
                .unwrap_or(8192),
        }
    }

    /// Sets one thing about where `class` is kept. The keys are `location_weight` and its like.
    #[must_use]
    pub fn with_tensor_location(self, class: TensorClass, field: LocationField) -> Self {
        let (name, value) = match field {
            LocationField::OnChip(on) => ("onChip", on.into()),
            LocationField::ReplicatedTensorSharding(on) => ("useReplicatedTensorSharding", on.into()),
            LocationField::IoTilesToLoad(on) => ("useIOTilesToLoad", on.into()),
            LocationField::IoTilesToStore(on) => ("useIOTilesToStore", on.into()),
            LocationField::MinElementsForOffChip(least) => ("minElementsForOffChip", least),
            LocationField::MinElementsForReplicatedTensorSharding(least) => {
                ("minElementsForReplicatedTensorSharding", least)
            }
        };
        self.with(class.row(), Value::Entries([(name.into(), value.to_string())].into()))
    }

    /// The inputs that have an [`Overlap`], by name. Its key is `overlapped_inputs`.
    pub fn overlapped_inputs(&self) -> impl Iterator<Item = (&str, Overlap)> {
        self.overlaps(row!("overlapped_inputs"))
    }

    /// Adds to [`overlapped_inputs`](Self::overlapped_inputs).
    #[must_use]
    pub fn with_overlapped_input(self, name: &str, overlap: Overlap) -> Self {
        self.with(row!("overlapped_inputs"), overlap.entry(name))
    }

    /// The outputs that have an [`Overlap`], by name. Its key is `overlapped_outputs`.
    pub fn overlapped_outputs(&self) -> impl Iterator<Item = (&str, Overlap)> {
        self.overlaps(row!("overlapped_outputs"))
    }

    /// Adds to [`overlapped_outputs`](Self::overlapped_outputs).
    #[must_use]
    pub fn with_overlapped_output(self, name: &str, overlap: Overlap) -> Self {
        self.with(row!("overlapped_outputs"), overlap.entry(name))
    }

    fn overlaps(&self, row: Row) -> impl Iterator<Item = (&str, Overlap)> {
        let entries = if let Value::Entries(entries) = self.stored(row) { Some(entries) } else { None };
        entries.into_iter().flatten().filter_map(|(name, word)| {
            let overlap = [Overlap::Accumulation, Overlap::Iterations].into_iter().find(|it| it.word() == word)?;
            Some((name.as_str(), overlap))
        })
    }
}

impl Overlap {
    fn word(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Accumulation => "accumulation",
            Self::Iterations => "iterations",
        }
    }

    fn entry(self, name: &str) -> Value {
        Value::Entries([(name.into(), self.word().into())].into())
    }
}

impl TensorClass {
    fn row(self) -> Row {
        match self {
            Self::Activation => row!("location_activation"),
            Self::Weight => row!("location_weight"),
            Self::Optimizer => row!("location_optimizer"),
            Self::Accumulator => row!("location_accumulator"),
        }
    }
}
