//! Weights in panels of interleaved rows, and their way back to the file's bytes.

use super::kernels::Kernels;
use super::layout::{CHUNK, Layout};
use super::memory::{Pages, zeroed};
use super::permutation::Permutation;
use super::pool::Turn;
use super::refine;
use super::simd::{LANES, Run, Simd, Word};
use super::weights::Weights;
use crate::Result;
use kukri_ops::WeightView;
use std::{array::from_fn, ops::Range, sync::Arc};

/// A stack of matrices, each in whole panels.
pub struct Packed {
    pub kernels: Arc<Kernels>,
    pub view: WeightView,
    pub words: Pages,
    /// See [`crate::Matrix::order`].
    pub order: Option<Box<[u32]>>,
    /// For each matrix, whether some tokens need more than int8.
    pub anisotropic: Vec<bool>,
}

impl Packed {
    /// Packs raw weights.
    pub fn new(raw: &Weights, order: Option<&[u32]>, turn: &Turn) -> Result<Packed> {
        let (view, panel_words) = (WeightView::packed(raw.view.format(), &raw.view.shape())?, raw.panel_words());
        let mut words = Pages::zeroed((view.matrices() * raw.panel_count()).saturating_mul(panel_words))?;

        // Threads that fault in one huge page together would wait for each other.
        let task_panels = Pages::HUGE_PAGE_WORDS.div_ceil(panel_words);
        turn.for_each_of(words.chunks_mut(task_panels * panel_words).enumerate(), |(task, panels)| {
            let mut file = file_words(&raw.kernels.layout);
            for (index, panel) in (task * task_panels..).zip(panels.chunks_mut(panel_words)) {
                raw.pack_into(raw.matrix(index / raw.panel_count()), index % raw.panel_count(), &mut file, panel);
            }
        });
        let (kernels, order) = (raw.kernels.clone(), order.map(Box::from));
        let packed = Packed { kernels, view, words, order, anisotropic: Vec::new() };
        Ok(Packed { anisotropic: refine::anisotropy(&Weights::packed(&packed), turn)?, ..packed })
    }

    pub fn unpack(&self, turn: &Turn) -> Result<Vec<u8>> {
        let (layout, row_bytes) = (&self.kernels.layout, self.view.row_bytes());
        let panel_words = layout.panel_words(self.view.columns());
        let mut bytes = zeroed(self.view.row_count() * row_bytes)?;
        let matrices = bytes.chunks_mut(self.view.rows().max(1) * row_bytes);
        let targets = matrices.flat_map(|matrix| matrix.chunks_mut(LANES * row_bytes));
        turn.for_each_of(targets.zip(self.words.chunks(panel_words)), |(rows, panel)| {
            let mut file = file_words(layout);
            for (permutation, bytes, words) in pieces(layout, row_bytes, panel_words) {
                permutation.unpack(&panel[words], &mut file);
                for (lane, row) in rows.chunks_exact_mut(row_bytes).enumerate() {
                    let lane_bytes = file.iter().flat_map(|word| word[lane].to_le_bytes());
                    row[bytes.clone()].iter_mut().zip(lane_bytes).for_each(|(byte, value)| *byte = value);
                }
            }
        });
        Ok(bytes)
    }
}

/// A header or a pair: its permutation, its bytes in a row of the file and its words in a panel.
type Piece<'a> = (&'a Permutation, Range<usize>, Range<usize>);

#[inline(always)]
fn pieces(layout: &Layout, row_bytes: usize, panel_words: usize) -> impl Iterator<Item = Piece<'_>> {
    let Layout { header, pair, .. } = layout;
    let runs = |start, len, end: usize| (start..end).step_by(len).map(move |first| first..end.min(first + len));
    let bytes = runs(header.file_bytes, pair.file_bytes, row_bytes);
    let words = runs(header.packed_words(), pair.packed_words(), panel_words);
    let pairs = bytes.zip(words).map(move |(bytes, words)| (pair, bytes, words));
    std::iter::once((header, 0..header.file_bytes, 0..header.packed_words())).chain(pairs)
}

/// Room for any piece of a panel's rows, as the file has it.
pub fn file_words(layout: &Layout) -> Vec<Word> {
    vec![[0; LANES]; layout.pair.file_bytes.max(layout.header.file_bytes).div_ceil(4).next_multiple_of(LANES)]
}

/// Fills `panel` from rows of one length, by way of [`file_words`].
#[inline(always)]
pub fn pack_panel<S: Simd>(simd: S, layout: &Layout, rows: [&[u8]; LANES], file: &mut [Word], panel: &mut [Word]) {
    const RUN: usize = size_of::<Run>();
    for (permutation, bytes, words) in pieces(layout, rows[0].len(), panel.len()) {
        let (squares, whole, rest) = (file.as_chunks_mut::<LANES>().0, bytes.len() / RUN, bytes.len() % RUN);
        let runs: [&[Run]; LANES] = from_fn(|lane| &rows[lane][bytes.start..].as_chunks().0[..whole]);
        for (index, words) in squares[..whole].iter_mut().enumerate() {
            *words = simd.transpose(from_fn(|lane| &runs[lane][index]));
        }
        // A dense row may end inside a chunk, whose other weights must be zeros.
        squares[whole..].iter_mut().take(CHUNK / LANES).for_each(|words| *words = [[0; LANES]; LANES]);
        if rest > 0 {
            let mut square = [[0; RUN]; LANES];
            for (run, row) in square.iter_mut().zip(rows) {
                run[..rest].copy_from_slice(&row[bytes.end - rest..bytes.end]);
            }
            squares[whole] = simd.transpose(square.each_ref());
        }
        permutation.pack(simd, file, &mut panel[words]);
    }
}
