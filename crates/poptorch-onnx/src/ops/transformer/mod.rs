//! The ops of transformers: the standard ones, and the fused ones that ONNX Runtime's optimisers write.

mod activations;
mod attention;
mod flex_attention;
mod fused_attention;
mod fused_layers;
mod grouped_attention;
mod heads;
mod norms;
mod recurrences;
mod rotary;

use poptorch_ir::Builder as B;

pub(super) use self::fused_attention::attend_projected;
use super::Table;
use super::elementwise::unary;

pub(super) const OPS: Table = &[
    ("Attention", 23, attention::attention),
    ("CausalConvWithState", 27, recurrences::causal_conv),
    ("GeGLU", 29, activations::geglu),
    ("Gelu", 20, activations::gelu),
    // ONNX Runtime had it in this domain before the standard took it up in opset 17.
    ("LayerNormalization", 1, norms::layer_norm),
    ("LinearAttention", 27, recurrences::linear_attention),
    ("LogSoftmax", 1, |n| activations::softmax(n, B::log_softmax)),
    ("RMSNormalization", 23, norms::rms_norm),
    ("RotaryEmbedding", 23, rotary::standard),
    ("SimplifiedLayerNormalization", 1, norms::rms_norm),
    ("Softmax", 1, |n| activations::softmax(n, B::softmax)),
    ("SwiGLU", 28, activations::swiglu),
    ("ai.onnx.preview.FlexAttention", 1, flex_attention::attention),
    ("com.microsoft.Attention", 1, fused_attention::with_projection),
    ("com.microsoft.BiasGelu", 1, |n| activations::with_bias(n, B::gelu)),
    ("com.microsoft.BiasSoftmax", 1, activations::bias_softmax),
    ("com.microsoft.EmbedLayerNormalization", 1, norms::embed),
    ("com.microsoft.FastGelu", 1, |n| activations::with_bias(n, B::gelu_tanh)),
    ("com.microsoft.FusedConv", 1, fused_layers::conv),
    ("com.microsoft.FusedGemm", 1, fused_layers::gemm),
    ("com.microsoft.FusedMatMul", 1, fused_layers::matmul),
    ("com.microsoft.Gelu", 1, |n| unary(n, B::gelu)),
    ("com.microsoft.GroupQueryAttention", 1, grouped_attention::attention),
    ("com.microsoft.MultiHeadAttention", 1, fused_attention::multi_head),
    ("com.microsoft.QuickGelu", 1, activations::quick_gelu),
    ("com.microsoft.RotaryEmbedding", 1, rotary::fused),
    ("com.microsoft.SkipLayerNormalization", 1, |n| norms::skip(n, norms::Kind::Layer)),
    ("com.microsoft.SkipSimplifiedLayerNormalization", 1, |n| norms::skip(n, norms::Kind::Rms)),
];
