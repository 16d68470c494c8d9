//! The instructions that portable kernels reach through [`crate::target`].

use super::{access, f, l, r, value};
use cubecl::prelude::*;

/// Where a slice starts in global memory.
#[cube]
pub fn address_of<T: CubePrimitive>(buffer: &[T]) -> u64 {
    let out: u64;
    gpu_asm!("cvta.to.global.u64 {}, {};", out(_) out, in(_) buffer.as_ptr(), options(pure, nomem));
    l(out)
}

/// A predicated [`super::load`], whose result means nothing unless it is `wanted`.
#[cube]
pub fn load_if<T: CubePrimitive>(wanted: bool, address: u64, #[comptime] bytes: u32) -> T {
    let kind = comptime![access(size_of::<u64>(), bytes)];
    let out: T;
    gpu_asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {wanted}, 0; @p ld.{kind} {out}, [{address}]; }}",
        out = out(_) out, wanted = in(_) r(u32::cast_from(wanted)), address = in(_) l(address)
    );
    value::<T>(out)
}

/// A predicated [`super::unaligned::prefetch`].
#[cube]
pub fn prefetch_if(wanted: bool, address: u64) {
    gpu_asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p prefetch.global.L2 [{}]; }}",
        in(_) r(u32::cast_from(wanted)), in(_) l(address)
    );
}

/// The word of the lane whose index differs in the bits of `mask`.
#[cube]
pub fn shuffle_xor(word: u32, #[comptime] mask: u32) -> u32 {
    let out: u32;
    gpu_asm!("shfl.sync.bfly.b32 {}, {}, {mask}, 31, -1;", out(_) out, in(_) r(word), options(nomem));
    r(out)
}

/// One instruction of the special function unit, such as `ex2.approx.ftz`.
#[cube]
pub fn special(x: f32, #[comptime] instruction: &str) -> f32 {
    let out: f32;
    gpu_asm!("{instruction}.f32 {}, {};", out(_) out, in(_) f(x), options(pure, nomem));
    f(out)
}

/// To 2 units in the last place over the whole range, with no branch.
#[cube]
pub fn quotient(a: f32, b: f32) -> f32 {
    let out: f32;
    gpu_asm!("div.full.f32 {}, {}, {};", out(_) out, in(_) f(a), in(_) f(b), options(pure, nomem));
    f(out)
}

#[cube]
pub fn max_or_nan(a: f32, b: f32) -> f32 {
    let out: f32;
    gpu_asm!("max.NaN.f32 {}, {}, {};", out(_) out, in(_) f(a), in(_) f(b), options(pure, nomem));
    f(out)
}
