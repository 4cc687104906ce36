//! Graphs that a compiler is apt to get wrong, against the plain loops.

use poptorch_compiler::{DType, Gemm, ReducedAxes, Tensor, TensorId};
use poptorch_tests::{Built, Case, assert_like_plain_loops};

/// Each row builds a graph and gives its outputs. It is a test, in `f32` and in `f64`.
macro_rules! cases {
    ($($name:ident: |$g:ident| $body:block)*) => {$(
        #[test]
        fn $name() {
            check(stringify!($name), |$g| Ok($body.to_vec()));
        }
    )*};
}

fn check(name: &str, build: fn(&mut Case) -> Built<Vec<TensorId>>) {
    for dtype in [DType::F32, DType::F64] {
        let mut case = Case::new(dtype);
        build(&mut case).and_then(|outputs| case.conclude(&outputs)).unwrap();
        assert_like_plain_loops(&format!("{name} in {dtype}"), case.graph(), &case.inputs);
    }
}

fn buffer(g: &mut Case, name: &str, shape: &[usize]) -> Built {
    let value = g.values(shape);
    g.buffer(name, value)
}

fn indices(g: &mut Case, shape: &[usize], values: &[i64]) -> TensorId {
    g.given(Tensor::new(shape, values).unwrap())
}

cases! {
    an_output_is_an_input: |g| { [g.x(&[3, 5])] }
    an_output_is_a_weight: |g| { [g.w(&[3, 5])] }
    an_output_is_a_constant: |g| {
        let value = g.values(&[4, 2]);
        [g.constant(value)]
    }
    an_output_is_a_shape: |g| {
        let x = g.x(&[3, 5]);
        [g.shape(x)?]
    }
    outputs_are_views: |g| {
        let (x, w) = (g.x(&[3, 1, 5]), g.w(&[4, 5]));
        let y = g.mul(x, w)?;
        [g.transpose(x, &[2, 1, 0])?, g.expand(w, [2, 4, 5])?, g.reshape(y, [-1])?, g.transpose(y, &[1, 2, 0])?, y]
    }
    an_output_is_listed_twice: |g| {
        let (x, w) = (g.x(&[3, 5]), g.w(&[5, 7]));
        let y = g.matmul(x, w)?;
        [y, x, y, x]
    }
    an_output_is_read_again: |g| {
        let (x, w) = (g.x(&[6, 6]), g.w(&[6, 6]));
        let y = g.matmul(x, w)?;
        let z = g.tanh(y)?;
        [y, z, g.matmul(z, y)?]
    }
    an_input_and_a_weight_are_unused: |g| {
        g.x(&[2]);
        g.w(&[2]);
        [g.w(&[3])]
    }
    everything_is_a_scalar: |g| {
        let (x, w) = (g.x(&[]), g.w(&[]));
        [g.mul(x, w)?]
    }
    outputs_are_not_floats: |g| {
        let (x, w, counts) = (g.x(&[9]), g.w(&[9]), indices(g, &[3], &[1 << 20, -3, 0]));
        [g.less(x, w)?, g.mul(counts, counts)?]
    }
    a_batch_is_empty: |g| {
        let (x, w, b) = (g.x(&[0, 5]), g.w(&[5, 7]), g.w(&[7]));
        let y = g.gemm(x, w, Some(b), Gemm::default())?;
        [g.softmax(y, 1)?, g.reduce_sum(y, [0], ReducedAxes::Drop)?]
    }
    a_product_has_no_depth: |g| {
        let (a, b, c) = (g.w(&[4, 0]), g.w(&[0, 3]), g.w(&[3]));
        [g.gemm(a, b, Some(c), Gemm::default())?]
    }
    a_tensor_meets_its_own_transpose: |g| {
        let w = g.w(&[19, 19]);
        let y = g.tanh(w)?;
        let turned = g.transpose(y, &[1, 0])?;
        [g.sub(y, turned)?, g.matmul(w, w)?]
    }
    a_product_is_added_to_its_operand: |g| {
        let (x, w) = (g.x(&[70, 70]), g.w(&[70, 70]));
        let x = g.tanh(x)?;
        let y = g.matmul(x, w)?;
        [g.add(y, x)?]
    }
    products_broadcast_and_transpose: |g| {
        let (a, b, v, c) = (g.w(&[2, 1, 7, 5]), g.w(&[3, 5, 9]), g.w(&[5]), g.w(&[5, 13]));
        let both = Gemm::default().transpose_a().transpose_b().alpha(0.5).beta(-2.0);
        let (d, bias) = (g.w(&[17, 5]), g.w(&[13, 1]));
        [g.matmul(a, b)?, g.matmul(a, v)?, g.matmul(v, b)?, g.gemm(c, d, Some(bias), both)?]
    }
    a_transpose_is_reshaped: |g| {
        let (x, w) = (g.w(&[2, 3, 4]), g.w(&[6, 5]));
        let x = g.transpose(x, &[2, 0, 1])?;
        [g.reshape(x, [8, 3])?, g.reshape(x, [4, 6]).and_then(|x| g.matmul(x, w))?]
    }
    there_are_many_axes: |g| {
        let (x, w) = (g.x(&[2, 1, 2, 1, 2, 1, 2, 1, 3]), g.w(&[2, 1, 2, 1, 2, 1, 2, 1]));
        let y = g.mul(x, w)?;
        [g.transpose(y, &[8, 6, 4, 2, 0, 1, 3, 5, 7])?, g.reduce_max(y, [1, 4, 8], ReducedAxes::Keep)?]
    }
    slices_run_backwards: |g| {
        let (x, w) = (g.w(&[7, 40]), g.w(&[20, 3]));
        let reversed = g.slice(x, [-1, -1], [-99, -99], [0, 1], [-1, -2])?;
        let twice = g.slice(reversed, [5], [0], [0], [-3])?;
        [reversed, g.matmul(twice, w)?, g.softmax(reversed, 1)?, g.slice(x, [3], [3], [0], [1])?]
    }
    parts_are_joined_and_padded: |g| {
        let (a, b, empty) = (g.w(&[3, 4]), g.x(&[3, 17]), g.w(&[3, 0]));
        let mirrored = g.slice(a, [-1], [-9], [1], [-1])?;
        let joined = g.concat(&[a, empty, b, mirrored, a], 1)?;
        [g.pad(joined, [1, 0, 2, 3])?, g.concat(&[joined, joined], 0)?, g.pad(empty, [0, 1, 0, 1])?]
    }
    rows_are_gathered_more_than_once: |g| {
        let (table, rows) = (g.w(&[6, 20]), indices(g, &[2, 3], &[5, 0, -1, 2, 2, 0]));
        [g.gather(table, rows, 0)?, g.gather(table, rows, 1)?]
    }
    reductions_are_long: |g| {
        let (x, w) = (g.x(&[9001, 5]), g.w(&[5]));
        let y = g.add(x, w)?;
        let turned = g.transpose(x, &[1, 0])?;
        [g.reduce_mean(y, [0], ReducedAxes::Drop)?, g.reduce_min(y, [], ReducedAxes::Keep)?, g.matmul(turned, y)?]
    }
    softmax_is_along_each_axis: |g| {
        let w = g.w(&[5, 18, 3]);
        [g.softmax(w, 0)?, g.log_softmax(w, 1)?, g.softmax(w, -1)?]
    }
    buffers_swap: |g| {
        let (a, b, w) = (buffer(g, "a", &[33])?, buffer(g, "b", &[33])?, g.w(&[33]));
        g.update(a, b)?;
        g.update(b, a)?;
        [g.mul(a, w)?]
    }
    updates_read_each_others_old_values: |g| {
        let (a, b, w) = (buffer(g, "a", &[8, 8])?, buffer(g, "b", &[8, 8])?, g.w(&[8, 8]));
        let (product, sum) = (g.matmul(a, b)?, g.add(a, b)?);
        let sum = g.add(sum, w)?;
        g.update(a, product)?;
        g.update(b, sum)?;
        [g.matmul(w, a)?, sum]
    }
    updates_are_views_of_the_old_value: |g| {
        let (a, b, c) = (buffer(g, "a", &[20, 20])?, buffer(g, "b", &[50])?, buffer(g, "c", &[4])?);
        let (turned, reversed) = (g.transpose(a, &[1, 0])?, g.slice(b, [-1], [-99], [0], [-1])?);
        let sum = g.add(b, reversed)?;
        g.update(a, turned)?;
        g.update(b, sum)?;
        g.update(c, c)?;
        [g.w(&[1])]
    }
    updates_are_an_input_an_old_weight_and_one_value_twice: |g| {
        let (x, w) = (g.x(&[6]), g.w(&[6]));
        let y = g.mul(x, w)?;
        for (name, value) in [("a", x), ("b", w), ("c", y), ("d", y)] {
            let state = buffer(g, name, &[6])?;
            g.update(state, value)?;
        }
        [y]
    }
}

#[test]
fn data_is_moved_in_pieces_when_there_is_enough_to_share() {
    let build = |g: &mut Case| {
        let (w, row) = (g.w(&[211, 173]), g.w(&[211]));
        let rows = indices(g, &[200], &(0..200).map(|at| at * at % 173).collect::<Vec<_>>());
        let turned = g.transpose(w, &[1, 0]).and_then(|turned| g.mul(turned, row))?;
        let reversed = g.slice(turned, [-1], [-999], [1], [-1])?;
        let joined = g.gather(turned, rows, 0).and_then(|picked| g.concat(&[picked, reversed], 0))?;
        let outputs = [g.pad(joined, [1, 2, 0, 3])?, g.log_softmax(turned, 0)?];
        g.conclude(&outputs)
    };
    let mut case = Case::new(DType::F32);
    build(&mut case).unwrap();
    assert!(assert_like_plain_loops("large", case.graph(), &case.inputs));
}
