//! What a plot states on its own: its title, fixed settings, caveats and scales.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{SMALL_SORT, Sandbox, assert_contains};

/// The font size and the text of each label of the SVG at `path`.
fn read_labels(sandbox: &Sandbox, path: &str) -> Vec<(u32, String)> {
    let svg = fs::read_to_string(sandbox.resolve_path(path)).unwrap();
    let parse_label = |element: &str| {
        let (_, attributes) = element.split_once("font-size=\"").unwrap();
        let (content, _) = element.split_once("</text>").unwrap();
        (
            attributes.split_once('"').unwrap().0.parse().unwrap(),
            content.trim_suffix("</tspan>").rsplit_once('>').unwrap().1.to_owned(),
        )
    };
    svg.split("<text ").skip(1).map(parse_label).collect()
}

fn read_plot_text(sandbox: &Sandbox, path: &str) -> String {
    Vec::from_iter(read_labels(sandbox, path).into_iter().map(|(_, text)| text)).join(" ")
}

fn read_title_lines(sandbox: &Sandbox, path: &str) -> Vec<String> {
    read_labels(sandbox, path).into_iter().filter(|(size, _)| *size == 16).map(|(_, text)| text).collect()
}

#[test]
fn states_only_settings_that_every_point_shares() {
    let variant = "[variants.wide.spark]\n\"spark.executor.cores\" = 2\n[variants.narrow.spark]\n";
    let sandbox = Sandbox::with_job(&format!("{SMALL_SORT}{variant}"));
    sandbox.run_expecting_success(
        "sweep job.toml --engine model --out out --set tables.events.rows=30000 \
         --set spark.io.compression.codec=zstd --axis spark.memory.fraction=0.3,0.6 --axis tables.events.zipf=1",
    );
    let text = read_plot_text(&sandbox, "out/plots/run-time-heatmap.svg");
    let (_, settings) = text.split_once("Fixed: ").unwrap();
    assert_contains(
        settings,
        &["sql.shuffle.partitions=2", "tables.events.rows=30,000", "tables.events.zipf=1", "codec=zstd"],
    );
    for key in ["memory.fraction", "executor.cores", "storageFraction"] {
        assert!(!settings.contains(key), "{key} varies or has its default: {settings}");
    }
}

#[test]
fn states_timing_caveat_only_on_plots_of_time() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    sandbox.write_file("run.json", sandbox.run_expecting_success("run job.toml --engine native --json"));
    sandbox.run_expecting_success("report run.json --out out");
    assert_contains(
        &read_plot_text(&sandbox, "out/plots/latency-percentiles.svg"),
        &["Caveat: ", "page cache"],
    );
    assert!(!read_plot_text(&sandbox, "out/plots/partition-sizes.svg").contains("Caveat"));
}

#[test]
fn long_title_continues_in_subtitle() {
    let name = ["a variant with a long name"; 6].join(" or ");
    let sandbox = Sandbox::with_job(&format!(
        "{SMALL_SORT}[variants.\"{name}\".tables.events]\nrows = 5_000_000\n[variants.\"{name} too\".spark]\n"
    ));
    sandbox.run_expecting_success("sweep job.toml --engine model --out out");
    let path = "out/plots/side-by-side.svg";
    assert!((1..=2).contains(&read_title_lines(&sandbox, path).len()));
    assert_contains(&read_plot_text(&sandbox, path), &[" … ", &format!("for {name}. job.")]);
}

#[test]
fn title_flag_replaces_title_and_keeps_finding() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    for (command, plot, finding) in [
        (
            "sweep job.toml --engine model --out sweep",
            "sweep/plots/partition-sizes.svg",
            "The largest partition",
        ),
        ("report sweep --out report", "report/plots/partition-sizes.svg", "The largest partition"),
        ("tune job.toml --out tune", "tune/cost-against-time.svg", "advised"),
    ] {
        sandbox.run_expecting_success(&format!("{command} --title Q3&A"));
        assert_eq!(read_title_lines(&sandbox, plot), ["Q3&amp;A"], "{command}");
        assert_contains(&read_plot_text(&sandbox, plot), &[finding, "Fixed: "]);
    }
    assert_contains(
        &fs::read_to_string(sandbox.resolve_path("report/index.html")).unwrap(),
        &["<h1>Q3&#38;A</h1>"],
    );
    assert_contains(&sandbox.run_expecting_rejection("tune job.toml --title Q3"), &["--out"]);
    assert_contains(
        &sandbox.run_expecting_rejection("report sweep --out report --title="),
        &["1 to 200 characters"],
    );
}

#[test]
fn panels_of_unequal_runs_share_scale() {
    let sandbox = Sandbox::with_job(SMALL_SORT);
    sandbox.run_expecting_success(
        "sweep job.toml --engine model --out out --axis tables.events.rows=20000,5000000 \
         --axis spark.executor.memory=512m,4g",
    );
    for stem in ["pool-over-time", "partition-sizes"] {
        let labels = read_labels(&sandbox, &format!("out/plots/{stem}.svg"));
        let is_size = |text: &&String| text.starts_with(char::is_numeric) && text.ends_with("iB");
        let ticks = Vec::from_iter(labels.iter().map(|(_, text)| text).filter(is_size));
        assert!(!ticks.is_empty(), "{stem}");
        assert_eq!(ticks.len(), 4 * BTreeSet::from_iter(&ticks).len(), "{stem}: {ticks:?}");
    }
}
