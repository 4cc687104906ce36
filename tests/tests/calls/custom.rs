//! Custom ops, defined here as a user's crate would.

use poptorch_compiler::{
    AdamW, Attributes, Builder, CallError, Compiler, Custom, CustomGradient, CustomOp, DType, Dim, Error, Graph,
    GraphError, OpError, OpVersion, Options, Sgd, Tensor, TensorId, TensorType, TensorView, TensorViewMut,
};

use crate::{assert_near, infer, step_io, values, wave};

/// From a radius and an angle, `scale` times the point's two coordinates.
struct Polar;

impl CustomOp for Polar {
    fn version(&self) -> OpVersion {
        OpVersion::new("geometry", "polar", 1)
    }

    fn output_count(&self, _: &Attributes) -> usize {
        2
    }

    fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
        match inputs {
            [radius, angle] if radius == angle && radius.dtype == DType::F64 => Ok(inputs.to_vec()),
            _ => Err("it takes two f64 tensors of one shape".into()),
        }
    }

    fn run(
        &self,
        inputs: &[TensorView],
        outputs: &mut [TensorViewMut],
        settings: &Attributes,
    ) -> Result<(), CallError> {
        let (radii, angles, scale) = (inputs[0].values::<f64>()?, inputs[1].values()?, settings.float("scale")?);
        for (output, wave) in outputs.iter_mut().zip([f64::cos, f64::sin]) {
            let points = output.values_mut::<f64>()?.iter_mut().zip(radii.iter().zip(angles));
            points.for_each(|(y, (radius, &angle))| *y = scale * radius * wave(angle));
        }
        Ok(())
    }

    fn gradient(&self, g: &mut Builder, at: &CustomGradient) -> Result<Option<TensorId>, CallError> {
        let slopes = if at.input == 0 {
            let shape: Vec<_> = g.graph().ty(at.inputs[0]).ok_or("open")?.shape.iter().map(|&n| n as i64).collect();
            let ones = g.ones(DType::F64, &shape[..])?;
            g.custom(polar(at.opset, at.attributes.float("scale")?), &[ones, at.inputs[1]])?
        } else {
            vec![g.neg(at.outputs[1])?, at.outputs[0]]
        };
        let mut total = None;
        for (slope, dy) in slopes.into_iter().zip(at.output_gradients).filter_map(|(slope, dy)| Some((slope, (*dy)?))) {
            let part = g.mul(slope, dy)?;
            total = Some(total.map_or(Ok(part), |total| g.add(total, part))?);
        }
        Ok(total)
    }
}

fn polar(opset: u32, scale: f64) -> Custom {
    Custom::new("geometry", "polar", opset).attribute("scale", scale)
}

fn doubles(count: usize, phase: f32) -> Tensor {
    wave(&[count], phase).cast(DType::F64).unwrap()
}

/// The distance of three trainable points from the input `target`, by the coordinates in `used`.
fn fitting(used: std::ops::Range<usize>) -> Graph {
    let mut g = Builder::new();
    g.registry_mut().add_op(Polar).unwrap();
    let target = g.input("target", DType::F64, [Dim::Any]).unwrap();
    let weights = [("radius", 0.5), ("angle", 1.0)].map(|(name, phase)| g.weight(name, doubles(3, phase)).unwrap());
    let point = g.custom(polar(1, 1.5), &weights).unwrap();
    let y = g.concat(&point[used], 0).unwrap();
    let loss = g.mse(y, target).unwrap();
    g.set_loss(loss).unwrap();
    g.output("y", y).unwrap();
    g.finish()
}

#[test]
fn its_gradient_matches_finite_differences_through_either_output_or_both() {
    for used in [0..1, 1..2, 0..2] {
        let (target, graph) = (("target", doubles(3 * used.len(), 2.0)), fitting(used));
        let mut session = Compiler::new(graph.clone()).optimizer(Sgd::new(1.0)).build().unwrap();
        let before = session.weights();
        session.train(&step_io(std::slice::from_ref(&target))).unwrap();
        for (name, old) in before.iter() {
            let loss = |at: usize, step: f64| {
                let mut moved = old.clone();
                moved.values_mut::<f64>().unwrap()[at] += step;
                values(&graph.evaluate(&[target.clone(), (name, moved)]).unwrap().loss.unwrap())[0]
            };
            let expected: Vec<_> = (0..3).map(|at| (loss(at, 1e-6) - loss(at, -1e-6)) / 2e-6).collect();
            let steps = values(old).into_iter().zip(values(session.weight(name).unwrap())).map(|(old, new)| old - new);
            assert_near(&steps.collect::<Vec<_>>(), &expected, 1e-7);
        }
    }
}

