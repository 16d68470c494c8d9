//! A weight in panels of interleaved rows, and its way back to the file's bytes.

use super::layout::{Layout, Permutation};
use super::memory::{Pages, zeroed};
use super::pool::Turn;
use super::simd::{LANES, Simd, Word, vectorized};
use crate::{Matrix, Result};
use std::ops::Range;

pub struct Packed {
    pub layout: Layout,
    pub rows: usize,
    pub columns: usize,
    row_bytes: usize,
    panel_words: usize,
    words: Pages,
}

/// [`LANES`] rows of a weight. The last panel is padded with rows whose results are dropped.
#[derive(Clone, Copy)]
pub struct Panel<'a> {
    pub layout: &'a Layout,
    pub header: &'a [Word],
    pub spans: &'a [Word],
}

/// A header or a span: its permutation, its bytes in a row of the file and its words in a panel.
type Piece<'a> = (&'a Permutation, Range<usize>, Range<usize>);

impl Packed {
    pub fn new<S: Simd>(simd: S, matrix: &Matrix, turn: &Turn) -> Result<Packed> {
        let layout = Layout::new(&matrix.format().description());
        let (rows, columns, row_bytes) = (matrix.rows(), matrix.columns(), matrix.row_bytes());
        let panel_words = layout.panel_words(columns);
        let mut words = Pages::zeroed(rows.div_ceil(LANES) * panel_words)?;

        // Threads that fault in one huge page together would wait for each other.
        let panels_per_task = Pages::HUGE_PAGE_WORDS.div_ceil(panel_words);
        let sources = matrix.bytes().chunks(panels_per_task * LANES * row_bytes);
        turn.for_each_of(sources.zip(words.chunks_mut(panels_per_task * panel_words)), |(rows, panels)| {
            let mut file = file_words(&layout);
            for (rows, panel) in rows.chunks(LANES * row_bytes).zip(panels.chunks_mut(panel_words)) {
                for (permutation, bytes, words) in pieces(&layout, row_bytes, panel_words) {
                    file.fill([0; LANES]);
                    for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                        interleave(&row[bytes.clone()], lane, &mut file);
                    }
                    let (file, packed) = (&file[..], &mut panel[words]);
                    vectorized!(simd, permutation.pack(file, packed));
                }
            }
        });
        Ok(Packed { layout, rows, columns, row_bytes, panel_words, words })
    }

    pub fn unpack(&self, turn: &Turn) -> Result<Vec<u8>> {
        let mut bytes = zeroed(self.rows * self.row_bytes)?;
        let panels = self.words.chunks(self.panel_words);
        turn.for_each_of(bytes.chunks_mut(LANES * self.row_bytes).zip(panels), |(rows, panel)| {
            let mut file = file_words(&self.layout);
            for (permutation, bytes, words) in pieces(&self.layout, self.row_bytes, self.panel_words) {
                permutation.unpack(&panel[words], &mut file);
                for (lane, row) in rows.chunks_exact_mut(self.row_bytes).enumerate() {
                    let lane_bytes = file.iter().flat_map(|word| word[lane].to_le_bytes());
                    row[bytes.clone()].iter_mut().zip(lane_bytes).for_each(|(byte, value)| *byte = value);
                }
            }
        });
        Ok(bytes)
    }

    pub fn panel_count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub fn panel(&self, index: usize) -> Panel<'_> {
        let words = &self.words[index * self.panel_words..][..self.panel_words];
        let (header, spans) = words.split_at(self.layout.header.packed_words());
        Panel { layout: &self.layout, header, spans }
    }
}

fn pieces(layout: &Layout, row_bytes: usize, panel_words: usize) -> impl Iterator<Item = Piece<'_>> {
    let Layout { header, span, .. } = layout;
    let runs = |start, len, end: usize| (start..end).step_by(len).map(move |first| first..end.min(first + len));
    let bytes = runs(header.file_bytes, span.file_bytes, row_bytes);
    let words = runs(header.packed_words(), span.packed_words(), panel_words);
    let spans = bytes.zip(words).map(move |(bytes, words)| (span, bytes, words));
    std::iter::once((header, 0..header.file_bytes, 0..header.packed_words())).chain(spans)
}

/// Room for any piece of a panel's rows, as the file has it.
fn file_words(layout: &Layout) -> Vec<Word> {
    vec![[0; LANES]; layout.span.file_bytes.max(layout.header.file_bytes).div_ceil(4)]
}

fn interleave(bytes: &[u8], lane: usize, words: &mut [Word]) {
    let (whole, rest) = bytes.as_chunks();
    words.iter_mut().zip(whole).for_each(|(word, bytes)| word[lane] = u32::from_le_bytes(*bytes));
    if !rest.is_empty() {
        words[whole.len()][lane] = rest.iter().rev().fold(0, |high, &byte| high << 8 | u32::from(byte));
    }
}
