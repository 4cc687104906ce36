//! All that a step's graphs depend on, but for the types of the inputs.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::task::Task;
use crate::{Error, Mode, Options, Session};

/// Facts by name, which tell one model and its settings from another. Of two with one name, the later counts.
///
/// The particular come before the general, so the first difference is the most telling.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Identity(Vec<(String, String)>);

impl Session {
    /// All that decides what its training steps compute, but for the values of its state and its random seed.
    pub fn identity(&self) -> Result<Identity, Error> {
        let (task, optimizer) = (self.task_for(Mode::Training)?, self.optimizer.as_ref().ok_or(Error::NoOptimizer)?);
        let settings = optimizer.settings().into_iter().map(|(name, value)| (format!("the optimizer's {name}"), value));
        let precision = ("option `product_precision`".to_owned(), self.options.get("product_precision")?);
        Ok(Identity::of(task, &self.options).into_iter().chain(settings).chain([precision]).collect())
    }
}

impl FromIterator<(String, String)> for Identity {
    fn from_iter<I: IntoIterator<Item = (String, String)>>(facts: I) -> Self {
        Self(facts.into_iter().collect::<IndexMap<_, _>>().into_iter().collect())
    }
}

impl IntoIterator for Identity {
    type Item = (String, String);
    type IntoIter = std::vec::IntoIter<Self::Item>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

impl Identity {
    pub(super) fn of(task: &Task, options: &Options) -> Self {
        let graph = &task.graph;
        // Defaults are left out, so that a file outlives the adding of an option.
        let defaults = Options::default();
        let changed =
            options.program_settings().zip(defaults.program_settings()).filter(|(set, default)| set != default);
        let mut facts: Vec<_> = changed.map(|((key, value), _)| (format!("option `{key}`"), value)).collect();
        facts.extend(graph.inputs().map(|(_, input)| (format!("input `{}`", input.name), input.to_string())));
        facts.extend(graph.states().map(|(tensor, state)| {
            let role = graph.node(graph.producer(tensor)).kind().name();
            (format!("{role} `{}`", state.name), state.ty.to_string())
        }));
        facts.push(("the list of outputs".into(), format!("{:?}", graph.outputs().map(|o| o.0).collect::<Vec<_>>())));
        facts.extend(task.pipeline.program_settings());
        // A custom op's gradient is compiled in, and its version is all that can be known of its code.
        facts.extend(graph.registry().op_versions().map(|op| (format!("custom op `{op}`"), "registered".into())));
        // The session has taken the weights' values, so those that are left are constants.
        let mut unlocated = graph.clone();
        // An executable stays valid when the model's source moves.
        unlocated.clear_locations();
        let (ops, constants) = unlocated.outline();
        facts.push(("the hash of the model's ops".into(), hash([ops.as_bytes()])));
        facts.push(("the hash of the model's constants".into(), hash(constants.iter().map(|value| value.bytes()))));
        Self(facts)
    }

    /// A value that stands for `parts`. A fact that has it should be named "the hash of …", and is then reported last.
    pub fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
        hash(parts)
    }

    /// The first fact that differs, with its value here and in `other`.
    pub fn difference<'a>(&'a self, other: &'a Self) -> Option<[&'a str; 3]> {
        let [ours, theirs] =
            [self, other].map(|facts| facts.0.iter().map(|(a, b)| (&**a, &**b)).collect::<IndexMap<_, _>>());
        let differing = ours.keys().chain(theirs.keys()).filter(|&name| ours.get(name) != theirs.get(name));
        let name = *differing.min_by_key(|name| name.starts_with("the hash"))?;
        let absent = if name.starts_with("option") { "the default" } else { "absent" };
        Some([name, ours.get(name).unwrap_or(&absent), theirs.get(name).unwrap_or(&absent)])
    }
}

/// The first 128 bits of the SHA-256 of `parts` and their lengths, in hexadecimal.
pub(super) fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> String {
    let add = |hasher: Sha256, part: &[u8]| hasher.chain_update((part.len() as u64).to_le_bytes()).chain_update(part);
    parts.into_iter().fold(Sha256::new(), add).finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}
