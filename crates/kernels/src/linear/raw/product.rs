//! The kernel that multiplies a few tokens by raw blocks: `cp.async` and `mma.sync`.
//!
//! A block takes a run of one job's strips, in passes. In a step each of its warps multiplies one tile, and the
//! warps of a strip take neighbouring chunks, so that a row's bytes are read in long pieces. One warp of each strip
//! adds the tiles' sums in the order of K, so a result's bits do not depend on how the work was dealt.

use super::fetcher::{Fetcher, Part, Source};
use super::rows::{Stage, TileRows};
use super::tile::multiply;
use crate::Shape;
use crate::arguments::{Argument, arguments};
use crate::linear::epilogue::{Epilogue, PIECE_TOKENS};
use crate::linear::fragment::Decoder;
use crate::linear::job::Job;
use crate::linear::rescale::Rescale;
use crate::linear::ring::part_start;
use crate::linear::stage::{self, stage_token};
use crate::linear::{Product, Staging};
use crate::packed::rows::Rows;
use crate::packed::{CHUNK, Layout, STRIP};
use crate::ptx::unaligned::{GRANULE_BYTES, copy_granule};
use crate::ptx::*;
use cubecl::prelude::*;

pub(super) const CHUNK_BYTES: u32 = CHUNK * 2;
const PIECE_BYTES: u32 = 32 * 16;

/// How a block's warps share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    /// Pieces of 8 tokens.
    pub pieces: u32,
    /// Warps that take different strips.
    pub row_warps: u32,
    /// Warps that take different chunks.
    pub slices: u32,
    /// Steps that shared memory holds.
    pub stages: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductKernel {
    pub tile: Tile,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
    /// Of every chunk of every row, in bytes, up to four.
    pub alignment: u32,
    /// Whether the tokens were staged from f32.
    pub staged: bool,
    /// How each block stages its single token for itself, if it does.
    pub inline: Option<Staging>,
    /// Whether each row of a batch is a job.
    pub direct: bool,
}

arguments! {
    pub struct Arguments {
        pub product: Product,
        pub buffer: u64,
        pub rows: Rows,
        /// The most in a job.
        pub tokens: u32,
    }
}

/// Shared memory holds the staging's words, the codebook, two steps' sums, an inline token, and the stages.
impl Tile {
    pub(super) fn all(pieces: u32, layout: Layout) -> impl Iterator<Item = Tile> {
        let warps = [8, 4, 2, 1].into_iter().flat_map(|slices| [1, 2, 4, 8].map(|row_warps| (slices, row_warps)));
        let tiles = warps
            .flat_map(move |(slices, row_warps)| [2, 3, 4].map(|stages| Tile { pieces, row_warps, slices, stages }));
        tiles.filter(move |tile| tile.resident(layout) > 0)
    }

    pub(super) fn warps(self) -> u32 {
        self.row_warps * self.slices
    }

    /// The blocks that a multiprocessor has registers for: 128 for a lane, or twice that for weights of 32 bits.
    pub(super) fn resident(self, layout: Layout) -> u32 {
        (if layout.code_words() > 16 { 8 } else { 16 }) / self.warps()
    }

    pub(super) fn shape(self, layout: Layout) -> Shape {
        Shape::new("kukri_raw", 32 * self.warps(), self.resident(layout))
    }

    fn sums_start(self, layout: Layout) -> u32 {
        stage::SHARED_BYTES + layout.codebook_bytes()
    }

    fn step_sums_bytes(self) -> u32 {
        self.warps() * self.pieces * PIECE_BYTES
    }

    pub(super) fn fixed_bytes(self, layout: Layout) -> u32 {
        self.sums_start(layout) + 2 * self.step_sums_bytes()
    }

    /// The start of a stage; its tokens follow.
    pub(super) fn weights(self, layout: Layout) -> Stage {
        Stage { layout, strips: self.row_warps, chunks: self.slices }
    }

    pub(super) fn token_pitch(self) -> u32 {
        self.slices * CHUNK_BYTES + GRANULE_BYTES
    }
}

impl ProductKernel {
    /// The stages that are sent for before anything else. An inline token would queue behind more than one.
    pub(super) fn early_stages(&self) -> u32 {
        if self.inline.is_some() { 1 } else { self.tile.stages - 1 }
    }

    pub(super) fn weights(&self) -> Stage {
        self.tile.weights(self.decoder.layout)
    }

    pub(super) fn shape(&self) -> Shape {
        self.tile.shape(self.decoder.layout)
    }

    pub(super) fn define(&self, builder: &mut KernelBuilder) {
        let arguments = Arguments::declare(builder);
        raw_product::expand(&builder.scope, &arguments, *self);
    }
}

#[cube]
fn raw_product(arguments: &Arguments, #[comptime] kernel: ProductKernel) {
    launch_dependents();
    let product = &arguments.product;
    let (index, part) = (CUBE_POS_X / product.row_parts, CUBE_POS_X % product.row_parts);
    let part = Part {
        first_strip: part_start(part, product.row_parts, product.strips),
        end_strip: part_start(part + 1, product.row_parts, product.strips),
    };
    if comptime![kernel.direct] {
        let job = product.direct_job(index);
        if job.has_tokens() {
            take(arguments, &job, &part, kernel);
        } else {
            job.product.output.clear(
                0u32,
                part.first_strip * STRIP,
                part.end_strip * STRIP,
                comptime![kernel.epilogue.y],
            );
        }
    } else {
        let job = product.job(index, comptime![kernel.tile.pieces * PIECE_TOKENS], comptime![kernel.epilogue.listed]);
        if job.has_tokens() {
            take(arguments, &job, &part, kernel);
        }
    }
}