#[test]
fn it_trains() {
    let inputs = [("target", doubles(6, 2.0))];
    let mut session = Compiler::new(fitting(0..2)).optimizer(Sgd::new(0.3)).build().unwrap();
    for _ in 0..2000 {
        session.train(&step_io(&inputs)).unwrap();
    }
    assert_near(&infer(&session, &[]).unwrap(), &values(&inputs[0].1), 1e-4);
}

#[test]
fn a_saved_executable_finds_it_in_the_session_that_loads_it() {
    let (folder, inputs) = (tempfile::tempdir().unwrap(), [("target", doubles(6, 2.0))]);
    let [mut first, mut second] =
        [(); 2].map(|()| Compiler::new(fitting(0..2)).optimizer(AdamW::new(0.1)).build().unwrap());
    let loss = first.train(&step_io(&inputs)).unwrap();
    first.save_executable(folder.path().join("saved"), &[]).unwrap();
    second.load_executable(folder.path().join("saved")).unwrap();
    assert_eq!(second.cached_programs(), 1);
    assert_eq!(second.train(&step_io(&inputs)).unwrap(), loss);
    assert_eq!(second.weights(), first.weights());
}

/// Gives its own version everywhere. It has no gradient.
struct Versioned(u32);

impl CustomOp for Versioned {
    fn version(&self) -> OpVersion {
        let version = OpVersion::new("test", "versioned", self.0);
        if self.0 == 5 { version.until(6) } else { version }
    }

    fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
        Ok(inputs.to_vec())
    }

    fn run(&self, _: &[TensorView], outputs: &mut [TensorViewMut], _: &Attributes) -> Result<(), CallError> {
        outputs[0].values_mut::<f64>()?.fill(self.0.into());
        Ok(())
    }
}

fn versioned(opset: u32) -> Result<Graph, GraphError> {
    let mut g = Builder::new();
    [5, 2, 9].into_iter().try_for_each(|version| g.registry_mut().add_op(Versioned(version)))?;
    let w = g.weight("w", doubles(1, 0.0))?;
    let y = g.custom(Custom::new("test", "versioned", opset), &[w])?[0];
    g.output("y", y)?;
    g.set_loss(y)?;
    Ok(g.finish())
}

#[test]
fn the_highest_version_not_above_the_opset_runs_and_an_outdated_one_only_if_allowed() {
    for (opset, is_strict, expected) in [
        (1, true, Err("no custom op `test.versioned` of version 1 or lower is registered")),
        (2, true, Ok(2.0)),
        (4, true, Ok(2.0)),
        (6, true, Ok(5.0)),
        (7, true, Err("`test.versioned:5` holds only until opset 6, but the model uses 7")),
        (7, false, Ok(5.0)),
        (12, true, Ok(9.0)),
    ] {
        let options = Options::default().with_strict_op_versions(is_strict);
        let session = versioned(opset).map_err(Error::from).and_then(|g| Compiler::new(g).options(options).build());
        match (session, expected) {
            (Ok(session), Ok(version)) => assert_eq!(infer(&session, &[]).unwrap(), [version], "opset {opset}"),
            (Err(error), Err(message)) => assert!(error.to_string().contains(message), "{error}"),
            (session, _) => panic!("opset {opset}: {:?}", session.err()),
        }
    }
}

#[test]
fn a_missing_gradient_is_an_error_once_it_is_asked_for() {
    let mut session = Compiler::new(versioned(2).unwrap()).optimizer(Sgd::new(0.1)).build().unwrap();
    assert_eq!(session.evaluate(&step_io(&[])).unwrap().loss, 2.0);
    let Err(Error::Graph(GraphError::Op { op, problem })) = session.train(&step_io(&[])) else { panic!("it trained") };
    assert_eq!((&*op, *problem), ("versioned of `w` f64[1]", OpError::NoGradient));
}

#[test]
fn two_opsets_in_separate_branches_and_a_lost_registry_are_refused_by_the_compiler() {
    let mut g = Builder::from(fitting(0..2));
    g.registry_mut().add_op(Versioned(1)).unwrap();
    let (holds, x) = (g.input("flag", DType::Bool, [1]).unwrap(), g.graph().tensor("angle").unwrap());
    let branch = |opset| move |g: &mut Builder| g.custom(Custom::new("test", "versioned", opset), &[x]);
    g.if_else(holds, branch(1), branch(2)).unwrap();
    for (graph, expected) in [
        (g.finish(), "domain `test` is used at opsets 1 and 2"),
        (fitting(0..2).to_string().parse().unwrap(), "no custom op `geometry.polar`"),
    ] {
        let message = Compiler::new(graph).build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
