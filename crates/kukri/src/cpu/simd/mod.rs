//! The few vector operations in which the kernels are written. A lane is a row of the weight.
//!
//! Every instruction set has room for 16 vectors: where there are 32 registers a vector is a pair of them, which then
//! share each broadcast activation.

#[cfg(all(target_arch = "x86_64", target_os = "linux"))]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

pub use math::{exp, tanh};
#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use super::bf16::Unit;
use bytemuck::{Pod, Zeroable};

/// A multiple of every [`Simd::LANES`].
pub const MAX_LANES: usize = 32;

/// The 32-bit words in a [`Run`].
pub const RUN_WORDS: usize = 8;
/// Consecutive words of one row.
pub type Run = [u8; 4 * RUN_WORDS];

/// How many bytes ahead [`Simd::stream`] prefetches. On Zen 5, 8 KiB read 10% faster than 4 KiB.
pub const STREAM_DISTANCE: usize = 8192;
pub const CACHE_LINE: usize = 64;

/// Four int8 activations: what a lane's four bytes of codes meet in one step.
pub type Quad = [i8; 4];

/// The most entries of a [`Codebook`]; a power of two.
const CODEBOOK_LEN: usize = 2048;

#[repr(C, align(64))]
pub struct Codebook {
    /// The last is padding, since an entry is gathered with the next.
    entries: [u16; CODEBOOK_LEN + 1],
    len: usize,
}

impl Codebook {
    pub fn new(entries: &[u16]) -> Box<Codebook> {
        let mut book = Box::new(Codebook { entries: [0; _], len: entries.len() });
        book.entries[..entries.len()].copy_from_slice(entries);
        book
    }
}

/// Floats that are whole, aligned vectors of every instruction set.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Strip(pub [f32; MAX_LANES]);

// SAFETY: it is floats and no padding.
unsafe impl Zeroable for Strip {}
// SAFETY: as above.
unsafe impl Pod for Strip {}

/// Two registers as one vector.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Pair<T>([T; 2]);

