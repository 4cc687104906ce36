//! Numbers as people write them in cells.

use std::borrow::Cow;

use poptorch_tensor::Scalar;

/// The mark between a number's whole part and its fraction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decimal {
    /// As in 1,234.5.
    Point,
    /// As in 1.234,5.
    Comma,
}

impl Decimal {
    /// The finite number in `cell`, if it has one. Truth values are 0 and 1.
    pub(super) fn read(self, cell: &str) -> Option<Scalar> {
        let (mark, grouping) = if self == Self::Point { ('.', ',') } else { (',', '.') };
        let is_plain =
            self == Self::Point && cell.bytes().all(|byte| byte.is_ascii_graphic() && !b",'".contains(&byte));
        let text = match is_plain {
            true => Cow::from(cell),
            false => {
                let cell = cell.replace('\u{2212}', "-");
                let (whole, fraction) = cell.split_at(cell.find(mark).unwrap_or(cell.len()));
                let groupings = [grouping, ' ', '\u{a0}', '\u{202f}', '\'', '\u{2019}'];
                let grouping = groupings.into_iter().find(|&grouping| whole.contains(grouping));
                if grouping.is_some_and(|grouping| !is_grouped(whole, grouping)) {
                    return None;
                }
                Cow::from(whole.replace(groupings, "") + &fraction.replacen(mark, ".", 1))
            }
        };
        let truth = || ["false", "true"].iter().position(|word| cell.eq_ignore_ascii_case(word));
        let float = || text.parse().ok().filter(|value: &f64| value.is_finite()).map(Scalar::from);
        text.parse::<i64>().ok().map(Scalar::from).or_else(float).or_else(|| Some((truth()? as i64).into()))
    }

    pub(super) fn other(self) -> Self {
        if self == Self::Point { Self::Comma } else { Self::Point }
    }

    /// Whether `cell` is a number with this mark, and none with the other.
    pub(super) fn is_shown_by(self, cell: &str) -> bool {
        self.read(cell).is_some() && self.other().read(cell).is_none()
    }

    /// Whether this mark would read `cell` as thousands, and the other as a fraction.
    pub(super) fn would_group(self, cell: &str) -> bool {
        cell.contains(if self == Self::Point { ',' } else { '.' }) && self.other().read(cell).is_some()
    }
}

pub(super) fn is_number(cell: &str) -> bool {
    Decimal::Point.read(cell).or_else(|| Decimal::Comma.read(cell)).is_some()
}

/// What stands for a missing value, or for one that is not finite.
pub(super) fn is_missing(cell: &str) -> bool {
    ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "?", "inf", "-inf"]
        .iter()
        .any(|word| cell.eq_ignore_ascii_case(word))
}

fn is_grouped(whole: &str, grouping: char) -> bool {
    let mut groups = whole.strip_prefix(['-', '+']).unwrap_or(whole).split(grouping);
    let has_digits = |group: &str| group.bytes().all(|byte| byte.is_ascii_digit());
    groups.next().is_some_and(|first| (1..=3).contains(&first.len()) && has_digits(first) && !first.starts_with('0'))
        && groups.all(|group| group.len() == 3 && has_digits(group))
}
