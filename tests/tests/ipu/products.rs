//! Planned products on the simulator, against the CPU.

use poptorch_compiler::{
    AdamW, Compiler, Conv, ConvPart, DType, DeviceKind, Mode, MultiConv, Optimizer, Options, PartialsType, Session,
    Sgd, Tensor, TensorType,
};
use poptorch_primitive::{Primitive, Product};
use poptorch_program::Storage;
use poptorch_program::ipu::{Action, Blocks, Method, TileProgram, Work};
use poptorch_tests::{Case, assert_close, floats, io};

/// Tiles, and the share of each that a product may use.
const MACHINES: [(usize, f64); 5] = [(1, 0.6), (7, 0.6), (1472, 0.6), (4, 0.002), (38, 0.001)];

/// The ways of lowering a product that some case has taken.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    methods: [bool; 3],
    serial: bool,
    stages: bool,
    sliced_channels: bool,
}

#[test]
fn matmuls_and_their_gradients() {
    let mut seen = Seen::default();
    let rows: [(&[usize], &[usize]); 10] = [
        (&[37, 70], &[70, 51]),
        (&[1, 300], &[300, 33]),
        (&[3, 5000], &[5000, 2]),
        (&[130, 1], &[1, 67]),
        (&[5, 19, 33], &[5, 33, 21]),
        (&[2, 1, 9, 40], &[3, 40, 35]),
        (&[50, 24], &[40, 24, 3]),
        (&[40, 3, 24], &[24, 50]),
        (&[6, 0], &[0, 5]),
        (&[0, 4], &[4, 5]),
    ];
    for (left, right) in rows {
        let mut g = Case::new(DType::F32);
        let (a, b, bias) = (g.w(left), g.w(right), g.w(&right[right.len() - 1..]));
        let y = g.matmul(a, b).and_then(|y| g.add(y, bias)).and_then(|y| g.relu(y)).unwrap();
        g.conclude(&[y]).unwrap();
        assert_like_cpu(&format!("{left:?} by {right:?}"), &g, &mut seen);
    }
    assert_eq!(seen, Seen { methods: [true; 3], serial: true, stages: true, sliced_channels: false });
}

#[test]
fn convolutions_and_their_gradients() {
    let (conv, mut seen) = (Conv::default, Seen::default());
    let rows: [(&str, &[usize], &[usize], Conv); 10] = [
        ("plain", &[2, 3, 7, 6], &[5, 3, 3, 3], conv()),
        ("deep", &[1, 150, 3, 3], &[35, 150, 3, 2], conv().padding(1)),
        ("pointwise", &[5, 40, 3, 5], &[37, 40, 1, 1], conv()),
        ("pointwise and strided", &[2, 4, 6, 5], &[7, 4, 1, 1], conv().strides(&[2])),
        ("grouped", &[2, 36, 5, 5], &[60, 12, 3, 3], conv().groups(3).padding(1)),
        ("depthwise", &[2, 9, 6, 6], &[18, 1, 3, 3], conv().groups(9).strides(&[2])),
        ("all at once", &[2, 4, 11, 9], &[6, 2, 2, 3], conv().groups(2).strides(&[3, 2]).dilations(&[2]).padding(2)),
        ("more padding than filter", &[1, 2, 2, 2], &[3, 2, 2, 2], conv().padding(3)),
        ("three axes", &[2, 2, 4, 5, 4], &[3, 2, 2, 3, 2], conv().strides(&[1, 2, 1]).padding(1)),
        ("empty batch", &[0, 3, 5], &[4, 3, 3], conv()),
    ];
    for (name, image, filters, conv) in rows {
        let mut g = Case::new(DType::F32);
        let (x, w, bias) = (g.w(image), g.w(filters), g.w(&filters[..1]));
        let y = g.conv(x, w, Some(bias), conv).and_then(|y| g.relu(y)).unwrap();
        g.conclude(&[y]).unwrap();
        assert_like_cpu(name, &g, &mut seen);
    }
    assert_eq!(seen, Seen { methods: [true; 3], serial: true, stages: true, sliced_channels: true });
}

/// Small whole numbers have exact sums in every type, so any order of adding gives the same bits.
#[test]
fn every_type_gives_exact_sums() {
    use DType::{BF16, F16, F64, I32, I64};
    let (float, half) = (PartialsType::Float, PartialsType::Half);
    for (dtype, partials) in
        [(F16, float), (F16, half), (BF16, float), (BF16, half), (F64, float), (I32, float), (I64, float)]
    {
        let mut g = Case::new(dtype);
        let [a, b] = [[21, 200], [200, 35]].map(|shape| {
            let signs = floats(F64, &shape, shape[0] as u64);
            let ty = TensorType::new(dtype, shape);
            g.given(Tensor::from_scalars(ty, signs.scalars().map(|x| x.to_f64().round().into())).unwrap())
        });
        g.matmul(a, b).and_then(|y| g.output("y", y)).unwrap();
        let infer = |options: Options| {
            let compiler = Compiler::new(g.graph().clone()).options(options.with_matmul_partials(partials));
            compiler.build().unwrap().infer(&io(&g.inputs)).unwrap()["y"].clone()
        };
        let expected = infer(Options::default());
        for machine in MACHINES {
            assert_eq!(infer(sim(machine)), expected, "{dtype}, {partials:?}, {machine:?}");
        }
    }
}

