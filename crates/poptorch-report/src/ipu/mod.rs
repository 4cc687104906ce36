//! The figures of a step on IPUs.

mod hints;
pub(crate) mod tracks;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use poptorch_model::{Memory, MemoryKind, Profile, Span, TensorMemory};
use serde_json::{Value, json};

use self::tracks::{ACTIVITIES, Track, cycles_by_activity};
use crate::names::{Names, shortened, visible};

/// About two for each pixel of a wide chart.
const LIVENESS_POINTS: usize = 2000;
/// Beyond this many tiles, only each IPU's fullest has its memory listed by kind.
const MOST_DETAILED_TILES: usize = 12_000;
/// The limits of the other lists, as shares of that of the ops.
const OPS_PER_SPAN: usize = 8;
const OPS_PER_TENSOR: usize = 40;

pub(crate) fn figures(profile: &Profile, most_ops: usize) -> Value {
    let (target, mut names) = (profile.target(), Names::default());
    let ops = profile.ops().iter().take(most_ops).map(|op| {
        let names = [&op.label, &op.op].map(|name| names.number(name) as u64);
        let rest = cycles_by_activity(&op.cost).into_iter().chain([op.cost.flops, op.cost.exchange_bytes]);
        Value::from_iter(names.into_iter().chain(rest))
    });
    let ops: Vec<_> = ops.collect();
    let mut tensors = |all: Vec<&TensorMemory>| {
        let rows = all.iter().take(most_ops / OPS_PER_TENSOR).map(|it| tensor(profile, it, &mut names));
        json!({"count": all.len(), "rows": rows.collect::<Vec<_>>()})
    };
    let (at_peak, largest) = (tensors(profile.worst_tile_tensors()), tensors(profile.tensors().iter().collect()));
    let memory = profile.memory();
    let passing = memory[MemoryKind::Temporaries].saturating_add(memory[MemoryKind::Buffers]);
    json!({
        "kind": "ipu",
        "target": visible(&target.to_string()),
        "ipus": target.ipus,
        "tilesPerIpu": target.tiles_per_ipu,
        "room": target.bytes_per_tile,
        "clock": target.clock_hz,
        "tilesOver": profile.tiles_over(),
        "worstTile": profile.worst_tile(),
        "tileBytes": profile.tile_bytes(),
        "memoryKinds": memory.kinds().map(|(kind, _)| kind.name()).collect::<Vec<_>>(),
        "tileMemory": tile_memory(profile),
        "alwaysAlive": memory.total().saturating_sub(passing),
        "offChip": profile.off_chip_memory(),
        "liveness": liveness(profile, &mut names),
        "peakMoment": profile.peak_moment(),
        "atPeak": at_peak,
        "largest": largest,
        "cycles": profile.cycles(),
        "tflops": profile.tflops(),
        "activities": ACTIVITIES,
        "activityCycles": cycles_by_activity(profile.cost()),
        "microBatches": profile.pipeline().map(|pipeline| pipeline.micro_batches),
        "timeline": timeline(profile, (most_ops / OPS_PER_SPAN).max(1), &mut names),
        "opCount": profile.ops().len(),
        "ops": ops,
        "hints": hints::of(profile),
        "names": names.into_list(),
    })
}

fn tensor(profile: &Profile, tensor: &TensorMemory, names: &mut Names) -> Value {
    let layer = tensor.birth.and_then(|moment| profile.moments().get(moment)).map_or("", |moment| &*moment.label);
    let [name, layer, ty, kind] =
        [tensor.name.as_str(), layer, &tensor.ty.to_string(), tensor.kind.name()].map(|name| names.number(name));
    json!([name, layer, ty, kind, tensor.bytes, tensor.tiles, tensor.max_tile_bytes, tensor.worst_tile_bytes])
}

