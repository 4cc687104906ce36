//! Chooses among a tensor's creators, and puts their mappings together.

use poptorch_ir::{Role, TensorId};
use poptorch_primitive::Layout;
use poptorch_program::ipu::{Grid, Mapping, Split};
use poptorch_program::{Cut, Operand};
use poptorch_tensor::TensorType;

use super::driver::Lowering;
use super::follow::FollowWeight;
use super::walk::{self, Candidate};
use super::{CreateCx, OpxError, ViewChanger};
use crate::LowerError;

/// The most creators that share one tensor, as each is cut by all before it.
const MOST_CONTRIBUTORS: usize = 256;

/// How a tensor is to be laid out.
pub(super) struct Choice {
    pub(super) mapping: Mapping,
    /// The storage that its creator would rather have, with that storage's mapping and the tensor's place in it.
    pub(super) storage: Option<(ViewChanger, Mapping, Layout)>,
}

/// What the creators that have been asked so far have made of a tensor.
#[derive(Default)]
struct Claims<'a, 'c> {
    regions: Vec<Grid>,
    pieces: Vec<Grid>,
    covered: usize,
    asked: Vec<(&'c Candidate<'a>, Mapping)>,
}

impl<'a> Lowering<'a> {
    /// The layout that the consumers of a tensor want for it, if any of them has a say.
    pub(super) fn choose(&mut self, scope: usize, tensor: TensorId) -> Result<Option<Choice>, LowerError> {
        let (scopes, here) = (self.scopes, &self.scopes[scope]);
        let ty = TensorType::new(here.stored[tensor.index()], &here.ty(tensor).shape);
        // Scalars are broadcast to every tile anyway, and would pile up on their creators' first.
        if ty.shape.elements() <= 1 {
            return Ok(None);
        }
        let state = here.graph.state(tensor);
        let shared = state.filter(|state| self.is_at_home(scope, state));
        let starts = shared.map_or_else(|| vec![(scope, tensor)], |state| self.state_on(state, here.part.ipu));
        let pending = self.choosing.len();
        self.choosing.extend(&starts);
        let mut choice = None;
        if state.is_some_and(|state| state.role == Role::Optimizer) {
            choice = self.choose_among(&walk::candidates(scopes, &starts, Some(&FollowWeight)), &ty)?;
        }
        if choice.is_none() {
            choice = self.choose_among(&walk::candidates(scopes, &starts, None), &ty)?;
        }
        self.choosing.truncate(pending);
        Ok(choice)
    }

    /// A creator whose dependencies cannot be had yet, as in a cycle, is passed over.
    fn choose_among(&mut self, candidates: &[Candidate<'a>], ty: &TensorType) -> Result<Option<Choice>, LowerError> {
        let (whole, mut claims) = (ty.shape.elements(), Claims::default());
        for peers in candidates.chunk_by(|a, b| a.priority == b.priority) {
            let mut partial = Vec::new();
            for candidate in peers {
                let Some(region) = candidate.region()? else { continue };
                if region.covered() < whole || claims.covered > 0 {
                    partial.push((candidate, region));
                } else if let Some(choice) = self.create(candidate, &mut claims)?
                    && choice.mapping.covered() == whole
                {
                    return Ok(Some(choice));
                }
            }
            partial.sort_by_key(|(_, region)| std::cmp::Reverse(region.covered()));
            for (candidate, region) in partial {
                if claims.covered < whole && claims.asked.len() < MOST_CONTRIBUTORS {
                    self.claim(candidate, &region, ty, &mut claims)?;
                }
            }
        }
        if claims.covered == 0 {
            return Ok(None);
        }
        for rest in without(vec![Grid::on_tile(&ty.shape, 0)], &claims.regions) {
            claims.pieces.push(self.linear_over(&rest, ty));
        }
        Ok(Some(Choice { mapping: Mapping::new(claims.pieces), storage: None }))
    }

    /// Lets `candidate` map what is still free of its `region`.
    fn claim<'c>(
        &mut self,
        candidate: &'c Candidate<'a>,
        region: &Mapping,
        ty: &TensorType,
        claims: &mut Claims<'a, 'c>,
    ) -> Result<(), LowerError> {
        let (own_shape, covered) =
            (Layout::row_major(&ty.shape), |grids: &[Grid]| grids.iter().map(Grid::covered).sum());
        let free = without(region.seen_through(&own_shape).unwrap_or_default(), &claims.regions);
        if free.is_empty() {
            return Ok(());
        }
        let Some(choice) = self.create(candidate, claims)? else { return Ok(()) };
        let pieces = without(choice.mapping.seen_through(&own_shape).unwrap_or_default(), &claims.regions);
        let (wanted, given): (usize, usize) = (covered(&free), covered(&pieces));
        if wanted == given {
            claims.covered += given;
            claims.regions.extend(free);
            claims.pieces.extend(pieces);
        }
        Ok(())
    }

