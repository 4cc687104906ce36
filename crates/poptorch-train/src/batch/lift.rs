//! Rewriting a specialised graph for any number of rows, by following them through its ops.

use std::collections::HashMap;

use poptorch_ir::{Builder, Dim, Graph, GraphError, NodeId, NodeKind, Rewriter, TensorId};
use poptorch_tensor::{DType, Tensor};

use super::lanes::{Lane, Typed, all_from_start, shape};
use super::rows::Rows;

pub(super) enum Obstacle {
    /// A clause that follows "because".
    Reason(String),
    Graph(GraphError),
}

impl<E: Into<GraphError>> From<E> for Obstacle {
    fn from(error: E) -> Self {
        Self::Graph(error.into())
    }
}

type Lifted<T> = Result<T, Obstacle>;

/// `triangles` are the tensors that keep one triangle of each matrix.
pub(super) fn lift(graph: &Graph, batch: usize, triangles: Vec<TensorId>) -> Lifted<Graph> {
    let (rewriter, rows) = (Rewriter::new(graph), vec![None; graph.tensor_count()]);
    let mut lifter =
        Lifter { graph, batch, rewriter, rows, input: None, repeating: HashMap::new(), triangles, doubtful: None };
    let (needed, mut is_random) = (graph.ancestors(graph.results()), vec![false; graph.tensor_count()]);
    for (id, node) in graph.nodes() {
        let op = Typed { graph, node };
        let draws = op.name() == "random" || op.operands().iter().any(|x| is_random[x.index()]);
        node.outputs().iter().for_each(|output| is_random[output.index()] = draws);
        match node.kind() {
            NodeKind::Input(input) if !input.dims.is_empty() => {
                let dims = [Dim::Any].into_iter().chain(input.dims[1..].iter().cloned());
                let opened = lifter.rewriter.builder_for(id).input(&input.name, input.dtype, dims)?;
                lifter.input.get_or_insert(opened);
                lifter.define(id, opened, Rows::FIRST);
            }
            NodeKind::Input(_) | NodeKind::State(_) => lifter.rewriter.copy(id),
            _ if !needed[id.index()] => {}
            _ if op.operands().iter().all(|x| lifter.rows[x.index()].is_none()) => lifter.rewriter.reapply(id)?,
            _ if draws => return Err(Obstacle::Reason(format!("{} takes random numbers for so many rows", its(op)))),
            _ if op.is_reshaping() => lifter.reshape(id, op)?,
            _ => lifter.apply(id, op)?,
        }
    }
    graph.outputs().try_for_each(|(name, output)| lifter.finish_output(name, output))?;
    Ok(lifter.rewriter.finish()?)
}

struct Lifter<'a> {
    graph: &'a Graph,
    batch: usize,
    rewriter: Rewriter<'a>,
    /// For each old tensor that depends on the rows, where they are.
    rows: Vec<Option<Rows>>,
    /// A new input, whose first size is the number of rows.
    input: Option<TensorId>,
    /// What [`Self::repeats`] has found.
    repeating: HashMap<(TensorId, usize), bool>,
    triangles: Vec<TensorId>,
    /// The last reshape whose first size may be the batch size, although the rows' elements lie along a later axis.
    doubtful: Option<String>,
}

