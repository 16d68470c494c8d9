//! The main loop on int8 activations.
//!
//! Every group's integer product must be scaled before it is summed, so what bounds this loop is instructions for
//! each output. A product starts from the bits of [`MAGIC`] and so arrives as a float. One fused multiply-add for each
//! of a quarter's groups applies the weights' scale and takes the magic off, and one more applies the token's scale.
//! The magic costs about one unit of rounding, in a product of thousands.
//!
//! Weights that lean to one side are `scale * (code - pivot) + middle`. Only the first term meets rounded
//! activations. The middles meet their true sums, in one small product for each chunk.

use super::product::{Corner, ProductKernel};
use super::quantize::{MAGIC, QUANTIZED_LINE_BYTES, quarter_sums, sums_bytes};
use super::ring::Ring;
use crate::Target;
use crate::linear::Product;
use crate::linear::epilogue::PIECE_TOKENS;
use crate::linear::fragment::load_stream;
use crate::packed::decode::{code_pair, factor, level_quad, zero_point};
use crate::packed::{Layout, QUARTER};
use crate::ptx::*;
use cubecl::prelude::*;
use kukri_formats::description::Meaning;

const PIECE_BYTES: u32 = PIECE_TOKENS * QUANTIZED_LINE_BYTES;
const SIGN_BITS: u32 = 0x8080_8080;

impl Layout {
    /// Whether the weights can meet int8 activations.
    pub fn has_int8_product(self) -> bool {
        matches!(self.description().meaning, Meaning::Integer | Meaning::Levels(_))
    }

    /// What brings the unsigned values to signed bytes.
    fn pivot(self) -> i32 {
        if self.description().is_asymmetric() { 1 << (self.value_bits() - 1) } else { self.value_bias() }
    }

    /// How far up its byte a code goes. At the top, one whose pivot is mid-range only needs its first bit flipped.
    fn byte_lift(self) -> u32 {
        let is_centred = self.pivot() == 1 << (self.value_bits() - 1) && self.description().code.step() == 1;
        if is_centred { 8 - self.value_bits() } else { 0 }
    }

    /// The tensor core's products in a quarter.
    pub(super) fn quarter_products(self) -> u32 {
        self.groups_per_quarter().max(2)
    }
}

impl ProductKernel {
    /// The pieces that a warp multiplies behind one branch.
    ///
    /// The assembler starts every product that it can reach, and would run out of registers for their results.
    fn batch_pieces(self) -> u32 {
        let (tile, per_piece) = (self.tile, 4 * self.tile.warp_strips * self.decoder.layout.groups_per_quarter());
        let suits = |batch: &u32| tile.pieces.is_multiple_of(*batch) && batch * per_piece <= tile.result_registers();
        (1..=tile.pieces).rfind(suits).unwrap_or(1)
    }
}

#[cube]
pub fn sum(
    sums: &mut Array<F32x4>,
    ring: &Ring,
    product: &Product,
    corner: &Corner,
    #[comptime] kernel: ProductKernel,
) {
    let (strips, layout) = comptime![(kernel.tile.warp_strips, kernel.decoder.layout)];
    for turn in 0..ring.turns {
        ring.enter(product, corner, turn, 0u32);
        // For each strip, and each group of this lane's quarter, the scales of the quad's two rows.
        let mut scales = Sequence::<Sequence<f32>>::new();
        #[unroll]
        for strip in 0..strips {
            let header = load_header(ring.header_tile(turn, strip), layout);
            let own = group_scales(&header, product.gain, layout);
            add_middles(sums, &header, &own, product.gain, ring.sums(turn), strip, kernel);
            scales.push(own);
        }
        #[unroll]
        for quarter in 0..4u32 {
            if comptime![quarter > 0] {
                ring.enter(product, corner, turn, quarter);
            }
            let mut weights = Sequence::<Weights>::new();
            #[unroll]
            for strip in 0..strips {
                let mut words = Sequence::<u32>::new();
                load_stream(&mut words, ring.codes(turn, quarter, strip), comptime![layout.code_stream()]);
                weights.push(Weights::new(&words, &scales[comptime![strip as usize]], quarter, layout));
            }
            let lines = ring.lines(product, turn, quarter);
            let tokens = ring.tokens_at(product, corner, turn, comptime![quarter * QUARTER]);
            let batch = comptime![kernel.batch_pieces()];
            #[unroll]
            for index in 0..comptime![kernel.tile.pieces / batch] {
                if ring.own_token + comptime![index * batch * PIECE_TOKENS] < tokens {
                    add_batch(sums, &weights, lines, comptime![index * batch], kernel);
                }
            }
        }
    }
}

