//! Where to cut the layers between IPUs, from estimates that a profile has corrected.

use poptorch_compiler::Layer;

use crate::choice::Choice;
use crate::trials::Figures;

/// What one layer is taken to ask of an IPU: time in any unit, and memory as a share of a tile.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Load {
    time: f64,
    memory: f64,
}

/// The compiler's own estimates, for a start. Their memory only says how the layers compare.
pub(crate) fn estimated(layers: &[Layer]) -> Vec<Load> {
    let total: f64 = layers.iter().map(|layer| layer.bytes).sum();
    let all_time: f64 = layers.iter().map(|layer| layer.time).sum();
    // Code takes much of a tile, and grows with the number of layers, not with their size.
    let share = |own: f64, all: f64| own / all.max(f64::MIN_POSITIVE) + 0.25 / layers.len() as f64;
    layers.iter().map(|layer| Load { time: share(layer.time, all_time), memory: share(layer.bytes, total) }).collect()
}

/// The estimates, scaled so that each IPU's layers add up to what was found for it under `choice`.
///
/// Only a `share` of an IPU's memory is put down to its layers. The rest is returned too, and stays where it is.
pub(crate) fn corrected(loads: &[Load], choice: &Choice, figures: &Figures, share: f64) -> (Vec<Load>, Vec<f64>) {
    let mut loads = loads.to_vec();
    for (ipu, run) in choice.runs(loads.len()).enumerate() {
        let (time, memory) = loads[run.clone()].iter().fold((0.0, 0.0), |sum, it| (sum.0 + it.time, sum.1 + it.memory));
        for load in &mut loads[run] {
            load.time *= figures.ipu_cycles.get(ipu).map_or(1.0, |&cycles| cycles as f64 / time);
            load.memory *= share * figures.ipu_fullness[ipu] / memory;
        }
    }
    (loads, figures.ipu_fullness.iter().map(|fullness| (1.0 - share) * fullness).collect())
}

/// As many layers on each IPU, the first ones taking any that are left.
pub(crate) fn even(layers: usize, ipus: usize) -> Vec<usize> {
    (1..ipus).map(|ipu| (ipu * layers).div_ceil(ipus)).collect()
}

/// The cut whose fullest IPU is least full. Each IPU holds its `fixed` share of a tile whatever its layers.
pub(crate) fn for_memory(loads: &[Load], fixed: &[f64]) -> Vec<usize> {
    cut(loads, fixed.len(), |ipu, _, memory| fixed[ipu] + memory)
}

/// The cut whose slowest IPU is quickest, among those that leave no IPU fuller than `room`, or else the least so.
pub(crate) fn for_time(loads: &[Load], fixed: &[f64], room: f64) -> Vec<usize> {
    let all_time: f64 = loads.iter().map(|load| load.time).sum();
    let cost = |ipu: usize, time, memory| match fixed[ipu] + memory {
        fullness if fullness > room => 2.0 + fullness,
        _ => time / all_time,
    };
    cut(loads, fixed.len(), cost)
}

/// The cut with the least largest `cost` of an IPU's run of layers, which must grow with the run's time and memory.
fn cut(loads: &[Load], ipus: usize, cost: impl Fn(usize, f64, f64) -> f64) -> Vec<usize> {
    if loads.len() < ipus {
        return even(loads.len(), ipus);
    }
    // The sum of squares evens out the runs that are not the costliest.
    let mut best = vec![vec![((f64::INFINITY, 0.0), 0); loads.len() + 1]; ipus + 1];
    best[0][0].0.0 = 0.0;
    for (ipu, end) in (1..=ipus).flat_map(|ipu| (ipu..=loads.len()).map(move |end| (ipu, end))) {
        let (mut time, mut memory) = (0.0, 0.0);
        for start in (ipu - 1..end).rev() {
            (time, memory) = (time + loads[start].time, memory + loads[start].memory);
            let (own, (largest, squares)) = (cost(ipu - 1, time, memory), best[ipu - 1][start].0);
            if own > best[ipu][end].0.0 {
                break;
            }
            if (own.max(largest), squares + own * own) < best[ipu][end].0 {
                best[ipu][end] = ((own.max(largest), squares + own * own), start);
            }
        }
    }
    let starts = (2..=ipus).rev().scan(loads.len(), |end, ipu| {
        *end = best[ipu][*end].1;
        Some(*end)
    });
    starts.collect::<Vec<_>>().into_iter().rev().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_is_balanced_as_far_as_memory_allows() {
        let loads =
            [(1.0, 0.6), (1.0, 0.3), (1.0, 0.3), (1.0, 0.1), (4.0, 0.1)].map(|(time, memory)| Load { time, memory });
        assert_eq!([2.0, 1.0].map(|room| for_time(&loads, &[0.0; 2], room)), [[4], [2]]);
        assert_eq!([[0.0, 0.0], [0.0, 1.0]].map(|fixed| for_memory(&loads, &fixed)), [[1], [3]]);
        assert_eq!([even(7, 3), even(6, 3)], [[3, 5], [2, 4]]);
    }
}