impl Lifter<'_> {
    fn define(&mut self, id: NodeId, value: TensorId, rows: Rows) {
        self.rewriter.replace(id, &[value]);
        self.rows[self.graph.node(id).outputs()[0].index()] = Some(rows);
    }

    fn reshape(&mut self, id: NodeId, op: Typed) -> Lifted<()> {
        let (x, from, to) = (op.operands()[0], op.operand_shape(0), op.output_shape());
        let old = self.rows[x.index()].ok_or_else(|| built_in(op))?;
        let rows = match op.name() {
            "unsqueeze" if !old.is_movable && !from.is_empty() => {
                let added = all_from_start(&op.ints(1), to.rank());
                (0..to.rank()).filter(|axis| !added.contains(axis)).nth(old.axis).map(|axis| Rows { axis, ..old })
            }
            _ => Rows::find(to, old.stride(from), self.batch),
        };
        let (rows, x) = (rows.ok_or_else(|| built_in(op))?, self.rewriter.get(x));
        if op.name() == "reshape" && self.batch > 1 && rows.axis > 0 && to[0] == self.batch {
            self.doubtful = Some(its(op));
        }
        let reshaped = self.rewriter.builder_for(id).reshape(x, &rows.open_sizes(to)[..])?;
        self.define(id, reshaped, rows);
        Ok(())
    }

    fn apply(&mut self, id: NodeId, op: Typed) -> Lifted<()> {
        let to = op.output_shape();
        let lanes = (0..to.rank()).filter_map(|axis| {
            let lane = op.lane(axis)?;
            let (rows, moves) = self.fit(op, &lane, axis)?;
            Some((lane, rows, moves))
        });
        let best = lanes.min_by_key(|&(_, _, moves)| moves);
        let Some((lane, rows, _)) = best else { return self.apply_across(id, op) };
        if self.may_count_rows(op, rows) {
            return Err(Obstacle::Reason(format!("{} may tell the rows apart, which one row does not show", its(op))));
        }

        let mut operands = self.rewriter.inputs(id);
        for (at, axis) in lane.axes.iter().enumerate().filter_map(|(at, axis)| Some((at, (*axis)?))) {
            let (old, from, wanted) = (op.operands()[at], op.operand_shape(at), Rows { axis, ..rows });
            operands[at] = match self.rows[old.index()] {
                Some(found) if found.axis == axis => continue,
                Some(_) => self.rewriter.builder_for(id).reshape(operands[at], &wanted.open_sizes(from)[..])?,
                None if lane.broadcasts && from[axis] == 1 => continue,
                None => {
                    if from[axis] != to[rows.axis] || !self.repeats(old, wanted.stride(from)) {
                        return Err(built_in(op));
                    }
                    self.for_all_rows(id, old, wanted)?
                }
            };
        }
        let sizes = |sizes: &[usize]| sizes.iter().map(|&size| size as i64).collect::<Vec<_>>();
        let output = match op.name() {
            "expand" => self.rewriter.builder_for(id).expand(operands[0], &sizes(&to.with(rows.axis, 1))[..])?,
            "slice" => slice_across(self.rewriter.builder_for(id), op, operands[0], rows.axis)?,
            _ => self.reapply(id, op, &operands)?,
        };
        self.define(id, output, rows);
        Ok(())
    }

    /// Whether `op` goes by a row's position, but does no harm in a batch of one. `x[:1]` is then also `x[:len(x)]`.
    fn may_count_rows(&self, op: Typed, rows: Rows) -> bool {
        let to = op.output_shape();
        if self.batch > 1 || to[rows.axis] > 1 || rows.is_movable {
            return false;
        }
        match op.name() {
            "slice" => {
                let cut = op.sliced_axes().iter().position(|&axis| axis == rows.axis);
                cut.is_some_and(|at| op.ints(1)[at] == -1 || op.ints(2)[at] == 1)
            }
            _ => self.triangles.contains(&op.node.outputs()[0]) && rows.axis + 2 >= to.rank(),
        }
    }

    /// The output's rows if they can be on `axis`, and how many operands have to be reshaped for that.
    fn fit(&self, op: Typed, lane: &Lane, axis: usize) -> Option<(Rows, usize)> {
        let (mut found, mut moves) = (None::<Rows>, 0);
        for (at, old) in op.operands().iter().enumerate().filter_map(|(at, x)| Some((at, self.rows[x.index()]?))) {
            let (own_axis, from) = ((*lane.axes.get(at)?)?, op.operand_shape(at));
            let own = old.moved_to(own_axis, from).filter(|_| from[own_axis] == op.output_shape()[axis])?;
            if found.is_some_and(|found| found.inner != own.inner) {
                return None;
            }
            found = Some(Rows { axis, is_movable: own.is_movable && found.is_none_or(|rows| rows.is_movable), ..own });
            moves += usize::from(own_axis != old.axis);
        }
        Some((found?, moves))
    }

    /// The old op on other `operands`.
    fn reapply(&mut self, id: NodeId, op: Typed, operands: &[TensorId]) -> Lifted<TensorId> {
        let (old, before) = (op.node.inputs(), self.rewriter.inputs(id));
        old.iter().zip(operands).for_each(|(&old, &new)| self.rewriter.bind(old, new));
        if self.rewriter.inputs(id) != operands {
            return Err(built_in(op));
        }
        self.rewriter.reapply(id)?;
        old.iter().zip(before).for_each(|(&old, new)| self.rewriter.bind(old, new));
        Ok(self.rewriter.get(op.node.outputs()[0]))
    }

    /// An op that has no lane for the rows, which may keep them apart all the same.
    fn apply_across(&mut self, id: NodeId, op: Typed) -> Lifted<()> {
        if op.is_elementwise() && op.output_shape().is_empty() {
            self.rewriter.reapply(id)?;
            self.define(id, self.rewriter.get(op.node.outputs()[0]), Rows::FIRST);
            return Ok(());
        }
        if self.apply_to_groups(id, op)? {
            return Ok(());
        }
        let Some((rows, indices)) = self.indices_within_row(op) else {
            let is_known = matches!(op.node.kind(), NodeKind::Op(_)) && !OPAQUE.contains(&op.name());
            let verb = if is_known { "combines" } else { "may combine" };
            return Err(Obstacle::Reason(format!("{} {verb} the rows", its(op))));
        };
        let (x, from) = (self.rewriter.get(op.operands()[0]), op.operand_shape(0));
        let mut apart = rows.open_sizes(from);
        apart.insert(rows.axis + 1, rows.inner as i64);
        let (rows, g) = (Rows { inner: indices.shape()[0], ..rows }, self.rewriter.builder_for(id));
        let (x, indices) = (g.reshape(x, &apart[..])?, g.constant(indices));
        let picked = g.gather(x, indices, rows.axis as i64 + 1)?;
        let picked = g.reshape(picked, &rows.open_sizes(op.output_shape())[..])?;
        self.define(id, picked, Rows { is_movable: self.batch == 1, ..rows });
        Ok(())
    }

    /// Adds `op` if it slices or joins whole groups that each hold every row, such as the steps of a sequence.
    fn apply_to_groups(&mut self, id: NodeId, op: Typed) -> Lifted<bool> {
        let Some(rows) = op.operands().iter().find_map(|x| self.rows[x.index()]) else { return Ok(false) };
        let (axis, group, to) = (rows.axis, self.batch * rows.inner, op.output_shape());
        let (parts, start) = match op.name() {
            "concat" if op.axis() == Some(axis) => (op.operands(), None),
            "slice" if op.lane(axis).is_some() => (&op.operands()[..1], Some(op.slice_start(axis))),
            _ => return Ok(false),
        };
        let is_whole = |size: usize| size > 0 && size.is_multiple_of(group);
        if !is_whole(to[axis]) || start.is_some_and(|start| !start.is_multiple_of(group)) {
            return Ok(false);
        }
        let mut grouped = Vec::new();
        for &part in parts {
            let mut from = shape(self.graph, part).clone();
            let own = self.rows[part.index()];
            let mut x = match own {
                Some(own) if (own.axis, own.inner) == (axis, rows.inner) => self.rewriter.get(part),
                None if is_whole(from[axis]) && self.repeats(part, rows.stride(&from)) => {
                    self.for_all_rows(id, part, rows)?
                }
                _ => return Ok(false),
            };
            let g = self.rewriter.builder_for(id);
            if start.is_some() {
                (x, from) = (slice_across(g, op, x, axis)?, to.with(axis, from[axis]));
            }
            let mut sizes = rows.open_sizes(&from);
            sizes.insert(axis, (from[axis] / group) as i64);
            grouped.push(g.reshape(x, &sizes[..])?);
        }
        let (g, count) = (self.rewriter.builder_for(id), (to[axis] / group) as i64);
        let output = match start.map(|start| (start / group) as i64) {
            Some(first) => g.slice(grouped[0], [first], [first + count], [axis as i64], [])?,
            None => g.concat(&grouped, axis as i64)?,
        };
        let output = g.reshape(output, &rows.open_sizes(to)[..])?;
        self.define(id, output, rows);
        Ok(true)
    }

    /// If `op` gathers the same places from each of several flattened rows, those rows and the places.
    fn indices_within_row(&self, op: Typed) -> Option<(Rows, Tensor)> {
        let (&[x, indices], "gather") = (op.operands(), op.name()) else { return None };
        let (rows, indices) = (self.rows[x.index()]?, self.graph.constant(indices)?.cast(DType::I64).ok()?);
        let (count, width) = (indices.shape().first()? / self.batch, rows.inner as i64);
        let is_flattened = rows.inner > 1 && op.operand_shape(0)[rows.axis] == self.batch * rows.inner;
        if !is_flattened || op.axis()? != rows.axis || count * self.batch != indices.shape()[0] {
            return None;
        }
        let first = indices.select_rows(&(0..count).collect::<Vec<_>>()).ok()?;
        let places = first.values::<i64>().ok()?;
        let expected = (0..self.batch as i64).flat_map(|row| places.iter().map(move |place| row * width + place));
        let is_same = places.iter().all(|place| (0..width).contains(place))
            && expected.eq(indices.values::<i64>().ok()?.iter().copied());
        is_same.then_some((rows, first))
    }

    /// Whether `x`, which depends on no input, is the same for all rows that are `stride` elements apart, whatever
    /// values the weights have.
    fn repeats(&mut self, x: TensorId, stride: usize) -> bool {
        if let Some(&known) = self.repeating.get(&(x, stride)).or((self.batch == 1).then_some(&true)) {
            return known;
        }
        let op = Typed { graph: self.graph, node: self.graph.node(self.graph.producer(x)) };
        let repeats = match (self.graph.constant(x), Rows::find(op.output_shape(), stride, self.batch)) {
            (_, None) => false,
            (Some(value), _) => {
                let row = stride * value.dtype().size();
                let is_repeated = |rows: &[u8]| rows.chunks(row).all(|other| other == &rows[..row]);
                value.bytes().chunks(row * self.batch).all(is_repeated)
            }
            _ if op.is_reshaping() => self.repeats(op.operands()[0], stride),
            (_, Some(rows)) => op.lane(rows.axis).is_some_and(|lane| {
                lane.axes.iter().enumerate().filter_map(|(at, axis)| Some((at, (*axis)?))).all(|(at, axis)| {
                    let from = op.operand_shape(at);
                    let is_whole = from[axis] == op.output_shape()[rows.axis];
                    (lane.broadcasts && from[axis] == 1)
                        || (is_whole && self.repeats(op.operands()[at], Rows { axis, ..rows }.stride(from)))
                })
            }),
        };
        self.repeating.insert((x, stride), repeats);
        repeats
    }

    /// The first row of `x`, as often as there are rows.
    fn for_all_rows(&mut self, id: NodeId, x: TensorId, rows: Rows) -> Lifted<TensorId> {
        let (from, x, batch) = (shape(self.graph, x), self.rewriter.get(x), self.batch as i64);
        let (input, g) = (self.input.expect("rows come from an input"), self.rewriter.builder_for(id));
        let apart = g.reshape(x, [-1, batch, rows.stride(from) as i64])?;
        let (first, sizes) = (g.slice(apart, [0], [1], [1], [])?, g.shape(input)?);
        let (count, one) = (g.slice(sizes, [0], [1], [0], [])?, g.constant(Tensor::new([1], &[1_i64])?));
        let sizes = g.concat(&[one, count, one], 0)?;
        let repeated = g.expand(first, sizes)?;
        Ok(g.reshape(repeated, &rows.open_sizes(from)[..])?)
    }

    /// Whoever reads an output takes its rows to follow one another, unless they have an axis of their own.
    fn finish_output(&mut self, name: &str, output: TensorId) -> Lifted<()> {
        let (Some(old), from) = (self.rows[output.index()], shape(self.graph, output)) else { return Ok(()) };
        let (rows, id) = (old.moved_to(0, from).unwrap_or(old), self.graph.producer(output));
        let size = from.get(rows.axis).copied().unwrap_or(1);
        if size != self.batch && (rows.axis > 0 || size != self.batch * rows.inner) {
            return Err(Obstacle::Reason(format!("its output `{name}` interleaves the rows")));
        }
        if let Some(reshape) = self.doubtful.as_ref().filter(|_| rows.axis > 0 && from[0] == self.batch) {
            return Err(Obstacle::Reason(format!("{reshape} leaves in doubt which axis of `{name}` holds the rows")));
        }
        let mut sizes = rows.open_sizes(from);
        // From a batch of one, a final `squeeze()` also took the rows' axis.
        if self.batch == 1 && rows.inner > 1 && self.graph.node(id).kind().name() == "squeeze" {
            sizes.insert(1, rows.inner as i64);
        } else if rows.axis == old.axis {
            return Ok(());
        }
        let lifted = self.rewriter.get(output);
        let lifted = self.rewriter.builder_for(id).reshape(lifted, &sizes[..])?;
        self.rewriter.bind(output, lifted);
        self.rows[output.index()] = None;
        Ok(())
    }
}

/// Ops whose insides are not looked at.
const OPAQUE: &[&str] = &["custom", "host_call", "if", "loop", "own_gradient", "routine"];

/// The slice `op` of `x`, without its bounds for `whole`, which may spell out the batch size.
fn slice_across(g: &mut Builder, op: Typed, x: TensorId, whole: usize) -> Result<TensorId, GraphError> {
    let axes = op.sliced_axes();
    let others = |values: Vec<i64>| -> Vec<_> {
        values.into_iter().zip(&axes).filter(|&(_, &axis)| axis != whole).map(|(value, _)| value).collect()
    };
    let [starts, ends, steps] = [1, 2, 4].map(|at| others(op.ints(at)));
    let axes = others(axes.iter().map(|&axis| axis as i64).collect());
    if axes.is_empty() { Ok(x) } else { g.slice(x, &starts[..], &ends[..], &axes[..], &steps[..]) }
}

fn built_in(op: Typed) -> Obstacle {
    Obstacle::Reason(format!("that size is built into {}", its(op)))
}

fn its(op: Typed) -> String {
    format!("its {}{}", op.name(), op.node.label().map_or_else(String::new, |label| format!(" `{label}`")))
}