#[cube]
fn load_header(tile: u32, #[comptime] layout: Layout) -> Sequence<u32> {
    let mut header = Sequence::<u32>::new();
    #[unroll]
    for stream in 0..comptime![layout.header_streams().len()] {
        load_stream(&mut header, tile, comptime![layout.header_streams()[stream]]);
    }
    header
}

/// These make up for [`Layout::byte_lift`].
#[cube]
fn group_scales(header: &Sequence<u32>, gain: f32, #[comptime] layout: Layout) -> Sequence<f32> {
    let shrinkage = gain * comptime![0.5f32.powi(layout.byte_lift() as i32)];
    let mut scales = Sequence::<f32>::new();
    #[unroll]
    for index in 0..comptime![2 * layout.groups_per_quarter()] {
        let scale = factor(header, shrinkage, false, comptime![index % 2], comptime![index / 2], layout, Target::Cuda);
        // Without its last two bits, which only an f32 in the file has, a scale's product with `MAGIC` is exact.
        scales.push(f32::reinterpret(u32::reinterpret(scale) & 0xffff_fffcu32));
    }
    scales
}

/// Lane `t` of a quad has the header of quarter `t`, which is just where a tensor core wants columns `t` and `t + 4`.
#[cube]
fn add_middles(
    sums: &mut Array<F32x4>,
    header: &Sequence<u32>,
    scales: &Sequence<f32>,
    gain: f32,
    token_sums: u32,
    #[comptime] strip: u32,
    #[comptime] kernel: ProductKernel,
) {
    let (layout, pieces) = comptime![(kernel.decoder.layout, kernel.tile.pieces)];
    let (count, description) = comptime![(quarter_sums(layout), layout.description())];
    #[unroll]
    for pair in 0..comptime![count / 2] {
        let mut middles = U32x4::empty();
        #[unroll]
        for register in 0..4usize {
            let row = comptime![register as u32 % 2];
            let group = comptime![(2 * pair + register as u32 / 2) * layout.groups_per_quarter() / count];
            let (scale, lifted) =
                (scales[comptime![(2 * group + row) as usize]], comptime![(1u32 << layout.byte_lift()) as f32]);
            let recentring = comptime![(layout.pivot() - layout.value_bias()) as f32].runtime();
            let middle = if comptime![description.zero.is_some()] {
                scale * ((recentring - zero_point(header, row, group, layout)) * lifted)
            } else {
                fma(scale, recentring * lifted, factor(header, gain, true, row, group, layout, Target::Cuda))
            };
            middles.insert(register, round_tf32(middle));
        }
        #[unroll]
        for piece in 0..pieces {
            let offset = comptime![piece * PIECE_TOKENS * sums_bytes(layout) + pair * 8];
            let own = load::<u32, U32x2>(token_sums + lane_index() * comptime![count * 4] + offset, 8u32);
            let sum = comptime![(strip * pieces + piece) as usize];
            sums[sum] = mma_tf32(middles, own, sums[sum]);
        }
    }
}

/// A quarter of a strip.
#[derive(CubeType)]
struct Weights {
    /// Signed bytes: for each 16 columns, a word of each of the quad's two rows.
    codes: Sequence<u32>,
    /// For each group, those of the two rows.
    scales: Sequence<f32>,
    /// For each row, what cancels the magic in all its groups.
    unmagic: Sequence<f32>,
}

#[cube]
impl Weights {
    fn new(
        words: &Sequence<u32>,
        held: &Sequence<f32>,
        #[comptime] quarter: u32,
        #[comptime] layout: Layout,
    ) -> Weights {
        let (mut codes, mut scales, mut unmagic) =
            (Sequence::<u32>::new(), Sequence::<f32>::new(), Sequence::<f32>::new());
        #[unroll]
        for register in 0..8u32 {
            codes.push(signed_bytes(words, comptime![register / 2 * 4 + register % 2], layout));
        }
        #[unroll]
        for index in 0..held.len() {
            scales.push(f32::reinterpret(shuffle(u32::reinterpret(held[index]), quarter, 4u32)));
        }
        #[unroll]
        for row in 0..2usize {
            let mut total = scales[row] * -MAGIC;
            #[unroll]
            for group in 1..comptime![layout.groups_per_quarter() as usize] {
                total = fma(scales[comptime![2 * group + row]], -MAGIC, total);
            }
            unmagic.push(total);
        }
        Weights { codes, scales, unmagic }
    }

