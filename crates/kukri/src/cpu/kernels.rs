//! Compiles the kernels for each instruction set and family of formats, and picks one at run time.

use super::exact::{self, ChunkWriter};
use super::int8::{self, Quantized};
use super::layout::{CHUNK, Layout};
use super::packed::Panel;
use super::simd::{Lanes, Simd, vectorized};

pub trait Kernels: Send + Sync {
    /// Writes a token's chunks to every `stride`-th place in `out`, and if `refine` their remainders to the next.
    fn quantize(&self, layout: &Layout, values: &[[f32; CHUNK]], out: &mut [Quantized], stride: usize, refine: bool);
    fn multiply_int8(&self, panel: Panel, x: &[Quantized], sums: &mut [Lanes]);
    fn multiply_exact(&self, panel: Panel, x: &[[f32; CHUNK]], sums: &mut [Lanes]);
    fn dequantize(&self, panel: Panel, write: &mut ChunkWriter);
}

/// A format of a new family needs a line here, and nothing else in this backend.
pub fn select<S: Simd>(simd: S, layout: &Layout) -> Box<dyn Kernels> {
    match (layout.code_bits, layout.groups_per_chunk, layout.offset.is_some()) {
        (4, 1, false) => Box::new(Family::<S, 4, 1, false>(simd)),
        (4, 1, true) => Box::new(Family::<S, 4, 1, true>(simd)),
        (6, 2, false) => Box::new(Family::<S, 6, 2, false>(simd)),
        (8, 1, false) => Box::new(Family::<S, 8, 1, false>(simd)),
        family => unreachable!("no format is of the family {family:?}"),
    }
}

/// The formats with codes of `BITS` bits, `GROUPS` scales to a chunk and an offset or none. The rest is data.
struct Family<S, const BITS: usize, const GROUPS: usize, const OFFSET: bool>(S);

impl<S: Simd, const BITS: usize, const GROUPS: usize, const OFFSET: bool> Kernels for Family<S, BITS, GROUPS, OFFSET> {
    fn quantize(&self, layout: &Layout, values: &[[f32; CHUNK]], out: &mut [Quantized], stride: usize, refine: bool) {
        vectorized!(self.0, {
            for (index, values) in values.iter().enumerate() {
                out[index * stride] = int8::quantize::<GROUPS>(layout, values);
                if refine {
                    out[index * stride + 1] = int8::remainder::<GROUPS>(layout, values, &out[index * stride]);
                }
            }
        })
    }

    fn multiply_int8(&self, panel: Panel, x: &[Quantized], sums: &mut [Lanes]) {
        let simd = self.0;
        match sums {
            // The same arithmetic, but with no loop over tokens and the sum in a register.
            [sum] => vectorized!(simd, {
                let mut local = [*sum];
                int8::multiply::<S, BITS, GROUPS, OFFSET>(simd, panel, x, &mut local);
                [*sum] = local;
            }),
            _ => vectorized!(simd, int8::multiply::<S, BITS, GROUPS, OFFSET>(simd, panel, x, sums)),
        }
    }

    fn multiply_exact(&self, panel: Panel, x: &[[f32; CHUNK]], sums: &mut [Lanes]) {
        vectorized!(self.0, exact::multiply::<S, BITS, GROUPS>(self.0, panel, x, sums))
    }

    fn dequantize(&self, panel: Panel, write: &mut ChunkWriter) {
        vectorized!(self.0, exact::dequantize::<S, BITS, GROUPS>(self.0, panel, write))
    }
}
