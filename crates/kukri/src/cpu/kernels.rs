//! Compiles the kernels for each instruction set and family of formats, and picks a format's at run time.
//!
//! Every build pays for each copy, so only the loops that decode are compiled for a family.

use super::bf16::Unit;
use super::codes::{Codes, Grid, Integers, Levels, Trits};
use super::decode::Panel;
use super::exact::{self, Visitor};
use super::int16::{self, Stretch};
use super::layer::functions::activate;
use super::layout::{CHUNK, Layout, groups_per_chunk};
use super::quantize::{Quantized, Rounding, quantize};
use super::scratch::Vectors;
use super::simd::{Simd, vectorized};
use super::{dense, int8, packed};
use crate::{Activation, DType, Format};
use kukri_formats::description::{Coding, Description, Meaning};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

/// All that one instruction set does with one format.
pub struct Kernels {
    pub layout: Layout,
    /// The rows in a panel.
    pub lanes: usize,
    pub common: Box<dyn Common>,
    family: Arc<dyn Expand>,
    /// Dense weights have none.
    pub int8: Option<Int8>,
    /// For dense weights of 16 bits, where it is faster than f32.
    pub int16: Option<Box<dyn Int16>>,
    /// For quantized weights, where the processor has one.
    pub unit: Option<&'static dyn Unit>,
}

pub struct Int8 {
    pub rounding: Rounding,
    /// A coarser one that multiplies faster.
    pub limited: Option<Rounding>,
    pub family: Arc<dyn Multiply>,
}

/// What is the same for every family.
pub trait Common: Send + Sync {
    /// See [`packed::pack_panel`].
    fn pack(&self, layout: &Layout, rows: &[&[u8]], file: &mut [u32], panel: &mut [u32]);
    /// See [`quantize`].
    fn quantize(&self, rounding: Rounding, chunks: &[&[f32; CHUNK]], out: &mut [Quantized]);
    /// See [`exact::accumulate`].
    fn accumulate(&self, chunks: &[f32], x: &[[f32; CHUNK]], sums: &mut [f32], compensations: &mut [f32]);
    fn activate(&self, activation: Activation, values: &mut [f32]);
}

pub trait Multiply: Send + Sync {
    /// See [`int8::multiply`].
    fn multiply(&self, rounding: Rounding, panel: Panel, x: &[Quantized], sums: &mut [f32]);
}

pub trait Int16: Send + Sync {
    /// See [`int16::round`].
    fn round(&self, stretches: &[&[f32; int16::COLUMNS]], out: &mut [Stretch]);
    /// See [`int16::multiply`].
    fn multiply(&self, panel: Panel, x: &[Stretch], sums: &mut [f32]);
}

trait Expand: Send + Sync {
    fn expand(&self, panel: Panel, visit: &mut Visitor);

    /// Says whether it could do [`exact::accumulate`] on the panel as it is, at less cost than expanding it.
    fn try_accumulate(&self, _: Panel, _x: &[[f32; CHUNK]], _sums: &mut [f32], _compensations: &mut [f32]) -> bool {
        false
    }
}

impl Kernels {
    /// They are kept, since raw blocks ask on every call and a layout takes longer to derive than a small product.
    pub fn of<S: Simd>(simd: S, format: Format) -> &'static Kernels {
        type Known = HashMap<(&'static str, Format), &'static Kernels>;
        static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        known.entry((S::NAME, format)).or_insert_with(|| Box::leak(Box::new(select(simd, &format.description()))))
    }

    /// Calls `visit` on the exact weights of a few chunks at a time, from left to right.
    pub fn expand(&self, panel: Panel, mut visit: impl FnMut(&[f32])) {
        self.family.expand(panel, &mut visit);
    }

    /// Turns `sums`, which are zeros, into the exact weights' product with each token.
    pub fn multiply_exactly(&self, panel: Panel, mut x: &[[f32; CHUNK]], sums: &mut [f32]) {
        let mut compensations = Vectors::zeroed(sums.len());
        if !self.family.try_accumulate(panel, x, sums, &mut compensations) {
            self.expand(panel, |chunks| {
                let count = chunks.len() / (CHUNK * self.lanes) * (sums.len() / self.lanes);
                let x = x.split_off(..count).expect("x has K columns");
                self.common.accumulate(chunks, x, sums, &mut compensations);
            });
        }
    }
}

