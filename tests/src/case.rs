use std::ops::{Deref, DerefMut};

use poptorch_compiler::{Builder, DType, GraphError, ReducedAxes, StepIo, Tensor, TensorId, TensorType};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// The inputs of a step, by name.
pub type Inputs = Vec<(String, Tensor)>;

/// What building part of a graph gives.
pub type Built<T = TensorId> = Result<T, GraphError>;

/// Lends `inputs` to a step.
pub fn io(inputs: &Inputs) -> StepIo<'_> {
    inputs.iter().map(|(name, value)| (name.as_str(), value)).collect()
}

/// Values from -1 to 1 that depend only on `seed`.
pub fn floats(dtype: DType, shape: &[usize], seed: u64) -> Tensor {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| random.random_range(-1.0..1.0_f64).into());
    Tensor::from_scalars(TensorType::new(dtype, shape), values).unwrap()
}

/// A graph in the making, with a value for each of its inputs.
#[derive(Debug)]
pub struct Case {
    builder: Builder,
    dtype: DType,
    /// The value of each input so far.
    pub inputs: Inputs,
}

impl Case {
    /// An empty graph whose made-up tensors are of `dtype`.
    pub fn new(dtype: DType) -> Self {
        Self { builder: Builder::new(), dtype, inputs: Vec::new() }
    }

    /// Made-up values, different for each tensor of the graph.
    pub fn values(&self, shape: &[usize]) -> Tensor {
        floats(self.dtype, shape, self.graph().tensor_count() as u64)
    }

    /// An input that will be given `value`.
    pub fn given(&mut self, value: Tensor) -> TensorId {
        let name = format!("x{}", self.inputs.len());
        let input = self.builder.input(&name, value.dtype(), value.shape().iter().copied()).unwrap();
        self.inputs.push((name, value));
        input
    }

    /// An input of made-up values.
    pub fn x(&mut self, shape: &[usize]) -> TensorId {
        self.given(self.values(shape))
    }

    /// A weight of made-up values.
    pub fn w(&mut self, shape: &[usize]) -> TensorId {
        let (name, value) = (format!("w{}", self.graph().states().count()), self.values(shape));
        self.builder.weight(&name, value).unwrap()
    }

    /// The shape of `tensor`.
    pub fn shape_of(&self, tensor: TensorId) -> Vec<usize> {
        self.graph().ty(tensor).unwrap().shape.to_vec()
    }

    /// Makes outputs of `tensors`, and the loss of the sum of their squares, whose gradient differs at every element.
    pub fn conclude(&mut self, tensors: &[TensorId]) -> Built<()> {
        let mut loss = self.builder.constant(Tensor::scalar(self.dtype, 0.0));
        for (at, &tensor) in tensors.iter().enumerate() {
            self.builder.output(&format!("y{at}"), tensor)?;
            let value = self.builder.cast(tensor, self.dtype)?;
            let squares = self.builder.mul(value, value)?;
            let sum = self.builder.reduce_sum(squares, [], ReducedAxes::Drop)?;
            loss = self.builder.add(loss, sum)?;
        }
        self.builder.set_loss(loss)
    }
}

impl Deref for Case {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Case {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}
