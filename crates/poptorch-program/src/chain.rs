use std::collections::BTreeMap;
use std::ops::Range;

use poptorch_primitive::Primitive;

use crate::{ComputeSet, VariableId};

/// Proof that some compute sets need no barrier between them: one thread can take each block through all in turn.
///
/// That holds if, in every variable that one set writes and another uses, each block keeps to a slab of its own.
/// If nothing else uses such a variable, it is *local*: each thread can hold just its block's slab, and only then may
/// slabs overlap.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Chain {
    /// For each such variable and each block, the elements from the first that it uses to the last.
    slabs: BTreeMap<VariableId, Vec<Range<isize>>>,
}

impl Chain {
    /// Whether the last of `sets` can join the others, which are those taken so far. If not, the proof is void.
    pub fn takes_last(&mut self, sets: &[ComputeSet]) -> bool {
        let Some((last, earlier)) = sets.split_last() else { return true };
        let is_call = matches!(last.computation().primitive(), Primitive::Call(_));
        if is_call || last.partials() > 1 || last.blocks() != sets[0].blocks() {
            return false;
        }
        last.operands().iter().all(|operand| {
            let variable = operand.variable;
            let is_written = sets.iter().flat_map(ComputeSet::outputs).any(|output| output.variable == variable);
            if !is_written || earlier.iter().flat_map(ComputeSet::operands).all(|other| other.variable != variable) {
                return true;
            }
            let new = if self.slabs.contains_key(&variable) { std::slice::from_ref(last) } else { sets };
            let slabs = self.slabs.entry(variable).or_insert_with(|| vec![0..0; last.blocks()]);
            new.iter().for_each(|set| widen(slabs, set, variable));
            let mut overlapping = earlier.iter().filter(|set| set.overlapping_blocks().is_some());
            let may_overlap = overlapping.any(|set| set.outputs().iter().any(|output| output.variable == variable));
            slabs.iter().all(|slab| !slab.is_empty()) && (may_overlap || slabs.is_sorted_by(|a, b| a.end <= b.start))
        })
    }

    /// Forgets the variables that are not local, now that the chain is complete.
    pub(crate) fn retain(&mut self, is_local: impl Fn(VariableId) -> bool) {
        self.slabs.retain(|&variable, _| is_local(variable));
    }

    /// Each local variable of a program's chain, with each block's slab of its elements.
    pub fn locals(&self) -> impl Iterator<Item = (VariableId, &[Range<isize>])> {
        self.slabs.iter().map(|(&variable, slabs)| (variable, &slabs[..]))
    }
}

/// Makes each block's slab hold what `set` uses of `variable`.
fn widen(slabs: &mut [Range<isize>], set: &ComputeSet, variable: VariableId) {
    for (at, operand) in set.operands().iter().enumerate().filter(|(_, operand)| operand.variable == variable) {
        for (number, slab) in slabs.iter_mut().enumerate() {
            let used = operand.layout.restrict(&set.computation().region(at, &set.block(number).region)).extent();
            if !used.is_empty() {
                *slab = if Range::is_empty(slab) { used } else { slab.start.min(used.start)..slab.end.max(used.end) };
            }
        }
    }
}
