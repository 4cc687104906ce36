use std::collections::BTreeMap;

/// The value of an option, or of an item in one. A choice is held as its number.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    /// Left to the session.
    Auto,
    Flag(bool),
    Whole(u64),
    Real(f64),
    Text(String),
    /// Items as [`Domain::print`](crate::domain::Domain::print) writes them.
    Items(Vec<String>),
    /// Names and values, written likewise.
    Entries(BTreeMap<String, String>),
}
