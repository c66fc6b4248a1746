//! Lays out a chart's title, legend, panels and axes so that no text overlaps or is clipped.

use super::canvas::{Anchor, Canvas, get_heatmap_color};
use super::marks::{PlotArea, draw_marks, draw_outline};
use super::text::Font;
use super::{Chart, ChartAxis, Color, LegendSymbol, Panel, Position};

const MAX_TITLE_LINE_COUNT: usize = 2;
/// The maximum total length of the lines of a subtitle, a caveat or the settings, in pixels.
const MAX_PARAGRAPH_LENGTH: f64 = 4700.0;
const PANEL_GAP: f64 = 24.0;
const TICK_GAP: f64 = 7.0;
/// The minimum category width for wrapped labels. Below it, overlapping labels are omitted instead.
const MIN_WRAP_WIDTH: f64 = 52.0;

pub(super) fn draw_chart(chart: &Chart, width: f64, has_titles: bool) -> Canvas {
    let mut canvas = Canvas::new(width, has_titles);
    let is_narrow = width < 500.0;
    let margin = if is_narrow { 10.0 } else { 22.0 };
    let inner_width = width - 2.0 * margin;
    let title_font = if is_narrow { Font { size: 14, ..Font::TITLE } } else { Font::TITLE };
    let max_line_count = (MAX_PARAGRAPH_LENGTH / inner_width) as usize;

    let mut y = margin - 4.0;
    let (title_lines, subtitle) = split_heading(chart, title_font, inner_width);
    y += draw_paragraph(&mut canvas, (margin, y), title_font, &title_lines) + 3.0;
    let subtitle_lines = Font::CAPTION.wrap(&subtitle, inner_width, max_line_count);
    y += draw_paragraph(&mut canvas, (margin, y), Font::CAPTION, &subtitle_lines);
    y += draw_legend(&mut canvas, (margin, y), inner_width, &chart.legend);

    let column_count = count_columns(chart, inner_width);
    let panel_width = (inner_width + PANEL_GAP) / column_count as f64 - PANEL_GAP;
    let labels = chart
        .panels
        .iter()
        .flat_map(|panel| &panel.y.ticks)
        .map(|(_, label)| Font::SMALL.measure_width(label));
    let label_width = labels.fold(0.0, f64::max).min(panel_width * 0.36);
    for (row_index, row) in chart.panels.chunks(column_count).enumerate() {
        let titles: Vec<_> =
            row.iter().map(|panel| Font::HEADING.wrap(&panel.title, panel_width, 3)).collect();
        let title_height =
            titles.iter().map(Vec::len).max().unwrap_or(0) as f64 * Font::HEADING.line_height();
        y += 14.0;
        let mut bottom = y;
        for (column_index, (panel, title)) in row.iter().zip(&titles).enumerate() {
            let left = margin + column_index as f64 * (panel_width + PANEL_GAP);
            draw_paragraph(&mut canvas, (left, y), Font::HEADING, title);
            // If the panel below has the same x axis title, draw the title only there.
            let panel_below = chart.panels.get((row_index + 1) * column_count + column_index);
            let x_title = if panel_below.is_some_and(|panel_below| panel_below.x.title == panel.x.title) {
                ""
            } else {
                &panel.x.title
            };
            let position = (left, y + title_height);
            bottom = bottom.max(draw_panel(&mut canvas, panel, x_title, position, panel_width, label_width));
        }
        y = bottom;
    }
    for (label, text, color) in
        [("Fixed", &chart.settings, Color::DARK_GREY), ("Caveat", &chart.caveat, Color::BROWN)]
    {
        if !text.is_empty() {
            let font = Font { color, ..Font::SMALL };
            let lines = font.wrap(&format!("{label}: {text}"), inner_width, max_line_count);
            y += 8.0 + draw_paragraph(&mut canvas, (margin, y + 8.0), font, &lines);
        }
    }
    canvas.with_height(y + margin - 4.0)
}

