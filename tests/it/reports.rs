//! Report files, and the finding and recommendation of a sweep.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::Value;
use spillbench::internals::{LinePlot, ParityPlot, ParityPoint, Unit, format_sweep};
use spillbench::report::{self};
use spillbench::results::{Axis, Outcome, Point, RunResult, StageResult, StepResult, Sweep, TaskResult};

use crate::support::{SMALL_SORT, Sandbox, assert_contains, with_fields};

const FRACTION: &str = "spark.memory.fraction";
const PARTITIONS: &str = "spark.sql.shuffle.partitions";

fn create_run_from_tasks(tasks: Vec<TaskResult>, wall_ms: u64) -> RunResult {
    let stages = vec![with_fields!(StageResult::default(), tasks = tasks)];
    let steps =
        vec![with_fields!(StepResult::default(), op = "sort".into(), wall_ms = wall_ms, stages = stages)];
    with_fields!(RunResult::default(), name = "job".into(), engine = "native".into(), steps = steps)
}

fn create_run(spilled_mib: u64, wall_ms: u64) -> RunResult {
    create_run_from_tasks(
        vec![with_fields!(TaskResult::default(), disk_bytes_spilled = spilled_mib << 20)],
        wall_ms,
    )
}

fn create_oom_run() -> RunResult {
    with_fields!(create_run(0, 1), outcome = Outcome::OomHeap)
}

/// `create_runs` returns a point's runs from its index on each axis.
fn create_sweep(axes: &[(&str, &[&str])], create_runs: impl Fn(&[usize]) -> Vec<RunResult>) -> Sweep {
    let mut grid_indices = vec![Vec::new()];
    for (_, values) in axes {
        let append_axis = |indices: &Vec<usize>| {
            (0..values.len()).map(|index| [&indices[..], &[index]].concat()).collect::<Vec<_>>()
        };
        grid_indices = grid_indices.iter().flat_map(append_axis).collect();
    }
    let get_values =
        |indices: &[usize]| axes.iter().zip(indices).map(|(axis, &index)| axis.1[index].to_owned()).collect();
    let create_axis = |(key, values): &(&str, &[&str])| Axis {
        key: (*key).into(),
        values: values.iter().map(|&value| value.into()).collect(),
    };
    Sweep {
        name: "job".into(),
        engine: "native".into(),
        axes: axes.iter().map(create_axis).collect(),
        points: grid_indices
            .iter()
            .map(|indices| Point { values: get_values(indices), runs: create_runs(indices) })
            .collect(),
        ..Sweep::default()
    }
}

fn format_on_one_line(sweep: &Sweep) -> String {
    format_sweep(sweep).split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Reads every file under `directory` recursively, keyed by file name.
fn read_files(directory: &Path) -> BTreeMap<String, Vec<u8>> {
    let mut contents = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        match entry.path() {
            path if path.is_dir() => contents.extend(read_files(&path)),
            path => drop(contents.insert(entry.file_name().into_string().unwrap(), fs::read(path).unwrap())),
        }
    }
    contents
}

fn render_report(sweeps: &[Sweep]) -> BTreeMap<String, String> {
    let sandbox = Sandbox::new();
    report::write(sweeps, &sandbox.resolve_path("out")).unwrap();
    let text_files =
        read_files(&sandbox.resolve_path("out")).into_iter().filter(|(name, _)| !name.ends_with(".png"));
    text_files.map(|(name, bytes)| (name, String::from_utf8(bytes).unwrap())).collect()
}

#[test]
fn sweep_writes_every_plot_deterministically() {
    let sandbox = Sandbox::new();
    let stdout = sandbox.run_expecting_success("sweep sort-shuffle --engine model --out first");
    assert_contains(
        &stdout,
        &["Disk spill by spark.memory.fraction (down)", "MiB ██", "best: 0", "index.html"],
    );
    sandbox.run_expecting_success("report first --out second");
    let (first_files, second_files) =
        (read_files(&sandbox.resolve_path("first")), read_files(&sandbox.resolve_path("second")));
    for (name, bytes) in &second_files {
        assert!(first_files[name] == *bytes, "{name} differs");
    }
    let stems = [
        "disk-spill-heatmap",
        "spill-count-by-spark-memory-fraction",
        "run-time-by-spark-sql-shuffle-partitions",
        "pool-over-time",
        "task-timeline",
        "partition-sizes",
        "latency-percentiles",
        "size-percentiles",
    ];
    for stem in stems {
        assert!(second_files[&format!("{stem}.png")].starts_with(b"\x89PNG"), "{stem}");
        assert!(second_files[&format!("{stem}.svg")].starts_with(b"<svg"), "{stem}");
        let svg = String::from_utf8_lossy(&second_files[&format!("{stem}.svg")]);
        assert!(
            !svg.contains("<style") && !svg.contains(" id="),
            "{stem} could clash with another inline SVG"
        );
        assert!(
            csv::Reader::from_reader(&second_files[&format!("{stem}.csv")][..]).records().count() > 10,
            "{stem}"
        );
    }
    let page = String::from_utf8_lossy(&second_files["index.html"]);
    assert_contains(
        &page,
        &["spillbench sweep sort-shuffle --engine model", "[tables.events]", "Metrics are modelled"],
    );
}