/// A format of a new family needs a line here, and nothing else in this backend.
fn select<S: Simd>(simd: S, description: &Description) -> Kernels {
    let description = &centred(*description);
    let Description { code, meaning, .. } = *description;
    let (groups, leans) = (groups_per_chunk(description), description.is_asymmetric());
    let is_small = description.magnitude().is_some_and(|magnitude| magnitude < 16);
    macro_rules! family {
        ($codes:expr, $($groups:literal $leans:literal)|+) => {
            match (groups, leans) {
                $(($groups, $leans) => Family::<S, _, $groups, $leans>::kernels(simd, $codes, description),)+
                _ => unreachable!("no kernel has {groups} groups to a chunk of {description:?}"),
            }
        };
    }
    match (meaning, code.bits(), code.step()) {
        (Meaning::Integer, 1, 2) => family!(Integers::<1, true>::new(code), 1 false),
        (Meaning::Integer, 2, 1) => family!(Integers::<2>::new(code), 1 false | 1 true),
        (Meaning::Integer, 2, 2) => family!(Integers::<2, true>::new(code), 2 true),
        (Meaning::Integer, 3, 1) => family!(Integers::<3>::new(code), 1 false | 1 true | 2 false),
        (Meaning::Integer, 4, 1) => family!(Integers::<4>::new(code), 1 false | 1 true),
        (Meaning::Integer, 5, 1) => family!(Integers::<5>::new(code), 1 false | 1 true),
        (Meaning::Integer, 6, 1) => family!(Integers::<6>::new(code), 1 false | 1 true | 2 false),
        (Meaning::Integer, 8, 1) => family!(Integers::<8>::new(code), 1 false | 1 true),
        (Meaning::Levels(levels), ..) if is_small => family!(Levels::<5>::new(code, levels), 1 false | 2 false),
        (Meaning::Levels(levels), ..) => family!(Levels::<8>::new(code, levels), 1 false),
        (Meaning::Grid(grid), ..) if code.every == 4 => family!(Grid::<4, 4>::new(code, grid), 1 false),
        (Meaning::Grid(grid), ..) => family!(Grid::<8, 2>::new(code, grid), 1 false | 2 false),
        (Meaning::Trit(place), ..) => family!(Trits::new(place), 1 false),
        (Meaning::Float(dtype), ..) => Kernels {
            layout: Layout::new(description, &mut dense::place),
            lanes: S::LANES,
            common: Box::new(simd),
            family: Arc::new(Dense(simd, dtype)),
            int8: None,
            unit: None,
            int16: (S::DOTS_HALVES && dtype != DType::F32).then(|| Box::new(Dense(simd, dtype)) as _),
        },
        (Meaning::Integer, ..) => unreachable!("no kernel reads {code:?}"),
    }
}

/// The same weights. Q2_K's codes are doubled and its scales halved, so that the middle of their range is an integer.
///
/// Around any other pivot a sixth of the rounding error would be common to all rows, which takes a second limb.
fn centred(mut description: Description) -> Description {
    if description.code.bits() == 2
        && description.code.coding == Coding::Biased(0)
        && let Some(scale) = description.scale.as_mut().filter(|scale| scale.multiplier.is_some())
    {
        (description.code.coding, scale.constant) = (Coding::Doubled(0), scale.constant / 2.0);
    }
    description
}

/// The formats with these codes, `GROUPS` scales to a chunk, and weights that may lean to one side or not.
/// The rest is data.
struct Family<S, C, const GROUPS: usize, const LEANS: bool> {
    simd: S,
    codes: C,
    pivot: i32,
}

impl<S: Simd, C: Codes, const GROUPS: usize, const LEANS: bool> Family<S, C, GROUPS, LEANS> {
    fn kernels(simd: S, mut codes: C, description: &Description) -> Kernels {
        let layout = Layout::new(description, &mut |builder, column| codes.place(builder, column));
        let pivot = match LEANS {
            false => codes.zero(),
            true if C::BITS == 8 => 0,
            // Halfway from zero to the largest, rounded up.
            true => (1 << (C::BITS - 1)) - description.code.step() / 2,
        };
        let rounding = int8::rounding::<S, C>(&codes, GROUPS, pivot, false);
        let limited = int8::may_limit_pairs::<S, C>().then(|| int8::rounding::<S, C>(&codes, GROUPS, pivot, true));
        let family = Arc::new(Self { simd, codes, pivot });
        let int8 = Int8 { rounding, limited, family: family.clone() };
        Kernels {
            layout,
            lanes: S::LANES,
            common: Box::new(simd),
            family,
            int8: Some(int8),
            int16: None,
            unit: simd.matrix_unit(),
        }
    }

    fn multiply_as<const LIMITED: bool>(&self, panel: Panel, x: &[Quantized], sums: &mut [f32]) {
        let (&Family { simd, ref codes, pivot }, sums) = (self, bytemuck::cast_slice_mut(sums));
        // The same arithmetic, but with no loop over tokens and the sum in a register. Beside AVX-512's codebooks
        // that gains too little to be worth compiling.
        if const { S::IS_NATIVE && (C::IS_REGULAR || S::LOADS_ENTRIES) }
            && let [sum] = sums
        {
            return vectorized!(simd, {
                let mut local = [*sum];
                int8::multiply::<S, C, GROUPS, LEANS, LIMITED, true>(simd, codes, pivot, panel, x, &mut local);
                [*sum] = local;
            });
        }
        vectorized!(simd, int8::multiply::<S, C, GROUPS, LEANS, LIMITED, false>(simd, codes, pivot, panel, x, sums))
    }
}

