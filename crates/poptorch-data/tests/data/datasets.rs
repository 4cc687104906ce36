//! Splitting and batching lose no row, and keep each with its label.

use poptorch_data::{Batch, DataError, Dataset, Order};
use poptorch_tensor::{DType, Tensor, TensorType};

/// Row `i` has the features `[i, -i]` and the label `i`.
fn numbered(rows: usize) -> Dataset {
    let labels: Vec<_> = (0..rows as i64).collect();
    let features: Vec<_> = labels.iter().flat_map(|&i| [i as f32, -i as f32]).collect();
    Dataset::new([("x", Tensor::new([rows, 2], &features).unwrap()), ("y", Tensor::new([rows], &labels).unwrap())])
        .unwrap()
}

fn labels(batch: Result<Batch, DataError>) -> Vec<i64> {
    let dataset = batch.unwrap();
    let labels = dataset.get("y").unwrap().values::<i64>().unwrap().to_vec();
    let features: Vec<_> = labels.iter().flat_map(|&i| [i as f32, -i as f32]).collect();
    assert_eq!(dataset.get("x").unwrap().values::<f32>().unwrap(), features);
    assert_eq!(dataset.rows(), labels.len());
    labels
}

fn sorted(mut labels: Vec<i64>) -> Vec<i64> {
    labels.sort_unstable();
    labels
}

#[test]
fn tensors_must_agree_on_their_rows() {
    let zeros = |shape: &[usize]| Tensor::zeros(TensorType::new(DType::F32, shape)).unwrap();
    for (tensors, expected) in [
        (vec![("x", zeros(&[3, 2])), ("y", zeros(&[4]))], "`x` has 3 rows but `y` has 4"),
        (vec![("x", zeros(&[3])), ("y", zeros(&[]))], "`y` is a scalar"),
        (vec![("x", zeros(&[3])), ("x", zeros(&[3]))], "two tensors are named `x`"),
        (vec![("x", zeros(&[0, 2]))], "no data"),
        (vec![("x", zeros(&[1 << 30, 0]))], "no data"),
        (vec![], "no data"),
    ] {
        let message = Dataset::new(tensors).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_short_last_batch_is_kept() {
    let dataset = numbered(5);
    for (size, expected) in [
        (2, vec![vec![0, 1], vec![2, 3], vec![4]]),
        (5, vec![vec![0, 1, 2, 3, 4]]),
        (usize::MAX, vec![vec![0, 1, 2, 3, 4]]),
    ] {
        let batches = dataset.batches(size, Order::Sequential).unwrap();
        assert_eq!(batches.len(), expected.len());
        assert_eq!(batches.map(labels).collect::<Vec<_>>(), expected);
    }
    assert!(matches!(dataset.batches(0, Order::Sequential), Err(DataError::ZeroBatchSize)));
}

#[test]
fn a_shuffle_depends_only_on_seed_and_epoch() {
    let dataset = numbered(50);
    let batches = |size, seed, epoch| dataset.batches(size, Order::Shuffled { seed, epoch }).unwrap();
    let order = |size, seed, epoch| batches(size, seed, epoch).flat_map(labels).collect::<Vec<_>>();
    assert_eq!(sorted(order(8, 1, 2)), (0..50).collect::<Vec<_>>());
    assert_eq!(order(8, 1, 2), order(3, 1, 2));
    for (seed, epoch) in [(1, 3), (2, 2), (2, 1)] {
        assert_ne!(order(8, 1, 2), order(8, seed, epoch));
    }
    let resumed = batches(8, 1, 2).skip(3);
    assert_eq!(resumed.len(), 4);
    assert_eq!(resumed.flat_map(labels).collect::<Vec<_>>(), order(8, 1, 2)[24..]);
}

#[test]
fn a_split_is_a_seeded_partition() {
    let dataset = numbered(50);
    let all = |part: Dataset| labels(part.select(&part.row_numbers(Order::Sequential)));
    let split = |seed| dataset.split(0.2, seed).map(|(kept, held)| (all(kept), all(held))).unwrap();
    let (kept, held) = split(1);
    assert_eq!((kept.len(), held.len()), (40, 10));
    assert!(kept.is_sorted() && held.is_sorted());
    assert_eq!(sorted([kept, held].concat()), (0..50).collect::<Vec<_>>());
    assert_eq!(split(1), split(1));
    assert_ne!(split(1), split(2));
}

#[test]
fn neither_part_of_a_split_may_be_empty() {
    for fraction in [0.0, 1.0, -0.5, 20.0, f64::NAN] {
        assert!(matches!(numbered(10).split(fraction, 0), Err(DataError::Fraction { .. })), "{fraction}");
    }
    for (rows, fraction) in [(10, 0.04), (10, 0.96), (1, 0.5)] {
        assert!(matches!(numbered(rows).split(fraction, 0), Err(DataError::EmptySplit { .. })), "{fraction}");
    }
}
