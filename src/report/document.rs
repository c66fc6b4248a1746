//! The report content that the HTML page and the Markdown summary share, and the output files.

use std::fs;
use std::path::Path;

use rayon::prelude::*;

use super::chart::Chart;
use super::format::format_count;
use super::labels::{format_median_with_range, format_outcome, format_provenance};
use super::page::InlinePlot;
use super::sweep_finding::{SweepFinding, summarize_sweep};
use super::table::TextTable;
use super::trend::{format_difference, format_trend};
use super::{markdown, page, plots};
use crate::analysis::sweep::{ReportData, SweepPoint, is_relevant, sample_evenly};
use crate::metrics::Metric;
use crate::redact::NamePolicy;
use crate::results::{OutputKind, OutputSet, Sweep, remove_unfinished_writes, write_atomically};
use crate::units::{ByteSize, Count};
use crate::{Error, Result};

pub(super) const PLOT_DIRECTORY: &str = "plots";
pub(super) const PAGE_FILE_NAME: &str = "index.html";
pub(super) const SUMMARY_FILE_NAME: &str = "summary.md";

/// The maximum number of sweep findings above the plots. Each point's details include its own finding.
const MAX_FINDING_COUNT: usize = 6;

/// Selects the title, the heatmap axes and the points that get per-task plots.
#[derive(Clone, Debug, Default)]
pub struct ReportOptions {
    /// The keys of the heatmaps' rows and columns. By default, the two axes with the most values.
    pub axes: Option<[String; 2]>,
    /// The numbers of the points that get per-task plots. By default, the extremes and the best.
    pub points: Vec<usize>,
    /// The title of the page and of each plot. By default, the name of the results and the finding of the plot.
    pub title: Option<String>,
}

/// Writes `index.html`, `summary.md`, and each plot as SVG, PNG and CSV under `plots`.
///
/// The sweeps are [redacted](Sweep::redact) first.
pub fn write(sweeps: &[Sweep], directory: &Path) -> Result<()> {
    let mut sweeps = sweeps.to_vec();
    sweeps.iter_mut().for_each(|sweep| sweep.redact(NamePolicy::Redact));
    write_with_options(&sweeps, directory, &ReportOptions::default())
}

/// Like [`write()`], for sweeps that the caller has redacted.
pub fn write_with_options(sweeps: &[Sweep], directory: &Path, options: &ReportOptions) -> Result<()> {
    let report_data = ReportData::new(sweeps);
    options.validate(&report_data)?;
    let charts = plots::build_charts(&report_data, options);
    list_outputs(directory, charts.iter().map(|chart| chart.stem.as_str())).write(|| {
        for name in [PAGE_FILE_NAME, SUMMARY_FILE_NAME] {
            remove_unfinished_writes(directory, name).map_err(Error::io("clean", directory))?;
        }
        let plot_directory = directory.join(PLOT_DIRECTORY);
        let write_chart = |chart| {
            let desktop_svg = Chart::write(chart, &plot_directory)?;
            Ok(InlinePlot { chart, desktop_svg, mobile_svg: chart.to_mobile_svg() })
        };
        let inline_plots: Vec<_> = charts.par_iter().map(write_chart).collect::<Result<_>>()?;
        let document = ReportDocument::new(&report_data, &charts, options);
        // Write the page first, because it identifies the adjacent summary as report output.
        write_atomically(&directory.join(PAGE_FILE_NAME), |file| {
            page::write(&document, &inline_plots, file)
        })?;
        write_atomically(&directory.join(SUMMARY_FILE_NAME), |file| markdown::write(&document, file))
    })
}

/// Fails with [`Error::Input`] if a report in `directory` could replace a user's file, whichever plots it has.
pub fn check_directory(directory: &Path) -> Result<()> {
    let entries = fs::read_dir(directory.join(PLOT_DIRECTORY)).into_iter().flatten().flatten();
    let names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    let stems = names
        .iter()
        .filter_map(|name| Some(name.rsplit_once('.')?.0))
        .filter(|stem| plots::is_plot_stem(stem));
    // The fixed stems also find a file named `plots`.
    list_outputs(directory, stems.chain(plots::FIXED_STEMS)).check()
}

fn list_outputs<'a>(directory: &Path, plot_stems: impl Iterator<Item = &'a str>) -> OutputSet {
    let outputs = OutputSet::new(directory, PAGE_FILE_NAME, OutputKind::Page)
        .with_file(SUMMARY_FILE_NAME, OutputKind::Summary);
    plot_stems.fold(outputs, |outputs, stem| outputs.with_plot(&format!("{PLOT_DIRECTORY}/{stem}")))
}

