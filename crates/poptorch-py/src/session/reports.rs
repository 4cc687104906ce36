//! The reports on a session's tiles that `enableProfiling` asks for.

use std::fs;
use std::path::Path;

use poptorch_compiler::{Error, Mode, Profile, Session, StepIo};
use poptorch_report::{Page, Trace};
use pyo3::PyResult;

use crate::error::error;

/// Writes nothing if the device has no tiles.
pub(super) fn write(session: &Session, mode: Mode, io: &StepIo, folder: &Path) -> PyResult<()> {
    let inputs: Vec<_> = io.inputs().map(|(name, given)| (name, given.ty())).collect();
    match session.ipu_profile(mode, &inputs) {
        Ok(profile) => save(&profile, folder).map_err(|problem| {
            error(format!("cannot write the profile: {problem}; give `enableProfiling` another folder"))
        }),
        Err(Error::NoTiles) => Ok(()),
        Err(problem) => {
            tracing::warn!("no profile of the tiles is written: {problem}");
            Ok(())
        }
    }
}

fn save(profile: &Profile, folder: &Path) -> Result<(), Box<dyn std::error::Error>> {
    fs::create_dir_all(folder).map_err(|problem| format!("`{}`: {problem}", folder.display()))?;
    fs::write(folder.join("profile.txt"), profile.to_string())?;
    let title = folder.file_name().unwrap_or_default().to_string_lossy();
    Page::of_profile(&title, profile).save(folder.join("report.html"))?;
    Ok(Trace::of_profile(profile).save(folder.join("trace.json"))?)
}
