//! Options as TOML.

use poptorch_options::{Key, Options, OutputMode, PartialsType, Reduction};

use crate::options;

const VERSION_1: &str = include_str!("../fixtures/version-1.toml");

#[test]
fn a_version_1_file_is_read_with_or_without_its_version() {
    let expected = Options::default()
        .with_threads(2)
        .with_device_iterations(8)
        .with_gradient_accumulation(4)
        .with_output_mode(OutputMode::EveryN)
        .with_output_return_period(2)
        .with_reduction(Reduction::Sum)
        .with_random_seed(u64::MAX)
        .with_updatable_named_buffer("mask")
        .with_updatable_named_buffer("a,b")
        .with_log_dir(r"C:\logs")
        .with_convolution_partials(PartialsType::Half)
        .with_automatic_loss_scaling(true)
        .with_loss_scaling_bin_edge(1.0)
        .with_loss_scaling_threshold(0.001);
    for text in [VERSION_1, VERSION_1.split_once('\n').unwrap().1] {
        assert_eq!(Options::from_toml(text).unwrap(), expected);
    }
}

#[test]
fn what_is_written_reads_back() {
    let mut every_key = Options::default();
    Key::all().for_each(|key| every_key.set(key.name(), &key.default_value()).unwrap());
    let awkward = options("engineOptions.a.b=c outlineThreshold=-inf patterns_level=All patterns.X=false");
    for options in [every_key, Options::from_toml(VERSION_1).unwrap(), awkward.with_model_name("\"a\"\n\\")] {
        assert_eq!(Options::from_toml(&options.to_toml()), Ok(options));
    }
}

#[test]
fn of_two_names_for_one_option_the_later_wins() {
    for text in
        ["accumulationFactor = 2\ngradient_accumulation = 3", "gradient_accumulation = 2\naccumulationFactor = 3"]
    {
        assert_eq!(Options::from_toml(text).unwrap().gradient_accumulation(), 3);
    }
}

#[test]
fn a_bad_file_is_explained() {
    for (text, expected) in [
        ("threads = ", "not valid TOML"),
        ("threads = 1\nthreads = 2", "line 2"),
        ("future = 1\nformat_version = 2", "format_version 2"),
        ("treads = 1", "did you mean `threads`"),
        ("[colours]", "there is no option `colours`"),
        ("threads = -1", "cannot be `-1`"),
        ("threads = '2'", "of kind integer, not string"),
        ("threads = 2.0", "of kind integer, not float"),
        ("threads = [2]", "of kind integer, not list"),
        ("constantWeights = 1", "of kind bool, not integer"),
        ("matmulOptions = 'half'", "of kind map, not string"),
        ("dotChecks = [['Final']]", "`dotChecks`"),
        ("log_dir = 2020-01-01", "`log_dir`"),
    ] {
        let message = Options::from_toml(text).unwrap_err().to_string();
        assert!(message.contains(expected), "{text}: {message}");
    }
}
