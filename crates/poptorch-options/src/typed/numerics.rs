use super::Field;
use crate::Options;
use crate::table::row;
use crate::value::Value;

/// Whether neighbouring ops are merged into one pass over their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fusion {
    /// They are, which is faster.
    Enabled,
    /// Each runs alone, and so has its own line in a profile.
    Disabled,
}

choice! {
    /// How much the graph is rewritten.
    PatternsLevel {
        /// Ops are not fused, unless [`Options::with_fusion`] asks for it.
        NoPatterns,
        /// The same.
        Minimal,
        /// Every rewrite is made.
        Default,
        /// The same.
        All,
    }
}

choice! {
    /// The type of the partial sums in products and convolutions of 16-bit floats.
    PartialsType {
        /// f32.
        Float,
        /// 16 bits.
        Half,
    }
}

choice! {
    /// The gradients that automatic loss scaling looks at.
    TrackedGradients {
        /// All but those that only rearrange others.
        All,
        /// Those of convolutions and products.
        ConvAndMatmul,
        /// Those of tensors that the user names.
        UserSpecified,
    }
}

fields! {
    /// How much the graph is rewritten.
    "patterns_level" => patterns_level, with_patterns_level: PatternsLevel;
    /// The seed of random ops, dropout and stochastic rounding.
    "random_seed" => random_seed, with_random_seed: u64;
    /// Whether the state of the random numbers can be read and written.
    "enableLoadAndOffloadRNGState" => rng_state_access, with_rng_state_access: bool;
    /// Whether rounding to 16-bit floats goes up or down at random.
    "enableStochasticRounding" => stochastic_rounding, with_stochastic_rounding: bool;
    /// Whether a step stops at the op that makes a NaN or an infinity.
    "enableFloatingPointChecks" => floating_point_checks, with_floating_point_checks: bool;
    /// Whether the loss scale adapts to the size of the gradients.
    "automaticLossScalingSettings.enabled" => automatic_loss_scaling, with_automatic_loss_scaling: bool;
    /// The size from which a gradient counts as large, as a fraction of the maximum of its type.
    "automaticLossScalingSettings.binEdgeLocation" => loss_scaling_bin_edge, with_loss_scaling_bin_edge: f64;
    /// The share of large gradients above which the loss scale is halved. Otherwise it is doubled.
    "automaticLossScalingSettings.thresholdUpperCountProportion" =>
        loss_scaling_threshold, with_loss_scaling_threshold: f64;
    /// The steps from one change of the loss scale to the next.
    "automaticLossScalingSettings.updatePeriod" => loss_scaling_update_period, with_loss_scaling_update_period: usize;
    /// The gradients that automatic loss scaling looks at.
    "automaticLossScalingSettings.gradientTensorTrackingMethod" =>
        tracked_gradients, with_tracked_gradients: TrackedGradients;
    /// Whether the loss scale is kept in f32 in a 16-bit model.
    "ensureFp32LossScaleTensor" => f32_loss_scale, with_f32_loss_scale: bool;
    /// Whether a version of a custom op that says it is outdated in the model's opset is refused.
    "strictOpVersions" => strict_op_versions, with_strict_op_versions: bool;
    /// Whether a softmax skips subtracting the maximum.
    "enableNonStableSoftmax" => non_stable_softmax, with_non_stable_softmax: bool;
    /// Whether a norm finds its variance from the deviations about the mean, and not in one pass.
    "enableStableNorm" => stable_norm, with_stable_norm: bool;
    /// Whether the groups of a group norm are made of channels a stride apart.
    "groupNormStridedChannelGrouping" => strided_channel_grouping, with_strided_channel_grouping: bool;
    /// Whether 64-bit integers are kept in 32 bits.
    "enableSupportedDataTypeCasting" => narrow_integers, with_narrow_integers: bool;
}

impl Options {
    /// Whether ops are fused. Its key is `enable_fusion`.
    pub fn fusion(&self) -> Fusion {
        let by_level = || !matches!(self.patterns_level(), PatternsLevel::NoPatterns | PatternsLevel::Minimal);
        let is_enabled = Option::read(self, row!("enable_fusion")).unwrap_or_else(by_level);
        if is_enabled { Fusion::Enabled } else { Fusion::Disabled }
    }

    /// Sets [`fusion`](Self::fusion).
    #[must_use]
    pub fn with_fusion(self, fusion: Fusion) -> Self {
        self.with(row!("enable_fusion"), Value::Flag(fusion == Fusion::Enabled))
    }

    /// The type of the partial sums in products. Its keys are `partialsTypeMatMuls` and `matmulOptions`.
    pub fn matmul_partials(&self) -> PartialsType {
        partials(self.text(row!("partialsTypeMatMuls")).or(self.entry(row!("matmulOptions"), "partialsType")))
    }

    /// Sets [`matmul_partials`](Self::matmul_partials).
    #[must_use]
    pub fn with_matmul_partials(self, partials: PartialsType) -> Self {
        self.with(row!("partialsTypeMatMuls"), partials.value(row!("partialsTypeMatMuls")))
    }

    /// The type of the partial sums in convolutions. Its key is `convolutionOptions`.
    pub fn convolution_partials(&self) -> PartialsType {
        partials(self.entry(row!("convolutionOptions"), "partialsType"))
    }

    /// Sets [`convolution_partials`](Self::convolution_partials).
    #[must_use]
    pub fn with_convolution_partials(self, partials: PartialsType) -> Self {
        let word = if partials == PartialsType::Half { "half" } else { "float" };
        self.with(row!("convolutionOptions"), Value::Entries([("partialsType".into(), word.into())].into()))
    }

    /// The type of the partial sums in an LSTM's products. Its key is `lstmOptions`.
    pub fn lstm_partials(&self) -> PartialsType {
        partials(self.entry(row!("lstmOptions"), "partialsType"))
    }

    /// The share of an IPU's tile memory that an LSTM's products may use, if it is set. Its key is `lstmOptions`.
    pub fn lstm_memory_proportion(&self) -> Option<f64> {
        self.entry(row!("lstmOptions"), "availableMemoryProportion")?.parse().ok()
    }

    /// The tensors for [`TrackedGradients::UserSpecified`]. Its key is `automaticLossScalingSettings.toTrackTensors`.
    pub fn tracked_tensors(&self) -> &[String] {
        self.items(row!("automaticLossScalingSettings.toTrackTensors"))
    }

    /// Has automatic loss scaling look only at the gradients of tensors that are named, and names one more.
    #[must_use]
    pub fn with_tracked_tensor(self, name: impl Into<String>) -> Self {
        let named = self.with(row!("automaticLossScalingSettings.toTrackTensors"), Value::Items(vec![name.into()]));
        named.with_tracked_gradients(TrackedGradients::UserSpecified)
    }
}

fn partials(word: Option<&str>) -> PartialsType {
    if word == Some("half") { PartialsType::Half } else { PartialsType::Float }
}
