//! The product for a few tokens, where the weights' bytes are the cost: bulk copies and `mma.sync`.
//!
//! Where a block takes half of a multiprocessor, the next product's block sits beside it and fills its
//! ring meanwhile. Memory then stays busy while one kernel ends and the next waits for its activations.
//!
//! A cluster owns a run of strips and goes through them in passes. Its warps split the strips and, where
//! those are too few, K: chunk `c` belongs to slice `c % slices`, whichever block that slice is in.
//! With several jobs, each has its own clusters. A gated product has as many warps again for its second matrix.

#![allow(clippy::clone_on_copy, reason = "a kernel cannot dereference a struct")]

use super::Product;
use super::epilogue::{Epilogue, PIECE_TOKENS};
use super::fetcher::{Fetcher, WeightStage};
use super::fragment::{Decoder, Factors, decode, load_factors, load_quarter};
use super::job::Job;
use super::reduction::{self, Reduction, block_in_split};
use super::rescale::Rescale;
use super::ring::{BARRIER_BYTES, Ring, SECOND_RING_BARRIERS, STAGING_WORDS, part_start, publish_barriers, remaining};
use super::stage::{Staging, stage_token};
use crate::packed::{CHUNK, Layout, STRIP};
use crate::ptx::*;
use crate::{Shape, TensorMap};
use cubecl::prelude::*;

const NAME: &str = "kukri_streaming";
const LINE_BYTES: u32 = TensorMap::LINE_BYTES;
pub(super) const CHUNK_BYTES: u32 = CHUNK * 2;
/// The swizzle repeats every eight lines.
const SWIZZLE_BYTES: u32 = 8 * LINE_BYTES;

/// Sums that take the steps in turn, to hide the tensor core's latency.
const CHAINS: usize = 2;

/// How a cluster's warps share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamingTile {
    /// Pieces of 8 tokens.
    pub pieces: u32,
    /// Warps that take different strips.
    pub row_warps: u32,
    /// Strips of one warp, which share its loads of the activations.
    pub warp_strips: u32,
    /// Warps of a block that take different slices of K.
    pub slice_warps: u32,
    /// Two for a gated product, and otherwise one.
    pub matrices: u32,
    /// Blocks of a cluster, which also take different slices of K.
    pub split: u32,
    /// Blocks that fit on a multiprocessor.
    pub resident: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamingKernel {
    pub tile: StreamingTile,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
    /// Whether another kernel staged the tokens from f32.
    pub staged: bool,
    /// How each block stages a single token for itself instead, which saves that kernel's launch.
    pub inline: Option<Staging>,
    /// Whether each row of a batch is a job, whose token is staged inline.
    pub direct: bool,
}

impl StreamingTile {
    /// The consumers, then a warp that fetches weights and one that fetches activations.
    pub(crate) fn shape(self) -> Shape {
        Shape { cluster: self.split, ..Shape::new(NAME, (self.warps() + 2) * 32, self.resident) }
    }

    /// Whether the sums, the operands and the decoder's state fit without a spill.
    pub(super) fn has_registers(self, decoder: Decoder) -> bool {
        let per_strip = self.pieces * 4 * CHAINS as u32 + decoder.factor_registers() + decoder.quarter_registers();
        self.warp_strips * per_strip + self.pieces * 8 + 26 <= self.shape().registers
    }

    pub fn warps(self) -> u32 {
        self.row_warps * self.slice_warps * self.matrices
    }

    /// Strips in a pass. A cluster of several blocks makes one pass at most.
    pub fn strips(self) -> u32 {
        self.row_warps * self.warp_strips
    }

    pub fn slices(self) -> u32 {
        self.slice_warps * self.split
    }

    pub(super) fn fixed_bytes(self, layout: Layout) -> u32 {
        self.codebook_start() + layout.codebook_bytes()
    }

    fn codebook_start(self) -> u32 {
        BARRIER_BYTES + self.reduction().shared_bytes().next_multiple_of(SWIZZLE_BYTES)
    }

