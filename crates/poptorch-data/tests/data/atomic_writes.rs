//! Files are written whole or not at all.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use poptorch_data::{DataError, check_writable, write_atomically};

fn write_new(path: &Path) -> Result<(), DataError> {
    write_atomically(path, |file| file.write_all(b"new"))
}

#[test]
fn a_failure_leaves_the_old_file_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    fs::write(&path, "old").unwrap();
    check_writable(&path).unwrap();
    check_writable(folder.path().join("other.onnx")).unwrap();
    let failed = write_atomically(&path, |file| {
        file.write_all(&[0; 100_000])?;
        Err(io::ErrorKind::StorageFull.into())
    });
    let message = failed.unwrap_err().to_string();
    assert!(message.contains("model.onnx") && message.contains("free some space"), "{message}");
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);

    write_new(&path).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}

#[test]
fn the_check_foresees_the_write() {
    let folder = tempfile::tempdir().unwrap();
    let locked = folder.path().join("locked");
    fs::write(&locked, "old").unwrap();
    let mut permissions = fs::metadata(&locked).unwrap().permissions();
    permissions.set_readonly(true);
    fs::set_permissions(&locked, permissions).unwrap();
    for (name, expected) in [
        ("absent/out", "absent` does not exist; create it"),
        ("locked/out", "locked` does not exist; create it"),
        (".", "names a folder"),
        ("absent/", "names a folder"),
        ("locked", "read-only"),
        (&"x".repeat(300), "check the path"),
    ] {
        let path = folder.path().join(name);
        let message = check_writable(&path).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
        assert_eq!(write_new(&path).unwrap_err().to_string(), message);
    }
}

#[cfg(unix)]
mod unix {
    use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
    use std::process::Command;

    use poptorch_data::{Contents, read_tensors, write_npz};
    use poptorch_tensor::{DType, Tensor};

    use super::*;

    #[test]
    fn permissions_are_the_usual_or_the_old_ones() {
        let folder = tempfile::tempdir().unwrap();
        let (plain, atomic) = (folder.path().join("plain"), folder.path().join("atomic"));
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
        fs::write(&plain, "").unwrap();
        write_new(&atomic).unwrap();
        assert_eq!(mode(&atomic), mode(&plain));

        fs::set_permissions(&atomic, fs::Permissions::from_mode(0o660)).unwrap();
        write_new(&atomic).unwrap();
        assert_eq!(mode(&atomic), 0o660);
    }

    #[test]
    fn links_are_followed() {
        let folder = tempfile::tempdir().unwrap();
        let (link, cycle) = (folder.path().join("latest"), folder.path().join("cycle"));
        symlink("real", &link).unwrap();
        write_new(&link).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(folder.path().join("real")).unwrap(), b"new");

        symlink("cycle", &cycle).unwrap();
        assert!(write_new(&cycle).is_err());
    }

    #[test]
    fn a_pipe_carries_the_file_and_stays_a_pipe() {
        let folder = tempfile::tempdir().unwrap();
        let pipe = folder.path().join("pipe");
        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let tensors = vec![("x".to_owned(), Tensor::scalar(DType::F32, 1.5))];
        let source = pipe.clone();
        let reader = std::thread::spawn(|| read_tensors(source));
        write_npz(&pipe, tensors.clone()).unwrap();
        assert!(fs::metadata(&pipe).unwrap().file_type().is_fifo());
        assert_eq!(reader.join().unwrap().unwrap(), Contents::Named(tensors));
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_has_no_name_until_it_is_whole() {
    let folder = tempfile::tempdir().unwrap();
    let files = || fs::read_dir(folder.path()).unwrap().count();
    let written = write_atomically(folder.path().join("out"), |file| {
        file.write_all(b"half").and_then(|()| file.flush())?;
        assert_eq!(files(), 0, "a process that was killed now would leave a part behind");
        Ok(())
    });
    written.unwrap();
    assert_eq!(files(), 1);
}
