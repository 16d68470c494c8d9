//! What reading a file's own layout needs, whose rows start at any byte.

use super::{l, r, value};
use cubecl::prelude::*;

/// What one asynchronous copy moves, between addresses that are aligned to as much.
pub const GRANULE_BYTES: u32 = 16;

/// Starts to copy the first `bytes` of a granule, and to fill the rest with zeros. It reads no other byte.
#[cube]
pub fn copy_granule(to: u32, from: u64, bytes: u32) {
    gpu_asm!("cp.async.cg.shared.global.L2::128B [{}], [{}], 16, {};", in(_) r(to), in(_) l(from), in(_) r(bytes));
}

/// Starts to bring a line to L2.
#[cube]
pub fn prefetch(address: u64) {
    gpu_asm!("prefetch.global.L2 [{}];", in(_) l(address));
}

/// The same address. The compiler cannot know it sooner, so nothing that uses it moves above here.
#[cube]
pub fn settled<A: Int>(address: A) -> A {
    let out: A;
    let bits = comptime![8 * size_of::<A>()];
    gpu_asm!("mov.b{bits} {}, {};", out(_) out, in(_) value::<A>(address));
    value::<A>(out)
}

/// Loads 1, 2 or 4 bytes that no longer change, from a [`settled`] address.
/// Unlike [`super::load`], the compiler merges equal ones.
#[cube]
pub fn load_settled<A: Int>(address: A, #[comptime] offset: u32, #[comptime] bytes: u32) -> u32 {
    let (space, bits) = comptime![(if size_of::<A>() == 4 { "shared" } else { "global" }, 8 * bytes)];
    let out: u32;
    gpu_asm!("ld.{space}.u{bits} {}, [{}+{offset}];", out(_) out, in(_) value::<A>(address), options(pure, nomem));
    r(out)
}

/// `over` where the mask is set, and `under` elsewhere. Written with two masks it would take two instructions.
#[cube]
pub fn blend(under: u32, over: u32, #[comptime] mask: u32) -> u32 {
    let out: u32;
    gpu_asm!("lop3.b32 {}, {}, {}, {mask}, 0xd8;", out(_) out, in(_) r(under), in(_) r(over), options(pure, nomem));
    r(out)
}
