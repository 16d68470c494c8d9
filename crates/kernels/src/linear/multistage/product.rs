//! The kernel that multiplies: a block sums one tile of outputs over its share of K.
//!
//! Chunk `c` belongs to slice `c % slices`, and a share is as many neighbouring slices as a block has teams.

use super::ring::Ring;
use super::tile::{Memory, Tile};
use super::{halves, int8};
use crate::Shape;
use crate::arguments::arguments;
use crate::linear::epilogue::Epilogue;
use crate::linear::fragment::Decoder;
use crate::linear::job::Job;
use crate::linear::rescale::Rescale;
use crate::linear::ring::{part_start, remaining};
use crate::linear::{Product, Staging, reduction};
use crate::packed::STRIP;
use crate::ptx::*;
use cubecl::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductKernel {
    pub tile: Tile,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
    /// Whether another kernel staged the tokens from f32.
    pub staged: bool,
    /// How each block stages a single token for itself instead.
    pub inline: Option<Staging>,
    /// Whether the jobs come from a table.
    pub listed: bool,
    /// Whether each row of a batch is a job instead.
    pub direct: bool,
}

impl Tile {
    /// Where two blocks have the registers, the next product's can load its weights beside this one's.
    pub(super) fn shape(self, decoder: Decoder) -> Shape {
        let [alone, paired] = [1, 2].map(|resident| Shape::new("kukri_multistage", self.warps() * 32, resident));
        if self.registers(decoder) <= paired.registers { paired } else { alone }
    }
}

impl ProductKernel {
    pub(super) fn shape(self) -> Shape {
        self.tile.shape(self.decoder)
    }

    pub(super) fn memory(self) -> Memory {
        self.tile.memory(self.decoder.layout)
    }
}

arguments! {
    pub struct Arguments {
        /// With several shares, its output has room for each one's strips, side by side.
        pub product: Product,
        pub shares: u32,
        pub jobs: u32,
    }
}

/// A block's part of the product.
#[derive(CubeType)]
pub struct Corner {
    /// The first strip's tile in the first chunk.
    pub weights: u64,
    pub first_strip: u32,
    pub strips: u32,
    pub first_token: u32,
    pub tokens: u32,
    pub share: u32,
    pub shares: u32,
}

#[cube]
impl Corner {
    fn new(job: &Job, part: u32, shares: u32, #[comptime] kernel: ProductKernel) -> Corner {
        let (product, tile_bytes) = (&job.product, comptime![u64::from(kernel.decoder.layout.tile_bytes())]);
        let first_strip = part_start(part, product.row_parts, product.strips);
        Corner {
            weights: product.weights + u64::cast_from(first_strip) * tile_bytes,
            first_strip,
            strips: part_start(part + 1, product.row_parts, product.strips) - first_strip,
            first_token: job.first_token,
            tokens: remaining(job.first_token, product.output.m, comptime![kernel.tile.tokens()]),
            share: CUBE_POS_X % shares,
            shares,
        }
    }
}

/// Jobs go in bands whose activations stay in L2 while all the weights stream past.
#[cube]
pub fn product(arguments: &Arguments, #[comptime] kernel: ProductKernel) {
    launch_dependents();
    let product = &arguments.product;
    let (index, band_blocks) = (CUBE_POS_X / arguments.shares, product.row_parts * product.band_tiles);
    let (band_start, in_band) = (index / band_blocks * product.band_tiles, index % band_blocks);
    let width = min(product.band_tiles, arguments.jobs - band_start);
    let (part, number) = (in_band / width, band_start + in_band % width);
    if comptime![kernel.direct] {
        let job = product.direct_job(number);
        let corner = Corner::new(&job, part, arguments.shares, kernel);
        if job.has_tokens() {
            multiply(&job.product, &corner, kernel);
        } else {
            let (first, end) = (corner.first_strip * STRIP, (corner.first_strip + corner.strips) * STRIP);
            job.product.output.clear(0u32, first, end, comptime![kernel.epilogue.y]);
        }
    } else {
        let job = product.job(number, comptime![kernel.tile.tokens()], comptime![kernel.listed]);
        if comptime![!kernel.listed] || job.has_tokens() {
            multiply(&job.product, &Corner::new(&job, part, arguments.shares, kernel), kernel);
        }
    }
}

#[cube]
fn multiply(product: &Product, corner: &Corner, #[comptime] kernel: ProductKernel) {
    let (tile, shared) = (comptime![kernel.tile], declare_shared());
    let ring = Ring::new(shared, product, corner, kernel);
    let first_token = corner.first_token + ring.own_token;

    ring.start_weights(product, corner);
    let rescale = if comptime![tile.inline] {
        Rescale::of_one(product, ring.stage_token(product, kernel))
    } else {
        Rescale::load(product, first_token, comptime![tile.tokens() / tile.token_warps], comptime![kernel.staged])
    };
    ring.start_activations(product, corner);

    // Strip by strip, the pieces of each.
    let (strips, pieces) = comptime![(tile.warp_strips as usize, tile.pieces as usize)];
    let mut sums = Array::<F32x4>::new(comptime![strips * pieces]);
    #[unroll]
    for i in 0..comptime![strips * pieces] {
        sums[i] = F32x4::new(0f32);
    }
    if comptime![tile.int8] {
        int8::sum(&mut sums, &ring, product, corner, kernel);
    } else {
        halves::sum(&mut sums, &ring, product, corner, kernel);
    }
    wait_for_copies(0u32);
    if comptime![tile.teams > 1] {
        sync_cube();
    }

    let first_strip = corner.first_strip + corner.share * product.strips;
    let (reduction, epilogue) = comptime![(tile.reduction(), kernel.epilogue)];
    #[unroll]
    for index in 0..strips {
        let mut totals = Sequence::<F32x4>::new();
        #[unroll]
        for piece in 0..pieces {
            totals.push(rescale.apply(sums[comptime![index * pieces + piece]], comptime![piece as u32]));
        }
        let strip = ring.own_strip + comptime![index as u32];
        if comptime![tile.teams > 1] {
            reduction::send(shared, &totals, strip, warp_index() / comptime![tile.team_warps()], reduction);
        } else if strip < corner.strips {
            product.output.store(&totals, first_strip + strip, first_token, epilogue);
        }
    }
    if comptime![tile.teams > 1] {
        reduction::finish(shared, &product.output, first_strip, corner.strips, first_token, reduction, epilogue);
    }
}