#[cube]
fn take(arguments: &Arguments, job: &Job, part: &Part, #[comptime] kernel: ProductKernel) {
    let (tile, layout, inline) = comptime![(kernel.tile, kernel.decoder.layout, kernel.inline.is_some())];
    let (product, shared, warp) = (&job.product, declare_shared(), warp_index());
    let (strip, slice) = (warp % comptime![tile.row_warps], warp / comptime![tile.row_warps]);
    let (codebook, token) = (shared + stage::SHARED_BYTES, shared + comptime![tile.fixed_bytes(layout)]);
    let source = Source::new(arguments, job, token, kernel);
    let mut fetcher = Fetcher::new(part);
    start(&mut fetcher, &source, part, product.codebook, codebook, kernel);
    let rescale = if comptime![inline] {
        Rescale::of_one(
            product,
            stage_token::<u32>(&product.input, 0u32, token, shared, comptime![kernel.inline.unwrap()]),
        )
    } else {
        Rescale::load(product, job.first_token, comptime![tile.pieces * PIECE_TOKENS], comptime![kernel.staged])
    };
    for _stage in comptime![kernel.early_stages()]..comptime![tile.stages - 1] {
        fetcher.fetch(&source, part, kernel);
    }

    let pieces = comptime![tile.pieces as usize];
    let mut totals = Array::<F32x4>::new(pieces);
    #[unroll]
    for piece in 0..pieces {
        totals[piece] = F32x4::new(0f32);
    }
    let sums = shared + comptime![tile.sums_start(layout)] + lane_index() * 16;
    let mut step = Fetcher::new(part);
    let mut parity = 0u32;
    let mut begun = false;
    loop {
        wait_for_copies(comptime![tile.stages - 2]);
        sync_cube();
        fetcher.fetch(&source, part, kernel);
        if begun && slice == 0 {
            let earlier = sums + (parity ^ 1) * comptime![tile.step_sums_bytes()];
            add_slices(&mut totals, earlier + strip * comptime![tile.pieces * PIECE_BYTES], tile);
            if step.first_chunk == 0 {
                finish(&mut totals, job, &rescale, step.first_strip - comptime![tile.row_warps] + strip, part, kernel);
            }
        }
        if step.first_strip >= part.end_strip {
            break;
        }

        let (own_strip, chunk) = (step.first_strip + strip, step.first_chunk + slice);
        let own_sums = sums + parity * comptime![tile.step_sums_bytes()] + warp * comptime![tile.pieces * PIECE_BYTES];
        if own_strip < part.end_strip && chunk < product.chunks {
            let (stage, corner) = (source.stage(step.stage), step.corner());
            let (weights, alignment) = comptime![(kernel.weights(), kernel.alignment)];
            let rows = TileRows::new(&source.matrix, &corner, stage, strip, slice, weights, alignment);
            let tokens = if comptime![inline] {
                token + chunk * CHUNK_BYTES
            } else {
                stage + comptime![weights.bytes()] + slice * CHUNK_BYTES
            };
            let tile_sums = multiply(&rows, codebook, tokens, source.tokens, kernel);
            #[unroll]
            for piece in 0..pieces {
                store::<u32, F32x4>(own_sums + comptime![piece as u32 * PIECE_BYTES], tile_sums[piece], 16u32);
            }
        } else {
            #[unroll]
            for piece in 0..pieces {
                store::<u32, F32x4>(own_sums + comptime![piece as u32 * PIECE_BYTES], F32x4::new(0f32), 16u32);
            }
        }
        step.advance(product.chunks, tile);
        parity ^= 1;
        begun = true;
    }
}

/// Waits for the previous kernel, which may write the blocks, and starts to fill the early stages.
#[cube]
fn start(
    fetcher: &mut Fetcher,
    source: &Source,
    part: &Part,
    table: u64,
    codebook: u32,
    #[comptime] kernel: ProductKernel,
) {
    let bytes = comptime![kernel.decoder.layout.codebook_bytes()];
    for byte in range_stepped(UNIT_POS * GRANULE_BYTES, bytes, CUBE_DIM * GRANULE_BYTES) {
        copy_granule(codebook + byte, table + u64::cast_from(byte), GRANULE_BYTES);
    }
    let overlaps = has_dependent_launch();
    if comptime![overlaps && !kernel.direct && !kernel.epilogue.listed] {
        let mut ahead = Fetcher::new(part);
        ahead.warm(source, part, kernel);
    }
    wait_for_previous_kernel();
    for _stage in 0..comptime![kernel.early_stages()] {
        fetcher.fetch(source, part, kernel);
    }
}

/// Adds what a strip's warps left from `first` on.
#[cube]
fn add_slices(totals: &mut Array<F32x4>, first: u32, #[comptime] tile: Tile) {
    #[unroll]
    for index in 0..comptime![tile.slices * tile.pieces] {
        let (slice, piece) = comptime![(index / tile.pieces, index % tile.pieces)];
        let address = first + comptime![(slice * tile.row_warps * tile.pieces + piece) * PIECE_BYTES];
        totals[comptime![piece as usize]] += load::<u32, F32x4>(address, 16u32);
    }
}

/// Stores a strip's totals, and clears them for the next pass.
#[cube]
fn finish(
    totals: &mut Array<F32x4>,
    job: &Job,
    rescale: &Rescale,
    strip: u32,
    part: &Part,
    #[comptime] kernel: ProductKernel,
) {
    let mut outputs = Sequence::<F32x4>::new();
    #[unroll]
    for piece in 0..comptime![kernel.tile.pieces as usize] {
        outputs.push(rescale.apply(totals[piece], comptime![piece as u32]));
        totals[piece] = F32x4::new(0f32);
    }
    if strip < part.end_strip {
        job.product.output.store(&outputs, strip, job.first_token, comptime![kernel.epilogue]);
    }
}
