//! The checks on which the engine's safety rests.

use std::ops::Range;

use poptorch_primitive::AxisKind;

use crate::{Chain, ComputeSet, Program, Storage, Variable};

/// Why a program is not valid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum ProgramError {
    #[error("variable {variable}: {problem}")]
    Variable { variable: usize, problem: String },
    #[error("compute set {set} (`{label}`): {problem}")]
    ComputeSet { set: usize, label: String, problem: String },
}

pub(crate) fn verify(variables: &[Variable], sets: &[ComputeSet]) -> Result<(), ProgramError> {
    for (at, variable) in variables.iter().enumerate() {
        check_variable(variable).map_err(|problem| ProgramError::Variable { variable: at, problem })?;
    }
    let is_given =
        |variable: &Variable| !matches!(variable.storage, Storage::Scratch | Storage::Output(_) | Storage::Loss);
    let mut has_value: Vec<_> = variables.iter().map(is_given).collect();
    for (at, set) in sets.iter().enumerate() {
        check_partition(set)
            .and_then(|()| check_operands(set, variables, &has_value))
            .and_then(|()| check_overlaps(set))
            .map_err(|problem| ProgramError::ComputeSet { set: at, label: set.label().into(), problem })?;
        set.outputs().iter().for_each(|output| has_value[output.variable.index()] = true);
    }
    Ok(())
}

/// The proof for each run of `members` among the program's sets, each of which is valid.
pub(crate) fn chains(
    program: &Program,
    members: Vec<Range<usize>>,
) -> Result<Vec<(Range<usize>, Chain)>, ProgramError> {
    let (sets, liveness) = (program.sets(), program.liveness());
    let refusal = |set: usize, problem: &str| ProgramError::ComputeSet {
        set,
        label: sets[set].label().into(),
        problem: problem.into(),
    };
    let (mut chains, mut is_local) = (Vec::new(), vec![false; liveness.len()]);
    for members in members {
        let mut chain = Chain::default();
        if let Some(set) = members.clone().find(|&last| !chain.takes_last(&sets[members.start..=last])) {
            return Err(refusal(
                set,
                "its blocks do not keep to those of the sets before it; leave it out of their chain",
            ));
        }
        chain.retain(|variable| {
            let live = liveness[variable.index()].iter().flat_map(|live| [live.start(), live.end()]);
            program.variable(variable).storage == Storage::Scratch && { live }.all(|set| members.contains(set))
        });
        chain.locals().for_each(|(variable, _)| is_local[variable.index()] = true);
        chains.push((members, chain));
    }
    let is_shared = |set: &ComputeSet| set.outputs().iter().any(|output| !is_local[output.variable.index()]);
    match sets.iter().position(|set| set.overlapping_blocks().is_some() && is_shared(set)) {
        Some(set) => Err(refusal(set, "its blocks overlap, so only later sets of its chain may use its outputs")),
        None => Ok(chains),
    }
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem()) }
}

fn check_variable(Variable { storage, ty }: &Variable) -> Result<(), String> {
    ty.bytes().map_err(|error| error.to_string())?;
    match storage {
        Storage::Constant(value) => require(value.ty() == ty, || format!("it is {ty} but its value is {}", value.ty())),
        _ => Ok(()),
    }
}

fn check_partition(set: &ComputeSet) -> Result<(), String> {
    let (cuts, space) = (set.partition().cuts(), set.computation().space());
    let fits = cuts.len() == space.len() && cuts.iter().zip(space).all(|(cut, axis)| cut.size() == axis.size);
    require(fits, || format!("the partition must have one cut for each axis of {space:?}"))?;
    let are_admitted = set.overlapping_blocks().unwrap_or_default().iter().all(|block| set.computation().admits(block));
    require(are_admitted, || format!("its blocks must lie in {space:?}"))?;
    let cuts_whole = cuts.iter().zip(space).any(|(cut, axis)| axis.kind == AxisKind::Whole && cut.parts() > 1);
    require(!cuts_whole, || "the partition cuts an axis that must stay whole".into())?;
    require(set.partials() == 1 || set.computation().partial_reduction().is_some(), || {
        "the partition cuts a summed axis, but partial results cannot pass through an epilogue".into()
    })
}

