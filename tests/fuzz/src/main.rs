//! Fuzzes the parser that the variable `FUZZ_PARSER` names.
#![forbid(unsafe_code)]
#![no_main]

use std::sync::LazyLock;

static PARSER: LazyLock<poptorch_fuzz::Parser> = LazyLock::new(|| {
    poptorch_fuzz::parser(&std::env::var("FUZZ_PARSER").unwrap_or_default()).expect("FUZZ_PARSER names no parser")
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(PARSER(bytes)));
