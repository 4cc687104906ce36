//! Setting options by their keys.

use std::collections::HashSet;

use poptorch_options::{
    DotCheck, Fusion, InputGrouping, InstructionSet, Key, Kind, LocationField, MeanStrategy, OptionError, Options,
    OutputMode, PartialsType, PatternsLevel, Reduction, SyntheticData, TensorClass, TrackedGradients,
};

use crate::options;

#[test]
fn an_ipu_version_is_a_name_a_number_or_a_file() {
    for (given, expected) in [
        ("1", Some("ipu1")),
        ("21", Some("ipu21")),
        ("IPU2", Some("ipu2")),
        ("bow", Some("bow")),
        ("ipu:Mine.toml", Some("ipu:Mine.toml")),
        ("18446744073709551615", None),
    ] {
        let set = options(&format!("ipu_version={given}"));
        assert_eq!(set.ipu_version(), expected, "{given}");
        assert_eq!(Options::default().with_ipu_version(given), set, "{given}");
        assert_eq!(Options::from_toml(&set.to_toml()).unwrap(), set, "{given}");
    }
    assert_eq!(Options::from_toml("ipu_version = 21").unwrap().ipu_version(), Some("ipu21"));
    for wrong in ["0", "3", "ipu", "ipu:", "2x", "my-ipu:file"] {
        assert!(Options::default().set("ipu_version", wrong).is_err(), "{wrong}");
        assert!(Options::default().with_ipu_version(wrong).check().is_err(), "{wrong}");
    }
}

#[test]
fn a_key_sets_what_its_method_sets() {
    let default = Options::default;
    for (settings, expected) in [
        ("threads=3", default().with_threads(3)),
        ("threads=3 threads=auto", default()),
        ("instruction_set=portable", default().with_instruction_set(InstructionSet::Portable)),
        ("instruction_set=avx512", default().with_instruction_set(InstructionSet::Avx512)),
        ("enable_fusion=false", default().with_fusion(Fusion::Disabled)),
        ("gradient_accumulation=2 accumulationFactor=4", default().with_gradient_accumulation(4)),
        ("output_mode=0", default().with_output_mode(OutputMode::Final)),
        ("output_mode=everyn", default().with_output_mode(OutputMode::EveryN)),
        ("output_mode=2", default().with_output_mode(OutputMode::All)),
        ("output_mode=3", default().with_output_mode(OutputMode::Sum)),
        ("accumulationAndReplicationReductionType=0", default().with_reduction(Reduction::Sum)),
        ("meanAccumulationAndReplicationReductionStrategy=0", default().with_mean_strategy(MeanStrategy::Running)),
        ("syntheticDataMode=2", default().with_synthetic_data(SyntheticData::RandomNormal)),
        ("input_cgt=2", default().with_input_grouping(InputGrouping::Orthogonal)),
        ("updatableNamedBuffers=a,b,a", default().with_updatable_named_buffer("a").with_updatable_named_buffer("b")),
        ("random_seed=18446744073709551615", default().with_random_seed(u64::MAX)),
        ("partialsTypeMatMuls=half", default().with_matmul_partials(PartialsType::Half)),
        ("partialsTypeMatMuls=half partialsTypeMatMuls=", default()),
        ("convolutionOptions.partialsType=half", default().with_convolution_partials(PartialsType::Half)),
        ("automaticLossScalingSettings.binEdgeLocation=0.5", default().with_loss_scaling_bin_edge(0.5)),
        (
            "automaticLossScalingSettings.gradientTensorTrackingMethod=1",
            default().with_tracked_gradients(TrackedGradients::ConvAndMatmul),
        ),
        ("patterns=A=true patterns_level=1", default().with_patterns_level(PatternsLevel::Minimal)),
        ("dotChecks=bwd0", default().with_dot_check(DotCheck::Bwd0)),
        ("enableEngineCaching=true cachePath=here", default().with_cache_dir("here")),
        ("available_memory_proportion=1=0.25", default().with_memory_proportion(1, 0.25)),
        ("location_weight.onChip=0", default().with_tensor_location(TensorClass::Weight, LocationField::OnChip(false))),
    ] {
        assert_eq!(options(settings), expected, "{settings}");
    }
}

