//! Draws a panel's marks inside its axes.

use super::canvas::{Anchor, Canvas};
use super::text::Font;
use super::{AnnotationPlacement, Color, Mark, Panel, Position};

/// The area inside a panel's axes, in pixels.
pub(super) struct PlotArea<'a> {
    pub panel: &'a Panel,
    pub left: f64,
    pub top: f64,
    pub width: f64,
}

impl PlotArea<'_> {
    pub fn get_right(&self) -> f64 {
        self.left + self.width
    }

    pub fn get_bottom(&self) -> f64 {
        self.top + self.panel.height
    }

    pub fn to_pixel_x(&self, value: f64) -> f64 {
        self.left + self.panel.x.normalize(value) * self.width
    }

    pub fn to_pixel_y(&self, value: f64) -> f64 {
        self.get_bottom() - self.panel.y.normalize(value) * self.panel.height
    }

    fn to_pixels(&self, (x, y): Position) -> Position {
        (self.to_pixel_x(x), self.to_pixel_y(y))
    }

    /// The top left and bottom right of the rectangle between two positions.
    fn to_pixel_corners(&self, start: Position, end: Position) -> (Position, Position) {
        let (start, end) = (self.to_pixels(start), self.to_pixels(end));
        ((start.0.min(end.0), start.1.min(end.1)), (start.0.max(end.0), start.1.max(end.1)))
    }
}

pub(super) fn draw_marks(canvas: &mut Canvas, plot_area: &PlotArea) {
    let label_style = choose_cell_label_style(plot_area);
    let mut annotation_bounds = Vec::new();
    for mark in &plot_area.panel.marks {
        match mark {
            Mark::Rectangle { start, end, color, tooltip } => {
                let (start, end) = plot_area.to_pixel_corners(*start, *end);
                // A 0.75-pixel gap separates adjacent rectangles.
                let right = if end.0 - start.0 > 3.0 { end.0 - 0.75 } else { end.0.max(start.0 + 0.75) };
                let top = start.1.min(end.1 - 0.75);
                canvas.with_tooltip(tooltip.as_ref(), |canvas| {
                    canvas.draw_rectangle((start.0, top), (right, end.1), *color)
                });
            }
            Mark::Cell { position, color, labels, tooltip } => {
                canvas.with_tooltip(tooltip.as_ref(), |canvas| {
                    let (start, end) =
                        plot_area.to_pixel_corners(*position, (position.0 + 1.0, position.1 + 1.0));
                    let gap = if (end.0 - start.0).min(end.1 - start.1) > 14.0 { 0.75 } else { 0.25 };
                    canvas.draw_rectangle((start.0 + gap, start.1 + gap), (end.0 - gap, end.1 - gap), *color);
                    if let Some((label_index, font)) =
                        label_style.filter(|(label_index, _)| !labels[*label_index].is_empty())
                    {
                        let center =
                            ((start.0 + end.0) / 2.0, (start.1 + end.1) / 2.0 + font.baseline_offset());
                        canvas.draw_text(
                            center,
                            Anchor::Middle,
                            Font { color: choose_text_color(*color), ..font },
                            &labels[label_index],
                        );
                    }
                })
            }
            Mark::Outline { start, end } => {
                let (start, end) = plot_area.to_pixel_corners(*start, *end);
                draw_outline(canvas, start, end);
            }
            Mark::TooltipTarget { start, end, tooltip } => {
                let (start, end) = plot_area.to_pixel_corners(*start, *end);
                let padding = if start == end { 3.0 } else { 0.0 };
                canvas.with_tooltip(tooltip.as_ref(), |canvas| {
                    let top = (start.1 - padding).min(end.1 - 1.0);
                    canvas.draw_transparent_rectangle(
                        (start.0 - padding, top),
                        (end.0 + padding, end.1 + padding),
                    )
                });
            }
            Mark::Line { points, offset, color, stroke_width } => {
                canvas.draw_line(
                    points.iter().map(|&(x, y)| (plot_area.to_pixel_x(x) + offset, plot_area.to_pixel_y(y))),
                    *color,
                    *stroke_width,
                );
            }
            Mark::DashedLine { start, end, color } => {
                canvas.draw_dashed_line(plot_area.to_pixels(*start), plot_area.to_pixels(*end), *color)
            }
            Mark::Area { outline, color } => {
                canvas.draw_polygon(outline.iter().map(|point| plot_area.to_pixels(*point)), *color)
            }
            Mark::Marker { position, offset, shape, color, tooltip } => {
                let (x, y) = plot_area.to_pixels(*position);
                canvas.with_tooltip(tooltip.as_ref(), |canvas| {
                    canvas.draw_marker((x + offset.0, y + offset.1), *shape, *color)
                });
            }
            Mark::Annotation { position, placement, text } => draw_annotation(
                canvas,
                plot_area,
                plot_area.to_pixels(*position),
                *placement,
                text,
                &mut annotation_bounds,
            ),
        }
    }
}

