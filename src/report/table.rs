//! A table of strings, rendered as terminal text, Markdown or HTML.

use comfy_table::{CellAlignment, ContentArrangement, LineStyle, presets};

use crate::redact::replace_control_characters;

#[derive(Clone, Debug, Default)]
pub(super) struct TextTable {
    pub header: Vec<String>,
    /// The number of leading text columns. The remaining columns are numeric and right-aligned.
    pub text_column_count: usize,
    pub rows: Vec<Vec<String>>,
}

impl TextTable {
    pub fn new(header: impl IntoIterator<Item = impl Into<String>>, text_column_count: usize) -> Self {
        Self { header: header.into_iter().map(Into::into).collect(), text_column_count, rows: Vec::new() }
    }

    /// Removes each numeric column in which every cell is empty.
    pub fn without_empty_columns(mut self) -> Self {
        for column in (self.text_column_count..self.header.len()).rev() {
            if self.rows.iter().all(|row| row[column].is_empty()) {
                self.header.remove(column);
                self.rows.iter_mut().for_each(|row| drop(row.remove(column)));
            }
        }
        self
    }

    /// Wraps the text columns to fit a terminal.
    pub fn to_text(&self) -> String {
        self.format_text(ContentArrangement::Dynamic)
    }

    /// Gives each row one line.
    pub fn to_unwrapped_text(&self) -> String {
        self.format_text(ContentArrangement::Disabled)
    }

    fn format_text(&self, arrangement: ContentArrangement) -> String {
        let mut table = comfy_table::Table::new();
        table
            .load_style(presets::NOTHING.header_separator(LineStyle::none().fill('─')))
            .set_content_arrangement(arrangement)
            .set_header(
                self.header
                    .iter()
                    .map(|name| name.lines().map(replace_control_characters).collect::<Vec<_>>().join("\n")),
            )
            .add_rows(self.rows.iter().map(|row| row.iter().map(|cell| replace_control_characters(cell))));
        for (index, column) in table.column_iter_mut().enumerate() {
            column.set_padding((if index == 0 { 0 } else { 2 }, 0));
            if index >= self.text_column_count {
                column.set_cell_alignment(CellAlignment::Right);
                column.set_constraint(comfy_table::ColumnConstraint::ContentWidth);
            }
        }
        table.trim_fmt() + "\n"
    }
}
