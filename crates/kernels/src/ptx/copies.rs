//! Shared memory, its barriers, and the copies that arrive on them.

use super::{F32x4, l, r, value};
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::generic_to_shared;

/// The start of the block's shared memory, whose size the launch gives. A second call would declare more.
#[cube]
pub fn declare_shared() -> u32 {
    let shared = Shared::<[u32]>::new_aligned_slice(1usize, 1024usize);
    r(generic_to_shared::<u32>(shared.as_ptr()))
}

/// The same place in the shared memory of block `rank` of the cluster.
#[cube]
pub fn in_block(address: u32, rank: u32) -> u32 {
    let out: u32;
    gpu_asm!("mapa.shared::cluster.u32 {}, {}, {};", out(_) out, in(_) r(address), in(_) r(rank), options(pure, nomem));
    r(out)
}

#[cube]
pub fn barrier_init(barrier: u32, arrivals: u32) {
    gpu_asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(_) r(barrier), in(_) r(arrivals));
}

/// Makes initialized barriers visible to the copy engine and to the cluster.
#[cube]
pub fn fence_barrier_init() {
    gpu_asm!("fence.mbarrier_init.release.cluster;");
}

/// Makes ordinary writes to shared memory visible to wgmma.
#[cube]
pub fn fence_async() {
    gpu_asm!("fence.proxy.async.shared::cta;");
}

#[cube]
pub fn barrier_arrive(barrier: u32) {
    gpu_asm!("mbarrier.arrive.shared::cta.b64 _, [{}];", in(_) r(barrier));
}

/// Arrives at an address from [`in_block`].
#[cube]
pub fn barrier_arrive_remote(barrier: u32) {
    gpu_asm!("mbarrier.arrive.shared::cluster.b64 _, [{}];", in(_) r(barrier));
}

/// Arrives, and holds the phase open until `bytes` more have landed.
#[cube]
pub fn barrier_expect(barrier: u32, bytes: u32) {
    gpu_asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};", in(_) r(barrier), in(_) r(bytes));
}

#[cube]
pub fn barrier_wait(barrier: u32, parity: u32) {
    gpu_asm!(
        "{{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [{}], {}; @!p bra WAIT; }}",
        in(_) r(barrier), in(_) r(parity)
    );
}

/// Whether [`barrier_wait`] would return at once.
#[cube]
pub fn barrier_has_passed(barrier: u32, parity: u32) -> bool {
    let out: u32;
    gpu_asm!(
        "{{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [{1}], {2}; selp.u32 {0}, 1, 0, p; }}",
        out(_) out, in(_) r(barrier), in(_) r(parity)
    );
    r(out) != 0
}

// Asynchronous copies.

/// How L2 treats what a copy reads. What is read only once leaves it first.
#[cube]
pub fn cache_policy(read_once: bool) -> u64 {
    let out: u64;
    gpu_asm!(
        "{{ .reg .pred p; .reg .b64 first, normal; setp.ne.b32 p, {1}, 0;",
        "createpolicy.fractional.L2::evict_first.b64 first; createpolicy.fractional.L2::evict_normal.b64 normal;",
        "selp.b64 {0}, first, normal, p; }}",
        out(_) out, in(_) r(u32::cast_from(read_once))
    );
    l(out)
}

#[cube]
pub fn copy_bytes(to: u32, from: u64, bytes: u32, barrier: u32, policy: u64) {
    gpu_asm!(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [{}], [{}], {}, [{}], {};",
        in(_) r(to), in(_) l(from), in(_) r(bytes), in(_) r(barrier), in(_) l(policy)
    );
}

/// Starts to bring whole granules of 16 bytes to L2.
#[cube]
pub fn prefetch_bytes(from: u64, bytes: u32) {
    gpu_asm!("cp.async.bulk.prefetch.L2.global [{}], {};", in(_) l(from), in(_) r(bytes));
}

/// The address of one of the tensor maps among the parameters of `kernel`, which CubeCL cannot take.
#[cube]
pub fn tensor_map_parameter(#[comptime] kernel: &str, #[comptime] index: u32) -> u64 {
    let out: u64;
    gpu_asm!(
        "mov.u64 {map}, {kernel}_param_{index}; cvta.param.u64 {map}, {map}; prefetch.tensormap [{map}];",
        map = out(_) out
    );
    l(out)
}

/// Copies one box of a tensor map; with `multicast`, to every block of the cluster in `mask`.
#[cube]
pub fn copy_box(to: u32, map: u64, row: u32, quarter: u32, barrier: u32, mask: u32, #[comptime] multicast: bool) {
    let (qualifier, operand) = comptime![if multicast { (".multicast::cluster", ", mask") } else { ("", "") }];
    gpu_asm!(
        "{{ .reg .b16 mask; cvt.u16.u32 mask, {};",
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes{qualifier} [{}], [{}, {{0, {}, {}}}], [{}]{operand}; }}",
        in(_) r(mask), in(_) r(to), in(_) l(map), in(_) r(row), in(_) r(quarter), in(_) r(barrier)
    );
}

/// Stores at an address from [`in_block`] and counts the bytes on that block's barrier.
#[cube]
pub fn store_remote(address: u32, values: F32x4, barrier: u32) {
    gpu_asm!(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [{}], {}, [{}];",
        in(_) r(address), in(_) value::<F32x4>(values), in(_) r(barrier)
    );
}
