//! Ranks a directory of logs with the binary, and prints logs per second and peak resident memory.
//!
//! `LOG_COUNT` (default 1,000) sets the number of logs, and `RUNS_PER_JOB` (default 10) how many share a name.

use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Instant;
use std::{env, fs};

use serde_json::Value;
use spillbench::internals::ByteSize;
use wait4::Wait4;

/// The recorded applications in `tests/fixtures` from which the logs are derived.
const FIXTURE_PATTERNS: [&str; 2] = ["applications/*/*.zstd", "what-if/*/*.zstd"];
/// Logs of other uncompressed sizes are left out.
const LOG_BYTES: Range<usize> = 1_000_000..10_000_000;

/// A log without its `ApplicationStart` event, as two zstd frames.
struct LogTemplate {
    prefix: Vec<u8>,
    start_event: Value,
    suffix: Vec<u8>,
    text_bytes: usize,
}

fn load_templates() -> Vec<LogTemplate> {
    let directory = glob::Pattern::escape(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures"));
    let paths =
        FIXTURE_PATTERNS.iter().flat_map(|pattern| glob::glob(&format!("{directory}/{pattern}")).unwrap());
    let texts = paths.map(|path| {
        String::from_utf8(zstd::decode_all(&fs::read(path.unwrap()).unwrap()[..]).unwrap()).unwrap()
    });
    let to_template = |text: String| {
        let start_line = text.lines().find(|line| line.contains("SparkListenerApplicationStart")).unwrap();
        let (prefix, suffix) = text.split_once(start_line).unwrap();
        let start_event = serde_json::from_str(start_line).unwrap();
        LogTemplate {
            prefix: compress_text(prefix),
            start_event,
            suffix: compress_text(suffix),
            text_bytes: text.len(),
        }
    };
    texts.filter(|text| LOG_BYTES.contains(&text.len())).map(to_template).collect()
}

fn compress_text(text: &str) -> Vec<u8> {
    zstd::encode_all(text.as_bytes(), 1).unwrap()
}

/// Returns the uncompressed size of all logs.
fn write_logs(directory: &Path, log_count: usize, runs_per_job: usize) -> usize {
    let templates = load_templates();
    let write_log = |index: usize| {
        let job_index = index / runs_per_job;
        let template = &templates[job_index % templates.len()];
        // Digits in a name do not distinguish jobs, so they become letters.
        let name =
            String::from_iter(job_index.to_string().bytes().map(|digit| char::from(digit - b'0' + b'g')));
        let mut start_event = template.start_event.clone();
        start_event["App ID"] = format!("app-{index}").into();
        start_event["App Name"] = name.into();
        let bytes =
            [&template.prefix[..], &compress_text(&start_event.to_string()), &template.suffix].concat();
        fs::write(directory.join(format!("app-{index}.zstd")), bytes).unwrap();
        template.text_bytes
    };
    (0..log_count).map(write_log).sum()
}

fn main() {
    let read_count =
        |name: &str, default_count: usize| env::var(name).map_or(default_count, |text| text.parse().unwrap());
    let log_count = read_count("LOG_COUNT", 1000);
    let directory = tempfile::tempdir().unwrap();
    let text_bytes = write_logs(directory.path(), log_count, read_count("RUNS_PER_JOB", 10));

    let output_file = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_spillbench"));
    command.args(["inspect", "--json"]).arg(directory.path()).stdout(output_file.reopen().unwrap());
    let start_time = Instant::now();
    let usage = command.spawn().and_then(|child| child.wait4()).unwrap();
    let seconds = start_time.elapsed().as_secs_f64();
    assert!(usage.status.success());

    let ranking: Value = serde_json::from_slice(&fs::read(&output_file).unwrap()).unwrap();
    let count_rows = |list: &str, field: &str| {
        ranking[list].as_array().unwrap().iter().filter(|row| !row[field].is_null()).count()
    };
    assert_eq!(count_rows("applications", "cost"), log_count);
    println!(
        "{log_count} logs of {} on average, uncompressed; {} with a saving estimate, {} jobs with a forecast",
        ByteSize((text_bytes / log_count) as u64),
        count_rows("applications", "saving"),
        count_rows("jobs", "forecast"),
    );
    println!(
        "{seconds:.1} s on {} threads: {:.1} logs/s, peak resident memory {}",
        rayon::current_num_threads(),
        log_count as f64 / seconds,
        ByteSize(usage.rusage.maxrss),
    );
}