/// The bytes of each kind, by tile.
fn tile_memory(profile: &Profile) -> Value {
    let (bytes, per_ipu) = (profile.tile_bytes(), profile.target().tiles_per_ipu);
    let fullest = |first| (first..first + per_ipu).min_by_key(|&tile: &usize| Reverse(bytes[tile]));
    let tiles: Vec<_> = match bytes.len() {
        ..=MOST_DETAILED_TILES => (0..bytes.len()).collect(),
        all => (0..all).step_by(per_ipu).filter_map(fullest).collect(),
    };
    let by_kind = |memory: &Memory| Value::from_iter(memory.kinds().map(|(_, bytes)| bytes));
    tiles.into_iter().map(|tile| (tile.to_string(), by_kind(&profile.tile_memory()[tile]))).collect()
}

/// Of many moments, the highest of each stretch on either curve, so that no peak is lost.
fn liveness(profile: &Profile, names: &mut Names) -> Value {
    let moments = profile.moments();
    let stretch = moments.len().div_ceil(LIVENESS_POINTS).max(1);
    let mut kept: BTreeSet<_> = profile.peak_moment().into_iter().collect();
    for first in (0..moments.len()).step_by(stretch) {
        let within = first..moments.len().min(first + stretch);
        kept.extend(within.clone().max_by_key(|&at| moments[at].temporary_bytes));
        kept.extend(within.max_by_key(|&at| moments[at].max_tile_temporary_bytes));
    }
    let point = |at: usize| {
        let it = &moments[at];
        json!([at, names.number(&it.label), names.number(&it.op), it.temporary_bytes, it.max_tile_temporary_bytes])
    };
    kept.into_iter().map(point).collect()
}

/// Each routine's runs, and the steps of one run on each of its tracks.
fn timeline(profile: &Profile, most_spans: usize, names: &mut Names) -> Value {
    let ipus = profile.target().ipus;
    let placed = profile.routines().iter().map(|routine| {
        let mut tracks = BTreeMap::<Track, Vec<&Span>>::new();
        for span in &routine.spans {
            Track::of(routine, span, ipus).into_iter().for_each(|track| tracks.entry(track).or_default().push(span));
        }
        tracks
    });
    let placed: Vec<_> = placed.collect();
    let pooled = placed.iter().flat_map(BTreeMap::values).map(Vec::len).sum::<usize>().div_ceil(most_spans).max(1);
    let all: BTreeSet<_> =
        placed.iter().flat_map(BTreeMap::keys).copied().chain((0..ipus).map(Track::compute)).collect();
    let routines = profile.routines().iter().zip(&placed).map(|(routine, tracks)| {
        let spans = all.iter().map(|track| {
            let spans = tracks.get(track).into_iter().flat_map(|spans| spans.chunks(pooled));
            spans.map(|spans| pool(profile, spans, names)).collect::<Value>()
        });
        let runs = routine.runs.iter().map(|it| [it.first, it.count, it.start, it.period, it.cycles]);
        json!({
            "name": visible(&shortened(&routine.name)),
            "firstMoment": routine.moments.start,
            "runs": runs.collect::<Vec<_>>(),
            "spans": spans.collect::<Vec<_>>(),
        })
    });
    let routines: Vec<_> = routines.collect();
    json!({"tracks": all.iter().map(Track::to_string).collect::<Vec<_>>(), "routines": routines, "pooled": pooled})
}

/// Neighbouring steps as one, under the name of the longest.
fn pool(profile: &Profile, spans: &[&Span], names: &mut Names) -> Value {
    let (mut cycles, mut longest, mut end) = ([0_u64; ACTIVITIES.len()], spans[0], 0);
    for &span in spans {
        cycles.iter_mut().zip(cycles_by_activity(&span.cost)).for_each(|(all, own)| *all = all.saturating_add(own));
        longest = if span.cost.cycles() > longest.cost.cycles() { span } else { longest };
        end = span.start.saturating_add(span.cost.cycles()).max(end);
    }
    let (moment, start) = (&profile.moments()[longest.moment], spans[0].start);
    let [layer, op] = [&moment.label, &moment.op].map(|name| names.number(name) as u64);
    Value::from_iter([start, end - start, layer, op].into_iter().chain(cycles))
}
