//! Maps, float checks and random numbers, which can run wherever their elements are.

use poptorch_primitive::{Map, Primitive, Random, View};
use poptorch_program::Operand;
use poptorch_program::ipu::{Grid, Mapping};
use poptorch_tensor::{Shape, TensorType};

use super::follow::{best, largest_share};
use super::spread::{LEAST_SHARE, Turns, boxes, even_parts, tiles_for};
use super::work::{Value, blocks, result, result_in_place, viewed};
use crate::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site};

/// The most pieces that a result inherits. More would slow the lowering of every op after it.
const MOST_PIECES: usize = 16;

/// Lowers a map or a float check.
pub(super) struct ElementwiseOpx;

impl Opx for ElementwiseOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let computation = cx.site().computation();
        let (mapping, inputs, mut outputs) = (choose_mapping(cx), Value::inputs(cx), Vec::new());
        for output in 0..computation.outputs().len() {
            outputs.push(match computation.primitive() {
                Primitive::Map(_) => result_in_place(cx, &outputs, output, &mapping),
                _ => result(cx, output, mapping.clone()),
            });
        }
        let on_piece = |piece: &Grid| {
            let view = View::Reshape(piece.shape());
            let reshaped = |operand: &Operand| viewed(operand, &view).expect("the mapping was chosen to suit them");
            let inputs: Vec<_> = inputs.iter().map(|x| Value { operand: reshaped(&x.operand), ..*x }).collect();
            let primitive = match computation.primitive() {
                Primitive::Map(map) => Map::new(piece.shape(), map.expr.clone()).into(),
                other => other.clone(),
            };
            blocks(primitive, &inputs, &outputs.iter().map(reshaped).collect::<Vec<_>>(), piece.clone())
        };
        cx.compute(mapping.pieces().iter().map(on_piece).collect::<Result<Vec<_>, _>>()?);
        Ok(outputs)
    }

    fn creator_type(&self, op: &Site, input: usize) -> CreatorType {
        let has_peer = peers(op, input).next().is_some();
        match (op.input_view(input).is_injective(), has_peer) {
            (true, true) => CreatorType::CreateOrUnwind,
            (true, false) => CreatorType::Unwind,
            // What most tiles need has no best place.
            (false, true) if distinct_shape(op, input).elements() > LEAST_SHARE => CreatorType::Create,
            (false, _) => CreatorType::DeadEnd,
        }
    }

    fn priority(&self, _: &Site, _: usize) -> f64 {
        super::LIKE_A_PEER
    }

    fn must_exist_before_create(&self, op: &Site, input: usize) -> Vec<Vec<usize>> {
        peers(op, input).map(|peer| vec![peer]).collect()
    }

    fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        let ty = &cx.computation().inputs()[input];
        let of_peers = cx.dependencies().filter_map(|(_, peer)| cx.mapping_of(peer));
        let of_peer = best(cx, of_peers.filter(|mapping| mapping.pieces().len() <= MOST_PIECES));
        if cx.input_view(input).is_injective() {
            return Ok(of_peer.unwrap_or_else(|| cx.next_linear(&TensorType::new(cx.stored()[input], &ty.shape))));
        }
        // A bias goes where its first copy does, which may be one tile, and the same one for every layer.
        let distinct = distinct_shape(cx, input);
        let is_spread = |mapping: &Mapping| {
            let first_copy = mapping.back_through(&View::Broadcast(ty.shape.clone()), &distinct);
            let fair = distinct.elements().div_ceil(tiles_for(cx, distinct.elements()));
            first_copy.is_some_and(|first| first.pieces().len() <= MOST_PIECES && largest_share(cx, &first) <= 2 * fair)
        };
        let own = || cx.grid(&ty.shape, &even_parts(&distinct, tiles_for(cx, distinct.elements()), 1)).into();
        Ok(of_peer.filter(is_spread).unwrap_or_else(own))
    }

    fn unwind_layout(&self, _: &Site, _: usize, _: usize, mapping: &Mapping) -> Result<Option<Mapping>, OpxError> {
        Ok(Some(mapping.clone()))
    }
}