#[test]
fn an_update_runs_where_its_weight_is() {
    let mut g = Case::new(DType::F32);
    let (x, w) = (g.x(&[64, 200]), g.w(&[200, 120]));
    g.matmul(x, w).and_then(|y| g.conclude(&[y])).unwrap();
    let program = session(&g, AdamW::new(0.01), sim((64, 0.6))).tile_program(Mode::Training, &[]).unwrap();
    let mut writes = 0;
    for blocks in all_blocks(&program) {
        for output in blocks.outputs().iter().filter(|output| output.layout.shape().elements() == 200 * 120) {
            let variable = program.variable(output.variable);
            if matches!(variable.storage, Storage::State(_)) {
                let homes = variable.mapping.seen_through(&output.layout).unwrap();
                for (block, tile) in blocks.grid.blocks() {
                    block.for_each(|at| {
                        assert!(homes.iter().any(|home| home.tile_at(at) == Some(tile)), "{}", variable.name)
                    });
                }
                writes += 1;
            }
        }
    }
    assert_eq!(writes, 3, "the weight and two moments are each written once");
}

#[test]
fn less_memory_is_bought_with_time() {
    let mut g = Case::new(DType::F32);
    let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, [2048, 2048]).unwrap());
    g.matmul(a, b).and_then(|y| g.output("y", y)).unwrap();
    let profiles = [0.6, 0.2, 0.05].map(|proportion| {
        let compiler = Compiler::new(g.graph().clone()).options(sim((1472, proportion)));
        let profile = compiler.build().unwrap().ipu_profile(Mode::Inference, &[]).unwrap();
        let (fullest, own) = (*profile.data_bytes().iter().max().unwrap(), 3 * 4 * 2048 * 2048 / 1472);
        assert!(fullest as f64 <= 1.25 * own as f64 + proportion * 638_976.0, "{proportion}: {fullest}");
        (profile.cycles(), fullest)
    });
    assert!(profiles.is_sorted_by(|a, b| a.0 < b.0 && a.1 > b.1), "{profiles:?}");
}

#[test]
fn a_part_of_a_multi_conv_has_its_own_memory_proportion() {
    for (proportion, is_sliced) in [(0.6, false), (0.0, true)] {
        let mut g = Case::new(DType::F32);
        let part = ConvPart::new(g.x(&[2, 64, 8, 8]), g.w(&[64, 64, 3, 3]), None, Conv::default());
        let outputs = g.multi_conv(&[part.memory_proportion(proportion)], MultiConv::default()).unwrap();
        g.conclude(&outputs).unwrap();
        let program = session(&g, Sgd::new(1.0), sim((4, 0.6))).tile_program(Mode::Inference, &[]).unwrap();
        assert_eq!(has_serial(&program), is_sliced, "{proportion}");
    }
}

fn assert_like_cpu(case: &str, g: &Case, seen: &mut Seen) {
    let run = |options| {
        let mut session = session(g, Sgd::new(1.0).momentum(0.9), options);
        let output = session.infer(&io(&g.inputs)).unwrap_or_else(|error| panic!("{case}: {error}"))["y0"].clone();
        session.train(&io(&g.inputs)).unwrap_or_else(|error| panic!("{case}: {error}"));
        (output, session)
    };
    let (expected, cpu) = run(Options::default());
    for machine in MACHINES {
        let ((found, sim), case) = (run(sim(machine)), format!("{case} on {machine:?}"));
        assert_close(&case, &found, &expected);
        let weights = cpu.weights();
        sim.weights().iter().for_each(|(name, found)| assert_close(&format!("{case}, {name}"), found, &weights[name]));
        seen.note(&sim.tile_program(Mode::Training, &[]).unwrap());
    }
}

impl Seen {
    fn note(&mut self, program: &TileProgram) {
        self.serial |= has_serial(program);
        for blocks in all_blocks(program) {
            match blocks.computation.primitive() {
                Primitive::Contraction(contraction) => {
                    let methods = [Method::Vector, Method::Amp, Method::AmpSwapped];
                    self.methods.iter_mut().zip(methods).for_each(|(seen, method)| *seen |= blocks.method == method);
                    let is_conv = matches!(contraction.product, Product::Conv(_));
                    self.sliced_channels |= is_conv && blocks.outputs()[0].layout.offset() > 0;
                }
                Primitive::Reduce(_) => {
                    let adds_partials = program.variable(blocks.inputs()[0].variable).name.ends_with("partials");
                    self.stages |= adds_partials && blocks.partials() > 1;
                }
                _ => {}
            }
        }
    }
}

fn has_serial(program: &TileProgram) -> bool {
    program.moments().iter().any(|step| matches!(step.action, Action::Serial(_)))
}

fn all_blocks(program: &TileProgram) -> impl Iterator<Item = &Blocks> {
    let works = program.moments().into_iter().flat_map(|step| match &step.action {
        Action::Compute(works) => &works[..],
        _ => &[],
    });
    works.filter_map(|work| if let Work::Blocks(blocks) = work { Some(blocks) } else { None })
}

fn session(g: &Case, optimizer: impl Into<Optimizer>, options: Options) -> Session {
    Compiler::new(g.graph().clone()).optimizer(optimizer).options(options).build().unwrap()
}

fn sim((tiles, proportion): (usize, f64)) -> Options {
    Options::default().with_device(DeviceKind::Sim).with_tiles_per_ipu(tiles).with_memory_proportion(0, proportion)
}
