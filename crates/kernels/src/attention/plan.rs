//! Which kernel attends, in what tiles and how many splits: a pure function of the problem and the GPU.

use super::variant::{Route, Variant};
use super::{HopperTile, WarpTile};
use crate::linear::{Gpu, REPRODUCIBLE_TOKENS};

/// The cache on its way to a multiprocessor that keeps DRAM busy.
const FLYING_BYTES: u32 = 64 << 10;
const TEAM_WARPS: u32 = 4;
const MAX_STAGES: u32 = 4;
/// The values in a team's tile of keys and values, for a few queries. Larger tiles would share a short context worse.
const TEAM_TILE_VALUES: u32 = 8192;
/// Splits are added until the waves of blocks are this full.
const FULL_WAVES: f64 = 0.85;
/// A shorter split of a prompt's keys costs more to merge than it saves.
const MIN_SPLIT_TILES: u32 = 4;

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
    /// Up to 16 queries, the tile and the splits depend on neither the queries nor the keys.
    pub fn plan(&self, gpu: &Gpu) -> Plan {
        let tile = self.tiles(gpu).next().expect("the smallest tile fits every head and format");
        self.plan_with(tile, gpu)
    }

    pub fn plan_with(&self, tile: Tile, gpu: &Gpu) -> Plan {
        let splits = if self.is_few() {
            splits_that_fill(self.caches * self.group.div_ceil(tile.rows()), gpu)
        } else {
            let most = (self.keys / (MIN_SPLIT_TILES * tile.keys())).max(1);
            (gpu.multiprocessors / (self.caches * self.row_tiles(tile))).clamp(1, most)
        };
        let split_bytes = u64::from(self.keys.div_ceil(splits).max(1)) * u64::from(self.key_bytes());
        let section = (u64::from(gpu.staying_bytes()) / split_bytes).clamp(1, (self.caches * splits).into()) as u32;
        Plan { tile, splits, section, blocks: matches!(tile, Tile::Hopper(_)).then_some(gpu.multiprocessors) }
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

    fn is_few(&self) -> bool {
        self.queries <= REPRODUCIBLE_TOKENS
    }

    /// Of one key and its value.
    fn key_bytes(&self) -> u32 {
        self.variant.k.row_bytes() + self.variant.v.row_bytes()
    }

    fn suits_hopper(&self, gpu: &Gpu) -> bool {
        gpu.runs_hopper_kernels() && !self.is_few() && self.mappable && !self.variant.takes(Route::Converted)
    }

    fn hopper_tiles(&self) -> Vec<HopperTile> {
        let tiles = [128, 96, 64, 32].into_iter().flat_map(|keys| [2, 3].map(|stages| HopperTile { keys, stages }));
        tiles.filter(|tile| tile.has_registers(self.variant)).collect()
    }

    /// Many warps come first, since decoding needs them, and then many rows.
    fn team_tiles(&self, gpu: &Gpu) -> Vec<WarpTile> {
        let (size, mut tiles) = (self.variant.k.size + self.variant.v.size, Vec::new());
        // Four teams leave a thread 128 registers, too few before Hopper and for decoding large heads.
        let is_tight = gpu.architecture.major < 9 || (self.variant.takes(Route::Decoded) && size > 256);
        for teams in [4, 2, 1].into_iter().skip(is_tight.into()) {
            for value_warps in [1, 2, 4] {
                for keys in [64, 32, 16].into_iter().filter(|&keys| keys == 16 || keys * size <= TEAM_TILE_VALUES) {
                    let most = (1 + FLYING_BYTES.div_ceil(teams * keys * self.key_bytes())).min(MAX_STAGES);
                    let row_warps = TEAM_WARPS / value_warps;
                    let tile = |stages| WarpTile { keys, teams, row_warps, strips: 1, value_warps, stages };
                    tiles.extend((2..=most).rev().map(tile));
                }
            }
        }
        tiles
    }

    /// Two strips halve a warp's reads of shared memory, which GeForce cards' slower tensor cores do not need.
    fn prompt_tiles(&self, gpu: &Gpu) -> Vec<WarpTile> {
        let is_long =
            u64::from(self.caches) * u64::from(self.group * self.queries) >= 512 * u64::from(gpu.multiprocessors);
        let paired = (is_long && !gpu.architecture.prefers_int8()).then_some((8, 2, 1));
        let shapes = paired.into_iter().chain([(8, 1, 1), (4, 1, 2), (2, 1, 4), (1, 1, 4)]);
        let tiles = shapes.flat_map(|(row_warps, strips, value_warps)| {
            [64, 32, 16].map(|keys| WarpTile { keys, teams: 1, row_warps, strips, value_warps, stages: 2 })
        });
        tiles.filter(|tile| tile.strips == 1 || tile.keys > 16).collect()
    }
}

/// The most splits that one wave holds, or more if that leaves it too empty.
fn splits_that_fill(items: u32, gpu: &Gpu) -> u32 {
    let slots = u64::from(gpu.multiprocessors);
    let is_full = |splits: &u32| {
        let blocks = u64::from(items) * u64::from(*splits);
        blocks as f64 >= FULL_WAVES * blocks.next_multiple_of(slots) as f64
    };
    ((gpu.multiprocessors / items).max(1)..).find(is_full).expect("seven waves are full enough")
}
