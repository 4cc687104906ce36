//! Seeded random graphs.

use poptorch_compiler::{Conv, DType, Pool, ReducedAxes, Tensor, TensorId};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::{Built, Case};

/// Around the widths of vectors and register tiles.
const SIZES: &[usize] = &[1, 2, 3, 4, 5, 7, 8, 17];
const MOST_ELEMENTS: usize = 3000;

/// A small graph with outputs and a loss. With fewer `ops`, a seed gives the start of the same graph.
pub fn random_graph(dtype: DType, seed: u64, ops: usize) -> Case {
    let mut maker = Maker { g: Case::new(dtype), random: ChaCha8Rng::seed_from_u64(seed), made: Vec::new() };
    maker.make(ops).unwrap();
    maker.g
}

struct Maker {
    g: Case,
    random: ChaCha8Rng,
    made: Vec<TensorId>,
}

impl Maker {
    fn make(&mut self, ops: usize) -> Built<()> {
        let shape: Vec<_> = (0..self.random.random_range(1..=4)).map(|_| self.size()).collect();
        let first = self.source(&shape);
        self.made.push(first);
        for _ in 0..ops {
            // Mostly the latest tensor, for long chains; sometimes an older one, for tensors with several readers.
            let x = if self.random.random_bool(0.7) { self.made[self.made.len() - 1] } else { self.any() };
            let y = self.op(x)?;
            if self.g.shape_of(y).iter().product::<usize>() <= MOST_ELEMENTS {
                self.made.push(y);
            }
        }
        let outputs = [self.made[self.made.len() - 1], self.any(), self.any()];
        self.g.conclude(&outputs[..self.random.random_range(1..=3)])
    }

    /// A random op on `x`, which has at least one axis, as the result has.
    fn op(&mut self, x: TensorId) -> Built {
        let shape = self.g.shape_of(x);
        let (rank, at) = (shape.len(), self.random.random_range(0..shape.len()));
        let (axis, size) = (at as i64, self.size());
        match self.random.random_range(0..25) {
            0 => self.g.relu(x),
            1 => self.g.tanh(x),
            2 => self.partner(&shape).and_then(|other| self.g.add(other, x)),
            3 => self.partner(&shape).and_then(|other| self.g.mul(x, other)),
            4 | 5 if rank > 1 => {
                let other = self.source(&[shape[rank - 1], size]);
                self.g.matmul(x, other)
            }
            6 => {
                let mut order: Vec<_> = (0..rank as i64).collect();
                order.shuffle(&mut self.random);
                self.g.transpose(x, &order)
            }
            7 => {
                let mut sizes: Vec<_> = shape.iter().map(|&size| size as i64).collect();
                sizes.shuffle(&mut self.random);
                self.g.reshape(x, &sizes[..])
            }
            8 => self.g.flatten(x, axis),
            9 => {
                let (start, step) =
                    (self.random.random_range(0..shape[at]), *[-2, -1, 1, 2].choose(&mut self.random).unwrap());
                self.g.slice(x, [start as i64], [step * 9999], [axis], [step])
            }
            10 => {
                let other = self.source(&[&shape[..at], &[size], &shape[at + 1..]].concat());
                self.g.concat(&[other, x], axis)
            }
            11 => self.g.pad(x, &(0..2 * rank).map(|_| self.random.random_range(0..2)).collect::<Vec<i64>>()[..]),
            12 => self.g.reduce_mean(x, [axis], if rank > 2 { ReducedAxes::Drop } else { ReducedAxes::Keep }),
            13 => self.g.softmax(x, axis),
            14..=16 if rank > 2 => self.conv(x, &shape),
            17 if rank > 2 => self.g.pool(x, Pool::average(&vec![2; rank - 2]).padding(1)),
            18 if rank > 2 => {
                let (taps, stride) = (vec![self.random.random_range(2..=3); rank - 2], self.random.random_range(1..=2));
                self.g.pool(x, Pool::max(&taps).padding(1).strides(&[stride]))
            }
            19 | 20 => {
                let rows = shape[at] as i64;
                let indices: Vec<_> = (0..size).map(|_| self.random.random_range(-rows..rows)).collect();
                let indices = self.g.given(Tensor::new([size], &indices).unwrap());
                self.g.gather(x, indices, axis)
            }
            21 => {
                let axes: Vec<_> = (0..rank as i64).filter(|&other| other == axis || self.random.random()).collect();
                self.g.reduce_mean(x, &axes[..], ReducedAxes::Keep)
            }
            22 if rank < 4 => {
                let sizes: Vec<_> = [size].iter().chain(&shape).map(|&size| size as i64).collect();
                self.g.expand(x, &sizes[..])
            }
            // Bounded, or the gradient of a shift, which is zero, would be the rounding error of large terms.
            23 => self.g.log_softmax(x, axis).and_then(|x| self.g.tanh(x)),
            _ => self.g.neg(x),
        }
    }

    fn conv(&mut self, x: TensorId, shape: &[usize]) -> Built {
        let divisors: Vec<_> = (1..=shape[1]).filter(|&groups| shape[1].is_multiple_of(groups)).collect();
        let groups = if self.random.random_bool(0.6) { 1 } else { *divisors.choose(&mut self.random).unwrap() };
        let (padding, dilation) = (self.random.random_range(0..=2), self.random.random_range(1..=2));
        let most_taps = |size: usize| ((size + 2 * padding - 1) / dilation + 1).min(3);
        let taps: Vec<_> = shape[2..].iter().map(|&size| self.random.random_range(1..=most_taps(size))).collect();
        let count = self.size().div_ceil(groups) * groups;
        let (filters, bias) = (self.source(&[&[count, shape[1] / groups], &taps[..]].concat()), self.source(&[count]));
        let conv = Conv::default().groups(groups).padding(padding).dilations(&[dilation]);
        self.g.conv(x, filters, Some(bias), conv.strides(&[self.random.random_range(1..=3)]))
    }

    /// An earlier tensor of this shape, or a new one that broadcasts to it.
    fn partner(&mut self, shape: &[usize]) -> Built {
        let alike: Vec<_> = self.made.iter().copied().filter(|&tensor| self.g.shape_of(tensor) == shape).collect();
        if self.random.random_bool(0.5) {
            // Bounded, so that products do not grow without limit.
            return self.g.tanh(*alike.choose(&mut self.random).unwrap());
        }
        let tail = &shape[self.random.random_range(0..=shape.len())..];
        let narrowed: Vec<_> = tail.iter().map(|&size| if self.random.random_bool(0.3) { 1 } else { size }).collect();
        Ok(self.source(&narrowed))
    }

    fn source(&mut self, shape: &[usize]) -> TensorId {
        if self.random.random_bool(0.7) { self.g.w(shape) } else { self.g.x(shape) }
    }

    fn any(&mut self) -> TensorId {
        *self.made.choose(&mut self.random).unwrap()
    }

    fn size(&mut self) -> usize {
        *SIZES.choose(&mut self.random).unwrap()
    }
}
