//! Gives each scratch variable a place in one arena.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

/// A cache line, and the widest vector.
pub(crate) const ALIGNMENT: usize = 64;

/// So many bytes, from the first compute set that uses them to the last.
#[derive(Clone, Debug)]
pub(crate) struct Need {
    pub(crate) bytes: usize,
    pub(crate) live: RangeInclusive<usize>,
}

/// Offsets at which no two needs that are live together overlap.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) offsets: Vec<usize>,
    /// Saturates at `usize::MAX`, which no system grants.
    pub(crate) bytes: usize,
}

struct Placed {
    place: Range<usize>,
    live: RangeInclusive<usize>,
}

/// Places the largest first, so that small needs fill their gaps instead of splitting them.
pub(crate) fn plan(needs: &[Need]) -> Plan {
    let mut order: Vec<_> = (0..needs.len()).filter(|&at| needs[at].bytes > 0).collect();
    order.sort_by_key(|&at| (Reverse(needs[at].bytes), *needs[at].live.start()));
    let mut plan = Plan { offsets: vec![0; needs.len()], bytes: 0 };
    let mut by_offset: Vec<Placed> = Vec::with_capacity(order.len());
    for at in order {
        let (bytes, live) = (needs[at].bytes.next_multiple_of(ALIGNMENT), needs[at].live.clone());
        let offset = choose(&by_offset, bytes, &live, plan.bytes);
        let place = offset..offset.saturating_add(bytes);
        (plan.offsets[at], plan.bytes) = (offset, plan.bytes.max(place.end));
        by_offset.insert(by_offset.partition_point(|other| other.place.start <= offset), Placed { place, live });
    }
    plan
}

/// The place that was vacated last, which is likeliest to be in cache; or the tightest gap; or the top.
fn choose(by_offset: &[Placed], bytes: usize, live: &RangeInclusive<usize>, arena_bytes: usize) -> usize {
    let (mut gaps, mut top) = (Vec::new(), 0);
    let meets = |other: &&Placed| other.live.start() <= live.end() && live.start() <= other.live.end();
    for Placed { place, .. } in by_offset.iter().filter(meets) {
        gaps.push(top..place.start);
        top = top.max(place.end);
    }
    gaps.push(top..arena_bytes);
    gaps.retain(|gap| gap.len() >= bytes);
    let is_free = |offset: usize| {
        let gap = gaps.get(gaps.partition_point(|gap| gap.end <= offset));
        gap.is_some_and(|gap| gap.start <= offset && gap.end - offset >= bytes)
    };
    let vacated = by_offset.iter().filter(|other| other.live.end() < live.start() && is_free(other.place.start));
    let warmest = vacated.max_by_key(|other| *other.live.end()).map(|other| other.place.start);
    warmest.or_else(|| gaps.iter().min_by_key(|gap| gap.len()).map(|gap| gap.start)).unwrap_or(top)
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn space_is_reused_warmest_first() {
        for (case, needs, offsets, bytes) in [
            ("a chain", vec![(100, 0..=1), (100, 1..=2), (100, 2..=3), (100, 3..=4)], vec![0, 128, 0, 128], 256),
            ("the later of two holes", vec![(64, 0..=1), (64, 0..=2), (64, 3..=4)], vec![0, 64, 64], 128),
            ("two in the place of one", vec![(64, 0..=0), (64, 0..=0), (128, 1..=1)], vec![0, 64, 0], 128),
            ("nothing", vec![(0, 0..=3)], vec![0], 0),
        ] {
            let plan = plan(&needs.into_iter().map(|(bytes, live)| Need { bytes, live }).collect::<Vec<_>>());
            assert_eq!((plan.offsets, plan.bytes), (offsets, bytes), "{case}");
        }
    }

    #[test]
    fn an_impossible_total_saturates() {
        assert_eq!(plan(&vec![Need { bytes: usize::MAX / 4, live: 0..=0 }; 6]).bytes, usize::MAX);
    }

    #[test]
    fn needs_that_live_together_never_overlap_and_little_is_wasted() {
        for seed in 0..200 {
            let mut random = ChaCha8Rng::seed_from_u64(seed);
            let mut draw = |first: usize| {
                let scale = random.random_range(1..16);
                Need { bytes: random.random_range(0..1 << scale), live: first..=first + random.random_range(0..12) }
            };
            let needs: Vec<_> = (0..60).map(|at| draw(at / 2)).collect();
            let Plan { offsets, bytes } = plan(&needs);
            let mut least = 0;
            for set in 0..45 {
                let live = needs.iter().zip(&offsets).filter(|(need, _)| need.live.contains(&set) && need.bytes > 0);
                let mut places: Vec<_> = live.map(|(need, &offset)| (offset, offset + need.bytes)).collect();
                places.sort_unstable();
                assert!(places.windows(2).all(|pair| pair[0].1 <= pair[1].0), "seed {seed}");
                assert!(places.iter().all(|&(start, end)| start % ALIGNMENT == 0 && end <= bytes), "seed {seed}");
                least = least.max(places.iter().map(|(start, end)| end - start).sum());
            }
            assert!(bytes <= least * 3 / 2, "seed {seed}: {bytes} bytes for {least}");
        }
    }
}
