//! Names from a model, as a page shows them.

use std::collections::HashMap;

/// Longer names lose their middle.
const MOST_CHARS: usize = 240;

/// The names on a page. Each is stored once, and rows refer to it by number.
#[derive(Default)]
pub(crate) struct Names {
    numbers: HashMap<String, usize>,
    shown: Vec<String>,
}

impl Names {
    pub(crate) fn number(&mut self, name: &str) -> usize {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        self.numbers.insert(name.into(), self.shown.len());
        self.shown.push(visible(&shortened(name)));
        self.shown.len() - 1
    }

    pub(crate) fn into_list(self) -> Vec<String> {
        self.shown
    }
}

/// `text` with escapes in place of the characters that cannot be seen, or that would reorder their neighbours.
pub(crate) fn visible(text: &str) -> String {
    let is_directional =
        |c| matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || is_directional(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

pub(crate) fn shortened(name: &str) -> String {
    match name.chars().count() {
        ..=MOST_CHARS => name.into(),
        count => {
            let (head, tail) = (name.chars().take(MOST_CHARS / 2), name.chars().skip(count - MOST_CHARS / 2));
            head.chain(['…']).chain(tail).collect()
        }
    }
}