    pub(super) fn activation_stage_bytes(self, m: u32) -> u32 {
        (m * self.token_bytes()).next_multiple_of(SWIZZLE_BYTES)
    }

    fn token_bytes(self) -> u32 {
        self.slice_warps * CHUNK_BYTES
    }

    pub(super) fn weight_stage(self, layout: Layout) -> WeightStage {
        WeightStage { matrices: self.matrices, chunks: self.slice_warps, strips: self.strips(), parts: 1, layout }
    }

    fn reduction(self) -> Reduction {
        let (strips, slices, warps) = (self.strips(), self.slices() * self.matrices, self.warps());
        Reduction { strips, pieces: self.pieces, slices, blocks: self.split, warps }
    }
}

/// A block's strips, its first chunk, and the tokens that a stage has room for.
#[derive(CubeType)]
struct Share {
    first_strip: u32,
    end_strip: u32,
    first_chunk: u32,
    tokens: u32,
}

#[cube]
pub fn streaming(product: &Product, shared: u32, #[comptime] kernel: StreamingKernel) {
    let (tile, layout) = comptime![(kernel.tile, kernel.decoder.layout)];
    let (warps, split) = comptime![(tile.warps(), tile.split)];
    let (start, weight_bytes) =
        (shared + comptime![tile.fixed_bytes(layout)], comptime![tile.weight_stage(layout).bytes()]);
    let x_bytes = if comptime![kernel.inline.is_some()] {
        product.chunks * CHUNK_BYTES
    } else {
        (product.output.m * comptime![tile.token_bytes()]).div_ceil(SWIZZLE_BYTES) * SWIZZLE_BYTES
    };
    let mut activations = Ring::new(shared, start, x_bytes, product.activation_stages);
    let mut weights = Ring::new(shared + SECOND_RING_BARRIERS, activations.end(), weight_bytes, product.weight_stages);
    weights.initialize(1u32, warps);
    activations.initialize(1u32, warps);
    reduction::initialize(shared, comptime![tile.reduction()]);
    let mut index = 0u32;
    let mut part = (CUBE_POS_X - product.first_block) / split;
    if comptime![kernel.direct || kernel.epilogue.listed] {
        index = part / product.row_parts;
        part %= product.row_parts;
    }
    let share = Share {
        first_strip: part_start(part, product.row_parts, product.strips),
        end_strip: part_start(part + 1, product.row_parts, product.strips),
        first_chunk: block_in_split(comptime![tile.reduction()]) * comptime![tile.slice_warps],
        tokens: product.output.m,
    };
    publish_barriers();

    if comptime![kernel.direct] {
        let job = product.direct_job(index);
        if job.has_tokens() {
            take_role(shared, &mut weights, &mut activations, &job, &share, kernel);
        } else {
            wait_for_previous_kernel();
            job.product.output.clear(
                0u32,
                share.first_strip * STRIP,
                share.end_strip * STRIP,
                comptime![kernel.epilogue.y],
            );
        }
    } else {
        let job = product.job(index, 0u32, comptime![kernel.epilogue.listed]);
        if comptime![!kernel.epilogue.listed] || job.has_tokens() {
            take_role(shared, &mut weights, &mut activations, &job, &share, kernel);
        }
    }
}

#[cube]
fn take_role(
    shared: u32,
    weights: &mut Ring,
    activations: &mut Ring,
    job: &Job,
    share: &Share,
    #[comptime] kernel: StreamingKernel,
) {
    let (warp, warps) = (warp_index(), comptime![kernel.tile.warps()]);
    if warp == warps {
        if elect() {
            fetch_weights(shared, &*weights, &job.product, share, kernel);
        }
    } else if warp < warps {
        consume(shared, weights, activations, job, share, warp, kernel);
    } else if comptime![kernel.inline.is_none()] {
        fetch_activations(activations, job, share, comptime![kernel.tile]);
    }
}

