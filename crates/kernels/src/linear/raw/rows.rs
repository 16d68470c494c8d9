//! Raw rows on their way through shared memory, from which a quad gathers its words of a tile.
//!
//! A copy moves an aligned granule, so a row keeps its misalignment in the stage, and its readers allow for that.
//! What lies past the end of a row arrives as zeros.

use crate::Target;
use crate::packed::gather::{Share, assemble, of_lane};
use crate::packed::rows::{Rows, Span};
use crate::packed::{Layout, STRIP};
use crate::ptx::lane_index;
use crate::ptx::unaligned::{GRANULE_BYTES, copy_granule, load_settled, settled};
use cubecl::prelude::*;
use kukri_formats::description::Home;
use kukri_ops::WeightView;

/// The tiles that a block holds at a time, one for each of its warps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stage {
    pub layout: Layout,
    pub strips: u32,
    pub chunks: u32,
}

impl Stage {
    /// Of a row at its worst alignment. An odd count puts eight rows in different banks.
    fn row_granules(self) -> u32 {
        (self.chunks * self.layout.chunk_file_bytes() + GRANULE_BYTES - 1).div_ceil(GRANULE_BYTES) | 1
    }

    pub fn bytes(self) -> u32 {
        self.strips * STRIP * self.row_granules() * GRANULE_BYTES
    }

    /// The threads that copy one row.
    pub fn copiers(self) -> u32 {
        32 * self.chunks / STRIP
    }
}

/// The widest load, of up to a word, that every chunk of every row is aligned for, in the buffer at `address`.
pub fn alignment(blocks: &WeightView, address: u64) -> u32 {
    let layout = Layout::new(blocks.format());
    let moving = blocks.lens().into_iter().zip(blocks.strides()).filter(|&(len, _)| len > 1);
    let first = address as usize + blocks.byte_span().start;
    let in_rows = layout.description().row_header_bytes | layout.chunk_file_bytes();
    1 << moving.fold(first as u32 | in_rows | 4, |bits, (_, stride)| bits | stride as u32).trailing_zeros()
}

/// One matrix of a stack, in global memory.
#[derive(CubeType)]
pub struct RawMatrix {
    pub rows: Rows,
    pub address: usize,
}

/// The first tile of a stage.
#[derive(CubeType)]
pub struct Corner {
    pub strip: u32,
    pub chunk: u32,
}

#[cube]
impl RawMatrix {
    /// The address of a row; past the matrix's edge, of its last.
    fn row(&self, row: u32) -> usize {
        self.address + min(row, self.rows.rows - 1) as usize * self.rows.row_stride.get()
    }

    /// A row's blocks in the stage that begins with `chunk`.
    pub fn blocks(&self, row: u32, chunk: u32, #[comptime] stage: Stage) -> Span {
        self.rows.blocks(self.row(row), chunk, comptime![stage.chunks], comptime![stage.layout])
    }

    /// The whole block starts to fill the stage at `start`, with the strips before `end_strip`.
    pub fn copy(&self, corner: &Corner, end_strip: u32, start: u32, #[comptime] stage: Stage) {
        let (threads, granules) = comptime![(stage.copiers(), stage.row_granules())];
        let (row, own) = (UNIT_POS / threads, UNIT_POS % threads * GRANULE_BYTES);
        if corner.strip + row / STRIP < end_strip {
            let span = self.blocks(corner.strip * STRIP + row, corner.chunk, stage);
            let skipped = span.start as u32 % GRANULE_BYTES;
            let (from, to) =
                ((span.start - skipped as usize) as u64 + u64::cast_from(own), start + row_place(row, stage) + own);
            let left = (skipped + span.bytes) as i32 - own as i32;
            #[unroll]
            for turn in 0..comptime![granules.div_ceil(threads)] {
                let offset = comptime![turn * threads * GRANULE_BYTES];
                let bytes = clamp(left - comptime![offset as i32], 0i32, comptime![GRANULE_BYTES as i32]) as u32;
                if comptime![(turn + 1) * threads <= granules] || UNIT_POS % threads < comptime![granules % threads] {
                    copy_granule(to + offset, from + comptime![offset as u64], bytes);
                }
            }
        }
    }
}

/// Where the block's row number `row` lies in a stage. The quads' first rows lie together, and so do their second.
#[cube]
fn row_place(row: u32, #[comptime] stage: Stage) -> u32 {
    (row / STRIP * STRIP + row % 2 * 8 + row % STRIP / 2) * comptime![stage.row_granules() * GRANULE_BYTES]
}

/// A quad's two rows of a tile.
#[derive(CubeType)]
pub struct TileRows {
    /// In shared memory.
    blocks: Sequence<u32>,
    /// In global memory.
    headers: Sequence<u64>,
    #[cube(comptime)]
    layout: Layout,
    #[cube(comptime)]
    alignment: u32,
}

#[cube]
impl TileRows {
    /// For the tile that is `strip` and `chunk` further than the `corner`, in the complete stage at `start`.
    pub fn new(
        matrix: &RawMatrix,
        corner: &Corner,
        start: u32,
        strip: u32,
        chunk: u32,
        #[comptime] stage: Stage,
        #[comptime] alignment: u32,
    ) -> TileRows {
        let (start, layout) = (settled::<u32>(start), comptime![stage.layout]);
        let (mut blocks, mut headers) = (Sequence::<u32>::new(), Sequence::<u64>::new());
        #[unroll]
        for second in 0..2u32 {
            let own = strip * STRIP + lane_index() / 4 * 2 + second;
            let row = corner.strip * STRIP + own;
            let skipped = matrix.blocks(row, corner.chunk, stage).start as u32 % GRANULE_BYTES;
            blocks.push(start + row_place(own, stage) + skipped + chunk * comptime![layout.chunk_file_bytes()]);
            if comptime![layout.description().row_header_bytes > 0] {
                headers.push(settled::<u64>(matrix.row(row) as u64));
            }
        }
        TileRows { blocks, headers, layout, alignment }
    }

    /// The lane's words of the tile, as packing would leave them.
    pub fn gather(&self, #[comptime] share: Share) -> Sequence<u32> {
        self.gather_for(lane_index() % 4, share)
    }

    /// Those of the lane at `place` in this quad.
    pub fn gather_for(&self, place: u32, #[comptime] share: Share) -> Sequence<u32> {
        let gather = comptime![self.layout.gather(share, &[4, 2, 1][2 - self.alignment.ilog2() as usize..])];
        let mut loaded = Sequence::<u32>::new();
        #[unroll]
        for index in 0..comptime![gather.windows.len()] {
            let window = comptime![gather.windows[index]];
            let (row, start, bytes) = comptime![(window.row as usize, window.start, window.bytes)];
            if comptime![window.home == Home::Block] {
                let own = self.blocks[row] + of_lane(place, comptime![window.offsets]);
                loaded.push(load_settled::<u32>(own, start, bytes));
            } else {
                loaded.push(load_settled::<u64>(self.headers[row], start, bytes));
            }
        }
        assemble(&loaded, place, comptime![&gather], Target::Cuda)
    }
}
