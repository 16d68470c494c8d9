//! The product for a few tokens, where the weights' bytes are the cost: bulk copies and `mma.sync`.
//!
//! A block takes half of a multiprocessor, so that the next product's block sits beside it and fills its
//! ring meanwhile. Memory then stays busy while one kernel ends and the next waits for its activations.
//!
//! A cluster owns a run of strips and goes through them in passes. Its warps split the strips and, where
//! those are too few, K: chunk `c` belongs to slice `c % slices`, whichever block that slice is in.

use super::Product;
use super::epilogue::{Epilogue, PIECE_TOKENS};
use super::fetcher::Fetcher;
use super::fragment::{Decoder, Factors, decode, load_factors, load_quarter};
use super::reduction::{self, Reduction, block_in_split};
use super::ring::{BARRIER_BYTES, Ring, SECOND_RING_BARRIERS, part_start, publish_barriers, remaining};
use crate::Shape;
use crate::packed::{CHUNK, Layout, QUARTER};
use crate::ptx::*;
use cubecl::prelude::*;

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
    /// Blocks of a cluster, which also take different slices of K.
    pub split: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamingKernel {
    pub tile: StreamingTile,
    pub decoder: Decoder,
    pub epilogue: Epilogue,
}

impl StreamingTile {
    /// The consumers, then a warp that fetches weights and one that fetches activations.
    pub(crate) fn shape(self) -> Shape {
        Shape { cluster: self.split, resident_blocks: 2, ..Shape::new("kukri_streaming", (self.warps() + 2) * 32) }
    }

    pub fn warps(self) -> u32 {
        self.row_warps * self.slice_warps
    }

    /// Strips in a pass. Where K is sliced, a cluster makes one pass at most.
    pub fn strips(self) -> u32 {
        self.row_warps * self.warp_strips
    }

    pub fn slices(self) -> u32 {
        self.slice_warps * self.split
    }

    pub(super) fn fixed_bytes(self) -> u32 {
        BARRIER_BYTES + self.reduction().shared_bytes()
    }

    pub(super) fn activation_stage_bytes(self, m: u32) -> u32 {
        m * self.row_pitch()
    }

    pub(super) fn weight_stage_bytes(self, layout: Layout) -> u32 {
        self.strips() * self.slice_warps * layout.tile_bytes()
    }

    /// The 16 spare bytes put the rows of one `ldmatrix` in different banks.
    fn row_pitch(self) -> u32 {
        self.slice_warps * CHUNK * 2 + 16
    }

    fn reduction(self) -> Reduction {
        let (strips, slices, warps) = (self.strips(), self.slices(), self.warps());
        Reduction { strips, pieces: self.pieces, slices, blocks: self.split, rank_step: 1, warps }
    }

    /// Two sums in turn hide the tensor core's latency; more pieces hide it themselves.
    fn chains(self) -> usize {
        if self.pieces <= 2 { 2 } else { 1 }
    }
}

/// A block's strips, and its first chunk.
#[derive(CubeType)]
struct Share {
    first_strip: u32,
    end_strip: u32,
    first_chunk: u32,
}

#[cube]
pub fn streaming(product: &Product, #[comptime] kernel: StreamingKernel) {
    let (tile, layout) = comptime![(kernel.tile, kernel.decoder.layout)];
    let (warps, split) = comptime![(tile.warps(), tile.split)];
    let shared = declare_shared();
    let (start, weight_bytes) = (shared + comptime![tile.fixed_bytes()], comptime![tile.weight_stage_bytes(layout)]);
    let x_bytes = product.output.m * comptime![tile.row_pitch()];
    let mut weights = Ring::new(shared, start, weight_bytes, product.weight_stages);
    let mut activations = Ring::new(shared + SECOND_RING_BARRIERS, weights.end(), x_bytes, product.activation_stages);
    weights.initialize(1u32, warps);
    activations.initialize(32u32, warps);
    reduction::initialize(shared, comptime![tile.reduction()]);
    publish_barriers(split);

    let share = Share {
        first_strip: part_start(CUBE_POS_X / split, product.row_parts, product.strips),
        end_strip: part_start(CUBE_POS_X / split + 1, product.row_parts, product.strips),
        first_chunk: block_in_split(comptime![tile.reduction()]) * comptime![tile.slice_warps],
    };
    let warp = warp_index();
    if warp == warps {
        if elect() {
            fetch_weights(&weights, product, &share, kernel);
        }
    } else if warp < warps {
        consume(shared, &mut weights, &mut activations, product, &share, warp, kernel);
    } else {
        fetch_activations(&mut activations, product, &share, tile);
    }
}

#[cube]
fn fetch_weights(ring: &Ring, product: &Product, share: &Share, #[comptime] kernel: StreamingKernel) {
    let (tile, tile_bytes) = comptime![(kernel.tile, kernel.decoder.layout.tile_bytes())];
    let passes = (share.end_strip - share.first_strip).div_ceil(comptime![tile.strips()]);
    let steps = (product.chunks - share.first_chunk).div_ceil(comptime![tile.slices()]);
    let mut fetcher = Fetcher::new(ring, passes * steps, product);
    for first_strip in range_stepped(share.first_strip, share.end_strip, comptime![tile.strips()]) {
        let strips = remaining(first_strip, share.end_strip, comptime![tile.strips()]);
        for chunk in range_stepped(share.first_chunk, product.chunks, comptime![tile.slices()]) {
            fetcher.fetch(product, first_strip, strips, chunk, comptime![tile.slice_warps], tile_bytes);
        }
    }
}

