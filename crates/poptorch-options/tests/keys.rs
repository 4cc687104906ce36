//! Setting options by their keys.

use poptorch_options::{Fusion, InstructionSet, Key, OptionError, Options};

#[test]
fn a_key_sets_what_its_method_sets() {
    let default = Options::default;
    for (key, value, expected) in [
        ("threads", "3", default().with_threads(3)),
        ("threads", "auto", default()),
        ("instruction_set", "portable", default().with_instruction_set(InstructionSet::Portable)),
        ("instruction_set", "avx2", default().with_instruction_set(InstructionSet::Avx2)),
        ("instruction_set", "avx512", default().with_instruction_set(InstructionSet::Avx512)),
        ("max_cached_programs", "1", default().with_max_cached_programs(1)),
        ("enable_fusion", "false", default().with_fusion(Fusion::Disabled)),
    ] {
        let mut options = default();
        options.set(key, value).unwrap();
        assert_eq!(options, expected, "{key}={value}");
        assert_eq!(options.get(key).unwrap(), value);
    }
}

#[test]
fn every_key_takes_its_default() {
    for key in Key::all() {
        let mut options = Options::default();
        options.set(key.name(), &key.default_value()).unwrap();
        assert_eq!(options, Options::default(), "{}", key.name());
    }
}

#[test]
fn a_bad_value_is_refused_with_the_range_and_changes_nothing() {
    for (key, value, range) in [
        ("threads", "0", "auto or a whole number from 1 to 1024"),
        ("threads", "1x", "auto or a whole number from 1 to 1024"),
        ("threads", "-1", "auto or a whole number from 1 to 1024"),
        ("max_cached_programs", "18446744073709551617", "a whole number from 1 to 65536"),
        ("instruction_set", "sse", "one of auto, portable, portable8, portable16, avx2, avx512"),
        ("enable_fusion", "1", "one of true, false"),
    ] {
        let mut options = Options::default();
        let message = options.set(key, value).unwrap_err().to_string();
        assert_eq!(message, format!("option `{key}` cannot be `{value}`; give {range}"));
        assert_eq!(options, Options::default());
    }
}

#[test]
fn typed_values_are_held_to_the_same_ranges() {
    assert_eq!(Options::default().with_threads(1024).check(), Ok(()));
    assert!(matches!(Options::default().with_threads(0).check(), Err(OptionError::Value { key: "threads", .. })));
    assert!(Options::default().with_max_cached_programs(0).check().is_err());
}

#[test]
fn a_slip_gets_a_suggestion_and_nonsense_does_not() {
    for (key, suggestion) in [
        ("thraeds", Some("threads")),
        ("num_threads", Some("threads")),
        ("enableFusion", Some("enable_fusion")),
        ("fusion", Some("enable_fusion")),
        ("instruction-set", Some("instruction_set")),
        ("colour", None),
        ("", None),
    ] {
        assert_eq!(Options::default().set(key, "1"), Err(OptionError::UnknownKey { key: key.into(), suggestion }));
    }
}
