//! Every option's key, range and help. An option is a field of `Options` and a row here.

use crate::key::{Choice, Count, CountOrAuto, Key};
use crate::{Fusion, InstructionSet};

macro_rules! keys {
    ($($name:literal => $field:ident: $values:expr, $help:literal;)*) => {
        &[$(Key {
            name: $name,
            help: $help,
            range: || $values.describe(),
            read: |options| $values.print(options.$field),
            write: |options, text| $values.parse(text).map(|value| options.$field = value),
        }),*]
    };
}

pub(crate) const KEYS: &[Key] = keys! {
    "threads" => threads: CountOrAuto(Count(1, 1024)),
        "The threads that share a step; auto is the cores that this process may use. Results do not depend on it.";
    "instruction_set" => instruction_set: Choice(&[
            ("auto", None),
            ("portable", Some(InstructionSet::Portable)),
            ("portable8", Some(InstructionSet::Portable8)),
            ("portable16", Some(InstructionSet::Portable16)),
            ("avx2", Some(InstructionSet::Avx2)),
            ("avx512", Some(InstructionSet::Avx512)),
        ]),
        "The vector instructions that kernels use; auto is the best that this CPU has. It can change rounding.";
    "max_cached_programs" => max_cached_programs: Count(1, 65536),
        "The compiled programs that a session keeps, one for each mode and set of input shapes.";
    "enable_fusion" => fusion: Choice(&[("true", Fusion::Enabled), ("false", Fusion::Disabled)]),
        "Whether neighbouring ops are merged into one pass over their data. It can change rounding.";
};
