//! An in-memory record buffer that sorts addresses instead of moving records.
//!
//! Each record's address and a word of its key are packed into one `u64`, and those are radix sorted.
//! Records with equal words are sorted recursively by the key's next word.

use std::cmp::Ordering;

use super::record_pages::RecordPages;
use super::{key_value, radix};
use crate::row::{NextWord, RowOrder, UnsafeRow, WordPosition};

const PREFETCH_DISTANCE: usize = 24;
/// Below this run length, or beyond this recursion depth, a comparison sort on full keys is faster.
const MIN_RADIX_RUN_LENGTH: usize = 24;
const MAX_RADIX_DEPTH: u32 = 24;

/// The order of records whose key is in a row at byte offset `row_start`.
#[derive(Clone, Debug)]
pub struct RecordOrder {
    /// The order of the rows that the records contain.
    pub order: RowOrder,
    /// 0 if a record is a row, and the size of the key's length if it is a key-value record.
    pub row_start: usize,
}

impl RecordOrder {
    /// Returns the row of `record` that contains the sort key.
    #[inline]
    pub fn get_row<'a>(&self, record: &'a [u8]) -> UnsafeRow<'a> {
        UnsafeRow(if self.row_start == 0 { record } else { key_value::split_record(record).0 })
    }

    /// Returns the most significant radix sort word of the key of `record`.
    #[inline(always)]
    pub fn compute_first_word(&self, record: &[u8]) -> u64 {
        self.order.compute_sort_word(self.get_row(record), WordPosition::default())
    }

    /// Compares two records by their full keys.
    #[inline]
    pub fn compare(&self, left: &[u8], right: &[u8]) -> Ordering {
        self.order.compare(self.get_row(left), self.get_row(right))
    }

    /// Whether first words in `min_word..=max_word` fully determine the order.
    fn is_prefix_decisive(&self, min_word: u64, max_word: u64) -> bool {
        let is_last_word = |word| self.order.next_word(WordPosition::default(), word) == NextWord::None;
        matches!(&self.order, RowOrder::RowKey(key) if matches!(&key.0[..], [field] if field.data_type.is_fixed_width()))
            && is_last_word(min_word)
            && is_last_word(max_word)
    }
}

/// Records and their sort entries, like Spark's `UnsafeInMemorySorter`.
#[derive(Default)]
pub struct SortBuffer {
    pub(super) pages: RecordPages,
    /// Addresses; after a sort, with key bits above `address_mask`.
    entries: Vec<u64>,
    /// Each record's first sort word. Reused as scratch space during a sort.
    words: Vec<u64>,
    address_mask: u64,
    read_index: usize,
}

impl SortBuffer {
    /// Copies `record` into the buffer and returns its address.
    #[inline(always)]
    pub fn push(&mut self, record: &[u8], first_word: u64) -> u64 {
        let address = self.pages.push(record);
        self.entries.push(address);
        self.words.push(first_word);
        self.address_mask = u64::MAX;
        address
    }

    /// The number of records that [`Self::next_record`] has not returned yet.
    pub fn unread_count(&self) -> usize {
        self.entries.len() - self.read_index
    }

    /// Removes all records and retains the allocations.
    pub fn clear(&mut self) {
        self.pages.clear();
        self.entries.clear();
        self.words.clear();
        self.read_index = 0;
    }

    /// Sorts stably by `order`. Returns true if the first words alone determined the order.
    pub fn sort(&mut self, order: &RecordOrder) -> bool {
        let mut sorter = RadixSorter {
            pages: &self.pages,
            order,
            address_bits: self.pages.address_bits(),
            is_prefix_decisive: true,
        };
        self.address_mask = sorter.address_mask();
        sorter.sort_by_words(&mut self.entries, &mut self.words, WordPosition::default(), 0);
        sorter.is_prefix_decisive
    }