/// Lowers random numbers, which are drawn on the tiles that will read them.
pub(super) struct RandomOpx;

impl Opx for RandomOpx {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        let Primitive::Random(random) = cx.site().computation().primitive() else { return Err(OpxError::NoOpx) };
        let wanted = cx.wanted(0).and_then(|wanted| usable_mapping(cx, wanted, &[wanted]));
        let mapping = wanted.unwrap_or_else(|| linear(cx, &cx.wanted(0).into_iter().collect::<Vec<_>>()));
        let (inputs, output) = (Value::inputs(cx), result(cx, 0, mapping.clone()));
        let on_piece = |piece: &Grid| {
            let output = viewed(&output, &View::Reshape(piece.shape())).expect("the mapping was chosen to suit it");
            blocks(Random::new(piece.shape(), random.distribution, random.key), &inputs, &[output], piece.clone())
        };
        cx.compute(mapping.pieces().iter().map(on_piece).collect::<Result<Vec<_>, _>>()?);
        Ok(vec![output])
    }

    fn is_output_created_externally(&self, _: &Site, _: usize) -> bool {
        true
    }
}

/// That of state that is updated, or else that of the best input, or else a linear one.
fn choose_mapping(cx: &GrowCx) -> Mapping {
    let wanted: Vec<_> = (0..cx.computation().outputs().len()).filter_map(|output| cx.wanted(output)).collect();
    let operands: Vec<_> = cx.inputs().iter().chain(wanted.iter().copied()).collect();
    let usable = |operand: &Operand| usable_mapping(cx, operand, &operands);
    // Of two equal layouts, that of an input that can be overwritten goes first.
    let mut inputs: Vec<_> = (0..cx.inputs().len()).collect();
    inputs.sort_by_key(|&input| !cx.input_dies(input));
    best(cx, wanted.iter().copied().filter_map(usable))
        .or_else(|| best(cx, inputs.iter().filter_map(|&input| usable(&cx.inputs()[input]))))
        .unwrap_or_else(|| linear(cx, &operands))
}

/// The mapping of `operand`, in pieces whose shapes all the `operands` can take.
fn usable_mapping(cx: &GrowCx, operand: &Operand, operands: &[&Operand]) -> Option<Mapping> {
    let own = operand.layout.is_injective().then(|| cx.mapping_of(operand))??;
    let mapping = if suits(&own, operands) { own } else { Mapping::new(cx.grids_of(operand)?) };
    (mapping.pieces().len() <= MOST_PIECES).then_some(mapping)
}

/// A linear mapping of the outputs, or boxes if one of `operands` cannot be flattened.
fn linear(cx: &GrowCx, operands: &[&Operand]) -> Mapping {
    let shape = &cx.computation().outputs()[0].shape;
    let flat = View::Reshape([shape.elements()].into());
    if operands.iter().all(|operand| viewed(operand, &flat).is_some()) {
        cx.next_linear(&TensorType::new(cx.stored()[cx.inputs().len()], shape))
    } else {
        boxes(cx, shape, &[]).into()
    }
}

fn suits(mapping: &Mapping, operands: &[&Operand]) -> bool {
    let mut views = mapping.pieces().iter().map(|piece| View::Reshape(piece.shape()));
    views.all(|view| operands.iter().all(|operand| viewed(operand, &view).is_some()))
}

/// The other inputs that are not broadcast.
fn peers<'a>(op: &'a Site, input: usize) -> impl Iterator<Item = usize> + 'a {
    (0..op.computation().inputs().len()).filter(move |&peer| peer != input && op.input_view(peer).is_injective())
}

/// The shape of `input` with 1 along its broadcast axes.
fn distinct_shape(op: &Site, input: usize) -> Shape {
    let view = op.input_view(input);
    view.shape()
        .iter()
        .zip(view.strides())
        .map(|(&size, &stride)| if stride == 0 { size.min(1) } else { size })
        .collect()
}
