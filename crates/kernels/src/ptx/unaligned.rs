//! What reading a file's own layout needs, whose rows start at any byte.

use super::{r, value};
use cubecl::prelude::*;

/// The same address. The compiler cannot know it sooner, so nothing that uses it moves above here.
#[cube]
pub fn settled<A: Int>(address: A) -> A {
    let out: A;
    let bits = comptime![8 * size_of::<A>()];
    gpu_asm!("mov.b{bits} {}, {};", out(_) out, in(_) value::<A>(address));
    value::<A>(out)
}

/// `over` where the mask is set, and `under` elsewhere. Written with two masks it would take two instructions.
#[cube]
pub fn blend(under: u32, over: u32, #[comptime] mask: u32) -> u32 {
    let out: u32;
    gpu_asm!("lop3.b32 {}, {}, {}, {mask}, 0xd8;", out(_) out, in(_) r(under), in(_) r(over), options(pure, nomem));
    r(out)
}
