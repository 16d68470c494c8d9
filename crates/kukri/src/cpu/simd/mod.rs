//! The few vector operations in which the kernels are written. A lane is a row of the weight.

mod math;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use math::{exp, tanh};
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Vnni};

pub const LANES: usize = 8;

/// 32 bits of each of [`LANES`] rows.
pub type Word = [u32; LANES];

/// The bytes of [`LANES`] consecutive words of one row.
pub type Run = [u8; 4 * LANES];

/// Four int8 activations: what a lane's four bytes of codes meet in one step.
pub type Quad = [i8; 4];

/// The words in a table for [`Simd::gather`]; a power of two.
pub const GATHER_LEN: usize = 2048;

/// A float for each lane, aligned so that it never straddles cache lines.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct Lanes(pub [f32; LANES]);

// SAFETY: it is floats and no padding.
unsafe impl bytemuck::Zeroable for Lanes {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Lanes {}

/// An instruction set. A value of the type proves that the processor has it.
///
/// Everything between [`Simd::run`] and these methods must be `#[inline(always)]`, or it is compiled without the set.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether its vectors are the processor's own registers.
    const IS_NATIVE: bool;

    type Ints: Copy;
    type Floats: Copy;

    /// Calls `kernel`, compiled for this instruction set.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// The same, but its code is never copied into its callers.
    fn run_apart(self, kernel: impl FnOnce());
    /// A hint; any address will do.
    fn prefetch(self, address: *const Word);

    fn ints(self, word: &Word) -> Self::Ints;
    fn word(self, a: Self::Ints) -> Word;
    fn splat_int(self, value: u32) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: u32) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, bits: u32) -> Self::Ints;

    /// The low 16 bits of the product of each half of a lane with the same half of `b`.
    fn mul_halves(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The high 16 bits of the same, unsigned.
    fn carries(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The table's entry for each byte, which is below 16.
    fn shuffle(self, table: &[u8; 16], bytes: Self::Ints) -> Self::Ints;
    /// The table's entry for each lane's low bits.
    fn gather(self, table: &[u32; GATHER_LEN], indices: Self::Ints) -> Self::Ints;
    /// From a run of each row to a word of every row for each place in the run.
    fn transpose(self, runs: [&Run; LANES]) -> [Word; LANES];

    /// The value of each signed integer.
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// The f32 with each lane's bits.
    fn f32_bits(self, a: Self::Ints) -> Self::Floats;
    /// The f16 in each lane's low half.
    fn f16_bits(self, a: Self::Ints) -> Self::Floats;
    /// The bits of each float.
    fn to_bits(self, a: Self::Floats) -> Self::Ints;

    /// A lane for each signed byte.
    fn i8s(self, bytes: &[u8; LANES]) -> Self::Ints;
    /// A lane for each f16.
    fn f16s(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    /// A lane for each bf16.
    fn bf16s(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;

    fn load(self, lanes: &Lanes) -> Self::Floats;
    fn store(self, a: Self::Floats) -> Lanes;
    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` where either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`, rounded once or twice.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    /// In each lane, the sum of the products of its bytes of `codes` with `x`, which never holds -128.
    ///
    /// Codes are unsigned numbers of `bits` bits, a constant, except that those of 8 bits are signed.
    fn dot(self, bits: usize, codes: &[Self::Ints], x: &[Quad]) -> Self::Ints;
}

/// How many pairs of products of codes and activations are sure to fit an i16 together.
const fn steps_in_16_bits(code_bits: usize) -> usize {
    let largest_code = if code_bits == 8 { 128 } else { (1 << code_bits) - 1 };
    i16::MAX as usize / (2 * largest_code * 127)
}

/// Evaluates an expression through [`Simd::run`].
macro_rules! vectorized {
    ($simd:expr, $kernel:expr) => {
        $simd.run(
            #[inline(always)]
            move || $kernel,
        )
    };
}
pub(super) use vectorized;
