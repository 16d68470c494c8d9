//! Where a weight's rows lie, as portable kernels see them.

use super::{CHUNK, Layout, STRIP};
use crate::arguments::arguments;
use cubecl::prelude::*;
use kukri_formats::description::Home;
use kukri_ops::WeightView;

arguments! {
    /// A size that may need 64 bits, which the portable backends do not have.
    pub struct Wide {
        pub low: u32,
        pub high: u32,
    }
}

impl From<usize> for Wide {
    fn from(size: usize) -> Wide {
        Wide { low: size as u32, high: (size as u64 >> 32) as u32 }
    }
}

arguments! {
    /// A stack of matrices. The strides are those of raw rows, in bytes.
    pub struct Rows {
        pub matrices: u32,
        /// The matrices along the stack's second axis.
        pub inner: u32,
        pub rows: u32,
        pub columns: u32,
        /// The strips of a packed matrix, of whose rows these may be only a run.
        pub all_strips: u32,
        pub offset: Wide,
        pub outer_stride: Wide,
        pub inner_stride: Wide,
        pub row_stride: Wide,
    }
}

impl Rows {
    pub(crate) fn new(view: &WeightView) -> Rows {
        let [outer_stride, inner_stride, row_stride] = view.strides().map(Wide::from);
        Rows {
            matrices: view.matrices() as u32,
            inner: view.lens()[1] as u32,
            rows: view.rows() as u32,
            columns: view.columns() as u32,
            all_strips: (view.rows() as u32).div_ceil(STRIP),
            offset: view.raw_offset().unwrap_or(0).into(),
            outer_stride,
            inner_stride,
            row_stride,
        }
    }
}

#[cube]
impl Wide {
    pub fn get(&self) -> usize {
        self.low as usize + (((self.high as usize) << 16) << 16)
    }
}

/// Bytes of a buffer of words, at any alignment. It has at least one.
#[derive(CubeType)]
pub struct Span {
    pub start: usize,
    pub bytes: u32,
}

#[cube]
impl Rows {
    /// Tiles in a strip.
    pub fn chunks(&self) -> u32 {
        self.columns.div_ceil(CHUNK)
    }

    /// Where a packed tile is stored, in tiles.
    pub fn tile(&self, matrix: u32, row: u32, chunk: u32) -> usize {
        (matrix as usize * self.chunks() as usize + chunk as usize) * self.all_strips as usize + (row / STRIP) as usize
    }

    /// The first byte of a raw row.
    pub fn start(&self, matrix: u32, row: u32) -> usize {
        self.offset.get()
            + (matrix / self.inner) as usize * self.outer_stride.get()
            + (matrix % self.inner) as usize * self.inner_stride.get()
            + row as usize * self.row_stride.get()
    }

    /// The blocks of `count` chunks from `chunk` on, as far as they exist, in the raw row at `start`.
    pub fn blocks(&self, start: usize, chunk: u32, #[comptime] count: u32, #[comptime] layout: Layout) -> Span {
        let description = comptime![layout.description()];
        let before = chunk as usize * comptime![layout.chunk_file_bytes() as usize];
        let blocks = min(self.columns - chunk * CHUNK, comptime![count * CHUNK]) / comptime![description.block_len];
        Span {
            start: start + comptime![description.row_header_bytes as usize] + before,
            bytes: blocks * comptime![description.block_bytes],
        }
    }

    /// The header, or one chunk's blocks, of the raw row at `start`.
    pub fn span(&self, start: usize, chunk: u32, #[comptime] home: Home, #[comptime] layout: Layout) -> Span {
        if comptime![home == Home::RowHeader] {
            Span { start, bytes: comptime![layout.description().row_header_bytes].runtime() }
        } else {
            self.blocks(start, chunk, 1u32, layout)
        }
    }
}

/// Reads a span word by word, touching only the buffer's words that hold some of it.
#[derive(CubeType)]
pub struct Reader {
    first: usize,
    last: u32,
    skipped_bits: u32,
}

#[cube]
impl Span {
    pub fn reader(&self) -> Reader {
        let skipped = (self.start % 4) as u32;
        Reader { first: self.start / 4, last: (skipped + self.bytes - 1) / 4, skipped_bits: 8 * skipped }
    }

    /// As [`Reader::word`], with zeros past the end.
    pub fn padded_word(&self, words: &[u32], index: u32) -> u32 {
        let left = self.bytes - min(4 * index, self.bytes);
        self.reader().word(words, index) & select(left < 4, (1u32 << (left % 4 * 8)) - 1, u32::MAX)
    }
}

#[cube]
impl Reader {
    /// Four bytes from `4 * index` on. Those past the span's end are arbitrary.
    pub fn word(&self, words: &[u32], index: u32) -> u32 {
        let low = words[self.first + min(index, self.last) as usize];
        let high = words[self.first + min(index + 1, self.last) as usize];
        (low >> self.skipped_bits) | ((high << 8) << (24 - self.skipped_bits))
    }
}
