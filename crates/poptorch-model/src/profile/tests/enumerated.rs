//! The arithmetic, against a visit to every element.

use std::collections::{BTreeMap, BTreeSet};

use poptorch_primitive::{
    AxisKind, Computation, Contraction, Expr, Layout, Map, Pool, Pooling, Primitive, Product, Reduce, Reduction,
    Region, Rounding, Span, View, Window,
};
use poptorch_program::ipu::cost::Traffic;
use poptorch_program::ipu::{Blocks, Grid, IpuTarget, Mapping, Split, TileProgram, TileProgramBuilder};
use poptorch_program::{Cut, Operand, Storage};
use poptorch_tensor::{DType, Shape, TensorType};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::profile::parts::Parts;
use crate::profile::traffic::Exchanges;

#[test]
fn traffic_is_what_a_visit_to_every_element_finds() {
    let (mut paired, mut crossing) = (0, 0);
    for seed in 0..4000 {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let target = IpuTarget::default().with_ipus(random.random_range(1..4)).with_tiles(random.random_range(1..8));
        let mut case = Case { random, tiles: target.tiles(), program: TileProgramBuilder::new(target).unwrap() };
        let work = case.work();
        let program = case.program.draft();

        let mut exchanges = Exchanges::new(program);
        let stored: Vec<_> = work.operands.iter().map(|operand| program.variable(operand.variable).ty.dtype).collect();
        // The same work from another tile comes first, so that what it leaves in the caches is tested too.
        let (mut parts, mut turned) = (Parts::new(), work.clone());
        turned.grid = turned.grid.rotated(seed as usize);
        parts.add(program, &turned, &stored, &mut Exchanges::new(program));
        let vertices = parts.add(program, &work, &stored, &mut exchanges);
        assert!(vertices.iter().map(|vertex| vertex.tile).eq(work.grid.blocks().map(|(_, tile)| tile)), "seed {seed}");
        let (inputs, mut buffers) = (work.inputs().len(), Vec::new());
        for (mut found, operands) in [(exchanges.before, 0..inputs), (exchanges.after, inputs..work.operands.len())] {
            let mut seen = Seen::new(program.target());
            operands.for_each(|operand| seen.add(program, &work, operand, &mut buffers));
            assert_eq!(found.tiles.is_empty(), found.bytes == 0, "seed {seed}");
            found.tiles.resize(case.tiles, Traffic::default());
            found.ipus.resize(program.target().ipus, [0; 2]);
            assert_eq!((&found.tiles, &found.ipus), (&seen.tiles, &seen.ipus), "seed {seed}: {work:?} {program:?}");
            assert_eq!(found.bytes, seen.bytes, "seed {seed}");
            paired += usize::from(seen.tiles.iter().any(|tile| tile.paired_bytes > 0));
            crossing += usize::from(seen.ipus[0][0] > 0);
        }
        buffers.sort_unstable();
        exchanges.buffers.sort_unstable();
        assert_eq!(exchanges.buffers, buffers, "seed {seed}");
    }
    assert!(paired > 100 && crossing > 100, "only {paired} cases have pairs, and {crossing} cross between IPUs");
}

struct Seen {
    tiles: Vec<Traffic>,
    ipus: Vec<[u64; 2]>,
    bytes: u64,
}

impl Seen {
    fn new(target: &IpuTarget) -> Self {
        Self { tiles: vec![Traffic::default(); target.tiles()], ipus: vec![[0; 2]; target.ipus], bytes: 0 }
    }

