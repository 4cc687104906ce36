use super::{ANY_WHOLE, POSITIVE};
use crate::domain::Domain::{self, Choice, Fields, Flag, List, Map, Real, Text, Word};
use crate::key::Initial::{Auto, Is};
use crate::key::Support::{Effect, Needless, Setup};

const PARTIALS: Domain = Word(&["float", "half"]);
const LSTM: Domain = Fields(&[
    ("partialsType", PARTIALS),
    ("availableMemoryProportion", Real(0.0, 1.0)),
    ("inferenceOnly", Flag),
    ("preCalcWeights", Flag),
    ("recomputationMode", Word(&["none", "cellAndTanh", "full"])),
    ("rnnStepsPerWU", POSITIVE),
    ("weightAccumulatorsType", Word(&["float"])),
]);

section! { "Numerics";
    "enable_fusion": Flag, Auto("true unless patterns_level is below Default"), Effect,
        "Whether neighbouring ops are merged into one pass over their data. It can change rounding.";
    "patterns_level": Choice(0, &["NoPatterns", "Minimal", "Default", "All"]), Is("Default"), Effect,
        "How much the graph is rewritten: the two lower levels leave out fusion. Setting it empties patterns.";
    "patterns": Map(&Text, &Flag), Is(""), Needless,
        "Switches for PopART's rewrites by name. None of those rewrites exists here.";
    "random_seed": ANY_WHOLE, Is("0"), Setup,
        "The seed of random ops, dropout and stochastic rounding.";
    "enableLoadAndOffloadRNGState": Flag, Is("true"), Setup,
        "Whether the state of the random numbers can be read and written.";
    "enableStochasticRounding": Flag, Is("false"), Effect,
        "Rounds to 16-bit floats up or down at random, so that small updates survive on average.";
    "enableFloatingPointChecks": Flag, Is("false"), Effect,
        "Stops a step at the op that makes a NaN or an infinity.";
    "partialsTypeMatMuls": PARTIALS, Auto("that of matmulOptions, else float"), Effect,
        "The type of the partial sums in products of 16-bit matrices. On the CPU, half is slower.";
    "matmulOptions": Fields(&[("partialsType", PARTIALS)]), Is(""), Effect,
        "Another way to set partialsTypeMatMuls. Its other entries in PopTorch are for Poplar's planner.";
    "convolutionOptions": Fields(&[("partialsType", PARTIALS)]), Is(""), Effect,
        "The type of the partial sums in 16-bit convolutions. Its other entries in PopTorch are for Poplar's planner.";
    "lstmOptions": LSTM, Is(""), Effect,
        "An LSTM's partial sums, and its products' share of a tile. The rest tune a loop that is unrolled here.";
    "automaticLossScalingSettings.enabled": Flag, Is("false"), Effect,
        "Adapts the loss scale to the size of the gradients.";
    "automaticLossScalingSettings.binEdgeLocation": Real(0.0, 1.0), Is("0.125"), Effect,
        "The size from which a gradient counts as large, as a fraction of the maximum of its type.";
    "automaticLossScalingSettings.thresholdUpperCountProportion": Real(0.0, 1.0), Is("1e-7"), Effect,
        "The share of large gradients above which the scale is halved. Otherwise it is doubled.";
    "automaticLossScalingSettings.updatePeriod": POSITIVE, Is("1"), Effect,
        "The steps from one change of the scale to the next.";
    "automaticLossScalingSettings.gradientTensorTrackingMethod":
        Choice(0, &["AllNonViewChangingGradientTensors", "ConvAndMatmulGradients", "GradientsOfUserSpecifiedTensors"]),
        Is("AllNonViewChangingGradientTensors"), Effect,
        "Which gradients are looked at. The last choice takes the names in the next option.";
    "automaticLossScalingSettings.toTrackTensors": List(&Text), Is(""), Effect,
        "The weights and other tensors whose gradients are looked at, by name.";
    "ensureFp32LossScaleTensor": Flag, Is("false"), Effect,
        "Keeps the loss scale in f32 in a 16-bit model.";
    "strictOpVersions": Flag, Is("true"), Effect,
        "Refuses a version of a custom op that says it is outdated in the model's opset.";
    "enableNonStableSoftmax": Flag, Is("false"), Effect,
        "Skips subtracting the maximum in a softmax, which then overflows on large scores.";
    "enableStableNorm": Flag, Is("true"), Effect,
        "Finds a variance from deviations about the mean; if false, in one pass. PopTorch's default is false.";
    "groupNormStridedChannelGrouping": Flag, Is("false"), Effect,
        "Makes the groups of a group norm from channels a stride apart, unlike PyTorch.";
    "enableSupportedDataTypeCasting": Flag, Is("false"), Effect,
        "Keeps 64-bit integers in 32 bits, and stops at one that does not fit. PopTorch's default is true.";
}
