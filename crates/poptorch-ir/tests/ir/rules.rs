//! What the builder accepts and refuses, and in which words.

use poptorch_ir::{BatchNorm, Builder, Conv, Gemm, GraphError, Padding, Pool, ReducedAxes, Role, State, TensorId};
use poptorch_tensor::{DType, Tensor, TensorType};

type Build = fn(&mut Builder, &[TensorId]) -> Result<TensorId, GraphError>;

/// The type of what `build` makes of inputs called `a`, `b` and so on, or its error.
fn outcome(operands: &str, build: Build) -> Result<String, String> {
    let mut g = Builder::new();
    let declare = |(ty, name): (&str, char)| {
        let ty: TensorType = ty.parse().unwrap();
        g.input(&name.to_string(), ty.dtype, ty.shape.iter().copied()).unwrap()
    };
    let inputs: Vec<_> = operands.split_whitespace().zip('a'..).map(declare).collect();
    let result = build(&mut g, &inputs).map_err(|error| error.to_string())?;
    g.graph().verify().unwrap();
    Ok(g.graph().describe(result))
}

#[test]
fn builder_methods_give_these_types() {
    let rows: &[(&str, Build, &str)] = &[
        ("f32[8,1,6,1] f32[7,1,5]", |g, x| g.add(x[0], x[1]), "f32[8,7,6,5]"),
        ("i32[0,1] i32[3]", |g, x| g.less(x[0], x[1]), "bool[0,3]"),
        ("f16[2] i64[]", |g, x| g.pow(x[0], x[1]), "f16[2]"),
        ("f32[7,1,2,3] f32[4,3,5]", |g, x| g.matmul(x[0], x[1]), "f32[7,4,2,5]"),
        ("f32[3,2] f32[5,3]", |g, x| g.gemm(x[0], x[1], None, Gemm::default().transpose_a().transpose_b()), "f32[2,5]"),
        ("f32[0,6]", |g, x| g.linear("fc", x[0], 6, 4), "f32[0,4]"),
        ("f32[2,3,224,224]", |g, x| g.conv_layer("c", x[0], 3, 8, &[7, 7], strided().padding(3)), "f32[2,8,112,112]"),
        ("f32[1,2,9]", |g, x| g.conv_layer("c", x[0], 2, 2, &[4], strided().padding(Padding::SameLower)), "f32[1,2,5]"),
        ("f32[1,2,9]", |g, x| g.conv_layer("c", x[0], 2, 2, &[3], Conv::default().dilations(&[4])), "f32[1,2,1]"),
        ("u8[1,1,7,7]", |g, x| g.pool(x[0], Pool::max(&[2, 3])), "u8[1,1,3,2]"),
        ("f32[1,1,7,7]", |g, x| g.pool(x[0], Pool::average(&[2, 3]).ceil_mode()), "f32[1,1,4,3]"),
        ("f32[2,3,4,5]", |g, x| g.global_average_pool(x[0]), "f32[2,3,1,1]"),
        ("f32[2,3,4]", |g, x| g.batch_norm_layer("n", x[0], 3, BatchNorm::default()), "f32[2,3,4]"),
        ("f32[2,3,4]", |g, x| g.reduce_max(x[0], [-1, 0], ReducedAxes::Keep), "f32[1,3,1]"),
        ("f32[]", |g, x| g.reduce_sum(x[0], [], ReducedAxes::Drop), "f32[]"),
        ("f32[2,3,4] u8[2,4]", |g, x| g.cross_entropy(x[0], x[1]), "f32[]"),
        ("f32[0]", |g, x| g.slice(x[0], [-1], [i64::MIN], [], [i64::MIN]), "f32[0]"),
        ("f32[2,3] i64[2]", |g, x| g.reshape(x[0], x[1]), "a tensor of open shape"),
    ];
    for (at, &(operands, build, expected)) in rows.iter().enumerate() {
        assert_eq!(outcome(operands, build).as_deref(), Ok(expected), "row {at}");
    }
}

fn strided() -> Conv {
    Conv::default().strides(&[2])
}