#[cube]
fn fetch_weights(shared: u32, ring: &Ring, product: &Product, share: &Share, #[comptime] kernel: StreamingKernel) {
    let (tile, stage) = comptime![(kernel.tile, kernel.tile.weight_stage(kernel.decoder.layout))];
    let mut fetcher = Fetcher::new(ring, shared + comptime![tile.codebook_start()], true);
    for first_strip in range_stepped(share.first_strip, share.end_strip, comptime![tile.strips()]) {
        let strips = remaining(first_strip, share.end_strip, comptime![tile.strips()]);
        for chunk in range_stepped(share.first_chunk, product.chunks, comptime![tile.slices()]) {
            fetcher.fetch(product, first_strip, strips, chunk, stage);
        }
    }
    fetcher.look_ahead(product);
}

#[cube]
fn fetch_activations(ring: &mut Ring, job: &Job, share: &Share, #[comptime] tile: StreamingTile) {
    if elect() {
        let map = tensor_map_parameter(NAME, 0u32);
        wait_for_previous_kernel();
        for _pass in range_stepped(share.first_strip, share.end_strip, comptime![tile.strips()]) {
            for chunk in range_stepped(share.first_chunk, job.product.chunks, comptime![tile.slices()]) {
                ring.wait_until_empty();
                barrier_expect(ring.full_barrier(), share.tokens * comptime![tile.token_bytes()]);
                copy_box(ring.data(), map, job.first_token, chunk * 4, ring.full_barrier(), 0u32, false);
                ring.advance();
            }
        }
    }
}

#[cube]
fn consume(
    shared: u32,
    weights: &mut Ring,
    activations: &mut Ring,
    job: &Job,
    share: &Share,
    warp: u32,
    #[comptime] kernel: StreamingKernel,
) {
    let (tile, layout, epilogue) = comptime![(kernel.tile, kernel.decoder.layout, kernel.epilogue)];
    let (pieces, chains) = comptime![(tile.pieces as usize, CHAINS)];
    let (team, reduces) = (warp / comptime![tile.row_warps], comptime![tile.reduction().slices > 1]);
    let mut own = job.product.clone();
    let mut slice = team;
    let mut first_slot = share.first_chunk;
    if comptime![tile.matrices > 1] && team >= comptime![tile.slice_warps] {
        own.take_up();
        slice -= comptime![tile.slice_warps];
        first_slot += comptime![tile.slices()];
    }
    let (product, first_token) = (&own, job.first_token);
    let own_strip = warp % comptime![tile.row_warps] * comptime![tile.warp_strips];
    let own_tile = (team * comptime![tile.strips()] + own_strip) * comptime![layout.tile_bytes()];
    let inline = comptime![kernel.inline.is_some()];
    let lines = operand_lines(slice, share.tokens, comptime![tile.pieces], comptime![!inline]);
    let rescale = if comptime![inline] {
        let staging = comptime![kernel.inline.unwrap()];
        let scale = stage_token::<u32>(&product.input, 0u32, activations.data(), shared + STAGING_WORDS, staging);
        sync_first_warps(comptime![tile.warps()]);
        Rescale::of_one(product, scale)
    } else {
        Rescale::load(product, first_token, comptime![tile.pieces * PIECE_TOKENS], comptime![kernel.staged])
    };

    for first_strip in range_stepped(share.first_strip, share.end_strip, comptime![tile.strips()]) {
        let strips = remaining(first_strip, share.end_strip, comptime![tile.strips()]);
        let count = comptime![tile.warp_strips as usize * pieces * chains];
        let mut sums = Array::<F32x4>::new(count);
        #[unroll]
        for i in 0..count {
            sums[i] = F32x4::new(0f32);
        }
        // The other blocks' barriers are needed only for the reduction, so the wait for them comes late.
        if comptime![tile.split > 1] {
            cluster_arrive(false);
        }
        for chunk in range_stepped(share.first_chunk, product.chunks, comptime![tile.slices()]) {
            weights.wait_until_full();
            let mut operands = activations.data();
            if comptime![inline] {
                operands += chunk * CHUNK_BYTES;
            } else {
                activations.wait_until_full();
            }
            if own_strip < strips && chunk + slice < product.chunks {
                multiply(&mut sums, shared, weights.data() + own_tile, operands, &lines, product.gain, kernel);
            }
            weights.release();
            if comptime![!inline] {
                activations.release();
            }
        }

        if comptime![tile.split > 1] {
            cluster_wait();
        } else if comptime![reduces] {
            // The pass before may still be reading its pieces.
            if first_strip > share.first_strip {
                sync_first_warps(comptime![tile.warps()]);
            }
        }
        #[unroll]
        for index in 0..comptime![tile.warp_strips as usize] {
            let mut totals = Sequence::<F32x4>::new();
            #[unroll]
            for piece in 0..pieces {
                let first = comptime![(index * pieces + piece) * chains];
                totals.push(rescale.apply(sums[first] + sums[comptime![first + 1]], comptime![piece as u32]));
            }
            let strip = own_strip + comptime![index as u32];
            if comptime![reduces] {
                reduction::send(shared, &totals, strip, first_slot + slice, comptime![tile.reduction()]);
            } else if strip < strips {
                product.output.store(&totals, first_strip + strip, first_token, epilogue);
            }
        }
        if comptime![reduces] {
            reduction::finish(
                shared,
                &product.output,
                first_strip,
                strips,
                first_token,
                comptime![tile.reduction()],
                epilogue,
            );
        }
    }
}

