//! What the cross-crate tests share: models, seeded data, and the comparison of compiled steps with plain loops.
#![forbid(unsafe_code)]

mod case;
mod compare;
mod models;
mod random;

pub use case::{Built, Case, Inputs, floats, io};
pub use compare::{assert_close, assert_like_plain_loops};
pub use models::Classifier;
pub use random::random_graph;
