//! Random models: the pipeline's step against the model itself, and against gradients that no pass has touched.

use poptorch_ir::{BatchNorm, Builder, Conv, Gemm, Graph, GraphError, Pool, ReducedAxes, Rewriter, Role, TensorId};
use poptorch_optim::{AdamW, Optimizer, Sgd};
use poptorch_passes::Pipeline;
use poptorch_primitive::{Primitive, Term};
use poptorch_tensor::{DType, Tensor, TensorType};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const MODELS: u64 = 600;
const SHAPES: [&[usize]; 10] =
    [&[], &[4], &[4, 4], &[4, 1], &[2, 4], &[2, 4, 4], &[8, 4], &[2, 2, 4, 4], &[2, 2, 2, 4], &[2, 32]];

#[test]
fn inference_gives_the_models_own_results() {
    for model in (0..MODELS).map(Model::new) {
        let expected = model.graph.evaluate(&model.given).unwrap();
        for pipeline in [Pipeline::inference(), Pipeline::inference().without_fusion()] {
            let found = model.run(&pipeline).1;
            assert_eq!((&found.outputs, &found.loss), (&expected.outputs, &expected.loss), "{}", model.graph);
        }
    }
}

#[test]
fn training_gives_the_updates_of_an_unoptimised_step() {
    let optimizers: [Optimizer; 2] = [Sgd::new(0.5).momentum(0.9).into(), AdamW::new(0.1).epsilon(0.1).into()];
    for (seed, optimizer) in (0..MODELS).zip(optimizers.iter().cycle()) {
        let model = Model::new(seed);
        // As a session does, so that the step counts have a place for each weight, even one that a pass removes.
        let optimizer = &optimizer.clone().for_model(&model.graph).unwrap();
        let expected = plain_step(&model.graph, optimizer).evaluate(&model.given).unwrap();
        for pipeline in [Pipeline::training(optimizer), Pipeline::training(optimizer).without_fusion()] {
            let (step, found) = model.run(&pipeline);
            assert_eq!((&found.outputs, &found.loss), (&expected.outputs, &expected.loss), "seed {seed}");
            assert_eq!(found.updates.len(), expected.updates.len(), "seed {seed}");
            for ((name, found), (_, expected)) in found.updates.iter().zip(&expected.updates) {
                assert_eq!(found.ty(), expected.ty(), "seed {seed}, {name}");
                // A sum that moves in front of a pool's gradient is taken in another order.
                let pairs = found.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64(), b.to_f64()));
                let agrees = pairs.into_iter().all(|(a, b)| (a - b).abs() <= 1e-6 * b.abs().max(1.0));
                assert!(agrees, "seed {seed}, {name}: {found:?} is not {expected:?}\n{step}");
            }
            check_schedule(&step);
        }
    }
}

/// No state is written before a node that can fault, or before the old value's last reader.
fn check_schedule(step: &Graph) {
    let storage = |mut tensor| loop {
        match step.node(step.producer(tensor)) {
            node if matches!(node.primitive(), Some(Primitive::View(_))) => tensor = node.inputs()[0],
            _ => return tensor,
        }
    };
    for (state, value) in step.updates() {
        for (_, node) in step.nodes().skip(step.producer(value).index() + 1) {
            // A gather's gradient cannot fault on indices that the gather has read.
            let is_checked = matches!(node.primitive(), Some(Primitive::ScatterAdd(_)))
                && step.nodes().take(step.producer(value).index()).any(|(_, earlier)| {
                    matches!(earlier.primitive(), Some(Primitive::Gather(_))) && earlier.inputs()[1] == node.inputs()[1]
                });
            assert!(is_checked || !node.primitive().is_some_and(Primitive::can_fault), "{step}");
            assert!(node.inputs().iter().all(|&input| storage(input) != state), "{:?}\n{step}", step.name(state));
        }
    }
}

/// The model with every op's gradient for every float operand, and the optimizer.
fn plain_step(model: &Graph, optimizer: &Optimizer) -> Graph {
    let model = model.specialise(&[]).unwrap();
    let (mut rewriter, loss) = (Rewriter::new(&model), model.loss().unwrap());
    model.nodes().for_each(|(id, _)| rewriter.copy(id));
    let mut gradients = vec![None; model.tensor_count()];
    let one = Tensor::scalar(model.ty(loss).unwrap().dtype, 1.0);
    gradients[loss.index()] = Some(rewriter.builder_for(model.producer(loss)).constant(one));
    for (id, node) in model.nodes().rev() {
        let of_outputs: Vec<_> = node.outputs().iter().map(|output| gradients[output.index()]).collect();
        for (number, &input) in node.inputs().iter().enumerate() {
            if of_outputs[0].is_some()
                && model.ty(input).unwrap().dtype.is_float()
                && let Some(part) = rewriter.gradient(id, number, &of_outputs).unwrap()
            {
                let add = |sum| rewriter.builder_for(id).map(&[sum, part], &[Term::arg(0) + Term::arg(1)]).unwrap()[0];
                gradients[input.index()] = Some(gradients[input.index()].map_or(part, add));
            }
        }
    }
    let weights = model.states().filter(|(_, state)| state.role == Role::Weight);
    let pairs: Vec<_> = weights.filter_map(|(w, _)| Some((rewriter.get(w), gradients[w.index()]?))).collect();
    let mut builder = Builder::from(rewriter.finish().unwrap());
    optimizer.update(&mut builder, &pairs).unwrap();
    builder.finish()
}