#[test]
fn getters_give_what_was_set_or_follows_from_it() {
    assert_eq!(options("input_cgt=2").input_grouping(), InputGrouping::Orthogonal);
    assert_eq!(options("instruction_set=avx2").instruction_set(), Some(InstructionSet::Avx2));
    assert_eq!(options("matmulOptions=partialsType=half").matmul_partials(), PartialsType::Half);
    assert_eq!(options("matmulOptions=partialsType=half").convolution_partials(), PartialsType::Float);
    assert_eq!(options("patterns_level=Minimal").fusion(), Fusion::Disabled);
    assert_eq!(options("patterns_level=Minimal enable_fusion=true").fusion(), Fusion::Enabled);
    assert_eq!(options("available_memory_proportion.01=.5").memory_proportion(1), Some(0.5));
    assert!(options("dotChecks=ALL").has_dot_check(DotCheck::Fwd1));
    assert!(!options("dotChecks=Fwd0").has_dot_check(DotCheck::Fwd1));
}

#[test]
fn nothing_is_uninitialised() {
    let default = Options::default();
    assert_eq!((default.output_mode(), default.output_return_period(), default.device_iterations()), (None, 1, 1));
    assert_eq!((default.input_grouping(), default.input_group_size()), (InputGrouping::Consecutive, 1));
    assert_eq!((default.reduction(), default.mean_strategy()), (Reduction::Mean, MeanStrategy::Post));
    assert_eq!(["connection_type", "sync_pattern"].map(|key| default.get(key).unwrap()), ["Always", "Full"]);
}

#[test]
fn every_name_is_registered_once_and_takes_its_default() {
    let mut names = HashSet::new();
    for key in Key::all() {
        for name in [&[key.name()], key.aliases()].concat() {
            assert!(names.insert(name), "{name}");
            let mut options = Options::default();
            options.set(name, &key.default_value()).unwrap();
            assert_eq!(options.get(key.name()), Options::default().get(name));
            assert_eq!(options.check(), Ok(()));
        }
    }
}

#[test]
fn what_the_user_set_is_remembered() {
    let options = options("accumulationFactor=1 ipu_id=0").with_threads(2);
    assert_eq!(
        ["gradient_accumulation", "ipu_id", "use_model"].map(|key| options.is_set(key).unwrap()),
        [true, true, false]
    );
    let settings: Vec<_> = options.user_settings().map(|(key, value)| format!("{key}={value}")).collect();
    assert_eq!(settings, ["threads=2", "ipu_id=0", "gradient_accumulation=1"]);
}

#[test]
fn containers_grow_and_the_last_entry_wins() {
    for (settings, key, expected) in [
        ("engineOptions=a=1,b=2 engineOptions.a=3", "engineOptions", "a=3,b=2"),
        ("engineOptions.debug.trace=true", "engineOptions", "debug.trace=true"),
        ("customCodelets=a customCodelets=b,a", "customCodelets", "a,b,a"),
        ("dotChecks=Final dotChecks=Fwd0,Final", "dotChecks", "Final,Fwd0"),
        ("dotChecks=Final dotChecks=", "dotChecks", ""),
        ("", "hardwareInstrumentations", "Outer"),
        ("hardwareInstrumentations=1", "hardwareInstrumentations", "Inner"),
    ] {
        assert_eq!(options(settings).get(key).unwrap(), expected, "{settings}");
    }
}

