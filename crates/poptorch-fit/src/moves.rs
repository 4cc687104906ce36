//! The choices next to one that has been weighed, the likeliest to be better first.

use crate::boundaries::{self, Load};
use crate::choice::{Choice, PROPORTIONS, RECOMPUTATIONS, Space};
use crate::trials::Trial;

/// How full a rebalanced IPU is meant to be at most. Estimates err, so the second is for when the first overshoots.
const ROOMS: [f64; 2] = [0.99, 0.9];

pub(crate) fn neighbours(space: &Space, loads: &[Load], Trial { choice, plan, figures }: &Trial) -> Vec<Choice> {
    let size = space.sizes.iter().position(|&rows| rows == choice.rows).unwrap_or(0);
    let resized = |by: isize| Some(Choice { rows: *space.sizes.get(size.checked_add_signed(by)?)?, ..choice.clone() });
    let recomputing = |recomputation: usize| Some(Choice { recomputation, ..choice.clone() });
    let proportioned = |by: isize| {
        let proportion = choice.proportion.checked_add_signed(by).filter(|&at| at < PROPORTIONS.len())?;
        Some(Choice { proportion, ..choice.clone() })
    };
    let sliced = |slices: Option<usize>| Some(Choice { slices: slices?, ..choice.clone() });
    let moved_off = |is_off_chip: bool| {
        (0..choice.is_off_chip.len()).map(move |class| {
            let mut other = choice.clone();
            other.is_off_chip[class] = is_off_chip;
            Some(other)
        })
    };
    let switched = Some(Choice { is_pipelined: !choice.is_pipelined, ..choice.clone() });
    // A pipeline needs enough micro-batches, so it may take smaller ones too.
    let pipelined = space.sizes.iter().rev().find_map(|&rows| {
        space.settle(Choice { rows, is_pipelined: true, ..choice.clone() }).filter(|_| rows <= choice.rows)
    });
    let resharded = Some(Choice { shards_optimizer: !choice.shards_optimizer, ..choice.clone() });

    let (loads, ipus) = (boundaries::corrected(loads, choice, figures), choice.ipus());
    let cut = |boundaries: Vec<usize>| space.places().then(|| Choice { boundaries, ..choice.clone() });
    let for_memory = cut(boundaries::for_memory(&loads, ipus));
    let for_time = ROOMS.map(|room| cut(boundaries::for_time(&loads, ipus, room)).filter(|_| choice.is_pipelined));
    // The boundaries next to the IPU that is in the way go first.
    let worst = (0..ipus).max_by(|&a, &b| match figures.ipu_cycles.get(a).filter(|_| plan.fits()) {
        Some(cycles) => cycles.cmp(&figures.ipu_cycles[b]),
        None => figures.ipu_fullness[a].total_cmp(&figures.ipu_fullness[b]),
    });
    let mut shifts: Vec<_> = (0..ipus - 1).flat_map(|at| [(at, -1, at), (at, 1, at + 1)]).collect();
    shifts.sort_by_key(|&(.., shrunk)| Some(shrunk) != worst);
    let shifts: Vec<_> = (shifts.into_iter().filter(|_| space.places()))
        .map(|(at, by, _)| {
            let mut other = choice.clone();
            other.boundaries[at] = other.boundaries[at].checked_add_signed(by)?;
            Some(other)
        })
        .collect();
    let (relief, other_shifts) = shifts.split_at(shifts.len().min(2));

    let leaner = (choice.recomputation + 1..RECOMPUTATIONS.len()).map(recomputing);
    let more_slices =
        sliced((choice.slices + 1..=choice.rows.min(8)).find(|&slices| choice.rows.is_multiple_of(slices)));
    let smaller: Vec<_> = (moved_off(true).chain([for_memory, resized(-1), proportioned(1)]).chain(leaner))
        .chain([resharded.clone(), proportioned(2), switched.clone().filter(|_| choice.is_pipelined), more_slices])
        .collect();
    let quicker: Vec<_> = (moved_off(false).chain([pipelined]).chain(for_time.clone()).chain([resized(1)]))
        .chain((0..choice.recomputation).rev().map(recomputing))
        .chain([proportioned(-1), sliced(Some(1)), resharded])
        .collect();
    // Without micro-batches there are no accumulators, which can outweigh all the activations.
    let whole =
        space.sizes.contains(&space.batch).then(|| Choice { rows: space.batch, is_pipelined: false, ..choice.clone() });
    let (first, second) = if plan.fits() { (quicker, smaller) } else { (smaller, quicker) };
    let all = first
        .into_iter()
        .chain(relief.iter().cloned())
        .chain(second)
        .chain(other_shifts.iter().cloned())
        .chain([whole, switched]);
    all.flatten().filter_map(|choice| space.settle(choice)).collect()
}