    /// [`MAGIC`] plus the integer products of one group with a piece's `tokens`.
    fn dots(&self, tokens: U32x4, #[comptime] group: usize, #[comptime] groups: usize) -> U32x4 {
        let start = comptime![MAGIC.to_bits()].runtime();
        let mut dots = U32x4::new(start);
        if comptime![groups == 4] {
            let (first, second) = (self.codes[comptime![2 * group]], self.codes[comptime![2 * group + 1]]);
            dots = mma_bytes_16(first, second, tokens.extract(group), start);
        } else {
            #[unroll]
            for half in comptime![group * 2 / groups]..comptime![(group + 1) * 2 / groups] {
                let mut a = U32x4::empty();
                #[unroll]
                for register in 0..4usize {
                    a.insert(register, self.codes[comptime![4 * half + register]]);
                }
                dots =
                    mma_bytes_32(a, tokens.extract(comptime![2 * half]), tokens.extract(comptime![2 * half + 1]), dots);
            }
        }
        dots
    }
}

/// The codes of `pair` in the even bytes, and those of the same row's next pair in the odd ones.
#[cube]
fn signed_bytes(words: &Sequence<u32>, #[comptime] pair: u32, #[comptime] layout: Layout) -> u32 {
    let lift = comptime![layout.byte_lift()];
    let unsigned = if comptime![layout.value_bits() < 8] {
        code_pair(words, pair, lift, layout, Target::Cuda)
            | code_pair(words, comptime![pair + 2], comptime![lift + 8], layout, Target::Cuda)
    } else {
        let (first, second) =
            (both_rows(words, comptime![pair / 2], layout), both_rows(words, comptime![pair / 2 + 1], layout));
        permute_bytes(first, second, comptime![0x6240 + pair % 2 * 0x1111])
    };
    // With 128 added no byte borrows from its neighbour.
    let shift = comptime![(128 - (layout.pivot() << lift)) as u32 * 0x0101_0101];
    // Left to itself, the compiler decodes again behind each batch's branch, with an instruction for each constant.
    unaligned::settled::<u32>(
        (unsigned * comptime![layout.description().code.step() as u32] + shift) ^ pinned(SIGN_BITS),
    )
}

/// Of 8-bit values, a pair of the first row in the even bytes and of the second in the odd ones.
#[cube]
fn both_rows(words: &Sequence<u32>, #[comptime] index: u32, #[comptime] layout: Layout) -> u32 {
    if comptime![matches!(layout.description().meaning, Meaning::Levels(_))] {
        level_quad(words, index, layout, Target::Cuda)
    } else {
        words[comptime![index as usize]]
    }
}

/// Adds a quarter, for all of the warp's strips and a batch of its pieces.
#[cube]
fn add_batch(
    sums: &mut Array<F32x4>,
    weights: &Sequence<Weights>,
    lines: u32,
    #[comptime] first_piece: u32,
    #[comptime] kernel: ProductKernel,
) {
    let (tile, groups) = comptime![(kernel.tile, kernel.decoder.layout.groups_per_quarter() as usize)];
    let own_codes = lines + (lane_index() % 8 * QUANTIZED_LINE_BYTES + lane_index() / 8 * 16);
    let own_scales = lines + lane_index() % 4 * comptime![2 * QUANTIZED_LINE_BYTES];
    #[unroll]
    for piece in first_piece..comptime![first_piece + kernel.batch_pieces()] {
        let codes = load_matrices(own_codes + comptime![piece * PIECE_BYTES]);
        let mut token_scales = Sequence::<f32>::new();
        #[unroll]
        for token in 0..2u32 {
            let offset = comptime![piece * PIECE_BYTES + token * QUANTIZED_LINE_BYTES + QUARTER];
            token_scales.push(load::<u32, f32>(own_scales + offset, 4u32));
        }
        #[unroll]
        for strip in 0..comptime![tile.warp_strips as usize] {
            let (own, index) = (&weights[strip], comptime![strip * tile.pieces as usize + piece as usize]);
            let mut dots = Sequence::<U32x4>::new();
            #[unroll]
            for group in 0..groups {
                dots.push(own.dots(codes, group, groups));
            }
            let mut total = sums[index];
            #[unroll]
            for i in 0..4usize {
                let mut dot = own.unmagic[comptime![i / 2]];
                #[unroll]
                for group in 0..groups {
                    dot = fma(f32::reinterpret(dots[group].extract(i)), own.scales[comptime![2 * group + i / 2]], dot);
                }
                total.insert(i, fma(dot, token_scales[comptime![i % 2]], total.extract(i)));
            }
            sums[index] = total;
        }
    }
}
