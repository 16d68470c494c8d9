//! Chooses a product's tile.

use crate::Target;
use crate::packed::{CHUNK, Layout, Order, QUARTER, STRIP};
use crate::portable::values::CELL_BYTES;
use crate::portable::{Gpu, Knob, Knobs};
use kukri_formats::DType;
use kukri_ops::Precision;

pub(super) const TEAM: u32 = 32;
/// The most that a lane adds up by itself.
const LANE_TOKENS: u32 = 16;
const SHORT_TOKENS: u32 = 32;
/// The most that shared memory has room to hold twice.
const TWICE_HELD_TOKENS: u32 = 64;
/// A thread's sums, and its words of weights, beyond which it would spill.
const MOST_SUMS: u32 = 128;
const MOST_WORDS: u32 = 112;
const MOST_THREADS: u32 = 256;
const LEAST_THREADS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arithmetic {
    /// Exact weights times f32.
    Floats,
    /// Weights that were decoded as f16, which takes fewer instructions, times f32.
    Mixed,
    /// Pairs of f16, with tokens that each crew stages for itself.
    Halves,
    /// f16 in cooperative matrices with this side.
    Matrices(u32),
}

/// A block's part of a product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub arithmetic: Arithmetic,
    /// The threads of a crew.
    pub width: u32,
    /// A crew's.
    pub strips: u32,
    pub tokens: u32,
    /// The crews that have different rows.
    pub across: u32,
    /// Of K, each with crews of its own.
    pub slices: u32,
    /// Whether the tokens come through shared memory. There is then one slice.
    pub shares_tokens: bool,
    /// Whether a crew waits for its own threads at the block's barrier, so that all slices must be as long.
    pub keeps_step: bool,
}

/// Products of the same tokens, which share a launch.
#[derive(Clone, Copy, Debug)]
pub struct Problem<'a> {
    pub layouts: &'a [Layout],
    /// Of them all.
    pub rows: usize,
    pub k: usize,
    /// That meet one matrix.
    pub tokens: usize,
    /// The matrices that have any.
    pub matrices: usize,
    pub precision: Precision,
    /// Whether the product is plain, and its tokens and the prologue's other can be loaded as pairs of f32.
    pub has_pairs: bool,
}

impl Tile {
    pub(crate) fn threads(self) -> u32 {
        self.crews() * self.width
    }

    pub(super) fn crews(self) -> u32 {
        self.across * self.slices
    }

    pub(super) fn rows(self) -> u32 {
        self.across * self.strips * STRIP
    }

    pub(super) fn team_strips(self) -> u32 {
        self.strips * TEAM / self.width
    }

    pub(super) fn side(self) -> Option<u32> {
        if let Arithmetic::Matrices(side) = self.arithmetic { Some(side) } else { None }
    }

    pub(super) fn is_inline(self) -> bool {
        self.arithmetic == Arithmetic::Halves
    }

    /// Whether a lane has the registers for all of the next tile beside the present one.
    pub(super) fn holds_two(self) -> bool {
        self.tokens <= SHORT_TOKENS
    }

    /// The type that the tokens are staged as.
    pub(super) fn staged(self) -> DType {
        if self.side().is_some() || self.is_inline() { DType::F16 } else { DType::F32 }
    }

    /// The cells of a token's quarter of a chunk.
    pub(super) fn quarter_cells(self) -> u32 {
        QUARTER * self.staged().size() as u32 / CELL_BYTES
    }

    /// From one row of shared memory to the next, in cells. Odd, so that their banks differ.
    pub(super) fn pitch(self) -> u32 {
        self.quarter_cells() + 1
    }

    /// The tokens whose sums meet at a time.
    pub(super) fn piece(self) -> u32 {
        self.side().unwrap_or(self.tokens)
    }

    pub(super) fn weight_cells(self) -> u32 {
        self.side().map_or(1, |_| self.crews() * self.strips * STRIP * self.pitch())
    }

    /// For shared tokens. A second saves a barrier in each quarter.
    pub(super) fn token_buffers(self) -> u32 {
        if self.side().is_some() && self.tokens <= TWICE_HELD_TOKENS { 2 } else { 1 }
    }

    pub(super) fn token_cells(self) -> u32 {
        match self {
            Tile { shares_tokens: true, .. } => self.token_buffers() * self.tokens * self.pitch(),
            _ if self.is_inline() => self.crews() * self.tokens * 4 * self.quarter_cells(),
            _ => 1,
        }
    }

    pub(super) fn sum_floats(self) -> u32 {
        self.slices * self.piece() * self.rows()
    }

