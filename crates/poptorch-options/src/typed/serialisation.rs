use crate::Options;
use crate::table::row;
use crate::value::Value;

/// How the option `serialized_matmuls` has a product of `[m, k]` by `[k, n]` cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MatmulPieces {
    /// Which size is cut: 0 for `m`, 1 for `k` and 2 for `n`.
    pub size: usize,
    /// The number of pieces.
    pub factor: usize,
    /// Whether the pieces of a product of 16-bit floats are added up in `f32`.
    pub keeps_precision: bool,
}

impl MatmulPieces {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (mode, rest) = text.split_once(':')?;
        let size = ["input_channels", "reducing_dim", "output_channels"].iter().position(|known| *known == mode)?;
        let exact = rest.strip_suffix(":keep_precision");
        Some(Self { size, factor: exact.unwrap_or(rest).parse().ok()?, keeps_precision: exact.is_some() })
    }
}

fields! {
    /// The slices into which a micro-batch is cut, to save memory. Below 2 it stays whole.
    "batchSerializationSettings.factor" => batch_serialisation, with_batch_serialisation: usize;
    /// Whether the slices of a micro-batch are joined where the IPU changes.
    "batchSerializationSettings.concatOnVirtualGraphChange" => join_between_ipus, with_join_between_ipus: bool;
    /// Whether the slices of a micro-batch are joined where the phase changes.
    "batchSerializationSettings.concatOnExecutionPhaseChange" => join_between_phases, with_join_between_phases: bool;
    /// Whether the slices of a micro-batch are joined where the stage changes.
    "batchSerializationSettings.concatOnPipelineStageChange" => join_between_stages, with_join_between_stages: bool;
    /// Whether the matrix products that are marked or named for it are made in pieces.
    "enableSerializedMatmuls" => matmul_serialisation, with_matmul_serialisation: bool;
}

impl Options {
    /// The globs of the layers whose matrix products are made in pieces, and how. Its key is `serialized_matmuls`.
    pub fn serialised_matmuls(&self) -> impl Iterator<Item = (&str, MatmulPieces)> {
        let entries = if let Value::Entries(all) = self.stored(row!("serialized_matmuls")) { Some(all) } else { None };
        entries.into_iter().flatten().filter_map(|(glob, text)| Some((glob.as_str(), MatmulPieces::parse(text)?)))
    }
}
