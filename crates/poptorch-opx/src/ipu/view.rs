//! Views, which are layouts.

use poptorch_primitive::{Expr, ExprNode, Primitive, View};
use poptorch_program::Operand;
use poptorch_program::ipu::Mapping;

use super::{CreatorType, GrowCx, Opx, OpxError, Site};

/// Lowers a view, or a cast between two tensors that are kept in one type.
pub(super) struct ViewOpx;

impl Opx for ViewOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (view, mut source) = (view_of(cx), cx.inputs()[0].clone());
        if view.apply(&source.layout).is_none() {
            source = cx.clone_and_copy(&source)?;
        }
        let layout = view.apply(&source.layout).expect("every view of a row-major layout is a layout");
        Ok(vec![Operand::new(source.variable, layout)])
    }

    fn creator_type(&self, _: &Site, _: usize) -> CreatorType {
        CreatorType::Unwind
    }

    fn unwind_layout(&self, op: &Site, _: usize, _: usize, mapping: &Mapping) -> Result<Option<Mapping>, OpxError> {
        Ok(mapping.back_through(&view_of(op), &op.computation().inputs()[0].shape))
    }

    fn aliases(&self, _: &Site, _: usize, _: usize) -> bool {
        true
    }
}

/// Whether `expr` does no more than convert its one argument.
pub(super) fn is_cast(expr: &Expr) -> bool {
    matches!((expr.nodes(), expr.outputs()), ([(ExprNode::Arg(0), _), (ExprNode::Cast(0), _)], [1]))
}

fn view_of(op: &Site) -> View {
    match op.computation().primitive() {
        Primitive::View(view) => view.clone(),
        _ => View::Reshape(op.computation().outputs()[0].shape.clone()),
    }
}
