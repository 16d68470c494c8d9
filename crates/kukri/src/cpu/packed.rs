//! Weights in panels of interleaved rows, and their way back to the file's bytes.

use super::ahead::Stretch;
use super::kernels::Kernels;
use super::layout::{CHUNK, Layout};
use super::memory::zeroed;
use super::pages::Pages;
use super::permutation::Permutation;
use super::pool::Turn;
use super::refine::{self, Verdict};
use super::scratch::Vectors;
use super::simd::{MAX_LANES, RUN_WORDS, Run, Simd};
use super::weights::Weights;
use crate::Result;
use bytemuck::cast_slice_mut;
use kukri_ops::WeightView;
use std::{ops::Range, sync::Arc};

/// A stack of matrices, each in whole panels.
pub struct Packed {
    pub kernels: &'static Kernels,
    pub view: WeightView,
    pub words: Pages,
    /// See [`crate::Matrix::order`].
    pub order: Option<Box<[u32]>>,
    /// See [`refine::verdicts`].
    pub verdicts: Vec<Verdict>,
    /// The weights of the product that last came after one with these.
    pub successor: Arc<Stretch>,
}

impl Packed {
    /// Packs raw weights.
    pub fn new(raw: &Weights, order: Option<&[u32]>, turn: &Turn) -> Result<Packed> {
        let (view, panel_words) = (WeightView::packed(raw.view.format(), &raw.view.shape())?, raw.panel_words());
        let mut words = Pages::zeroed((view.matrices() * raw.panel_count()).saturating_mul(panel_words))?;

        // Threads that fault in one huge page together would wait for each other.
        let task_panels = Pages::HUGE_PAGE_WORDS.div_ceil(panel_words);
        turn.for_each_of(words.chunks_mut(task_panels * panel_words).enumerate(), |(task, panels)| {
            let mut file = file_words(raw.kernels);
            for (index, panel) in (task * task_panels..).zip(panels.chunks_mut(panel_words)) {
                raw.pack_into(raw.matrix(index / raw.panel_count()), index % raw.panel_count(), &mut file, panel);
            }
        });
        let (kernels, order) = (raw.kernels, order.map(Box::from));
        let packed = Packed { kernels, view, words, order, verdicts: Vec::new(), successor: Arc::default() };
        Ok(Packed { verdicts: refine::verdicts(&Weights::packed(&packed), turn)?, ..packed })
    }

    pub fn unpack(&self, turn: &Turn) -> Result<Vec<u8>> {
        let (&Kernels { ref layout, lanes, .. }, row_bytes) = (self.kernels, self.view.row_bytes());
        let panel_words = layout.panel_words(self.view.columns());
        let mut bytes = zeroed(self.view.row_count() * row_bytes)?;
        let matrices = bytes.chunks_mut(self.view.rows().max(1) * row_bytes);
        let targets = matrices.flat_map(|matrix| matrix.chunks_mut(lanes * row_bytes));
        turn.for_each_of(targets.zip(self.words.chunks(panel_words * lanes)), |(rows, panel)| {
            let mut file = file_words(self.kernels);
            for (permutation, bytes, words) in pieces(layout, row_bytes, panel_words) {
                permutation.unpack(lanes, &panel[words.start * lanes..words.end * lanes], &mut file);
                for (lane, row) in rows.chunks_exact_mut(row_bytes).enumerate() {
                    let lane_bytes = file[lane..].iter().step_by(lanes).flat_map(|word| word.to_le_bytes());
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
pub fn file_words(Kernels { layout, lanes, .. }: &Kernels) -> Vectors<u32> {
    Vectors::zeroed(
        layout.pair.file_bytes.max(layout.header.file_bytes).div_ceil(4).next_multiple_of(RUN_WORDS) * lanes,
    )
}

/// Fills `panel` from a row for each lane, all of one length, by way of [`file_words`].
#[inline(always)]
pub fn pack_panel<S: Simd>(simd: S, layout: &Layout, rows: &[&[u8]], file: &mut [u32], panel: &mut [u32]) {
    const RUN: usize = size_of::<Run>();
    let (rows, file, panel) = (&rows[..S::LANES], cast_slice_mut(file), cast_slice_mut::<_, S::Ints>(panel));
    let row_bytes = rows[0].len();
    assert!(rows.iter().all(|row| row.len() == row_bytes));
    for (permutation, bytes, words) in pieces(layout, row_bytes, panel.len()) {
        // The last run may take in some of the next piece, which the permutation ignores.
        let (squares, count) = (file.as_chunks_mut::<RUN_WORDS>().0, bytes.len().div_ceil(RUN));
        for (start, words) in (bytes.start..).step_by(RUN).zip(&mut squares[..count]) {
            if start + RUN <= row_bytes {
                // SAFETY: every row has those bytes.
                *words = simd.transpose(|lane| unsafe { &*rows[lane].as_ptr().add(start).cast() });
            } else {
                let mut ends = [[0; RUN]; MAX_LANES];
                ends.iter_mut()
                    .zip(rows)
                    .for_each(|(end, row)| end[..row_bytes - start].copy_from_slice(&row[start..]));
                *words = simd.transpose(|lane| &ends[lane]);
            }
        }
        // A dense row may end inside a chunk, whose other weights must be zeros.
        squares[count..].iter_mut().take(CHUNK / RUN_WORDS).for_each(|words| *words = [simd.splat_int(0); RUN_WORDS]);
        permutation.pack(simd, file, &mut panel[words]);
    }
}