impl<S: Simd, C: Codes, const GROUPS: usize, const LEANS: bool> Multiply for Family<S, C, GROUPS, LEANS> {
    fn multiply(&self, rounding: Rounding, panel: Panel, x: &[Quantized], sums: &mut [f32]) {
        if const { int8::may_limit_pairs::<S, C>() } && rounding.largest_pair.is_some() {
            return self.multiply_as::<true>(panel, x, sums);
        }
        self.multiply_as::<false>(panel, x, sums)
    }
}

impl<S: Simd, C: Codes, const GROUPS: usize, const LEANS: bool> Expand for Family<S, C, GROUPS, LEANS> {
    fn expand(&self, panel: Panel, visit: &mut Visitor) {
        expand::<S, C, GROUPS>(self.simd, &self.codes, panel, visit);
    }
}

/// Apart, so that families that differ only in leaning share it.
#[inline(never)]
fn expand<S: Simd, C: Codes, const GROUPS: usize>(simd: S, codes: &C, panel: Panel, visit: &mut Visitor) {
    vectorized!(simd, exact::expand::<S, C, GROUPS>(simd, codes, panel, visit))
}

struct Dense<S>(S, DType);

impl<S: Simd> Expand for Dense<S> {
    fn expand(&self, panel: Panel, visit: &mut Visitor) {
        let simd = self.0;
        // Each arm is a loop for its own type.
        match self.1 {
            DType::F16 => vectorized!(simd, dense::expand(simd, DType::F16, panel, visit)),
            DType::Bf16 => vectorized!(simd, dense::expand(simd, DType::Bf16, panel, visit)),
            DType::F32 => vectorized!(simd, dense::expand(simd, DType::F32, panel, visit)),
        }
    }

    fn try_accumulate(&self, panel: Panel, x: &[[f32; CHUNK]], sums: &mut [f32], compensations: &mut [f32]) -> bool {
        let simd = self.0;
        match self.1 {
            DType::F16 if const { S::PAIRS_F16 } => {
                vectorized!(simd, dense::accumulate::<S, true>(simd, DType::F16, panel, x, sums, compensations))
            }
            DType::F16 => {
                vectorized!(simd, dense::accumulate::<S, false>(simd, DType::F16, panel, x, sums, compensations))
            }
            DType::Bf16 => {
                vectorized!(simd, dense::accumulate::<S, false>(simd, DType::Bf16, panel, x, sums, compensations))
            }
            DType::F32 => return false,
        }
        true
    }
}

impl<S: Simd> Int16 for Dense<S> {
    fn round(&self, stretches: &[&[f32; int16::COLUMNS]], out: &mut [Stretch]) {
        vectorized!(self.0, int16::round(stretches, out))
    }

    fn multiply(&self, panel: Panel, x: &[Stretch], sums: &mut [f32]) {
        let simd = self.0;
        match self.1 {
            DType::F16 => vectorized!(simd, int16::multiply(simd, DType::F16, panel, x, sums)),
            _ => vectorized!(simd, int16::multiply(simd, DType::Bf16, panel, x, sums)),
        }
    }
}

impl<S: Simd> Common for S {
    fn pack(&self, layout: &Layout, rows: &[&[u8]], file: &mut [u32], panel: &mut [u32]) {
        vectorized!(*self, packed::pack_panel(*self, layout, rows, file, panel))
    }

    fn quantize(&self, rounding: Rounding, chunks: &[&[f32; CHUNK]], out: &mut [Quantized]) {
        vectorized!(*self, quantize(*self, rounding, chunks, out))
    }

    fn accumulate(&self, chunks: &[f32], x: &[[f32; CHUNK]], sums: &mut [f32], compensations: &mut [f32]) {
        let chunks = bytemuck::cast_slice(chunks).as_chunks().0.as_chunks().0;
        vectorized!(*self, exact::accumulate::<S, _, false>(*self, chunks, |&step| step, x, sums, compensations))
    }

    fn activate(&self, activation: Activation, values: &mut [f32]) {
        vectorized!(*self, activate(activation, values))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::Portable;

    #[test]
    fn packing_adds_under_three_percent() {
        for (format, columns) in Format::all().flat_map(|format| [(format, 2304), (format, 4096)]) {
            let packed = 4 * Kernels::of(Portable, format).layout.panel_words(columns);
            let file = format.row_bytes(columns).unwrap();
            assert!(packed * 100 < file * 103, "{format:?} grows from {file} to {packed} bytes");
        }
    }
}
