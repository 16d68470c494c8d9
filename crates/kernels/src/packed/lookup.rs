//! Exact rows of a packed or a raw weight: all of them, or those that ids name.
//!
//! A quad decodes a quarter of one chunk of a row, and each of a block's warps has a quarter of its own.

use super::exact::{exact_weights, weigh};
use super::gather::{Share, assemble, of_lane};
use super::rows::{Reader, Rows, Wide};
use super::{CHUNK, Layout, Order, STRIP};
use crate::Target;
use crate::arguments::arguments;
use crate::target::narrow;
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_formats::description::Home;
use kukri_ops::LookupOp;

/// The chunks that a block takes at a time: one for each quad of a warp.
pub(super) const UNITS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    pub layout: Layout,
    pub raw: bool,
    pub y: DType,
}

arguments! {
    pub struct Selection {
        pub weight: Rows,
        /// Rows to write.
        pub count: Wide,
        /// The ids are a matrix of this many columns; zero where there are none.
        pub id_columns: Wide,
        pub id_offset: Wide,
        pub id_row_stride: Wide,
        pub id_column_stride: Wide,
        /// Whether the weight has an order of columns.
        pub ordered: u32,
        /// Where Y starts in its buffer.
        pub first: u32,
    }
}

impl Selection {
    pub(super) fn new(op: &LookupOp, ordered: bool) -> Selection {
        let ids = op.ids.map_or([0; 4], |ids| [ids.columns, ids.offset, ids.row_stride, ids.column_stride]);
        let [id_columns, id_offset, id_row_stride, id_column_stride] = ids.map(Wide::from);
        let (weight, count, ordered) = (Rows::new(&op.weight), op.y.rows.into(), ordered.into());
        Selection { weight, count, id_columns, id_offset, id_row_stride, id_column_stride, ordered, first: 0 }
    }
}

/// `Y` is an unsigned integer of the output's size.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn lookup<Y: Int>(
    weights: &[u32],
    codebook: &[u32],
    ids: &[u32],
    order: &[u32],
    y: &mut [Y],
    selection: &Selection,
    #[comptime] kernel: Lookup,
    #[comptime] target: Target,
) {
    let (rows, columns) = (&selection.weight, comptime![kernel.layout.order()]);
    let (chunks, first) = (rows.chunks() as usize, (CUBE_POS_X * UNITS + UNIT_POS % 32 / 4) as usize);
    for unit in range_stepped(first, selection.count.get() * chunks, (CUBE_COUNT_X * UNITS) as usize) {
        let (output_row, chunk) = (unit / chunks, (unit % chunks) as u32);
        let counted = selection.source(ids, output_row);
        let mut values = Array::<f32>::new(16usize);
        #[unroll]
        for index in 0..16usize {
            values[index] = 0f32;
        }
        if counted < selection.sources() {
            decode_row(&mut values, weights, codebook, rows, counted, chunk, kernel, target);
        }

        // A loop builds several times faster for Vulkan, and NVRTC unrolls it.
        for index in 0..16u32 {
            let mut column = chunk * CHUNK + lane_column(UNIT_POS % 4, UNIT_POS / 32 * 16 + index, columns);
            if column < rows.columns {
                if selection.ordered != 0 {
                    column = order[column as usize];
                }
                let bits = narrow(values[index as usize], comptime![kernel.y], target);
                y[selection.first as usize + output_row * rows.columns as usize + column as usize] = Y::cast_from(bits);
            }
        }
    }
}

/// As [`Order::column`].
#[cube]
pub fn lane_column(place: u32, index: u32, #[comptime] order: Order) -> u32 {
    let (lanes, pairs, halves) = comptime![(order.strides()[0], order.strides()[1], order.strides()[2])];
    place * lanes + index / 2 * pairs + index % 2 * halves
}

#[cube]
impl Selection {
    /// The rows of the whole stack.
    pub fn sources(&self) -> usize {
        self.weight.matrices as usize * self.weight.rows as usize
    }

    /// Which of them an output row is; past the last, if none.
    pub fn source(&self, ids: &[u32], output_row: usize) -> usize {
        let mut source = output_row;
        if self.id_columns.get() != 0 {
            let id = ids[self.id_place(output_row)];
            source = select(id < 0x8000_0000u32, id as usize, self.sources());
        }
        source
    }

