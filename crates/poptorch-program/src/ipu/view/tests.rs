//! Grids through views, against the tile of each element by itself.

use poptorch_primitive::{Layout, Region, Span, View};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::Cut;
use crate::ipu::{Grid, Mapping, Split};

/// Random choices, from which one case is made.
#[derive(Debug)]
struct Dice(std::vec::IntoIter<usize>);

impl Dice {
    fn roll(&mut self, sides: usize) -> usize {
        self.0.next().unwrap_or(0) % sides
    }

    fn shape_of(&mut self, mut elements: usize) -> Vec<usize> {
        let mut shape = Vec::new();
        for _ in 0..self.roll(4) {
            let divisors: Vec<_> = (1..=elements).filter(|&size| elements.is_multiple_of(size)).collect();
            shape.push(divisors[self.roll(divisors.len())]);
            elements /= shape[shape.len() - 1];
        }
        shape.extend((elements > 1).then_some(elements));
        shape
    }

    fn grid(&mut self, shape: &[usize]) -> Grid {
        let split = |&size: &usize| {
            let even = Split::even(Cut::new(size, 1 + self.roll(5), 1 + self.roll(3)), self.roll(6));
            let with_gaps = even.parts().filter(|_| self.roll(4) > 0).collect::<Vec<_>>();
            if self.roll(4) == 0 { Split::listed(size, with_gaps).unwrap() } else { even }
        };
        Grid::new(shape.iter().map(split).collect::<Vec<_>>(), 3..26).rotated(self.roll(30))
    }

    fn view(&mut self, shape: &[usize]) -> View {
        match self.roll(4) {
            0 => {
                let mut order: Vec<_> = (0..shape.len()).collect();
                order.sort_by_cached_key(|_| self.roll(10));
                View::Transpose(order)
            }
            1 => View::Reshape(self.shape_of(shape.iter().product()).into()),
            2 => {
                let grown = |&size: &usize| if size == 1 { 3 } else { size };
                View::Broadcast(std::iter::repeat_n(2, self.roll(2)).chain(shape.iter().map(grown)).collect())
            }
            _ => {
                let span = |&size: &usize| {
                    let (start, step) = (self.roll(size), [1_isize, 1, -1, 2, -3][self.roll(5)]);
                    let room = if step > 0 { size - start } else { start + 1 }.div_ceil(step.unsigned_abs());
                    if self.roll(3) == 0 { Span::new(0, size, 1) } else { Span::new(start, 1 + self.roll(room), step) }
                };
                View::Slice(shape.iter().map(span).collect())
            }
        }
    }

    fn elements(&mut self) -> usize {
        [1, 7, 24, 60, 72, 128, 210][self.roll(7)]
    }
}

/// The tile of each position in row-major order, which no two blocks may share.
fn tiles(grids: &[Grid], elements: usize) -> Vec<Option<usize>> {
    let mut tiles = vec![None; elements];
    for grid in grids {
        let layout = Layout::row_major(&grid.shape());
        for (region, tile) in grid.blocks() {
            region.for_each(|index| assert_eq!(tiles[layout.position(index) as usize].replace(tile), None));
        }
    }
    tiles
}

fn positions(layout: &Layout) -> Vec<usize> {
    let mut positions = Vec::new();
    Region::whole(layout.shape()).for_each(|index| positions.push(layout.position(index) as usize));
    positions
}

fn dice() -> impl Strategy<Value = Dice> {
    prop::collection::vec(0..1000_usize, 120).prop_map(|rolls| Dice(rolls.into_iter()))
}

fn config() -> Config {
    Config { cases: 1500, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_mapping_is_seen_through_any_chain_of_views(mut dice in dice()) {
        let elements = dice.elements();
        let (cut, own) = (dice.shape_of(elements), dice.shape_of(elements));
        let (mapping, mut layout) = (Mapping::from(dice.grid(&cut)), Layout::row_major(&own));
        for _ in 0..dice.roll(5) {
            layout = dice.view(layout.shape()).apply(&layout).unwrap_or(layout);
        }
        let (stored, grids) = (tiles(mapping.pieces(), elements), mapping.seen_through(&layout).unwrap());
        prop_assert!(grids.iter().all(|grid| grid.shape() == *layout.shape()));
        let expected: Vec<_> = positions(&layout).into_iter().map(|at| stored[at]).collect();
        prop_assert_eq!(tiles(&grids, expected.len()), expected);
    }

    #[test]
    fn a_grid_goes_both_ways_through_a_view(mut dice in dice()) {
        let elements = dice.elements();
        let input = dice.shape_of(elements);
        let (view, before) = (dice.view(&input), dice.grid(&input));
        let layout = view.apply(&Layout::row_major(&input)).unwrap();
        let (picked, stored) = (positions(&layout), tiles(std::slice::from_ref(&before), elements));
        let expected: Vec<_> = picked.iter().map(|&at| stored[at]).collect();
        prop_assert_eq!(tiles(&before.through(&view).unwrap(), picked.len()), expected);

        for shape in [layout.shape().to_vec(), dice.shape_of(picked.len())] {
            let (after, mut expected) = (dice.grid(&shape), vec![None; elements]);
            let copies = picked.iter().zip(tiles(std::slice::from_ref(&after), picked.len()));
            copies.rev().for_each(|(&at, tile)| expected[at] = tile);
            if shape == **layout.shape() {
                prop_assert_eq!(&tiles(&after.back_through(&view, &input).unwrap(), elements), &expected);
            }
            let unwound = Mapping::from(after).back_through(&view, &input).unwrap();
            prop_assert_eq!(tiles(unwound.pieces(), elements), expected);
        }
    }

    #[test]
    fn one_grid_is_taken_from_another(mut dice in dice()) {
        let elements = dice.elements();
        let shape = dice.shape_of(elements);
        let (own, other) = (dice.grid(&shape), dice.grid(&shape));
        let found = tiles(&own.without(&other), elements);
        let pairs = tiles(&[own], elements).into_iter().zip(tiles(&[other], elements));
        prop_assert_eq!(found, pairs.map(|(own, other)| own.filter(|_| other.is_none())).collect::<Vec<_>>());
    }
}

#[test]
fn separable_views_stay_one_grid_and_absurd_ones_are_refused() {
    let cut = |size, parts, stride| Split::even(Cut::new(size, parts, 1), stride);
    let matrix = Mapping::from(Grid::new([cut(1 << 20, 32, 32), cut(1 << 20, 32, 1)], 0..1024));
    let flat = Mapping::from(Grid::new([cut(1 << 12, 1 << 8, 1)], 0..1024));
    let whole = Layout::row_major(&[1 << 20, 1 << 20]);
    for (case, mapping, layout, grids) in [
        ("transposed", &matrix, View::Transpose(vec![1, 0]).apply(&whole).unwrap(), Some(1)),
        ("sliced", &matrix, whole.slice(&[Span::new(5, 1 << 19, 1), Span::new(1 << 19, 1000, -7)]), Some(1)),
        ("rows cut alike", &flat, Layout::row_major(&[64, 64]), Some(1)),
        ("a block for every row", &matrix, Layout::row_major(&[1 << 40]), None),
        ("outside", &flat, Layout::row_major(&[1 << 13]), None),
    ] {
        assert_eq!(mapping.seen_through(&layout).map(|grids| grids.len()), grids, "{case}");
    }
}
