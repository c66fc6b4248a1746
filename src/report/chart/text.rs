//! Text measurement and wrapping.

use super::Color;
use crate::redact::replace_control_characters;

/// The separators at which a title may end, by descending preference.
const CLAUSE_SEPARATORS: [&[&str]; 2] =
    [&[". ", "; ", ": ", ", but ", ", then ", ", and ", " (with "], &[" as ", " for ", " and ", ", "]];

#[derive(Clone, Copy, Debug)]
pub(super) struct Font {
    pub size: u32,
    pub is_bold: bool,
    pub color: Color,
}

impl Font {
    pub const TITLE: Self = Self { size: 16, is_bold: true, color: Color::FOREGROUND };
    pub const HEADING: Self = Self { size: 12, is_bold: true, color: Color::FOREGROUND };
    pub const BODY: Self = Self { size: 12, is_bold: false, color: Color::FOREGROUND };
    pub const CAPTION: Self = Self { size: 12, is_bold: false, color: Color::DARK_GREY };
    pub const SMALL: Self = Self { size: 11, is_bold: false, color: Color::DARK_GREY };

    pub fn line_height(self) -> f64 {
        (f64::from(self.size) * 1.35).round()
    }

    /// The distance from the vertical centre of a digit to its baseline, in pixels.
    pub fn baseline_offset(self) -> f64 {
        f64::from(self.size) * 0.36
    }

    /// The pixel width of `text` in DejaVu Sans, rounded up by character class. Fallback fonts are no wider.
    pub fn measure_width(self, text: &str) -> f64 {
        let em_widths = text.chars().map(|character| match character {
            'i' | 'j' | 'l' | 'I' | 'J' | '\'' => 0.3,
            ' ' | '.' | ',' | ':' | ';' | '/' | '|' => 0.33,
            'f' | 'r' | 't' | '(' | ')' | '[' | ']' | '-' | '!' => 0.41,
            'c' | 's' | 'z' | '_' => 0.55,
            'w' | 'M' | '<' | '>' | '=' | '+' | '#' | '&' | '~' | '^' | '×' => 0.86,
            'm' | 'W' | '%' | '@' => 0.99,
            'A'..='Z' => 0.76,
            ' '..='~' | 'µ' => 0.636,
            _ => 1.0,
        });
        em_widths.sum::<f64>() * f64::from(self.size) * if self.is_bold { 1.14 } else { 1.0 }
    }

    /// Wraps `text` into at most `max_line_count` lines of `width` pixels. Overflow is elided from the middle
    /// of the last line, because long names usually differ at their ends.
    pub fn wrap(self, text: &str, width: f64, max_line_count: usize) -> Vec<String> {
        let text = replace_control_characters(text);
        let mut lines = Vec::new();
        let mut remaining_text = text.trim();
        while !remaining_text.is_empty() {
            let fitting_bytes = self
                .count_fitting_bytes(remaining_text.chars(), width)
                .max(remaining_text.chars().next().map_or(0, char::len_utf8));
            if fitting_bytes == remaining_text.len() {
                lines.push(remaining_text.to_owned());
                break;
            }
            if lines.len() + 1 >= max_line_count {
                let half_width = (width - self.measure_width("…")) / 2.0;
                let (head_bytes, tail_bytes) = (
                    self.count_fitting_bytes(remaining_text.chars(), half_width),
                    self.count_fitting_bytes(remaining_text.chars().rev(), half_width),
                );
                lines.push(format!(
                    "{}…{}",
                    &remaining_text[..head_bytes],
                    &remaining_text[remaining_text.len() - tail_bytes..]
                ));
                break;
            }
            let line = &remaining_text[..fitting_bytes];
            // Do not break between a number and its unit, or before the settings in "(with a=1)".
            let is_break = |&index: &usize| {
                let word = remaining_text[index + 1..].split([' ', ',', ':', ';', ')']).next().unwrap_or("");
                !(word.ends_with("iB")
                    || matches!(word, "B" | "ms" | "s" | "min")
                    || remaining_text[..index].ends_with("(with"))
            };
            let space_indices = remaining_text
                .match_indices(' ')
                .map(|(index, _)| index)
                .take_while(|&index| index <= fitting_bytes);
            let space_index = space_indices.filter(is_break).last();
            let end = space_index
                .or_else(|| line.rfind(['.', '-', '_']).map(|index| index + 1))
                .unwrap_or(fitting_bytes);
            lines.push(remaining_text[..end].to_owned());
            remaining_text = remaining_text[end..].trim_start();
        }
        lines
    }

    /// Wraps the leading clauses of `text` that fit in `max_line_count` lines, and returns the remaining text too.
    pub fn wrap_clauses(self, text: &str, width: f64, max_line_count: usize) -> (Vec<String>, String) {
        let text = replace_control_characters(text);
        let text = text.trim();
        let lines = self.wrap(text, width, max_line_count + 1);
        if lines.len() <= max_line_count {
            return (lines, String::new());
        }
        let overflow =
            lines[..max_line_count].iter().fold(text, |rest, line| rest[line.len()..].trim_start());
        let max_end = text.len() - overflow.len();
        let find_clause_end = |separators: &[&str]| {
            let matches = separators.iter().flat_map(|separator| text.match_indices(separator));
            matches.map(|(index, _)| index).filter(|index| (max_end / 4..max_end).contains(index)).max()
        };
        let end = CLAUSE_SEPARATORS.into_iter().find_map(find_clause_end).unwrap_or(max_end);
        let remaining_text = text[end..].trim_start_matches(['.', ';', ':', ',', ' ']);
        (self.wrap(&text[..end], width, max_line_count), remaining_text.to_owned())
    }

    /// The UTF-8 length of the longest prefix of `characters` that fits in `width`.
    fn count_fitting_bytes(self, characters: impl Iterator<Item = char>, width: f64) -> usize {
        let mut used_width = 0.0;
        let fits_width = |character: &char| {
            used_width += self.measure_width(character.encode_utf8(&mut [0; 4]));
            // The epsilon absorbs rounding error when `width` was measured from the same text.
            used_width <= width + 1e-6
        };
        characters.take_while(fits_width).map(char::len_utf8).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wraps_at_spaces_then_punctuation_then_elides() {
        let wrap = |text, lines| Font::BODY.wrap(text, 100.0, lines);
        assert_eq!(wrap("disk spill falls to nothing", 3), ["disk spill falls", "to nothing"]);
        assert_eq!(wrap("spark.memory.fraction", 3), ["spark.memory.", "fraction"]);
        assert_eq!(wrap("0123456789-0123456789-b", 1), ["01234…6789-b"]);
        assert!(wrap(&"日本語".repeat(50), 2).iter().all(|line| Font::BODY.measure_width(line) <= 100.0));
    }
}