    pub fn shared_bytes(self) -> u32 {
        (self.weight_cells() + self.token_cells()) * CELL_BYTES + self.sum_floats() * size_of::<f32>() as u32
    }
}

/// The words of a tile that a lane holds while it multiplies the one before. Dense ones would be too many.
pub(super) fn held_words(layout: Layout) -> u32 {
    if layout.description().dense().is_some() { 0 } else { layout.tile_bytes().div_ceil(4 * TEAM) }
}

impl Problem<'_> {
    pub fn plan(&self, gpu: Gpu, knobs: &Knobs) -> Tile {
        let mut tile = self.crew(gpu, knobs);
        let chunks = self.k.div_ceil(CHUNK as usize) as u32;
        let jobs = self.matrices * self.tokens.div_ceil(tile.tokens as usize);
        let crews = jobs * self.rows.div_ceil((tile.strips * STRIP) as usize);
        // A crew with more tokens has more work to hide its waiting behind, above all if it shares them.
        let (busy, ease) = (knobs.get(Knob::BusyCrews) as usize, tile.tokens.div_ceil(LANE_TOKENS) as usize);
        let wanted = if crews >= busy / ease { 1 } else { (busy / ease.min(2)).div_ceil(crews) };
        let wanted = wanted.next_power_of_two().min((MOST_THREADS / tile.width) as usize) as u32;
        let is_long = self.tokens > if tile.side().is_some() { SHORT_TOKENS } else { LANE_TOKENS } as usize;

        tile.slices = wanted.min(1 << chunks.max(1).ilog2());
        loop {
            tile.shares_tokens = is_long && tile.slices == 1;
            let least = if tile.shares_tokens { knobs.get(Knob::LongCrews) } else { LEAST_THREADS / tile.width };
            tile.across = (least.min(MOST_THREADS / tile.width) / tile.slices).max(1);
            while tile.across > 1 && tile.shared_bytes() > gpu.shared_bytes {
                tile.across /= 2;
            }
            let is_even = !tile.keeps_step || chunks.is_multiple_of(tile.slices);
            if tile.slices == 1 || (is_even && tile.shared_bytes() <= gpu.shared_bytes) {
                return tile;
            }
            // Of the counts whose longest slice is as long, the least. Lanes add up across a power of two.
            let fewer = chunks.div_ceil(chunks.div_ceil(tile.slices - 1));
            tile.slices = if tile.side().is_some() { fewer } else { tile.slices / 2 };
        }
    }

    /// A tile of one crew.
    fn crew(&self, gpu: Gpu, knobs: &Knobs) -> Tile {
        let (is_fast, tokens) = (self.precision == Precision::Fast && gpu.has_halves, self.tokens.min(1 << 16) as u32);
        // Dense weights need not lie near the top of f16's range, and a pair of trits is not of neighbours.
        let pairs_up = |it: &Layout| it.description().dense().is_none() && it.order() != Order::Interleaved;
        let is_inline =
            is_fast && self.has_pairs && tokens <= knobs.get(Knob::InlineTokens) && self.layouts.iter().all(pairs_up);
        let matrices = gpu.matrices.filter(|_| is_fast && !is_inline && tokens > knobs.get(Knob::LaneTokens));
        let (arithmetic, width, tokens, rows) = match matrices {
            Some(matrices) => {
                let tokens = tokens.next_power_of_two().clamp(matrices.side, knobs.get(Knob::LongTokens));
                let rows = if self.tokens <= SHORT_TOKENS as usize { Knob::ShortRows } else { Knob::LongRows };
                (Arithmetic::Matrices(matrices.side), gpu.crew(), tokens, knobs.get(rows))
            }
            None => {
                let staged = if is_fast { Arithmetic::Mixed } else { Arithmetic::Floats };
                let arithmetic = if is_inline { Arithmetic::Halves } else { staged };
                (arithmetic, TEAM, tokens.next_power_of_two().min(LANE_TOKENS), knobs.get(Knob::LaneRows))
            }
        };
        let words = self.layouts.iter().map(|&layout| held_words(layout)).fold(1, u32::max);
        let words = if tokens <= SHORT_TOKENS { 2 * words } else { words };
        let team_strips = (MOST_WORDS / words).min(MOST_SUMS * TEAM / STRIP / tokens).min(rows / STRIP * TEAM / width);
        Tile {
            arithmetic,
            width,
            strips: (width / TEAM) << team_strips.max(1).ilog2(),
            tokens,
            across: 1,
            slices: 1,
            shares_tokens: false,
            keeps_step: if is_inline {
                !Target::Portable(gpu).has_warps()
            } else {
                matrices.is_some() && !gpu.crews_are_planes()
            },
        }
    }
}
