//! Where each bit of a format goes in a tile, derived from the format's description.
//!
//! A matrix is cut into chunks of 256 columns, and a chunk into tiles, one for each strip of 16 rows, stored in
//! that order. Blocks that go along K together then read one stretch of memory, which keeps DRAM's pages open.
//!
//! One warp decodes a tile. Quad `g` of its lanes has rows `2g` and `2g + 1`, and each lane has 64 weights of both,
//! which it turns into a tensor core's A fragments a quarter at a time. [`Order`] says which weights those are.
//!
//! A tile holds its codes, quarter by quarter, and then its header: see `header`.

use super::Stream;
use kukri_formats::Format;
use kukri_formats::description::{Description, Meaning};
use std::{cell::RefCell, collections::HashMap};

/// Rows in a tile.
pub const STRIP: u32 = 16;
/// Columns in a tile; every format's block divides it.
pub const CHUNK: u32 = 256;
pub const QUARTER: u32 = CHUNK / 4;

/// The packed layout of one format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub format: Format,
}

/// Which of a tile's columns lane `t` of a quad has.
///
/// Where several weights share a code, one lane has them all. The activations are then staged in the same order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// `2t` and `2t + 1` of every 8, as a tensor core counts them.
    Natural,
    /// The 64 from `64t` on.
    Quarters,
    /// Every fourth from `t` on.
    Interleaved,
}

impl Order {
    /// The columns from one lane's weights to the next lane's, from one pair to the next, and within a pair.
    pub(crate) fn strides(self) -> [u32; 3] {
        match self {
            Order::Natural => [2, 8, 1],
            Order::Quarters => [QUARTER, 2, 1],
            Order::Interleaved => [1, 8, 4],
        }
    }

    /// The column of a lane's weight number `index`.
    pub(crate) fn column(self, lane: u32, index: u32) -> u32 {
        let [lanes, pairs, halves] = self.strides();
        lane * lanes + index / 2 * pairs + index % 2 * halves
    }
}

impl Layout {
    pub fn new(format: Format) -> Layout {
        Layout { format }
    }

    /// It is remembered, since planners ask for it for every candidate.
    pub fn tile_bytes(self) -> u32 {
        thread_local!(static KNOWN: RefCell<HashMap<Layout, u32>> = RefCell::default());
        let derive = || self.header_streams().last().map_or(4 * self.quarter_bytes(), |stream| stream.end());
        KNOWN.with_borrow_mut(|known| *known.entry(self).or_insert_with(derive))
    }

    /// The size of a packed matrix, with its edge tiles padded.
    pub fn packed_bytes(self, rows: usize, columns: usize) -> usize {
        rows.div_ceil(STRIP as usize) * columns.div_ceil(CHUNK as usize) * self.tile_bytes() as usize
    }

    pub fn order(self) -> Order {
        match self.description().meaning {
            Meaning::Grid(_) => Order::Quarters,
            Meaning::Trit(_) => Order::Interleaved,
            _ => Order::Natural,
        }
    }

    pub(crate) fn description(self) -> Description {
        self.format.description()
    }

    /// The bytes that a row of a tile takes in the file, without the row's header.
    pub(crate) fn chunk_file_bytes(self) -> u32 {
        CHUNK / self.description().block_len * self.description().block_bytes
    }

    /// The words of a lane's 32 codes in a quarter. Codes that weights share are in the header instead.
    pub(crate) fn code_words(self) -> u32 {
        if self.order() == Order::Natural { self.description().code.bits() } else { 0 }
    }

    pub(crate) fn quarter_bytes(self) -> u32 {
        32 * 4 * self.code_words()
    }

    /// A code is split into planes whose widths are powers of two: `(lowest bit, width)`.
    pub(crate) fn planes(self) -> Vec<(u32, u32)> {
        let bits = self.code_words();
        let widths = [32, 16, 8, 4, 2, 1].into_iter().filter(|width| bits & width != 0);
        widths.map(|width| (bits & !(2 * width - 1), width)).collect()
    }

    /// A lane's codes of the first quarter, plane after plane.
    pub(crate) fn code_stream(self) -> Stream {
        Stream { offset: 0, holders: 4, share_bytes: 4 * self.code_words() }
    }

    /// The word of the code stream, and its bit, where a plane of one of a pair's codes starts.
    ///
    /// Pair `4f + r` is register `r` of fragment `f`, so odd pairs are of the quad's second row. They sit
    /// four bits above their even neighbours, and one shift brings both rows into a float's mantissa.
    pub(crate) fn plane_position(self, (lowest, width): (u32, u32), pair: u32, half: u32) -> (u32, u32) {
        let row = pair % 2;
        match self.description().meaning {
            Meaning::Float(_) => ((2 * pair + half) * width / 32, (2 * pair + half) * width % 32),
            // Four nibbles select four bytes, of which the even ones are the first row's pair.
            Meaning::Levels(_) => (pair / 4, pair / 2 % 2 * 16 + half * 8 + row * 4),
            _ => {
                let taken = pair % (16 / width) / 2 * width;
                (lowest + pair / (16 / width), half * 16 + row * width.max(4) + taken % 4 + taken / 4 * 8)
            }
        }
    }

    /// Which of a lane's 64 weights in a row is the first of a quarter's pair.
    pub(crate) fn pair_index(quarter: u32, pair: u32) -> u32 {
        16 * quarter + pair / 2 * 2
    }
}