    /// What `candidate` wants, unwound to the tensor.
    fn create<'c>(
        &mut self,
        candidate: &'c Candidate<'a>,
        claims: &mut Claims<'a, 'c>,
    ) -> Result<Option<Choice>, LowerError> {
        let &Candidate { op, opx, input, .. } = candidate;
        let (site, changer) = (&op.site, opx.view_changer(&op.site, input));
        let is_equivalent = |other: &Candidate| {
            other.op.site.computation().primitive() == site.computation().primitive()
                && opx.creates_equivalent(site, input, &other.op.site, other.input)
        };
        let created = match claims.asked.iter().find(|(other, _)| is_equivalent(other)) {
            Some((_, mapping)) => mapping.clone(),
            None => {
                let Some(inputs) = self.dependencies(candidate)? else { return Ok(None) };
                let cx = CreateCx { site, emitter: &self.emitter, inputs };
                opx.create_input(&cx, input).map_err(|problem| site.blame(problem))?
            }
        };
        let shape = changer.as_ref().map_or(candidate.shape(), ViewChanger::storage);
        if !walk::lies_in(&created, shape, site) || created.covered() < shape.elements() {
            return Err(site.blame(OpxError::Mapping { input, shape: shape.clone() }));
        }
        claims.asked.push((candidate, created.clone()));
        let (mapping, storage) = match changer {
            None => (created, None),
            Some(changer) => {
                let layout =
                    changer.layout(&site.computation().inputs()[input]).map_err(|problem| site.blame(problem))?;
                let Some(grids) = created.seen_through(&layout) else { return Ok(None) };
                // Storage cannot be unwound, so a tensor further back gets the mapping alone.
                (Mapping::new(grids), candidate.path.is_empty().then_some((changer, created, layout)))
            }
        };
        Ok(candidate.unwind(mapping)?.map(|mapping| Choice { mapping, storage }))
    }

    /// The first set of inputs that `candidate` needs and that can be had now, laid out if they were not yet.
    fn dependencies(&mut self, candidate: &Candidate<'a>) -> Result<Option<Vec<(usize, Operand)>>, LowerError> {
        let &Candidate { scope, op, opx, input, .. } = candidate;
        let (tensors, mut sets) = (op.node.inputs(), opx.must_exist_before_create(&op.site, input));
        if let Some(&other) = sets.iter().flatten().find(|&&other| other == input || other >= tensors.len()) {
            return Err(op.site.blame(OpxError::Dependency { input, other }));
        }
        sets.retain(|set| set.iter().all(|&other| self.can_exist(scope, tensors[other])));
        for set in sets {
            let peek = |&other: &usize| Ok(self.peek(scope, tensors[other])?.map(|operand| (other, operand)));
            if let Some(inputs) = set.iter().map(peek).collect::<Result<_, LowerError>>()? {
                return Ok(Some(inputs));
            }
        }
        Ok(None)
    }

    /// The positions of `region`, dealt out in order to the tiles that a linear tensor of their size would get.
    fn linear_over(&self, region: &Grid, ty: &TensorType) -> Grid {
        let linear = self.emitter.next_linear(&TensorType::new(ty.dtype, [region.covered()]));
        let (linear, mut left) = (&linear.pieces()[0], linear.pieces()[0].count());
        linear.with_splits(region.splits().iter().map(|split| {
            let (cut, mut parts, mut dealt, mut share) = (Cut::new(split.covered(), left, 1), Vec::new(), 0, 0);
            left /= cut.parts();
            for (mut positions, _) in split.parts() {
                while !positions.is_empty() {
                    let count = positions.len().min(cut.part(share).end - dealt);
                    parts.push((positions.start..positions.start + count, share * left));
                    (positions.start, dealt) = (positions.start + count, dealt + count);
                    share += usize::from(dealt == cut.part(share).end);
                }
            }
            Split::listed(split.size(), parts).expect("pieces of parts do not overlap")
        }))
    }
}

fn without(grids: Vec<Grid>, regions: &[Grid]) -> Vec<Grid> {
    regions.iter().fold(grids, |grids, region| grids.iter().flat_map(|grid| grid.without(region)).collect())
}
