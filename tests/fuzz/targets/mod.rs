//! Fuzz targets. `cargo test` runs each on its corpus and on one mutation of each input.

mod block_stream;
mod csv_table;
mod event_log;
mod model;
mod mutation;
mod run_file;
mod scenario;
mod sql;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

pub use mutation::mutate_input;
use tempfile::NamedTempFile;

pub struct FuzzTarget {
    pub name: &'static str,
    /// Panics if the input triggers a bug.
    pub check_input: fn(&[u8]),
    create_seeds: fn() -> Vec<Vec<u8>>,
}

pub static TARGETS: [FuzzTarget; 7] = [
    FuzzTarget { name: "scenario", check_input: scenario::check_input, create_seeds: scenario::create_seeds },
    FuzzTarget {
        name: "block_stream",
        check_input: block_stream::check_input,
        create_seeds: block_stream::create_seeds,
    },
    FuzzTarget { name: "run_file", check_input: run_file::check_input, create_seeds: run_file::create_seeds },
    FuzzTarget {
        name: "event_log",
        check_input: event_log::check_input,
        create_seeds: event_log::create_seeds,
    },
    FuzzTarget {
        name: "csv_table",
        check_input: csv_table::check_input,
        create_seeds: csv_table::create_seeds,
    },
    FuzzTarget {
        name: "model",
        check_input: model::check_input,
        create_seeds: scenario::create_scenario_seeds,
    },
    FuzzTarget { name: "sql", check_input: sql::check_input, create_seeds: sql::create_seeds },
];

impl FuzzTarget {
    /// Returns the seeds and the regression inputs in `tests/fuzz/found`.
    pub fn load_corpus(&self) -> Vec<Vec<u8>> {
        let regression_inputs =
            fs::read_dir(get_test_path("fuzz/found").join(self.name)).into_iter().flatten();
        let mut regression_inputs: Vec<_> =
            regression_inputs.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
        regression_inputs.sort();
        [(self.create_seeds)(), regression_inputs].concat()
    }
}

fn get_test_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests").join(path)
}

/// Uses a prefix because the default name starts with a dot, and file listing skips hidden files.
fn write_temp_file(input: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::with_prefix("input").unwrap();
    file.write_all(input).unwrap();
    file
}

/// Targets skip such scenarios, because a mutated `path` could list an arbitrary directory.
fn may_reference_files(scenario: &[u8]) -> bool {
    encoding_rs::UTF_8.decode(scenario).0.contains("path")
}

/// Maps `Error::Input` to `None`, and panics on any other error.
#[track_caller]
fn ignore_input_error<T>(result: spillbench::Result<T>) -> Option<T> {
    result.map_err(|error| assert!(matches!(error, spillbench::Error::Input(_)), "{error}")).ok()
}
