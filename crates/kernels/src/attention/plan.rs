//! Which kernel attends, in what tiles and how many splits: a pure function of the problem and the GPU.

use super::variant::{Route, Variant};
use super::{HopperTile, WarpTile};
use crate::linear::{Gpu, REPRODUCIBLE_TOKENS};

/// What all blocks ask L2 for while the previous kernel ends.
const PREFETCHED_BYTES: u32 = 8 << 20;
/// A mask's summaries become coarser rather than outgrow this, which holds those of 40,000 queries and keys.
const SUMMARY_BYTES: u32 = 8 << 20;
/// A shorter split of a prompt's keys costs more to merge than it saves.
const MIN_SPLIT_TILES: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// With its output, as if there were one split.
    pub variant: Variant,
    /// The KV heads of all the batch.
    pub caches: u32,
    pub group: u32,
    pub queries: u32,
    /// The most keys that one query can see.
    pub keys: u32,
    /// How many it likely sees, where only the device knows.
    pub likely_keys: u32,
    /// Whether tensor maps can describe the caches.
    pub mappable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tile {
    Warps(WarpTile),
    Hopper(HopperTile),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub tile: Tile,
    /// Items that share a tile of rows, each with its own keys.
    pub splits: u32,
    /// Caches, or splits of them, whose items run together.
    pub section: u32,
    /// Persistent blocks, or none where each item has its own.
    pub blocks: Option<u32>,
    /// The least shared memory that a block takes, to keep others off its multiprocessor.
    pub reserved_bytes: u32,
    /// The tiles that each team asks L2 for, before the previous kernel has ended.
    pub prefetched_tiles: u32,
    /// The room for a mask's summaries. Each tile of rows has one in any case.
    pub summary_bytes: u32,
}

impl Plan {
    /// Whether the main kernel writes the output.
    pub(super) fn is_merged(&self) -> bool {
        self.splits == 1 || matches!(self.tile, Tile::Warps(tile) if tile.cluster > 1)
    }
}

impl Tile {
    pub fn rows(self) -> u32 {
        match self {
            Tile::Warps(tile) => tile.rows(),
            Tile::Hopper(_) => HopperTile::ROWS,
        }
    }

    pub fn keys(self) -> u32 {
        match self {
            Tile::Warps(tile) => tile.keys,
            Tile::Hopper(tile) => tile.keys,
        }
    }

    pub(super) fn teams(self) -> u32 {
        if let Tile::Warps(tile) = self { tile.teams } else { 1 }
    }

    pub fn shared_bytes(self, variant: Variant) -> u32 {
        match self {
            Tile::Warps(tile) => tile.shared_bytes(variant),
            Tile::Hopper(tile) => tile.shared_bytes(variant),
        }
    }
}

impl Problem {
    /// Up to 16 queries, the order of the sums depends on neither the queries nor the keys.
    pub fn plan(&self, gpu: &Gpu) -> Plan {
        let tile = self.tiles(gpu).next().expect("the smallest tile fits every head and format");
        self.plan_with(tile, gpu)
    }

    /// `tile` is one of [`Problem::tiles`].
    pub fn plan_with(&self, tile: Tile, gpu: &Gpu) -> Plan {
        let splits = if self.is_few() {
            self.splits_of_few(tile, gpu)
        } else {
            let most = (self.keys / (MIN_SPLIT_TILES * tile.keys())).max(1);
            (gpu.multiprocessors / (self.caches * self.row_tiles(tile))).clamp(1, most)
        };
        self.plan_in_splits(tile, splits, gpu)
    }

