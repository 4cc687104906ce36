//! One pass over a program, which draws up all the accounts.

use std::cmp::Reverse;

use poptorch_program::ipu::{Action, CollectiveKind, Lifetime, Mapping, Step, TileProgram, cost};
use poptorch_program::{Operand, VariableId};
use rustc_hash::FxHashMap;

use super::advice::Traits;
use super::cache::Cache;
use super::compute::Computes;
use super::ledger::{Ledger, Share};
use super::owners::elements_by_tile;
use super::tally::Tally;
use super::timeline::{self, Timeline};
use super::turn::Turn;
use super::{Cost, MemoryKind, Moment, OpCost, Profile, TensorMemory};

pub(super) fn profile(program: &TileProgram, runs: &[usize]) -> Profile {
    let (target, lifetimes) = (program.target(), program.lifetimes());
    let mut walk = Walk::new(program, &lifetimes);
    let runs_of = |routine: usize| runs.get(if routine < program.stages().len() { 0 } else { routine });
    let timed = program.routines().iter().enumerate().map(|(number, routine)| {
        let runs = runs_of(number).map_or(0, |&runs| runs as u64);
        let mut timeline = Timeline::new(target.ipus, walk.moments.len());
        for step in &routine.steps {
            let (first, mut cost) = (walk.moments.len(), Cost::default());
            walk.steps(std::slice::from_ref(step), runs, Code::Own);
            walk.moments[first..].iter().for_each(|moment| cost.add(&moment.cost, moment.runs / runs.max(1)));
            timeline.add(step, first..walk.moments.len(), &cost);
        }
        (timeline, runs)
    });
    let (time, pipeline, routines) = timeline::total(program, timed.collect());
    let Walk { ledger, moments, mut shares, .. } = walk;

    let fullest = ledger.finish();
    let tile_bytes: Vec<_> = fullest.iter().map(|tile| tile.memory.total()).collect();
    let worst_tile = (0..tile_bytes.len()).min_by_key(|&tile| Reverse(tile_bytes[tile])).unwrap_or(0);
    let peak_moment = fullest[worst_tile].moment;
    let used = program.variables().zip(&lifetimes).filter(|(_, lifetime)| **lifetime != Lifetime::Never);
    let tensors = used.map(|((id, variable), lifetime)| {
        let shares = shares.of(id);
        let is_alive = !matches!(lifetime, Lifetime::During(span) if !span.contains(&peak_moment));
        let on_worst_tile = shares.iter().find(|&&(tile, _)| is_alive && tile == worst_tile);
        TensorMemory {
            variable: id,
            name: variable.name.clone(),
            ty: variable.ty.clone(),
            kind: MemoryKind::of(variable, lifetime),
            birth: if let Lifetime::During(span) = lifetime { Some(*span.start()) } else { None },
            bytes: shares.iter().map(|&(_, bytes)| bytes).sum(),
            tiles: shares.len(),
            max_tile_bytes: shares.iter().map(|&(_, bytes)| bytes).max().unwrap_or(0),
            worst_tile_bytes: on_worst_tile.map_or(0, |&(_, bytes)| bytes),
        }
    });
    let mut tensors: Vec<_> = tensors.collect();
    tensors.sort_by_key(|tensor| Reverse(tensor.bytes));

    let (ops, mut cost) = (by_op(&moments), Cost::default());
    ops.iter().for_each(|op| cost.add(&op.cost, 1));
    let off_chip = program.variables().filter(|(_, variable)| variable.is_off_chip);
    let off_chip = off_chip.map(|(_, it)| (it.ty.bytes().unwrap_or(usize::MAX) as u64).saturating_mul(it.depth as u64));
    Profile {
        target: target.clone(),
        cost: cost.in_time(&time),
        pipeline,
        routines,
        off_chip_memory: off_chip.fold(0, u64::saturating_add),
        ops,
        tensors,
        tile_memory: fullest.iter().map(|tile| tile.memory).collect(),
        data_bytes: fullest.iter().map(|tile| tile.data_bytes).collect(),
        tile_bytes,
        worst_tile,
        peak_moment,
        traits: Traits::of(program, peak_moment),
        moments,
    }
}

