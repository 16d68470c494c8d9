//! What attention needs beyond a product: transposed operands, named barriers and a softmax's arithmetic.

use super::layer::{shuffle_xor, special};
use super::{U32x4, access, accumulator_list, f, l, r, value};
use cubecl::prelude::*;
use kukri_formats::DType;

/// The float of the lane whose index differs in `bit`.
#[cube]
pub fn exchange(own: f32, #[comptime] bit: u32) -> f32 {
    f32::reinterpret(shuffle_xor(u32::reinterpret(own), bit))
}

/// The first lane of the warp in which `condition` holds, or 32.
#[cube]
pub fn first_lane(condition: bool) -> u32 {
    let out: u32;
    gpu_asm!("{{ .reg .b32 t; brev.b32 t, {votes}; clz.b32 {out}, t; }}", out = out(_) out, votes = in(_) r(ballot(condition)), options(pure, nomem));
    r(out)
}

/// A bit for each lane.
#[cube]
pub fn ballot(condition: bool) -> u32 {
    let out: u32;
    gpu_asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {vote}, 0; vote.sync.ballot.b32 {out}, p, -1; }}",
        out = out(_) out, vote = in(_) r(u32::cast_from(condition)), options(nomem)
    );
    r(out)
}

/// Waits at a named barrier, from 1 to 15, until that many warps have come.
#[cube]
pub fn sync_named(barrier: u32, #[comptime] warps: u32) {
    let threads = comptime![warps * 32];
    gpu_asm!("bar.sync {}, {threads};", in(_) r(barrier));
}

/// The same for the warps in which `condition` holds, at a barrier whose name is a constant.
#[cube]
pub fn sync_named_if(condition: bool, #[comptime] barrier: u32, #[comptime] warps: u32) {
    let threads = comptime![warps * 32];
    gpu_asm!("{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p bar.sync {barrier}, {threads}; }}", in(_) r(u32::cast_from(condition)));
}

/// Counts at a named barrier, and goes on.
#[cube]
pub fn arrive_named(barrier: u32, #[comptime] warps: u32) {
    let threads = comptime![warps * 32];
    gpu_asm!("bar.arrive {}, {threads};", in(_) r(barrier));
}

/// `2^x` in one instruction. It is not marked pure, so it stays ahead of a wait that it is meant to fill.
#[cube]
pub fn exponential(x: f32) -> f32 {
    let out: f32;
    gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) out, in(_) f(x), options(nomem));
    f(out)
}

/// `1 / x` in one instruction, to a unit in the last place.
#[cube]
pub fn reciprocal(x: f32) -> f32 {
    special(x, "rcp.approx.ftz")
}

/// Loads 2 or 4 bytes if `condition` holds, and otherwise gives `fallback` and reads nothing.
#[cube]
pub fn load_or(condition: bool, address: u64, #[comptime] fallback: u32, #[comptime] bytes: u32) -> u32 {
    let bits = comptime![8 * bytes];
    let out: u32;
    gpu_asm!(
        "{{ .reg .pred p; .reg .b32 t; setp.ne.b32 p, {wanted}, 0; mov.b32 t, {fallback}; @p ld.global.u{bits} t, [{from}]; mov.b32 {out}, t; }}",
        out = out(_) out, wanted = in(_) r(u32::cast_from(condition)), from = in(_) l(address)
    );
    r(out)
}

/// As [`super::layer::load_if`], but never from L1, which may hold what was there before the previous kernel ended.
#[cube]
pub fn load_afresh<A: Int, T: CubePrimitive>(wanted: bool, address: A, #[comptime] bytes: u32) -> T {
    let (order, kind) =
        comptime![(if size_of::<A>() == 8 { ".relaxed.gpu" } else { "" }, access(size_of::<A>(), bytes))];
    let out: T;
    gpu_asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {wanted}, 0; @p ld{order}.{kind} {out}, [{address}]; }}",
        out = out(_) out, wanted = in(_) r(u32::cast_from(wanted)), address = in(_) value::<A>(address)
    );
    value::<T>(out)
}

/// As [`super::store_remote`], for two floats or four, if they are `wanted`.
#[cube]
pub fn send<T: CubePrimitive>(wanted: bool, address: u32, values: T, barrier: u32, #[comptime] count: u32) {
    gpu_asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v{count}.f32 [{}], {}, [{}]; }}",
        in(_) r(u32::cast_from(wanted)), in(_) r(address), in(_) value::<T>(values), in(_) r(barrier)
    );
}

/// As [`super::load_matrices`], with each matrix transposed.
#[cube]
pub fn load_transposed_matrices(address: u32) -> U32x4 {
    let out: U32x4;
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {}, [{}];", out(_) out, in(_) r(address));
    value::<U32x4>(out)
}

/// Transposes one 8 x 8 matrix of halves, of which each quad holds a row.
#[cube]
pub fn transpose(pair: u32) -> u32 {
    let out: u32;
    gpu_asm!("movmatrix.sync.aligned.m8n8.trans.b16 {}, {};", out(_) out, in(_) r(pair), options(nomem));
    r(out)
}

/// Copies the box of a tensor map of four axes that starts `byte` into a row.
#[cube]
pub fn copy_rows(to: u32, map: u64, byte: u32, row: u32, head: u32, entry: u32, barrier: u32) {
    gpu_asm!(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}, {{{}, {}, {}, {}}}], [{}];",
        in(_) r(to), in(_) l(map), in(_) r(byte), in(_) r(row), in(_) r(head), in(_) r(entry), in(_) r(barrier)
    );
}

#[cube]
pub fn scale_accumulator(#[comptime] index: u32, factor: f32) {
    gpu_asm!("mul.f32 acc{index}, acc{index}, {};", in(_) f(factor));
}

/// Starts `a bᵀ` for 64 rows, 16 columns and `width` rows of `b`, into the accumulators from `first` on.
#[cube]
pub fn wgmma_shared(
    a: u64,
    b: u64,
    #[comptime] first: u32,
    #[comptime] width: u32,
    #[comptime] adds: bool,
    #[comptime] half: DType,
) {
    let (list, keep) = comptime![(accumulator_list(first, width / 2), u32::from(adds))];
    gpu_asm!(
        "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{half}.{half} {{{list}}}, {}, {}, {keep}, 1, 1, 0, 0;",
        in(_) l(a), in(_) l(b)
    );
}

/// Starts to add `a b` for 64 rows, 16 rows of `b` and `width` columns to the first accumulators.
#[cube]
pub fn wgmma_transposed(a: U32x4, b: u64, #[comptime] width: u32, #[comptime] half: DType) {
    let list = comptime![accumulator_list(0, width / 2)];
    gpu_asm!(
        "wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{half}.{half} {{{list}}}, {}, {}, 1, 1, 1, 1;",
        in(_) value::<U32x4>(a), in(_) l(b)
    );
}
