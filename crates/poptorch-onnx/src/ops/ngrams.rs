//! TfIdfVectorizer, on integers. Its n-grams form a trie, which every position of the input walks by binary searches.

use std::collections::{BTreeMap, BTreeSet};

use poptorch_ir::{Combine, Composer, GraphError, TensorId};
use poptorch_tensor::{DType, Tensor, TensorType};

use super::{Built, Outputs, Table};
use crate::error::Result;
use crate::node::Node;
use crate::proto::AttributeKind;

pub(super) const OPS: Table = &[("TfIdfVectorizer", 9, vectorizer)];

fn vectorizer(n: &mut Node) -> Outputs {
    let ([x], mode) = (n.operands()?, n.choice("mode", &["TF", "IDF", "TFIDF"])?);
    let mut count = |name| -> Result<usize> {
        let value = n.int(name)?;
        usize::try_from(n.given(name, value)?).map_err(|_| n.invalid(format!("has a negative `{name}`")))
    };
    let (shortest, longest, skips) = (count("min_gram_length")?, count("max_gram_length")?, count("max_skip_count")?);
    let weights = n.attribute("weights", AttributeKind::Floats)?.map(|list| list.floats.clone());
    let (pool, starts, columns) = (n.ints("pool_int64s")?, n.ints("ngram_counts")?, n.ints("ngram_indexes")?);
    if n.attribute("pool_strings", AttributeKind::Strings)?.is_some_and(|pool| !pool.strings.is_empty()) {
        n.refuse("strings");
        return Ok(Vec::new());
    }
    let columns = n.given("ngram_indexes", columns)?;
    let trie = Trie::new(n.given("pool_int64s", pool)?, n.given("ngram_counts", starts)?, columns);
    let trie = trie.ok_or_else(|| n.invalid("has a pool that does not fit `ngram_counts` and `ngram_indexes`"))?;
    let weights = weights.filter(|weights| mode != "TF" && !weights.is_empty());
    let weights = weights.map(|weights| by_column(n, &weights, columns)).transpose()?;
    n.later([x], [], 1, move |g, [x], []| {
        let dims = g.dims(x);
        let (&[rows, length], true) =
            (&[&[1], &dims[..]].concat()[usize::from(dims.rank() > 1)..], g.dtype(x).is_integer())
        else {
            return Err(g.refuse("its operand must be a vector or a matrix of integers"));
        };
        let x = g.cast(x, DType::I64)?;
        let x = g.reshaped(x, &[rows, length])?;
        let tokens = search(g, &trie.tokens, x)?;
        let mut counts = g.zeros(DType::F32, [rows as i64, trie.width as i64 + 1])?;
        for stride in 1..=length.min(skips.saturating_add(1)) {
            let mut nodes = g.number(0.0, tokens);
            for size in (1..=longest.min(trie.depth)).take_while(|size| (size - 1) * stride < length) {
                nodes = trie.descend(g, nodes, tokens, ((size - 1) * stride, stride))?;
                // A single token is the same at every stride.
                if size >= shortest && (size > 1 || stride == 1) {
                    counts = trie.count(g, counts, nodes)?;
                }
            }
        }
        let mut y = g.slice(counts, [0], [-1], [1], [])?;
        if mode == "IDF" {
            let unit = g.number(1.0, y);
            y = g.min(y, unit)?;
        }
        if let Some(weights) = &weights {
            let mut all = Tensor::zeros(TensorType::new(DType::F32, [trie.width]))?;
            let values = all.values_mut()?;
            weights.iter().for_each(|(&column, &weight)| values[column as usize] = weight);
            let weights = g.constant(all);
            y = g.mul(y, weights)?;
        }
        Ok(vec![g.reshaped(y, &dims.with(dims.rank() - 1, trie.width))?])
    })
}

/// The weight of each output, from those of the n-grams that it counts.
fn by_column(n: &mut Node, weights: &[f32], columns: &[i64]) -> Result<BTreeMap<i64, f32>> {
    if weights.len() != columns.len() {
        return Err(n.invalid(format!("needs a weight for each of its {} n-grams", columns.len())));
    }
    let by_column: BTreeMap<_, _> = columns.iter().copied().zip(weights.iter().copied()).collect();
    if columns.iter().zip(weights).any(|(column, weight)| by_column[column] != *weight) {
        n.refuse("n-grams of different weights that share an output");
    }
    Ok(by_column)
}

