//! A decoded batch of one column.

use std::ops::Range;

/// The values of one column for a batch of rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ColumnBatch {
    /// One per row, and 0 for a null. It is an integer; the bits of an `f64`; a struct's row in `children`; or
    /// a span, with the offset in the high 32 bits and the length in the low ones. The span of a string, a binary
    /// or a decimal of more than 18 digits is in `text`, and that of a list or map is in `children`.
    pub words: Vec<i64>,
    pub text: Vec<u8>,
    /// A list's items, a map's keys and values, or a struct's fields. May be empty if every row is null.
    pub children: Vec<Self>,
    /// The indices of the null rows, in ascending order.
    pub null_rows: Vec<u32>,
}

impl ColumnBatch {
    /// Removes all rows, and keeps the allocations.
    pub fn clear(&mut self) {
        self.words.clear();
        self.text.clear();
        self.null_rows.clear();
        self.children.iter_mut().for_each(Self::clear);
    }

    /// Appends a null row, whose word is 0.
    #[inline]
    pub fn push_null(&mut self) {
        self.null_rows.push(self.words.len() as u32);
        self.words.push(0);
    }

    /// Appends `row_count` null rows.
    pub(super) fn push_nulls(&mut self, row_count: usize) {
        (0..row_count).for_each(|_| self.push_null());
    }

    /// Appends the unscaled value of a decimal of more than 18 digits.
    #[inline]
    pub fn push_decimal(&mut self, unscaled_value: i128) {
        self.push_text(&unscaled_value.to_le_bytes());
    }

    /// Appends a row with a copy of `text`.
    #[inline]
    pub fn push_text(&mut self, text: &[u8]) {
        self.words.push(Self::pack_span(self.text.len(), text.len()));
        self.text.extend_from_slice(text);
    }

    /// Appends a row whose text `write_text` appends.
    #[inline]
    pub fn push_text_with(&mut self, write_text: impl FnOnce(&mut Vec<u8>)) {
        let offset = self.text.len();
        write_text(&mut self.text);
        self.words.push(Self::pack_span(offset, self.text.len() - offset));
    }

    /// The word of a span in `text` or `children`.
    #[inline]
    pub fn pack_span(offset: usize, length: usize) -> i64 {
        (offset << 32 | length) as i64
    }

    /// The length in bytes of the string that `word` refers to.
    #[inline]
    pub fn unpack_length(word: i64) -> usize {
        word as u32 as usize
    }

    /// The range in `text` or `children` that `word` refers to.
    #[inline]
    pub fn unpack_range(word: i64) -> Range<usize> {
        let offset = (word as u64 >> 32) as usize;
        offset..offset + Self::unpack_length(word)
    }

    /// The unscaled value that `word` refers to, in a column of decimals of more than 18 digits.
    #[inline]
    pub fn get_decimal(&self, word: i64) -> i128 {
        i128::from_le_bytes(self.get_text(word).try_into().expect("a decimal has 16 bytes"))
    }

    /// The word of the row at `row_index`, or `None` for a null.
    #[inline]
    pub fn get_word(&self, row_index: usize) -> Option<i64> {
        let word = self.words[row_index];
        (word != 0 || self.null_rows.binary_search(&(row_index as u32)).is_err()).then_some(word)
    }

    /// The size of the strings and of the nested values.
    pub(super) fn count_variable_bytes(&self) -> usize {
        let count_child_bytes = |child: &Self| 8 * child.words.len() + child.count_variable_bytes();
        self.text.len() + self.children.iter().map(count_child_bytes).sum::<usize>()
    }

    /// The string that `word` refers to. `word` must come from this batch.
    #[inline]
    pub fn get_text(&self, word: i64) -> &[u8] {
        &self.text[Self::unpack_range(word)]
    }

    /// Each row's word, or `None` for a null.
    pub fn iter(&self) -> impl Iterator<Item = Option<i64>> {
        let mut null_rows = self.null_rows.iter().peekable();
        (0..)
            .zip(&self.words)
            .map(move |(row_index, &word)| null_rows.next_if_eq(&&row_index).is_none().then_some(word))
    }
}
