//! The values that an option takes: how they are parsed, checked, printed and described.

use crate::Kind;
use crate::value::Value;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Domain {
    Flag,
    /// From the first to the second, inclusive.
    Whole(u64, u64),
    Real(f64, f64),
    /// Names for consecutive numbers, and the first of those numbers.
    Choice(u64, &'static [&'static str]),
    /// Words, in any letter case.
    Word(&'static [&'static str]),
    Text,
    /// Text that a function accepts, in the form that is described.
    Checked(fn(&str) -> bool, &'static str),
    /// The name of a kind of IPU, its number, or `ipu:FILE`.
    IpuVersion,
    List(&'static Domain),
    Set(&'static Domain),
    /// Any names of one domain, with values of another.
    Map(&'static Domain, &'static Domain),
    /// A map from the numbers of IPUs, or [`EVERY_IPU`], for which a value alone stands.
    PerIpu(&'static Domain),
    /// A map with fixed names.
    Fields(&'static [(&'static str, Domain)]),
}

/// The name of the entry for the IPUs that have none of their own.
pub(crate) const EVERY_IPU: &str = "all";
const IPU_NUMBER: Domain = Domain::Whole(0, i32::MAX as u64);
const IPU_NAMES: Domain = Domain::Word(&["ipu1", "ipu2", "ipu21", "bow"]);

impl Domain {
    pub(crate) fn kind(self) -> Kind {
        match self {
            Self::Flag => Kind::Bool,
            Self::Whole(..) | Self::Choice(..) => Kind::Integer,
            Self::Real(..) => Kind::Float,
            Self::Word(_) | Self::Text | Self::Checked(..) | Self::IpuVersion => Kind::String,
            Self::List(_) | Self::Set(_) => Kind::List,
            Self::Map(..) | Self::PerIpu(_) | Self::Fields(_) => Kind::Map,
        }
    }

    /// The value that all of `text` stands for. Containers are written `a,b` and `a=1,b=2`.
    pub(crate) fn parse(self, text: &str) -> Option<Value> {
        let whole = || text.parse().ok().filter(|_| !text.starts_with('+')).map(Value::Whole);
        let position = |words: &[&str]| words.iter().position(|word| word.eq_ignore_ascii_case(text));
        let mut parts = text.split(',').filter(|_| !text.is_empty());
        let value = match self {
            Self::Flag => Value::Flag(text.parse().ok()?),
            Self::Whole(..) => whole()?,
            Self::Real(..) => Value::Real(text.parse().ok()?),
            Self::Choice(first, names) => position(names).map(|at| Value::Whole(first + at as u64)).or_else(whole)?,
            Self::Word(words) => Value::Text(words[position(words)?].into()),
            Self::Text | Self::Checked(..) => Value::Text(text.into()),
            Self::IpuVersion => {
                let named = IPU_NAMES.parse(text).or_else(|| IPU_NAMES.parse(&format!("ipu{text}")));
                named.unwrap_or_else(|| Value::Text(text.into()))
            }
            Self::List(_) | Self::Set(_) => {
                parts.try_fold(Value::Items(Vec::new()), |all, part| Some(self.merge(all, self.item(part)?)))?
            }
            Self::Map(..) | Self::PerIpu(_) | Self::Fields(_) => {
                parts.try_fold(Value::Entries([].into()), |all, part| {
                    let alone = matches!(self, Self::PerIpu(_)).then_some((EVERY_IPU, part));
                    let (name, value) = part.split_once('=').or(alone)?;
                    Some(self.merge(all, self.entry(name, value)?))
                })?
            }
        };
        self.admits(&value).then_some(value)
    }

    /// A list of just `item`.
    pub(crate) fn item(self, item: &str) -> Option<Value> {
        let (Self::List(items) | Self::Set(items)) = self else { return None };
        Some(Value::Items(vec![items.respell(item).filter(|item| !item.is_empty())?]))
    }

    /// A map of just `name` to `value`.
    pub(crate) fn entry(self, name: &str, value: &str) -> Option<Value> {
        let (name, values) = match self {
            Self::Map(names, values) => (names.respell(name).filter(|name| !name.is_empty())?, *values),
            Self::PerIpu(values) if name == EVERY_IPU => (name.into(), *values),
            Self::PerIpu(values) => (IPU_NUMBER.respell(name)?, *values),
            Self::Fields(fields) => (name.into(), fields.iter().find(|(known, _)| *known == name)?.1),
            _ => return None,
        };
        Some(Value::Entries([(name, values.respell(value)?)].into()))
    }

    /// What is left when `new` is set after `old`. Containers grow, and otherwise the last wins.
    pub(crate) fn merge(self, old: Value, new: Value) -> Value {
        match (old, new) {
            (Value::Items(mut items), Value::Items(new)) if !new.is_empty() => {
                for item in new {
                    if matches!(self, Self::List(_)) || !items.contains(&item) {
                        items.push(item);
                    }
                }
                Value::Items(items)
            }
            (Value::Entries(mut entries), Value::Entries(new)) if !new.is_empty() => {
                entries.extend(new);
                Value::Entries(entries)
            }
            (_, new) => new,
        }
    }

    pub(crate) fn admits(self, value: &Value) -> bool {
        match (self, value) {
            (Self::Flag, Value::Flag(_)) | (Self::Text, Value::Text(_)) => true,
            (Self::Whole(least, most), Value::Whole(number)) => (least..=most).contains(number),
            (Self::Real(least, most), Value::Real(number)) => (least..=most).contains(number),
            (Self::Choice(first, names), Value::Whole(number)) => (first..first + names.len() as u64).contains(number),
            (Self::Checked(admits, _), Value::Text(text)) => admits(text),
            (Self::Word(words), Value::Text(text)) => words.contains(&text.as_str()),
            (Self::IpuVersion, Value::Text(text)) => {
                IPU_NAMES.admits(value) || text.strip_prefix("ipu:").is_some_and(|file| !file.is_empty())
            }
            (Self::List(_) | Self::Set(_), Value::Items(items)) => items.iter().all(|item| self.item(item).is_some()),
            (Self::Map(..) | Self::PerIpu(_) | Self::Fields(_), Value::Entries(entries)) => {
                entries.iter().all(|(name, value)| self.entry(name, value).is_some())
            }
            _ => false,
        }
    }

    pub(crate) fn print(self, value: &Value) -> String {
        match (self, value) {
            (Self::Choice(first, names), Value::Whole(number)) if self.admits(value) => {
                names[(number - first) as usize].into()
            }
            (_, Value::Auto) => "auto".into(),
            (_, Value::Flag(flag)) => flag.to_string(),
            (_, Value::Whole(number)) => number.to_string(),
            (_, Value::Real(number)) => format!("{number:?}"),
            (_, Value::Text(text)) => text.clone(),
            (_, Value::Items(items)) => items.join(","),
            (_, Value::Entries(entries)) => join(entries.iter().map(|(name, value)| format!("{name}={value}")), ","),
        }
    }

    pub(crate) fn describe(self) -> String {
        match self {
            Self::Flag => "true or false".into(),
            Self::Whole(least, most) => format!("a whole number from {least} to {most}"),
            Self::Real(f64::NEG_INFINITY, f64::INFINITY) => "a number".into(),
            Self::Real(least, f64::INFINITY) => format!("a number from {least} up"),
            Self::Real(least, most) => format!("a number from {least} to {most}"),
            Self::Choice(first, names) => {
                format!("one of {}", join(names.iter().zip(first..).map(|(name, at)| format!("{name} ({at})")), ", "))
            }
            Self::Word(words) => format!("one of {}", words.join(", ")),
            Self::Text => "text".into(),
            Self::Checked(_, form) => form.into(),
            Self::IpuVersion => "one of ipu1 (1), ipu2 (2), ipu21 (21), bow, ipu:FILE".into(),
            Self::List(items) | Self::Set(items) => format!("a list, each item {}", items.describe()),
            Self::Map(names, values) => format!("NAME=VALUE entries: {} = {}", names.describe(), values.describe()),
            Self::PerIpu(values) => {
                format!("{} for every IPU, or IPU=VALUE entries by the IPU's number, such as 0=0.2", values.describe())
            }
            Self::Fields(fields) => {
                let fields = fields.iter().map(|(name, values)| format!("{name} = {}", values.describe()));
                format!("NAME=VALUE entries: {}", join(fields, "; "))
            }
        }
    }

    fn respell(self, text: &str) -> Option<String> {
        self.parse(text).map(|value| self.print(&value))
    }
}

fn join(parts: impl Iterator<Item = String>, separator: &str) -> String {
    parts.collect::<Vec<_>>().join(separator)
}
