//! Plans for up to 16 queries. The figures behind their choices are an H100's.
//!
//! The order of the sums is set by a tile's keys, its teams, whether it is direct, and the splits. Those depend on
//! neither the queries nor the keys. How warps and blocks are arranged to find the sums may depend on both.

use super::WarpTile;
use super::halves::STRIP;
use super::plan::{Problem, Tile};
use super::variant::Route;
use crate::linear::Gpu;

/// The cache on its way to a multiprocessor that keeps DRAM busy.
const FLYING_BYTES: u32 = 64 << 10;
const TEAM_WARPS: u32 = 4;
const MAX_STAGES: u32 = 4;
/// The values in a team's tile of keys and values. Larger tiles would share a short context worse.
const TEAM_TILE_VALUES: u32 = 8192;
/// Splits are added until the waves of blocks are this full.
const FULL_WAVES: f64 = 0.85;
/// The most blocks in a cluster on Hopper, which is twice what every card with clusters allows.
const WIDE_CLUSTER: u32 = 2 * Gpu::MAX_CLUSTER as u32;
/// Hopper has at most this many groups of multiprocessors.
const MAX_GROUPS: u32 = 8;

impl Problem {
    /// For 16 queries. Many rows come first, so that the cache is read once, and then many warps.
    pub(super) fn team_tiles(&self, gpu: &Gpu) -> Vec<WarpTile> {
        let (size, decodes) = (self.variant.k.size + self.variant.v.size, self.variant.takes(Route::Decoded));
        // Four teams leave a thread 128 registers, too few before Hopper and for decoding large heads. Where there is
        // little to do for each byte, two are faster, with half as much to merge.
        let is_tight = gpu.architecture.major < 9 || (decodes && size > 256) || (self.is_copied() && size > 128);
        let mut tiles = self.direct_tiles();
        for value_warps in [1, 2, 4] {
            for teams in [4, 2, 1].into_iter().skip(is_tight.into()) {
                for keys in [32, 16].into_iter().filter(|&keys| keys == 16 || keys * size <= TEAM_TILE_VALUES) {
                    let flying = if decodes { 1 } else { FLYING_BYTES.div_ceil(teams * keys * self.key_bytes()) };
                    let row_warps = TEAM_WARPS / value_warps;
                    let tile = |stages| WarpTile { keys, teams, row_warps, value_warps, stages, ..WarpTile::PLAIN };
                    tiles.extend((2..=MAX_STAGES.min(1 + flying)).rev().map(tile));
                }
            }
        }
        tiles
    }

    /// Teams of two warps, since each decodes for itself.
    fn direct_tiles(&self) -> Vec<WarpTile> {
        let (k, v) = (self.variant.k, self.variant.v);
        let suits =
            !self.is_copied() && [k, v].iter().all(|cache| cache.route() == Route::Copied || cache.suits_quads());
        let keys = if k.size + v.size > 256 { 16 } else { 32 };
        let tile = |(strips, value_warps)| WarpTile {
            keys,
            teams: 4,
            row_warps: 2 / value_warps,
            strips,
            value_warps,
            direct: true,
            ..WarpTile::PLAIN
        };
        let tiles = [(2, 1), (1, 1), (1, 2)].map(tile).into_iter();
        tiles.filter(|tile| suits && v.size.is_multiple_of(128 * tile.value_warps)).collect()
    }

    /// Half of the card reads a cache at full speed if it is only copied, so there the splits may shrink to a cluster.
    pub(super) fn splits_of_few(&self, tile: Tile, gpu: &Gpu) -> u32 {
        let splits = splits_that_fill(self.caches * self.group.div_ceil(tile.rows()), gpu);
        let shrinks = self.is_copied() && has_wide_clusters(gpu) && splits / 2 <= WIDE_CLUSTER;
        if shrinks { splits.min(WIDE_CLUSTER) } else { splits }
    }

    /// The same sums as the tile's, for the queries and keys that there are.
    pub(super) fn arranged(&self, tile: WarpTile, splits: u32, gpu: &Gpu) -> WarpTile {
        let needed = (self.group * self.queries).div_ceil(STRIP).next_power_of_two();
        let strips = needed.min(tile.strips);
        let narrow = WarpTile { strips, row_warps: (needed / strips).min(tile.row_warps), ..tile };
        if tile.direct {
            let deeper = WarpTile { stages: 3, ..narrow };
            let fits = deeper.shared_bytes(self.variant) <= gpu.block_shared_bytes();
            if narrow.team_warps() == 1 && fits { deeper } else { narrow }
        } else if self.is_copied() && has_wide_clusters(gpu) && !self.is_long(gpu) {
            self.clustered(narrow, splits, gpu).unwrap_or(narrow)
        } else {
            tile
        }
    }

    /// One launch, in half of each multiprocessor. The products on either side load their weights in the other half.
    fn clustered(&self, tile: WarpTile, splits: u32, gpu: &Gpu) -> Option<WarpTile> {
        let has_shape = tile.teams > 1 && self.group * self.queries <= tile.rows() && tile.warps() <= 4;
        if !has_shape || !splits.is_power_of_two() || !(2..=WIDE_CLUSTER).contains(&splits) {
            return None;
        }
        let (is_crowded, is_lone) =
            (self.caches * splits > gpu.multiprocessors / 2, tile.warps() == 2 && tile.teams == 2);
        // Second warps shorten a tile's wait, on schedulers that would be idle.
        let value_warps = if is_lone && self.variant.v.size.is_multiple_of(128) { 2 } else { tile.value_warps };
        let stages = 2..=if is_crowded && tile.row_warps == 1 { 2 } else { 3 };
        let mut tiles = stages.rev().map(|stages| WarpTile { cluster: splits, value_warps, stages, ..tile });
        tiles.find(|tile| tile.shared_bytes(self.variant) + Gpu::RESERVED_BYTES <= gpu.shared_bytes / 2)
    }

    /// Whether the cache is likely to take much longer to read than a kernel takes to start.
    pub fn is_long(&self, gpu: &Gpu) -> bool {
        let bytes = u64::from(self.caches).saturating_mul(u64::from(self.likely_keys) * u64::from(self.key_bytes()));
        bytes > u64::from(gpu.l2_bytes / 2)
    }

    fn is_copied(&self) -> bool {
        [self.variant.k, self.variant.v].iter().all(|cache| cache.route() == Route::Copied)
    }
}

/// With more clusters of half the size than groups, some group holds two of them.
fn has_wide_clusters(gpu: &Gpu) -> bool {
    gpu.runs_hopper_kernels() && gpu.clusters[Gpu::MAX_CLUSTER - 1] > MAX_GROUPS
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
