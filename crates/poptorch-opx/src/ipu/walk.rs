//! The search for the ops that can create a tensor, and the way back from each.

use std::collections::{HashSet, VecDeque};

use poptorch_ir::TensorId;
use poptorch_program::ipu::{Grid, Mapping};
use poptorch_tensor::Shape;

use super::scope::{How, Op, Scope};
use super::{CreatorType, Opx, OpxError, Site};
use crate::LowerError;

/// The most ops between a tensor and its creator.
const MOST_HOPS: usize = 24;
/// The uses that one search may look at: a few for each of the tensor's own, and some more. This keeps the time of all
/// searches together linear in the graph.
const USES_FOR_EACH: usize = 4;
const MORE_USES: usize = 64;

/// An op that can create what a tensor becomes on the way to it.
pub(super) struct Candidate<'a> {
    pub(super) scope: usize,
    pub(super) op: &'a Op<'a>,
    pub(super) opx: &'a dyn Opx,
    pub(super) input: usize,
    pub(super) priority: f64,
    pub(super) path: Vec<Hop<'a>>,
}

/// One op on the way to a creator.
#[derive(Clone, Copy)]
pub(super) struct Hop<'a> {
    site: &'a Site<'a>,
    opx: &'a dyn Opx,
    input: usize,
    output: usize,
}

/// The creators of a tensor that is known as each of `starts`, by falling priority and then as they are scheduled.
/// `stand_in` answers for every op but views.
pub(super) fn candidates<'a>(
    scopes: &'a [Scope<'a>],
    starts: &[(usize, TensorId)],
    stand_in: Option<&'a dyn Opx>,
) -> Vec<Candidate<'a>> {
    let own_uses: usize = starts.iter().map(|&(scope, tensor)| scopes[scope].uses[tensor.index()].len()).sum();
    let (mut budget, mut found, mut seen) = (MORE_USES + USES_FOR_EACH * own_uses, Vec::new(), HashSet::new());
    let mut queue: VecDeque<_> = starts.iter().map(|&start| (start, Vec::<Hop>::new())).collect();
    while let Some(((scope, tensor), path)) = queue.pop_front() {
        if path.len() > MOST_HOPS || !seen.insert((scope, tensor)) {
            continue;
        }
        let exits = scopes[scope].exits.into_iter().flatten().filter(|(result, _)| *result == tensor);
        queue.extend(exits.map(|&(_, outside)| (outside, path.clone())));
        for &(node, input) in scopes[scope].uses[tensor.index()].iter().take(budget) {
            budget -= 1;
            let op = scopes[scope].ops[node].as_ref().expect("only ops have inputs");
            let opx = match op.how {
                How::Opx(own) => stand_in.filter(|_| op.view.is_none()).unwrap_or(own),
                How::Control(control) => {
                    if control.creator_type(input) == CreatorType::DelegateOrUnwind {
                        queue.push_back(((scope, op.node.outputs()[input]), path.clone()));
                    }
                    queue.extend(control.arguments(input).into_iter().map(|inside| (inside, path.clone())));
                    continue;
                }
            };
            let (site, kind) = (&op.site, opx.creator_type(&op.site, input));
            if let CreatorType::Create | CreatorType::CreateOrUnwind = kind {
                found.push(Candidate {
                    scope,
                    op,
                    opx,
                    input,
                    priority: opx.priority(site, input),
                    path: path.clone(),
                });
            }
            if let CreatorType::Unwind | CreatorType::CreateOrUnwind | CreatorType::DelegateOrUnwind = kind {
                for (output, &next) in op.node.outputs().iter().enumerate() {
                    if opx.can_unwind(site, input, output) {
                        queue.push_back(((scope, next), [&path[..], &[Hop { site, opx, input, output }]].concat()));
                    }
                }
            }
        }
    }
    found.sort_by(|a, b| b.priority.total_cmp(&a.priority).then(a.op.position.cmp(&b.op.position)));
    found
}

impl Candidate<'_> {
    /// The shape of the creator's input.
    pub(super) fn shape(&self) -> &Shape {
        &self.op.site.computation().inputs()[self.input].shape
    }

    /// The elements of the tensor that reach the creator.
    pub(super) fn region(&self) -> Result<Option<Mapping>, LowerError> {
        let whole = Grid::on_tile(self.shape(), self.op.site.tiles().start).into();
        self.go_back(whole, |hop, region| hop.opx.unwind_region(hop.site, hop.input, hop.output, region))
    }

    /// The mapping of those elements that gives the creator's input `mapping`.
    pub(super) fn unwind(&self, mapping: Mapping) -> Result<Option<Mapping>, LowerError> {
        self.go_back(mapping, |hop, mapping| hop.opx.unwind_layout(hop.site, hop.input, hop.output, mapping))
    }

    fn go_back(
        &self,
        mut mapping: Mapping,
        step: impl Fn(&Hop, &Mapping) -> Result<Option<Mapping>, OpxError>,
    ) -> Result<Option<Mapping>, LowerError> {
        for hop in self.path.iter().rev() {
            let Some(unwound) = step(hop, &mapping).map_err(|problem| hop.site.blame(problem))? else {
                return Ok(None);
            };
            let shape = &hop.site.computation().inputs()[hop.input].shape;
            if !lies_in(&unwound, shape, hop.site) {
                return Err(hop.site.blame(OpxError::Mapping { input: hop.input, shape: shape.clone() }));
            }
            mapping = unwound;
        }
        Ok(Some(mapping))
    }
}

/// Whether `mapping` is one of some or all of `shape`, on tiles that exist.
pub(super) fn lies_in(mapping: &Mapping, shape: &Shape, op: &Site) -> bool {
    let fits = |piece: &Grid| piece.shape().elements() == shape.elements() && piece.tiles().end <= op.target().tiles();
    mapping.pieces().iter().all(fits) && mapping.covered() <= shape.elements()
}
