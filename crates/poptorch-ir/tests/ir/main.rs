//! The IR, through its public API.

mod building;
mod calls;
mod cases;
mod gradients;
mod rules;
mod specialise;
mod text;
mod values;