/// An instruction set. A value of the type proves that the processor has it.
///
/// Everything between [`Simd::run`] and these methods must be `#[inline(always)]`, or it is compiled without the set.
pub trait Simd: Copy + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether its vectors are the processor's own registers.
    const IS_NATIVE: bool = true;
    const LANES: usize;
    /// Whether [`Simd::dot`] takes codes of 8 bits as signed. Shorter ones are unsigned.
    const SIGNED_BYTES: bool = true;
    /// Whether [`Simd::dot`] sums each two products in 16 bits, so that codes of 8 bits cost it more than those of 7.
    const SATURATES_PAIRS: bool = false;
    /// Whether each step of [`Simd::dot`] waits for a multiplication, so that it needs several tokens to keep busy.
    const CHAINS_PRODUCTS: bool = false;
    /// Whether a plain load for each lane beats [`Simd::look_up`].
    const LOADS_ENTRIES: bool = true;
    /// Whether parting the two f16 of a lane costs more than converting them, so that they are best multiplied in place.
    const PAIRS_F16: bool = false;
    /// Whether it has [`Simd::dot_halves`], at more than half the rate of [`Simd::mul_add`].
    const DOTS_HALVES: bool = false;

    type Ints: Pod;
    type Floats: Pod;

    /// Calls `kernel`, compiled for this instruction set.
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// The same, but its code is never copied into its callers.
    fn run_apart(self, kernel: impl FnOnce());
    /// A hint; any address will do.
    fn prefetch(self, address: *const u8);

    fn splat_int(self, value: u32) -> Self::Ints;
    fn and(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn or(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn xor(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn sub_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Of signed integers.
    fn max_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    fn shift_left(self, a: Self::Ints, bits: u32) -> Self::Ints;
    fn shift_right(self, a: Self::Ints, bits: u32) -> Self::Ints;

    /// The low 16 bits of the product of each half of a lane with the same half of `b`.
    fn mul_halves(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The high 16 bits of the same, unsigned.
    fn carries(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The table's entry for each byte, which is below 16.
    fn shuffle(self, bytes: Self::Ints, table: &[u8; 16]) -> Self::Ints;
    /// From the run of each lane to a vector for each place in the runs.
    fn transpose<'a>(self, run: impl Fn(usize) -> &'a Run) -> [Self::Ints; RUN_WORDS];

    /// The value of each signed integer.
    fn to_floats(self, a: Self::Ints) -> Self::Floats;
    /// The f16 in each lane's low half.
    fn f16_bits(self, a: Self::Ints) -> Self::Floats;

    /// A lane for each signed byte at the start of `bytes`.
    fn i8s(self, bytes: &[u8]) -> Self::Ints;
    /// The same for unsigned numbers of two bytes.
    fn u16s(self, bytes: &[u8]) -> Self::Ints;
    /// The same for f16.
    fn f16s(self, bytes: &[u8]) -> Self::Floats;

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN if `b` is, and either if only `a` is.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// NaN if `b` is, and either if only `a` is.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Of all the lanes. A NaN may hide the others.
    fn largest(self, a: Self::Floats) -> f32;
    /// `a * b + c`, rounded once or twice.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    /// Adds to each lane of a token's sum the products of its bytes of `codes` with `x`, which never holds -128.
    ///
    /// Codes have `bits` bits, a constant, or `x` keeps each two products as small as those would.
    fn dot<const TOKENS: usize>(
        self,
        bits: usize,
        codes: &[Self::Ints],
        x: [&[Quad]; TOKENS],
        sums: &mut [Self::Ints; TOKENS],
    );

    fn matrix_unit(self) -> Option<&'static dyn Unit> {
        None
    }

    /// Adds to each lane the products of the signed halves of `a` and `b`.
    fn dot_halves(self, _a: Self::Ints, _b: Self::Ints, _sums: Self::Ints) -> Self::Ints {
        unreachable!("{} has no such instruction", Self::NAME)
    }

    /// Loads a word of the weights, and prefetches one that lies further on.
    #[inline(always)]
    fn stream(self, word: &Self::Ints) -> Self::Ints {
        self.prefetch(std::ptr::from_ref(word).cast::<u8>().wrapping_add(STREAM_DISTANCE));
        *word
    }

    /// The same for one of several words in a row, which need one prefetch to a line.
    #[inline(always)]
    fn stream_nth(self, word: &Self::Ints, index: usize) -> Self::Ints {
        if (index * size_of_val(word)).is_multiple_of(CACHE_LINE) { self.stream(word) } else { *word }
    }

    /// Replaces each half of each lane by the entry that it chooses.
    #[inline(always)]
    fn look_up<const N: usize>(self, indices: &mut [Self::Ints; N], book: &Codebook) {
        for index in bytemuck::cast_slice_mut::<_, u16>(indices) {
            *index = book.entries[usize::from(*index) % CODEBOOK_LEN];
        }
    }

    /// The f32 with each lane's bits.
    #[inline(always)]
    fn f32_bits(self, a: Self::Ints) -> Self::Floats {
        bytemuck::cast(a)
    }

    /// The bits of each float.
    #[inline(always)]
    fn to_bits(self, a: Self::Floats) -> Self::Ints {
        bytemuck::cast(a)
    }

    /// The floats at the start of `bytes`, which need not be aligned.
    #[inline(always)]
    fn f32s(self, bytes: &[u8]) -> Self::Floats {
        first(bytes)
    }

    #[inline(always)]
    fn vectors(self, strips: &[Strip]) -> &[Self::Floats] {
        bytemuck::cast_slice(strips)
    }

    #[inline(always)]
    fn vectors_mut(self, strips: &mut [Strip]) -> &mut [Self::Floats] {
        bytemuck::cast_slice_mut(strips)
    }
}

/// Unless that variable of the environment is 0.
#[cfg(target_arch = "x86_64")]
fn is_allowed(variable: &str) -> bool {
    std::env::var_os(variable).is_none_or(|on| on != "0")
}

/// Asks for a line in the second-level cache. Any address will do.
#[inline(always)]
#[allow(unused_variables, reason = "some processors have no such hint")]
pub fn prefetch_far(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast())
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it changes nothing, and cannot fault.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
    }
}

/// The value at the start of `bytes`.
#[inline(always)]
fn first<T: Pod>(bytes: &[u8]) -> T {
    bytemuck::pod_read_unaligned(&bytes[..size_of::<T>()])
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

/// [`Simd::run`] and [`Simd::run_apart`], for a type whose values prove that the processor has these features.
macro_rules! entries {
    ($features:literal) => {
        #[inline(always)]
        fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn enter<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            // SAFETY: `self` exists, so `detect` found these instructions.
            unsafe { enter(kernel) }
        }

        #[inline(always)]
        fn run_apart(self, kernel: impl FnOnce()) {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn enter(kernel: impl FnOnce()) {
                kernel()
            }
            // SAFETY: as above.
            unsafe { enter(kernel) }
        }
    };
}
use entries;

/// Methods whose bodies may use the instruction set, and nothing else that is unsafe.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists, so `detect` found these instructions.
            unsafe { $body }
        }
    )*};
}
use intrinsics;

/// Declares the pairs of a processor's registers of integers and of floats.
macro_rules! pairs {
    ($($name:ident of $register:ty),*) => {$(
        type $name = Pair<$register>;
        // SAFETY: a register is plain numbers and no padding.
        unsafe impl bytemuck::Zeroable for $name {}
        // SAFETY: as above.
        unsafe impl bytemuck::Pod for $name {}
    )*};
}
use pairs;

/// The same as [`intrinsics`] for pairs of registers. The body sees each register in turn, and whole what follows the semicolon.
macro_rules! paired {
    ($(fn $name:ident($($pair:ident: $type:ty),* $(; $whole:ident: $other:ty)?) -> $result:ty $body:block)*) => {
        super::intrinsics! {$(
            fn $name($($pair: $type,)* $($whole: $other)?) -> $result {
                Pair([{ $(let $pair = $pair.0[0];)* $body }, { $(let $pair = $pair.0[1];)* $body }])
            }
        )*}
    };
}
use paired;
