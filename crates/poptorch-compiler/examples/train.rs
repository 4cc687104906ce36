//! Builds a small perceptron, teaches it exclusive or, and runs it.

use poptorch_compiler::{AdamW, Builder, Compiler, DType, Dim, Error, StepIo, Tensor};

fn main() -> Result<(), Error> {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::open("batch"), 2.into()])?;
    let labels = g.input("labels", DType::I64, [Dim::open("batch")])?;
    let hidden = g.linear("hidden", x, 2, 16)?;
    let hidden = g.relu(hidden)?;
    let logits = g.linear("head", hidden, 16, 2)?;
    let loss = g.cross_entropy(logits, labels)?;
    g.output("logits", logits)?;
    g.set_loss(loss)?;
    let mut session = Compiler::new(g.finish()).optimizer(AdamW::new(0.05)).build()?;

    let x = Tensor::new([4, 2], &[0.0_f32, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
    let labels = Tensor::new([4], &[0_i64, 1, 1, 0])?;
    for step in 1..=50 {
        let loss = session.train(&StepIo::new().input("x", &x).input("labels", &labels))?;
        println!("step {step}: loss {loss:.4}");
    }
    println!("{:?}", session.infer(&StepIo::new().input("x", &x))?["logits"]);
    Ok(())
}
