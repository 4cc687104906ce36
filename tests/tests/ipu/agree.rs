//! The comparison of the simulator with the CPU, and of its counts with the model's.

use poptorch_compiler::{Compiler, DType, Error, Graph, Mode, Optimizer, Options, PassError, Session, Sgd, Tensor};
use poptorch_tests::{Inputs, assert_close, io};

/// One tile, an odd few, and a whole IPU.
pub(crate) const TILES: [usize; 3] = [1, 7, 1472];

/// Options from `KEY=VALUE` words.
pub(crate) fn options(settings: &str) -> Options {
    let mut options = Options::default();
    for (key, value) in settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        options.set(key, value).unwrap();
    }
    options
}

/// At this rate a weight moves by its whole gradient, so an error in that is not scaled out of sight.
pub(crate) fn bold_optimizer() -> Optimizer {
    Sgd::new(1.0).momentum(0.9).into()
}

/// A model, its inputs, and how it is run.
pub(crate) struct Trial<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) inputs: &'a Inputs,
    pub(crate) optimizer: Optimizer,
    /// Options for both devices.
    pub(crate) settings: &'a str,
    /// Options for the simulator alone.
    pub(crate) own: &'a str,
    /// The number of training steps.
    pub(crate) steps: usize,
}

impl<'a> Trial<'a> {
    pub(crate) fn new(graph: &'a Graph, inputs: &'a Inputs) -> Self {
        Self { graph, inputs, optimizer: bold_optimizer(), settings: "", own: "", steps: 1 }
    }

    /// Checks inference and, if there is anything to train, training. Returns whether there was.
    pub(crate) fn assert_agrees(&self, case: &str, tiles: usize) -> bool {
        let what = |part: &str| format!("{part} on {tiles} tiles of {case}");
        let (mut cpu, mut sim) =
            (self.session(""), self.session(&format!("device=sim tiles_per_ipu={tiles} {}", self.own)));
        let found = sim.infer(&io(self.inputs)).unwrap_or_else(|error| panic!("{error}: {}", what("inference")));
        let expected = cpu.infer(&io(self.inputs)).unwrap();
        expected.iter().for_each(|(name, value)| assert_alike(&what(name), &found[name], value));
        self.assert_counts(&what("inference"), &sim, Mode::Inference);
        for _ in 0..self.steps {
            let expected = match cpu.train(&io(self.inputs)) {
                Err(Error::NoOptimizer | Error::Pass(PassError::NothingToTrain)) => return false,
                loss => loss.unwrap(),
            };
            let found = sim.train(&io(self.inputs)).unwrap_or_else(|error| panic!("{error}: {}", what("training")));
            let dtype = self.graph.loss().and_then(|loss| self.graph.ty(loss)).map_or(DType::F32, |ty| ty.dtype);
            assert_alike(&what("the loss"), &Tensor::scalar(dtype, found), &Tensor::scalar(dtype, expected));
            let found = sim.weights();
            cpu.weights().iter().for_each(|(name, value)| assert_alike(&what(name), &found[name], value));
            self.assert_counts(&what("training"), &sim, Mode::Training);
        }
        true
    }

    /// A session with these `settings` too.
    pub(crate) fn session(&self, settings: &str) -> Session {
        let compiler = Compiler::new(self.graph.clone()).options(options(&format!("{} {settings}", self.settings)));
        let trains = self.graph.loss().is_some() && self.graph.states().next().is_some();
        if trains { compiler.optimizer(self.optimizer.clone()) } else { compiler }.build().unwrap()
    }

    fn assert_counts(&self, what: &str, sim: &Session, mode: Mode) {
        let types: Vec<_> = self.inputs.iter().map(|(name, value)| (name.as_str(), value.ty().clone())).collect();
        let (counts, profile) = (sim.sim_counts().unwrap(), sim.ipu_profile(mode, &types).unwrap());
        assert_eq!(counts.exchange_bytes, profile.exchange_bytes(), "the exchange bytes in {what}");
        assert_eq!(counts.data_bytes.len(), profile.data_bytes().len(), "the tiles in {what}");
        for (tile, (counted, modelled)) in counts.data_bytes.iter().zip(profile.data_bytes()).enumerate() {
            assert_eq!(counted, modelled, "the peak data bytes of tile {tile} in {what}");
        }
    }
}

/// As [`assert_close`]. A sum in another order may round to a neighbouring 16-bit float, and hand that on.
fn assert_alike(what: &str, found: &Tensor, expected: &Tensor) {
    let epsilon = match expected.dtype() {
        DType::F16 => 2_f64.powi(-10),
        DType::BF16 => 2_f64.powi(-7),
        _ => return assert_close(what, found, expected),
    };
    assert_eq!(found.ty(), expected.ty(), "{what}");
    let values = |tensor: &Tensor| tensor.scalars().map(|value| value.to_f64()).collect::<Vec<_>>();
    let scale = values(expected).into_iter().filter(|value| value.is_finite()).map(f64::abs).fold(1.0, f64::max);
    for (at, (a, b)) in values(found).into_iter().zip(values(expected)).enumerate() {
        let is_close = a == b || (a - b).abs() <= 2.0 * epsilon * scale || (a.is_nan() && b.is_nan());
        assert!(is_close, "element {at} is {a}, not {b}, in {what}");
    }
}
