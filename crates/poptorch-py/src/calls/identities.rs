//! Custom ops that give their operand. No pass looks inside a custom op, so they stay as long as they are used.

use poptorch_ir::{Attributes, Builder, CallError, Custom, CustomGradient, CustomOp, OpVersion, TensorId};
use poptorch_tensor::{TensorType, TensorView, TensorViewMut};
use pyo3::prelude::*;

use super::DOMAIN;
use super::host_function::{in_python, to_torch};

/// Does nothing.
pub(super) struct Nop;

impl CustomOp for Nop {
    fn version(&self) -> OpVersion {
        OpVersion::new(DOMAIN, "nop", 1)
    }

    fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
        if inputs.len() == 1 { Ok(inputs.to_vec()) } else { Err("it takes one tensor".into()) }
    }

    fn run(&self, inputs: &[TensorView], outputs: &mut [TensorViewMut], _: &Attributes) -> Result<(), CallError> {
        outputs[0].bytes_mut().copy_from_slice(inputs[0].bytes());
        Ok(())
    }

    fn gradient(&self, _: &mut Builder, at: &CustomGradient) -> Result<Option<TensorId>, CallError> {
        Ok(at.output_gradients[0])
    }
}

/// Prints under a `title` in a `style`, and prints the gradient too if there is a `gradient_title`.
pub(super) struct Print;

impl CustomOp for Print {
    fn version(&self) -> OpVersion {
        OpVersion::new(DOMAIN, "print", 1)
    }

    fn infer(&self, inputs: &[TensorType], attributes: &Attributes) -> Result<Vec<TensorType>, CallError> {
        attributes.text("title").and(attributes.text("style"))?;
        Nop.infer(inputs, attributes)
    }

    fn run(
        &self,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
        settings: &Attributes,
    ) -> Result<(), CallError> {
        let (title, style) = (settings.text("title")?, settings.text("style")?);
        // Through `sys.stderr`, which a notebook shows.
        in_python(|py| {
            let arguments = (to_torch(py, inputs)?.pop(), title, style);
            py.import("poptorch._ops.printing")?.call_method1("show", arguments).map(drop)
        })?;
        Nop.run(inputs, outputs, settings)
    }

    fn gradient(&self, g: &mut Builder, at: &CustomGradient) -> Result<Option<TensorId>, CallError> {
        let (Some(gradient), Ok(title)) = (at.output_gradients[0], at.attributes.text("gradient_title")) else {
            return Ok(at.output_gradients[0]);
        };
        let print = Custom::new(DOMAIN, "print", at.opset).attribute("title", title);
        Ok(Some(g.custom(print.attribute("style", at.attributes.text("style")?), &[gradient])?[0]))
    }
}
