//! A session's hold on its device.

use poptorch_compiler::{
    Builder, Compiler, ConnectionType, DType, DeviceError, DeviceKind, Dim, Error, Mode, Options, Session, Sgd, StepIo,
    Tensor,
};

fn session(options: Options) -> Session {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [Dim::from(2), 2.into()]).unwrap();
    let labels = g.input("labels", DType::I64, [Dim::from(2)]).unwrap();
    let logits = g.linear("head", x, 2, 2).unwrap();
    let loss = g.cross_entropy(logits, labels).unwrap();
    g.output("logits", logits).unwrap();
    g.set_loss(loss).unwrap();
    Compiler::new(g.finish()).optimizer(Sgd::new(0.5)).options(options.with_threads(1)).build().unwrap()
}

fn data() -> (Tensor, Tensor) {
    (Tensor::new([2, 2], &[1.0_f32, 0.0, 0.5, 2.0]).unwrap(), Tensor::new([2], &[0_i64, 1]).unwrap())
}

#[test]
fn every_kind_of_step_attaches_on_demand_and_training_outlives_detaching() {
    let (x, labels) = data();
    let io = StepIo::new().input("x", &x).input("labels", &labels);
    for kind in [DeviceKind::Cpu, DeviceKind::IpuModel, DeviceKind::Sim] {
        let options = Options::default().with_device(kind);
        let mut steady = session(options.clone());
        assert_eq!(steady.attach_to_device(), Err(Error::Device(DeviceError::AlreadyAttached)), "{kind}");
        let mut fitful = session(options.with_connection_type(ConnectionType::OnDemand));
        fitful.prepare(Mode::Training, &io).unwrap();
        assert_eq!(fitful.detach_from_device(), Err(Error::Device(DeviceError::AlreadyDetached)), "{kind}");
        for _ in 0..3 {
            assert_eq!(fitful.train(&io).unwrap(), steady.train(&io).unwrap(), "{kind}");
            fitful.detach_from_device().unwrap();
            assert_eq!(fitful.evaluate(&io).unwrap().loss, steady.evaluate(&io).unwrap().loss, "{kind}");
            fitful.detach_from_device().unwrap();
            fitful.infer(&io).unwrap();
            fitful.detach_from_device().unwrap();
        }
        assert!(!fitful.is_attached_to_device(), "{kind}");
        fitful.attach_to_device().unwrap();
        assert!(fitful.is_attached_to_device(), "{kind}");
    }
}

#[test]
fn an_offline_ipu_compiles_what_another_device_runs() {
    let (x, labels) = data();
    let io = StepIo::new().input("x", &x).input("labels", &labels);
    let mut offline = session(Options::default().with_connection_type(ConnectionType::Never));
    let steps = [offline.train(&io).map(drop), offline.infer(&io).map(drop), offline.evaluate(&io).map(drop)];
    for result in steps.into_iter().chain([offline.attach_to_device(), offline.detach_from_device()]) {
        assert_eq!(result, Err(Error::Device(DeviceError::Offline)));
    }
    assert!(!offline.is_attached_to_device());

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("step");
    offline.prepare(Mode::Training, &io).unwrap();
    offline.save_executable(&file, &[]).unwrap();
    let mut model = session(Options::default().with_device(DeviceKind::IpuModel));
    model.load_executable(&file).unwrap();
    assert_eq!(model.cached_programs(), 3, "each step compiled its program before it was refused");
    assert_eq!(model.train(&io).unwrap(), session(Options::default()).train(&io).unwrap());
}
