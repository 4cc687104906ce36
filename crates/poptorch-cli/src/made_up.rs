//! Seeded data for timing a model.

use anyhow::{Context, Result};
use poptorch_ir::{Dim, Graph, Input};
use poptorch_tensor::{DType, Scalar, Shape, Tensor, TensorType};
use poptorch_train::{Loss, ends_in_linear_layer};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::args::wrong_call;
use crate::data::Given;
use crate::model::Model;

pub(crate) struct Maker(ChaCha8Rng);

impl Maker {
    pub(crate) fn new(seed: u64) -> Self {
        Self(ChaCha8Rng::seed_from_u64(seed))
    }

    /// Floats from -1 to 1. Integers are 0 or 1, which suit indices and masks alike.
    pub(crate) fn input(&mut self, ty: TensorType) -> Result<Tensor> {
        match ty.dtype.is_float() {
            true => self.fill(ty, |random| random.random_range(-1.0..1.0).into()),
            false => self.fill(ty, |random| random.random_range(0..2_i64).into()),
        }
    }

    /// Labels in range for `rows` rows, given the model specialised to `batch_size` of them.
    pub(crate) fn labels(
        &mut self,
        sample: &Graph,
        loss: Option<&Loss>,
        batch_size: usize,
        rows: usize,
    ) -> Result<Tensor> {
        let output = sample.outputs().filter_map(|(_, x)| Some((x, sample.ty(x)?))).find(|(_, ty)| ty.dtype.is_float());
        let sizes = output.map_or(&[][..], |(_, ty)| &ty.shape);
        let is_linear = output.is_some_and(|(output, _)| ends_in_linear_layer(sample, output));
        let (leading, rest) = sizes.split_first().unwrap_or((&batch_size, &[]));
        let shape = |rest: &[usize]| Shape::from([&[leading / batch_size * rows], rest].concat());
        match if is_linear { rest.split_last() } else { rest.split_first() } {
            Some((classes @ (2..), positions)) if loss.is_none_or(Loss::takes_classes) => {
                let ty = TensorType::new(DType::I64, shape(positions));
                self.fill(ty, |random| random.random_range(0..*classes as i64).into())
            }
            _ => self.fill(TensorType::new(DType::F32, shape(rest)), |random| random.random_range(0.0..1.0).into()),
        }
    }

    fn fill(&mut self, ty: TensorType, mut draw: impl FnMut(&mut ChaCha8Rng) -> Scalar) -> Result<Tensor> {
        let count = ty.shape.elements();
        Tensor::from_scalars(ty, (0..count).map(|_| draw(&mut self.0))).context("cannot make up the data")
    }
}

/// The type of `input`, with `rows` rows if any are given. Open dimensions come from the inputs that share them.
pub(crate) fn type_of(input: &Input, rows: Option<usize>, model: &Model, given: &Given) -> Result<TensorType> {
    let shared = |dim: &Dim| {
        model.graph.inputs().zip(&model.inputs).find_map(|((_, declared), narrowed)| {
            let axis = declared.dims.iter().position(|known| known == dim && !matches!(dim, Dim::Any | Dim::Rest))?;
            narrowed.dims[axis].size().or_else(|| Some(given.get(&declared.name)?.shape()[axis]))
        })
    };
    let sizes = input.dims.iter().enumerate().map(|(axis, dim)| match (axis, dim.size().or_else(|| shared(dim))) {
        (0, known) if input.has_rank() => rows.or(known).or(Some(1)),
        (_, known) => known,
    });
    let name = &input.name;
    let open = || wrong_call(format!("input `{name}` is {input}; fix its open dimensions with --shape {name}=SIZES"));
    Ok(TensorType::new(input.dtype, sizes.collect::<Option<Shape>>().ok_or_else(open)?))
}
