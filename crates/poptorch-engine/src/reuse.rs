//! A factor that many products read in one step, as a recurrent layer's weights are, is packed once in that step.

use std::collections::HashMap;

use poptorch_kernels::Packing;
use poptorch_program::{Program, VariableId};

use crate::executable::BoundSet;
use crate::plan::Need;

/// Fewer products pack it as fast themselves, each on all threads.
const LEAST_READERS: usize = 4;

/// Sets, in order, that read the same second operand in the same packed form, while nothing writes it.
#[derive(Debug)]
pub(crate) struct Readers {
    pub(crate) sets: Vec<usize>,
    pub(crate) need: Need,
}

/// The sets that are `served` have packs that outlast the step.
pub(crate) fn find(program: &Program, bound: &[BoundSet], served: &[usize]) -> Vec<Readers> {
    let (mut found, mut open) = (Vec::<Readers>::new(), HashMap::<VariableId, Vec<(&Packing, usize)>>::new());
    for (number, (set, bound)) in program.sets().iter().zip(bound).enumerate() {
        let packing = bound.kernel.packing().filter(|_| !bound.is_chained && served.binary_search(&number).is_err());
        if let Some(packing) = packing {
            let forms = open.entry(set.inputs()[1].variable).or_default();
            if let Some(&(_, at)) = forms.iter().find(|(form, _)| *form == packing) {
                found[at].sets.push(number);
                found[at].need.live = found[at].sets[0]..=number;
            } else {
                forms.push((packing, found.len()));
                found
                    .push(Readers { sets: vec![number], need: Need { bytes: packing.bytes(), live: number..=number } });
            }
        }
        set.outputs().iter().for_each(|output| drop(open.remove(&output.variable)));
    }
    found.retain(|readers| readers.sets.len() >= LEAST_READERS);
    found
}
