//! A model's weights as safetensors files, under the names that PyTorch's `state_dict` gives them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use poptorch_data::{Mismatch, match_tensors, read_weights, write_safetensors};
use poptorch_tensor::{Tensor, TensorType};

use crate::error::{ModelProblem, OnnxError};
use crate::proto::{GraphProto, lookup};
use crate::weights::{Names, Weights};

/// Batch norms count their batches, which changes no result. PyTorch loads a file without the counts.
const COUNTER: &str = "num_batches_tracked";

/// What older BERT files call a layer norm's parameters. Hugging Face's own loader renames them too.
const OLD_NAMES: [(&str, &str); 2] = [("LayerNorm.gamma", "LayerNorm.weight"), ("LayerNorm.beta", "LayerNorm.bias")];

/// How much of a model a file of weights has to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Coverage {
    /// Every weight and buffer.
    All,
    /// At least one. The others keep their values.
    Partial,
}

/// What a model's file records of the module's `state_dict`. [`OnnxModel::state_dict`](crate::OnnxModel::state_dict)
/// gives it; it holds none of the weights.
#[derive(Clone, Debug, Default)]
pub struct StateDict {
    /// The entries that the file holds.
    held: Vec<(String, TensorType)>,
    /// The values of those that are no part of a graph's state.
    constants: Vec<(String, Tensor)>,
    /// Each entry that is another name for one that the file holds.
    tied: BTreeMap<String, String>,
    /// The entries that the file lacks, as the exporter folded them away or nothing reads them.
    absent: Vec<String>,
    /// The buffers that a `state_dict` leaves out.
    transient: HashSet<String>,
    names: Names,
}

impl StateDict {
    pub(crate) fn of(graph: &GraphProto, weights: &Weights) -> Self {
        let (mut dict, mut entries) = (Self { names: weights.names.clone(), ..Self::default() }, Vec::new());
        // Lines such as `b_bn_running_mean: BUFFER target='bn.running_mean' persistent=True`.
        let signature = lookup(&graph.metadata_props, "pkg.torch.export.ExportedProgram.graph_signature");
        for line in signature.unwrap_or_default().lines() {
            let Some(name) = line.split('\'').nth(1) else { continue };
            if line.ends_with("persistent=False") {
                dict.transient.insert(name.into());
            } else if line.contains(": PARAMETER ") || line.contains(": BUFFER ") {
                entries.push(name);
            }
        }
        for tensor in graph.initializer.iter().filter(|tensor| !dict.transient.contains(tensor.name())) {
            let (name, is_state) = (tensor.name(), weights.role(tensor.name()).is_some());
            if let (true, Ok(ty)) = (is_state || entries.contains(&name) || weights.traced.contains(name), tensor.ty())
            {
                dict.held.push((name.into(), ty));
                dict.constants.extend((!is_state).then(|| tensor.value().ok()).flatten().map(|it| (name.into(), it)));
            }
        }
        for name in entries.into_iter().filter(|name| !name.ends_with(COUNTER)) {
            match weights.names.tied.get(name).filter(|other| dict.holds(other)).cloned() {
                _ if dict.holds(name) => {}
                Some(other) => _ = dict.tied.insert(name.into(), other),
                None => dict.absent.push(name.into()),
            }
        }
        dict
    }

    fn holds(&self, name: &str) -> bool {
        self.held.iter().any(|(held, _)| held == name)
    }

