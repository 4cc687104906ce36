//! The text form of a graph: one line for each node, then its outputs, loss and updates.
//!
//! ```text
//! %x = input f32[batch,2]
//! %w = weight f32[2] = [0.5,-1.0]
//! %2 = matmul %x %w @head
//! output "y" %2
//! ```
//!
//! Attributes are `key=JSON`, `@` gives the label, `#` the location and the builder's attributes as JSON, and `:` the
//! types that are known. Primitives start with `prim.`.

mod dot;
mod parse;
mod print;

use std::borrow::Cow;

pub use dot::Dot;

const PRIMITIVE_PREFIX: &str = "prim.";

fn is_word_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_./-+".contains(character)
}

/// `text` as it is if it can be read back as one word that is no number, else as a JSON string.
pub(crate) fn word(text: &str) -> Cow<'_, str> {
    if text.chars().all(is_word_character) && !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return text.into();
    }
    serde_json::Value::from(text).to_string().into()
}
