//! Seeded random graphs against the plain loops. Set `POPTORCH_RANDOM_GRAPHS` to try more of them.

use poptorch_compiler::{Conv, DType, Pool, ReducedAxes, TensorId};
use poptorch_tests::{Built, Case, assert_like_plain_loops};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// Around the widths of vectors and register tiles.
const SIZES: &[usize] = &[1, 2, 3, 4, 5, 7, 8, 17];
const MOST_ELEMENTS: usize = 3000;

#[test]
fn random_graphs_match_the_plain_loops() {
    let count = std::env::var("POPTORCH_RANDOM_GRAPHS").map_or(120, |count| count.parse().unwrap());
    let mut trained = 0;
    for seed in 0..count {
        let mut maker = Maker { g: Case::new(DType::F32), random: ChaCha8Rng::seed_from_u64(seed), made: Vec::new() };
        maker.make().unwrap();
        let case = format!("seed {seed}:\n{}", maker.g.graph());
        trained += u64::from(assert_like_plain_loops(&case, maker.g.graph(), &maker.g.inputs));
    }
    assert!(trained > count / 2, "most graphs must have a gradient, but only {trained} do");
}

struct Maker {
    g: Case,
    random: ChaCha8Rng,
    made: Vec<TensorId>,
}

impl Maker {
    fn make(&mut self) -> Built<()> {
        let shape: Vec<_> = (0..self.random.random_range(1..=4)).map(|_| self.size()).collect();
        let first = self.source(&shape);
        self.made.push(first);
        for _ in 0..self.random.random_range(3..14) {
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
        match self.random.random_range(0..17) {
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
            14 | 15 if rank > 2 => {
                let taps: Vec<_> = (2..rank).map(|_| self.random.random_range(1..=3)).collect();
                let (filters, bias) = (self.source(&[&[size, shape[1]], &taps[..]].concat()), self.source(&[size]));
                let conv = Conv::default().padding(1).strides(&[self.random.random_range(1..=2)]);
                self.g.conv(x, filters, Some(bias), conv)
            }
            16 if rank > 2 => self.g.pool(x, Pool::average(&vec![2; rank - 2]).padding(1)),
            _ => self.g.neg(x),
        }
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