    /// Writes `weights`, which are a session's, with the rest of the `state_dict`, whole or not at all.
    pub fn save<'a>(
        &self,
        path: impl AsRef<Path>,
        weights: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
    ) -> Result<(), OnnxError> {
        let mut tensors: BTreeMap<_, _> = self.constants.iter().map(|(name, value)| (name.as_str(), value)).collect();
        for (name, value) in weights.into_iter().filter(|(name, _)| !self.transient.contains(*name)) {
            tensors.insert(name, value);
        }
        if let Some((name, _)) = self.held.iter().find(|(name, _)| !tensors.contains_key(name.as_str())) {
            return Err(OnnxError::saving(path.as_ref(), ModelProblem::MissingWeight { name: name.clone() }));
        }
        for (name, other) in &self.tied {
            tensors.insert(name, tensors[other.as_str()]);
        }
        Ok(write_safetensors(path, tensors)?)
    }

    /// The entries of the module's `state_dict` that [`save`](Self::save) cannot write, as the model's file lacks them.
    pub fn absent(&self) -> impl Iterator<Item = &str> {
        self.absent.iter().map(String::as_str)
    }

    /// The entries that [`save`](Self::save) writes with a batch norm folded into them, unlike the module's own.
    pub fn altered(&self) -> impl Iterator<Item = &str> {
        self.names.altered.iter().map(String::as_str)
    }

    /// Replaces the initializers of `graph`, and gives a warning for whatever did not simply match.
    pub(crate) fn load(
        &self,
        graph: &mut GraphProto,
        path: &Path,
        coverage: Coverage,
    ) -> Result<Vec<String>, OnnxError> {
        let (mut given, mut warnings) =
            (read_weights(path, |name| self.holds(name))?.into_iter().collect(), Vec::new());
        self.rename(&mut given, &mut warnings);
        self.untie(&mut given, &mut warnings);
        let (matched, mut mismatch) = match_tensors(self.held.iter().map(|(name, ty)| (name.as_str(), ty)), given);
        mismatch.missing.retain(|name| !name.ends_with(COUNTER));
        mismatch.unexpected.retain(|name| !name.ends_with(COUNTER));
        if matched.is_empty() || !mismatch.misfits.is_empty() || (coverage == Coverage::All && self.is_short(&mismatch))
        {
            return Err(OnnxError::loading(path, ModelProblem::Mismatch(mismatch.into())));
        }
        if !mismatch.is_empty() {
            warnings.push(format!("`{}` is loaded without the following:{mismatch}", path.display()));
        }
        let matched: HashMap<_, _> = matched.into_iter().collect();
        let altered: Vec<_> = self.altered().filter(|name| matched.contains_key(*name)).collect();
        if coverage == Coverage::Partial && !altered.is_empty() {
            warnings.push(format!(
                "the exporter folded a batch norm into `{}`, which the module's own values replace without it; \
                 unless the file was saved from this model, export the model with `optimize=False`",
                altered.join("`, `")
            ));
        }
        for tensor in &mut graph.initializer {
            matched.get(tensor.name()).into_iter().for_each(|value| tensor.set_data(value));
        }
        Ok(warnings)
    }

    /// Whether old values would stay in the model, which they also do where they were folded into other tensors.
    fn is_short(&self, mismatch: &Mismatch) -> bool {
        let may_be_folded = |name: &String| self.absent.contains(name) || name.ends_with(".running_mean");
        !mismatch.missing.is_empty() || mismatch.unexpected.iter().any(may_be_folded)
    }

    /// Undoes the old names, and the prefix that a module gains when another wraps it.
    fn rename(&self, given: &mut BTreeMap<String, Tensor>, warnings: &mut Vec<String>) {
        let mut rename_all =
            |given: &mut BTreeMap<_, _>, from: &str, to: &str, new: &dyn Fn(&str) -> Option<String>| {
                let names: Vec<_> = given.keys().filter_map(|old: &String| Some((old.clone(), new(old)?))).collect();
                warnings.extend((!names.is_empty()).then(|| format!("the weights named `{from}` are read as `{to}`")));
                let moved: Vec<_> =
                    names.into_iter().filter_map(|(old, new)| Some((new, given.remove(&old)?))).collect();
                given.extend(moved);
            };
        for (old, new) in OLD_NAMES.iter().filter(|(old, _)| self.held.iter().all(|(name, _)| !name.ends_with(old))) {
            rename_all(given, &format!("*{old}"), &format!("*{new}"), &|name| {
                Some(name.strip_suffix(old)?.to_owned() + new)
            });
        }
        if let Some((theirs, ours)) = self.prefixes(given) {
            let swapped = |name: &str| Some(ours.clone() + name.strip_prefix(&theirs)?);
            rename_all(given, &format!("{theirs}*"), &format!("{ours}*"), &swapped);
        }
    }

    /// If no names match: the prefixes of the file and of the model under which most do, unless others do as well.
    fn prefixes(&self, given: &BTreeMap<String, Tensor>) -> Option<(String, String)> {
        /// Each way to cut off whole words, of which the last may not be a layer's number.
        fn cuts(name: &str) -> impl Iterator<Item = (&str, &str)> {
            let ends = [0].into_iter().chain(name.match_indices('.').map(|(at, _)| at + 1)).take(3);
            ends.map(|at| name.split_at(at))
                .take_while(|(head, _)| !head.split('.').any(|word| word.parse::<u32>().is_ok()))
        }
        if self.held.iter().any(|(name, _)| given.contains_key(name)) {
            return None;
        }
        let (mut heads, mut votes) = (HashMap::<_, Vec<_>>::new(), BTreeMap::<_, usize>::new());
        self.held
            .iter()
            .flat_map(|(name, _)| cuts(name))
            .for_each(|(head, tail)| heads.entry(tail).or_default().push(head));
        for (theirs, tail) in given.keys().flat_map(|name| cuts(name)).filter(|(_, tail)| tail.contains('.')) {
            heads.get(tail).into_iter().flatten().for_each(|&ours| *votes.entry((theirs, ours)).or_default() += 1);
        }
        let most = *votes.values().max().filter(|&&most| 2 * most > self.held.len())?;
        let best: Vec<_> = votes.into_iter().filter(|&(_, count)| count == most).map(|(pair, _)| pair).collect();
        // A pair that only goes on from the shortest with the same words says the same.
        let &(theirs, ours) = best.iter().min_by_key(|(theirs, _)| theirs.len())?;
        let agrees =
            |(a, b): &(&str, &str)| a.strip_prefix(theirs).is_some_and(|rest| b.strip_prefix(ours) == Some(rest));
        best.iter().all(agrees).then(|| (theirs.into(), ours.into()))
    }

    /// A file may hold a tied tensor under any of its names.
    fn untie(&self, given: &mut BTreeMap<String, Tensor>, warnings: &mut Vec<String>) {
        for (name, held) in &self.tied {
            // One that differs stays, and is listed as unexpected.
            if given.get(held).is_none_or(|value| given.get(name) == Some(value)) {
                if self.names.guessed.contains(name) && given.contains_key(name) && !given.contains_key(held) {
                    warnings.push(taken_as_tied(name, held));
                }
                let value = given.remove(name);
                given.extend(value.map(|value| (held.clone(), value)));
            }
        }
        // The layer that owns a name may never run, so that only the shape tells what it is tied to.
        for (held, ty) in self.held.iter().filter(|(held, _)| self.tied.values().any(|other| other == held)) {
            let unused = self.absent.iter().filter(|name| !self.names.folded_away.contains(*name));
            let mut alike = unused.filter(|name| given.get(*name).is_some_and(|it| *it.shape() == ty.shape));
            if let (false, Some(name), None) = (given.contains_key(held), alike.next(), alike.next()) {
                warnings.push(taken_as_tied(name, held));
                let value = given.remove(name);
                given.extend(value.map(|value| (held.clone(), value)));
            }
        }
    }
}

fn taken_as_tied(name: &str, held: &str) -> String {
    format!("the file's `{name}` is taken to be tied to `{held}`, which it lacks")
}
