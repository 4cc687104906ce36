//! What one compute step costs.

use std::rc::Rc;

use poptorch_primitive::{Computation, Layout};
use poptorch_program::ipu::cost::{self, VertexCode};
use poptorch_program::ipu::{Grid, IpuTarget, Mapping, Method, TileProgram, Work};
use poptorch_tensor::DType;

use super::Cost;
use super::cache::Cache;
use super::memory::padding;
use super::parts::{Parts, VertexCost};
use super::traffic::{Exchange, Exchanges};

/// One run of a compute step, and the memory that it needs.
pub(super) struct Compute {
    pub(super) cost: Cost,
    /// For each tile that takes part.
    pub(super) tiles: Vec<(usize, TileNeeds)>,
    /// The code that its vertices run, and their tiles.
    pub(super) code: Vec<(VertexCode, Vec<u32>)>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct TileNeeds {
    pub(super) buffers: u64,
    pub(super) padding: u32,
    pub(super) vertex_state: u32,
    pub(super) messages: u64,
}

/// All that the cost of some blocks depends on.
type Key<'a> = (&'a Computation, &'a Grid, Method, Vec<(&'a Layout, DType, &'a Mapping)>);

/// Works out compute steps, once for all that are alike.
pub(super) struct Computes<'a> {
    program: &'a TileProgram,
    known: Cache<Vec<Key<'a>>, Compute>,
    parts: Parts<'a>,
}

impl<'a> Computes<'a> {
    pub(super) fn new(program: &'a TileProgram) -> Self {
        Self { program, known: Cache::new(), parts: Parts::new() }
    }

    pub(super) fn of(&mut self, works: &'a [Work]) -> Rc<Compute> {
        let program = self.program;
        let key = |work: &'a Work| {
            let Work::Blocks(blocks) = work else { return None };
            let operands = blocks.operands.iter().map(|operand| {
                let variable = program.variable(operand.variable);
                (&operand.layout, variable.ty.dtype, &variable.mapping)
            });
            Some((&blocks.computation, &blocks.grid, blocks.method, operands.collect()))
        };
        let Some(key) = works.iter().map(key).collect() else {
            return Rc::new(Compute::new(program, works, &mut self.parts));
        };
        self.known.get(key, || {
            let compute = Compute::new(program, works, &mut self.parts);
            let bytes = size_of_val(&compute.tiles[..]);
            (compute, bytes)
        })
    }
}

impl Compute {
    fn new<'a>(program: &'a TileProgram, works: &'a [Work], parts: &mut Parts<'a>) -> Self {
        let target = program.target();
        let (mut exchanges, mut cost, mut code) = (Exchanges::new(program), Cost::default(), Vec::new());
        let (mut busy, mut needs) = (vec![0_u64; target.tiles()], vec![TileNeeds::default(); target.tiles()]);
        for work in works {
            let (own_code, vertices) = match work {
                Work::Blocks(work) => {
                    let stored: Vec<_> = work.operands.iter().map(|x| program.variable(x.variable).ty.dtype).collect();
                    let vertices = parts.add(program, work, &stored, &mut exchanges);
                    cost.flops = cost.flops.saturating_add(cost::flops(work));
                    (cost::vertex_code(work, &stored), vertices)
                }
                Work::Vertex(vertex) => {
                    exchanges.add_vertex(vertex);
                    (
                        cost::custom_code(&vertex.name),
                        vec![VertexCost { tile: vertex.tile, cycles: vertex.cycles, elements: 1 }],
                    )
                }
                other => unreachable!("the model has no cost for {other:?}"),
            };
            let state = cost::vertex_state_bytes(work.inputs().len() + work.outputs().len()) as u32;
            for &VertexCost { tile, cycles, .. } in &vertices {
                busy[tile] = busy[tile].saturating_add(cycles);
                needs[tile].vertex_state = needs[tile].vertex_state.saturating_add(state);
            }
            code.push((own_code, vertices.iter().map(|vertex| vertex.tile as u32).collect()));
        }

        cost.compute_cycles = busy.into_iter().max().unwrap_or(0);
        for exchange in [&exchanges.before, &exchanges.after] {
            cost.add(&exchange_cost(target, exchange), 1);
            for (needs, traffic) in needs.iter_mut().zip(&exchange.tiles) {
                needs.messages += traffic.sent_messages + traffic.received_messages;
            }
        }
        for &(tile, bytes) in &exchanges.buffers {
            needs[tile].buffers = needs[tile].buffers.saturating_add(bytes);
            needs[tile].padding = needs[tile].padding.saturating_add(padding(bytes) as u32);
        }
        let tiles = needs.into_iter().enumerate().filter(|(_, needs)| *needs != TileNeeds::default()).collect();
        Self { cost, tiles, code }
    }
}

fn exchange_cost(target: &IpuTarget, exchange: &Exchange) -> Cost {
    if exchange.tiles.is_empty() {
        return Cost::default();
    }
    let on_chip = exchange.tiles.iter().map(|traffic| cost::exchange_cycles(target, traffic));
    let between_chips = exchange.ipus.iter().flatten().map(|&bytes| cost::link_cycles(target, bytes));
    Cost {
        exchange_cycles: on_chip.chain(between_chips).max().unwrap_or(0),
        sync_cycles: target.sync_cycles,
        exchange_bytes: exchange.bytes,
        link_bytes: exchange.ipus.iter().map(|&[sent, _]| sent).fold(0, u64::saturating_add),
        ..Cost::default()
    }
}
