//! Einstein summation, as a chain of matrix products.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::compose::{Composed, Composer, Composite};
use crate::error::invalid;
use crate::{Builder, GraphError, ReducedAxes, TensorId};

impl Builder {
    /// NumPy's `einsum`, such as `"bij,bjk->bik"`: with ellipses, diagonals, implicit outputs and broadcasting.
    pub fn einsum(&mut self, equation: &str, operands: &[TensorId]) -> Result<TensorId, GraphError> {
        let checked = Equation::parse(equation, operands.len());
        checked.map_err(|problem| self.blame("einsum", &[], invalid("equation", problem)))?;
        self.apply(Einsum { equation: equation.into() }, operands)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Einsum {
    pub(crate) equation: String,
}

/// A letter's code, or for an axis of the ellipsis its position from that one's end: -1 is the last.
type Label = i64;

const ELLIPSIS: char = '*';

/// The terms as they are written, with one character for an ellipsis.
struct Equation {
    inputs: Vec<String>,
    output: String,
}

impl Equation {
    fn parse(text: &str, operands: usize) -> Result<Self, String> {
        let short = text.replace(' ', "").replace("...", &ELLIPSIS.to_string());
        let (left, right) = short.split_once("->").map_or((&short[..], None), |(left, right)| (left, Some(right)));
        let inputs: Vec<_> = left.split(',').map(String::from).collect();
        let output = right.map(String::from).unwrap_or_else(|| {
            let once = ('A'..='z').filter(|&letter| left.matches(letter).count() == 1);
            [ELLIPSIS].into_iter().chain(once).collect()
        });
        let is_term = |term: &String| term.replacen(ELLIPSIS, "", 1).chars().all(|letter| letter.is_ascii_alphabetic());
        if text.contains(ELLIPSIS) || !inputs.iter().chain([&output]).all(is_term) {
            return Err(format!("each term of `{text}` must be letters, with at most one `...`"));
        }
        if inputs.len() != operands {
            return Err(format!("`{text}` has {} terms for {operands} operands; give one for each", inputs.len()));
        }
        let is_stray = |&letter: &char| output.matches(letter).count() > 1 || !left.contains(letter);
        match output.chars().filter(|&letter| letter != ELLIPSIS).find(is_stray) {
            Some(letter) => Err(format!("`{letter}` must be in an operand of `{text}`, and only once in its output")),
            None => Ok(Self { inputs, output }),
        }
    }
}

/// The labels of `term`, whose ellipsis stands for `hidden` axes.
fn labels(term: &str, hidden: usize) -> Vec<Label> {
    let of = |letter| if letter == ELLIPSIS { -(hidden as Label)..=-1 } else { letter as Label..=letter as Label };
    term.chars().flat_map(of).collect()
}

/// A tensor with a label for each axis.
#[derive(Clone)]
struct Factor {
    tensor: TensorId,
    labels: Vec<Label>,
}

/// The size of each label.
struct Sizes(BTreeMap<Label, usize>);

impl Composite for Einsum {
    fn compose(&self, g: &mut Composer, inputs: &[TensorId]) -> Composed {
        let equation = Equation::parse(&self.equation, inputs.len()).map_err(|problem| g.refuse(problem))?;
        let dtype = g.dtype(inputs[0]);
        let (mut factors, mut sizes) = (Vec::new(), Sizes(BTreeMap::new()));
        for (term, &input) in equation.inputs.iter().zip(inputs) {
            if g.dtype(input) != dtype {
                return Err(g.refuse("its operands must have one element type; cast them"));
            }
            let input = g.widened(input)?;
            factors.push(sizes.admit(g, term, input)?);
        }
        let output = labels(&equation.output, sizes.0.range(..0).count());
        while let Some((first, second)) = sizes.cheapest_pair(&factors, &output) {
            let (right, left) = (factors.remove(second), factors.remove(first));
            let needed = |label: &Label| output.contains(label) || factors.iter().any(|other| other.has(label));
            let left = left.summed(g, |label| needed(label) || right.has(label))?;
            let right = right.summed(g, |label| needed(label) || left.has(label))?;
            let product = sizes.multiply(g, &left, &right, needed)?;
            factors.insert(first, product);
        }
        let last = factors.remove(0).summed(g, |label| output.contains(label))?;
        let result = last.arranged(g, &output, &sizes.of(&output))?;
        Ok(vec![g.cast(result, dtype)?])
    }
}

impl Sizes {
    /// Notes the sizes of an operand. Its factor has no axis of size 1, which is all that broadcasting needs, and no
    /// label twice.
    fn admit(&mut self, g: &mut Composer, term: &str, x: TensorId) -> Result<Factor, GraphError> {
        let dims = g.dims(x);
        let labels = labels(term, (dims.rank() + 1).saturating_sub(term.len()));
        let term = term.replace(ELLIPSIS, "...");
        if labels.len() != dims.rank() {
            return Err(
                g.refuse(format!("the term `{term}` does not fit the shape {dims}; give a letter for each axis"))
            );
        }
        for (axis, (&label, &size)) in labels.iter().zip(dims.iter()).enumerate() {
            let known = self.0.entry(label).or_insert(size);
            let is_square = (0..axis).all(|other| labels[other] != label || dims[other] == size);
            if !is_square || (*known != size && *known != 1 && size != 1) {
                return Err(
                    g.refuse(format!("axis {axis} of `{term}` has size {size}, but its label has {known} before"))
                );
            }
            *known = if size == 1 { *known } else { size };
        }
        let (labels, dims): (Vec<_>, Vec<_>) =
            labels.into_iter().zip(dims.iter()).filter(|(_, size)| **size != 1).unzip();
        let mut factor = Factor { tensor: g.reshaped(x, &dims)?, labels };
        while let Some(at) = (0..factor.labels.len()).find(|&at| factor.labels[..at].contains(&factor.labels[at])) {
            factor = self.diagonal(g, &factor, factor.labels[at])?;
        }
        Ok(factor)
    }

    /// In a flattened cube, the diagonal is evenly spaced.
    fn diagonal(&self, g: &mut Composer, factor: &Factor, label: Label) -> Result<Factor, GraphError> {
        let (repeats, mut labels): (Vec<_>, Vec<_>) = factor.labels.iter().partition(|&&other| other == label);
        let step: usize = (0..repeats.len()).map(|power| self.0[&label].pow(power as u32)).sum();
        let dims = [self.of(&labels), vec![self.count(&repeats)]].concat();
        labels.push(label);
        let flat = factor.arranged(g, &labels, &dims)?;
        Ok(Factor { tensor: g.slice(flat, [0], [i64::MAX], [-1], [step as i64])?, labels })
    }

    /// The two factors whose product is smallest.
    fn cheapest_pair(&self, factors: &[Factor], output: &[Label]) -> Option<(usize, usize)> {
        let pairs = (0..factors.len()).flat_map(|second| (0..second).map(move |first| (first, second)));
        pairs.min_by_key(|&(first, second)| {
            let is_left = |label: &Label| {
                let mut others = (0..factors.len()).filter(|&at| at != first && at != second);
                output.contains(label) || others.any(|at| factors[at].has(label))
            };
            let held = self.0.keys().filter(|label| factors[first].has(label) || factors[second].has(label));
            self.count(&held.copied().filter(is_left).collect::<Vec<_>>())
        })
    }

    fn multiply(
        &self,
        g: &mut Composer,
        left: &Factor,
        right: &Factor,
        needed: impl Fn(&Label) -> bool,
    ) -> Result<Factor, GraphError> {
        let (shared, rows): (Vec<_>, Vec<_>) = left.labels.iter().partition(|label| right.has(label));
        let (batch, depth): (Vec<_>, Vec<_>) = shared.into_iter().partition(needed);
        let columns: Vec<_> = right.labels.iter().copied().filter(|label| !left.has(label)).collect();
        let mut stacked = |factor: &Factor, outer: &[Label], inner: &[Label]| {
            let dims = [self.of(&batch), vec![self.count(outer), self.count(inner)]].concat();
            factor.arranged(g, &[&batch, outer, inner].concat(), &dims)
        };
        let (a, b) = (stacked(left, &rows, &depth)?, stacked(right, &depth, &columns)?);
        let product = match (depth.is_empty(), rows.is_empty() && columns.is_empty()) {
            (true, _) => g.mul(a, b)?,
            // A stack of dot products would fill one lane of each of the matmul's tiles.
            (false, true) => {
                let dims = g.dims(a);
                let b = g.reshaped(b, &dims)?;
                let terms = g.mul(a, b)?;
                g.reduce_sum(terms, [-1], ReducedAxes::Keep)?
            }
            (false, false) => g.matmul(a, b)?,
        };
        let labels = [batch, rows, columns].concat();
        Ok(Factor { tensor: g.reshaped(product, &self.of(&labels))?, labels })
    }

    fn of(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().map(|label| self.0[label]).collect()
    }

    fn count(&self, labels: &[Label]) -> usize {
        self.of(labels).into_iter().fold(1, usize::saturating_mul)
    }
}

impl Factor {
    fn has(&self, label: &Label) -> bool {
        self.labels.contains(label)
    }

    /// Its axes in the `order` of their labels, under the shape `dims`.
    fn arranged(&self, g: &mut Composer, order: &[Label], dims: &[usize]) -> Result<TensorId, GraphError> {
        let mut axes: Vec<_> = (0..self.labels.len() as i64).collect();
        axes.sort_by_key(|&axis| order.iter().position(|&label| label == self.labels[axis as usize]));
        let turned = if axes.is_sorted() { self.tensor } else { g.transpose(self.tensor, &axes)? };
        g.reshaped(turned, dims)
    }

    /// Summed along every axis that is not `kept`.
    fn summed(mut self, g: &mut Composer, kept: impl Fn(&Label) -> bool) -> Result<Self, GraphError> {
        let axes: Vec<_> = (0..).zip(&self.labels).filter(|(_, label)| !kept(label)).map(|(axis, _)| axis).collect();
        if !axes.is_empty() {
            self.tensor = g.reduce_sum(self.tensor, &axes[..], ReducedAxes::Drop)?;
            self.labels.retain(kept);
        }
        Ok(self)
    }
}
