//! An optimizer's description.

use poptorch_compiler::{Adam, AdamW, Attribute, DType, Lamb, OptimizerError, ParameterGroup, RmsProp, Sgd};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;

use crate::error::{OrRaise, error};
use crate::host::dtype_from_torch;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Optimizer>()
}

/// An update rule, with its parameter groups and their settings.
#[pyclass(module = "poptorch._core")]
pub(crate) struct Optimizer(pub(crate) poptorch_compiler::Optimizer);

/// A value, and whether it is compiled in.
type Number = (f64, bool);

/// A group's weights, all of its attributes under PopTorch's names, and whether it maximizes.
type Group = (Vec<String>, Vec<(PyBackedStr, Number)>, bool);

#[pymethods]
impl Optimizer {
    /// `rule` is PopTorch's name for a type of optimizer, with `_TF` after it for TensorFlow's RMSprop. `types` are
    /// those of the accumulator and the two moments, each `None` where it follows the weight.
    #[new]
    fn new(
        rule: &str,
        groups: Vec<Group>,
        loss_scaling: Number,
        max_grad_norm: f64,
        types: [Option<Bound<'_, PyAny>>; 3],
    ) -> PyResult<Self> {
        let [accumulator, first, second] = types.map(|dtype| dtype.as_ref().map(dtype_from_torch).transpose());
        let mut optimizer = without_groups(rule, attribute(loss_scaling), [accumulator?, first?, second?])?;
        for (weights, attributes, maximizes) in groups {
            let attributes = attributes.iter().map(|(name, number)| (&**name, attribute(*number)));
            let group = ParameterGroup::new(weights).attributes(attributes).or_raise()?;
            optimizer = optimizer.with_group(if maximizes { group.maximize() } else { group });
        }
        let optimizer = optimizer.with_max_grad_norm(max_grad_norm);
        optimizer.validate().or_raise()?;
        Ok(Self(optimizer))
    }

    /// Raises an error unless a program that was compiled for this optimizer can serve `new`.
    fn check_replacement(&self, new: &Self) -> PyResult<()> {
        self.0.replaced_by(new.0.clone()).map(drop).map_err(|problem| error(with_python_cure(problem)))
    }
}

fn attribute((value, is_constant): Number) -> Attribute {
    if is_constant { Attribute::constant(value) } else { Attribute::variable(value) }
}

/// Every trained weight is in a group that sets all attributes, so the optimizer's own are never read.
fn without_groups(
    rule: &str,
    loss_scaling: Attribute,
    [accumulator, first, second]: [Option<DType>; 3],
) -> PyResult<poptorch_compiler::Optimizer> {
    macro_rules! finish {
        ($builder:expr $(, $second_moment_type:ident)?) => {{
            let builder = $builder.loss_scaling(loss_scaling);
            let builder = accumulator.into_iter().fold(builder, |builder, dtype| builder.accumulator_type(dtype));
            let builder = first.into_iter().fold(builder, |builder, dtype| builder.first_moment_type(dtype));
            $(let builder = second.into_iter().fold(builder, |builder, dtype| builder.$second_moment_type(dtype));)?
            Ok(builder.into())
        }};
    }
    let rate = Attribute::constant(1.0);
    match rule {
        "SGD1" => finish!(Sgd::new(rate).combined_velocity()),
        "SGD2" => finish!(Sgd::new(rate)),
        "ADAM" => finish!(Adam::new(rate), second_moment_type),
        "ADAMW" => finish!(AdamW::new(rate), second_moment_type),
        "ADAMW_NO_BIAS" => finish!(AdamW::new(rate).without_bias_correction(), second_moment_type),
        "LAMB" => finish!(Lamb::new(rate), second_moment_type),
        "LAMB_NO_BIAS" => finish!(Lamb::new(rate).without_bias_correction(), second_moment_type),
        "RMSPROP" => finish!(RmsProp::new(rate), second_moment_type),
        "RMSPROP_TF" => finish!(RmsProp::new(rate).tensorflow_variant(), second_moment_type),
        "RMSPROP_CENTERED" => finish!(RmsProp::new(rate).centered(), second_moment_type),
        "RMSPROP_CENTERED_TF" => finish!(RmsProp::new(rate).centered().tensorflow_variant(), second_moment_type),
        _ => Err(error(format!("there is no type of optimizer called {rule}"))),
    }
}

fn with_python_cure(problem: OptimizerError) -> OptimizerError {
    match problem {
        OptimizerError::Group { group, problem } => {
            OptimizerError::Group { group, problem: with_python_cure(*problem).into() }
        }
        OptimizerError::Replacement { what, old, new, .. } => {
            let cure = "the model is already compiled, so call `destroy()` on it first";
            OptimizerError::Replacement { what, old, new, cure }
        }
        other => other,
    }
}
