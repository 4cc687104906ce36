//! Weights of which each group of replicas has its own, against gradients worked by hand.

use poptorch_compiler::{Builder, Compiler, DType, DeviceKind, Options, Reduction, ReplicaGroups, Sgd, StepIo, Tensor};

use crate::ranks::on_ranks;

/// The loss `x * (own + shared)`, in which the gradient of both weights is `x`.
fn compiler(groups: ReplicaGroups, options: Options) -> Compiler {
    let mut g = Builder::new();
    let x = g.input("x", DType::F32, [1]).unwrap();
    let [own, shared] = ["own", "shared"].map(|name| g.weight(name, vector(&[50.0])).unwrap());
    let y = g.add(own, shared).and_then(|w| g.mul(x, w)).unwrap();
    g.output("y", y).and_then(|()| g.set_loss(y)).unwrap();
    Compiler::new(g.finish()).optimizer(Sgd::new(1.0)).options(options).replica_groups("own", groups)
}

fn vector(values: &[f32]) -> Tensor {
    Tensor::new([values.len()], values).unwrap()
}

#[test]
fn each_group_trains_and_reads_its_own_copy() {
    let (four, x) = (Options::default().with_replication_factor(4), [1.0, 3.0, 8.0, 12.0]);
    let (pairs, strided) = (ReplicaGroups::consecutive(2), ReplicaGroups::orthogonal(2));
    let simulated = four.clone().with_device(DeviceKind::Sim).with_tiles_per_ipu(4);
    for (case, groups, options, x, own, outputs) in [
        ("pairs", pairs, four.clone(), &x[..], &[48.0, 40.0][..], [92.0, 92.0, 84.0, 84.0]),
        ("strided", strided, four.clone(), &x, &[45.5, 42.5], [89.5, 86.5, 89.5, 86.5]),
        ("each", ReplicaGroups::consecutive(1), four.clone(), &x, &[49.0, 47.0, 42.0, 38.0], [93.0, 91.0, 86.0, 82.0]),
        ("simulated", strided, simulated, &x, &[45.5, 42.5], [89.5, 86.5, 89.5, 86.5]),
        ("summed", pairs, four.clone().with_reduction(Reduction::Sum), &x, &[46.0, 30.0], [72.0, 72.0, 56.0, 56.0]),
        ("input groups", pairs, four.with_input_group_size(2), &x[..2], &[49.0, 47.0], [97.0, 97.0, 95.0, 95.0]),
    ] {
        let mut session = compiler(groups, options).build().unwrap();
        session.train(&StepIo::new().input("x", &vector(x))).unwrap();
        assert_eq!(session.weight("own").unwrap(), &Tensor::new::<f32>([own.len(), 1], own).unwrap(), "{case}");
        let found = session.infer(&StepIo::new().input("x", &vector(&vec![1.0; x.len()]))).unwrap();
        assert_eq!(found["y"], vector(&outputs), "{case}");
    }
}

#[test]
fn groups_span_ranks() {
    let options = Options::default().with_replication_factor(2);
    let found = on_ranks(
        2,
        |_| compiler(ReplicaGroups::orthogonal(2), options.clone()),
        |rank, mut session| {
            session.train(&StepIo::new().input("x", &vector(&[[1.0, 3.0], [8.0, 12.0]][rank]))).unwrap();
            session.weight("own").unwrap().values::<f32>().unwrap().to_vec()
        },
    );
    assert_eq!(found, [[45.5, 42.5]; 2]);
}

#[test]
fn groups_must_divide_the_replicas_and_name_a_weight() {
    let with = |size| compiler(ReplicaGroups::consecutive(size), Options::default().with_replication_factor(4));
    for (compiler, expected) in [
        (with(3), "groups of 3 replicas, but there are 4"),
        (with(0), "groups of 0"),
        (with(2).replica_groups("other", ReplicaGroups::consecutive(2)), "`other`"),
    ] {
        let message = compiler.build().unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}
