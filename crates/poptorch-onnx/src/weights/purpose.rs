//! What each op does with each of its inputs.

use poptorch_tensor::DType;

use crate::proto::{NodeProto, is_standard};
use crate::tensor::element_type;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Purpose {
    /// A layer's weight, scale or bias.
    Parameter,
    /// A batch norm's running mean or variance.
    Statistic,
    /// Rows that are looked up: an embedding, or a fixed table.
    Table,
    /// A bound, a ratio, an exponent, a quantisation scale or the like.
    Setting,
    /// A first state, an attention mask or a grid, which a gradient reaches but which is seldom learnt.
    Context,
    /// Sizes or axes, which must be known when the model is compiled.
    Shape,
    /// It is compared or rounded, so no gradient comes back.
    Decision,
    /// Only its type is read.
    Type,
    Operand,
}

impl Purpose {
    pub(super) fn of(node: &NodeProto, input: usize) -> Self {
        let fused = (!is_standard(node.domain())).then(|| Self::in_fused(node.op_type(), input)).flatten();
        fused.unwrap_or_else(|| match node.op_type() {
            "Cast" if !casts_to_float(node) => Self::Decision,
            op => Self::in_standard(op, input),
        })
    }

    pub(super) fn takes_gradient(self) -> bool {
        matches!(self, Self::Parameter | Self::Table | Self::Context | Self::Operand)
    }

    fn in_standard(op: &str, input: usize) -> Self {
        match (op, input) {
            ("BatchNormalization", 3 | 4) => Self::Statistic,

            ("Conv" | "ConvTranspose" | "Gemm" | "MatMul" | "Einsum" | "PRelu", 1..) => Self::Parameter,
            ("DeformConv" | "GroupedMatMul", 1 | 3) | ("CausalConvWithState", 1 | 2) => Self::Parameter,
            ("RNN" | "GRU" | "LSTM", 1..=3 | 7) => Self::Parameter,
            ("LpNormalization" | "MeanVarianceNormalization", _) => Self::Operand,
            (_, 1..) if op.ends_with("Normalization") => Self::Parameter,
            ("Gather", 0) => Self::Table,

            ("RNN" | "GRU" | "LSTM", 5 | 6) | ("Attention", 3..) | ("GridSample", 1) => Self::Context,
            ("CausalConvWithState" | "LinearAttention", 3) | ("TensorScatter", 0) => Self::Context,

            ("Clip" | "Dropout" | "Pow" | "Mod" | "OneHot" | "RotaryEmbedding" | "STFT", 1..) => Self::Setting,
            ("RoiAlign" | "MaxRoiPool" | "QuantizeLinear" | "DequantizeLinear", 1..) => Self::Setting,
            ("Pad" | "NegativeLogLikelihoodLoss" | "SoftmaxCrossEntropyLoss", 2) => Self::Setting,
            ("NonMaxSuppression", 2..) | ("MelWeightMatrix", _) => Self::Setting,
            _ if op.starts_with("QLinear") => Self::Setting,

            ("Expand" | "Pad" | "Reshape" | "Slice" | "Split" | "Squeeze" | "Unsqueeze", 1..) => Self::Shape,
            ("Resize" | "Upsample" | "Tile" | "TopK" | "Trilu" | "CenterCropPad" | "Col2Im", 1..) => Self::Shape,
            ("AffineGrid" | "DFT" | "SequenceAt" | "SplitToSequence", 1..) => Self::Shape,
            ("ConstantOfShape" | "Range", _) => Self::Shape,
            (_, 1) if op.starts_with("Reduce") => Self::Shape,

            ("Equal" | "Less" | "LessOrEqual" | "Greater" | "GreaterOrEqual" | "IsNaN" | "IsInf", _) => Self::Decision,
            ("ArgMax" | "ArgMin" | "Hardmax" | "NonZero" | "NonMaxSuppression" | "OneHot", _) => Self::Decision,
            ("Sign" | "Floor" | "Ceil" | "Round" | "Bernoulli" | "Multinomial" | "BitCast", _) => Self::Decision,

            ("Shape" | "Size" | "EyeLike" | "RandomNormalLike" | "RandomUniformLike", _) => Self::Type,
            ("CastLike", 1) => Self::Type,
            _ => Self::Operand,
        }
    }

    /// The ops of `com.microsoft`, where they differ from any standard op of the same name.
    fn in_fused(op: &str, input: usize) -> Option<Self> {
        Some(match (op, input) {
            ("Attention", 1 | 2) | ("MultiHeadAttention", 3) | ("MatMulNBits", 5) => Self::Parameter,
            ("EmbedLayerNormalization", 2..=6) | ("FusedConv", 1 | 2) => Self::Parameter,
            ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", 2..) => Self::Parameter,
            ("SkipLayerNormalization" | "SkipSimplifiedLayerNormalization", _) => Self::Operand,
            ("BiasGelu" | "FastGelu" | "BiasSplitGelu" | "BiasAdd" | "BiasDropout", 1) => Self::Parameter,
            ("FusedMatMul" | "FusedGemm" | "GemmFastGelu" | "NhwcConv" | "GroupNorm", 1..) => Self::Parameter,
            ("MultiHeadAttention", 4..) | ("GroupQueryAttention", 3 | 4) => Self::Context,
            ("GroupQueryAttention", 7 | 8) => Self::Setting,
            ("MatMulNBits" | "DynamicQuantizeMatMul" | "DynamicQuantizeLSTM" | "MatMulIntegerToFloat", 1..) => {
                Self::Setting
            }
            ("QAttention" | "QGemm" | "QEmbedLayerNormalization" | "GatherBlockQuantized", _) => Self::Setting,
            _ => return None,
        })
    }
}

fn casts_to_float(node: &NodeProto) -> bool {
    let to = node.attribute.iter().find(|attribute| attribute.name() == "to");
    to.is_none_or(|to| element_type(to.i(), "").map_or(true, DType::is_float))
}
