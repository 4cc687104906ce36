//! Dealing out tiles, and half floats.

use poptorch_program::ipu::helpers::*;

use crate::assert_says;

#[test]
fn the_longer_intervals_come_last_and_none_is_empty() {
    for (elements, tiles, first, expected) in [
        (10, 4, 0, "T=0: [(0,2)] T=1: [(2,4)] T=2: [(4,7)] T=3: [(7,10)]"),
        (6, 2, 4, "T=4: [(0,3)] T=5: [(3,6)]"),
        (2, 4, 1, "T=3: [(0,1)] T=4: [(1,2)]"),
        (0, 3, 0, ""),
    ] {
        let mapping = create_tile_mapping(elements, tiles, 6, first).unwrap();
        assert_eq!((mapping.to_string().as_str(), mapping.tiles().len()), (expected, 6));
    }
    assert_eq!(create_tile_mapping(usize::MAX, 2, 2, 0).unwrap().tiles()[1][0], usize::MAX / 2..usize::MAX);
}

#[test]
fn the_tile_count_is_an_exact_power_of_two() {
    for (elements, expected) in [(0, 1), (10, 1), (1000, 8), (1_000_000, 1472), (usize::MAX, 1472)] {
        assert_eq!(tile_count(elements, 1472, 6, 16), Ok(expected), "{elements}");
    }
    // A logarithm in floats errs at some of these, such as 8192.
    for tiles in (1..=20).map(|power| 1 << power) {
        assert_eq!(tile_count(96 * tiles, 1 << 20, 6, 16), Ok(tiles));
        assert_eq!(tile_count(96 * tiles - 1, 1 << 20, 6, 16), Ok(tiles / 2));
    }
    assert_eq!(tile_count(1000, 1472, usize::MAX, usize::MAX), Ok(1));
}

#[test]
fn shares_add_up_to_the_tiles_that_there_are() {
    let rows: [(_, &[usize], _, _, &[usize]); 7] = [
        ("the rest goes last", &[1000, 500, 300], 1472, 16, &[8, 5, 3]),
        ("the excess comes from the largest", &[1000, 1, 1], 1472, 32, &[2, 1, 1]),
        ("from each in turn", &[500, 500, 1, 1, 1, 1], 1472, 16, &[2, 2, 1, 1, 1, 1]),
        ("less than one tile's work", &[3, 0, 2], 1472, 16, &[1, 1, 1]),
        ("few tiles", &[9000, 3000], 5, 16, &[3, 2]),
        ("a ratio of 8192", &[96 * 8192], 1 << 14, 16, &[8192]),
        ("a sum beyond 32 bits", &[3 << 30, 3 << 30], 1472, 16, &[736, 736]),
    ];
    for (case, sizes, total, per_worker, expected) in rows {
        assert_eq!(tile_shares(sizes, total, 6, per_worker).unwrap(), expected, "{case}");
    }
}

#[test]
fn what_cannot_be_dealt_out_is_an_error() {
    assert_says(create_tile_mapping(10, 0, 4, 0), "to 0 tiles");
    assert_says(create_tile_mapping(10, 3, 4, 2), "3 tiles from tile 2 do not lie within 4");
    assert_says(create_tile_mapping(10, 3, 4, usize::MAX), "do not lie within");
    assert_says(create_tile_mapping(10, 3, usize::MAX, 0), "number of tiles");
    assert_says(tile_count(10, 0, 6, 16), "number of tiles is 0");
    assert_says(tile_count(10, 4, 0, 16), "do no work");
    assert_says(tile_shares(&[10], 4, 6, 0), "do no work");
    assert_says(tile_shares(&[], 4, 6, 16), "add up to 0");
    assert_says(tile_shares(&[0, 0], 4, 6, 16), "add up to 0");
    assert_says(tile_shares(&[usize::MAX, 1], 4, 6, 16), "overflows");
    assert_says(tile_shares(&[1, 1, 1], 2, 6, 16), "3 tensors cannot each have one of 2 tiles");
}

#[test]
fn halves_are_binary16() {
    let exact = [(1.0, 0x3c00), (-2.0, 0xc000), (65504.0, 0x7bff), (1.0 / 16_777_216.0, 1), (f32::INFINITY, 0x7c00)];
    let (values, bits): (Vec<f32>, Vec<u16>) = exact.into_iter().unzip();
    assert_eq!((to_half(&values), to_float(&bits)), (bits, values));
    assert_eq!(to_float(&to_half(&[2049.0, 2051.0, 65520.0])), [2048.0, 2052.0, f32::INFINITY]);
    assert!(to_float(&to_half(&[f32::NAN]))[0].is_nan());
}

#[test]
fn mappings_become_text_for_the_caller_to_show() {
    assert_eq!((interval_text(&(2..5)), intervals_text(&[])), ("(2,5)".into(), "[]".into()));
    let mapping = TileIntervals::new([vec![0..2, 5..6], vec![3..3, 4..4], vec![2..4, 4..5]]);
    assert_eq!(mapping.to_string(), "T=0: [(0,2),(5,6)] T=2: [(2,4),(4,5)]");
    assert_eq!(mapping.dump(), "0 : 3\n2 : 3\n");
}