fn check_operands(set: &ComputeSet, variables: &[Variable], has_value: &[bool]) -> Result<(), String> {
    let types = set.computation().operands();
    require(set.operands().len() == types.len(), || format!("it needs {} operands", types.len()))?;
    for (at, (operand, ty)) in set.operands().iter().zip(types).enumerate() {
        let check = |holds: bool, problem: &str| require(holds, || format!("operand {at} {problem}"));
        let variable = variables.get(operand.variable.index()).ok_or(format!("operand {at} is of another program"))?;
        check(variable.ty.dtype == ty.dtype && *operand.layout.shape() == ty.shape, "has the wrong type or shape")?;
        let (extent, is_input) = (operand.layout.extent(), at < set.inputs().len());
        let shift = if is_input { 0 } else { (set.partials() - 1).saturating_mul(ty.shape.elements()) };
        let is_inside =
            extent.start >= 0 && (extent.end as usize).saturating_add(shift) <= variable.ty.shape.elements();
        check(is_inside, "reaches outside its variable")?;
        if is_input {
            check(has_value[operand.variable.index()] || extent.is_empty(), "is read before it is written")?;
        } else {
            check(!matches!(variable.storage, Storage::Constant(_) | Storage::Input(_)), "is read-only")?;
            check(operand.layout.is_injective(), "puts two elements in one place")?;
            check(shift == 0 || extent.len() == ty.shape.elements(), "must be dense to hold partial results")?;
        }
    }
    Ok(())
}

/// An output may share a variable only with an input that is read element by element from the very same places.
fn check_overlaps(set: &ComputeSet) -> Result<(), String> {
    let inputs = set.inputs().len();
    for (written, output) in set.operands().iter().enumerate().skip(inputs) {
        for (at, other) in set.operands()[..written].iter().enumerate() {
            let is_in_place =
                || at < inputs && set.computation().is_elementwise_in(at) && other.layout.is_equivalent(&output.layout);
            require(other.variable != output.variable || is_in_place(), || {
                format!("operand {written} overwrites operand {at}; give it a variable of its own")
            })?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use poptorch_primitive::{Computation, Expr, Layout, Map, Reduce, Reduction, Span, View};
    use poptorch_tensor::{DType, TensorType};

    use crate::{ComputeSet, Cut, Operand, Partition, ProgramBuilder, Storage};

    #[test]
    fn unsafe_programs_are_refused() {
        let (ty, dense) = (TensorType::new(DType::F32, [4]), Layout::row_major(&[4]));
        let reversed = dense.slice(&[Span::new(3, 4, -1)]);
        let too_far = Layout::row_major(&[8]).slice(&[Span::new(1, 4, 1)]);
        let repeated = View::Broadcast([4].into()).apply(&Layout::row_major(&[1])).unwrap();
        let (input, state, scratch) = (0, 1, 2);
        for (case, from, to, layout, problem) in [
            ("in place", state, state, &dense, None),
            ("in place, reversed", state, state, &reversed, Some("overwrites")),
            ("into an input", state, input, &dense, Some("read-only")),
            ("past the end", input, scratch, &too_far, Some("outside")),
            ("broadcast output", input, scratch, &repeated, Some("one place")),
            ("never written", scratch, state, &dense, Some("before it is written")),
        ] {
            let mut program = ProgramBuilder::default();
            let storages = [Storage::Input("x".into()), Storage::State("w".into()), Storage::Scratch];
            let ids = storages.map(|storage| program.variable(storage, ty.clone()));
            let copy = Computation::new(Map::new([4], Expr::identity(DType::F32)).into(), vec![ty.clone()]).unwrap();
            let operands = vec![Operand::new(ids[from], dense.clone()), Operand::new(ids[to], layout.clone())];
            program.push(ComputeSet::new(case, copy, operands, Partition::new([Cut::whole(4)])));
            match (program.finish(), problem) {
                (Ok(_), None) => {}
                (Err(error), Some(problem)) => assert!(error.to_string().contains(problem), "{error}"),
                (result, _) => panic!("{case}: {result:?}"),
            }
        }
    }

    #[test]
    fn each_partial_sum_has_room_of_its_own() {
        let build = |room: usize| {
            let (mut program, ty) = (ProgramBuilder::default(), TensorType::new(DType::F32, [6, 2]));
            let x = program.variable(Storage::Input("x".into()), ty.clone());
            let sums = program.variable(Storage::Scratch, TensorType::new(DType::F32, [room]));
            let sum = Computation::new(Reduce::new(Reduction::Sum, &[0], Expr::identity(DType::F32)).into(), vec![ty]);
            let operands =
                vec![Operand::new(x, Layout::row_major(&[6, 2])), Operand::new(sums, Layout::row_major(&[1, 2]))];
            program.push(ComputeSet::new(
                "sum",
                sum.unwrap(),
                operands,
                Partition::new([Cut::new(6, 3, 1), Cut::new(2, 2, 1)]),
            ));
            program.finish()
        };
        assert!(build(5).is_err());
        let program = build(6).unwrap();
        assert_eq!(
            (0..6).map(|number| program.sets()[0].block(number).output_shift).collect::<Vec<_>>(),
            [0, 0, 2, 2, 4, 4]
        );
        assert_eq!(program.liveness(), [Some(0..=0), Some(0..=0)]);
    }
}