    pub fn plan_in_splits(&self, tile: Tile, splits: u32, gpu: &Gpu) -> Plan {
        let tile = match tile {
            Tile::Warps(tile) if self.is_few() => Tile::Warps(self.arranged(tile, splits, gpu)),
            _ => tile,
        };
        let split_bytes = u64::from(self.keys.div_ceil(splits).max(1)) * u64::from(self.key_bytes());
        let section = (u64::from(gpu.staying_bytes()) / split_bytes).clamp(1, (self.caches * splits).into()) as u32;
        let round_bytes = u64::from(self.caches * splits) * u64::from(tile.teams() * tile.keys() * self.key_bytes());
        // Asking for a row takes about as long whatever its size, and decoding leaves DRAM time to catch up.
        let most_prefetched = if self.variant.takes(Route::Decoded) { 1 } else { u64::MAX };
        let prefetched_tiles = (u64::from(PREFETCHED_BYTES) / round_bytes).min(most_prefetched) as u32;
        // Blocks that start while another kernel ends would otherwise crowd the multiprocessors that it leaves first.
        let is_alone = self.is_few() && self.is_long(gpu) && self.caches * splits <= gpu.multiprocessors;
        Plan {
            tile,
            splits,
            section,
            blocks: matches!(tile, Tile::Hopper(_)).then_some(gpu.multiprocessors),
            reserved_bytes: if is_alone { gpu.shared_bytes / 2 } else { 0 },
            prefetched_tiles: if self.is_few() { prefetched_tiles } else { 0 },
            summary_bytes: SUMMARY_BYTES,
        }
    }

    /// The tiles that fit the registers and shared memory, the most promising first.
    pub fn tiles(&self, gpu: &Gpu) -> impl Iterator<Item = Tile> {
        let (variant, room) = (self.variant, gpu.block_shared_bytes());
        let hopper = if self.suits_hopper(gpu) { self.hopper_tiles() } else { Vec::new() };
        let warps = if self.is_few() { self.team_tiles(gpu) } else { self.prompt_tiles(gpu) };
        let warps = warps.into_iter().filter(move |tile| tile.has_registers(variant)).map(Tile::Warps);
        hopper.into_iter().map(Tile::Hopper).chain(warps).filter(move |tile| tile.shared_bytes(variant) <= room)
    }

    pub(super) fn row_tiles(&self, tile: Tile) -> u32 {
        (self.group * self.queries).div_ceil(tile.rows())
    }

    pub(super) fn rows(&self) -> u32 {
        self.caches * self.group * self.queries
    }

    fn is_few(&self) -> bool {
        self.queries <= REPRODUCIBLE_TOKENS
    }

    /// Of one key and its value.
    pub(super) fn key_bytes(&self) -> u32 {
        self.variant.k.row_bytes() + self.variant.v.row_bytes()
    }

    fn suits_hopper(&self, gpu: &Gpu) -> bool {
        gpu.runs_hopper_kernels() && !self.is_few() && self.mappable && !self.variant.takes(Route::Converted)
    }

    fn hopper_tiles(&self) -> Vec<HopperTile> {
        let tiles = [128, 96, 80, 64, 32].into_iter().flat_map(|keys| [2, 3].map(|stages| HopperTile { keys, stages }));
        tiles.filter(|tile| tile.has_registers(self.variant)).collect()
    }

    /// Two strips halve a warp's reads of shared memory, which GeForce cards' slower tensor cores do not need.
    fn prompt_tiles(&self, gpu: &Gpu) -> Vec<WarpTile> {
        let is_long =
            u64::from(self.caches) * u64::from(self.group * self.queries) >= 512 * u64::from(gpu.multiprocessors);
        let spills = gpu.architecture.spills_sooner() && (self.variant.mask.is_some() || self.variant.v.size > 64);
        let paired = (is_long && !spills && !gpu.architecture.prefers_int8()).then_some((8, 2, 1));
        let shapes = paired.into_iter().chain([(8, 1, 1), (4, 1, 2), (2, 1, 4), (1, 1, 4)]);
        let tiles = shapes.flat_map(|(row_warps, strips, value_warps)| {
            [64, 32, 16].map(|keys| WarpTile { keys, row_warps, strips, value_warps, ..WarpTile::PLAIN })
        });
        // Beside a mask, two strips of 64 keys spill on an A100 if the heads are larger than that.
        let most_keys = if self.variant.mask.is_some() && self.variant.v.size > 64 { 32 } else { 64 };
        tiles.filter(|tile| tile.strips == 1 || (32..=most_keys).contains(&tile.keys)).collect()
    }
}