/// Where this lane points `ldmatrix` for the first half of each quarter and piece, in a stage of activations.
///
/// Tokens past the last read the last one again: a tensor core keeps its columns apart.
#[cube]
fn operand_lines(slice: u32, m: u32, #[comptime] pieces: u32, #[comptime] swizzled: bool) -> Sequence<u32> {
    let mut lines = Sequence::<u32>::new();
    #[unroll]
    for index in 0..comptime![4 * pieces] {
        let token = min(lane_index() % 8 + comptime![index % pieces * PIECE_TOKENS], m - 1);
        let line = (slice * 4 + comptime![index / pieces]) * m + token;
        lines.push(line * LINE_BYTES + ((lane_index() / 8) ^ (line % comptime![if swizzled { 8u32 } else { 1 }])) * 16);
    }
    lines
}

/// Adds one chunk of the warp's strips. `lines` count from `activations`.
#[cube]
fn multiply(
    sums: &mut Array<F32x4>,
    shared: u32,
    first_tile: u32,
    activations: u32,
    lines: &Sequence<u32>,
    gain: f32,
    #[comptime] kernel: StreamingKernel,
) {
    let (tile, decoder) = comptime![(kernel.tile, kernel.decoder)];
    let (strips, pieces, chains) = comptime![(tile.warp_strips as usize, tile.pieces as usize, CHAINS)];
    let mut tiles = Sequence::<u32>::new();
    let mut factors = Sequence::<Factors>::new();
    #[unroll]
    for strip in 0..strips {
        tiles.push(first_tile + comptime![strip as u32 * decoder.layout.tile_bytes()]);
        factors.push(load_factors(tiles[strip], shared + comptime![tile.codebook_start()], gain, decoder));
    }
    #[unroll]
    for quarter in 0..4u32 {
        // Each load covers two steps of 16 columns.
        let mut operands = Sequence::<U32x4>::new();
        #[unroll]
        for load in 0..comptime![2 * pieces] {
            let line = lines[comptime![quarter as usize * pieces + load % pieces]];
            operands.push(load_matrices(activations + (line ^ comptime![(load / pieces) as u32 * LINE_BYTES / 2])));
        }
        #[unroll]
        for strip in 0..strips {
            let fragments = decode(&load_quarter(tiles[strip], &factors[strip], quarter, decoder), decoder);
            #[unroll]
            for step in 0..4usize {
                #[unroll]
                for piece in 0..pieces {
                    let operand = operands[comptime![step / 2 * pieces + piece]];
                    let (low, high) =
                        (operand.extract(comptime![step % 2 * 2]), operand.extract(comptime![step % 2 * 2 + 1]));
                    let sum = comptime![(strip * pieces + piece) * chains + step % chains];
                    sums[sum] = mma(fragments[step], low, high, sums[sum], comptime![decoder.half]);
                }
            }
        }
    }
}
