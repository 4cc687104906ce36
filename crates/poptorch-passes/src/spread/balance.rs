//! Cuts a list of layers into parts of nearly equal time and memory.

/// What one layer asks of an IPU. Times have any one unit.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Load {
    pub(super) time: f64,
    pub(super) bytes: f64,
    /// The time to fetch what earlier layers hand on, if a part begins here.
    pub(super) entry: f64,
}

/// The part of each layer, such that the largest share that any part has, of the time or of the memory, is least.
///
/// There are at least as many layers as `parts`, and every part gets one.
pub(super) fn split(loads: &[Load], parts: usize) -> Vec<usize> {
    if parts >= loads.len() {
        return (0..loads.len()).collect();
    }
    let total = |of: fn(&Load) -> f64| loads.iter().map(of).sum::<f64>().max(f64::MIN_POSITIVE);
    // Entries count at their mean, or else slow links would leave memory no say.
    let entries = total(|load| load.entry) * parts as f64 / loads.len() as f64;
    let (all_time, all_bytes) = (total(|load| load.time) + entries, total(|load| load.bytes));
    // For each number of parts and of layers: the least largest share, then the least sum of squared shares, which
    // evens out the parts that are not the largest. With it, the layer at which the last part then begins.
    let mut best = vec![vec![((f64::INFINITY, 0.0), 0); loads.len() + 1]; parts + 1];
    best[0][0].0.0 = 0.0;
    for part in 1..=parts {
        for end in part..=loads.len() {
            let (mut time, mut bytes) = (0.0, 0.0);
            for start in (part - 1..end).rev() {
                (time, bytes) = (time + loads[start].time / all_time, bytes + loads[start].bytes / all_bytes);
                if time.max(bytes) > best[part][end].0.0 {
                    break;
                }
                let (share, (largest, squares)) =
                    ((time + loads[start].entry / all_time).max(bytes), best[part - 1][start].0);
                let score = (share.max(largest), squares + share * share);
                if score < best[part][end].0 {
                    best[part][end] = (score, start);
                }
            }
        }
    }
    let (mut of_layers, mut end) = (vec![0; loads.len()], loads.len());
    for part in (0..parts).rev() {
        let start = best[part + 1][end].1;
        of_layers[start..end].fill(part);
        end = start;
    }
    of_layers
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_share_time_and_memory_and_avoid_costly_entries() {
        let even = (1.0, 1.0, 0.0);
        for (case, layers, parts, expected) in [
            ("even", vec![even; 6], 3, vec![0, 0, 1, 1, 2, 2]),
            ("one slow layer", vec![even, even, even, (3.0, 3.0, 0.0)], 2, vec![0, 0, 0, 1]),
            ("a table that takes no time", vec![(0.0, 9.0, 0.0), even, even, even, even], 3, vec![0, 1, 1, 2, 2]),
            ("a wide tensor in the middle", vec![even, (1.0, 1.0, 0.5), (1.0, 1.0, 19.0), even], 2, vec![0, 0, 0, 1]),
        ] {
            let loads: Vec<_> = layers.into_iter().map(|(time, bytes, entry)| Load { time, bytes, entry }).collect();
            assert_eq!(split(&loads, parts), expected, "{case}");
        }
    }
}
