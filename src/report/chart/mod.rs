//! A chart as marks in data coordinates, which can be laid out at any width.
//!
//! Only `canvas` imports kuva. Axes and legends are drawn here, because kuva's cannot put ticks at swept values
//! or wrap category labels, and its text metrics are private.

mod axis;
mod canvas;
mod layout;
mod marks;
mod text;

use std::fs;
use std::path::Path;

pub(super) use crate::metrics::Unit;
pub(super) use axis::ChartAxis;
pub(super) use canvas::get_heatmap_color;

use crate::redact::replace_control_characters;
use crate::results::escape_csv_formula;
use crate::{Error, Result};

/// The width of a chart in a file or on a desktop, in CSS pixels.
const DESKTOP_WIDTH: f64 = 820.0;
/// The width on a phone, where a scaled-down desktop chart would have unreadable text.
const MOBILE_WIDTH: f64 = 370.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Color(pub u8, pub u8, pub u8);

/// The Okabe-Ito palette, which is distinguishable under common kinds of colour blindness.
impl Color {
    pub const BLUE: Self = Self(0x00, 0x72, 0xb2);
    pub const VERMILION: Self = Self(0xd5, 0x5e, 0x00);
    pub const GREEN: Self = Self(0x00, 0x9e, 0x73);
    pub const ORANGE: Self = Self(0xe6, 0x9f, 0x00);
    pub const PURPLE: Self = Self(0xcc, 0x79, 0xa7);
    pub const SKY_BLUE: Self = Self(0x56, 0xb4, 0xe9);
    pub const BROWN: Self = Self(0x8a, 0x4b, 0x00);
    pub const FOREGROUND: Self = Self(0x1f, 0x23, 0x28);
    pub const DARK_GREY: Self = Self(0x59, 0x63, 0x6e);
    pub const GREY: Self = Self(0x9a, 0xa4, 0xae);
    pub const LIGHT_GREY: Self = Self(0xe4, 0xe7, 0xeb);
    pub const WHITE: Self = Self(0xff, 0xff, 0xff);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum MarkerShape {
    Circle,
    Square,
    Triangle,
    Diamond,
    Cross,
}

/// The number of distinguishable series styles.
pub(super) const MAX_SERIES_COUNT: usize = 8;

/// The colour and marker of the series at `index`. The marker distinguishes series in greyscale.
pub(super) fn get_series_style(index: usize) -> (Color, MarkerShape) {
    use {Color as C, MarkerShape as S};
    let colors: [Color; MAX_SERIES_COUNT] =
        [C::BLUE, C::VERMILION, C::GREEN, C::ORANGE, C::PURPLE, C::SKY_BLUE, C::FOREGROUND, C::GREY];
    (colors[index % MAX_SERIES_COUNT], [S::Circle, S::Square, S::Triangle, S::Diamond][index % 4])
}

pub(super) fn get_series_symbol(index: usize) -> LegendSymbol {
    let (color, shape) = get_series_style(index);
    LegendSymbol::Marker(color, shape)
}

pub(super) type Position = (f64, f64);

/// A mark's hover text, and the number of the point whose details a click opens.
#[derive(Clone, Debug)]
pub(super) struct Tooltip {
    pub text: String,
    pub point_number: Option<usize>,
}

impl Tooltip {
    pub fn from_text(text: String) -> Option<Self> {
        Some(Self { text, point_number: None })
    }
}

#[derive(Clone, Debug)]
pub(super) enum Mark {
    /// A rectangle between two corners, at least 0.75 pixels in each dimension.
    Rectangle {
        start: Position,
        end: Position,
        color: Color,
        tooltip: Option<Tooltip>,
    },
    /// One unit square of a heatmap, with labels from the longest to the shortest. A panel uses the
    /// first length at which every label fits.
    Cell {
        position: Position,
        color: Color,
        labels: [String; 3],
        tooltip: Option<Tooltip>,
    },
    Outline {
        start: Position,
        end: Position,
    },
    /// An invisible rectangle that gives a tooltip to a part of a line or an area.
    TooltipTarget {
        start: Position,
        end: Position,
        tooltip: Option<Tooltip>,
    },
    /// `offset` shifts the line right, in pixels, so that equal series do not overlap.
    Line {
        points: Vec<Position>,
        offset: f64,
        color: Color,
        stroke_width: f64,
    },
    DashedLine {
        start: Position,
        end: Position,
        color: Color,
    },
    Area {
        outline: Vec<Position>,
        color: Color,
    },
    /// `offset` shifts the marker, in pixels, so that markers at one position do not overlap.
    Marker {
        position: Position,
        offset: Position,
        shape: MarkerShape,
        color: Color,
        tooltip: Option<Tooltip>,
    },
    /// Text next to `position`, clamped to the panel. It is omitted if it overlaps an earlier annotation.
    Annotation {
        position: Position,
        placement: AnnotationPlacement,
        text: String,
    },
}

impl Mark {
    pub fn new_line(points: Vec<Position>, color: Color, stroke_width: f64) -> Self {
        Self::Line { points, offset: 0.0, color, stroke_width }
    }

