//! Mapping a variable slice by slice, and asking where its elements are.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use poptorch_primitive::{Computation, Expr, Layout, Map, Region};
use poptorch_tensor::TensorType;

use super::helpers::TileIntervals;
use super::verify::{check_mapping, check_pieces, check_tile};
use super::{
    Action, Blocks, Grid, Mapping, Method, Split, Step, TileError, TileProgram, TileProgramBuilder, TileVariable,
};
use crate::{Operand, Storage};

/// A mapping that is being edited: the end and the tile of each run of elements, by its start.
#[derive(Clone, Debug)]
pub(super) struct Placement(BTreeMap<usize, (usize, usize)>);

impl TileProgramBuilder {
    /// Declares a variable that is on no tile yet. Every element must be mapped before the program is finished.
    pub fn unmapped(&mut self, name: impl Into<String>, storage: Storage, ty: TensorType) -> Operand {
        self.variable(name, storage, ty, Mapping::new([]))
    }

    /// Puts a variable, or a slice of one, on `tile`, wherever it was before.
    pub fn map_to_tile(&mut self, operand: &Operand, tile: usize) -> Result<(), TileError> {
        self.place(operand, &[(0..operand.shape().elements(), tile)])
    }

    /// Puts intervals of an operand's elements on tiles, wherever they were before. The others stay as they are.
    pub fn map_intervals(&mut self, operand: &Operand, intervals: &TileIntervals) -> Result<(), TileError> {
        let of_tile = |(tile, list): (_, &[Range<usize>])| Vec::from_iter(list.iter().map(|run| (run.clone(), tile)));
        self.place(operand, &Vec::from_iter(intervals.used().flat_map(of_tile)))
    }

    /// As [`TileProgram::intervals_of`], with the mapping so far.
    pub fn intervals_of(&self, operand: &Operand) -> Result<TileIntervals, TileError> {
        intervals_of(&self.program, self.placements.get(&operand.variable), operand)
    }

    /// As [`TileProgram::tile_of`], with the mapping so far.
    pub fn tile_of(&self, operand: &Operand) -> Result<usize, TileError> {
        only_tile(&self.program, operand, &self.intervals_of(operand)?)
    }

    /// A step in which the exchange copies `from` to `to`, which has the same type and shape and is already mapped.
    pub fn copy(&self, label: &str, from: &Operand, to: &Operand) -> Result<Step, TileError> {
        let of_step = |problem: String| TileError::Step { label: label.into(), problem };
        let (source, mut destination) = (holder(&self.program, from)?, holder(&self.program, to)?.clone());
        let ty = TensorType::new(source.ty.dtype, from.shape());
        if ty != TensorType::new(destination.ty.dtype, to.shape()) {
            let (name, dtype, shape) = (&destination.name, destination.ty.dtype, to.shape());
            return Err(of_step(format!(
                "it copies {ty} of `{}` to {dtype}{shape} of `{name}`; give both one type and shape",
                source.name
            )));
        }
        if let Some(placement) = self.placements.get(&to.variable) {
            destination.mapping = placement.mapping(&destination, &self.program);
        }
        check_mapping(&destination, self.program.target())?;
        let too_fine = || of_step(format!("`{}` is cut too finely; copy it in several slices", destination.name));
        let grids = destination.mapping.seen_through(&to.layout).ok_or_else(too_fine)?;
        let identity = Map::new(&ty.shape, Expr::identity(ty.dtype));
        let copy = Computation::new(identity.into(), vec![ty]).map_err(|error| of_step(error.to_string()))?;
        let work = |grid| Blocks::new(copy.clone(), vec![from.clone(), to.clone()], grid).with_method(Method::Copy);
        Ok(Step::new(label, "copy", Action::Compute(grids.into_iter().map(|grid| work(grid).into()).collect())))
    }

    /// Checks every interval before it maps any.
    fn place(&mut self, operand: &Operand, intervals: &[(Range<usize>, usize)]) -> Result<(), TileError> {
        let (variable, elements) = (holder(&self.program, operand)?, operand.shape().elements());
        let refuse = |problem| Err(TileError::Variable { name: variable.name.clone(), problem });
        let mut intervals = intervals.to_vec();
        intervals.sort_by_key(|(interval, _)| interval.start);
        let mut free = 0;
        for (interval, tile) in &intervals {
            if let Err(problem) = check_tile(*tile, self.program.target()) {
                return refuse(format!("its mapping {problem}"));
            } else if interval.end > elements {
                return refuse(format!("elements {interval:?} of {elements} are mapped; keep to those that there are"));
            } else if interval.start < free {
                return refuse(format!("element {} is in two intervals; give it one tile", interval.start));
            }
            free = interval.end;
        }
        let placement = self.placements.entry(operand.variable).or_insert_with(|| Placement::new(&variable.mapping));
        let mut waiting = &intervals[..];
        for_each_run(&operand.layout, |first, run| {
            let end = first + run.len();
            waiting = &waiting[waiting.partition_point(|(interval, _)| interval.end <= first)..];
            for (interval, tile) in waiting.iter().take_while(|(interval, _)| interval.start < end) {
                let [start, end] = [interval.start.max(first), interval.end.min(end)].map(|at| run.start + at - first);
                placement.set(start..end, *tile);
            }
        });
        Ok(())
    }
}

