//! The layout of weights on a GPU, and the portable kernels that write, invert and decode it.

pub(crate) mod decode;
pub(crate) mod dequantize;
pub(crate) mod exact;
pub(crate) mod grid;
mod header;
mod layout;
pub(crate) mod permute;
mod sources;

pub(crate) use header::{Field, Stream};
pub(crate) use layout::QUARTER;
pub use layout::{CHUNK, Layout, Order, STRIP};

use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::{Launch, Shape, Target};
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Pack(Layout),
    Unpack(Layout),
    Dequantize(Layout),
}

impl Kernel {
    pub(crate) fn shape(&self) -> Shape {
        let name = match self {
            Kernel::Pack(_) => "kukri_pack",
            Kernel::Unpack(_) => "kukri_unpack",
            Kernel::Dequantize(_) => "kukri_dequantize",
        };
        Shape { buffers: 3, ..Shape::new(name, THREADS, 1) }
    }

    pub(crate) fn define(&self, b: &mut KernelBuilder, target: Target) {
        match *self {
            Kernel::Pack(layout) | Kernel::Unpack(layout) => {
                let (from, table, mut to, extent) = (slice(b), slice(b), slice(b), Extent::declare(b));
                let expand =
                    if matches!(self, Kernel::Pack(_)) { permute::pack::expand } else { permute::unpack::expand };
                expand(&b.scope, &from, &table, &mut to, &extent, layout);
            }
            Kernel::Dequantize(layout) => {
                let (tiles, codebook, mut values, extent) = (slice(b), slice(b), slice(b), Extent::declare(b));
                dequantize::dequantize::expand(&b.scope, &tiles, &codebook, &mut values, &extent, layout, target);
            }
        }
    }
}

arguments! {
    /// A matrix's size, for the kernels that go through it tile by tile.
    pub struct Extent {
        pub rows: u32,
        pub columns: u32,
        pub row_bytes: u32,
        /// Of the whole matrix, where `rows` is only a batch of it.
        pub all_strips: u32,
    }
}

/// Threads in a block of these kernels: one for each lane and quarter of a tile.
pub(crate) const THREADS: u32 = 128;

/// The portable backends allow no more blocks along an axis, so blocks loop over their work.
const MAX_BLOCKS: usize = 65535;

/// A `batch` is that many of a matrix's rows, from the start of a strip; the tiles then start at that strip's first.
impl Layout {
    /// Buffers: the rows as a file holds them, [`Layout::pack_table`], the tiles.
    pub fn pack(self, rows: usize, columns: usize, batch: usize) -> Launch {
        self.launch(Kernel::Pack(self), rows, columns, batch)
    }

    /// Buffers: the tiles, [`Layout::unpack_table`], the rows rounded up to whole words.
    pub fn unpack(self, rows: usize, columns: usize, batch: usize) -> Launch {
        self.launch(Kernel::Unpack(self), rows, columns, batch)
    }

    /// Buffers: the tiles, [`Layout::codebook`], the f32 values.
    pub fn dequantize(self, rows: usize, columns: usize) -> Launch {
        self.launch(Kernel::Dequantize(self), rows, columns, rows)
    }

    fn launch(self, kernel: Kernel, rows: usize, columns: usize, batch: usize) -> Launch {
        let row_bytes = self.format.row_bytes(columns).expect("a matrix's columns suit its format");
        let all_strips = (rows as u32).div_ceil(STRIP);
        let extent = Extent { rows: batch as u32, columns: columns as u32, row_bytes: row_bytes as u32, all_strips };
        let tiles = self.packed_bytes(batch, columns) / self.tile_bytes() as usize;
        Launch::new(crate::Kernel::Packed(kernel), tiles.clamp(1, MAX_BLOCKS) as u32, 0, &extent)
    }
}

#[cube]
impl Extent {
    /// Tiles in a strip.
    pub(crate) fn chunks(&self) -> usize {
        self.columns.div_ceil(CHUNK) as usize
    }

    /// Where a tile is stored.
    pub(crate) fn tile(&self, row: u32, chunk: u32) -> usize {
        chunk as usize * self.all_strips as usize + (row / STRIP) as usize
    }

    pub(crate) fn tiles(&self) -> usize {
        self.rows.div_ceil(STRIP) as usize * self.chunks()
    }
}
