//! What a main loop needs on architectures other than Hopper.

use super::{F32x4, U32x2, U32x4, l, r, value};
use cubecl::prelude::*;

/// Dependent launch came with clusters, which is the feature that CubeCL has a name for.
#[cube]
pub fn has_dependent_launch() -> comptime_type!(bool) {
    intrinsic!(|scope| scope.state().device_properties.as_ref().is_some_and(|device| device.features.cube_cluster))
}

// Asynchronous copies, which each thread issues and waits for itself.

/// If `wanted`, starts to fill 16 bytes: from global memory if they `exist` there, and otherwise with zeros.
#[cube]
pub fn copy_async(wanted: bool, to: u32, from: u64, exist: bool) {
    gpu_asm!(
        "{{ .reg .pred p, q; setp.ne.b32 p, {}, 0; setp.eq.b32 q, {}, 0; @p cp.async.cg.shared.global [{}], [{}], 16, q; }}",
        in(_) r(u32::cast_from(wanted)), in(_) r(u32::cast_from(exist)), in(_) r(to), in(_) l(from)
    );
}

/// Makes one group of the copies since the last.
#[cube]
pub fn commit_copies() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits for all of this thread's groups but the latest `pending`.
#[cube]
pub fn wait_for_copies(#[comptime] pending: u32) {
    gpu_asm!("cp.async.wait_group {pending};");
}

// Tensor cores.

/// As [`super::load_matrices`], for the first two.
#[cube]
pub fn load_two_matrices(address: u32) -> U32x2 {
    let out: U32x2;
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {}, [{}];", out(_) out, in(_) r(address));
    value::<U32x2>(out)
}

/// `start + a b` for 16 rows, 32 columns of signed bytes and 8 tokens.
#[cube]
pub fn mma_bytes_32(a: U32x4, b_low: u32, b_high: u32, start: U32x4) -> U32x4 {
    let out: U32x4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {}, {}, {{{}, {}}}, {};",
        out(_) out, in(_) value::<U32x4>(a), in(_) r(b_low), in(_) r(b_high), in(_) value::<U32x4>(start),
        options(nomem)
    );
    value::<U32x4>(out)
}

/// The same for 16 columns.
#[cube]
pub fn mma_bytes_16(a_first_row: u32, a_second_row: u32, b: u32, start: u32) -> U32x4 {
    let out: U32x4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {}, {{{}, {}}}, {{{}}}, {};",
        out(_) out, in(_) r(a_first_row), in(_) r(a_second_row), in(_) r(b), in(_) value::<U32x4>(U32x4::new(start)),
        options(nomem)
    );
    value::<U32x4>(out)
}

/// `sums + a b` for 16 rows, 8 columns of floats from [`round_tf32`] and 8 tokens.
#[cube]
pub fn mma_tf32(a: U32x4, b: U32x2, sums: F32x4) -> F32x4 {
    let out: F32x4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {}, {}, {}, {};",
        out(_) out, in(_) value::<U32x4>(a), in(_) value::<U32x2>(b), in(_) value::<F32x4>(sums), options(nomem)
    );
    value::<F32x4>(out)
}

/// Rounds to the ten bits of mantissa that a tensor core reads.
#[cube]
pub fn round_tf32(float: f32) -> u32 {
    let out: u32;
    gpu_asm!("cvt.rna.tf32.f32 {}, {};", out(_) out, in(_) value::<f32>(float), options(pure, nomem));
    r(out)
}
