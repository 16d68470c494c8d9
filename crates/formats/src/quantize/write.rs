//! Puts a row's numbers where the description says.

use crate::DType;
use crate::description::{BlockMut, Description, Factor, FloatKind, Integer};

/// A span's scale and offset, before rounding. A format stores those that it has.
pub type Floats = [f32; 2];

/// A float that is not finite in the type that stores it.
#[derive(Clone, Copy)]
pub struct Overflow {
    pub value: f32,
    pub dtype: DType,
}

impl Overflow {
    #[inline(always)]
    fn of(value: f32, dtype: DType) -> Option<Overflow> {
        // Every type holds the range of f16, so nearly every value is cleared without a conversion.
        let fits = value.abs() <= half::f16::MAX.to_f32_const() || dtype.round(value).is_finite();
        (!fits).then_some(Overflow { value, dtype })
    }
}

/// The weights of a row that share their floats.
#[inline(always)]
pub fn span_len(description: &Description, columns: usize) -> usize {
    if description.row_header_bytes > 0 { columns } else { description.block_len as usize }
}

/// The least and the greatest value of an integer.
#[inline(always)]
pub fn range(integer: &Integer) -> [f32; 2] {
    [0, (1 << integer.bits()) - 1].map(|unsigned| (unsigned - integer.bias()) as f32)
}

/// Writes a row, and returns its first overflow. `choose` gets each span's first column and first block,
/// fills in the span's unsigned codes and returns its floats.
#[inline(always)]
pub fn write_row(
    description: &Description,
    columns: usize,
    out: &mut [u8],
    mut choose: impl FnMut(usize, &mut [u8], &mut BlockMut) -> Floats,
) -> Option<Overflow> {
    out.fill(0);
    let (row_header, blocks) = out.split_at_mut(description.row_header_bytes as usize);
    let (mut codes, mut overflow, len) = (vec![0; columns], None, span_len(description, columns));
    let spans = codes.chunks_exact_mut(len).zip(blocks.chunks_exact_mut(description.block_bytes as usize));
    for (span, (codes, bytes)) in spans.enumerate() {
        let block = &mut BlockMut { row_header, bytes };
        let [scale, offset] = choose(span * len, codes, block);
        let overflows = [store(&description.scale, scale, block), store(&description.offset, offset, block)];
        overflow = overflow.or(overflows[0]).or(overflows[1]);
    }
    write_codes(description, &codes, blocks);
    overflow
}

pub fn write_dense(dtype: DType, values: &[f32], out: &mut [u8]) -> Option<Overflow> {
    values.iter().zip(out.chunks_exact_mut(dtype.size())).for_each(|(&value, out)| dtype.write(value, out));
    values.iter().find_map(|&value| Overflow::of(value, dtype))
}

#[inline(always)]
fn store(factor: &Option<Factor>, value: f32, block: &mut BlockMut) -> Option<Overflow> {
    let float = &factor.as_ref()?.float;
    float.write(block, 0, value);
    if let FloatKind::Ieee(dtype) = float.kind { Overflow::of(value, dtype) } else { None }
}

/// Adds the codes to blocks whose code bits are zero, eight at a time.
///
/// In every format that has a quantizer, a part of eight neighbouring codes lies either in eight neighbouring bytes
/// or in one stream of whole bytes. The description is asked once for all the blocks.
#[inline(always)]
fn write_codes(description: &Description, codes: &[u8], blocks: &mut [u8]) {
    const EACH_BYTE: u64 = u64::MAX / 0xff;
    let Description { block_len, block_bytes, code, .. } = *description;
    let flip = u64::from(code.flip()) * EACH_BYTE;
    let mut lowest_bit = 0;
    for part in code.parts {
        let mask = ((1 << part.bits) - 1) * EACH_BYTE;
        for first in (0..block_len).step_by(8) {
            let (at, step) = (code.start + (part.at)(first), (part.at)(first + 1) - (part.at)(first));
            debug_assert!(step == 8 || step == part.bits && at % 8 == 0);
            let pairs = codes.chunks_exact(block_len as usize).zip(blocks.chunks_exact_mut(block_bytes as usize));
            for (codes, block) in pairs {
                let fields = (word(&codes[first as usize..]) ^ flip) >> lowest_bit & mask;
                let out = &mut block[at as usize / 8..];
                let bits = if step == 8 { fields << (at % 8) } else { squeeze(fields, part.bits) };
                match out.first_chunk_mut() {
                    Some(word) if step > 1 => *word = (u64::from_le_bytes(*word) | bits).to_le_bytes(),
                    _ => {
                        out.iter_mut().zip(bits.to_le_bytes()).take(step as usize).for_each(|(out, byte)| *out |= byte)
                    }
                }
            }
        }
        lowest_bit += part.bits;
    }
}

#[inline(always)]
fn word(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().expect("eight codes take eight bytes"))
}

/// Closes the gaps between the low `bits` bits of eight bytes: in pairs, then in fours, then all.
#[inline(always)]
fn squeeze(fields: u64, bits: u32) -> u64 {
    if bits == 1 {
        // Each bit has its own way into the top byte, and no two partial products meet.
        return fields.wrapping_mul(0x0102_0408_1020_4080) >> 56;
    }
    let halve = |word: u64, low: u64, gap: u32| word & low | (word & !low) >> gap;
    let pairs = halve(fields, 0x00ff_00ff_00ff_00ff, 8 - bits);
    let fours = halve(pairs, 0x0000_ffff_0000_ffff, 2 * (8 - bits));
    halve(fours, 0x0000_0000_ffff_ffff, 4 * (8 - bits))
}

impl FloatKind {
    /// The nearest float of this kind.
    pub(super) fn round(self, value: f32) -> f32 {
        self.decode(self.encode(value))
    }

    /// The step of a grid of `steps` steps: the nearest float, or the next if the grid would end half a step short.
    /// That happens with small weights, whose floats are subnormal and so coarse. One that overflows comes back as it is.
    pub(super) fn round_step(self, step: f32, steps: f32) -> f32 {
        let bits = self.encode(step);
        let is_short = self.decode(bits).abs() < step.abs() * (1.0 - 0.5 / steps);
        Some(self.decode(bits + u32::from(is_short))).filter(|stored| stored.is_finite()).unwrap_or(step)
    }
}
