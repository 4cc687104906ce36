//! When each variable takes memory.

use std::ops::RangeInclusive;

use super::{Action, Step, TileProgram};
use crate::{Storage, VariableId};

/// When a variable takes memory on its tiles.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lifetime {
    /// No step uses it, or it is off chip.
    Never,
    /// All the time: state, constants, stashes, and inputs and outputs that are not streamed.
    Always,
    /// From the start of one moment to the end of another.
    During(RangeInclusive<usize>),
}

impl TileProgram {
    /// Every step of every routine, each before the steps inside it. A step's place in this list is its moment.
    pub fn moments(&self) -> Vec<&Step> {
        self.routines().iter().flat_map(|routine| &routine.steps).flat_map(Step::with_inner).collect()
    }

    /// The lifetime of each variable. One that was made before a loop and is used inside it lasts to the loop's end.
    pub fn lifetimes(&self) -> Vec<Lifetime> {
        let count = self.variables().len();
        let mut walk = Walk { spans: vec![None; count], is_streamed: vec![false; count], used: Vec::new(), now: 0 };
        self.routines().iter().for_each(|routine| walk.routine(&routine.steps));
        let lifetimes =
            self.variables().zip(walk.spans).map(|((id, variable), span)| match (&variable.storage, span) {
                _ if variable.is_off_chip => Lifetime::Never,
                (_, Some(_)) if variable.depth > 1 => Lifetime::Always,
                (Storage::State(_), _) => Lifetime::Always,
                (_, None) => Lifetime::Never,
                (storage, Some(span)) if *storage == Storage::Scratch || walk.is_streamed[id.index()] => {
                    Lifetime::During(span)
                }
                _ => Lifetime::Always,
            });
        lifetimes.collect()
    }
}

struct Walk {
    spans: Vec<Option<RangeInclusive<usize>>>,
    is_streamed: Vec<bool>,
    /// Every use so far, in order.
    used: Vec<VariableId>,
    /// The number of moments that have begun.
    now: usize,
}

impl Walk {
    fn routine(&mut self, steps: &[Step]) {
        let start = self.now;
        self.steps(steps);
        let overlapped = steps.iter().filter(|step| step.lane.is_overlapped());
        for variable in overlapped.flat_map(|step| step.action.variables().concat()) {
            self.spans.get_mut(variable.index()).into_iter().for_each(|span| *span = Some(start..=self.now - 1));
        }
    }

    fn steps(&mut self, steps: &[Step]) {
        for step in steps {
            let (start, earlier_uses) = (self.now, self.used.len());
            self.now += 1;
            let mut own = step.action.variables().concat();
            // A draft may hold ids from another program.
            own.retain(|id| id.index() < self.spans.len());
            own.iter().for_each(|&variable| self.touch(variable));
            step.action.bodies().into_iter().for_each(|body| self.steps(body));
            match step.action {
                Action::Load(_) | Action::Store(_) => own.iter().for_each(|id| self.is_streamed[id.index()] = true),
                Action::Unchanged { .. } => own.iter().for_each(|&variable| self.touch(variable)),
                Action::Repeat { .. } => {
                    for variable in &self.used[earlier_uses..] {
                        let span = self.spans[variable.index()].as_mut().filter(|span| *span.start() < start);
                        span.into_iter().for_each(|span| *span = *span.start()..=self.now - 1);
                    }
                }
                _ => {}
            }
        }
    }

    fn touch(&mut self, variable: VariableId) {
        let (span, moment) = (&mut self.spans[variable.index()], self.now - 1);
        *span = Some(span.as_ref().map_or(moment, |span| *span.start())..=moment);
        self.used.push(variable);
    }
}
