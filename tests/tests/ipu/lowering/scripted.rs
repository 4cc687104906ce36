//! Custom ops that add up their inputs, and an Opx for them that answers as a test tells it to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use poptorch_compiler::{
    Attributes, Builder, CallError, Custom, CustomOp, DType, GraphError, OpVersion, Registry, TensorId, TensorType,
    TensorView, TensorViewMut,
};
use poptorch_opx::ipu::{CreateCx, CreatorType, GrowCx, Opx, OpxError, Site, ViewChanger};
use poptorch_primitive::{Computation, Expr, Map, Term};
use poptorch_program::Operand;
use poptorch_program::ipu::{Blocks, Grid, Mapping, Work};

struct Sum(&'static str);

impl CustomOp for Sum {
    fn version(&self) -> OpVersion {
        OpVersion::new("test", self.0, 1)
    }

    fn infer(&self, inputs: &[TensorType], _: &Attributes) -> Result<Vec<TensorType>, CallError> {
        Ok(vec![inputs[0].clone()])
    }

    fn run(&self, inputs: &[TensorView], outputs: &mut [TensorViewMut], _: &Attributes) -> Result<(), CallError> {
        for input in inputs {
            outputs[0].values_mut::<f32>()?.iter_mut().zip(input.values::<f32>()?).for_each(|(sum, x)| *sum += x);
        }
        Ok(())
    }
}

pub(super) fn register(registry: &mut Registry) {
    ["a", "b", "c"].into_iter().for_each(|name| registry.add_op(Sum(name)).unwrap());
}

/// The sum of `inputs` by the op `test.a`, `test.b` or `test.c`, which is also made an output.
pub(super) fn sum(g: &mut Builder, op: &str, inputs: &[TensorId]) -> Result<TensorId, GraphError> {
    let total = g.custom(Custom::new("test", op, 1), inputs)?[0];
    g.output(&format!("sum{}", total.index()), total)?;
    Ok(total)
}

type Grow = fn(&mut GrowCx) -> Result<Vec<Operand>, OpxError>;

/// It creates its first input on `tile`, or else on the tile after that of its first dependency.
#[derive(Clone)]
pub(super) struct Scripted {
    pub(super) kind: CreatorType,
    pub(super) tile: usize,
    pub(super) priority: f64,
    pub(super) needs: Vec<Vec<usize>>,
    pub(super) changer: Option<ViewChanger>,
    pub(super) is_external: bool,
    pub(super) aliased_input: Option<usize>,
    /// The number of rows, if each is to be grown as a part.
    pub(super) parts: usize,
    pub(super) grow: Grow,
    pub(super) creations: Arc<AtomicUsize>,
}

impl Scripted {
    pub(super) fn on(tile: usize) -> Self {
        Self {
            kind: CreatorType::Create,
            tile,
            priority: 0.0,
            needs: vec![vec![]],
            changer: None,
            is_external: false,
            aliased_input: None,
            parts: 0,
            grow: |cx| {
                let output = place(cx);
                cx.compute([add(cx.inputs(), &output)?]);
                Ok(vec![output])
            },
            creations: Arc::default(),
        }
    }

    pub(super) fn growing(grow: Grow) -> Self {
        Self { grow, ..Self::on(1) }
    }
}

/// Somewhere for the output.
pub(super) fn place(cx: &mut GrowCx) -> Operand {
    cx.wanted(0).cloned().unwrap_or_else(|| cx.output(0, cx.next_linear(&cx.computation().outputs()[0])))
}

/// Work that adds up `inputs` on tile 0.
pub(super) fn add(inputs: &[Operand], output: &Operand) -> Result<Work, OpxError> {
    let (shape, count) = (output.layout.shape(), inputs.len());
    let expr = Expr::new(&vec![DType::F32; count], &[(1..count).fold(Term::arg(0), |sum, arg| sum + Term::arg(arg))])?;
    let computation = Computation::new(Map::new(shape, expr).into(), vec![TensorType::new(DType::F32, shape); count])?;
    Ok(Blocks::new(computation, [inputs, std::slice::from_ref(output)].concat(), Grid::on_tile(shape, 0)).into())
}

impl Opx for Scripted {
    fn grow(&self, cx: &mut GrowCx) -> Result<Vec<Operand>, OpxError> {
        (self.grow)(cx)
    }

    fn parts(&self, _: &Site) -> usize {
        self.parts
    }

    fn grow_part(&self, cx: &mut GrowCx, part: usize, outputs: &[Operand]) -> Result<Vec<Work>, OpxError> {
        let row = |x: &Operand| Operand::new(x.variable, x.layout.restrict(&std::iter::once(part..part + 1).collect()));
        Ok(vec![add(&cx.inputs().iter().map(row).collect::<Vec<_>>(), &row(&outputs[0]))?])
    }

    fn creator_type(&self, _: &Site, input: usize) -> CreatorType {
        if input == 0 { self.kind } else { CreatorType::DeadEnd }
    }

    fn priority(&self, _: &Site, _: usize) -> f64 {
        self.priority
    }

    fn must_exist_before_create(&self, _: &Site, _: usize) -> Vec<Vec<usize>> {
        self.needs.clone()
    }

    fn create_input(&self, cx: &CreateCx, input: usize) -> Result<Mapping, OpxError> {
        self.creations.fetch_add(1, Ordering::Relaxed);
        let after = cx.dependencies().next().map(|(_, other)| cx.mapping_of(other).unwrap().runs()[0].1 + 1);
        let shape = self.changer.as_ref().map_or(&cx.computation().inputs()[input].shape, ViewChanger::storage);
        Ok(Grid::on_tile(shape, after.unwrap_or(self.tile)).into())
    }

    fn view_changer(&self, _: &Site, input: usize) -> Option<ViewChanger> {
        self.changer.clone().filter(|_| input == 0)
    }

    fn is_output_created_externally(&self, _: &Site, _: usize) -> bool {
        self.is_external
    }

    fn aliases(&self, _: &Site, input: usize, _: usize) -> bool {
        self.aliased_input == Some(input)
    }
}
