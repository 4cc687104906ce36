//! The rules between crates: each depends only on lower layers, and few may use `unsafe`.

use std::fs;

use anyhow::{Context, Result, ensure};
use cargo_metadata::{DependencyKind, Metadata, Package};

/// The crates, lowest layer first.
const LAYERS: &[&[&str]] = &[
    &["poptorch-tensor", "poptorch-options"],
    &["poptorch-primitive", "poptorch-hostio", "poptorch-data"],
    &["poptorch-ir", "poptorch-program", "poptorch-kernels"],
    &["poptorch-optim", "poptorch-onnx", "poptorch-opx", "poptorch-engine"],
    &["poptorch-passes", "poptorch-model"],
    &["poptorch-device"],
    &["poptorch-compiler"],
    &["poptorch-train", "poptorch-fit", "poptorch-report"],
    &["poptorch-cli", "poptorch-py"],
    &["poptorch-tests", "poptorch-fuzz", "xtask"],
];

const MAY_USE_UNSAFE: &[&str] = &["poptorch-kernels", "poptorch-engine", "poptorch-py"];
const FORBID_UNSAFE: &str = "#![forbid(unsafe_code)]";

/// Reports every broken rule at once.
pub(crate) fn check(metadata: &Metadata) -> Result<()> {
    let mut faults = Vec::new();
    for package in metadata.workspace_packages() {
        faults.extend(layer_faults(package));
        faults.extend(unsafe_faults(package)?);
    }
    ensure!(faults.is_empty(), "the architecture's rules are broken:\n  {}", faults.join("\n  "));
    Ok(())
}

fn layer_of(name: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&name))
}

fn layer_faults(package: &Package) -> Vec<String> {
    let name = package.name.as_str();
    let Some(layer) = layer_of(name) else {
        return vec![format!("{name} has no layer; add it to LAYERS in {}", file!())];
    };
    let needed = package.dependencies.iter().filter(|dependency| dependency.kind != DependencyKind::Development);
    let faults = needed.filter_map(|dependency| match layer_of(&dependency.name) {
        Some(other) if other >= layer => Some(format!(
            "{name} (layer {layer}) depends on {} (layer {other}); move what they share to a lower layer",
            dependency.name
        )),
        None if dependency.path.is_some() => {
            Some(format!("{name} depends on {}, which has no layer; add it to LAYERS in {}", dependency.name, file!()))
        }
        _ => None,
    });
    faults.collect()
}

fn unsafe_faults(package: &Package) -> Result<Vec<String>> {
    let mut faults = Vec::new();
    if MAY_USE_UNSAFE.contains(&package.name.as_str()) {
        return Ok(faults);
    }
    for target in &package.targets {
        // These are not shipped, and a test that counts allocations needs `unsafe`.
        if target.is_test() || target.is_bench() || target.is_example() || target.is_custom_build() {
            continue;
        }
        let path = &target.src_path;
        let source = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
        if !source.lines().any(|line| line.trim_end() == FORBID_UNSAFE) {
            faults.push(format!("{path} allows unsafe code; add `{FORBID_UNSAFE}` at its top"));
        }
    }
    Ok(faults)
}

#[cfg(test)]
mod tests {
    use cargo_metadata::MetadataCommand;

    use super::*;

    /// Checks a real workspace of `(name, end of the manifest, file in src, its text)`, and returns the complaint.
    fn complaint(crates: &[(&str, &str, &str, &str)]) -> Option<String> {
        let root = tempfile::tempdir().unwrap();
        fs::write(root.path().join("Cargo.toml"), "[workspace]\nmembers = ['crates/*']").unwrap();
        for (name, manifest, file, source) in crates {
            let folder = root.path().join("crates").join(name);
            fs::create_dir_all(folder.join("src")).unwrap();
            fs::write(folder.join("Cargo.toml"), format!("[package]\nname = 'poptorch-{name}'\n{manifest}")).unwrap();
            fs::write(folder.join("src").join(file), source).unwrap();
        }
        let metadata = MetadataCommand::new().current_dir(root.path()).no_deps().exec().unwrap();
        check(&metadata).err().map(|error| error.to_string())
    }

    #[test]
    fn crates_depend_only_on_lower_layers() {
        for (table, dependency, expected) in [
            ("dependencies", "tensor", None),
            ("dev-dependencies", "cli", None),
            ("dependencies", "cli", Some("poptorch-ir (layer 2) depends on poptorch-cli (layer 8)")),
            ("dependencies", "kernels", Some("depends on poptorch-kernels (layer 2)")),
            ("build-dependencies", "cli", Some("depends on poptorch-cli")),
            ("target.'cfg(windows)'.dependencies", "cli", Some("depends on poptorch-cli")),
            ("dev-dependencies", "stranger", Some("poptorch-stranger has no layer")),
            ("dependencies", "stranger", Some("depends on poptorch-stranger, which has no layer")),
        ] {
            let manifest = format!(
                "[{table}]\nserde = '1'\nalias = {{ package = 'poptorch-{dependency}', path = '../{dependency}' }}"
            );
            let found =
                complaint(&[("ir", &manifest, "lib.rs", FORBID_UNSAFE), (dependency, "", "lib.rs", FORBID_UNSAFE)]);
            assert_eq!(found.is_some(), expected.is_some(), "{table} {dependency}: {found:?}");
            assert!(found.unwrap_or_default().contains(expected.unwrap_or_default()), "{table} {dependency}");
        }
    }

    #[test]
    fn only_kernels_engine_and_bindings_may_allow_unsafe_code() {
        for (name, file, source, passes) in [
            ("ir", "lib.rs", "//! Docs.\n#![forbid(unsafe_code)]\n", true),
            ("kernels", "lib.rs", "", true),
            ("engine", "lib.rs", "", true),
            ("py", "lib.rs", "", true),
            ("ir", "lib.rs", "", false),
            ("ir", "lib.rs", "// #![forbid(unsafe_code)]", false),
            ("ir", "lib.rs", "#![deny(unsafe_code)]", false),
            ("cli", "main.rs", "fn main() {}", false),
        ] {
            let found = complaint(&[(name, "", file, source)]);
            assert_eq!(found.is_none(), passes, "{name} with {source:?}");
            assert!(found.is_none_or(|message| message.contains(&format!("{file} allows unsafe code"))));
        }
    }
}
