//! The IR, through its public API.

mod cases;
mod gradients;
mod rules;
mod specialise;
mod text;
mod values;