/// Node 0 is the root, node `i + 1` ends `edges[i]`, and node -1 is outside the trie.
struct Trie {
    /// Sorted.
    tokens: Vec<i64>,
    /// Sorted: each is its parent node times one more than the number of tokens, plus its token's position from 1.
    edges: Vec<i64>,
    /// For each node, and last for node -1, the output that counts it; or `width` if none does.
    columns: Vec<i64>,
    width: usize,
    depth: usize,
}

impl Trie {
    fn new(pool: &[i64], starts: &[i64], columns: &[i64]) -> Option<Self> {
        let width = columns.iter().min().filter(|&&least| least >= 0).and(columns.iter().max())?.checked_add(1)?;
        let mut grams = Vec::new();
        for (at, &start) in starts.iter().enumerate() {
            let end = starts.get(at + 1).map_or(Ok(pool.len()), |&end| usize::try_from(end)).ok()?;
            let run = pool.get(usize::try_from(start).ok()?..end).filter(|run| run.len() % (at + 1) == 0)?;
            grams.extend(run.chunks(at + 1));
        }
        let counted: BTreeMap<_, _> = grams.iter().copied().zip(columns.get(..grams.len())?).collect();
        let tokens: Vec<_> = pool.iter().copied().collect::<BTreeSet<_>>().into_iter().collect();
        // In this order parents come before their children, and the edges are sorted.
        let prefixes = grams.iter().flat_map(|gram| (1..=gram.len()).map(|size| (size, &gram[..size])));
        let prefixes: Vec<_> = prefixes.collect::<BTreeSet<_>>().into_iter().collect();
        let edge = |&(size, gram): &(usize, &[i64])| {
            let parent = prefixes.binary_search(&(size - 1, &gram[..size - 1])).map_or(0, |at| at + 1);
            (parent * (tokens.len() + 1) + tokens.partition_point(|&token| token <= gram[size - 1])) as i64
        };
        let of_nodes = prefixes.iter().map(|(_, gram)| counted.get(gram).map_or(width, |&&column| column));
        let (edges, columns) =
            (prefixes.iter().map(edge).collect(), [width].into_iter().chain(of_nodes).chain([width]));
        Some(Self { edges, columns: columns.collect(), tokens, width: width.try_into().ok()?, depth: starts.len() })
    }

    /// The nodes that follow `nodes` by the tokens so far `ahead`. Each step down leaves `stride` fewer positions.
    fn descend(&self, g: &mut Composer, nodes: TensorId, tokens: TensorId, (ahead, stride): (usize, usize)) -> Built {
        let nodes = if ahead == 0 { nodes } else { g.slice(nodes, [0], [-(stride as i64)], [1], [])? };
        let (tokens, base) = (g.slice(tokens, [ahead as i64], [i64::MAX], [1], [])?, self.tokens.len() as f64 + 1.0);
        let [zero, outside, base] = [0.0, -1.0, base].map(|number| g.number(number, tokens));
        let parents = g.mul(nodes, base)?;
        let edges = g.add(parents, tokens)?;
        let found = search(g, &self.edges, edges)?;
        let is_missing = g.equal(found, zero)?;
        g.select(is_missing, outside, found)
    }

    fn count(&self, g: &mut Composer, counts: TensorId, nodes: TensorId) -> Built {
        let (columns, shape) = (table(g, &self.columns)?, g.shape(nodes)?);
        let (columns, ones) = (g.gather(columns, nodes, 0)?, g.ones(DType::F32, shape)?);
        g.scatter_elements(counts, columns, ones, 1, Combine::Add)
    }
}

/// The position from 1 of each of `keys` in `sorted`, or 0 if it is not there.
fn search(g: &mut Composer, sorted: &[i64], keys: TensorId) -> Built {
    let (zero, unit, values) = (g.number(0.0, keys), g.number(1.0, keys), table(g, sorted)?);
    if sorted.is_empty() {
        return g.mul(keys, zero);
    }
    let (mut start, mut size) = (zero, sorted.len());
    while size > 1 {
        let half = g.number((size / 2) as f64, keys);
        let middle = g.add(start, half)?;
        let value = g.gather(values, middle, 0)?;
        let is_before = g.less(keys, value)?;
        (start, size) = (g.select(is_before, start, middle)?, size - size / 2);
    }
    let (value, position) = (g.gather(values, start, 0)?, g.add(start, unit)?);
    let is_found = g.equal(value, keys)?;
    g.select(is_found, position, zero)
}

fn table(g: &mut Composer, values: &[i64]) -> Result<TensorId, GraphError> {
    Ok(g.constant(Tensor::new([values.len()], values)?))
}
