//! Concatenation and padding: copies into a tensor that is laid out for its consumers.

use poptorch_primitive::{Layout, Primitive, Span, View};
use poptorch_program::Operand;
use poptorch_program::ipu::{Mapping, Work};

use super::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site, ViewChanger};

pub(super) struct AssembleOpx;

impl Opx for AssembleOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        if let Some(padded) = cx.input_storage(0) {
            return Ok(vec![padded.clone()]);
        }
        let output = cx.wanted(0).expect("the output is created externally").clone();
        let inputs = cx.computation().inputs();
        let placed: usize = inputs.iter().map(|part| part.shape.elements()).sum();
        let are_apart = are_apart(places(cx));
        if !are_apart || placed < output.layout.shape().elements() {
            cx.fill_zeros(&output)?;
        }
        if !are_apart {
            // The last wins, so each needs a step of its own.
            for part in 0..cx.inputs().len() {
                let work = self.grow_part(cx, part, std::slice::from_ref(&output))?;
                cx.compute(work);
            }
        }
        Ok(vec![output])
    }

    fn parts(&self, op: &Site) -> usize {
        if are_apart(places(op)) { places(op).len() } else { 0 }
    }

    fn grow_part(&self, cx: &mut GrowCx, part: usize, outputs: &[Operand]) -> Result<Vec<Work>, OpxError> {
        let place = Operand::new(outputs[0].variable, outputs[0].layout.slice(&places(cx)[part]));
        if cx.input_storage(part).is_some() { Ok(Vec::new()) } else { cx.copy_work(&cx.inputs()[part], &place) }
    }

    fn creator_type(&self, op: &Site, _: usize) -> CreatorType {
        if places(op).len() == 1 { CreatorType::CreateOrUnwind } else { CreatorType::Unwind }
    }

    /// Saving one copy is worth less than any other op's wish.
    fn priority(&self, _: &Site, _: usize) -> f64 {
        f64::MIN
    }

    /// What is to be padded can be kept in the middle of its padding.
    fn view_changer(&self, op: &Site, _: usize) -> Option<ViewChanger> {
        let [place] = places(op) else { return None };
        Some(ViewChanger::new(&op.computation().outputs()[0].shape, [View::Slice(place.clone())]))
    }

    fn create_input(&self, cx: &CreateCx, _: usize) -> Result<Mapping, OpxError> {
        Ok(cx.next_linear(&cx.computation().outputs()[0]))
    }

    fn unwind_layout(&self, op: &Site, part: usize, _: usize, mapping: &Mapping) -> Result<Option<Mapping>, OpxError> {
        let place = Layout::row_major(&op.computation().outputs()[0].shape).slice(&places(op)[part]);
        Ok(mapping.seen_through(&place).map(Mapping::new))
    }

    fn is_output_created_externally(&self, _: &Site, _: usize) -> bool {
        true
    }

    fn aliases(&self, op: &Site, _: usize, _: usize) -> bool {
        places(op).len() == 1
    }
}

fn places<'a>(op: &'a Site) -> &'a [Vec<Span>] {
    match op.computation().primitive() {
        Primitive::Assemble(assemble) => &assemble.places,
        _ => &[],
    }
}

/// Whether the places follow one another along some axis, and so cannot overlap.
fn are_apart(places: &[Vec<Span>]) -> bool {
    let filled: Vec<_> = places.iter().filter(|place| place.iter().all(|span| span.count > 0)).collect();
    let ends = |span: &Span| [span.start, span.start.wrapping_add_signed((span.count as isize - 1) * span.step)];
    let are_apart_along = |axis: usize| {
        let mut reaches: Vec<_> =
            filled.iter().map(|place| ends(&place[axis])).map(|[a, b]| (a.min(b), a.max(b))).collect();
        reaches.sort_unstable();
        reaches.windows(2).all(|pair| pair[0].1 < pair[1].0)
    };
    filled.len() <= 1 || (0..filled[0].len()).any(are_apart_along)
}