#[test]
fn escapes_names_in_every_output_format() {
    let names = ["<script>alert(1)</script>", "=1+1", "a|b *c* $x$ [d](e) \u{1b}[2J"];
    let mut sweep = create_sweep(&[("variant", &names), (PARTITIONS, &["2", "4"])], |indices| {
        vec![create_run(indices[0] as u64, 5)]
    });
    sweep.name = "</title><img src=x>".into();
    sweep.scenario = "name = '''\n```\n<img src=x>'''".into();
    assert!(!format_sweep(&sweep).contains('\u{1b}'));
    let files = render_report(&[sweep]);
    for name in ["index.html", "side-by-side.svg", "disk-spill-heatmap.svg"] {
        assert!(!files[name].contains("<script>alert") && !files[name].contains("<img"), "{name}");
        assert_contains(&files[name], &["&lt;script&gt;alert(1)", "$x$"]);
    }
    assert!(!files["side-by-side.svg"].contains('\u{1b}'), "XML has no control characters");
    assert_contains(&files["disk-spill-heatmap.csv"], &["\n'=1+1,2,ok,1048576,"]);
    let escaped_names =
        [r"\<script\>alert", r"a\|b \*c\* \$x\$ \[d\](e)", "````toml\nname = '''\n```\n<img src=x>'''\n````"];
    assert_contains(&files["summary.md"], &escaped_names);
}

#[test]
fn finding_reports_failure_count_spill_count_and_trends() {
    let axes: [(&str, &[&str]); 2] =
        [(FRACTION, &["0.2", "0.6", "0.95"]), (PARTITIONS, &["2", "8", "200", "400"])];
    let sweep = create_sweep(&axes, |indices| {
        vec![if indices[0] == 2 && indices[1] < 2 {
            create_oom_run()
        } else {
            create_run([364, 100, 0, 248][indices[1]], 50)
        }]
    });
    let sentences = [
        "The job fails at 2 of 12 points and spills at 7, up to 364 MiB.",
        "With memory.fraction=0.6, shuffle.partitions=200 it finishes without spilling.",
        "Disk spill does not change with memory.fraction.",
        "falls from 364 MiB to 0 as shuffle.partitions goes from 2 to 200, then rises to 248 MiB at 400",
        "Every point that fails has memory.fraction=0.95.",
    ];
    assert_contains(&format_on_one_line(&sweep), &sentences);
    assert_contains(
        &render_report(&[sweep])["disk-spill-heatmap.svg"],
        &["heap OOM", "zero wherever", "recommended"],
    );
}

#[test]
fn recommends_smallest_cluster_without_spill_at_max_data_size() {
    let axes: [(&str, &[&str]); 2] =
        [("tables.events.rows", &["1000", "2000"]), ("spark.executor.memory", &["8g", "512m", "1g", "2g"])];
    let get_spilled_mib = |indices: &[usize]| u64::from(indices[1] == 1 || indices == [1, 2]);
    let files = render_report(&[create_sweep(&axes, |indices| {
        vec![create_run(get_spilled_mib(indices), 100 + 50 * indices[1] as u64)]
    })]);
    assert_contains(&files["summary.md"], &["```properties\nspark.executor.memory=2g\n```"]);
}

#[test]
fn row_count_sweep_reports_spill_threshold_and_disk_usage() {
    let sweep = create_sweep(&[("tables.events.rows", &["10", "20", "40"])], |indices| {
        let settings = [("spark.executor.instances".to_owned(), "4".to_owned())].into();
        vec![with_fields!(create_run([0, 0, 800][indices[0]], 1), settings = settings)]
    });
    let text = format_on_one_line(&sweep);
    assert_contains(
        &text,
        &["Spill begins between events.rows=20 and 40.", "an executor writes about 200 MiB"],
    );
    assert!(!text.contains("best"), "a smaller input must not be recommended: {text}");
}

