//! The frontier of cost against time, as a table and a chart, with the current and the advised settings marked.

use super::{format_status, format_time, has_failed};
use crate::conf::format_size;
use crate::metrics::Unit;
use crate::report::chart::{
    AnnotationPlacement, Chart, ChartAxis, Color, LegendSymbol, Mark, MarkerShape, Panel, Tooltip,
};
use crate::report::format::{Millis, Money, format_percent, format_ratio};
use crate::report::plots::join_caveats;
use crate::report::table::TextTable;
use crate::report::terminal::wrap_text;
use crate::results::ReplayCoverage;
use crate::tune::{Objective, Score, Tuning};
use crate::units::Count;

/// What a row of the table or a marker of the chart stands for.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Current,
    Advised,
    Alternative,
}

impl Role {
    fn get_name(self) -> &'static str {
        match self {
            Self::Current => "current",
            Self::Advised => "advised",
            Self::Alternative => "alternative",
        }
    }

    fn get_style(self) -> (Color, MarkerShape) {
        match self {
            Self::Current => (Color::VERMILION, MarkerShape::Square),
            Self::Advised => (Color::GREEN, MarkerShape::Diamond),
            Self::Alternative => (Color::BLUE, MarkerShape::Circle),
        }
    }
}

/// The current settings, then the frontier by ascending time.
fn list_points(tuning: &Tuning) -> impl Iterator<Item = (Role, &Score)> {
    let frontier = tuning
        .frontier
        .iter()
        .map(|point| (if point.is_advised { Role::Advised } else { Role::Alternative }, &point.score));
    [(Role::Current, &tuning.current)].into_iter().chain(frontier)
}

pub(super) fn format_frontier(tuning: &Tuning) -> String {
    if tuning.frontier.is_empty() {
        return String::new();
    }
    let build_row = |(role, score): (Role, &Score)| {
        vec![
            role.get_name().to_owned(),
            format_status(score),
            format!("{} × {}", score.executors, score.cores),
            format_size(score.heap_bytes),
            Count(score.partitions).to_string(),
            score.nodes.map(|node_count| node_count.to_string()).unwrap_or_default(),
            format_time(score),
            if has_failed(score) { String::new() } else { Money(score.cost).to_string() },
        ]
    };
    let header = ["Settings", "Result", "Executors\n× cores", "Heap", "Partitions", "Nodes", "Time", "Cost"];
    let table = TextTable { rows: list_points(tuning).map(build_row).collect(), ..TextTable::new(header, 2) };
    let note = explain_cheaper_point(tuning).map(|text| format!("\n{}", wrap_text("", &text)));
    format!("Cost against time:\n\n{}{}", table.without_empty_columns().to_text(), note.unwrap_or_default())
}

/// Why the cheapest point is not the advised one, if the objective is a cost.
fn explain_cheaper_point(tuning: &Tuning) -> Option<String> {
    let advised = &tuning.advice.as_ref().filter(|_| tuning.goal.objective != Objective::Time)?.score;
    let scores = tuning.frontier.iter().map(|point| &point.score);
    let cheapest = scores
        .filter(|score| score.cost < advised.cost)
        .min_by(|left, right| left.cost.total_cmp(&right.cost))?;
    let count_cores = |score: &Score| score.executors * score.cores;
    let reason = if cheapest.application_ms > advised.application_ms {
        let time_ratio = cheapest.application_ms as f64 / advised.application_ms.max(1) as f64;
        format!("it takes {} as long", format_ratio(time_ratio))
    } else if cheapest.nodes.is_none() && count_cores(cheapest) > count_cores(&tuning.current) {
        "it needs more cores than the job has; allow them with --nodes".to_owned()
    } else {
        "its gain is within the model's noise".to_owned()
    };
    Some(format!("The cheapest alternative is not advised, since {reason}."))
}