impl TileProgram {
    /// The intervals of an operand's own elements that each of the target's tiles keeps.
    pub fn intervals_of(&self, operand: &Operand) -> Result<TileIntervals, TileError> {
        intervals_of(self, None, operand)
    }

    /// The one tile that keeps all of an operand.
    pub fn tile_of(&self, operand: &Operand) -> Result<usize, TileError> {
        only_tile(self, operand, &self.intervals_of(operand)?)
    }
}

impl Placement {
    fn new(mapping: &Mapping) -> Self {
        let mut placement = Self(BTreeMap::new());
        mapping.runs().into_iter().for_each(|(run, tile)| placement.set(run, tile));
        placement
    }

    pub(super) fn mapping(&self, variable: &TileVariable, program: &TileProgram) -> Mapping {
        let mut runs: Vec<(Range<usize>, usize)> = Vec::new();
        for (&start, &(end, tile)) in &self.0 {
            match runs.last_mut() {
                Some((run, known)) if run.end == start && *known == tile => run.end = end,
                _ => runs.push((start..end, tile)),
            }
        }
        let split = Split::listed(variable.ty.shape.elements(), runs);
        Mapping::new(split.map(|split| Grid::new([split], 0..program.target().tiles())))
    }

    fn set(&mut self, run: Range<usize>, tile: usize) {
        if run.is_empty() {
            return;
        }
        for cut in [run.start, run.end] {
            if let Some((_, before)) = self.0.range_mut(..cut).next_back().filter(|(_, (end, _))| *end > cut) {
                let after = std::mem::replace(before, (cut, before.1));
                self.0.insert(cut, after);
            }
        }
        while let Some((&start, _)) = self.0.range(run.clone()).next() {
            self.0.remove(&start);
        }
        self.0.insert(run.start, (run.end, tile));
    }

    /// The parts of `run` that are mapped, in order, with their tiles.
    fn within(&self, run: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        let earliest = self.0.range(..=run.start).next_back().map_or(run.start, |(&start, _)| start);
        let near = self.0.range(earliest..run.end);
        let shared = near.map(move |(&start, &(end, tile))| (start.max(run.start)..end.min(run.end), tile));
        shared.filter(|(part, _)| !part.is_empty())
    }
}

/// The variable of `operand`, once both are known to be safe to work with.
fn holder<'a>(program: &'a TileProgram, operand: &Operand) -> Result<&'a TileVariable, TileError> {
    let variable = program.holder(operand, 0).map_err(|problem| TileError::View(format!("it {problem}")))?;
    check_pieces(variable, program.target()).map(|()| variable)
}

fn intervals_of(
    program: &TileProgram,
    edited: Option<&Placement>,
    operand: &Operand,
) -> Result<TileIntervals, TileError> {
    let variable = holder(program, operand)?;
    let placement = edited.map_or_else(|| Cow::Owned(Placement::new(&variable.mapping)), Cow::Borrowed);
    let mut tiles: Vec<Vec<Range<usize>>> = vec![Vec::new(); program.target().tiles()];
    for_each_run(&operand.layout, |first, run| {
        for (part, tile) in placement.within(run.clone()) {
            let [start, end] = [part.start, part.end].map(|at| first + at - run.start);
            match tiles[tile].last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => tiles[tile].push(start..end),
            }
        }
    });
    Ok(TileIntervals::new(tiles))
}

fn only_tile(program: &TileProgram, operand: &Operand, intervals: &TileIntervals) -> Result<usize, TileError> {
    let used: Vec<_> = intervals.used().collect();
    let problem = match used[..] {
        [(tile, [only])] if only.len() == operand.shape().elements() => return Ok(tile),
        [] => "none of the elements asked about is on a tile; map them first".into(),
        [_] => "some of the elements asked about are on no tile; map them first".into(),
        [(first, _), .., (last, _)] => format!(
            "the elements asked about lie on {} tiles, from {first} to {last}; ask about a slice that one tile keeps",
            used.len()
        ),
    };
    Err(TileError::Variable { name: program.variable(operand.variable).name.clone(), problem })
}

/// Visits runs of a variable's elements in the order in which `layout` picks them, each with its place in that order.
fn for_each_run(layout: &Layout, mut visit: impl FnMut(usize, Range<usize>)) {
    let (mut outer, mut length) = (layout.shape().rank(), 1);
    while outer > 0 && (layout.shape()[outer - 1] <= 1 || layout.strides()[outer - 1] == length as isize) {
        (outer, length) = (outer - 1, length * layout.shape()[outer - 1]);
    }
    let mut first = 0;
    if length > 0 {
        Region::whole(&layout.shape()[..outer]).for_each(|index| {
            let start = layout.position(index) as usize;
            visit(first, start..start + length);
            first += length;
        });
    }
}
