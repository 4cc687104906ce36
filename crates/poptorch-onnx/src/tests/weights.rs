//! Which initializers are trained, and that merged ones come apart.

use poptorch_ir::Role;

use super::*;

impl Model {
    fn made_by(mut self, producer: &str) -> Self {
        self.0.producer_name = Some(producer.into());
        self
    }

    /// Records the module's tensors as the dynamo exporter does, each as `NAME:KIND`.
    fn signature(mut self, tensors: &str) -> Self {
        let line = |(name, kind)| format!("t_{name}: {kind} target='{name}'\n");
        let lines: String = tensors.split(' ').filter_map(|tensor| tensor.split_once(':')).map(line).collect();
        let signature = entry("pkg.torch.export.ExportedProgram.graph_signature", format!("\n# inputs\n{lines}"));
        self.0.main_mut().metadata_props.push(signature);
        self.made_by("pytorch")
    }

    /// Records the arguments of the call that the last node came from.
    fn called_with(mut self, arguments: &str) -> Self {
        let call = format!("%y : [num_users=1] = call_function[target=f](args = ({arguments}), kwargs = {{}})");
        self.0.main_mut().node.last_mut().unwrap().metadata_props.push(entry("pkg.torch.onnx.fx_node", call));
        self
    }

    /// The names of the weights and of the buffers.
    fn state(&self) -> [String; 2] {
        let graph = self.graph();
        [Role::Weight, Role::Buffer].map(|role| {
            let states = graph.states().filter(|(_, state)| state.role == role);
            let mut names: Vec<_> = states.map(|(_, state)| state.name.as_str()).collect();
            names.sort_unstable();
            names.join(" ")
        })
    }

    fn warnings(&self) -> String {
        self.open().training_warnings().collect::<Vec<_>>().join("\n")
    }
}

/// A model with an input, a scale of ones called `w` and a bias of zeros called `b`.
fn new_layer() -> Model {
    Model::new(18).input("x", "n,2").initializer("w", &filled(&[2], 1.0)).initializer("b", &filled(&[2], 0.0))
}

#[test]
fn settings_numbers_and_shapes_are_not_trained() {
    let model = new_layer().initializer("low", &filled(&[1], 0.0)).initializer("half", &filled(&[], 0.5));
    let model =
        model.initializer("sizes", &floats(&[2], &[-1.0, 1.0])).initializer("/Constant_output_0", &filled(&[2], 3.0));
    let nodes = [
        "a = Mul(x,w)",
        "c = Sum(a,b,half,/Constant_output_0)",
        "d = Clip(c,low)",
        "shape = Cast(sizes) to=7",
        "y = Reshape(d,shape)",
    ];
    let model = nodes.into_iter().fold(model, Model::node);
    assert_eq!(model.state(), ["b w", ""]);
    assert_eq!(run(&model.graph(), &floats(&[1, 2], &[1.0, -9.0])), floats(&[2, 1], &[4.5, 0.0]));
    assert_mentions(&model.warnings(), &["does not say", "`b`, `w`"]);
}

#[test]
fn tensors_merged_through_identity_come_apart() {
    let aliases = ["w2 = Identity(w)", "var = Identity(w)", "mean = Identity(b)", "var2 = Identity(var)"];
    let model = aliases.into_iter().fold(new_layer(), Model::node).node("a = BatchNormalization(x,w,b,mean,var)");
    let model = model.node("b2 = Identity(b)").node("mean2 = Identity(b)");
    let model = model.node("y = BatchNormalization(a,w2,b2,mean2,var2)");
    assert_eq!(model.clone().made_by("pytorch").state(), ["b b2 w w2", "mean mean2 var var2"]);
    // From another exporter an Identity may mean the same weight, so that stays shared, with a warning.
    assert_eq!(model.state(), ["b w", "mean mean2 var var2"]);
    assert_mentions(&model.warnings(), &["trained as one", "`b`, `w`"]);
}

#[test]
fn tensors_merged_directly_come_apart_and_are_saved_apart() {
    let mut model = new_layer().node("a = BatchNormalization(x,w,b,b,w) epsilon=0.0");
    model = model.node("y = BatchNormalization(a,w,b,b,w) epsilon=0.0");
    assert_eq!(model.state(), ["b b.1 w w.1", "b.2 b.3 w.2 w.3"]);

    model.0.ir_version = Some(3);
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.onnx");
    model.open().save(&path, [("w", &filled(&[2], 6.0)), ("w.3", &filled(&[2], 4.0))]).unwrap();
    assert_eq!(run(&load(&path).unwrap(), &filled(&[1, 2], 1.0)), filled(&[1, 2], 3.0));
    let saved = OnnxModel::open(&path).unwrap();
    assert!(saved.proto.main().input.iter().any(|input| input.name() == "w.3"), "IR version 3 lists initializers");
}

#[test]
fn a_layer_that_is_applied_twice_stays_one_layer() {
    let model = new_layer().initializer("m", &floats(&[2, 2], &[1.0, 2.0, 3.0, 4.0]));
    let model = model.initializer("other", &floats(&[2, 2], &[4.0, 3.0, 2.0, 1.0])).node("a = Gemm(x,m,b)");
    assert_eq!(model.clone().node("y = Gemm(a,m,b)").state(), ["b m", ""]);
    assert_eq!(model.clone().node("t = Transpose(m)").node("y = MatMul(a,t)").state(), ["b m", ""]);
    let two_layers = model.node("y = Gemm(a,other,b)");
    assert_eq!(two_layers.state(), ["b b.1 m other", ""]);
    assert_mentions(&two_layers.warnings(), &["each train a copy", "`b.1`"]);
}

#[test]
fn the_exporters_records_decide_where_there_are_any() {
    let model =
        new_layer().signature("w:PARAMETER b:PARAMETER mean:BUFFER var:BUFFER t:PARAMETER u:PARAMETER k:BUFFER");
    let model = model.initializer("t", &filled(&[], 2.0)).initializer("k", &filled(&[2], 7.0));
    let model = model.node("a = BatchNormalization(x,w,b,b,w)").called_with("%x, %t_w, %t_b, %t_mean, %t_var, 0.1");
    let model = model.node("c = BatchNormalization(a,w,b,b,w)").called_with("%a, None, None, %t_mean, %t_var, 0.1");
    let model = model.node("d = Mul(c,t)").called_with("%c, %t_t").node("e = Mul(d,t)").called_with("%d, 2.0");
    let model = model.node("f = Mul(e,t)").called_with("%e, %t_u").node("y = Add(f,k)").called_with("%f, %t_k");
    assert_eq!(model.state(), ["b t u w", "k mean var"]);
    assert_eq!(model.warnings(), "");
    let graph = model.graph();
    let doubled = graph.evaluate(&[("x", filled(&[1, 2], 1.0)), ("t", filled(&[], 4.0))]).unwrap();
    assert!((doubled.outputs[0].1.values::<f32>().unwrap()[0] - 23.0).abs() < 1e-3);
}

#[test]
fn what_the_exporter_lost_is_a_warning() {
    let model = new_layer().signature("w:PARAMETER fc.bias:PARAMETER bn.weight:PARAMETER bn.running_var:BUFFER");
    let warnings = model.node("y = Mul(x,w)").warnings();
    assert_mentions(&warnings, &["without them (`bn`)", "other tensors (`fc.bias`)", "optimize=False"]);
}
