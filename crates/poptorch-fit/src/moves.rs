//! The choices next to one that has been weighed, the likeliest to be better first.

use crate::boundaries::{self, Load};
use crate::choice::{Choice, PROPORTIONS, RECOMPUTATIONS, Space};
use crate::trials::Trial;

/// How much of an IPU's memory is taken to move with its layers. It depends on the model, so each is tried.
const SHARES: [f64; 3] = [0.6, 1.0, 0.35];
/// How full a rebalanced IPU is meant to be at most. Estimates err, so the second is for when the first overshoots.
const ROOMS: [f64; 2] = [0.99, 0.93];
const NEAR: f64 = 1.1;
const MOST_SLICES: usize = 8;

/// A kind of change. The search learns which kinds pay for the model at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Move {
    Rebalance,
    Relieve,
    Shift,
    Rows { more: bool },
    WholeBatch,
    Pipeline(bool),
    Recomputation(usize),
    Proportion(usize),
    Tighten,
    Loosen,
    Slices { more: bool },
    OffChip(usize, bool),
    Sharding,
}

type Moves = Vec<(Move, Choice)>;

pub(crate) fn neighbours(space: &Space, loads: &[Load], trial: &Trial) -> Moves {
    let from = Origin { space, loads, trial, choice: &trial.choice };
    let (relief, shifts) = from.shifts();
    let (first, second) =
        if trial.plan.fits() { (from.quicker(), from.smaller()) } else { (from.smaller(), from.quicker()) };
    // Without micro-batches there are no accumulators, which can outweigh all the activations.
    let whole = Choice { rows: space.batch, is_pipelined: false, ..trial.choice.clone() };
    let whole = space.sizes.contains(&space.batch).then_some((Move::WholeBatch, whole));
    let all = [first, relief, second, shifts].into_iter().flatten().chain(whole);
    all.filter_map(|(kind, choice)| Some((kind, space.settle(choice)?))).collect()
}

struct Origin<'a> {
    space: &'a Space,
    loads: &'a [Load],
    trial: &'a Trial,
    choice: &'a Choice,
}

