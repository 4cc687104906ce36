//! Arrays that are read as they are needed.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc;

use flate2::Compression;
use flate2::write::GzEncoder;
use poptorch_data::{Contents, Dataset, Order, Rows, Scaling, load_ahead, read_rows, read_tensors, write_npy};
use poptorch_tensor::{DType, Tensor, TensorType};

use crate::numpy_files::{counting, fixture, zip_of};

fn streamed(path: &Path) -> Vec<(String, Rows)> {
    let arrays = match read_rows(path, 0).unwrap() {
        Contents::Named(arrays) => arrays,
        Contents::Single(rows) => vec![("f32".into(), rows)],
        _ => unreachable!(),
    };
    assert!(arrays.iter().all(|(_, rows)| rows.in_memory().is_none()));
    arrays
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn idx_file() -> Vec<u8> {
    let header = [0x0d03, 2, 3, 4].into_iter().flat_map(u32::to_be_bytes);
    header.chain((0..24_u8).flat_map(|value| f32::from(value).to_be_bytes())).collect()
}

#[test]
fn every_layout_streams_the_rows_that_it_holds() {
    let (folder, npy) = (tempfile::tempdir().unwrap(), fs::read(fixture("version2.npy")).unwrap());
    let files = [
        fs::read(fixture("types.npz")).unwrap(),
        zip_of("f32.npy", &npy),
        gzipped(&npy),
        npy,
        gzipped(&idx_file()),
        idx_file(),
    ];
    for bytes in files {
        fs::write(folder.path().join("data"), bytes).unwrap();
        for (name, rows) in streamed(&folder.path().join("data")) {
            let whole = counting(name.split(' ').next().unwrap().parse().unwrap());
            assert_eq!(rows.select(&[1, 0, 1, 1]).unwrap(), whole.select_rows(&[1, 0, 1, 1]).unwrap(), "{name}");
            assert!(rows.select(&[2]).is_err());
        }
    }
}

#[test]
fn an_idx_or_gzip_file_that_is_cut_anywhere_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in [idx_file(), gzipped(&idx_file())] {
        for length in 3..bytes.len() {
            fs::write(&file, &bytes[..length]).unwrap();
            let message = read_tensors(&file).unwrap_err().to_string();
            assert!(message.contains("cut short"), "at {length}: {message}");
        }
    }
}

#[test]
fn a_file_that_changes_while_it_is_streamed_is_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    write_npy(&file, &counting(DType::F32)).unwrap();
    let (_, rows) = streamed(file.path()).remove(0);
    fs::write(&file, b"something else").unwrap();
    assert!(rows.select(&[0]).unwrap_err().to_string().contains("has changed since it was opened"));
}

/// Row `i` is `[i, 100 i]`.
fn made_up(rows: usize) -> Rows {
    Rows::streamed(TensorType::new(DType::I64, [rows, 2]), |rows| {
        Ok(Tensor::new([rows.len(), 2], &rows.iter().flat_map(|&i| [i as i64, 100 * i as i64]).collect::<Vec<_>>())?)
    })
}

#[test]
fn a_streamed_dataset_splits_and_shuffles_as_one_in_memory() {
    let batches = |rows: Rows| {
        let (kept, _) = Dataset::new([("x", rows)]).unwrap().split(0.3, 5).unwrap();
        let (kept, _) = kept.split(0.2, 6).unwrap();
        let batches = kept.batches(4, Order::Shuffled { seed: 1, epoch: 2 }).unwrap();
        load_ahead(&kept, batches, |batches| batches.map(Result::unwrap).collect::<Vec<_>>())
    };
    assert_eq!(batches(made_up(30)), batches(made_up(30).read().unwrap().into()));
}

#[test]
fn the_next_batch_is_loaded_while_this_one_is_in_use() {
    let (data, (loaded, notices)) = (Dataset::new([("x", made_up(1000))]).unwrap(), mpsc::channel());
    load_ahead(&data, (0..1000).inspect(move |&at| loaded.send(at).unwrap()), |items| {
        assert_eq!(items.next(), Some(0));
        assert!(notices.iter().take(2).eq([0, 1]));
    });
    assert!(notices.iter().count() <= 2);
}

#[test]
fn conversions_keep_values_or_name_the_row() {
    for rows in [made_up(4), made_up(4).read().unwrap().into()] {
        let narrow = rows.cast(DType::U8, "`x`").and_then(|narrow| narrow.select(&[1, 3]));
        assert!(narrow.unwrap_err().to_string().starts_with("row 3 of `x` holds 300, which u8 cannot"));
        let mut scaling = Scaling::default();
        (scaling.divisor, scaling.mean, scaling.deviation) = (Some(2.0), vec![1.0, 50.0], vec![0.25]);
        let scaled = rows.scale(&scaling).unwrap();
        assert_eq!(scaled.select(&[3, 0]).unwrap().values::<f32>().unwrap(), [2.0, 400.0, -4.0, -200.0]);
        scaling.mean.push(0.0);
        assert!(rows.scale(&scaling).unwrap_err().to_string().contains("3 means or deviations"));
    }
    let fraction = Rows::from(Tensor::new([2], &[1.0_f32, 1.5]).unwrap()).cast(DType::I64, "`x`");
    assert!(fraction.unwrap_err().to_string().contains("row 1 of `x` holds 1.5"));
}