    fn id_place(&self, index: usize) -> usize {
        let (row, column) = (index / self.id_columns.get(), index % self.id_columns.get());
        self.id_offset.get() + row * self.id_row_stride.get() + column * self.id_column_stride.get()
    }
}

/// This thread's 16 values of one chunk of a row, which is `counted` through the whole stack.
#[cube]
#[allow(clippy::too_many_arguments)]
pub(super) fn decode_row(
    values: &mut Array<f32>,
    weights: &[u32],
    codebook: &[u32],
    rows: &Rows,
    counted: usize,
    chunk: u32,
    #[comptime] kernel: Lookup,
    #[comptime] target: Target,
) {
    let (matrix, row) = ((counted / rows.rows as usize) as u32, (counted % rows.rows as usize) as u32);
    let (quarter, place, layout) = (UNIT_POS / 32, UNIT_POS % 4, comptime![kernel.layout]);
    if comptime![kernel.raw] {
        let start = rows.start(matrix, row);
        let raw = RawChunk {
            blocks: rows.span(start, chunk, Home::Block, layout).reader(),
            header: rows.span(start, chunk, Home::RowHeader, layout).reader(),
        };
        take_row(values, &raw_weights(weights, codebook, &raw, layout, target), false);
    } else {
        let (tile, lane) = (rows.tile(matrix, row, chunk), row % STRIP / 2 * 4 + place);
        take_row(values, &exact_weights(weights, codebook, tile, quarter, lane, layout, target), row % 2 == 1);
    }
}

/// One chunk of a raw row.
#[derive(CubeType)]
pub(super) struct RawChunk {
    pub blocks: Reader,
    pub header: Reader,
}

/// As [`exact_weights`], for the quad's first row alone.
#[cube]
pub(super) fn raw_weights(
    file: &[u32],
    codebook: &[u32],
    raw: &RawChunk,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> Array<f32> {
    let (quarter, place) = (UNIT_POS / 32, UNIT_POS % 4);
    let mut both = Array::<f32>::new(32usize);
    if comptime![layout.order() == Order::Natural] {
        let mut codes = Sequence::<u32>::new();
        let mut chosen = Array::<u32>::new(comptime![layout.code_words() as usize]);
        #[unroll]
        for known in 0..4u32 {
            if quarter == known {
                let words = gather_first_row(file, raw, place, comptime![Share::Codes(known)], layout, target);
                #[unroll]
                for word in 0..words.len() {
                    chosen[word] = words[word];
                }
            }
        }
        #[unroll]
        for word in 0..comptime![layout.code_words() as usize] {
            codes.push(chosen[word]);
        }
        let header = gather_first_row(file, raw, quarter, comptime![Share::Header], layout, target);
        weigh(&mut both, &codes, &header, codebook, 0u32, layout, target);
    } else {
        let header = gather_first_row(file, raw, place, comptime![Share::Header], layout, target);
        #[unroll]
        for known in 0..4u32 {
            if quarter == known {
                weigh(&mut both, &Sequence::<u32>::new(), &header, codebook, known, layout, target);
            }
        }
    }
    both
}

/// The words of the lane at `place` in its quad, with zeros for the second row.
#[cube]
fn gather_first_row(
    file: &[u32],
    raw: &RawChunk,
    place: u32,
    #[comptime] share: Share,
    #[comptime] layout: Layout,
    #[comptime] target: Target,
) -> Sequence<u32> {
    let gather = comptime![layout.gather(share, &[4])];
    let mut loaded = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![gather.windows.len()] {
        let window = comptime![gather.windows[index]];
        if comptime![window.row == 0] {
            let word = of_lane(place, comptime![window.offsets.map(|bytes| bytes / 4)]) + comptime![window.start / 4];
            loaded.push(if comptime![window.home == Home::Block] {
                raw.blocks.word(file, word)
            } else {
                raw.header.word(file, word)
            });
        } else {
            loaded.push(0u32);
        }
    }
    assemble(&loaded, place, comptime![&gather], target)
}

/// The weights of `both` of a quad's rows come in pairs, by turns.
#[cube]
pub(super) fn take_row(values: &mut Array<f32>, both: &Array<f32>, second: bool) {
    #[unroll]
    for index in 0..16usize {
        let first = comptime![index / 2 * 4 + index % 2];
        values[index] = select(second, both[comptime![first + 2]], both[first]);
    }
}
