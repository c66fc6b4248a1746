//! Plots of numeric series, for commands that have no sweep.

use std::path::Path;

use super::slugify;
use crate::Result;
use crate::report::chart::{
    Chart, ChartAxis, Color, LegendSymbol, Mark, Panel, Tooltip, Unit, get_series_style, get_series_symbol,
};
use crate::results::OutputSet;

/// Lines over two axes that start at zero.
#[derive(Clone, Debug)]
pub struct LinePlot {
    /// States the finding.
    pub title: String,
    /// States whether the values are measured or modelled.
    pub subtitle: String,
    /// The settings that do not vary in the plot.
    pub settings: String,
    /// What limits the reliability of the values. May be empty.
    pub caveat: String,
    /// The name and unit of each axis.
    pub x: (String, Unit),
    /// The name and unit of the vertical axis.
    pub y: (String, Unit),
    /// The name of each series, and its points in ascending order of `x`.
    pub series: Vec<(String, Vec<(f64, f64)>)>,
}

/// A scatter plot of predicted against measured values, with the identity line.
#[derive(Clone, Debug)]
pub struct ParityPlot {
    /// The heading, which states the finding.
    pub title: String,
    /// The line below the title.
    pub subtitle: String,
    /// The unit of both axes.
    pub unit: Unit,
    /// One marker and one CSV row each.
    pub points: Vec<ParityPoint>,
}

/// One point of a [`ParityPlot`], in the plot's `unit`.
#[derive(Clone, Debug)]
pub struct ParityPoint {
    /// Points of one series, such as a metric or an engine, share a colour.
    pub series: String,
    /// Identifies the point in its tooltip and its CSV row.
    pub label: String,
    /// The x coordinate.
    pub measured: f64,
    /// The y coordinate.
    pub predicted: f64,
}

impl LinePlot {
    /// Writes `stem.svg`, `stem.png` and `stem.csv` into `directory`. `title_override` replaces the title.
    pub fn write(&self, directory: &Path, stem: &str, title_override: Option<&str>) -> Result<()> {
        let points = || self.series.iter().flat_map(|(_, points)| points);
        let format_column = |(name, unit): &(String, Unit)| slugify(name).replace('-', "_") + unit.suffix();
        let mut csv_rows = vec![vec!["series".to_owned(), format_column(&self.x), format_column(&self.y)]];
        let mut marks = Vec::new();
        for (index, (name, points)) in self.series.iter().enumerate() {
            let (color, shape) = get_series_style(index);
            marks.push(Mark::new_line(points.clone(), color, 2.0));
            for &(x, y) in points {
                let tooltip = Tooltip::from_text(format!(
                    "{name}: {} at {}",
                    self.y.1.format_value(y),
                    self.x.1.format_value(x)
                ));
                marks.push(Mark::new_marker((x, y), (color, shape), tooltip));
                csv_rows.push(vec![name.clone(), x.to_string(), y.to_string()]);
            }
        }
        let x = ChartAxis::from_zero(
            &self.x.0,
            self.x.1,
            points().map(|point| point.0).fold(0.0, f64::max),
            0.03,
        );
        let y = ChartAxis::from_zero(
            &self.y.0,
            self.y.1,
            points().map(|point| point.1).fold(0.0, f64::max),
            0.06,
        );
        let chart = Chart {
            stem: stem.to_owned(),
            title: self.title.clone(),
            title_override: title_override.map(str::to_owned),
            subtitle: self.subtitle.clone(),
            settings: self.settings.clone(),
            caveat: self.caveat.clone(),
            legend: build_legend(self.series.iter().map(|(name, _)| name).collect()),
            panels: vec![Panel { title: String::new(), x, y, height: 300.0, marks }],
            min_panel_width: 0.0,
            csv_rows,
        };
        OutputSet::for_plot(directory, stem).write(|| chart.write(directory).map(drop))
    }
}

impl ParityPlot {
    /// Writes `stem.svg`, `stem.png` and `stem.csv` into `directory`. `title_override` replaces the title.
    pub fn write(&self, directory: &Path, stem: &str, title_override: Option<&str>) -> Result<()> {
        let iter_values = || self.points.iter().flat_map(|point| [point.measured, point.predicted]);
        let max_value = iter_values().fold(0.0, f64::max);
        let min_value = iter_values().filter(|&value| value > 0.0).fold(max_value, f64::min);
        let note = if iter_values().any(|value| value == 0.0) { ", with zero at the edge" } else { "" };
        let build_axis = |name: &str| {
            if max_value > 50.0 * min_value {
                ChartAxis::logarithmic(format!("{name} (log scale{note})"), self.unit, min_value, max_value)
            } else {
                ChartAxis::from_zero(name, self.unit, max_value, 0.05)
            }
        };
        let (x, y) = (build_axis("Measured in Spark"), build_axis("Predicted"));
        let mut marks = vec![Mark::DashedLine {
            start: (x.range.0, y.range.0),
            end: (x.range.1, y.range.1),
            color: Color::DARK_GREY,
        }];
        let suffix = self.unit.suffix();
        let mut csv_rows = vec![vec![
            "series".to_owned(),
            "label".to_owned(),
            format!("measured{suffix}"),
            format!("predicted{suffix}"),
        ]];
        let mut names = Vec::new();
        for ParityPoint { series, label, measured, predicted } in &self.points {
            if !names.contains(&series) {
                names.push(series);
            }
            let (color, shape) = get_series_style(names.iter().position(|name| *name == series).unwrap_or(0));
            let text = format!(
                "{label}, {series}: predicted {}, measured {}",
                self.unit.format_value(*predicted),
                self.unit.format_value(*measured)
            );
            marks.push(Mark::new_marker((*measured, *predicted), (color, shape), Tooltip::from_text(text)));
            csv_rows.push(vec![series.clone(), label.clone(), measured.to_string(), predicted.to_string()]);
        }
        let mut legend = build_legend(names);
        legend.push((LegendSymbol::DashedLine(Color::DARK_GREY), "predicted = measured".to_owned()));
        let chart = Chart {
            stem: stem.to_owned(),
            title: self.title.clone(),
            title_override: title_override.map(str::to_owned),
            subtitle: self.subtitle.clone(),
            legend,
            panels: vec![Panel { title: String::new(), x, y, height: 440.0, marks }],
            csv_rows,
            ..Chart::default()
        };
        OutputSet::for_plot(directory, stem).write(|| chart.write(directory).map(drop))
    }
}

fn build_legend(names: Vec<&String>) -> Vec<(LegendSymbol, String)> {
    names.into_iter().enumerate().map(|(index, name)| (get_series_symbol(index), name.clone())).collect()
}
