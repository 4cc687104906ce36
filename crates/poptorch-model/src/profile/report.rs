//! A profile as text.

use std::cmp::Reverse;
use std::fmt::{self, Formatter};

use super::advice::HALF_PARTIALS;
use super::text::{bytes, name, number, share, table, time};
use super::{Cost, PipelineCost, Profile};

/// The rows of each list of ops or tensors.
const LISTED: usize = 10;

impl Profile {
    /// One line that says why the program does not fit and what to try. `None` if it fits.
    pub fn refusal(&self) -> Option<String> {
        let mut kinds: Vec<_> = self.tile_memory[self.worst_tile].kinds().collect();
        kinds.sort_by_key(|&(_, bytes)| Reverse(bytes));
        let large = kinds.iter().take(3).filter(|(_, held)| *held >= self.max_tile_bytes() / 20);
        let large: Vec<_> = large.map(|&(kind, held)| format!("{} {}", kind.name(), bytes(held))).collect();
        let advice: Vec<_> = self.advice().iter().take(2).map(ToString::to_string).collect();
        (!self.fits()).then(|| format!("{} ({}); try {}", self.verdict(), large.join(", "), advice.join(", or ")))
    }

    fn verdict(&self) -> String {
        let (needed, room) = (number(self.max_tile_bytes()), number(self.target.bytes_per_tile as u64));
        let worst = format!("tile {} needs {needed} of its {room} bytes", self.worst_tile);
        match self.tiles_over() {
            0 => worst,
            1 => format!("1 tile is out of memory: {worst}"),
            over => format!("{} tiles are out of memory: {worst}", number(over as u64)),
        }
    }

    fn write_summary(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (target, cost) = (&self.target, &self.cost);
        let (room, clock) = (bytes(target.bytes_per_tile as u64), target.clock_hz as f64 / 1e9);
        let fullness = share(self.max_tile_bytes(), target.bytes_per_tile as u64);
        writeln!(f, "target  {target} of {room}, at {clock} GHz")?;
        writeln!(f, "fits    {}: {} ({fullness})", if self.fits() { "yes" } else { "NO" }, self.verdict())?;
        writeln!(f, "time    {}, {} cycles", time(self.seconds()), number(self.cycles()))?;
        if let Some(PipelineCost { micro_batches, steps, stages, .. }) = &self.pipeline {
            writeln!(
                f,
                "        {steps} pipeline steps, for {micro_batches} micro-batches in {} stages",
                stages.len()
            )?;
        }
        if self.off_chip_memory > 0 {
            writeln!(f, "kept    {} off chip", bytes(self.off_chip_memory))?;
        }
        write!(f, "work    {} FLOP, at {:.3} TFLOP/s", number(cost.flops), self.tflops())?;
        match self.traits.partials {
            [true, false] => write!(f, "\nsums    f16 products use f32 partials; for half partials: {HALF_PARTIALS}"),
            [true, true] => write!(f, "\nsums    some f16 products use f32 partials; for half in all: {HALF_PARTIALS}"),
            [false, true] => write!(f, "\nsums    f16 products use half partials, as asked; the default is f32"),
            [false, false] => Ok(()),
        }
    }

    fn write_memory(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (all, worst) = (self.memory(), &self.tile_memory[self.worst_tile]);
        let kinds = all.kinds().filter(|&(_, held)| held > 0).map(|(kind, held)| (kind.name(), held, worst[kind]));
        let rows = kinds
            .chain([("total", all.total(), worst.total())])
            .map(|(kind, held, on_worst)| [kind.into(), bytes(held), bytes(on_worst), share(on_worst, worst.total())]);
        table(f, ["Memory at each tile's peak", ">all tiles", &format!(">tile {}", self.worst_tile), ">share"], rows)?;

        if let Some(peak) = self.moments.get(self.peak_moment) {
            write!(f, "\n\nTile {} peaks in {} of {}.", self.worst_tile, name(&peak.op), name(&peak.label))?;
        }
        let rows = self.worst_tile_tensors().into_iter().take(LISTED).map(|tensor| {
            [name(&tensor.name), tensor.ty.to_string(), tensor.kind.name().into(), bytes(tensor.worst_tile_bytes)]
        });
        table(f, ["Alive there and then", "type", "kind", ">on the tile"], rows)
    }