#[test]
fn does_not_recommend_variant_that_filters_rows() {
    let stdout =
        Sandbox::new().run_expecting_success("sweep skew-join --engine model --out out").replace('\n', " ");
    assert_contains(
        &stdout,
        &["the output differs from that of base: filtered.", "it finishes without spilling"],
    );
    assert!(!stdout.contains("With variant=filtered"), "{stdout}");
}

#[test]
fn reports_timing_noise_and_recommends_default() {
    let format_timed_sweep = |times: [[u64; 3]; 2]| {
        format_on_one_line(&create_sweep(&[(FRACTION, &["0.4", "0.6"])], |indices| {
            times[indices[0]].map(|wall_ms| create_run(0, wall_ms)).to_vec()
        }))
    };
    let noisy_text = format_timed_sweep([[130, 80, 100], [90, 115, 140]]);
    assert_contains(
        &noisy_text,
        &["The noise is larger than the difference", "100 ms ±25%", "best is memory.fraction=0.6"],
    );
    let low_noise_text = format_timed_sweep([[101, 99, 100], [149, 150, 151]]);
    assert_contains(
        &low_noise_text,
        &["Run time rises from 100 ms to 150 ms", "best is memory.fraction=0.4"],
    );
    assert!(!low_noise_text.contains("noise"), "{low_noise_text}");
}

#[test]
fn omits_time_trend_and_fastest_point_below_min_repeat_count() {
    for (engine, repeat_count) in [("native", 1), ("native", 2), ("spark 4.3.0", 1)] {
        let axes: [(&str, &[&str]); 2] = [(FRACTION, &["0.4", "0.6"]), (PARTITIONS, &["8", "200"])];
        let sweep = create_sweep(&axes, |indices| {
            let wall_ms = 100 + 400 * (indices[0] + indices[1]) as u64;
            vec![with_fields!(create_run(0, wall_ms), engine = engine.into()); repeat_count]
        });
        let summary = &render_report(&[sweep])["summary.md"];
        assert_contains(
            summary,
            &["the noise is unknown", "best is memory.fraction=0.6, shuffle.partitions=200"],
        );
        assert!(
            ["rises", "falls", "ranges from"].iter().all(|trend_phrase| !summary.contains(trend_phrase)),
            "{summary}"
        );
    }
}

#[test]
fn pool_plot_counts_only_the_sampled_executors_spills() {
    let overrides_text =
        "spark.executor.instances=2 spark.sql.shuffle.partitions=2 spark.memory.fraction=0.2";
    let result = crate::support::run_built_in("sort-shuffle", overrides_text);
    let spill_count: u64 =
        result.tasks().filter(|task| task.executor == 0).map(|task| task.spill_count).sum();
    assert!((2..result.totals().spill_count).contains(&spill_count));
    assert_contains(
        &render_report(&[result.into()])["summary.md"],
        &[&format!("and spills {spill_count} times")],
    );
}

#[test]
fn plots_third_axis_and_second_engine_as_panels_and_series() {
    let axes: [(&str, &[&str]); 2] = [(FRACTION, &["0.2", "0.6"]), (PARTITIONS, &["2", "8"])];
    let native_sweep = create_sweep(&axes, |indices| vec![create_run(100 >> indices[1], 0)]);
    let create_model_runs =
        |indices: &[usize]| vec![with_fields!(create_run(102 >> indices[1], 0), engine = "model".into())];
    let files = render_report(&[
        native_sweep,
        Sweep { engine: "model".into(), ..create_sweep(&axes, create_model_runs) },
    ]);
    assert_contains(&files["disk-spill-heatmap.svg"], &[">native<", ">model<", "102 MiB"]);
    assert_contains(
        &files["disk-spill-by-spark-sql-shuffle-partitions.svg"],
        &[">memory.fraction=0.6<", ">model<"],
    );
    assert_contains(&files["summary.md"], &["Disk spill is constant across engine, within 2%."]);
}

