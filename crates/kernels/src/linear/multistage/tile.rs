//! How a block's warps share its work, and the shared memory and registers that this takes.

use super::quantize::{QUANTIZED_LINE_BYTES, quantized_chunk_bytes, sums_bytes};
use crate::TensorMap;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::fragment::Decoder;
use crate::linear::reduction::Reduction;
use crate::linear::ring::BARRIER_BYTES;
use crate::linear::stage;
use crate::linear::streaming::CHUNK_BYTES;
use crate::packed::Layout;

/// One token's halves in one quarter.
pub(super) const LINE_BYTES: u32 = TensorMap::LINE_BYTES;

/// A team is the warps of one slice of K. It has a ring of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Strips of one warp, which share its loads of the activations.
    pub warp_strips: u32,
    /// Pieces of 8 tokens of one warp, which share its decoded weights.
    pub pieces: u32,
    /// Warps of a team that take different strips.
    pub row_warps: u32,
    /// Warps of a team that take different tokens; one, where there are several teams.
    pub token_warps: u32,
    pub teams: u32,
    /// Quarters of a chunk in one stage: 1, 2 or 4.
    pub quarters: u32,
    pub stages: u32,
    /// Whether the activations are quantized.
    pub int8: bool,
    /// Whether there is one token, which each block stages for itself. That saves a launch.
    pub inline: bool,
}

impl Tile {
    pub fn strips(self) -> u32 {
        self.row_warps * self.warp_strips
    }

    pub fn tokens(self) -> u32 {
        if self.inline { 1 } else { self.token_warps * self.pieces * PIECE_TOKENS }
    }

    pub fn warps(self) -> u32 {
        self.teams * self.team_warps()
    }

    pub(super) fn team_warps(self) -> u32 {
        self.row_warps * self.token_warps
    }

    pub(super) fn chunk_stages(self) -> u32 {
        4 / self.quarters
    }

    pub(super) fn memory(self, layout: Layout) -> Memory {
        Memory { tile: self, layout }
    }

    pub(super) fn reduction(self) -> Reduction {
        Reduction { strips: self.strips(), pieces: self.pieces, slices: self.teams, blocks: 1, warps: self.warps() }
    }

    pub(super) fn sum_registers(self) -> u32 {
        4 * self.warp_strips * self.pieces
    }

    /// For the integer products that are under way.
    pub(super) fn result_registers(self) -> u32 {
        self.sum_registers().min(64)
    }

    /// About how many registers a thread needs.
    pub(super) fn registers(self, decoder: Decoder) -> u32 {
        let layout = decoder.layout;
        if self.int8 {
            let per_strip = 4 * layout.groups_per_quarter() + 12;
            self.sum_registers() + self.result_registers() + self.warp_strips * per_strip + self.pieces * 4 + 38
        } else {
            let per_strip = decoder.factor_registers() + decoder.quarter_registers() + 6;
            self.sum_registers() + self.warp_strips * per_strip + self.pieces * 3 + 36
        }
    }
}

/// A block's shared memory: the codebook, each team's ring, and then the token that it staged itself, if any.
///
/// A ring is its stages and then its headers. A stage is a box of activations for each of its quarters, and then
/// those quarters' codes, strip by strip. A header is what a whole chunk shares, and comes with its first stage.
#[derive(Clone, Copy, Debug)]
pub(super) struct Memory {
    pub tile: Tile,
    pub layout: Layout,
}

impl Memory {
    pub fn line_bytes(self) -> u32 {
        if self.tile.int8 { QUANTIZED_LINE_BYTES } else { LINE_BYTES }
    }

    /// One token's chunk in global memory.
    pub fn chunk_bytes(self) -> u32 {
        if self.tile.int8 { quantized_chunk_bytes(self.layout) } else { CHUNK_BYTES }
    }

    pub fn box_bytes(self) -> u32 {
        if self.tile.inline { 0 } else { self.tile.tokens() * self.line_bytes() }
    }

    pub fn codes_start(self) -> u32 {
        self.tile.quarters * self.box_bytes()
    }

    pub fn strip_code_bytes(self) -> u32 {
        self.tile.quarters * self.layout.quarter_bytes()
    }

    pub fn stage_bytes(self) -> u32 {
        (self.codes_start() + self.tile.strips() * self.strip_code_bytes()).next_multiple_of(LINE_BYTES)
    }

    pub fn strip_header_bytes(self) -> u32 {
        self.layout.tile_bytes() - 4 * self.layout.quarter_bytes()
    }

    /// In a header, the quantized tokens' sums follow the strips' headers.
    pub fn sums_start(self) -> u32 {
        self.tile.strips() * self.strip_header_bytes()
    }

    pub fn token_sums_bytes(self) -> u32 {
        if self.tile.int8 { sums_bytes(self.layout) } else { 0 }
    }

    pub fn header_bytes(self) -> u32 {
        self.sums_start() + self.tile.tokens() * self.token_sums_bytes()
    }

    /// A header is read during its first stage only, and so lives no longer than a lap of the stages.
    pub fn headers(self) -> u32 {
        self.tile.stages.div_ceil(self.tile.chunk_stages())
    }

    pub fn headers_start(self) -> u32 {
        self.tile.stages * self.stage_bytes()
    }

    pub fn ring_bytes(self) -> u32 {
        (self.headers_start() + self.headers() * self.header_bytes()).next_multiple_of(LINE_BYTES)
    }

    pub fn rings_start(self) -> u32 {
        self.layout.codebook_bytes().next_multiple_of(LINE_BYTES)
    }

    /// The words through which warps find the token's largest value. The token follows, and then a chunk of zeros.
    pub fn staging_start(self) -> u32 {
        self.rings_start() + self.tile.teams * self.ring_bytes()
    }

    /// The teams' sums meet where the rings were.
    pub fn bytes(self, chunks: u32) -> u32 {
        let token = if self.tile.inline { stage::SHARED_BYTES + (chunks + 1) * CHUNK_BYTES } else { 0 };
        (self.staging_start() + token).max(BARRIER_BYTES + self.tile.reduction().shared_bytes())
    }
}