    pub fn new_marker(
        position: Position,
        (color, shape): (Color, MarkerShape),
        tooltip: Option<Tooltip>,
    ) -> Self {
        Self::Marker { position, offset: (0.0, 0.0), shape, color, tooltip }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AnnotationPlacement {
    Right,
    /// Above, and ending at the position.
    AboveLeft,
    Above,
}

#[derive(Clone, Debug)]
pub(super) struct Panel {
    pub title: String,
    pub x: ChartAxis,
    pub y: ChartAxis,
    /// The height of the plot area, in pixels.
    pub height: f64,
    pub marks: Vec<Mark>,
}

/// The symbol that precedes a label in the legend.
#[derive(Clone, Debug)]
pub(super) enum LegendSymbol {
    /// No symbol: the label is a heading for the following entries.
    None,
    Fill(Color),
    Marker(Color, MarkerShape),
    DashedLine(Color),
    Outline,
    /// The heatmap's colour scale, with this text at the minimum and the entry's label at the maximum.
    ColorBar(String),
}

#[derive(Clone, Debug, Default)]
pub(super) struct Chart {
    /// The file stem of the SVG, PNG and CSV.
    pub stem: String,
    /// States the finding. Any clause that does not fit in two lines starts the subtitle.
    pub title: String,
    /// The value of `--title`, which moves `title` to the subtitle.
    pub title_override: Option<String>,
    pub subtitle: String,
    /// The settings that do not vary in the chart. Drawn below the panels, unless empty.
    pub settings: String,
    /// What limits the reliability of the values. Drawn below the panels, unless empty.
    pub caveat: String,
    pub legend: Vec<(LegendSymbol, String)>,
    pub panels: Vec<Panel>,
    /// The minimum width of a panel in a multi-column layout, in pixels. 0 forces one column.
    pub min_panel_width: f64,
    /// The plotted values, with the header row first.
    pub csv_rows: Vec<Vec<String>>,
}

impl Chart {
    /// Writes the SVG, PNG and CSV, and returns the SVG.
    pub fn write(&self, directory: &Path) -> Result<String> {
        let canvas = layout::draw_chart(self, DESKTOP_WIDTH, true);
        let svg = canvas.to_svg();
        fs::create_dir_all(directory).map_err(Error::io("create", directory))?;
        let png = canvas.into_png()?;
        let csv = self.to_csv();
        for (extension, bytes) in [("svg", svg.as_bytes()), ("png", &png), ("csv", csv.as_bytes())] {
            let path = directory.join(format!("{}.{extension}", self.stem));
            fs::write(&path, bytes).map_err(Error::io("write", &path))?;
        }
        Ok(svg)
    }

    /// Renders the SVG at [`MOBILE_WIDTH`]. Its groups have no titles, and match the desktop SVG's by index.
    pub fn to_mobile_svg(&self) -> String {
        layout::draw_chart(self, MOBILE_WIDTH, false).to_svg()
    }

    pub fn to_csv(&self) -> String {
        let mut writer = csv::Writer::from_writer(Vec::new());
        for row in &self.csv_rows {
            let cells =
                row.iter().map(|cell| escape_csv_formula(&replace_control_characters(cell)).into_owned());
            writer.write_record(cells).expect("every row is as long as the header");
        }
        String::from_utf8(writer.into_inner().expect("writing to a Vec cannot fail"))
            .expect("cells are UTF-8")
    }
}