struct Model {
    graph: Graph,
    given: Vec<(&'static str, Tensor)>,
}

impl Model {
    fn new(seed: u64) -> Self {
        let dtype = if seed.is_multiple_of(5) { DType::F64 } else { DType::F32 };
        let mut maker = Maker { g: Builder::new(), random: ChaCha8Rng::seed_from_u64(seed), dtype, made: Vec::new() };
        let shape = maker.any_shape();
        let given = vec![("x", maker.values(shape))];
        maker.made.push(maker.g.input("x", dtype, shape.iter().copied()).unwrap());
        let size = maker.random.random_range(3..30);
        while maker.made.len() < size {
            // Most attempts are refused, for their shapes.
            if let Ok(tensor) = maker.op() {
                maker.made.push(tensor);
            }
        }
        maker.results().unwrap();
        Self { graph: maker.g.finish(), given }
    }

    fn run(&self, pipeline: &Pipeline) -> (Graph, poptorch_ir::Evaluation) {
        let step = pipeline.run(&self.graph, &[]).unwrap();
        let results = step.evaluate(&self.given[..step.inputs().count()]).unwrap();
        (step, results)
    }
}

struct Maker {
    g: Builder,
    random: ChaCha8Rng,
    dtype: DType,
    made: Vec<TensorId>,
}

impl Maker {
    fn op(&mut self) -> Result<TensorId, GraphError> {
        let (x, other, bias) = (self.recent(), self.operand()?, self.weight(&[2])?);
        let shape: Vec<_> = self.any_shape().iter().map(|&size| size as i64).collect();
        let (filters, axis) = (self.weight(&[2, 2, 3, 3])?, self.random.random_range(-2..2));
        let pool =
            Pool::max(&[2, 2]).strides(&[self.random.random_range(1..3)]).padding(self.random.random_range(0..2));
        let g = &mut self.g;
        match self.random.random_range(0..21) {
            0 | 1 => g.add(x, other),
            2 => g.mul(other, x),
            3 => g.max(x, other),
            4 => g.relu(x),
            5 => g.tanh(x),
            6 => g.gelu(x),
            7 | 8 => g.matmul(x, other),
            9 => g.gemm(x, other, Some(x), Gemm::default().transpose_b()),
            10 => g.transpose(x, &[]),
            11 => g.reshape(x, &shape[..]),
            12 => g.expand(x, &shape[..]),
            13 => g.reduce_mean(x, [axis], ReducedAxes::Keep),
            14 => g.softmax(x, axis),
            15 => g.slice(x, [-1], [-100], [axis], [-1]),
            16 => g.less(x, other).and_then(|is_less| g.select(is_less, x, other)),
            17 => g.cast(x, DType::F64).and_then(|x| g.sigmoid(x)).and_then(|x| g.cast(x, self.dtype)),
            18 => {
                let indices = g.constant(Tensor::new([4], &[0_i64, -1, 0, 0])?);
                g.gather(x, indices, axis)
            }
            19 => Ok(g.batch_norm_training(x, [bias; 4], BatchNorm::default().epsilon(0.5))?[0]),
            _ => {
                let y = g.conv(x, filters, Some(bias), Conv::default().padding(1))?;
                let y = g.relu(y)?;
                g.pool(y, pool)
            }
        }
    }

    fn results(&mut self) -> Result<(), GraphError> {
        let mut loss = self.weight(&[])?;
        for name in ["a", "b"] {
            let (output, scored) = (*self.made.choose(&mut self.random).unwrap(), self.recent());
            self.g.output(name, output)?;
            let bounded = self.g.tanh(scored)?;
            let mean = self.g.reduce_mean(bounded, [], ReducedAxes::Drop)?;
            loss = self.g.add(loss, mean)?;
        }
        self.g.set_loss(loss)
    }

    fn recent(&mut self) -> TensorId {
        *self.made[self.made.len().saturating_sub(2)..].choose(&mut self.random).unwrap()
    }

    fn operand(&mut self) -> Result<TensorId, GraphError> {
        let shape = self.any_shape();
        let values = self.values(shape);
        match self.random.random_range(0..6) {
            0 => Ok(self.g.constant(values)),
            1 => Ok(self.g.constant(Tensor::scalar(self.dtype, *[1.0, 0.5].choose(&mut self.random).unwrap()))),
            2 | 3 => self.weight(shape),
            _ => Ok(*self.made.choose(&mut self.random).unwrap()),
        }
    }

    /// One of a few weights of this shape, so that some are shared.
    fn weight(&mut self, shape: &[usize]) -> Result<TensorId, GraphError> {
        let (name, values) = (format!("w{}{shape:?}", self.random.random_range(0..3)), self.values(shape));
        let known = self.g.graph().states().find(|(_, state)| state.name == name).map(|(weight, _)| weight);
        known.map_or_else(|| self.g.weight(&name, values), Ok)
    }

    fn any_shape(&mut self) -> &'static [usize] {
        SHAPES.choose(&mut self.random).unwrap()
    }

    fn values(&mut self, shape: &[usize]) -> Tensor {
        let values = (0..shape.iter().product()).map(|_| self.random.random_range(-1.0..1.0_f64).into());
        Tensor::from_scalars(TensorType::new(self.dtype, shape), values).unwrap()
    }
}