fn by_op(moments: &[Moment]) -> Vec<OpCost> {
    let (mut ops, mut places) = (Vec::new(), FxHashMap::default());
    for Moment { label, op, cost, runs, .. } in moments.iter().filter(|at| at.runs > 0 && at.cost != Cost::default()) {
        let place = *places.entry((label, op)).or_insert_with(|| {
            ops.push(OpCost { label: label.clone(), op: op.clone(), cost: Cost::default() });
            ops.len() - 1
        });
        ops[place].cost.add(cost, *runs);
    }
    ops.sort_by_key(|op| Reverse(op.cost.cycles()));
    ops
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Code {
    Own,
    /// That of an earlier trip of the loop.
    Reused,
}

struct Walk<'a> {
    program: &'a TileProgram,
    computes: Computes<'a>,
    shares: Shares<'a>,
    ledger: Ledger,
    /// The variables whose lives begin at each moment, and those whose lives end with it.
    births: FxHashMap<usize, Vec<VariableId>>,
    deaths: FxHashMap<usize, Vec<VariableId>>,
    moments: Vec<Moment>,
}

impl<'a> Walk<'a> {
    fn new(program: &'a TileProgram, lifetimes: &[Lifetime]) -> Self {
        let tiles = program.target().tiles();
        let shares = Shares { program, known: Cache::new(), tally: Tally::new(tiles) };
        let (computes, ledger, (births, deaths, moments)) =
            (Computes::new(program), Ledger::new(tiles), <_>::default());
        let mut walk = Self { program, computes, shares, ledger, births, deaths, moments };
        for ((id, variable), lifetime) in program.variables().zip(lifetimes) {
            match lifetime {
                Lifetime::Never => {}
                Lifetime::During(span) => {
                    walk.births.entry(*span.start()).or_default().push(id);
                    walk.deaths.entry(*span.end()).or_default().push(id);
                }
                _ => walk.ledger.keep(MemoryKind::of(variable, lifetime), &walk.shares.of(id)),
            }
        }
        walk
    }

    /// Accounts for `runs` runs of `steps`, and returns the cycles of one.
    fn steps(&mut self, steps: &'a [Step], runs: u64, code: Code) -> u64 {
        let cycles =
            steps.iter().map(|step| self.moment(step, runs, code).saturating_add(self.inside(step, runs, code)));
        cycles.fold(0, u64::saturating_add)
    }

    fn inside(&mut self, step: &'a Step, runs: u64, code: Code) -> u64 {
        match &step.action {
            Action::Repeat { count, body } => {
                self.steps(body, runs.saturating_mul(*count as u64), code).saturating_mul(*count as u64)
            }
            Action::If { then, otherwise, .. } => {
                let [then, otherwise] = [then, otherwise].map(|branch| {
                    let first = self.moments.len();
                    (self.steps(branch, runs, code), first..self.moments.len())
                });
                let (costlier, cheaper) = if then.0 >= otherwise.0 { (then, otherwise) } else { (otherwise, then) };
                self.moments[cheaper.1].iter_mut().for_each(|moment| moment.runs = 0);
                costlier.0
            }
            action => {
                let codes = std::iter::once(code).chain(std::iter::repeat(Code::Reused));
                let trips = action.bodies().into_iter().zip(codes).map(|(body, code)| self.steps(body, runs, code));
                trips.fold(0, u64::saturating_add)
            }
        }
    }