/// Returns the lines of the title, and the subtitle preceded by the text that those lines omit.
fn split_heading(chart: &Chart, title_font: Font, width: f64) -> (Vec<String>, String) {
    let title = chart.title_override.as_ref().unwrap_or(&chart.title);
    let (title_lines, overflow) = title_font.wrap_clauses(title, width, MAX_TITLE_LINE_COUNT);
    let ellipsis = if overflow.starts_with(char::is_uppercase) { "" } else { "… " };
    let sentences = [
        (!overflow.is_empty()).then(|| format!("{ellipsis}{}.", overflow.trim_end_matches('.'))),
        chart.title_override.is_some().then(|| format!("{}.", chart.title)),
        Some(chart.subtitle.clone()),
    ];
    (title_lines, Vec::from_iter(sentences.into_iter().flatten()).join(" "))
}

/// The maximum column count that fits `width`, balanced so that four panels form two rows of two.
fn count_columns(chart: &Chart, width: f64) -> usize {
    let max_column_count = if chart.min_panel_width > 0.0 {
        ((width + PANEL_GAP) / (chart.min_panel_width + PANEL_GAP)) as usize
    } else {
        1
    };
    let panel_count = chart.panels.len().max(1);
    panel_count.div_ceil(panel_count.div_ceil(max_column_count.max(1)))
}

/// Draws lines downwards from `top`, and returns their height.
fn draw_text_lines(
    canvas: &mut Canvas,
    (x, top): Position,
    anchor: Anchor,
    font: Font,
    lines: &[String],
) -> f64 {
    for (index, line) in lines.iter().enumerate() {
        canvas.draw_text(
            (x, top + (index as f64 + 0.5) * font.line_height() + font.baseline_offset()),
            anchor,
            font,
            line,
        );
    }
    lines.len() as f64 * font.line_height()
}

fn draw_paragraph(canvas: &mut Canvas, position: Position, font: Font, lines: &[String]) -> f64 {
    draw_text_lines(canvas, position, Anchor::Start, font, lines)
}

/// Wraps `entries` into rows of `width`, and returns their total height.
fn draw_legend(
    canvas: &mut Canvas,
    (left, top): Position,
    width: f64,
    entries: &[(LegendSymbol, String)],
) -> f64 {
    const COLOR_BAR_WIDTH: f64 = 120.0;
    let (mut x, mut y) = (left, top + 10.0);
    let mut row_height = 0.0;
    for (symbol, name) in entries {
        let symbol_width = match symbol {
            LegendSymbol::ColorBar(min_label) => Font::BODY.measure_width(min_label) + 6.0 + COLOR_BAR_WIDTH,
            LegendSymbol::Marker(..) => 10.0,
            LegendSymbol::None => -6.0,
            _ => 16.0,
        };
        let lines = Font::BODY.wrap(name, width - symbol_width - 6.0, 2);
        let name_width = lines.iter().map(|line| Font::BODY.measure_width(line)).fold(0.0, f64::max);
        if x > left && x + symbol_width + 6.0 + name_width > left + width {
            (x, y) = (left, y + row_height + 3.0);
            row_height = 0.0;
        }
        let center_y = y + Font::BODY.line_height() / 2.0;
        let (start, end) = ((x, center_y - 6.0), (x + symbol_width, center_y + 6.0));
        match symbol {
            LegendSymbol::None => {}
            LegendSymbol::Fill(color) => canvas.draw_rectangle(start, end, *color),
            LegendSymbol::Marker(color, shape) => canvas.draw_marker((x + 5.0, center_y), *shape, *color),
            LegendSymbol::DashedLine(color) => {
                canvas.draw_dashed_line((start.0, center_y), (end.0, center_y), *color)
            }
            LegendSymbol::Outline => draw_outline(canvas, start, end),
            LegendSymbol::ColorBar(min_label) => {
                draw_paragraph(canvas, (x, y), Font::BODY, std::slice::from_ref(min_label));
                for step in 0..20 {
                    let step_x = (end.0 - COLOR_BAR_WIDTH + f64::from(step) * COLOR_BAR_WIDTH / 20.0).round();
                    let color = get_heatmap_color(f64::from(step) / 19.0);
                    canvas.draw_rectangle((step_x, start.1), (step_x + COLOR_BAR_WIDTH / 20.0, end.1), color);
                }
            }
        }
        row_height = draw_paragraph(canvas, (end.0 + 6.0, y), Font::BODY, &lines).max(row_height);
        x = end.0 + 6.0 + name_width + 16.0;
    }
    if entries.is_empty() { 0.0 } else { y + row_height - top }
}

