//! Convolutions whose filters are too long for a tile, as a loop over slices of their taps.

use std::ops::Range;

use poptorch_primitive::{Contraction, Conv, Expr, Product, Region, Term, Window};
use poptorch_program::{Cut, Operand};
use poptorch_tensor::TensorType;

use super::grow::{Epilogue, in_trips, outputs, serial};
use super::problem::RESULT;
use super::{placement_of, shapes};
use crate::ipu::ops::boxes;
use crate::ipu::{GrowCx, OpxError, Site};

/// Each slice is planned and written out, so there are not many.
const MOST_SLICES: usize = 64;
/// A window this small is never worth slicing, however little memory is available.
const LEAST_BYTES: usize = 1024;

/// The slices of the taps along one spatial axis.
pub(super) struct Taps<'a> {
    contraction: &'a Contraction,
    conv: &'a Conv,
    /// Which of the product's tensors are the convolution's input, filters and output.
    tensors: [usize; 3],
    axis: usize,
    cut: Cut,
}

impl<'a> Taps<'a> {
    /// `None` unless one channel of a filter, with the input under it, takes over half the available memory.
    pub(super) fn of(op: &Site, contraction: &'a Contraction) -> Option<Self> {
        let (conv, tensors) = match &contraction.product {
            Product::Conv(conv) => (conv, [0, 1, RESULT]),
            Product::ConvInputGrad(conv, _) => (conv, [RESULT, 1, 0]),
            Product::ConvFilterGrad(conv) => (conv, [0, RESULT, 1]),
            _ => return None,
        };
        let input = &shapes(op)[tensors[0]];
        let under = |axis: usize| conv.windows[axis].span().min(input[2 + axis]);
        let axes = 0..conv.windows.len();
        let taps = conv.windows.iter().map(|window| window.size).fold(1, usize::saturating_mul);
        let elements = axes.clone().map(under).fold(1, usize::saturating_mul).saturating_add(taps);
        let available = op.available_memory_proportion() * op.target().bytes_per_tile as f64;
        let slices = elements.saturating_mul(op.stored()[0].size()).div_ceil(LEAST_BYTES.max(available as usize / 2));
        let axis = axes.max_by_key(|&axis| conv.windows[axis].size)?;
        let cut = Cut::new(conv.windows[axis].size, slices.min(MOST_SLICES), 1);
        (cut.parts() > 1).then_some(Self { contraction, conv, tensors, axis, cut })
    }

    /// Emits a loop that adds up the slices' products, then the epilogue, and returns the outputs.
    pub(super) fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let (expr, shapes) = (&self.contraction.epilogue, shapes(cx));
        let (dtype, grid) = (expr.args()[0], boxes(cx, &shapes[RESULT], &[]));
        let total = cx.scratch("sums", TensorType::new(dtype, &shapes[RESULT]), grid.clone().into());
        cx.fill_zeros(&total)?;
        let add = Expr::new(&[dtype; 2], &[Term::arg(0) + Term::arg(1)])?;
        let whole = [cx.inputs()[0].clone(), cx.inputs()[1].clone(), total.clone()];
        let slices = (0..self.cut.parts()).filter_map(|slice| self.slice(&whole, self.cut.part(slice)));
        serial(cx, slices, |cx, (contraction, [left, right, sums])| {
            let shapes = [&left, &right, &sums].map(|operand| operand.layout.shape().clone());
            let placement = placement_of(cx.site(), &contraction, shapes)?;
            let adding = Epilogue { expr: &add, inputs: vec![sums.clone()], outputs: vec![sums], state: None };
            in_trips(cx, &contraction, &placement, &[left, right], &adding)
        })?;
        let (inputs, state) = (cx.inputs()[2..].to_vec(), cx.wanted(0).cloned());
        let epilogue = Epilogue { expr, inputs, outputs: outputs(cx, &grid.clone().into()), state };
        epilogue.apply(cx, &total, grid)?;
        Ok(epilogue.outputs)
    }

    /// The product that these `taps` make, and its parts of the `whole` tensors. `None` if they fall only on padding.
    fn slice(&self, whole: &[Operand; 3], taps: Range<usize>) -> Option<(Contraction, [Operand; 3])> {
        let ([input, filters, output], axis) = (self.tensors, 2 + self.axis);
        let (window, size) = (self.conv.windows[self.axis], |tensor: usize| whole[tensor].layout.shape()[axis]);
        let (first, end) = (window.position(0, taps.start), window.position(size(output) - 1, taps.end - 1) + 1);
        let inside = first.max(0)..end.min(size(input) as isize);
        if inside.is_empty() {
            return None;
        }
        let padding = ((inside.start - first) as usize, (end - inside.end) as usize);
        let mut conv = self.conv.clone();
        conv.windows[self.axis] = Window::new(taps.len(), window.stride, window.dilation, padding);
        let mut parts = whole.clone();
        for (tensor, positions) in [(input, inside.start as usize..inside.end as usize), (filters, taps)] {
            let mut region = Region::whole(whole[tensor].layout.shape());
            region[axis] = positions;
            parts[tensor] = Operand::new(whole[tensor].variable, whole[tensor].layout.restrict(&region));
        }
        let mut contraction = self.contraction.clone();
        contraction.product = match contraction.product {
            Product::ConvInputGrad(..) => Product::ConvInputGrad(conv, parts[RESULT].layout.shape().clone()),
            Product::ConvFilterGrad(_) => Product::ConvFilterGrad(conv),
            _ => Product::Conv(conv),
        };
        Some((contraction, parts))
    }
}
