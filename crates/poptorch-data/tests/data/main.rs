//! Files and datasets, through the public interface.

mod atomic_writes;
mod datasets;
mod numpy_files;
mod safetensors_files;
mod streaming;
#[cfg(feature = "loaders")]
mod tables;
