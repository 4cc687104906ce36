use poptorch_compiler::{
    AdamW, BatchNorm, Builder, Compiler, Conv, DType, Dim, Graph, Optimizer, Options, Pool, Session, Tensor, TensorId,
};

use crate::{Built, Inputs, floats};

/// A model with the inputs `x` and `labels`, whose batch is open; the output `logits`; and a cross-entropy loss.
#[derive(Clone, Debug)]
pub struct Classifier {
    /// The model.
    pub graph: Graph,
    row: Vec<usize>,
}

impl Classifier {
    /// The number of classes.
    pub const CLASSES: usize = 10;

    /// A perceptron with a batch norm after the first of its two hidden layers.
    pub fn perceptron(features: usize, width: usize) -> Self {
        Self::new(&[features], |g, x| {
            let x = g.linear("fc1", x, features, width)?;
            let x = g.batch_norm_layer("norm", x, width, BatchNorm::default())?;
            let x = g.relu(x)?;
            let x = g.linear("fc2", x, width, width)?;
            let x = g.tanh(x)?;
            g.linear("head", x, width, Self::CLASSES)
        })
    }

    /// A perceptron with dropout after its one hidden layer.
    pub fn with_dropout(width: usize) -> Self {
        Self::new(&[width], |g, x| {
            let x = g.linear("fc", x, width, width)?;
            let x = g.dropout(x, 0.3)?;
            g.linear("head", x, width, Self::CLASSES)
        })
    }

    /// Two convolutions with batch norm and pooling, on square images of three channels.
    pub fn convolutional(side: usize, filters: usize) -> Self {
        Self::new(&[3, side, side], |g, x| {
            let x = g.conv_layer("conv1", x, 3, filters, &[3, 3], Conv::default().padding(1))?;
            let x = g.batch_norm_layer("norm", x, filters, BatchNorm::default())?;
            let x = g.relu(x)?;
            let x = g.pool(x, Pool::max(&[2, 2]))?;
            let x = g.conv_layer("conv2", x, filters, 2 * filters, &[3, 3], Conv::default().padding(1))?;
            let x = g.relu(x)?;
            let x = g.pool(x, Pool::average(&[2, 2]))?;
            let x = g.flatten(x, 1)?;
            g.linear("head", x, 2 * filters * (side / 4) * (side / 4), Self::CLASSES)
        })
    }

    /// Made-up rows and their labels.
    pub fn batch(&self, rows: usize, seed: u64) -> Inputs {
        let labels: Vec<_> = (0..rows).map(|row| ((row * 7 + seed as usize) % Self::CLASSES) as i64).collect();
        let x = floats(DType::F32, &[&[rows], &self.row[..]].concat(), seed);
        vec![("x".into(), x), ("labels".into(), Tensor::new([rows], &labels).unwrap())]
    }

    /// A session that trains by AdamW.
    pub fn session(&self, options: Options) -> Session {
        self.session_with(AdamW::new(0.01), options)
    }

    /// A session that trains by `optimizer`.
    pub fn session_with(&self, optimizer: impl Into<Optimizer>, options: Options) -> Session {
        Compiler::new(self.graph.clone()).optimizer(optimizer).options(options).build().unwrap()
    }

    fn new(row: &[usize], body: impl FnOnce(&mut Builder, TensorId) -> Built) -> Self {
        let mut g = Builder::new();
        let dims = [Dim::open("batch")].into_iter().chain(row.iter().map(|&size| size.into()));
        let x = g.input("x", DType::F32, dims).unwrap();
        let labels = g.input("labels", DType::I64, [Dim::open("batch")]).unwrap();
        let logits = body(&mut g, x).unwrap();
        g.set_label(Some("loss"));
        let loss = g.cross_entropy(logits, labels).unwrap();
        g.output("logits", logits).and_then(|()| g.set_loss(loss)).unwrap();
        Self { graph: g.finish(), row: row.to_vec() }
    }
}
