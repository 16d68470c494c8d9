//! Whole weights into the form that a long product takes, at the speed of memory: tiles, or halves.
//!
//! A block has some neighbouring chunks of one strip, so that it reads a raw row in long pieces. Each warp has a tile.

#![allow(clippy::clone_on_copy, reason = "a kernel cannot dereference a struct")]

use super::rows::{Corner, RawMatrix, Stage, TileRows, alignment};
use super::{halves, tiles};
use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::packed::rows::Rows;
use crate::packed::{CHUNK, Layout, Order, STRIP};
use crate::ptx::layer::address_of;
use crate::ptx::{commit_copies, wait_for_copies};
use crate::target::memory::take_turn;
use crate::{Launch, Shape, Target};
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::{LookupOp, WeightView};

pub(super) const WARPS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Conversion {
    pub(super) layout: Layout,
    /// That of raw rows. Without one, the weight is packed.
    pub(super) alignment: Option<u32>,
    /// Without one, the result is packed.
    pub(super) half: Option<DType>,
}

arguments! {
    pub struct Arguments {
        pub rows: Rows,
        pub blocks: u32,
        /// Whether packing raises the reach.
        pub surveys: u32,
    }
}

/// Packs raw `rows` of the buffer at `address`, as [`crate::packed::pack`] does and with its buffers.
///
/// Only if it `surveys` does it raise the two words of [`crate::linear::Gain::packed`].
pub fn pack(rows: &WeightView, address: u64, all_rows: usize, surveys: bool) -> Launch {
    let all_strips = all_rows.div_ceil(STRIP as usize) as u32;
    Conversion::new(rows, address, None).launch(Rows { all_strips, ..Rows::new(rows) }, surveys)
}

/// A look-up of every row as halves, unless they are too few or do not come in whole lines of 16 bytes.
///
/// Buffers: the weight's, which is at `address`, Y, which is at `y`, and [`Layout::codebook`].
pub fn expand(op: &LookupOp, address: u64, y: u64) -> Option<Launch> {
    let has_pairs = op.y.dtype != DType::F32 && Layout::new(op.weight.format()).order() != Order::Interleaved;
    let has_lines = op.y.columns.is_multiple_of(8) && y.is_multiple_of(16);
    (op.ids.is_none() && has_pairs && has_lines && op.weight.rows() >= STRIP as usize)
        .then(|| Conversion::new(&op.weight, address, Some(op.y.dtype)).launch(Rows::new(&op.weight), false))
}

impl Conversion {
    fn new(weight: &WeightView, address: u64, half: Option<DType>) -> Conversion {
        let alignment = weight.raw_offset().map(|_| alignment(weight, address));
        Conversion { layout: Layout::new(weight.format()), alignment, half }
    }

    fn stage(self) -> Stage {
        Stage { layout: self.layout, strips: 1, chunks: WARPS }
    }

    /// Shared memory holds the raw rows, if there are any, and from here on the reaches or the halves.
    pub(super) fn stage_bytes(self) -> u32 {
        self.alignment.map_or(0, |_| self.stage().bytes())
    }

    fn launch(self, rows: Rows, surveys: bool) -> Launch {
        let blocks = rows.matrices * rows.rows.div_ceil(STRIP) * rows.columns.div_ceil(WARPS * CHUNK);
        let shared_bytes = self.stage_bytes() + WARPS * self.half.map_or(tiles::SHARED_BYTES, |_| halves::SHARED_BYTES);
        let arguments = Arguments { rows, blocks, surveys: surveys.into() };
        Launch::new(crate::Kernel::Raw(super::Kernel::Convert(self)), blocks.max(1), shared_bytes, &arguments)
    }

    pub(super) fn shape(self) -> Shape {
        let name = if self.half.is_some() { "kukri_halves" } else { "kukri_tiles" };
        let usual = if self.half.is_some() { 16 } else { 32 };
        // Dense weights, and codes that come from a grid, need more registers.
        let resident = if (1..=8).contains(&self.layout.code_words()) { usual } else { 8 } / WARPS;
        Shape { buffers: 3, ..Shape::new(name, 32 * WARPS, resident) }
    }

    pub(super) fn define(self, b: &mut KernelBuilder) {
        let (from, mut to) = (slice(b), slice(b));
        if self.half.is_some() {
            let (codebook, arguments) = (slice(b), Arguments::declare(b));
            halves::to_halves::expand(&b.scope, &from, &mut to, &codebook, &arguments, self);
        } else {
            let (mut reach, arguments) = (slice(b), Arguments::declare(b));
            tiles::to_tiles::expand(&b.scope, &from, &mut to, &mut reach, &arguments, self);
        }
    }
}

/// A block's tiles.
#[derive(CubeType)]
pub struct Place {
    pub matrix: u32,
    pub corner: Corner,
    /// The warp's own, which may lie past the edge.
    pub chunk: u32,
}

#[cube]
impl Place {
    pub fn new(arguments: &Arguments) -> Place {
        let (strips, runs) = (arguments.rows.rows.div_ceil(STRIP), arguments.rows.chunks().div_ceil(WARPS));
        let (strip, run) = (CUBE_POS_X / runs, CUBE_POS_X % runs);
        let corner = Corner { strip: strip % strips, chunk: run * WARPS };
        Place { matrix: strip / strips, corner, chunk: run * WARPS + UNIT_POS / 32 }
    }

    /// Waits for the previous kernel, and brings the block's raw rows to `shared`.
    pub fn fetch(&self, file: &[u32], rows: &Rows, shared: u32, #[comptime] kernel: Conversion) -> TileRows {
        let (stage, alignment) = comptime![(kernel.stage(), kernel.alignment.unwrap())];
        let address = address_of::<u32>(file) as usize + rows.start(self.matrix, 0u32);
        let matrix = RawMatrix { rows: rows.clone(), address };
        take_turn(Target::Cuda);
        matrix.copy(&self.corner, self.corner.strip + 1, shared, stage);
        commit_copies();
        wait_for_copies(0u32);
        sync_cube();
        TileRows::new(&matrix, &self.corner, shared, 0u32, UNIT_POS / 32, stage, alignment)
    }

    /// Where the warp's tile is stored, in tiles; past the edge, the last of its strip.
    pub fn tile(&self, rows: &Rows) -> usize {
        rows.tile(self.matrix, self.corner.strip * STRIP, min(self.chunk, rows.chunks() - 1))
    }
}
