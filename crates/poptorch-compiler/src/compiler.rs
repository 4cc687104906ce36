use crate::{Error, Graph, Optimizer, Options, Session};

/// Gathers what a [`Session`] is made of.
#[derive(Clone, Debug)]
#[must_use]
pub struct Compiler {
    graph: Graph,
    optimizer: Option<Optimizer>,
    options: Options,
}

impl Compiler {
    /// Starts from a model, with the default options and no optimizer.
    pub fn new(graph: Graph) -> Self {
        Self { graph, optimizer: None, options: Options::default() }
    }

    /// Lets the session train, by `optimizer`. The model must have a loss.
    pub fn optimizer(self, optimizer: impl Into<Optimizer>) -> Self {
        Self { optimizer: Some(optimizer.into()), ..self }
    }

    /// Replaces the options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Checks the settings, opens the device and takes over the model's weights.
    ///
    /// Programs are compiled later, as the shapes of the inputs become known; see [`Session::prepare`].
    pub fn build(self) -> Result<Session, Error> {
        self.options.check()?;
        self.optimizer.as_ref().map_or(Ok(()), Optimizer::validate)?;
        if self.optimizer.is_some() && self.graph.loss().is_none() {
            return Err(Error::NoLoss);
        }
        Session::new(self.graph, self.optimizer, self.options)
    }
}
