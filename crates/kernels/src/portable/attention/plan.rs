//! Chooses attention's kernel, its tile, and the splits of the keys.

use super::Variant;
use super::source::CHUNK;
use crate::Target;
use crate::attention::{Operand, Problem};
use crate::portable::values::CELL_BYTES;
use crate::portable::{Gpu, Knob, Knobs};
use kukri_formats::DType;

/// A lane's chunks of queries and sums, and those of the cache that are on their way, beyond which it would spill.
const MOST_HELD_CHUNKS: u32 = 16;
const MOST_LOADED_CHUNKS: u32 = 16;
/// The same for a crew's matrices, as the size of a head.
const MOST_MATRIX_SIZE: u32 = 256;
/// Heads are padded to a multiple of this for matrices, so that fewer kernels serve them all.
const SIZE_STEP: u32 = 32;
/// Of a block without matrices, unless the cache is short.
const THREADS: u32 = 128;
const MOST_SPLITS: u32 = 64;
/// Fewer would not repay the launch that merges them.
const LEAST_SPLITS: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tile {
    Vector(VectorTile),
    Matrices(MatrixTile),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VectorTile {
    pub threads: u32,
    /// Of a team.
    pub lanes: u32,
    /// A team's.
    pub rows: u32,
    /// That a team loads at once.
    pub keys: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixTile {
    pub side: u32,
    /// The threads of a crew.
    pub width: u32,
    pub crews: u32,
    pub keys: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Plan {
    pub tile: Tile,
    pub variant: Variant,
    /// A block's.
    pub rows: u32,
    pub walkers: u32,
    pub splits: u32,
}

impl Tile {
    pub(crate) fn threads(self) -> u32 {
        match self {
            Tile::Vector(tile) => tile.threads,
            Tile::Matrices(tile) => tile.threads(),
        }
    }
}

impl VectorTile {
    pub(super) fn teams(self) -> u32 {
        self.threads / self.lanes
    }

    /// A lane's, of one row.
    pub(super) fn chunks(self, operand: Operand) -> u32 {
        operand.size.div_ceil(CHUNK * self.lanes)
    }

    fn shared_bytes(self, variant: Variant) -> u32 {
        (self.threads * self.chunks(variant.v) * CHUNK + 2 * self.teams() * self.rows) * size_of::<f32>() as u32
    }
}

impl MatrixTile {
    pub(super) fn threads(self) -> u32 {
        self.crews * self.width
    }

    pub(super) fn rows(self) -> u32 {
        self.crews * self.side
    }

    /// That own a row's scores.
    pub(super) fn lanes(self) -> u32 {
        self.width / self.side
    }

    /// Such a lane's chunks of a tile.
    pub(super) fn turns(self) -> u32 {
        self.keys / CHUNK / self.lanes()
    }

    /// From one row of so many halves to the next, in cells. Odd, so that their banks differ.
    pub(super) fn pitch(halves: u32) -> u32 {
        halves / CHUNK + 1
    }

    pub(super) fn float_pitch(self) -> u32 {
        MatrixTile::pitch(2 * self.keys)
    }

    pub(super) fn row_cells(self, variant: Variant) -> u32 {
        self.rows().max(self.keys) * MatrixTile::pitch(variant.k.size.max(variant.v.size))
    }

    pub(super) fn weight_cells(self) -> u32 {
        self.rows() * MatrixTile::pitch(self.keys)
    }

    pub(super) fn float_cells(self) -> u32 {
        self.rows() * self.float_pitch()
    }

    /// The last takes the stores that mean nothing.
    pub(super) fn marks(self) -> u32 {
        self.keys + 4
    }

    fn shared_bytes(self, variant: Variant) -> u32 {
        let cells = self.row_cells(variant) + self.weight_cells() + self.float_cells();
        cells * CELL_BYTES + (self.rows() + self.marks()) * size_of::<u32>() as u32
    }
}

impl Variant {
    fn padded(self, step: u32) -> Variant {
        let pad = |operand: Operand| Operand { size: operand.size.next_multiple_of(step), ..operand };
        Variant { q: pad(self.q), k: pad(self.k), v: pad(self.v), ..self }
    }
}

impl Plan {
    pub fn new(problem: &Problem, variant: Variant, gpu: Gpu, knobs: &Knobs) -> Plan {
        Plan::on_matrices(problem, variant.padded(SIZE_STEP), gpu, knobs)
            .unwrap_or_else(|| Plan::on_vectors(problem, variant, gpu, knobs))
    }

    fn on_matrices(problem: &Problem, variant: Variant, gpu: Gpu, knobs: &Knobs) -> Option<Plan> {
        // The other dense types have too wide a range for f16.
        let fits = |it: Operand| it.dense().is_none_or(|dtype| dtype == DType::F16) && it.size <= MOST_MATRIX_SIZE;
        let is_tiled = problem.queries * problem.group > knobs.get(Knob::VectorRows);
        let (side, width) = (gpu.matrices.filter(|_| is_tiled && fits(variant.k) && fits(variant.v))?.side, gpu.crew());
        let (crews, keys, least_keys) = (knobs.get(Knob::TileCrews), knobs.get(Knob::TileKeys), CHUNK * width / side);
        let tiles = [(crews, keys), (crews, 32), (crews / 2, 32), (1, 32)];
        let tiles = tiles.map(|(crews, keys)| MatrixTile { side, width, crews, keys: keys.max(least_keys) });
        let tile = tiles.into_iter().find(|tile| tile.shared_bytes(variant) <= gpu.shared_bytes)?;
        let plan = Plan { tile: Tile::Matrices(tile), variant, rows: tile.rows(), walkers: 1, splits: 1 };
        // A crew has twice a plane's registers, and more work to hide its waiting behind.
        Some(plan.split(problem, knobs.get(Knob::AttendingPlanes) / 2 / tile.crews, tile.keys))
    }

    fn on_vectors(problem: &Problem, variant: Variant, gpu: Gpu, knobs: &Knobs) -> Plan {
        let lanes = variant.k.size.div_ceil(CHUNK).next_power_of_two().min(Target::Portable(gpu).plane());
        let mask = variant.mask.map(|mask| Operand { aligned: false, ..mask });
        let variant = Variant { mask, ..variant.padded(CHUNK * lanes) };
        let (rows, busy) = (problem.queries * problem.group, knobs.get(Knob::AttendingPlanes));
        let chunks = (variant.k.size + variant.v.size) / CHUNK / lanes;
        let within = |wanted: u32, most: u32| 1 << wanted.min(most / chunks).max(1).ilog2();
        let mut tile = VectorTile {
            threads: THREADS,
            lanes,
            rows: within(rows.next_power_of_two().min(knobs.get(Knob::TeamRows)), MOST_HELD_CHUNKS),
            keys: within(knobs.get(Knob::TeamKeys), MOST_LOADED_CHUNKS / if lanes < 16 { 2 } else { 1 }),
        };
        // A second launch would cost more than a short cache does, so large blocks take fewer rows and all the keys.
        let short_planes = knobs.get(Knob::ShortCachePlanes);
        let is_short = problem.likely_keys <= knobs.get(Knob::ShortCacheKeys)
            && rows <= knobs.get(Knob::VectorRows)
            && problem.caches * rows * short_planes <= busy;
        if is_short {
            tile = VectorTile { threads: short_planes * 32, rows: 1, ..tile };
            while tile.shared_bytes(variant) > gpu.shared_bytes {
                tile.threads /= 2;
            }
            return Plan { tile: Tile::Vector(tile), variant, rows: 1, walkers: tile.teams(), splits: 1 };
        }
        while tile.shared_bytes(variant) > gpu.shared_bytes {
            tile.threads /= 2;
        }
        let across = rows.div_ceil(tile.rows).next_power_of_two().min(tile.teams());
        let (rows, walkers) = (across * tile.rows, tile.teams() / across);
        let plan = Plan { tile: Tile::Vector(tile), variant, rows, walkers, splits: 1 };
        plan.split(problem, busy * 32 / tile.threads, tile.teams() * tile.keys)
    }

    /// Until there are so many `blocks`, each with at least so many `keys`.
    fn split(self, problem: &Problem, blocks: u32, keys: u32) -> Plan {
        let splits = (blocks / self.blocks(problem)).min(problem.keys.div_ceil(keys)).min(MOST_SPLITS);
        Plan { splits: if splits < LEAST_SPLITS { 1 } else { splits }, ..self }
    }

    pub fn row_tiles(&self, problem: &Problem) -> u32 {
        (problem.queries * problem.group).div_ceil(self.rows)
    }

    pub fn blocks(&self, problem: &Problem) -> u32 {
        problem.caches * self.row_tiles(problem) * self.splits
    }
}