#[test]
fn labels_overlaid_runs_and_logs_by_file_name() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    sandbox.write_file(
        "before.json",
        sandbox.run_expecting_success("run job.toml --engine model --json --set tables.events.rows=20000000"),
    );
    sandbox.write_file("after.json", sandbox.run_expecting_success("run job.toml --engine model --json"));
    fs::copy(
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/eventlogs/mixed.zstd"),
        sandbox.resolve_path("log.zstd"),
    )
    .unwrap();
    sandbox.write_file("databricks/eventlog", fs::read(sandbox.resolve_path("log.zstd")).unwrap());
    sandbox.run_expecting_success("report databricks --out directory");
    sandbox.run_expecting_success("report before.json after.json log.zstd --out out");
    let rows = fs::read_to_string(sandbox.resolve_path("out/plots/side-by-side.csv")).unwrap();
    assert_contains(&rows, &["\nbefore (model),ok,", "\nafter (model),ok,0,", "(spark "]);
    assert_contains(
        &fs::read_to_string(sandbox.resolve_path("out/summary.md")).unwrap(),
        &["times of different engines are not comparable"],
    );
}

#[test]
fn rejects_invalid_arguments_before_writing() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    let stored_sweep =
        create_sweep(&[(FRACTION, &["0.2", "0.6"]), (PARTITIONS, &["2", "8"])], |_| vec![create_run(1, 1)]);
    sandbox.write_file("sweep.json", serde_json::to_vec(&stored_sweep).unwrap());
    sandbox.write_file(
        "empty.json",
        serde_json::to_vec(&create_sweep(&[(FRACTION, &["0.2"])], |_| Vec::new())).unwrap(),
    );
    for (arguments, message) in [
        ("missing", "cannot read results from missing"),
        ("job.toml", "use `spillbench run job.toml`"),
        ("empty.json", "the results contain no runs"),
        ("sweep.json --point 5", "from 1 to 4"),
        ("sweep.json --axes spark.memory.fraction,rows", "choose two of spark.memory.fraction, spark.sql"),
        ("sweep.json --axes spark.memory.fraction", "two comma-separated keys"),
    ] {
        assert_contains(
            &sandbox.run_expecting_rejection(&format!("report {arguments} --out out")),
            &[message],
        );
    }
    assert!(!sandbox.resolve_path("out").exists());
}

#[test]
fn overwrites_only_reports_and_removes_stale_temp_files() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    sandbox.write_file("run.json", sandbox.run_expecting_success("run job.toml --engine model --json"));
    sandbox.write_file("out/.index.html.Ab3dE9", "half a page");
    sandbox.run_expecting_success("report run.json --out out");
    sandbox.run_expecting_success("report run.json --out out");
    assert!(!sandbox.resolve_path("out/.index.html.Ab3dE9").exists());
    for file in ["site/index.html", "notes/summary.md", "other/sweep.json"] {
        sandbox.write_file(file, "mine");
        let (directory, _) = file.split_once('/').unwrap();
        assert_contains(
            &sandbox.run_expecting_rejection(&format!("report run.json --out {directory}")),
            &["help: choose another"],
        );
        assert_eq!(fs::read_dir(sandbox.resolve_path(directory)).unwrap().count(), 1);
    }
}

#[test]
fn log_plots_use_logged_slot_count_and_clock_resolution() {
    let sandbox = Sandbox::new();
    let log = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/what-if/tpch/tight.zstd");
    sandbox.write_file("log.zstd", fs::read(log).unwrap());
    let zero_duration_run = with_fields!(RunResult::default(), engine = "spark".to_owned());
    let mut zero_duration_run = serde_json::to_value(zero_duration_run).unwrap();
    zero_duration_run["histograms"]["task_time_us"] = serde_json::json!([[0, 9], [50_000, 1]]);
    sandbox.write_file("instant.json", zero_duration_run.to_string());
    for (results, plot, text) in [
        ("log.zstd", "task-timeline", "on 2 slots"),
        ("instant.json", "latency-percentiles", "median of under 1 ms"),
    ] {
        sandbox.run_expecting_success(&format!("report {results} --out out"));
        assert_contains(
            &fs::read_to_string(sandbox.resolve_path(&format!("out/plots/{plot}.svg"))).unwrap(),
            &[text],
        );
    }
}