    fn add(&mut self, program: &TileProgram, work: &Blocks, at: usize, buffers: &mut Vec<(usize, u64)>) {
        let (operand, is_read) = (&work.operands[at], at < work.inputs().len());
        let variable = program.variable(operand.variable);
        let (size, ipu) = (variable.ty.dtype.size() as u64, |tile: usize| tile / program.target().tiles_per_ipu);
        let mut keepers = vec![usize::MAX; variable.ty.shape.elements()];
        for piece in variable.mapping.pieces() {
            let flat = Layout::row_major(&piece.shape());
            piece.blocks().for_each(|(block, tile)| block.for_each(|at| keepers[flat.position(at) as usize] = tile));
        }

        let mut boxes = BTreeMap::<_, (Vec<usize>, Vec<usize>)>::new();
        for (number, (block, tile)) in work.grid.blocks().enumerate() {
            let (region, shift) =
                (work.distinct_region(at, &block), if is_read { 0 } else { work.output_shift(number) });
            let corners: Vec<_> = region.iter().map(|range| (range.start, range.end)).collect();
            let (kept, users) = boxes.entry((corners, shift)).or_default();
            kept.clear();
            region.for_each(|index| kept.push(keepers[operand.layout.position(index) as usize + shift]));
            users.push(tile);
        }
        for (kept, users) in boxes.values() {
            let bytes =
                |counts: &dyn Fn(usize) -> bool| size * kept.iter().filter(|&&tile| counts(tile)).count() as u64;
            let senders: BTreeSet<_> = kept.iter().copied().collect();
            for (place, &user) in users.iter().enumerate().filter(|&(_, &user)| bytes(&|tile| tile != user) > 0) {
                let moved = bytes(&|tile| tile != user);
                self.note(user, is_read, moved, senders.iter().filter(|&&tile| tile != user).count() as u64);
                self.bytes += moved;
                buffers.push((user, bytes(&|_| true)));
                let count = |users: &[usize], tile| users.iter().filter(|&&user| user == tile).count();
                if is_read && ipu(user) == ipu(user ^ 1) && count(&users[..place], user) < count(users, user ^ 1) {
                    self.tiles[user].paired_bytes += bytes(&|tile| tile / 2 != user / 2);
                }
            }
            for &keeper in senders.iter().filter(|&&keeper| users.iter().any(|&user| user != keeper)) {
                let own = bytes(&|tile| tile == keeper);
                self.note(keeper, !is_read, own, 1);
                for far in
                    users.iter().map(|&user| ipu(user)).filter(|&far| far != ipu(keeper)).collect::<BTreeSet<_>>()
                {
                    self.ipus[ipu(keeper)][usize::from(!is_read)] += own;
                    self.ipus[far][usize::from(is_read)] += own;
                }
            }
        }
    }

    fn note(&mut self, tile: usize, receives: bool, bytes: u64, messages: u64) {
        let traffic = &mut self.tiles[tile];
        if receives {
            traffic.received_bytes += bytes;
            traffic.received_messages += messages;
        } else {
            traffic.sent_bytes += bytes;
            traffic.sent_messages += messages;
        }
    }
}

struct Case {
    random: ChaCha8Rng,
    tiles: usize,
    program: TileProgramBuilder,
}

impl Case {
    fn work(&mut self) -> Blocks {
        let (rank, same) = (self.random.random_range(0..4), Expr::identity(DType::F32));
        let mut sizes = |rank: usize| (0..rank).map(|_| self.random.random_range(1..7)).collect::<Vec<usize>>();
        let (primitive, inputs): (Primitive, _) = match (sizes(1)[0], sizes(rank), sizes(4)) {
            (1 | 2, shape, _) => (Map::new(&shape[..], same).into(), vec![shape]),
            (3, _, shape) => (Reduce::new(Reduction::Sum, &[0, 2], same).into(), vec![shape]),
            (4, _, size) => {
                let windows = vec![Window::new(3, 2, 1, (1, 1)); 2];
                (Pool::new(Pooling::Max, windows, Rounding::Floor).into(), vec![size])
            }
            (_, _, size) => {
                let factors = vec![size[..3].to_vec(), vec![size[0], size[2], size[3]]];
                (Contraction::new(Product::Matmul, same).into(), factors)
            }
        };
        let inputs = inputs.into_iter().map(|shape| TensorType::new(DType::F32, shape)).collect();
        let computation = Computation::new(primitive, inputs).unwrap();
        let splits: Vec<_> = computation
            .space()
            .iter()
            .map(|axis| match axis.kind {
                AxisKind::Whole => Split::whole(axis.size),
                _ if self.random.random_ratio(1, 8) => self.halves(axis.size).0,
                _ => self.split(axis.size),
            })
            .collect();
        let mut work = Blocks::new(computation.clone(), Vec::new(), self.grid(splits));
        work.operands = computation.inputs().iter().map(|ty| self.input(&ty.shape)).collect();
        let shape = &computation.outputs()[0].shape;
        let output = match work.partials() {
            0 | 1 => self.strided(shape),
            partials => {
                let layout = Layout::dense(shape, &self.order(shape.rank()));
                self.operand(&[&[partials], &shape[..]].concat(), layout)
            }
        };
        work.operands.push(output);
        work
    }

    fn input(&mut self, shape: &Shape) -> Operand {
        let shrunk: Vec<_> = shape.iter().map(|&size| if self.random.random_bool(0.5) { size } else { 1 }).collect();
        match self.random.random_range(0..8) {
            0 | 1 => {
                let Operand { variable, layout, .. } = self.strided(&shrunk);
                Operand::new(variable, View::Broadcast(shape.clone()).apply(&layout).unwrap())
            }
            // Axes that interleave, as the windows of a buffer do.
            2 => {
                let stored: Shape = shape.iter().map(|size| size.div_ceil(2)).collect();
                let layout = Layout::holding(shape, &Region::whole(&stored), &self.order(shape.rank()));
                self.operand(&[layout.extent().end as usize], layout)
            }
            _ => self.strided(shape),
        }
    }

