//! Shapes and text in pixels, drawn by kuva as SVG or PNG.

use kuva::RasterBackend;
use kuva::backend::svg::SvgBackend;
use kuva::plot::ColorMap;
use kuva::render::color::Color as Paint;
use kuva::render::render::{PathData, Primitive, Scene, TextAnchor, TextSpan};
use kuva::render::render_utils::compute_tick_step;

use super::text::Font;
use super::{Color, MarkerShape, Position, Tooltip};
use crate::redact::replace_control_characters;
use crate::{Error, Result};

/// PNG pixels per SVG pixel, for high-density displays.
const PNG_SCALE: f32 = 2.0;

/// The round tick step that divides `length` into about five intervals.
pub(super) fn choose_tick_step(length: f64) -> f64 {
    compute_tick_step(0.0, length, 5)
}

/// Maps `fraction` from light at 0 to dark at 1. Lightness encodes the value, for colour-blind readers.
pub(in crate::report) fn get_heatmap_color(fraction: f64) -> Color {
    let (red, green, blue) =
        ColorMap::OrangeRed.map_rgb(fraction * 0.72).expect("a built-in map has RGB values");
    Color(red, green, blue)
}

#[derive(Clone, Copy)]
pub(super) enum Anchor {
    Start,
    Middle,
    End,
}

pub(super) struct Canvas {
    scene: Scene,
    has_titles: bool,
}

/// Rounds to a quarter pixel, which shortens the SVG with no visible change.
fn snap_coordinate(pixels: f64) -> f64 {
    (pixels * 4.0).round() / 4.0
}

impl From<Color> for Paint {
    fn from(Color(red, green, blue): Color) -> Self {
        Self::Rgb(red, green, blue)
    }
}

impl Canvas {
    pub fn new(width: f64, has_titles: bool) -> Self {
        let mut scene = Scene::new(width, 0.0);
        scene.font_family = Some("DejaVu Sans, Verdana, sans-serif".to_owned());
        Self { scene, has_titles }
    }

    pub fn with_height(mut self, height: f64) -> Self {
        self.scene.height = height.ceil();
        self
    }

    /// `y` is the baseline.
    pub fn draw_text(&mut self, (x, y): Position, anchor: Anchor, font: Font, text: &str) {
        let anchor = match anchor {
            Anchor::Start => TextAnchor::Start,
            Anchor::Middle => TextAnchor::Middle,
            Anchor::End => TextAnchor::End,
        };
        // Unlike plain text, a span renders bold in a PNG too, and `$...$` in it is not parsed as math.
        let spans =
            vec![TextSpan { bold: font.is_bold, ..TextSpan::plain(replace_control_characters(text)) }];
        let color = Some(font.color.into());
        self.scene.add(Primitive::RichText {
            x: snap_coordinate(x),
            y: y.round(),
            spans,
            size: font.size,
            anchor,
            color,
        });
    }

    pub fn draw_rectangle(&mut self, start: Position, end: Position, color: Color) {
        self.add_rectangle(start, end, color, None);
    }

    /// Draws a transparent rectangle, which still receives pointer events.
    pub fn draw_transparent_rectangle(&mut self, start: Position, end: Position) {
        self.add_rectangle(start, end, Color::WHITE, Some(0.0));
    }

    fn add_rectangle(
        &mut self,
        (left, top): Position,
        (right, bottom): Position,
        color: Color,
        opacity: Option<f64>,
    ) {
        self.scene.add(Primitive::Rect {
            x: snap_coordinate(left),
            y: snap_coordinate(top),
            width: snap_coordinate(right) - snap_coordinate(left),
            height: snap_coordinate(bottom) - snap_coordinate(top),
            fill: color.into(),
            stroke: None,
            stroke_width: None,
            opacity,
        });
    }

    /// Draws a border inside the rectangle's bounds.
    pub fn draw_border(
        &mut self,
        (left, top): Position,
        (right, bottom): Position,
        stroke_width: f64,
        color: Color,
    ) {
        self.draw_rectangle((left, top), (right, top + stroke_width), color);
        self.draw_rectangle((left, bottom - stroke_width), (right, bottom), color);
        self.draw_rectangle((left, top), (left + stroke_width, bottom), color);
        self.draw_rectangle((right - stroke_width, top), (right, bottom), color);
    }

    pub fn draw_line(&mut self, points: impl IntoIterator<Item = Position>, color: Color, stroke_width: f64) {
        self.draw_polyline(points, color, stroke_width, None);
    }

    pub fn draw_dashed_line(&mut self, start: Position, end: Position, color: Color) {
        self.draw_polyline([start, end], color, 1.25, Some(format_dash_pattern(1.0)));
    }

    fn draw_polyline(
        &mut self,
        points: impl IntoIterator<Item = Position>,
        color: Color,
        stroke_width: f64,
        dash_array: Option<String>,
    ) {
        let points = snap_points(points);
        self.scene.add(Primitive::PolyLine {
            points,
            stroke: color.into(),
            stroke_width,
            stroke_dasharray: dash_array,
        });
    }

