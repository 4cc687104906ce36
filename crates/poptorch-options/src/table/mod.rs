//! Every option's key, kind, default, status and help. An option is one row; the rows are filed by section.

/// Rows of the form `"key" | "alias": kind, default, support, "help";`.
macro_rules! section {
    (
        $title:literal;
        $($name:literal $(| $alias:literal)?: $kind:expr, $default:expr, $support:expr, $help:literal;)*
    ) => {
        pub(super) const KEYS: &[crate::Key] = &[$(crate::Key {
            name: $name,
            aliases: &[$($alias)?],
            section: $title,
            domain: $kind,
            initial: $default,
            support: $support,
            help: $help,
        }),*];
    };
}

mod batching;
mod device;
mod diagnostics;
mod numerics;
mod placement;
mod scheduling;
mod serialisation;

use crate::Key;
use crate::domain::Domain;

pub(crate) const SECTIONS: &[&[Key]] = &[
    device::KEYS,
    batching::KEYS,
    numerics::KEYS,
    diagnostics::KEYS,
    placement::KEYS,
    serialisation::KEYS,
    scheduling::KEYS,
];

/// Counts stop here, so that they fit every integer type that carries them.
const MOST: u64 = i32::MAX as u64;
const COUNT: Domain = Domain::Whole(0, MOST);
const POSITIVE: Domain = Domain::Whole(1, MOST);
const ANY_WHOLE: Domain = Domain::Whole(0, u64::MAX);

/// The position of a row, counted through all sections.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Row(pub(crate) usize);

/// The [`Row`] of a key. A misspelt one does not compile.
macro_rules! row {
    ($name:literal) => {
        const { crate::table::Row::of($name) }
    };
}
pub(crate) use row;

impl Row {
    pub(crate) const fn of(name: &str) -> Self {
        let (mut section, mut index, mut position) = (0, 0, 0);
        while !is_same(SECTIONS[section][index].name.as_bytes(), name.as_bytes()) {
            (index, position) = (index + 1, position + 1);
            if index == SECTIONS[section].len() {
                (section, index) = (section + 1, 0);
            }
        }
        Self(position)
    }

    pub(crate) fn key(self) -> &'static Key {
        Key::all().nth(self.0).expect("rows come from the table")
    }

    pub(crate) fn all() -> impl Iterator<Item = (Self, &'static Key)> {
        (0..).map(Self).zip(Key::all())
    }
}

const fn is_same(a: &[u8], b: &[u8]) -> bool {
    match (a, b) {
        ([], []) => true,
        ([x, a @ ..], [y, b @ ..]) => *x == *y && is_same(a, b),
        _ => false,
    }
}