    /// Sorts by the pushed words, which must fit in a `u64` beside an address, and calls `visit` with each
    /// word and its record in that order.
    pub fn for_each_by_word<E>(
        &mut self,
        mut visit: impl FnMut(u64, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let address_bits = self.pages.address_bits();
        let max_word = self.words.iter().copied().max().unwrap_or(0);
        self.entries.iter_mut().zip(&self.words).for_each(|(entry, word)| *entry |= word << address_bits);
        radix::sort_words(&mut self.entries, &mut self.words, address_bits, max_word.bit_width());
        self.address_mask = (1 << address_bits) - 1;
        (0..self.entries.len())
            .try_for_each(|index| visit(self.entries[index] >> address_bits, self.get_record(index)))
    }

    /// The next unread record: in sorted order after a sort, else in the order of insertion.
    #[inline(always)]
    pub fn next_record(&mut self) -> Option<&[u8]> {
        let index = self.read_index;
        (index < self.entries.len()).then(|| {
            self.read_index += 1;
            self.get_record(index)
        })
    }

    /// Removes the last `record_count` unread records, calling `visit` with each in order.
    pub fn drain_tail<E>(
        &mut self,
        record_count: usize,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.entries.len() - record_count;
        (start..self.entries.len()).try_for_each(|index| visit(self.get_record(index)))?;
        self.entries.truncate(start);
        Ok(())
    }

    #[inline(always)]
    fn get_record(&self, index: usize) -> &[u8] {
        if let Some(lookahead) = self.entries.get(index + PREFETCH_DISTANCE) {
            self.pages.prefetch(lookahead & self.address_mask);
        }
        self.pages.get(self.entries[index] & self.address_mask)
    }
}

/// Maps sort words to small offsets with the same order. Nulls have the word 0 or `u64::MAX`, so these two are
/// moved next to the other words: otherwise one null would make the sort process all 64 bits.
struct WordRange {
    min_word: u64,
    max_word: u64,
    /// The words that stand for `min_word` and `max_word`.
    lower_bound: u64,
    upper_bound: u64,
}

impl WordRange {
    fn new(words: &[u64]) -> Self {
        let (min_word, max_word) = words
            .iter()
            .fold((u64::MAX, 0), |(min_word, max_word), &word| (min_word.min(word), max_word.max(word)));
        let (mut lower_bound, mut upper_bound) = (min_word, max_word);
        if max_word == u64::MAX {
            upper_bound = words.iter().fold(min_word, |bound, word| bound.max(word.wrapping_add(1)));
        }
        if min_word == 0 {
            let smallest_word = words
                .iter()
                .fold(upper_bound, |bound, &word| if word == 0 { bound } else { bound.min(word) });
            lower_bound = smallest_word.saturating_sub(1);
        }
        Self { min_word, max_word, lower_bound, upper_bound }
    }

    #[inline]
    fn to_offset(&self, word: u64) -> u64 {
        word.max(self.lower_bound).min(self.upper_bound) - self.lower_bound
    }

    #[inline]
    fn to_word(&self, offset: u64) -> u64 {
        match self.lower_bound + offset {
            word if word == self.lower_bound => self.min_word,
            word if word == self.upper_bound => self.max_word,
            word => word,
        }
    }
}

struct RadixSorter<'a> {
    pages: &'a RecordPages,
    order: &'a RecordOrder,
    address_bits: u32,
    is_prefix_decisive: bool,
}

impl RadixSorter<'_> {
    fn address_mask(&self) -> u64 {
        (1 << self.address_bits) - 1
    }

    fn get_record(&self, entry: u64) -> &[u8] {
        self.pages.get(entry & self.address_mask())
    }

    /// Sorts `entries` recursively. `words` contains each entry's sort word at `position`.
    fn sort_by_words(&mut self, entries: &mut [u64], words: &mut [u64], position: WordPosition, depth: u32) {
        if entries.is_empty() {
            return;
        }
        let range = WordRange::new(words);
        let range_bits = range.to_offset(range.max_word).bit_width();
        // Low bits that do not fit beside the address are sorted at the next recursion level.
        let address_bits = self.address_bits;
        let mask = self.address_mask();
        let dropped_bits = (range_bits + address_bits).saturating_sub(u64::BITS);
        for (entry, word) in entries.iter_mut().zip(&*words) {
            *entry = range.to_offset(*word) >> dropped_bits << address_bits | *entry & mask;
        }
        radix::sort_words(entries, words, address_bits, range_bits - dropped_bits);

        let is_prefix_decisive = self.order.is_prefix_decisive(range.min_word, range.max_word);
        self.is_prefix_decisive &= is_prefix_decisive;
        if is_prefix_decisive && dropped_bits == 0 {
            return;
        }
        for tied_entries in entries.chunk_by_mut(|left, right| left >> address_bits == right >> address_bits)
        {
            let next_word = match (tied_entries.len(), dropped_bits) {
                (1, _) => NextWord::None,
                (_, 0) => {
                    self.order.order.next_word(position, range.to_word(tied_entries[0] >> address_bits))
                }
                _ => NextWord::Position(position),
            };
            match next_word {
                NextWord::None => {}
                NextWord::Position(next_word)
                    if tied_entries.len() >= MIN_RADIX_RUN_LENGTH && depth < MAX_RADIX_DEPTH =>
                {
                    let words = &mut words[..tied_entries.len()];
                    self.gather_words(tied_entries, words, next_word);
                    self.sort_by_words(tied_entries, words, next_word, depth + 1);
                }
                NextWord::Position(_) | NextWord::Compare => {
                    tied_entries
                        .iter()
                        .take(PREFETCH_DISTANCE)
                        .for_each(|entry| self.pages.prefetch(entry & mask));
                    tied_entries.sort_by(|&left, &right| {
                        self.order.compare(self.get_record(left), self.get_record(right))
                    });
                }
            }
        }
    }

    fn gather_words(&self, entries: &[u64], words: &mut [u64], position: WordPosition) {
        for (index, word) in words.iter_mut().enumerate() {
            if let Some(lookahead) = entries.get(index + PREFETCH_DISTANCE) {
                self.pages.prefetch(lookahead & self.address_mask());
            }
            *word = self
                .order
                .order
                .compute_sort_word(self.order.get_row(self.get_record(entries[index])), position);
        }
    }
}
