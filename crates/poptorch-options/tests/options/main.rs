//! Options, as Rust programs, command lines and files use them.

mod checks;
mod files;
mod keys;
mod page;

use poptorch_options::Options;

/// The options that `KEY=VALUE` words set.
fn options(settings: &str) -> Options {
    let mut options = Options::default();
    for (key, value) in settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()) {
        options.set(key, value).unwrap();
    }
    options
}