/// Returns the y coordinate of the panel's bottom edge.
fn draw_panel(
    canvas: &mut Canvas,
    panel: &Panel,
    x_title: &str,
    (left, top): Position,
    width: f64,
    label_width: f64,
) -> f64 {
    let y_title =
        draw_paragraph(canvas, (left, top), Font::CAPTION, &Font::CAPTION.wrap(&panel.y.title, width, 2));
    let indent = if label_width > 0.0 { label_width + TICK_GAP } else { 0.0 };
    let plot_area = PlotArea {
        panel,
        left: (left + indent).round(),
        top: (top + y_title + 7.0).round(),
        width: (width - indent).floor(),
    };
    draw_y_ticks(canvas, &plot_area, label_width);
    let mut bottom = plot_area.get_bottom() + 4.0 + draw_x_ticks(canvas, &plot_area, left);
    draw_marks(canvas, &plot_area);
    let x_title = Font::CAPTION.wrap(x_title, plot_area.width, 2);
    bottom += draw_text_lines(
        canvas,
        (plot_area.left + plot_area.width / 2.0, bottom + 2.0),
        Anchor::Middle,
        Font::CAPTION,
        &x_title,
    );
    bottom + 2.0
}

fn draw_y_ticks(canvas: &mut Canvas, plot_area: &PlotArea, label_width: f64) {
    let axis = &plot_area.panel.y;
    let font = Font::SMALL;
    let category_size = plot_area.panel.height / axis.ticks.len() as f64;
    let max_line_count =
        if axis.is_categorical { ((category_size / font.line_height()) as usize).clamp(1, 3) } else { 1 };
    let mut previous_y = f64::NEG_INFINITY;
    for (value, label) in &axis.ticks {
        let y = plot_area.to_pixel_y(*value);
        if (y - previous_y).abs() < font.line_height() - 1.0 {
            continue;
        }
        previous_y = y;
        if !axis.is_categorical {
            let color = if *value == 0.0 { Color::GREY } else { Color::LIGHT_GREY };
            canvas.draw_rectangle(
                (plot_area.left, y.round()),
                (plot_area.get_right(), y.round() + 1.0),
                color,
            );
        }
        let lines = font.wrap(label, label_width, max_line_count);
        let top = y - lines.len() as f64 * font.line_height() / 2.0;
        draw_text_lines(canvas, (plot_area.left - TICK_GAP, top), Anchor::End, get_tick_font(axis), &lines);
    }
}

/// Returns the height of the labels, which can extend left to `min_x`.
fn draw_x_ticks(canvas: &mut Canvas, plot_area: &PlotArea, min_x: f64) -> f64 {
    let axis = &plot_area.panel.x;
    let font = Font::SMALL;
    let category_size = plot_area.width / axis.ticks.len() as f64;
    let should_wrap = axis.is_categorical && category_size >= MIN_WRAP_WIDTH;
    let mut next_free_x = f64::NEG_INFINITY;
    let mut height = 0.0;
    for (value, label) in &axis.ticks {
        let lines =
            if should_wrap { font.wrap(label, category_size - 6.0, 4) } else { font.wrap(label, 110.0, 1) };
        let half_width = lines.iter().map(|line| font.measure_width(line)).fold(0.0, f64::max) / 2.0;
        let x = plot_area.to_pixel_x(*value);
        let center = x.min(plot_area.get_right() + 6.0 - half_width).max(min_x + half_width);
        if center - half_width < next_free_x {
            continue;
        }
        next_free_x = center + half_width + if axis.is_categorical { 5.0 } else { 7.0 };
        if !axis.is_categorical {
            let top = if plot_area.panel.y.is_categorical { plot_area.top } else { plot_area.get_bottom() };
            let color = if plot_area.panel.y.is_categorical { Color::LIGHT_GREY } else { Color::GREY };
            canvas.draw_rectangle((x.round(), top), (x.round() + 1.0, plot_area.get_bottom() + 4.0), color);
        }
        height = draw_text_lines(
            canvas,
            (center, plot_area.get_bottom() + 5.0),
            Anchor::Middle,
            get_tick_font(axis),
            &lines,
        )
        .max(height);
    }
    height
}

/// Category labels have a higher contrast than numeric tick labels.
fn get_tick_font(axis: &ChartAxis) -> Font {
    if axis.is_categorical { Font { color: Color::FOREGROUND, ..Font::SMALL } } else { Font::SMALL }
}