#[test]
fn a_bad_value_is_refused_with_the_range_and_changes_nothing() {
    for (key, value, range) in [
        ("threads", "0", "auto or a whole number from 1 to 1024"),
        ("threads", "1x", "auto or a whole number from 1 to 1024"),
        ("threads", "-1", "auto or a whole number from 1 to 1024"),
        ("max_cached_programs", "18446744073709551617", "a whole number from 1 to 65536"),
        ("device_iterations", "4294967297", "a whole number from 1 to 2147483647"),
        ("device_iterations", "auto", "a whole number from 1 to 2147483647"),
        ("input_group_size", "0", "a whole number from 1 to 2147483647"),
        ("input_cgt", "0", "one of Consecutive (1), Orthogonal (2)"),
        ("input_cgt", "3", "one of Consecutive (1), Orthogonal (2)"),
        ("instruction_set", "sse", "auto or one of portable, portable8, portable16, avx2, avx512, neon"),
        ("constantWeights", "1", "true or false"),
        ("outlineThreshold", "NaN", "a number"),
        ("hardwareInstrumentations", "0,1x", "a list, each item one of Outer (0), Inner (1)"),
        ("matmulOptions", "half", "NAME=VALUE entries: partialsType = one of float, half"),
        ("matmulOptions", "partialType=half", "NAME=VALUE entries: partialsType = one of float, half"),
    ] {
        let mut options = Options::default();
        let message = options.set(key, value).unwrap_err().to_string();
        assert_eq!(message, format!("option `{key}` cannot be `{value}`; give {range}"));
        assert_eq!(options, Options::default());
    }
}

#[test]
fn a_value_of_another_kind_is_refused() {
    let mut options = Options::default();
    for (result, kinds) in [
        (options.insert_item("engineOptions", "lone"), (Kind::Map, Kind::List)),
        (options.insert_entry("customCodelets", "a", "b"), (Kind::List, Kind::Map)),
        (options.set_bool("device_iterations", true), (Kind::Integer, Kind::Bool)),
        (options.set_integer("outlineThreshold", 1), (Kind::Float, Kind::Integer)),
        (options.set_float("threads", 1.0), (Kind::Integer, Kind::Float)),
        (options.set_string("constantWeights", "true"), (Kind::Bool, Kind::String)),
    ] {
        assert!(matches!(result, Err(OptionError::Kind { expected, found, .. }) if (expected, found) == kinds));
    }
    assert_eq!(options, Options::default());
    options.set_integer("output_mode", 3).unwrap();
    options.insert_item("updatableNamedBuffers", "a,b").unwrap();
    assert_eq!(options, Options::default().with_output_mode(OutputMode::Sum).with_updatable_named_buffer("a,b"));
}

#[test]
fn a_slip_gets_a_suggestion_and_nonsense_does_not() {
    for (key, suggestion) in [
        ("thraeds", Some("threads")),
        ("num_threads", Some("threads")),
        ("enableFusion", Some("enable_fusion")),
        ("fusion", Some("enable_fusion")),
        ("deviceIterations", Some("device_iterations")),
        ("accumulation_factor", Some("accumulationFactor")),
        ("automaticLossScalingSettings.enable", Some("automaticLossScalingSettings.enabled")),
        ("colour", None),
        ("", None),
    ] {
        assert_eq!(Options::default().set(key, "1"), Err(OptionError::UnknownKey { key: key.into(), suggestion }));
    }
}

#[test]
fn a_memory_proportion_alone_is_for_every_ipu_that_has_none_of_its_own() {
    let given = options("available_memory_proportion=1=0 available_memory_proportion=0.2");
    assert_eq!([0, 1, 2].map(|ipu| given.memory_proportion(ipu)), [Some(0.2), Some(0.0), Some(0.2)]);
    assert_eq!((given.check(), Options::from_toml(&given.to_toml())), (Ok(()), Ok(given)));
    assert_eq!(Options::from_toml("available_memory_proportion = 0.2"), Ok(options("available_memory_proportion=0.2")));
    let message = Options::default().set("available_memory_proportion", "fc=0.2").unwrap_err().to_string();
    assert!(message.ends_with("IPU=VALUE entries by the IPU's number, such as 0=0.2"), "{message}");
}
