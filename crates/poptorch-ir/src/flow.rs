//! Branches and loops whose bodies are graphs with open shapes.
//!
//! Inlining a body lets its shapes change, and gives it a gradient. Where neither is needed, a long loop is *rolled*:
//! its body is compiled once, as that of [`Builder::repeat`] is.

use poptorch_tensor::{DType, Tensor};

use crate::calls::control::Looping;
use crate::limits::MOST_UNROLLED;
use crate::{Builder, Composer, Graph, GraphError, Input, NodeKind, TensorId};

/// A loop of up to this many trips is unrolled, so that work can be fused and folded across them.
const SHORT: u64 = 32;

/// A limit from here on stands for none.
const UNLIMITED: u64 = i32::MAX as u64;

/// A loop that must outlast [`MOST_UNROLLED`] gets this many trips for its shapes to settle, so that it can be rolled.
const SETTLED: u64 = 1 << 10;

/// A loop between two trips.
struct Progress<'a> {
    body: &'a Graph,
    captures: &'a [TensorId],
    trip: u64,
    condition: TensorId,
    carried: Vec<TensorId>,
    /// The parts so far of each stacked result.
    stacks: Vec<Vec<TensorId>>,
}

impl Composer<'_> {
    /// The outputs of `then` if `condition`, a single boolean, is true, and otherwise those of `otherwise`.
    ///
    /// The condition is made [`known`](Self::known), and one graph is [inlined](Self::inline) on `operands`.
    pub fn branch(
        &mut self,
        condition: TensorId,
        then: &Graph,
        otherwise: &Graph,
        operands: &[TensorId],
    ) -> Result<Vec<TensorId>, GraphError> {
        let condition = self.single_boolean(condition)?;
        if self.is_rolling && self.graph.constant(condition).is_none() {
            let (then, otherwise) = (self.apart(then, operands, &[])?, self.apart(otherwise, operands, &[])?);
            return self.if_else(condition, |g| g.inline(&then, operands), |g| g.inline(&otherwise, operands));
        }
        let holds = is_true(&self.known("condition", condition)?);
        self.inline(if holds { then } else { otherwise }, operands)
    }

    /// Runs `body` while its condition holds, at most `limit` times. Gives what it carries, then what it stacks.
    ///
    /// Its inputs are the trip's number, an `i64` scalar, then the values that are carried, which start as `initial`
    /// and may change their shapes, then `captures`. Its outputs are the condition for the next trip, then the values
    /// to carry, then any others, which are stacked along a new first axis. `condition` is that for the first trip.
    pub fn iterate(
        &mut self,
        body: &Graph,
        limit: u64,
        condition: TensorId,
        initial: &[TensorId],
        captures: &[TensorId],
    ) -> Result<Vec<TensorId>, GraphError> {
        let stacked = body.outputs().len().checked_sub(1 + initial.len());
        let stacked = stacked.filter(|_| body.inputs().count() == 1 + initial.len() + captures.len());
        let stacked = stacked.ok_or_else(|| self.refuse("its body must take and give each value that it carries"))?;
        let (condition, stacks) = (self.single_boolean(condition)?, vec![Vec::new(); stacked]);
        let mut at = Progress { body, captures, trip: 0, condition, carried: initial.to_vec(), stacks };
        while at.trip < limit && self.graph.constant(at.condition).is_none_or(is_true) {
            let is_long = at.trip >= SHORT || (SHORT + 1..UNLIMITED).contains(&limit);
            // Shapes that change at first may settle, so it is tried again now and then.
            let is_due = (at.trip == 0 || at.trip.is_power_of_two()) && !self.graph.is_for_training;
            if is_due && (is_long || self.graph.constant(at.condition).is_none()) && self.roll(&mut at, limit)? {
                break;
            }
            if !self.unroll_trip(&mut at, limit)? {
                break;
            }
        }
        if at.stacks.iter().any(Vec::is_empty) {
            at.stacks = self.empty_stacks(&at)?;
        }
        for parts in &at.stacks {
            at.carried.push(self.concat(parts, 0)?);
        }
        Ok(at.carried)
    }

    /// Adds one more trip, unless the condition has ended the loop.
    fn unroll_trip(&mut self, at: &mut Progress, limit: u64) -> Result<bool, GraphError> {
        let latest = at.stacks.iter().filter_map(|parts| parts.last().copied());
        let results: Vec<_> = at.carried.iter().map(|&x| self.last_item(x)).chain(latest).collect();
        self.begin_op();
        self.hold(at.carried.iter().copied());
        let goes_on = self.pin("condition", at.condition, &results).map_err(|problem| self.fail(problem))?;
        self.release(at.carried.iter().copied());
        if !is_true(&goes_on) {
            return Ok(false);
        }
        let is_constant = self.graph.constant(at.condition).is_some();
        let is_doomed = at.trip == SETTLED && limit > MOST_UNROLLED && is_constant && has_fixed_condition(at.body);
        if is_doomed || at.trip == MOST_UNROLLED {
            return Err(self.refuse(format!(
                "it does not end within {MOST_UNROLLED} trips, which is all that a loop may take if it is trained or \
                 its shapes change; check its condition and its number of trips"
            )));
        }
        let trip = self.trip_number(at.trip);
        let outputs = self.inline(at.body, &[&[trip], &at.carried[..], at.captures].concat())?;
        let (carried, stacked) = outputs[1..].split_at(at.carried.len());
        (at.trip, at.condition, at.carried) = (at.trip + 1, self.single_boolean(outputs[0])?, carried.to_vec());
        for (parts, &part) in at.stacks.iter_mut().zip(stacked) {
            parts.push(self.unsqueeze(part, [0])?);
            self.hold(parts.last().copied());
        }
        Ok(true)
    }

    /// Adds all the trips that are left as one op, if the body keeps its types and needs no values to be pinned.
    fn roll(&mut self, at: &mut Progress, limit: u64) -> Result<bool, GraphError> {
        let (first, count) = (self.trip_number(at.trip), at.carried.len());
        // Whatever is wrong with the body is met again, and in its place, when that is unrolled.
        let Ok(body) = self.apart(at.body, at.captures, &[&[first], &at.carried[..]].concat()) else {
            return Ok(false);
        };
        let results: Vec<_> = body.outputs().map(|(_, result)| result).collect();
        let keeps_types = at.carried.iter().zip(&results[1..]).all(|(&x, &y)| self.graph.ty(x) == body.ty(y));
        if !keeps_types || body.ty(results[0]).is_none_or(|ty| ty.dtype != DType::Bool || ty.shape.elements() != 1) {
            return Ok(false);
        }
        let (mut trips, draws, captures) = (limit - at.trip, self.inlining.draws, at.captures);
        let run = |g: &mut Builder, trip, carried: &[TensorId]| {
            // A loop that is run twice must draw the same numbers.
            g.inlining.draws = draws;
            let trip = g.add(trip, first)?;
            g.inline(&body, &[&[trip], carried, captures].concat())
        };
        if self.graph.constant(at.condition).is_none() || !body.constant(results[0]).is_some_and(is_true) {
            let (zero, one) = (self.trip_number(0), self.trip_number(1));
            let initial = [&[at.condition, zero], &at.carried[..]].concat();
            let last = self.looped(Looping::While, trips, &initial, |g, trip, carried| {
                let outputs = run(g, trip, &carried[2..])?;
                Ok([&[g.reshape(outputs[0], [])?, g.add(trip, one)?], &outputs[1..=count]].concat())
            })?;
            if at.stacks.is_empty() {
                at.carried = last[2..].to_vec();
                return Ok(true);
            }
            // The stacks must have their sizes before they are filled.
            trips = self.known_ints("number of trips", last[1])?[0].unsigned_abs();
        }
        if trips > 0 {
            let looping = Looping::Stacking(at.stacks.len());
            let last = self.looped(looping, trips, &at.carried, |g, trip, x| Ok(run(g, trip, x)?[1..].to_vec()))?;
            at.stacks.iter_mut().zip(&last[count..]).for_each(|(parts, &part)| parts.push(part));
            at.carried = last[..count].to_vec();
        }
        Ok(true)
    }

    /// The stacks of a loop with no trips. Where the body cannot tell their shapes without running, they are vectors.
    fn empty_stacks(&mut self, at: &Progress) -> Result<Vec<Vec<TensorId>>, GraphError> {
        let trip = self.trip_number(0);
        let body = self.apart(at.body, at.captures, &[&[trip], &at.carried[..]].concat()).ok();
        let stack = |number: usize| {
            let ty = body.as_ref().and_then(|body| body.ty(body.outputs[1 + at.carried.len() + number].1));
            let sizes = ty.iter().flat_map(|ty| ty.shape.iter().map(|&size| size as i64));
            let sizes: Vec<_> = [0].into_iter().chain(sizes).collect();
            Ok(vec![self.zeros(ty.map_or(DType::F32, |ty| ty.dtype), &sizes[..])?])
        };
        (0..at.stacks.len()).map(stack).collect()
    }

    /// `body`, specialised on its own to the types of `arguments`, and then to `captures`, which may be constants.
    fn apart(&self, body: &Graph, captures: &[TensorId], arguments: &[TensorId]) -> Result<Graph, GraphError> {
        let mut g = Builder { is_specialising: true, is_rolling: true, ..Builder::new() };
        g.graph = self.graph.successor();
        let mut operands = Vec::new();
        for (at, &x) in arguments.iter().chain(captures).enumerate() {
            let ty = self.ty(x);
            let input = g.graph.push(NodeKind::Input(Input::of_type("", &ty)), &[], [Some(ty)], None)[0];
            let value = self.graph.constant(x).filter(|_| at >= arguments.len());
            operands.push(value.map_or(input, |value| g.constant(value.clone())));
        }
        let has_lists = arguments.iter().chain(captures).any(|&x| self.is_handle(x));
        let outputs = Some(&operands).filter(|_| !has_lists).map(|operands| g.inline(body, operands)).transpose()?;
        let outputs = outputs.filter(|outputs| outputs.iter().all(|&x| !g.is_handle(x)));
        let outputs = outputs.ok_or_else(|| self.refuse("a body that takes or gives a list has to be inlined"))?;
        g.graph.outputs = outputs.into_iter().map(|output| (String::new(), output)).collect();
        Ok(g.finish())
    }

    fn trip_number(&mut self, trip: u64) -> TensorId {
        self.constant(Tensor::scalar(DType::I64, trip.cast_signed()))
    }

    fn single_boolean(&mut self, x: TensorId) -> Result<TensorId, GraphError> {
        let ty = self.ty(x);
        if ty.dtype != DType::Bool || ty.shape.elements() != 1 {
            return Err(self.refuse(format!("its condition must be a single boolean, but is {ty}")));
        }
        let x = self.with_pinned(&[x])[0];
        self.reshaped(x, &[])
    }
}

/// Whether the condition that `body` gives depends on nothing that it takes.
fn has_fixed_condition(body: &Graph) -> bool {
    let needed = body.ancestors(body.outputs().take(1).map(|(_, condition)| condition));
    body.inputs().all(|(input, _)| !needed[body.producer(input).index()])
}

fn is_true(value: &Tensor) -> bool {
    value.scalars().all(|value| value.is_true())
}
