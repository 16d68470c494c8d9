//! How the tiled kernel's warps and blocks share the work, and the registers and shared memory that this takes.

use super::epilogue::PIECE_TOKENS;
use super::fetcher::WeightStage;
use super::fragment::Decoder;
use super::reduction::Reduction;
use crate::packed::Layout;
use crate::{Shape, TensorMap};

pub(super) const NAME: &str = "kukri_tiled";
pub(super) const LINE_BYTES: u32 = TensorMap::LINE_BYTES;
pub(super) const PRODUCER_REGISTERS: u32 = 32;

/// A block's part of the output, and how a cluster's blocks relate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// wgmma's N: a multiple of 8 for each of `sharers`, up to 256.
    pub tokens: u32,
    /// Warpgroups that take different rows.
    pub row_groups: u32,
    /// Slabs of 64 rows for each of them.
    pub slabs: u32,
    /// Two for a gated product, whose tokens are a multiple of 16, and otherwise one.
    pub matrices: u32,
    /// Warpgroups of a block that take different slices of K, chunk by chunk in turn.
    pub slice_groups: u32,
    /// Boxes of 64 columns for each of those in a stage of activations: 1, 2 or 4.
    pub stage_boxes: u32,
    /// Blocks with different rows that load the same activations once, by multicast. They do not slice K.
    pub sharers: u32,
    /// Blocks that take different slices of K.
    pub split: u32,
    /// What each thread starts with.
    pub registers: u32,
}

impl Tile {
    /// The consumers, then the producers' warpgroup, which gives them most of its registers.
    pub(crate) fn shape(self) -> Shape {
        Shape { cluster: self.cluster(), registers: self.registers, trades_registers: true, ..self.plain_shape(1) }
    }

    fn plain_shape(self, resident: u32) -> Shape {
        Shape::new(NAME, (self.groups() + 1) * 128, resident)
    }

    /// The tile with its registers set, if `resident` blocks can have enough; too few serialize the wgmmas.
    ///
    /// A `sparing` one takes little more than it needs, which leaves room for another kernel's block.
    pub(super) fn with_registers(self, decoder: Decoder, extra: u32, resident: u32, sparing: bool) -> Option<Tile> {
        // Two batches of fragments, the decoder's state, and what the assembler was seen to need for the rest.
        let needed =
            self.accumulators() + 32 + self.slabs * decoder.factor_registers() + 2 * decoder.quarter_registers() + 36;
        // It also wants one wgmma's operands within the registers that a thread starts with.
        let suffices = |tile: &Tile, spare: u32| {
            needed + extra + spare <= tile.consumer_registers() && self.tokens / 2 + 26 <= tile.registers
        };
        let most = Tile { registers: self.plain_shape(resident).registers, ..self };
        let margin = if decoder.layout.description().offset.is_some() { 12 } else { 8 };
        let mut fewer = (64..most.registers).step_by(8).map(|registers| Tile { registers, ..self });
        fewer.find(|tile| sparing && suffices(tile, margin)).or(suffices(&most, 0).then_some(most))
    }

    pub fn cluster(self) -> u32 {
        self.sharers * self.split
    }

    pub fn strips(self) -> u32 {
        self.row_groups * self.group_strips()
    }

    /// The strips of one warpgroup.
    pub(super) fn group_strips(self) -> u32 {
        4 * self.slabs / self.matrices
    }

    /// Where K is sliced, a cluster computes one tile only.
    pub fn slices(self) -> u32 {
        self.slice_groups * self.split
    }

    pub fn groups(self) -> u32 {
        self.row_groups * self.slice_groups
    }

    pub(super) fn warps(self) -> u32 {
        self.groups() * 4
    }

    pub(super) fn consumer_registers(self) -> u32 {
        (self.registers * (self.groups() + 1) - PRODUCER_REGISTERS) / self.groups() / 8 * 8
    }

    pub(super) fn accumulators(self) -> u32 {
        self.slabs * self.tokens / 2
    }

    pub(super) fn weight_stage(self, layout: Layout) -> WeightStage {
        WeightStage {
            matrices: self.matrices,
            chunks: self.slice_groups,
            strips: self.strips(),
            parts: Tile::weight_parts(layout),
            layout,
        }
    }

    /// Dense tiles come a quarter at a time, or two stages of them would leave the activations no room.
    pub(super) fn weight_parts(layout: Layout) -> u32 {
        if layout.description().dense().is_some() { 4 } else { 1 }
    }

    pub(super) fn activation_stage_bytes(self) -> u32 {
        self.slice_groups * self.stage_boxes * self.box_bytes()
    }

    /// Stages of activations for one chunk.
    pub(super) fn step_stages(self) -> u32 {
        4 / self.stage_boxes
    }

    pub(super) fn box_bytes(self) -> u32 {
        self.tokens * LINE_BYTES
    }

    /// Its pieces reuse the rings' memory.
    pub(super) fn reduction(self) -> Reduction {
        let (strips, pieces, warps) = (self.strips(), self.tokens / PIECE_TOKENS, self.warps());
        let slices = if self.exchanges() { 1 } else { self.slices() * self.matrices };
        Reduction { strips, pieces, slices, blocks: self.split, warps }
    }

    /// Whether it ends in an `exchange`, through the last stage of weights.
    pub(super) fn exchanges(self) -> bool {
        self.matrices > 1 && self.slices() == 1
    }
}