pub(super) fn build_chart(tuning: &Tuning, stem: &str) -> Chart {
    let get_position = |score: &Score| (score.application_ms as f64, score.cost * Unit::DOLLAR);
    let points = Vec::from_iter(list_points(tuning).filter(|(_, score)| !has_failed(score)));
    let positions = || points.iter().map(|(_, score)| get_position(score));
    let deadline_ms = tuning.goal.deadline_ms.map(|deadline_ms| deadline_ms as f64);
    let max_ms = positions().map(|position| position.0).chain(deadline_ms).fold(0.0, f64::max);
    let x = ChartAxis::from_zero("Application time", Unit::Milliseconds, max_ms, 0.15);
    let y = ChartAxis::from_zero(
        "Cost of one run",
        Unit::Cost,
        positions().map(|position| position.1).fold(0.0, f64::max),
        0.12,
    );

    let line = tuning.frontier.iter().map(|point| get_position(&point.score));
    let mut marks = vec![Mark::new_line(line.collect(), Color::GREY, 1.5)];
    marks.extend(deadline_ms.map(|time_ms| Mark::DashedLine {
        start: (time_ms, 0.0),
        end: (time_ms, y.range.1),
        color: Color::DARK_GREY,
    }));
    let format_shape =
        |score: &Score| format!("{} × {}, {}", score.executors, score.cores, format_size(score.heap_bytes));
    let mut csv_rows = vec![
        ["series", "executors", "cores", "heap_bytes", "application_ms", "cost"].map(str::to_owned).to_vec(),
    ];
    let mut legend = Vec::new();
    // An annotation that overlaps an earlier one is omitted, so the advised and the current ones come first.
    for role in [Role::Advised, Role::Current, Role::Alternative] {
        let scores = Vec::from_iter(points.iter().filter(|point| point.0 == role).map(|point| point.1));
        let (color, shape) = role.get_style();
        legend.extend(
            (!scores.is_empty()).then(|| (LegendSymbol::Marker(color, shape), role.get_name().to_owned())),
        );
        for score in scores {
            let position = get_position(score);
            let tooltip =
                format!("{}: {} in {}", format_shape(score), Money(score.cost), Millis(score.application_ms));
            let label_position = (position.0, position.1 + y.range.1 * 0.02);
            marks.push(Mark::Annotation {
                position: label_position,
                placement: AnnotationPlacement::Above,
                text: format_shape(score),
            });
            marks.push(Mark::new_marker(position, (color, shape), Tooltip::from_text(tooltip)));
            let numbers =
                [score.executors.into(), score.cores.into(), score.heap_bytes, score.application_ms];
            let cells = numbers.into_iter().map(|number| number.to_string()).chain([score.cost.to_string()]);
            csv_rows.push([role.get_name().to_owned()].into_iter().chain(cells).collect());
        }
    }
    legend.extend(deadline_ms.map(|_| (LegendSymbol::DashedLine(Color::DARK_GREY), "deadline".to_owned())));
    Chart {
        stem: stem.to_owned(),
        title: format_title(tuning),
        subtitle: "Modelled. Labels give executors × cores and the heap. No advised or alternative point is at risk of failure.".to_owned(),
        legend,
        panels: vec![Panel { title: String::new(), x, y, height: 300.0, marks }],
        settings: format_plot_settings(tuning),
        caveat: format_plot_caveat(tuning),
        csv_rows,
        ..Chart::default()
    }
}

/// The inputs of the search that every point of its plots shares.
pub(super) fn format_plot_settings(tuning: &Tuning) -> String {
    let prices = tuning.goal.prices;
    let mut texts = vec![
        format!("the current data of {}", tuning.name),
        format!("{} headroom", format_percent(tuning.headroom)),
        format!("${} a core-hour", prices.core_hour),
        format!("${} a GiB-hour", prices.gib_hour),
    ];
    texts.extend(tuning.fixed.by_argument.iter().map(|key| format!("{key} as given")));
    texts.extend(tuning.fixed.in_code.iter().map(|key| format!("{key} as set in code")));
    texts.join(", ")
}

pub(super) fn format_plot_caveat(tuning: &Tuning) -> String {
    let warnings = tuning.blind_spots.as_ref().map(ReplayCoverage::warnings).unwrap_or_default();
    let other_notes = tuning.notes.iter().filter(|note| !warnings.contains(note));
    join_caveats(&Vec::from_iter(warnings.iter().chain(other_notes).cloned()))
}

fn format_title(tuning: &Tuning) -> String {
    let format_run = |score: &Score| format!("{} in {}", Money(score.cost), Millis(score.application_ms));
    let Some(advice) = &tuning.advice else { return "No setting within the limits is safe".to_owned() };
    let advised_text = format_run(&advice.score);
    if advice.changes.is_empty() {
        format!("The current settings are advised: {advised_text}")
    } else if has_failed(&tuning.current) {
        format!("As advised, a run costs {advised_text}; now it fails")
    } else {
        format!("As advised, a run costs {advised_text}, against {} now", format_run(&tuning.current))
    }
}