impl ReportOptions {
    fn validate(&self, report_data: &ReportData) -> Result<()> {
        let reject = |text: String| Err(Error::Input(text));
        let point_count = report_data.iter_points().count();
        if point_count == 0 {
            return reject("the results contain no runs\nhelp: run the sweep to completion".to_owned());
        }
        if let Some(point) = self.points.iter().find(|point| !(1..=point_count).contains(point)) {
            return reject(format!(
                "there is no point {point}\nhelp: the report's table numbers them from 1 to {point_count}"
            ));
        }
        if self.points.len() > plots::MAX_DETAILED_POINT_COUNT {
            return reject(format!(
                "too many points to plot\nhelp: pass --point at most {} times",
                plots::MAX_DETAILED_POINT_COUNT
            ));
        }
        let Some([row_key, column_key]) = &self.axes else { return Ok(()) };
        if row_key == column_key
            || !report_data
                .grids
                .iter()
                .any(|grid| grid.find_dimension(row_key).and(grid.find_dimension(column_key)).is_some())
        {
            let keys: Vec<_> = report_data
                .grids
                .iter()
                .flat_map(|grid| &grid.dimensions)
                .map(|dimension| dimension.key.as_str())
                .collect();
            let help = if keys.len() < 2 {
                "omit --axes".to_owned()
            } else {
                format!("choose two of {}", keys.join(", "))
            };
            return reject(format!(
                "{row_key} and {column_key} are not two axes that vary in one sweep\nhelp: {help}"
            ));
        }
        Ok(())
    }
}

pub(super) struct ReportDocument<'a> {
    pub report_data: &'a ReportData<'a>,
    pub title: String,
    /// The point count and the source of the metrics.
    pub context: String,
    /// How overlaid results differ.
    pub comparison: Vec<String>,
    /// With the sweep's name when there are several.
    pub findings: Vec<(&'a str, SweepFinding)>,
    pub charts: &'a [Chart],
    pub reproductions: Vec<ReproductionInfo<'a>>,
}

/// The information needed to reproduce one sweep.
pub(super) struct ReproductionInfo<'a> {
    /// Empty when the report has one sweep.
    pub name: &'a str,
    pub command: &'a str,
    pub scenario: &'a str,
    pub machine: String,
    /// The resolved settings of a single run, whose result contains no scenario.
    pub settings: String,
}

impl<'a> ReportDocument<'a> {
    fn new(report_data: &'a ReportData, charts: &'a [Chart], options: &ReportOptions) -> Self {
        let name = |sweep_index: usize| {
            if report_data.sweeps.len() > 1 { report_data.source_names[sweep_index].as_str() } else { "" }
        };
        let iter_sweeps = || report_data.sweeps.iter().enumerate();
        let repeats_text = match report_data.iter_points().map(|point| point.repeats.len()).min() {
            Some(min_repeat_count @ 2..) => {
                format!(", each the median of {min_repeat_count} runs (± is half their range)")
            }
            _ => String::new(),
        };
        let points_text = match report_data.iter_points().count() {
            1 if repeats_text.is_empty() => String::new(),
            count => format!("{}{repeats_text}. ", format_count(count as u64, "point")),
        };
        let reproductions =
            iter_sweeps().map(|(sweep_index, sweep)| ReproductionInfo::new(name(sweep_index), sweep));
        Self {
            report_data,
            title: options.title.clone().unwrap_or_else(|| report_data.format_title()),
            context: format!("{points_text}{}", format_provenance(report_data.iter_points(), true)),
            comparison: format_comparison(report_data),
            findings: iter_sweeps()
                .take(MAX_FINDING_COUNT)
                .map(|(sweep_index, sweep)| (name(sweep_index), summarize_sweep(sweep)))
                .collect(),
            charts,
            reproductions: reproductions
                .filter(|reproduction| {
                    !(reproduction.scenario.is_empty() && reproduction.settings.is_empty())
                })
                .collect(),
        }
    }
}

fn format_comparison(report_data: &ReportData) -> Vec<String> {
    let metrics = [Metric::DiskSpill, Metric::RunTime, Metric::Cost];
    let relevant_metrics = metrics.into_iter().filter(|&metric| {
        is_relevant(metric, report_data.iter_points())
            && (!metric.is_time() || report_data.has_single_time_source())
            && !report_data.iter_points().any(|point| point.has_unknown_noise(metric))
    });
    match &report_data.grids[..] {
        _ if report_data.sweeps.len() == 1 => Vec::new(),
        [grid] if grid.dimensions.first().is_some_and(|first_dimension| first_dimension.is_source) => {
            relevant_metrics.filter_map(|metric| Some(format_trend(grid, 0, metric)? + ".")).collect()
        }
        _ => relevant_metrics
            .filter_map(|metric| {
                Some(
                    format_difference(&report_data.select_representatives(), metric, |point| {
                        point.label.clone()
                    })? + ".",
                )
            })
            .collect(),
    }
}

