//! `poptorch devices`, and commands on IPUs that are acquired.

use std::fs;

use poptorch_device::{DeviceManager, Environment, Request};
use serde_json::{Value, json};

use crate::folder::Folder;

const RUN: &str = "run linear.onnx --input x.npy --output out.npz";

/// Runs with so many simulated `ipus`, and returns standard output and then standard error.
fn run(folder: &Folder, ipus: &str, line: &str, status: i32) -> String {
    let variables = [("POPTORCH_SIMULATED_IPUS", ipus), ("POPTORCH_SIMULATED_IPU_DIR", "locks")];
    let output = folder.command(line).envs(variables).env_remove("POPTORCH_WAIT_FOR_IPU").output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert_eq!(output.status.code(), Some(status), "{line}\n{text}");
    text
}

fn manager(folder: &Folder) -> DeviceManager {
    let locks = folder.path("locks").display().to_string();
    DeviceManager::new(Environment::fixed([("POPTORCH_SIMULATED_IPUS", "2"), ("POPTORCH_SIMULATED_IPU_DIR", &*locks)]))
}

#[test]
fn the_list_labels_simulated_ipus_and_shows_which_are_in_use() {
    let folder = Folder::new();
    let plain = run(&folder, "", "devices", 0);
    let kinds: Vec<_> = plain.lines().skip(1).map_while(|line| line.split_whitespace().next()).collect();
    assert_eq!(kinds, ["cpu", "ipu-model", "sim", "offline-ipu"]);
    assert!(plain.contains("No IPU driver is installed"));

    let _held = manager(&folder).acquire(&Request::id(1)).unwrap();
    let table = run(&folder, "2", "devices", 0);
    assert_eq!([table.matches("ipu (simulated)").count(), table.matches("in use").count()], [3, 2]);
    let listed: Value = serde_json::from_str(&run(&folder, "2", "devices --json", 0)).unwrap();
    let facts = |ipu: &Value| json!([ipu["id"], ipu["child_ids"], ipu["simulated"], ipu["in_use"]]);
    let ipus: Value = listed["devices"].as_array().unwrap()[4..].iter().map(facts).collect();
    assert_eq!(ipus, json!([[0, [0], true, false], [1, [1], true, true], [2, [0, 1], true, true]]));
    for line in ["devices".into(), format!("{RUN} --device ipu")] {
        assert!(run(&folder, "many", &line, 2).contains("POPTORCH_SIMULATED_IPUS cannot be `many`"));
    }
}

#[test]
fn every_report_labels_a_simulated_ipu() {
    let folder = Folder::new();
    for command in ["profile linear.onnx", "bench linear.onnx --steps 1"] {
        for (device, is_simulated) in [("ipu", true), ("ipu-model", false)] {
            let line = format!("{command} --device {device}");
            assert_eq!(run(&folder, "2", &line, 0).contains("simulated ipu 0"), is_simulated, "{line}");
            let json: Value = serde_json::from_str(&run(&folder, "2", &format!("{line} --json"), 0)).unwrap();
            assert_eq!(json!([json["device"], json["simulated"]]), json!([device, is_simulated]), "{line}");
        }
    }
}

#[test]
fn a_simulated_ipu_gives_the_numbers_of_the_cpu_unless_it_is_absent_or_held() {
    let folder = Folder::new();
    let on = |id: usize| format!("{RUN} --option ipu_id={id}");
    let _held = manager(&folder).acquire(&Request::id(1)).unwrap();
    assert!(run(&folder, "", &on(0), 1).contains("no IPU driver is installed"));
    assert!(run(&folder, "2", &on(1), 1).contains("is in use (simulated ipu 1"));
    assert!(!folder.path("out.npz").exists());
    run(&folder, "2", &on(0), 0);
    let found = fs::read(folder.path("out.npz")).unwrap();
    run(&folder, "", RUN, 0);
    assert_eq!(found, fs::read(folder.path("out.npz")).unwrap());
}

#[test]
fn the_cache_variables_have_an_order() {
    let folder = Folder::new();
    let variables = ["POPTORCH_CACHE_DIR", "POPXL_CACHE_DIR", "POPART_CACHE_DIR"];
    for first in 0..variables.len() {
        let values = variables.iter().enumerate().map(|(at, &name)| (name, if at < first { "" } else { name }));
        assert!(folder.command(RUN).envs(values).output().unwrap().status.success());
        assert_eq!(variables.map(|name| folder.path(name).exists()), [0, 1, 2].map(|at| at <= first));
    }
}
