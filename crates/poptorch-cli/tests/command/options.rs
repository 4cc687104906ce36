//! Listing options, and setting them by flags and files.

use std::fs;

use poptorch_options::Key;

use crate::folder::Folder;

const RUN: &str = "run linear.onnx --input x.npy --output out.npz";

#[test]
fn every_option_is_listed_with_its_default_and_status() {
    let folder = Folder::new();
    let (table, json) = (folder.run("options", 0).0, folder.json("options"));
    let listed = json["options"].as_array().unwrap();
    assert!(listed.iter().map(|option| option["key"].as_str().unwrap()).eq(Key::all().map(Key::name)));
    assert!(Key::all().all(|key| table.contains(&format!("\n  {} ", key.name()))));
    let one = &folder.json("options accumulationFactor")["options"][0];
    assert_eq!([&one["key"], &one["default"], &one["status"]], ["gradient_accumulation", "1", "has effect"]);
    assert!(folder.run("options device_iteration", 2).1.contains("did you mean `device_iterations`"));
}

#[test]
fn flags_override_the_file_and_add_to_its_lists() {
    let folder = Folder::new();
    fs::write(folder.path("o.toml"), "model_name = 'file'\nlog_dir = 'dumps'\ndotChecks = ['Fwd0']").unwrap();
    folder.run(&format!("{RUN} --option model_name=flag --options o.toml --option dotChecks=Final"), 0);
    let dumps = fs::read_dir(folder.path("dumps")).unwrap().map(|file| file.unwrap().file_name());
    let mut dumps: Vec<_> = dumps.map(|name| name.into_string().unwrap()).collect();
    dumps.sort();
    assert_eq!(dumps, ["flag_0_Final.dot", "flag_0_Fwd0.dot"]);
}

#[test]
fn bad_options_are_explained_and_nothing_is_written() {
    let folder = Folder::new();
    fs::write(folder.path("broken.toml"), "threads = ").unwrap();
    fs::write(folder.path("slip.toml"), "treads = 1").unwrap();
    for (flags, status, message) in [
        ("--options absent.toml", 1, "cannot read the options in absent.toml"),
        ("--options broken.toml", 2, "broken.toml: the options are not valid TOML"),
        ("--options slip.toml", 2, "slip.toml: there is no option `treads`; did you mean `threads`?"),
        ("--option execution_mode=Phased --option enablePipelining=true", 2, "set only one of them"),
        ("--option engineOptions.a=b", 2, "closed Poplar SDK"),
        ("--option gradient_accumulation=2 --option accumulationFactor=3", 2, "two values"),
        ("--option compileEngine=false", 1, "`compileEngine`"),
    ] {
        let stderr = folder.run(&format!("{RUN} {flags}"), status).1;
        assert!(stderr.contains(message), "{flags}: {stderr}");
        assert!(!folder.path("out.npz").exists());
    }
}

#[test]
fn an_ignored_option_draws_a_warning_unless_warnings_are_capped() {
    let folder = Folder::new();
    let warning = "warning: option `logDir` is ignored; set `log_dir`";
    assert!(folder.run(&format!("{RUN} --option logDir=x"), 0).1.contains(warning));
    assert!(!folder.run(&format!("{RUN} --option logDir=x --option max_repeat_logs=0"), 0).1.contains(warning));
}

#[test]
fn the_environment_turns_the_cache_on_and_a_damaged_entry_is_replaced() {
    let folder = Folder::new();
    let run = |flags: &str| {
        let output = folder.command(&format!("{RUN} {flags}")).env("POPTORCH_CACHE_DIR", "cache").output().unwrap();
        assert!(output.status.success());
        (String::from_utf8(output.stderr).unwrap(), fs::read(folder.path("out.npz")).unwrap())
    };
    let (_, expected) = run("--option enableEngineCaching=false");
    assert!(!folder.path("cache").exists());
    run("");
    let entry = fs::read_dir(folder.path("cache")).unwrap().next().unwrap().unwrap().path();
    fs::write(entry, "damaged").unwrap();
    let (stderr, found) = run("");
    assert!(stderr.contains("warning:") && stderr.contains("compiled again"), "{stderr}");
    assert_eq!(found, expected);
    assert_eq!(run(""), (String::new(), expected));
}

#[test]
fn a_product_that_is_named_or_a_batch_is_made_in_pieces() {
    let folder = Folder::new();
    let products = |flags: &str| {
        folder.run(&format!("bench linear.onnx --input x.npy --per-op {flags}"), 0).0.matches("matmul").count()
    };
    assert_eq!(products("--option serialized_matmuls=*=output_channels:3"), 3 * products(""));
    assert_eq!(products("--option batchSerializationSettings.factor=2"), 2 * products(""));
    let (_, message) = folder.run(&format!("{RUN} --option serialized_matmuls=*=output_channels:2"), 1);
    assert!(message.contains("the factor 2 does not divide the 3 columns"), "{message}");
}
