//! The arithmetic of streams, and the tables of the caller's memory.

use poptorch_hostio::{Batching, BufferMut, StreamError, WeightsIo, add_elements};
use poptorch_options::InputGrouping::{Consecutive, Orthogonal};
use poptorch_tensor::{DType, Tensor};

#[test]
fn the_members_of_an_input_group_read_the_same_chunks() {
    for (iterations, accumulation, replicas, size, grouping, chunks) in [
        (2, 2, 2, 1, Consecutive, &[0, 1, 2, 3, 4, 5, 6, 7][..]),
        (1, 1, 4, 2, Consecutive, &[0, 0, 1, 1]),
        (1, 1, 4, 2, Orthogonal, &[0, 1, 0, 1]),
        (2, 1, 2, 2, Consecutive, &[0, 0, 1, 1]),
        (2, 1, 6, 3, Consecutive, &[0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]),
        (1, 2, 6, 3, Orthogonal, &[0, 1, 0, 1, 0, 1, 2, 3, 2, 3, 2, 3]),
    ] {
        let batching = Batching::new(iterations, accumulation, replicas).unwrap();
        let batching = batching.with_input_groups(size, grouping).unwrap();
        assert_eq!(batching.turns().map(|turn| batching.input_chunk(turn)).collect::<Vec<_>>(), chunks, "{batching:?}");
        assert_eq!(batching.input_chunks(), chunks.iter().max().unwrap() + 1, "{batching:?}");
    }
}

#[test]
fn an_iteration_ends_with_the_last_replicas_last_micro_batch() {
    let turns = Batching::new(2, 3, 2).unwrap().turns().enumerate();
    assert!(turns.filter(|(_, turn)| turn.ends_iteration).map(|(at, _)| at).eq([5, 11]));
}

#[test]
fn counts_and_groups_that_cannot_run_are_refused() {
    for (iterations, accumulation, replicas) in [(0, 1, 1), (1, 0, 1), (1, 1, 0), (usize::MAX, 2, 1)] {
        assert!(matches!(Batching::new(iterations, accumulation, replicas), Err(StreamError::Counts { .. })));
    }
    for size in [0, 3, 8] {
        let batching = Batching::new(1, 1, 4).unwrap().with_input_groups(size, Consecutive);
        assert_eq!(batching, Err(StreamError::GroupSize { size, replicas: 4 }));
    }
}

#[test]
fn sums_stay_in_their_own_type() {
    for (dtype, a, b, sum) in [
        (DType::F64, 0.5, 0.25, 0.75),
        (DType::F32, 16777216.0, 1.0, 16777216.0),
        (DType::F16, 2048.0, 1.0, 2048.0),
        (DType::U8, 200.0, 100.0, 44.0),
        (DType::Bool, 1.0, 1.0, 1.0),
    ] {
        let mut total = Tensor::scalar(dtype, a);
        add_elements(dtype, total.bytes_mut(), Tensor::scalar(dtype, b).bytes());
        assert_eq!(total, Tensor::scalar(dtype, sum), "{dtype}");
    }
}

#[test]
fn a_weight_is_registered_once_and_keeps_its_place_and_type() {
    let mut memory = [1_u8, 2, 3, 4, 5, 6];
    let (mut buffers, mut host) = (memory.chunks_mut(1), WeightsIo::new());
    let mut next = |shape| BufferMut::new(shape, buffers.next().unwrap()).unwrap();
    host.register("b", next(&[1])).and_then(|()| host.register("a", next(&[1]))).unwrap();
    assert_eq!(host.register("b", next(&[1])), Err(StreamError::RegisteredTwice { name: "b".into() }));
    assert_eq!(host.replace("b", next(&[1])).unwrap().bytes_mut(), [1]);
    assert!(matches!(host.replace("a", next(&[])), Err(StreamError::Mismatch { .. })));
    assert!(matches!(host.replace("c", next(&[1])), Err(StreamError::NotRegistered { .. })));
    assert!(host.iter().map(|(name, buffer)| (name, buffer.bytes()[0])).eq([("b", 4), ("a", 2)]));
}
