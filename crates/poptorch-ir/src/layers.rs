//! Layers that bring their own weights, named and initialised as in PyTorch.

use poptorch_tensor::{DType, Shape, Tensor, TensorType};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{BatchNorm, Builder, Conv, Gemm, GraphError, TensorId};

impl Builder {
    /// A fully connected layer on `[batch, inputs]`, with the `f32` weights `NAME.weight` and `NAME.bias`.
    pub fn linear(&mut self, name: &str, x: TensorId, inputs: usize, outputs: usize) -> Result<TensorId, GraphError> {
        let [weight, bias] = self.weight_and_bias(name, [outputs, inputs].into())?;
        self.labelled(name, |g| g.gemm(x, weight, Some(bias), Gemm::default().transpose_b()))
    }

    /// A convolution by filters of `size`, with the `f32` weights `NAME.weight` and `NAME.bias`.
    pub fn conv_layer(
        &mut self,
        name: &str,
        x: TensorId,
        channels: usize,
        filters: usize,
        size: &[usize],
        conv: Conv,
    ) -> Result<TensorId, GraphError> {
        let shape = [&[filters, channels / conv.groups.max(1)], size].concat();
        let [weight, bias] = self.weight_and_bias(name, shape.into())?;
        self.labelled(name, |g| g.conv(x, weight, Some(bias), conv))
    }

    /// A batch norm, with the `f32` weights `NAME.weight` and `NAME.bias` and the buffers `NAME.running_mean` and
    /// `NAME.running_var`.
    pub fn batch_norm_layer(
        &mut self,
        name: &str,
        x: TensorId,
        channels: usize,
        norm: BatchNorm,
    ) -> Result<TensorId, GraphError> {
        let zeros = Tensor::zeros(TensorType::new(DType::F32, [channels]))?;
        let mut ones = zeros.clone();
        ones.values_mut::<f32>()?.fill(1.0);
        let parameters = [
            self.weight(&format!("{name}.weight"), ones.clone())?,
            self.weight(&format!("{name}.bias"), zeros.clone())?,
            self.buffer(&format!("{name}.running_mean"), zeros)?,
            self.buffer(&format!("{name}.running_var"), ones)?,
        ];
        self.labelled(name, |g| g.batch_norm(x, parameters, norm))
    }

    /// Both uniform within one over the root of the number of inputs to each output.
    fn weight_and_bias(&mut self, layer: &str, shape: Shape) -> Result<[TensorId; 2], GraphError> {
        let bound = (shape.with(0, 1).elements().max(1) as f32).sqrt().recip();
        let mut random = ChaCha8Rng::seed_from_u64(self.seed);
        // A stream for each layer's name, so that adding a layer leaves the others' weights as they were.
        random.set_stream(layer.bytes().fold(0_u64, |hash, byte| hash.wrapping_mul(0x100_0000_01b3) ^ u64::from(byte)));
        let mut draw = |suffix: &str, shape: &[usize]| {
            let mut value = Tensor::zeros(TensorType::new(DType::F32, shape))?;
            value.values_mut::<f32>()?.fill_with(|| random.random_range(-bound..bound));
            self.weight(&format!("{layer}.{suffix}"), value)
        };
        Ok([draw("weight", &shape)?, draw("bias", &shape[..1])?])
    }

    fn labelled<T>(&mut self, label: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        let outer = (self.layer.take(), self.origin.clone());
        self.set_label(Some(label));
        let built = build(self);
        (self.layer, self.origin) = outer;
        built
    }
}