impl Origin<'_> {
    fn smaller(&self) -> Moves {
        let choice = self.choice;
        let mut moves = self.off_chip(true);
        let tightened = self.reproportioned(Move::Tighten, |fullness, at| {
            (at + usize::from(fullness > 1.0)).min(PROPORTIONS.len() - 1)
        });
        // It gains a few per cent at most, so it goes first only if that is enough.
        let is_near = self.trial.plan.fullness() < NEAR;
        moves.extend(is_near.then(|| tightened.clone()));
        moves.extend(SHARES.iter().flat_map(|&share| self.rebalanced(share, boundaries::for_memory)));
        moves.extend(self.resized(false));
        moves.push((Move::Pipeline(false), Choice { is_pipelined: false, ..choice.clone() }));
        moves.extend((choice.recomputation + 1..RECOMPUTATIONS.len()).map(|mode| self.recomputing(mode)));
        let lowest = choice.proportions.iter().min().map_or(0, |at| at + 1);
        moves.extend((lowest..PROPORTIONS.len()).take(2).map(|at| self.proportioned(at)));
        moves.push(tightened);
        moves.push((Move::Sharding, Choice { shards_optimizer: true, ..choice.clone() }));
        let slices = (choice.slices + 1..=MOST_SLICES).find(|&slices| choice.rows.is_multiple_of(slices));
        moves.extend(slices.map(|slices| (Move::Slices { more: true }, Choice { slices, ..choice.clone() })));
        moves
    }

    fn quicker(&self) -> Moves {
        let choice = self.choice;
        let mut moves = self.off_chip(false);
        // A pipeline needs enough micro-batches, so it may take smaller ones too.
        let sizes = self.space.sizes.iter().rev().filter(|&&rows| rows <= choice.rows);
        let mut pipelined =
            sizes.filter_map(|&rows| self.space.settle(Choice { rows, is_pipelined: true, ..choice.clone() }));
        moves.extend(pipelined.next().map(|it| (Move::Pipeline(true), it)));
        moves.extend(self.resized(true));
        moves.extend((0..choice.recomputation).rev().map(|mode| self.recomputing(mode)));
        for (&share, room) in SHARES[..2].iter().zip(ROOMS).filter(|_| choice.is_pipelined) {
            moves.extend(self.rebalanced(share, |loads, fixed| boundaries::for_time(loads, fixed, room)));
        }
        moves.push(
            self.reproportioned(Move::Loosen, |fullness, at| at.saturating_sub(usize::from(fullness < ROOMS[1]))),
        );
        moves.extend((0..choice.proportions.iter().copied().max().unwrap_or(0)).map(|at| self.proportioned(at)));
        moves.push((Move::Slices { more: false }, Choice { slices: 1, ..choice.clone() }));
        moves.push((Move::Sharding, Choice { shards_optimizer: false, ..choice.clone() }));
        moves
    }

    /// Each boundary moved by one layer: those that relieve the IPU that is in the way, and the others.
    fn shifts(&self) -> (Moves, Moves) {
        let Trial { choice, plan, figures } = self.trial;
        let worst = (0..choice.ipus()).max_by(|&a, &b| match figures.ipu_cycles.get(a).filter(|_| plan.fits()) {
            Some(cycles) => cycles.cmp(&figures.ipu_cycles[b]),
            None => figures.ipu_fullness[a].total_cmp(&figures.ipu_fullness[b]),
        });
        let ways =
            (0..choice.ipus() - 1).filter(|_| self.space.places()).flat_map(|at| [(at, -1, at), (at, 1, at + 1)]);
        let shifted = ways.map(|(at, by, shrunk)| {
            let mut other = choice.clone();
            other.boundaries[at] = other.boundaries[at].saturating_add_signed(by);
            (if Some(shrunk) == worst { Move::Relieve } else { Move::Shift }, other)
        });
        shifted.partition(|(kind, _)| *kind == Move::Relieve)
    }

    fn rebalanced(&self, share: f64, cut: impl Fn(&[Load], &[f64]) -> Vec<usize>) -> Option<(Move, Choice)> {
        self.space.places().then(|| {
            let (loads, fixed) = boundaries::corrected(self.loads, self.choice, &self.trial.figures, share);
            (Move::Rebalance, Choice { boundaries: cut(&loads, &fixed), ..self.choice.clone() })
        })
    }

    fn resized(&self, more: bool) -> Option<(Move, Choice)> {
        let (mut sizes, own) = (self.space.sizes.iter().copied(), self.choice.rows);
        let rows = if more { sizes.find(|&rows| rows > own) } else { sizes.rfind(|&rows| rows < own) }?;
        let other = Choice { rows, ..self.choice.clone() };
        // Too few micro-batches for a pipeline may still do without one.
        let is_pipelined = other.is_pipelined && self.space.settle(other.clone()).is_some();
        Some((Move::Rows { more }, Choice { is_pipelined, ..other }))
    }

    fn recomputing(&self, recomputation: usize) -> (Move, Choice) {
        (Move::Recomputation(recomputation), Choice { recomputation, ..self.choice.clone() })
    }

    fn proportioned(&self, proportion: usize) -> (Move, Choice) {
        (
            Move::Proportion(proportion),
            Choice { proportions: vec![proportion; self.choice.ipus()], ..self.choice.clone() },
        )
    }

    /// Each IPU with the proportion that `change` makes of its fullness and its present one.
    fn reproportioned(&self, kind: Move, change: impl Fn(f64, usize) -> usize) -> (Move, Choice) {
        let ipus = self.trial.figures.ipu_fullness.iter().zip(&self.choice.proportions);
        (
            kind,
            Choice { proportions: ipus.map(|(&fullness, &at)| change(fullness, at)).collect(), ..self.choice.clone() },
        )
    }

    fn off_chip(&self, is_off_chip: bool) -> Moves {
        let moved = |class: usize| {
            let mut other = self.choice.clone();
            other.is_off_chip[class] = is_off_chip;
            (Move::OffChip(class, is_off_chip), other)
        };
        (0..self.choice.is_off_chip.len()).map(moved).collect()
    }
}
