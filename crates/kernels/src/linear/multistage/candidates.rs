//! The plans that are valid for a problem: those whose tiles fit the registers and whose rings fit shared memory.

use super::work::Work;
use super::{Plan, Tile};
use crate::linear::Gpu;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::planner::REPRODUCIBLE_TOKENS;

/// What a GeForce card has on a multiprocessor. No block takes more on any card.
const SHARED_BYTES: u32 = 100 << 10;
const MAX_STAGES: u32 = 8;
/// With more tokens a product is too long for loading ahead to matter.
const AHEAD_TOKENS: u32 = 32;

/// A warp's strips and pieces.
const WARP_SHAPES: [(u32, u32); 14] =
    [(1, 1), (2, 1), (1, 2), (2, 2), (1, 4), (2, 4), (4, 4), (2, 6), (4, 6), (1, 8), (2, 8), (4, 8), (2, 12), (2, 16)];
const ROW_WARPS: [u32; 9] = [1, 2, 3, 4, 6, 7, 8, 14, 16];
/// The warps that take different tokens, and the teams.
const COLUMN_WARPS: [(u32, u32); 7] = [(1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (1, 8), (1, 16)];
const SPLITS: [u32; 6] = [1, 2, 3, 4, 6, 8];

impl Work {
    pub fn candidates(&self, gpu: &Gpu) -> Vec<Plan> {
        // Hopper plans as the smallest cards do, so that what is measured there is what they run.
        let shared_bytes = if gpu.architecture.has_wgmma() { SHARED_BYTES } else { gpu.shared_bytes };
        let mut plans = Vec::new();
        for tile in self.tiles(self.quantizes(gpu)) {
            if gpu.architecture.spills_sooner() && tile.pieces == 16 && tile.teams > 1 {
                continue;
            }
            let shape = tile.shape(self.problem.decoder());
            for resident in (1..=2).filter(|resident| resident * shape.threads * shape.registers <= 1 << 16) {
                let room = (shared_bytes / resident).min(SHARED_BYTES) - Gpu::RESERVED_BYTES;
                for quarters in [1, 2, 4] {
                    if let Some(tile) = self.deepest(Tile { quarters, ..tile }, room) {
                        self.add_grids(&mut plans, tile, resident, gpu);
                    }
                }
            }
        }
        plans
    }

    /// The ways to share a tile among warps that have the registers for it, and that waste few tokens.
    fn tiles(&self, int8: bool) -> Vec<Tile> {
        let (all_pieces, decoder, inline) = (self.tokens().div_ceil(PIECE_TOKENS), self.problem.decoder(), self.inline);
        let suits = |pieces: u32, token_warps: u32| match self.groups {
            _ if pieces * token_warps > all_pieces.next_power_of_two() || (int8 && pieces == 1) => false,
            Some(_) => pieces > 2 || token_warps == 1,
            None => pieces > 2 || (self.tokens() <= REPRODUCIBLE_TOKENS && pieces == all_pieces),
        };
        let mut tiles = Vec::new();
        for (warp_strips, pieces) in WARP_SHAPES {
            for (token_warps, teams) in COLUMN_WARPS.into_iter().filter(|warps| suits(pieces, warps.0)) {
                let tile = |row_warps| Tile {
                    warp_strips,
                    pieces,
                    row_warps,
                    token_warps,
                    teams,
                    quarters: 1,
                    stages: 2,
                    int8,
                    inline,
                };
                // Each of a multiprocessor's four schedulers should have about as many warps.
                let is_even = |tile: &Tile| matches!(tile.warps(), 4 | 7 | 8 | 12 | 14 | 16);
                let fits = |tile: &Tile| tile.registers(decoder) <= tile.shape(decoder).registers;
                tiles.extend(ROW_WARPS.map(tile).into_iter().filter(is_even).filter(fits));
            }
        }
        tiles.retain(|tile| tile.teams <= self.problem.chunks());
        tiles
    }

    /// With as many stages as `room` holds, if that is two at least.
    fn deepest(&self, tile: Tile, room: u32) -> Option<Tile> {
        let fits = |tile: &Tile| tile.memory(self.problem.layout).bytes(self.problem.chunks()) <= room;
        (2..=MAX_STAGES).map(|stages| Tile { stages, ..tile }).take_while(fits).last()
    }

    fn add_grids(&self, plans: &mut Vec<Plan>, tile: Tile, resident: u32, gpu: &Gpu) {
        let (problem, jobs, slots) = (&self.problem, self.jobs(tile.tokens()), gpu.multiprocessors * resident);
        let fewest_parts = problem.strips().div_ceil(tile.strips());
        // Blocks that start early go wherever they find room, so they would crowd some multiprocessors and leave others idle.
        let exclusive = if gpu.architecture.has_dependent_launch() { gpu.shared_bytes / (resident + 1) } else { 0 };
        let shared_bytes = tile.memory(problem.layout).bytes(problem.chunks()).max(exclusive);
        let plan = Plan { tile, row_parts: fewest_parts, split: 1, band_tiles: 1, resident, shared_bytes };
        if self.groups.is_some() {
            return plans.push(plan);
        }
        let widest_band =
            (u64::from(gpu.staying_bytes()) / (u64::from(tile.tokens()) * u64::from(problem.k) * 2)).max(2) as u32;
        let band_tiles = jobs.div_ceil(jobs.div_ceil(widest_band));
        for split in SPLITS {
            let plan = Plan { split, band_tiles, ..plan };
            let blocks = plan.blocks(jobs);
            // Splitting is for filling the card, which also bounds the scratch.
            if split > 1 && (blocks > 2 * u64::from(slots) || split * tile.teams > problem.chunks()) {
                break;
            }
            let dealt =
                |room: u32| Plan { row_parts: (room / (jobs * split)).clamp(fewest_parts, problem.strips()), ..plan };
            if resident == 1 || dealt(slots).blocks(jobs) > u64::from(gpu.multiprocessors) {
                plans.push(dealt(slots));
            }
            // With one block on every multiprocessor, the next product's loads its weights in the other half.
            let half = dealt(gpu.multiprocessors);
            if resident == 2
                && split == 1
                && half.blocks(jobs) == u64::from(gpu.multiprocessors)
                && self.tokens() <= AHEAD_TOKENS
                && exclusive > 0
            {
                plans.push(half);
            }
        }
    }
}