impl<'a> ReproductionInfo<'a> {
    fn new(name: &'a str, sweep: &'a Sweep) -> Self {
        let machine = &sweep.machine;
        let parts = [
            (!machine.processor.is_empty()).then(|| machine.processor.clone()),
            (machine.cores > 0).then(|| format_count(machine.cores.into(), "core")),
            (machine.memory_bytes > 0).then(|| format!("{} of memory", ByteSize(machine.memory_bytes))),
            (!machine.system.is_empty()).then(|| machine.system.clone()),
            (!machine.spillbench_version.is_empty())
                .then(|| format!("spillbench {}", machine.spillbench_version)),
        ];
        let first_run =
            sweep.points.iter().flat_map(|point| &point.runs).next().filter(|_| sweep.scenario.is_empty());
        let settings = first_run
            .into_iter()
            .flat_map(|run| &run.settings)
            .map(|(key, value)| format!("{key} {value}\n"));
        Self {
            name,
            command: &sweep.command,
            scenario: &sweep.scenario,
            machine: parts.into_iter().flatten().collect::<Vec<_>>().join(", "),
            settings: settings.collect(),
        }
    }
}

/// The metrics of each point, one row per point.
pub(super) struct PointTable<'a> {
    pub table: TextTable,
    pub points: Vec<&'a SweepPoint<'a>>,
    /// The numeric sort key of each cell. `None` for text, and for the metrics of a failed point.
    pub sort_keys: Vec<Vec<Option<f64>>>,
    /// States how many points are shown. Empty if none is omitted.
    pub note: String,
}

impl<'a> PointTable<'a> {
    pub fn new(report_data: &'a ReportData, max_row_count: usize) -> Self {
        let metrics = [
            Metric::DiskSpill,
            Metric::MemorySpill,
            Metric::SpillCount,
            Metric::PeakExecutionMemory,
            Metric::EvictedCache,
            Metric::RecomputedBlocks,
            Metric::SlowestTask,
            Metric::ClusterTime,
            Metric::RunTime,
            Metric::ApplicationTime,
            Metric::Cost,
        ];
        let is_shown = |(index, metric): &(usize, Metric)| {
            *index == 0 || is_relevant(*metric, report_data.iter_points())
        };
        let metrics: Vec<_> =
            metrics.into_iter().enumerate().filter(is_shown).map(|(_, metric)| metric).collect();
        let dimensions = match &report_data.grids[..] {
            [grid] => &grid.dimensions[..],
            _ => &[],
        };
        let mut header = vec!["#"];
        header.extend(dimensions.iter().map(|dimension| dimension.get_short_key()));
        header.extend(dimensions.is_empty().then_some("Point").into_iter().chain(["Outcome"]));
        let text_column_count = header.len();
        header.extend(metrics.iter().map(|metric| metric.label()));

        let total_count = report_data.iter_points().count();
        let points = sample_evenly(report_data.iter_points().collect(), max_row_count, |point| point.is_best);
        let build_row = |point: &&SweepPoint| {
            let mut cells = vec![(point.number.to_string(), Some(point.number as f64))];
            cells.extend(dimensions.iter().zip(&point.coordinates).map(|(dimension, &index)| {
                (
                    dimension.values[index].clone(),
                    dimension.numeric_values.as_ref().map(|numeric_values| numeric_values[index]),
                )
            }));
            cells.extend(dimensions.is_empty().then(|| (point.label.clone(), None)));
            cells.push((
                if point.is_best { "ok, best" } else { format_outcome(point.run.outcome) }.to_owned(),
                None,
            ));
            cells.extend(metrics.iter().map(|&metric| match point.get_metric(metric) {
                Some(stats) => (format_median_with_range(stats, metric.unit()), Some(stats.median)),
                None => (String::new(), None),
            }));
            cells.into_iter().unzip::<_, _, Vec<_>, Vec<_>>()
        };
        let (rows, sort_keys) = points.iter().map(build_row).unzip();
        let note = if points.len() < total_count {
            let shown_count = Count(points.len() as u64);
            format!(
                "{shown_count} of {} points, evenly spaced. The plots' CSV files have all.",
                Count(total_count as u64)
            )
        } else {
            String::new()
        };
        Self {
            table: TextTable { rows, ..TextTable::new(header, text_column_count) },
            points,
            sort_keys,
            note,
        }
    }
}
