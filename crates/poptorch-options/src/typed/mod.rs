//! The methods and enums by which Rust programs set and read options.

/// An enum whose variants are in the order of a key's choices.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl crate::typed::Field for $name {
            fn read(options: &crate::Options, row: crate::table::Row) -> Self {
                [$(Self::$variant),*][crate::typed::position(options, row)]
            }

            fn value(self, row: crate::table::Row) -> crate::value::Value {
                crate::typed::at_position(row, self as usize)
            }
        }
    };
}

/// A getter and a setter for each row of the form `"key" => getter, setter: type;`. `Option` allows for `auto`.
macro_rules! fields {
    ($($(#[$doc:meta])* $key:literal => $get:ident, $with:ident: $ty:ty $(as $read:ty)?;)*) => {
        impl crate::Options {$(
            $(#[$doc])*
            #[doc = concat!("\nIts key is `", $key, "`.")]
            pub fn $get(&self) -> fields!(@read $ty $(, $read)?) {
                crate::typed::Field::read(self, crate::table::row!($key))
            }

            #[doc = concat!("Sets [`", stringify!($get), "`](Self::", stringify!($get), ").")]
            #[must_use]
            pub fn $with(self, $get: $ty) -> Self {
                let row = crate::table::row!($key);
                self.with(row, crate::typed::Field::value($get, row))
            }
        )*}
    };
    (@read $ty:ty) => { $ty };
    (@read $ty:ty, $read:ty) => { $read };
}

mod batching;
mod device;
mod diagnostics;
mod ipu;
mod locations;
mod numerics;
mod placement;
mod serialisation;

pub use batching::{InputGrouping, MeanStrategy, OutputMode, Reduction, SyntheticData};
pub use device::{InstructionSet, ProductPrecision};
pub use diagnostics::DotCheck;
pub(crate) use diagnostics::Progress;
pub use ipu::{ConnectionType, DeviceKind, SyncPattern};
pub use locations::{LocationField, Overlap, TensorClass, TensorLocation};
pub use numerics::{Fusion, PartialsType, PatternsLevel, TrackedGradients};
pub use placement::{ExecutionMode, Liveness, Recomputation, UpdateSchedule, VirtualGraphMode};
pub use serialisation::MatmulPieces;

use crate::Options;
use crate::domain::Domain;
use crate::table::Row;
use crate::value::Value;

/// The Rust type of an option.
trait Field {
    fn read(options: &Options, row: Row) -> Self;
    fn value(self, row: Row) -> Value;
}

impl Field for bool {
    fn read(options: &Options, row: Row) -> Self {
        options.flag(row)
    }

    fn value(self, _: Row) -> Value {
        Value::Flag(self)
    }
}

impl Field for u64 {
    fn read(options: &Options, row: Row) -> Self {
        options.whole(row)
    }

    fn value(self, _: Row) -> Value {
        Value::Whole(self)
    }
}

impl Field for usize {
    fn read(options: &Options, row: Row) -> Self {
        options.whole(row) as Self
    }

    fn value(self, _: Row) -> Value {
        Value::Whole(self as u64)
    }
}

impl Field for f64 {
    fn read(options: &Options, row: Row) -> Self {
        if let Value::Real(number) = options.stored(row) { *number } else { unreachable!("the key is a float") }
    }

    fn value(self, _: Row) -> Value {
        Value::Real(self)
    }
}

impl<T: Field> Field for Option<T> {
    fn read(options: &Options, row: Row) -> Self {
        (*options.stored(row) != Value::Auto).then(|| T::read(options, row))
    }

    fn value(self, row: Row) -> Value {
        self.map_or(Value::Auto, |value| value.value(row))
    }
}

/// Which of its choices or words `row` holds.
fn position(options: &Options, row: Row) -> usize {
    match (row.key().domain, options.text(row)) {
        (Domain::Choice(first, _), _) => (options.whole(row) - first) as usize,
        (Domain::Word(words), Some(text)) => words.iter().position(|word| *word == text).expect("words are checked"),
        _ => unreachable!("the key is a choice"),
    }
}

fn at_position(row: Row, position: usize) -> Value {
    match row.key().domain {
        Domain::Choice(first, _) => Value::Whole(first + position as u64),
        Domain::Word(words) => Value::Text(words[position].into()),
        _ => unreachable!("the key is a choice"),
    }
}