    fn write_cycles(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let cost = &self.cost;
        let crossing =
            if cost.link_bytes > 0 { format!(", {} between IPUs", bytes(cost.link_bytes)) } else { "".into() };
        let kinds = [
            ("compute", cost.compute_cycles, String::new()),
            ("exchange", cost.exchange_cycles, bytes(cost.exchange_bytes) + &crossing),
            ("sync", cost.sync_cycles, String::new()),
            ("host transfer", cost.host_cycles, bytes(cost.host_bytes)),
        ];
        let rare = [
            ("off chip", cost.off_chip_cycles, cost.off_chip_bytes),
            ("between replicas", cost.collective_cycles, cost.collective_bytes),
        ];
        let rare = rare.into_iter().filter(|kind| kind.2 > 0).map(|(kind, cycles, moved)| (kind, cycles, bytes(moved)));
        let rows = kinds.into_iter().chain(rare).map(|(kind, cycles, moved)| {
            let seconds = cycles as f64 / self.target.clock_hz as f64;
            [kind.into(), number(cycles), share(cycles, self.cycles()), time(seconds), moved]
        });
        table(f, ["Time", ">cycles", ">share", ">time", ">moved"], rows)?;
        if cost.host_cycles > self.cycles() / 2 {
            write!(f, "\n\nHost transfer takes most of the time; --synthetic-data gives the IPU's own.")?;
        }
        Ok(())
    }

    fn write_ipus(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (target, mut busy) = (&self.target, vec![0_u64; self.target.ipus]);
        let rows =
            self.tile_bytes.chunks(target.tiles_per_ipu).enumerate().filter(|_| target.ipus > 1).map(|(ipu, tiles)| {
                let most = tiles.iter().copied().max().unwrap_or(0);
                let all = tiles.iter().copied().fold(0, u64::saturating_add);
                [format!("IPU {ipu}"), bytes(all), bytes(most), share(most, target.bytes_per_tile as u64)]
            });
        table(f, ["Memory by IPU", ">all tiles", ">fullest tile", ">of its room"], rows)?;
        let Some(pipeline) = &self.pipeline else { return Ok(()) };
        for stage in &pipeline.stages {
            let own = stage.cycles.saturating_mul(pipeline.micro_batches);
            busy.get_mut(stage.ipu).into_iter().for_each(|busy| *busy = busy.saturating_add(own));
        }
        let rows = pipeline.stages.iter().map(|stage| {
            let busy = share(busy.get(stage.ipu).copied().unwrap_or(0), pipeline.cycles);
            [name(&stage.name), stage.ipu.to_string(), number(stage.cycles), busy]
        });
        table(f, ["Stages", ">IPU", ">cycles", ">IPU busy"], rows)
    }

    fn write_lists(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // With overlap, the ops take longer than the whole.
        let all_ops = self.ops.iter().map(|op| op.cost.cycles()).fold(0, u64::saturating_add);
        let rows = self.ops.iter().take(LISTED).map(|op| {
            let (Cost { compute_cycles, exchange_cycles, .. }, cycles) = (op.cost, op.cost.cycles());
            let (part, compute, exchange) = (share(cycles, all_ops), number(compute_cycles), number(exchange_cycles));
            [name(&op.label), name(&op.op), number(cycles), part, compute, exchange]
        });
        table(f, ["Costliest ops", "op", ">cycles", ">share", ">compute", ">exchange"], rows)?;
        let rows = self.tensors.iter().take(LISTED).map(|tensor| {
            let (kind, tiles, most) = (tensor.kind.name().into(), number(tensor.tiles as u64), tensor.max_tile_bytes);
            [name(&tensor.name), tensor.ty.to_string(), kind, bytes(tensor.bytes), tiles, bytes(most)]
        });
        table(f, ["Largest tensors", "type", "kind", ">size", ">tiles", ">most on one"], rows)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.write_summary(f)?;
        self.write_memory(f)?;
        self.write_cycles(f)?;
        self.write_ipus(f)?;
        self.write_lists(f)?;
        table(f, ["To make it fit, try"], self.advice().iter().map(|advice| [advice.to_string()]))?;
        write!(f, "\n\nThese are estimates from a model of the IPU, not measurements on one.")
    }
}
