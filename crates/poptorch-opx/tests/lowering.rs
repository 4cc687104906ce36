//! Lowered programs as text. An operand is its variable, then `size:stride` for each axis.

use expect_test::{Expect, expect};
use poptorch_ir::{Builder, Conv, Graph, GraphError, Pool, ReducedAxes, TensorId};
use poptorch_opx::{LowerError, lower};
use poptorch_primitive::AxisKind;
use poptorch_program::{CpuTarget, Program, Target};
use poptorch_tensor::{DType, Tensor, TensorType};

fn graph(build: impl FnOnce(&mut Builder) -> Result<(), GraphError>) -> Graph {
    let mut builder = Builder::new();
    build(&mut builder).unwrap();
    builder.finish()
}

fn program(graph: &Graph, threads: usize) -> Result<Program, LowerError> {
    lower(graph, &Target::Cpu(CpuTarget::new(threads, (6, 16), 512 << 10)))
}

fn check(build: impl FnOnce(&mut Builder) -> Result<(), GraphError>, expected: Expect) {
    expected.assert_eq(&program(&graph(build).expand().unwrap(), 2).unwrap().to_string());
}

fn buffer<const N: usize>(g: &mut Builder, name: &str, shape: [usize; N]) -> Result<TensorId, GraphError> {
    g.buffer(name, Tensor::zeros(TensorType::new(DType::F32, shape)).unwrap())
}

#[test]
fn a_result_is_written_through_its_views_into_the_callers_buffer() {
    let build = |g: &mut Builder| {
        let x = g.input("x", DType::F32, [2, 3])?;
        let y = g.relu(x)?;
        let y = g.transpose(y, &[1, 0])?;
        g.output("y", y)
    };
    check(
        build,
        expect![[r#"
        y[2:1,3:2] = map x[2:3,3:1]
    "#]],
    );
}

#[test]
fn images_are_channels_last_and_a_dying_input_is_overwritten() {
    let build = |g: &mut Builder| {
        let (x, filters) = (g.input("x", DType::F32, [2, 3, 6, 6])?, buffer(g, "w", [4, 3, 3, 3])?);
        let y = g.conv(x, filters, None, Conv::default())?;
        let y = g.relu(y)?;
        let y = g.pool(y, Pool::max(&[2, 2]))?;
        g.output("y", y)
    };
    check(
        build,
        expect![[r#"
        v3[2:64,4:1,4:16,4:4] = conv x[2:108,3:36,6:6,6:1] w[4:27,3:9,3:3,3:1]
        v3[2:64,4:1,4:16,4:4] = map v3[2:64,4:1,4:16,4:4]
        y[2:16,4:4,2:2,2:1] = pool v3[2:64,4:1,4:16,4:4]
    "#]],
    );
}

#[test]
fn state_changes_in_place_only_after_its_last_reader() {
    let build = |g: &mut Builder| {
        let (early, late) = (buffer(g, "early", [4])?, buffer(g, "late", [4])?);
        let (new_early, new_late) = (g.relu(early)?, g.relu(late)?);
        let y = g.neg(late)?;
        g.update(early, new_early)?;
        g.update(late, new_late)?;
        g.output("y", y)
    };
    check(
        build,
        expect![[r#"
        early[4:1] = map early[4:1]
        v3[4:1] = map late[4:1]
        y[4:1] = map late[4:1]
        late[4:1] = map v3[4:1]
    "#]],
    );
}

#[test]
fn swapped_states_are_saved_first() {
    let build = |g: &mut Builder| {
        let (a, b) = (buffer(g, "a", [4])?, buffer(g, "b", [4])?);
        g.update(a, b)?;
        g.update(b, a)
    };
    check(
        build,
        expect![[r#"
        v2[4:1] = map b[4:1]
        v3[4:1] = map a[4:1]
        a[4:1] = map v2[4:1]
        b[4:1] = map v3[4:1]
    "#]],
    );
}

#[test]
fn a_long_sum_is_split_into_partial_sums() {
    let build = |g: &mut Builder| {
        let (a, b) = (g.input("a", DType::F32, [8, 4096])?, g.input("b", DType::F32, [4096, 16])?);
        let y = g.matmul(a, b)?;
        g.output("y", y)
    };
    check(
        build,
        expect![[r#"
        v3[8:16,16:1] = matmul a[8:4096,4096:1] b[4096:16,16:1] in 1x1x4
        y[1,8:16,16:1] = reduce v3[4:128,8:16,16:1]
    "#]],
    );
}

#[test]
fn threads_change_the_cuts_of_a_product_but_of_no_sum() {
    let graph = graph(|g| {
        let (a, b) = (g.input("a", DType::F32, [100, 5000])?, g.input("b", DType::F32, [5000, 100])?);
        let (y, total) = (g.matmul(a, b)?, g.reduce_sum(a, [0], ReducedAxes::Keep)?);
        g.output("y", y)?;
        g.output("total", total)
    });
    let cuts = |threads: usize, kind: AxisKind| {
        let program = program(&graph.expand().unwrap(), threads).unwrap();
        let axes = program.sets().iter().flat_map(|set| set.partition().cuts().iter().zip(set.computation().space()));
        axes.filter(|(_, axis)| axis.kind == kind).map(|(cut, _)| cut.parts()).collect::<Vec<_>>()
    };
    for threads in [2, 3, 7, 64] {
        assert_eq!(cuts(threads, AxisKind::Reduced), cuts(1, AxisKind::Reduced));
    }
    assert_ne!(cuts(7, AxisKind::Parallel), cuts(1, AxisKind::Parallel));
}

#[test]
fn an_op_must_be_expanded_first() {
    let graph = graph(|g| {
        let x = g.input("x", DType::F32, [2])?;
        let y = g.relu(x)?;
        g.output("y", y)
    });
    assert!(matches!(program(&graph, 1), Err(LowerError::NotExpanded { .. })));
}
