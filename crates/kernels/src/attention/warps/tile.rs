//! How a block's warps share the work, and where they keep it in shared memory.

use crate::Shape;
use crate::attention::halves::{LINE_BYTES, STRIP};
use crate::attention::output::partial_bytes;
use crate::attention::variant::{Operand, Route, Variant};

/// The swizzle repeats after this.
const ALIGNMENT: u32 = 8 * LINE_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WarpTile {
    pub keys: u32,
    pub teams: u32,
    /// Blocks that have all the splits of a cache, and merge them. More than one needs several teams and a single tile
    /// of rows.
    pub cluster: u32,
    /// A team's warps that take different rows, and the strips of 16 rows that each takes.
    pub row_warps: u32,
    pub strips: u32,
    /// A team's warps that take the same rows and different columns of the values. Each finds the scores itself.
    pub value_warps: u32,
    /// Tiles of keys that a team has, or has asked for.
    pub stages: u32,
    /// Whether each warp decodes blocks in its own registers where it can. Otherwise they go through shared memory.
    pub direct: bool,
}

/// Where a team keeps the keys or the values, from the start of its memory.
#[derive(Clone, Copy)]
pub(super) struct Area {
    pub operand: Operand,
    /// Whether the warps that multiply read the stages themselves.
    pub is_ready: bool,
    pub halves: u32,
    /// The first stage: halves as they are copied, or raw rows. A converted cache has its rows' factors there.
    pub ring: u32,
    pub stage_bytes: u32,
    pub end: u32,
}

impl WarpTile {
    /// One warp, which the planner's tiles differ from.
    pub(crate) const PLAIN: WarpTile =
        WarpTile { keys: 16, teams: 1, cluster: 1, row_warps: 1, strips: 1, value_warps: 1, stages: 2, direct: false };

    pub(crate) fn shape(self) -> Shape {
        Shape { cluster: self.cluster, ..Shape::new("kukri_attention_warps", 32 * self.warps(), 1) }
    }

    pub fn rows(self) -> u32 {
        self.row_warps * self.strips * STRIP
    }

    pub(crate) fn warps(self) -> u32 {
        self.teams * self.team_warps()
    }

    pub(crate) fn team_warps(self) -> u32 {
        self.row_warps * self.value_warps
    }

    pub(crate) fn decodes(self, cache: Operand) -> bool {
        self.direct && cache.suits_quads()
    }

    /// Whether registers are too few to keep addresses in.
    pub(super) fn is_tight(self, variant: Variant) -> bool {
        !self.direct || self.strips * self.own_steps(variant.v) > 8
    }

    /// A warp alone refills a stage as soon as it is done with it. A team must meet first.
    pub(super) fn flying_stages(self) -> u32 {
        self.stages - u32::from(self.team_warps() > 1)
    }

    pub(super) fn own_panels(self, v: Operand) -> u32 {
        v.panels().div_ceil(self.value_warps)
    }

    /// Of 16 columns of the values.
    pub(super) fn own_steps(self, v: Operand) -> u32 {
        v.steps().min(4 * self.own_panels(v))
    }

    /// Whether the sums and the scores fit beside what the assembler was seen to need for the rest.
    pub(crate) fn has_registers(self, variant: Variant) -> bool {
        let rest = 12 * self.strips + if variant.takes(Route::Converted) { 44 + self.keys / 2 } else { 24 };
        let blocks = if self.direct { 20 } else { 0 };
        self.strips * (8 * self.own_steps(variant.v) + self.keys / 2 + 12) + rest + blocks <= self.shape().registers
    }

    fn area(self, start: u32, operand: Operand, panels: u32) -> Area {
        let tile_bytes = panels * self.keys * LINE_BYTES;
        let is_ready = operand.route() == Route::Copied || self.decodes(operand);
        let (ring, stage_bytes, stages) = match operand.route() {
            Route::Copied => (start, tile_bytes, self.stages),
            Route::Converted => (start + tile_bytes, 4 * self.keys, 1),
            Route::Decoded => {
                (start + if is_ready { 0 } else { tile_bytes }, self.keys * operand.raw_pitch(), self.stages)
            }
        };
        Area {
            operand,
            is_ready,
            halves: start,
            ring,
            stage_bytes,
            end: (ring + stages * stage_bytes).next_multiple_of(ALIGNMENT),
        }
    }

    pub(super) fn areas(self, variant: Variant) -> [Area; 2] {
        let keys = self.area(0, variant.k, variant.k.panels());
        [keys, self.area(keys.end, variant.v, self.own_panels(variant.v) * self.value_warps)]
    }

    /// The queries come first, then their factors, then the teams.
    pub(super) fn first_team(self, variant: Variant) -> u32 {
        variant.q.tile_bytes(self.rows()) + (4 * self.rows()).next_multiple_of(ALIGNMENT)
    }

    /// At the end all before it holds the teams' partial results. Other blocks may write here at any time.
    pub(super) fn inbox(self, variant: Variant) -> u32 {
        let teams = self.teams;
        let partials = if teams > 1 { teams * self.rows() * partial_bytes(variant.v.size) } else { 0 };
        partials.max(self.first_team(variant) + teams * self.areas(variant)[1].end)
    }

    pub(super) fn inbox_barrier(self, variant: Variant) -> u32 {
        self.inbox(variant) + self.rows().next_multiple_of(self.cluster) * partial_bytes(variant.v.size)
    }

    pub(crate) fn shared_bytes(self, variant: Variant) -> u32 {
        if self.cluster > 1 { self.inbox_barrier(variant) + 8 } else { self.inbox(variant) }
    }
}