pub(super) fn draw_outline(canvas: &mut Canvas, start: Position, end: Position) {
    let stroke_width = if (end.0 - start.0).min(end.1 - start.1) > 24.0 { 3.0 } else { 2.0 };
    canvas.draw_border(start, end, stroke_width, Color::BLUE);
}

/// The index of the longest label form that fits in every cell, and its font.
fn choose_cell_label_style(plot_area: &PlotArea) -> Option<(usize, Font)> {
    let (start, end) = plot_area.to_pixel_corners((0.0, 0.0), (1.0, 1.0));
    let small_font = Font { size: 10, ..Font::BODY };
    [(0, Font { size: 13, ..Font::BODY }), (0, small_font), (1, small_font), (2, small_font)]
        .into_iter()
        .find(|&(label_index, font)| {
            let fits_cell = |mark: &Mark| match mark {
                Mark::Cell { labels, .. } => {
                    font.measure_width(&labels[label_index])
                        + if font.size > small_font.size { 14.0 } else { 4.0 }
                        <= end.0 - start.0
                }
                _ => true,
            };
            f64::from(font.size) + 2.0 <= end.1 - start.1 && plot_area.panel.marks.iter().all(fits_cell)
        })
}

/// Selects dark or white text by the background's luminance.
fn choose_text_color(Color(red, green, blue): Color) -> Color {
    let linearize = |channel: u8| (f64::from(channel) / 255.0).powf(2.2);
    let luminance = 0.2126 * linearize(red) + 0.7152 * linearize(green) + 0.0722 * linearize(blue);
    if luminance > 0.22 { Color::FOREGROUND } else { Color::WHITE }
}

/// `occupied_bounds` contains the top left corner and the width of each annotation already drawn.
fn draw_annotation(
    canvas: &mut Canvas,
    plot_area: &PlotArea,
    (x, y): Position,
    placement: AnnotationPlacement,
    text: &str,
    occupied_bounds: &mut Vec<(Position, f64)>,
) {
    let font = Font { color: Color::FOREGROUND, ..Font::SMALL };
    let Some(text) = font.wrap(text, plot_area.width, 1).pop() else { return };
    let (width, height) = (font.measure_width(&text), font.line_height());
    let (left, top) = match placement {
        AnnotationPlacement::Right => (x + 5.0, y - height / 2.0),
        AnnotationPlacement::AboveLeft => (x - width, y - height - 1.0),
        AnnotationPlacement::Above => (x + 3.0, y - height - 1.0),
    };
    let (left, top) = (left.min(plot_area.get_right() - width), top.max(plot_area.top - 6.0));
    let overlaps = |&((x, y), other_width): &(Position, f64)| {
        left < x + other_width + 6.0 && x < left + width + 6.0 && (top - y).abs() < height - 1.0
    };
    if !occupied_bounds.iter().any(overlaps) {
        occupied_bounds.push(((left, top), width));
        if matches!(placement, AnnotationPlacement::Above | AnnotationPlacement::AboveLeft) {
            canvas.draw_rectangle(
                (left - 2.0, top + 1.0),
                (left + width + 2.0, top + height - 0.5),
                Color::WHITE,
            );
        }
        canvas.draw_text((left, top + height / 2.0 + font.baseline_offset()), Anchor::Start, font, &text);
    }
}
