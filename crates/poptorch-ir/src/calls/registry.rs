//! The code that a graph knows only by name.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use poptorch_primitive::{CallError, Function};
use poptorch_tensor::{TensorView, TensorViewMut};

use super::{Custom, CustomOp};
use crate::ops::Kind;
use crate::{Builder, Graph, GraphError, NodeKind, OpError};

/// Custom ops and host functions, by name. Each graph has its own, which goes with it into a session.
///
/// The text form keeps only the names, so a graph that is read back needs its registry again.
#[derive(Clone, Default)]
pub struct Registry {
    ops: Vec<(OpVersion, Arc<dyn CustomOp>)>,
    functions: BTreeMap<String, Function>,
}

/// Which op a [`CustomOp`] defines, and from which opset of its domain on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpVersion {
    domain: String,
    name: String,
    version: u32,
    last_opset: u32,
}

/// What to do if the newest version of an op that an opset could use is [outdated](OpVersion::until) in that opset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum VersionPolicy {
    /// Refuse the model.
    Strict,
    /// Use that version all the same.
    FallBack,
}

impl OpVersion {
    /// The op `name` as opset `version` of `domain` defines it, and later ones until another version is registered.
    pub fn new(domain: impl Into<String>, name: impl Into<String>, version: u32) -> Self {
        Self { domain: domain.into(), name: name.into(), version, last_opset: u32::MAX }
    }

    /// Says that the op's meaning changes after `last_opset`, whether or not the new meaning is registered.
    #[must_use]
    pub fn until(self, last_opset: u32) -> Self {
        Self { last_opset, ..self }
    }
}

impl fmt::Display for OpVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}:{}", self.domain, self.name, self.version)
    }
}

impl Registry {
    /// Adds one version of a custom op.
    pub fn add_op(&mut self, op: impl CustomOp) -> Result<(), GraphError> {
        let new = op.version();
        let is_same = |old: &OpVersion| (&old.domain, &old.name, old.version) == (&new.domain, &new.name, new.version);
        if self.ops.iter().any(|(old, _)| is_same(old)) {
            return Err(GraphError::AlreadyRegistered { name: new.to_string() });
        }
        self.ops.push((new, Arc::new(op)));
        Ok(())
    }

    /// Adds a function for [`Builder::host_call`]. It reads the inputs and fills the outputs, which start as zeros.
    pub fn add_host_function(
        &mut self,
        name: &str,
        function: impl Fn(&[TensorView], &mut [TensorViewMut]) -> Result<(), CallError> + Send + Sync + 'static,
    ) -> Result<(), GraphError> {
        if self.functions.contains_key(name) {
            return Err(GraphError::AlreadyRegistered { name: name.into() });
        }
        self.functions.insert(name.into(), Function::new(function));
        Ok(())
    }

    /// The versions of custom ops that it has.
    pub fn op_versions(&self) -> impl Iterator<Item = &OpVersion> {
        self.ops.iter().map(|(version, _)| version)
    }

    pub(super) fn function(&self, name: &str) -> Result<&Function, OpError> {
        let wanted = || format!("host function `{name}`");
        self.functions.get(name).ok_or_else(|| unregistered(wanted(), self.functions.keys()))
    }

    /// The highest version that is not above the opset.
    pub(super) fn op(&self, wanted: &Custom) -> Result<&(OpVersion, Arc<dyn CustomOp>), OpError> {
        let Custom { domain, name, opset, .. } = wanted;
        let fitting =
            self.ops.iter().filter(|(op, _)| op.domain == *domain && op.name == *name && op.version <= *opset);
        fitting.max_by_key(|(op, _)| op.version).ok_or_else(|| {
            let wanted = format!("custom op `{domain}.{name}` of version {opset} or lower");
            unregistered(wanted, self.ops.iter().map(|(op, _)| op))
        })
    }
}

fn unregistered(wanted: String, known: impl Iterator<Item = impl fmt::Display>) -> OpError {
    let known: Vec<_> = known.map(|name| format!("`{name}`")).collect();
    OpError::Unregistered { wanted, known: if known.is_empty() { "none".into() } else { known.join(", ") } }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.ops.iter().map(|(op, _)| op.to_string())).entries(self.functions.keys()).finish()
    }
}

impl Builder {
    /// Where to register custom ops and host functions before they are used.
    pub fn registry_mut(&mut self) -> &mut Registry {
        &mut self.graph.registry
    }
}

impl Graph {
    /// The custom ops and host functions that its nodes can name.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The registry, to add to or replace.
    pub fn registry_mut(&mut self) -> &mut Registry {
        &mut self.registry
    }

    /// Checks that every host function and custom op that it uses is registered, and that each domain has one opset.
    pub fn check_registry(&self, policy: VersionPolicy) -> Result<(), GraphError> {
        let mut opsets = BTreeMap::new();
        for (_, node) in self.nodes() {
            let NodeKind::Op(op) = node.kind() else { continue };
            let checked = self.registry.check(&op.0, policy, &mut opsets);
            checked.map_err(|problem| self.blame(op.title(), node.origin.as_deref(), node.inputs(), problem))?;
        }
        Ok(())
    }

    /// The opset at which it uses `domain`, if it does.
    pub(super) fn opset(&self, domain: &str) -> Option<u32> {
        fn find(op: &Kind, domain: &str) -> Option<u32> {
            match op {
                Kind::CustomCall(applied) if applied.op.domain == domain => Some(applied.op.opset),
                _ => op.nested().find_map(|op| find(op, domain)),
            }
        }
        self.nodes().find_map(|(_, node)| if let NodeKind::Op(op) = node.kind() { find(&op.0, domain) } else { None })
    }
}

impl Registry {
    fn check<'a>(
        &self,
        op: &'a Kind,
        policy: VersionPolicy,
        opsets: &mut BTreeMap<&'a str, u32>,
    ) -> Result<(), OpError> {
        match op {
            Kind::HostCall(call) => self.function(&call.function).map(drop),
            Kind::CustomCall(applied) => {
                let Custom { domain, opset, .. } = &applied.op;
                applied.op.check_opset(*opsets.entry(domain).or_insert(*opset))?;
                match self.op(&applied.op)? {
                    (found, _) if policy == VersionPolicy::Strict && found.last_opset < *opset => {
                        Err(OpError::Outdated { op: found.to_string(), last_opset: found.last_opset, opset: *opset })
                    }
                    _ => Ok(()),
                }
            }
            _ => op.nested().try_for_each(|op| self.check(op, policy, opsets)),
        }
    }
}