    /// A transposed, stepped and reversed slice.
    fn strided(&mut self, shape: &[usize]) -> Operand {
        let (sizes, spans): (Vec<_>, Vec<_>) = shape
            .iter()
            .map(|&count| {
                let step = *[1, 1, 1, 1, -1, 2, -3_isize].choose(&mut self.random).unwrap();
                let [before, after] = [(); 2].map(|()| *[0, 0, 0, 1, 2].choose(&mut self.random).unwrap());
                let reach = (count - 1) * step.unsigned_abs();
                (before + reach + 1 + after, Span::new(if step < 0 { before + reach } else { before }, count, step))
            })
            .unzip();
        let order = self.order(shape.len());
        let stored: Vec<_> = order.iter().map(|&axis| sizes[axis]).collect();
        self.operand(&stored, Layout::dense(&sizes, &order).slice(&spans))
    }

    fn operand(&mut self, stored: &[usize], layout: Layout) -> Operand {
        let ty = TensorType::new(*[DType::F32, DType::F16].choose(&mut self.random).unwrap(), stored);
        let mapping = self.mapping(stored);
        Operand::new(self.program.variable("v", Storage::Scratch, ty, mapping).variable, layout)
    }

    fn mapping(&mut self, stored: &[usize]) -> Mapping {
        let shape = self.reshaped(stored);
        let mut splits: Vec<_> = shape.iter().map(|&size| self.split(size)).collect();
        if shape.is_empty() || self.random.random_bool(0.6) {
            return self.grid(splits).into();
        }
        let axis = self.random.random_range(0..shape.len());
        if axis == 0 && self.random.random_bool(0.5) {
            // The first rows by their axes, and the rest as one run.
            let (rows, elements) = (shape[0] / 2, shape.iter().product());
            splits[0] = Split::listed(shape[0], [(0..rows, 1)]).unwrap();
            let rest = Split::listed(elements, [(elements / shape[0] * rows..elements, 2)]).unwrap();
            return Mapping::new([self.grid(splits), self.grid(vec![rest])]);
        }
        let (mut others, halves) = (splits.clone(), self.halves(shape[axis]));
        (splits[axis], others[axis]) = halves;
        Mapping::new([self.grid(splits), self.grid(others)])
    }

    /// The same shape, or one with neighbouring axes merged and factored afresh.
    fn reshaped(&mut self, stored: &[usize]) -> Vec<usize> {
        let (merging, mut shape, mut left) = (*[0.0, 0.4, 1.0].choose(&mut self.random).unwrap(), Vec::new(), 1);
        for (axis, &size) in stored.iter().enumerate() {
            left *= size;
            if axis + 1 == stored.len() || !self.random.random_bool(merging) {
                while self.random.random_bool(merging / 2.0) {
                    let divisors: Vec<_> = (1..=left).filter(|&divisor| left.is_multiple_of(divisor)).collect();
                    shape.push(*divisors.choose(&mut self.random).unwrap());
                    left /= shape[shape.len() - 1];
                }
                shape.push(std::mem::replace(&mut left, 1));
            }
        }
        shape
    }

    fn split(&mut self, size: usize) -> Split {
        let [parts, grain, stride] = [1..4, 1..3, 0..5].map(|range| self.random.random_range(range));
        Split::even(Cut::new(size, parts, grain), stride)
    }

    /// Two splits, each of which has gaps where the other has parts.
    fn halves(&mut self, size: usize) -> (Split, Split) {
        let cut = Cut::new(size, self.random.random_range(1..6), 1);
        let parts: Vec<_> =
            (0..cut.parts()).map(|number| (cut.part(number), self.random.random_range(0..30))).collect();
        let (one, other): (Vec<_>, Vec<_>) = parts.into_iter().partition(|(_, offset)| offset % 3 > 0);
        (Split::listed(size, one).unwrap(), Split::listed(size, other).unwrap())
    }

    fn grid(&mut self, splits: Vec<Split>) -> Grid {
        let first = self.random.random_range(0..self.tiles.div_ceil(2));
        Grid::new(splits, first..self.tiles).rotated(self.random.random_range(0..9))
    }

    fn order(&mut self, rank: usize) -> Vec<usize> {
        let mut order: Vec<_> = (0..rank).collect();
        order.shuffle(&mut self.random);
        order
    }
}