    /// Accounts for a step without those inside it, and returns its cycles.
    fn moment(&mut self, step: &'a Step, runs: u64, code: Code) -> u64 {
        let (now, target, mut cost, mut compute) = (self.moments.len(), self.program.target(), Cost::default(), None);
        match &step.action {
            Action::Compute(works) => {
                let compute = compute.insert(self.computes.of(works));
                cost = Cost { flops: step.flops.unwrap_or(compute.cost.flops), ..compute.cost };
                if code == Code::Own {
                    self.ledger.add_code_of(compute);
                }
            }
            Action::Load(variables) | Action::Store(variables) => {
                let whole = |&id| (id, self.program.variable(id).ty.shape.elements());
                cost = self.stream(&variables.iter().map(whole).collect::<Vec<_>>(), code);
            }
            Action::Host { inputs, outputs, .. } => {
                for operands in [inputs, outputs] {
                    let viewed = |operand: &Operand| (operand.variable, operand.layout.shape().elements());
                    cost.add(&self.stream(&operands.iter().map(viewed).collect::<Vec<_>>(), code), 1);
                }
            }
            Action::Fetch { to: operand, .. } | Action::Evict { from: operand, .. } => {
                let streamed = self.stream(&[(operand.variable, operand.layout.shape().elements())], code);
                (cost.off_chip_bytes, cost.sync_cycles) = (streamed.host_bytes, streamed.sync_cycles);
                cost.off_chip_cycles = cost::off_chip_cycles(target, cost.off_chip_bytes);
            }
            Action::Collective { collective, inputs, outputs } => {
                let whole = if collective.kind == CollectiveKind::AllGather { outputs } else { inputs };
                let shard = |x: &Operand| (x.variable, collective.shard_elements(x.layout.shape().elements()));
                let streamed = self.stream(&whole.iter().map(shard).collect::<Vec<_>>(), code);
                cost.collective_bytes = streamed.host_bytes.saturating_mul(collective.rounds());
                cost.collective_cycles =
                    cost::link_cycles(target, streamed.host_bytes).saturating_mul(collective.rounds());
                cost.sync_cycles = streamed.sync_cycles;
            }
            Action::Unchanged { .. } => {}
            control => {
                cost.sync_cycles = if matches!(control, Action::If { .. }) { target.sync_cycles } else { 0 };
                if code == Code::Own {
                    self.ledger.add_code(MemoryKind::ControlCode, cost::CONTROL_CODE_BYTES, 0..target.tiles());
                }
            }
        }
        self.births.remove(&now).into_iter().flatten().for_each(|id| self.ledger.allocate(&self.shares.of(id)));
        let (temporary_bytes, max_tile_temporary_bytes) = self.ledger.observe(now, compute.as_deref());
        self.deaths.remove(&now).into_iter().flatten().for_each(|id| self.ledger.free(&self.shares.of(id)));
        let (label, op) = (step.label.clone(), step.op.clone());
        self.moments.push(Moment { label, op, cost, runs, temporary_bytes, max_tile_temporary_bytes });
        cost.cycles()
    }

    /// One transfer to or from the host, of so many elements of each of some variables.
    fn stream(&mut self, streams: &[(VariableId, usize)], code: Code) -> Cost {
        let (target, mut host_bytes, mut tiles) = (self.program.target(), 0_u64, Vec::new());
        for &(id, elements) in streams.iter().filter(|(_, elements)| *elements > 0) {
            let size = self.program.variable(id).ty.dtype.size();
            host_bytes = host_bytes.saturating_add(elements.saturating_mul(size) as u64);
            tiles.extend(self.shares.of(id).iter().map(|&(tile, _)| tile));
        }
        if code == Code::Own {
            tiles.sort_unstable();
            tiles.dedup();
            self.ledger.add_code(MemoryKind::ExchangeCode, cost::HOST_CODE_BYTES, tiles);
        }
        let sync_cycles = if host_bytes > 0 { target.sync_cycles } else { 0 };
        Cost { host_cycles: cost::host_cycles(target, host_bytes), sync_cycles, host_bytes, ..Cost::default() }
    }
}

/// The bytes that each variable has on each of its tiles.
struct Shares<'a> {
    program: &'a TileProgram,
    /// Elements by tile, for mappings that start at their first.
    known: Cache<Mapping, Vec<(usize, usize)>>,
    tally: Tally,
}

impl Shares<'_> {
    fn of(&mut self, id: VariableId) -> Vec<Share> {
        let variable = self.program.variable(id);
        let ((mapping, turn), size) =
            (Turn::of_mapping(&variable.mapping), variable.ty.dtype.size().saturating_mul(variable.depth));
        let elements = self.known.get(mapping.clone(), || {
            self.tally.clear();
            elements_by_tile(&mapping, |tile, elements| self.tally.add(tile, elements));
            let elements: Vec<_> = self.tally.iter().collect();
            let bytes = size_of_val(&elements[..]);
            (elements, bytes)
        });
        elements.iter().map(|&(tile, elements)| (turn.apply(tile), (elements * size) as u64)).collect()
    }
}