/// Copies the tokens' rows, with zeros past column K.
#[cube]
fn fetch_activations(ring: &mut Ring, product: &Product, share: &Share, #[comptime] tile: StreamingTile) {
    wait_for_previous_kernel();
    for _pass in range_stepped(share.first_strip, share.end_strip, comptime![tile.strips()]) {
        for chunk in range_stepped(share.first_chunk, product.chunks, comptime![tile.slices()]) {
            ring.wait_until_empty();
            let column = chunk * CHUNK + lane_index() * 8;
            let mut from = product.x + u64::cast_from(column) * 2;
            let mut to = ring.data() + lane_index() * 16;
            for _token in 0..product.output.m {
                #[unroll]
                for slice in 0..comptime![tile.slice_warps] {
                    let offset = comptime![slice * CHUNK];
                    copy_16_or_zeros(to + offset * 2, from + comptime![offset as u64 * 2], column + offset < product.k);
                }
                from += product.x_pitch;
                to += comptime![tile.row_pitch()];
            }
            barrier_arrive_after_copies(ring.full_barrier());
            ring.advance();
        }
    }
    wait_for_copies();
}

#[cube]
fn consume(
    shared: u32,
    weights: &mut Ring,
    activations: &mut Ring,
    product: &Product,
    share: &Share,
    warp: u32,
    #[comptime] kernel: StreamingKernel,
) {
    let (tile, layout, epilogue) = comptime![(kernel.tile, kernel.decoder.layout, kernel.epilogue)];
    let (pieces, chains) = comptime![(tile.pieces as usize, tile.chains())];
    let (slice, own_strip) =
        (warp % comptime![tile.slice_warps], warp / comptime![tile.slice_warps] * comptime![tile.warp_strips]);
    let own_tile = (own_strip * comptime![tile.slice_warps] + slice) * comptime![layout.tile_bytes()];
    // Tokens past the last read the last one's row again: a tensor core keeps its columns apart.
    let mut rows = Sequence::<u32>::new();
    #[unroll]
    for piece in 0..comptime![tile.pieces] {
        let token = min(lane_index() % 8 + comptime![piece * PIECE_TOKENS], product.output.m - 1);
        let column_bytes = slice * comptime![CHUNK * 2] + lane_index() / 8 * 16;
        rows.push(token * comptime![tile.row_pitch()] + column_bytes);
    }

    for first_strip in range_stepped(share.first_strip, share.end_strip, comptime![tile.strips()]) {
        let strips = remaining(first_strip, share.end_strip, comptime![tile.strips()]);
        let count = comptime![tile.warp_strips as usize * pieces * chains];
        let mut sums = Array::<F32x4>::new(count);
        #[unroll]
        for i in 0..count {
            sums[i] = F32x4::new(0f32);
        }
        for chunk in range_stepped(share.first_chunk, product.chunks, comptime![tile.slices()]) {
            weights.wait_until_full();
            activations.wait_until_full();
            if own_strip < strips && chunk + slice < product.chunks {
                multiply(&mut sums, weights.data() + own_tile, activations.data(), &rows, product.gain, kernel);
            }
            weights.release();
            activations.release();
        }

        wait_for_previous_kernel();
        #[unroll]
        for index in 0..comptime![tile.warp_strips as usize] {
            let mut totals = Sequence::<F32x4>::new();
            #[unroll]
            for piece in 0..pieces {
                let first = comptime![(index * pieces + piece) * chains];
                let mut total = sums[first];
                if comptime![chains == 2] {
                    total += sums[comptime![first + 1]];
                }
                totals.push(total);
            }
            let strip = own_strip + comptime![index as u32];
            if comptime![tile.slices() > 1] {
                reduction::send(shared, &totals, strip, share.first_chunk + slice, comptime![tile.reduction()]);
            } else if strip < strips {
                product.output.store(&totals, first_strip + strip, 0u32, epilogue);
            }
        }
        if comptime![tile.slices() > 1] {
            reduction::finish(
                shared,
                &product.output,
                first_strip,
                strips,
                0u32,
                comptime![tile.reduction()],
                epilogue,
            );
        }
    }
}

/// Adds one chunk of the warp's strips. `rows` count from `activations`.
#[cube]
fn multiply(
    sums: &mut Array<F32x4>,
    first_tile: u32,
    activations: u32,
    rows: &Sequence<u32>,
    gain: f32,
    #[comptime] kernel: StreamingKernel,
) {
    let (tile, decoder) = comptime![(kernel.tile, kernel.decoder)];
    let (strips, pieces, chains) = comptime![(tile.warp_strips as usize, tile.pieces as usize, tile.chains())];
    let mut tiles = Sequence::<u32>::new();
    let mut factors = Sequence::<Factors>::new();
    #[unroll]
    for strip in 0..strips {
        tiles.push(first_tile + comptime![strip as u32 * tile.slice_warps * decoder.layout.tile_bytes()]);
        factors.push(load_factors(tiles[strip], gain, decoder));
    }
    #[unroll]
    for quarter in 0..4u32 {
        // Each load covers two steps of 16 columns.
        let mut operands = Sequence::<U32x4>::new();
        #[unroll]
        for load in 0..comptime![2 * pieces] {
            let column = comptime![quarter * QUARTER + (load / pieces) as u32 * 32];
            operands.push(load_matrices(activations + rows[comptime![load % pieces]] + comptime![column * 2]));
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
