//! A session's weights and buffers: reading them, replacing them, and folding them into inference.

use poptorch_ir::{NodeKind, Rewriter, Role};

use crate::state::Store;
use crate::{Error, Graph, GraphError, Options, Session, Tensor, Weights, WeightsIo};

impl Session {
    /// The weights and buffers as they are now, in the model's order. With replicas, the buffers are the first one's.
    ///
    /// They are not copied unless they are still held when the next training step changes them.
    pub fn weights(&self) -> Weights {
        self.store.weights().map(|(name, value)| (name, value.clone())).collect()
    }

    /// The weight or buffer called `name`.
    pub fn weight(&self, name: &str) -> Result<&Tensor, Error> {
        Ok(self.store.weight(name)?)
    }

    /// Replaces the weights and buffers that `weights` names, and keeps the others and the optimizer's state.
    ///
    /// Nothing is compiled again. After an error nothing has changed.
    pub fn set_weights(&mut self, weights: &Weights) -> Result<(), Error> {
        for (name, value) in weights.iter().filter(|(name, _)| is_constant(name, &self.options)) {
            if value != self.store.weight(name)? {
                return Err(Error::ConstantWeight { name: name.into() });
            }
        }
        let trained = weights.iter().filter(|_| self.ranks.has_joined);
        let olds: Vec<_> =
            trained.filter_map(|(name, new)| Some((name, self.store.trained(name)?.clone(), new))).collect();
        self.store.set_weights(weights)?;
        olds.iter().for_each(|(name, old, new)| self.ranks.note_edit(name, old, new));
        Ok(())
    }

    /// Copies each weight or buffer that `host` has registered into its memory. After an error nothing has changed.
    pub fn copy_weights_to_host(&self, host: &mut WeightsIo) -> Result<(), Error> {
        for (name, buffer) in host.iter() {
            buffer.check_type(name, self.weight(name)?.ty())?;
        }
        for (name, bytes) in host.iter_mut() {
            bytes.copy_from_slice(self.weight(name)?.bytes());
        }
        Ok(())
    }

    /// Replaces each weight or buffer that `host` has registered, as [`set_weights`](Self::set_weights) does.
    pub fn copy_weights_to_device(&mut self, host: &WeightsIo) -> Result<(), Error> {
        let weights = host.iter().map(|(name, buffer)| buffer.to_tensor().map(|value| (name, value)));
        self.set_weights(&weights.collect::<Result<_, _>>()?)
    }

    /// Replaces only the buffers that the option `updatableNamedBuffers` lists, all of which `host` must have.
    pub fn copy_named_buffers_to_device(&mut self, host: &WeightsIo) -> Result<(), Error> {
        let mut buffers = Weights::new();
        for name in self.options.updatable_named_buffers() {
            let buffer = host.get(name).ok_or_else(|| crate::StreamError::NotRegistered { name: name.clone() })?;
            buffers.insert(name, buffer.to_tensor()?);
        }
        if buffers.is_empty() { Err(Error::NoNamedBuffers) } else { self.set_weights(&buffers) }
    }
}

/// Refuses an updatable buffer that `model` does not have.
pub(crate) fn check_named_buffers(model: &Graph, options: &Options) -> Result<(), GraphError> {
    let buffers = || model.states().filter(|(_, state)| state.role == Role::Buffer).map(|(_, state)| &*state.name);
    match options.updatable_named_buffers().iter().find(|name| buffers().all(|known| known != *name)) {
        Some(name) => Err(GraphError::unknown_name("buffer for `updatableNamedBuffers`", name, buffers())),
        None => Ok(()),
    }
}

/// `graph` with the values in `store` for the weights that `options` make constant, unless it updates them.
pub(crate) fn with_constant_weights(graph: Graph, store: &Store, options: &Options) -> Result<Graph, GraphError> {
    if !options.constant_weights() {
        return Ok(graph);
    }
    let mut rewriter = Rewriter::new(&graph);
    for (id, node) in graph.nodes() {
        match node.kind() {
            NodeKind::State(state)
                if matches!(state.role, Role::Weight | Role::Buffer)
                    && is_constant(&state.name, options)
                    && graph.updates().all(|(updated, _)| graph.producer(updated) != id) =>
            {
                let constant = rewriter.builder_for(id).constant(store.weight(&state.name)?.clone());
                rewriter.replace(id, &[constant]);
            }
            _ => rewriter.copy(id),
        }
    }
    rewriter.finish()
}

fn is_constant(name: &str, options: &Options) -> bool {
    options.constant_weights() && options.updatable_named_buffers().iter().all(|updatable| updatable != name)
}
