//! Numbers, names and tables as text.

use std::fmt::{self, Formatter};

/// Longer names lose their middle.
const NAME_CHARS: usize = 60;

/// A name from a model, made safe for a terminal and short enough for a table.
pub(super) fn name(raw: &str) -> String {
    // `escape_debug` also catches what reorders or hides text, but it would escape quotes.
    let safe = |c: char| if matches!(c, '\'' | '"' | '\\') { vec![c] } else { c.escape_debug().collect() };
    match &raw.chars().flat_map(safe).collect::<Vec<_>>()[..] {
        [] => "(unnamed)".into(),
        chars if chars.len() <= NAME_CHARS => chars.iter().collect(),
        chars => chars[..NAME_CHARS / 3]
            .iter()
            .chain(&['.'; 3])
            .chain(&chars[chars.len() + 3 - NAME_CHARS * 2 / 3..])
            .collect(),
    }
}

/// With commas between the thousands.
pub(super) fn number(value: u64) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", number(value / 1000), value % 1000) }
}

pub(super) fn bytes(bytes: u64) -> String {
    let units = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];
    match units.into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", bytes as f64 / (1_u64 << shift) as f64),
        None => format!("{bytes} B"),
    }
}

pub(super) fn time(seconds: f64) -> String {
    match seconds {
        1.0.. => format!("{seconds:.3} s"),
        1e-3.. => format!("{:.3} ms", seconds * 1e3),
        _ => format!("{:.2} us", seconds * 1e6),
    }
}

pub(super) fn share(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// A blank line, then `rows` under `headings`, unless there are none. A heading that starts with `>` has its column
/// aligned to the right.
pub(super) fn table<const N: usize>(
    f: &mut Formatter<'_>,
    headings: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> fmt::Result {
    let indented = rows.map(|mut row| {
        row[0].insert_str(0, "  ");
        row
    });
    let rows: Vec<_> =
        [headings.map(|heading| heading.trim_start_matches('>').into())].into_iter().chain(indented).collect();
    if rows.len() == 1 {
        return Ok(());
    }
    let widths: [_; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    writeln!(f)?;
    rows.iter().try_for_each(|row| {
        let cells = row.iter().zip(headings).zip(widths).map(|((cell, heading), width)| {
            if heading.starts_with('>') { format!("{cell:>width$}") } else { format!("{cell:width$}") }
        });
        write!(f, "\n{}", cells.collect::<Vec<_>>().join("  ").trim_end())
    })
}