    pub fn draw_polygon(&mut self, vertices: impl IntoIterator<Item = Position>, color: Color) {
        let vertices: Vec<_> = snap_points(vertices).iter().map(|(x, y)| format!("{x} {y}")).collect();
        self.scene.add(Primitive::Path(Box::new(PathData {
            d: format!("M{}Z", vertices.join("L")),
            fill: Some(color.into()),
            stroke: Paint::None,
            stroke_width: 0.0,
            opacity: None,
            stroke_dasharray: None,
        })));
    }

    pub fn draw_marker(&mut self, (x, y): Position, shape: MarkerShape, color: Color) {
        match shape {
            MarkerShape::Circle => self.scene.add(Primitive::Circle {
                cx: snap_coordinate(x),
                cy: snap_coordinate(y),
                r: 4.0,
                fill: color.into(),
                fill_opacity: None,
                stroke: None,
                stroke_width: None,
            }),
            MarkerShape::Square => self.draw_rectangle((x - 3.25, y - 3.25), (x + 3.25, y + 3.25), color),
            MarkerShape::Triangle => {
                self.draw_polygon([(x, y - 4.5), (x + 4.5, y + 3.5), (x - 4.5, y + 3.5)], color)
            }
            MarkerShape::Diamond => {
                self.draw_polygon([(x, y - 4.5), (x + 4.5, y), (x, y + 4.5), (x - 4.5, y)], color)
            }
            MarkerShape::Cross => {
                self.draw_line([(x - 3.5, y - 3.5), (x + 3.5, y + 3.5)], color, 2.0);
                self.draw_line([(x - 3.5, y + 3.5), (x + 3.5, y - 3.5)], color, 2.0);
            }
        }
    }

    /// Calls `draw` inside an SVG group with the text and click target of `tooltip`.
    pub fn with_tooltip(&mut self, tooltip: Option<&Tooltip>, draw: impl FnOnce(&mut Self)) {
        let Some(tooltip) = tooltip else { return draw(self) };
        let title = self.has_titles.then(|| replace_control_characters(&tooltip.text));
        let point_number = tooltip.point_number.filter(|_| self.has_titles);
        let extra_attrs = point_number.map(|point_number| format!("data-point=\"{point_number}\""));
        self.scene.add(Primitive::GroupStart { transform: None, title, extra_attrs });
        // Otherwise kuva adds a style sheet, which applies to the whole of an HTML document that inlines the SVG.
        self.scene.has_tooltips = false;
        draw(self);
        self.scene.add(Primitive::GroupEnd);
    }

    pub fn to_svg(&self) -> String {
        let svg_tag = format!("<svg viewBox=\"0 0 {} {}\" ", self.scene.width, self.scene.height);
        SvgBackend::new().render_scene(&self.scene).replacen("<svg ", &svg_tag, 1)
    }

    pub fn into_png(mut self) -> Result<Vec<u8>> {
        self.scene.elements = self.scene.elements.into_iter().flat_map(adapt_for_raster).collect();
        let png = RasterBackend::new().with_scale(PNG_SCALE).render_scene(&self.scene);
        png.map_err(|cause| Error::Failed(format!("cannot draw a PNG: {cause}")))
    }
}

fn format_dash_pattern(scale: f32) -> String {
    format!("{} {}", 5.0 * scale, 4.0 * scale)
}

/// kuva's rasterizer does not scale dashes or anti-alias thick lines. It does anti-alias 1-pixel lines,
/// so this adds one along each edge.
fn adapt_for_raster(mut primitive: Primitive) -> Vec<Primitive> {
    let mut edges = Vec::new();
    match &mut primitive {
        Primitive::PolyLine { stroke_dasharray: Some(dash_array), .. } => {
            *dash_array = format_dash_pattern(PNG_SCALE)
        }
        Primitive::PolyLine { points, stroke, stroke_width, .. } => {
            let pixel_size = 1.0 / f64::from(PNG_SCALE);
            for (start, end) in points.iter().zip(points.iter().skip(1)) {
                let (dx, dy) = (end.0 - start.0, end.1 - start.1);
                if dx != 0.0 && dy != 0.0 {
                    let half_width = (*stroke_width - pixel_size / 2.0) / 2.0 / dx.hypot(dy);
                    edges.extend([-half_width, half_width].map(|offset| {
                        Primitive::PolyLine {
                            // A 1-pixel line's coordinates are pixel indices, whose centres are offset by 0.5.
                            points: [start, end]
                                .map(|(x, y)| {
                                    (x - dy * offset - pixel_size / 2.0, y + dx * offset - pixel_size / 2.0)
                                })
                                .to_vec(),
                            stroke: stroke.clone(),
                            stroke_width: pixel_size,
                            stroke_dasharray: None,
                        }
                    }));
                }
            }
        }
        _ => {}
    }
    edges.push(primitive);
    edges
}

fn snap_points(points: impl IntoIterator<Item = Position>) -> Vec<Position> {
    let mut points: Vec<_> =
        points.into_iter().map(|(x, y)| (snap_coordinate(x), snap_coordinate(y))).collect();
    points.dedup();
    points
}