#[test]
fn plot_titles_report_failures_and_skewed_stage() {
    let sandbox = Sandbox::with_job(include_str!("../browser/awkward-names.toml"));
    sandbox.run_expecting_success("sweep job.toml --engine model --out sweep");
    let summary = fs::read_to_string(sandbox.resolve_path("sweep/summary.md")).unwrap();
    assert_contains(
        &summary,
        &["![The job fails at 3 of 12 points. Among the rest, disk spill", "but 1 fails"],
    );
    assert!(!fs::read_to_string(sandbox.resolve_path("sweep/index.html")).unwrap().contains("above 0 B"));

    sandbox.write_file("log", include_bytes!("../fixtures/eventlogs/mixed.zstd"));
    sandbox.run_expecting_success("report log --out out");
    let plot = fs::read_to_string(sandbox.resolve_path("out/plots/partition-sizes.svg")).unwrap();
    assert_contains(&plot, &["The largest partition holds", "partition of stage 4"]);
}

#[test]
fn downsampling_100_000_tasks_retains_straggler() {
    let create_task = |partition: u32| {
        let (start_us, size_factor) =
            (u64::from(partition / 100) * 1000, if partition == 54_321 { 900 } else { 1 });
        with_fields!(
            TaskResult::default(),
            partition = partition,
            start_us = start_us,
            end_us = start_us + 900 * size_factor,
            shuffle_read_bytes = size_factor << 20
        )
    };
    let files = render_report(&[create_run_from_tasks((0..100_000).map(create_task).collect(), 1000).into()]);
    assert_contains(&files["task-timeline.svg"], &["Partition 54321 of stage 0 is a straggler", "900×"]);
    assert_contains(&files["partition-sizes.csv"], &[",54321,943718400,"]);
    assert!(files.values().map(String::len).sum::<usize>() < 300_000);
}

#[test]
fn trace_has_every_task_and_spill_without_track_overlap() {
    let sandbox = Sandbox::new();
    let overrides_text = "--set spark.executor.cores=3 --set spark.sql.shuffle.partitions=5";
    let stdout = sandbox.run_expecting_success(&format!(
        "run sort-shuffle --engine model --json --trace trace.json {overrides_text}"
    ));
    let totals = serde_json::from_str::<RunResult>(&stdout).unwrap().totals();
    let trace: Value =
        serde_json::from_slice(&fs::read(sandbox.resolve_path("trace.json")).unwrap()).unwrap();
    let filter_events = |phase: &'static str| {
        trace["traceEvents"].as_array().unwrap().iter().filter(move |event| event["ph"] == phase)
    };
    assert_eq!(filter_events("X").count() as u64, totals.tasks + 2);
    assert_eq!(filter_events("i").count() as u64, totals.spill_count);
    assert!(totals.spill_count > 0 && filter_events("C").count() > 10);
    let mut spans: Vec<_> = filter_events("X")
        .map(|event| ["tid", "ts", "dur"].map(|key| event[key].as_u64().unwrap()))
        .collect();
    spans.sort_unstable();
    assert!(spans.windows(2).all(|pair| pair[0][0] != pair[1][0] || pair[0][1] + pair[0][2] <= pair[1][1]));
}

#[test]
fn line_and_parity_plots_format_units() {
    let sandbox = Sandbox::new();
    let (directory, gib) = (sandbox.resolve_path("out"), f64::from(1 << 30));
    let line_plot = LinePlot {
        title: "Spill ends at 4 GiB".into(),
        subtitle: "Modelled.".into(),
        settings: String::new(),
        caveat: String::new(),
        x: ("Executor memory".into(), Unit::Bytes),
        y: ("Disk spill".into(), Unit::Bytes),
        series: vec![("1 core".into(), vec![(gib, 9.0 * gib), (4.0 * gib, 0.0)])],
    };
    line_plot.write(&directory, "lines", None).unwrap();
    let create_point = |measured: f64| ParityPoint {
        series: "spill".into(),
        label: "sort".into(),
        measured,
        predicted: 2.0 * measured,
    };
    let points = [0.0, 1024.0, gib].map(create_point).to_vec();
    ParityPlot { title: "Twice".into(), subtitle: String::new(), unit: Unit::Bytes, points }
        .write(&directory, "parity", None)
        .unwrap();
    let read_text = |name: &str| fs::read_to_string(directory.join(name)).unwrap();
    assert_contains(
        &read_text("lines.csv"),
        &["series,executor_memory_bytes,disk_spill_bytes\n1 core,1073741824,9663676416\n"],
    );
    assert_contains(&read_text("lines.svg"), &[">8 GiB<", "1 core: 9.0 GiB at 1.0 GiB"]);
    assert_contains(
        &read_text("parity.svg"),
        &["zero at the edge", ">10 MiB<", "predicted 2.0 KiB, measured 1.0 KiB"],
    );
}