#[test]
fn operands_that_do_not_fit_are_named() {
    let rows: &[(&str, Build, &str)] = &[
        (
            "f32[2] f32[3]",
            |g, x| g.add(x[0], x[1]),
            "add of `a` f32[2], `b` f32[3]: shapes [2] and [3] do not broadcast",
        ),
        ("f32[2] f64[2]", |g, x| g.mul(x[0], x[1]), "it mixes f32 with f64; cast one"),
        ("i32[2]", |g, x| g.exp(x[0]), "must be a float, not i32"),
        ("i32[2]", |g, x| g.leaky_relu(x[0], 0.1), "must be a float, not i32"),
        ("i32[2]", |g, x| g.hard_sigmoid(x[0], 0.2, 0.5), "must be a float, not i32"),
        ("i32[2]", |g, x| g.hard_swish(x[0]), "must be a float, not i32"),
        ("i32[2]", |g, x| g.reciprocal(x[0]), "must be a float, not i32"),
        ("f32[2]", |g, x| g.select(x[0], x[0], x[0]), "a condition must be bool, not f32"),
        ("f32[2,3]", |g, x| g.linear("fc", x[0], 4, 5), "gemm `fc` of `a` f32[2,3], `fc.weight` f32[5,4], `fc.bias`"),
        ("f32[2,3] f32[4,5]", |g, x| g.matmul(x[0], x[1]), "has 3 columns but the right one has 4 rows"),
        ("f32[] f32[2]", |g, x| g.matmul(x[0], x[1]), "the left operand must have 1 axes but has 0"),
        ("f32[2,2,2]", |g, x| g.gemm(x[0], x[0], None, Gemm::default()), "each factor must have 2 axes"),
        ("f32[2,2] f32[3]", |g, x| g.gemm(x[0], x[0], Some(x[1]), Gemm::default()), "[3] does not broadcast to [2,2]"),
        ("f32[1,3,4]", |g, x| g.conv_layer("c", x[0], 2, 2, &[1], strided()), "the input has 3 but the filters take 2"),
        ("f32[1,4,4]", |g, x| g.conv_layer("c", x[0], 4, 3, &[1], strided().groups(2)), "do not make 2 equal groups"),
        ("f32[1,1,4]", |g, x| g.conv_layer("c", x[0], 1, 1, &[1], strided().groups(0)), "in each of 0 group(s)"),
        ("f32[1,1,4]", |g, x| g.conv_layer("c", x[0], 1, 1, &[5], strided()), "spans 5 positions but the padded input"),
        ("f32[1,4,4]", |g, x| g.conv_layer("c", x[0], 1, 1, &[1, 1], strided()), "must have 4 axes but has 3"),
        ("f32[1,1,1] f32[2]", |g, x| g.conv(x[0], x[0], Some(x[1]), strided()), "the bias must have shape [1]"),
        ("f32[1,1,4]", |g, x| g.pool(x[0], Pool::max(&[2]).strides(&[0])), "needs a size, stride and dilation from 1"),
        ("f32[1,1,4]", |g, x| g.pool(x[0], Pool::max(&[2]).strides(&[1, 1])), "2 values were given for 1 spatial axes"),
        ("f32[2,3]", |g, x| g.global_max_pool(x[0]), "there is no axis 2 in a tensor with 2 axes"),
        ("f32[2,3]", |g, x| g.batch_norm_layer("n", x[0], 2, BatchNorm::default()), "the scale must have shape [3]"),
        ("f32[2,3]", |g, x| g.softmax(x[0], -3), "there is no axis -3"),
        ("f32[2,3]", |g, x| g.reduce_sum(x[0], [1, -1], ReducedAxes::Drop), "[1, -1] names an axis twice"),
        ("f32[2,3] f32[2]", |g, x| g.cross_entropy(x[0], x[1]), "a label must be an integer, not f32"),
        ("f32[2,3] i64[2,1]", |g, x| g.nll(x[0], x[1]), "the labels must have shape [2] but has [2,1]"),
        ("f32[2,1] f32[2]", |g, x| g.mse(x[0], x[1]), "the targets must have shape [2,1] but has [2]"),
        ("f32[2,3]", |g, x| g.reshape(x[0], [4, -1]), "the 6 elements of [2,3] cannot take the shape [4, -1]"),
        ("f32[2,3]", |g, x| g.reshape(x[0], [-1, -1]), "cannot take the shape [-1, -1]"),
        ("f32[0]", |g, x| g.reshape(x[0], [0, -1]), "cannot take the shape [0, -1]"),
        ("f32[2,3]", |g, x| g.transpose(x[0], &[1]), "[1] must name each axis of [2,3] once"),
        ("f32[2,3]", |g, x| g.squeeze(x[0], [0]), "axis 0 has size 2"),
        ("f32[1]", |g, x| g.expand(x[0], [-1]), "[-1] has a negative size"),
        ("f32[1]", |g, x| g.expand(x[0], [i64::MAX, 4]), "f32[9223372036854775807,4]"),
        ("f32[2]", |g, x| g.slice(x[0], [0], [2], [], [0]), "with no step of 0"),
        ("f32[2,3] f32[3,2]", |g, x| g.concat(x, 0), "each part must have shape [3,3] but has [3,2]"),
        ("f32[2]", |g, x| g.pad(x[0], [-1, 0]), "must hold 2 numbers, none negative"),
        ("f32[2]", |g, x| g.gather(x[0], x[0], 0), "an index must be an integer, not f32"),
    ];
    for (at, &(operands, build, expected)) in rows.iter().enumerate() {
        let message = outcome(operands, build).unwrap_err();
        assert!(message.contains(expected), "row {at}: {message}");
    }
}

#[test]
fn names_losses_and_updates_are_checked() {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [2]).unwrap();
    let w = g.weight("w", Tensor::new([2], &[1.0_f32, 2.0]).unwrap()).unwrap();
    let count = g.state(State::zeros("count", Role::Buffer, TensorType::new(DType::I32, []))).unwrap();
    g.output("y", x).unwrap();
    g.update(w, x).unwrap();
    for (result, expected) in [
        (g.input("w", DType::F32, [1]).map(drop), "the name `w` is used twice"),
        (g.output("y", w), "the name `y` is used twice"),
        (g.set_loss(x), "the loss `x` f32[2] must be a single float"),
        (g.set_loss(count), "the loss `count` i32[] must be a single float"),
        (g.update(x, w), "`x` f32[2] cannot be updated"),
        (g.update(count, x), "`count` i32[] cannot be updated with `x` f32[2]"),
        (g.update(w, w), "`w` f32[2] cannot be updated"),
        (Builder::new().relu(w).map(drop), "a tensor from another graph"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let mut graph = g.finish();
    graph.verify().unwrap();
    graph.clear_updates();
    Builder::from(graph).update(w, w).unwrap();
}
