//! `--per-replica`: weights of which each group of replicas trains its own, and so saves a model of its own.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::{Args, ValueEnum};
use poptorch_compiler::{ReplicaGroups, Weights};
use poptorch_train::Training;

use crate::model::Model;

#[derive(Args)]
#[command(next_help_heading = "Replica groups")]
pub(crate) struct ReplicaGroupArgs {
    /// Give each group of replicas its own copy of the weights whose names match. Group 1 is saved as OUT.group1.onnx
    #[arg(long, value_name = "GLOB")]
    per_replica: Vec<String>,
    /// The replicas in each such group [default: 1]
    #[arg(long, value_name = "N", requires = "per_replica")]
    replica_group_size: Option<NonZeroUsize>,
    /// Whether a group's replicas are neighbours, or as far apart as there are groups [default: consecutive]
    #[arg(long, value_name = "KIND", requires = "per_replica")]
    replica_grouping: Option<Grouping>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Grouping {
    Consecutive,
    Orthogonal,
}

/// The weights that have a copy for each group.
pub(crate) struct Grouped {
    names: Vec<String>,
    groups: ReplicaGroups,
    /// The number of models that are saved.
    pub(crate) count: usize,
}

impl ReplicaGroupArgs {
    /// `replicas` counts those of all ranks.
    pub(crate) fn find(&self, model: &Model, replicas: usize) -> Result<Grouped> {
        let names = model.weights_matching("--per-replica", &self.per_replica)?;
        let size = self.replica_group_size.map_or(1, NonZeroUsize::get);
        let groups = match self.replica_grouping {
            Some(Grouping::Orthogonal) => ReplicaGroups::orthogonal(size),
            _ => ReplicaGroups::consecutive(size),
        };
        Ok(Grouped { count: if names.is_empty() { 1 } else { (replicas / size).max(1) }, names, groups })
    }
}

impl Grouped {
    pub(crate) fn apply(&self, training: Training) -> Training {
        self.names.iter().fold(training, |training, name| training.replica_groups(name, self.groups))
    }

    /// A session's `weights` as one `group` has them.
    pub(crate) fn weights_of(&self, group: usize, weights: &Weights) -> Result<Weights> {
        let mut own = weights.clone();
        for name in &self.names {
            own.insert(name, weights[name].select_rows(&[group])?.reshape(&weights[name].shape()[1..])?);
        }
        Ok(own)
    }
}

/// Where `group` saves what the first one saves at `path`.
pub(crate) fn path_of(group: usize, path: &Path) -> PathBuf {
    match path.extension() {
        _ if group == 0 => path.into(),
        Some(extension) => path.with_extension(format!("group{group}.{}", extension.display())),
        None => path.with_extension(format!("group{group}")),
    }
}
