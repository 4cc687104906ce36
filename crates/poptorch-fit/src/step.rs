use poptorch_compiler::{Compiler, DeviceKind, Error, Mode, Options, Session, TensorType};

type Types<'a> = Vec<(&'a str, TensorType)>;

/// A model as it runs on one micro-batch.
#[derive(Clone, Debug)]
pub struct Step {
    compiler: Compiler,
    pub(crate) mode: Mode,
    pub(crate) inputs: Vec<(String, TensorType)>,
}

impl Step {
    /// What `compiler` would do in `mode` on one micro-batch of `inputs`. The search replaces the compiler's options.
    pub fn new<N: Into<String>>(
        compiler: Compiler,
        mode: Mode,
        inputs: impl IntoIterator<Item = (N, TensorType)>,
    ) -> Self {
        Self { compiler, mode, inputs: inputs.into_iter().map(|(name, ty)| (name.into(), ty)).collect() }
    }

    pub(crate) fn trains(&self) -> bool {
        matches!(self.mode, Mode::Training | Mode::TrainingWithOutputs)
    }

    pub(crate) fn in_mode(&self, mode: Mode) -> Self {
        Self { mode, ..self.clone() }
    }

    pub(crate) fn has_batch_statistics(&self) -> Result<bool, Error> {
        let session = self.open(&Options::default().with_device(DeviceKind::Cpu).with_threads(1))?.0;
        let is_norm = |name: &str| self.trains() && name.starts_with("batch_norm");
        Ok(session.graph(self.mode)?.nodes().any(|(_, node)| is_norm(node.kind().name())))
    }

    /// The rows of its first input that has any axes.
    pub(crate) fn rows(&self) -> usize {
        self.inputs.iter().find_map(|(_, ty)| ty.shape.first().copied()).unwrap_or(1).max(1)
    }

    /// The same on so many rows, if every input can be cut or grown in proportion.
    pub(crate) fn with_rows(&self, rows: usize) -> Option<Self> {
        let resized = |(name, ty): &(String, TensorType)| match ty.shape.first() {
            None => Some((name.clone(), ty.clone())),
            Some(&own) => {
                let scaled = own.checked_mul(rows).filter(|scaled| scaled.is_multiple_of(self.rows()))?;
                Some((name.clone(), TensorType::new(ty.dtype, ty.shape.with(0, scaled / self.rows()))))
            }
        };
        Some(Self { inputs: self.inputs.iter().map(resized).collect::<Option<_>>()?, ..self.clone() })
    }

    /// A session with `options`, and the types of the inputs of one of its steps.
    pub(crate) fn open(&self, options: &Options) -> Result<(Session, Types<'_>), Error> {
        let session = self.compiler.clone().options(options.clone()).build()?;
        let accumulated = if self.trains() { options.gradient_accumulation() } else { 1 };
        let groups = options.replication_factor() / options.input_group_size();
        let chunks = options.device_iterations().saturating_mul(accumulated).saturating_mul(groups);
        let whole = |ty: &TensorType| match ty.shape.first() {
            _ if chunks == 1 => ty.clone(),
            Some(rows) => TensorType::new(ty.dtype, ty.shape.with(0, rows.saturating_mul(chunks))),
            None => TensorType::new(ty.dtype, [chunks]),
        };
        Ok((session, self.inputs.iter().map(|(name, ty)| (name.as_str(), whole(ty))).collect()))
    }
}
