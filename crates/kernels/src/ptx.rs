//! The instructions that CubeCL has no name for, or only with CUDA's headers, as inline PTX.
//!
//! A `u32` address is in shared memory and a `u64` address in global memory. Half-precision values
//! travel in `u32`s, two to a register, the first in the low half.

mod ampere;
mod attention;
mod copies;
pub mod layer;
pub mod unaligned;

pub use ampere::*;
pub use attention::*;
pub use copies::*;
use cubecl::prelude::*;
use kukri_formats::DType;

pub type U32x2 = Vector<u32, Const<2>>;
pub type U32x4 = Vector<u32, Const<4>>;
pub type F32x2 = Vector<f32, Const<2>>;
pub type F32x4 = Vector<f32, Const<4>>;

/// `gpu_asm!` hands a mutable variable over by address, so every operand is read through this.
#[cube]
#[allow(unused_variables)]
fn value<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}

// The same for each type, named as in CUDA's operand constraints.

#[cube]
fn r(variable: u32) -> u32 {
    value::<u32>(variable)
}

#[cube]
fn l(variable: u64) -> u64 {
    value::<u64>(variable)
}

#[cube]
fn f(variable: f32) -> f32 {
    value::<f32>(variable)
}

// Threads and launches.

/// The warp's index in its block, in a form that the compiler knows to be uniform.
#[cube]
pub fn warp_index() -> u32 {
    shuffle(UNIT_POS / 32, 0u32, 32u32)
}

#[cube]
pub fn lane_index() -> u32 {
    UNIT_POS % 32
}

/// Reads `word` from lane `from` of each run of `width` lanes.
#[cube]
pub fn shuffle(word: u32, from: u32, #[comptime] width: u32) -> u32 {
    let segment = comptime![((32 - width) << 8) | 31];
    let out: u32;
    gpu_asm!("shfl.sync.idx.b32 {}, {}, {}, {segment}, -1;", out(_) out, in(_) r(word), in(_) r(from), options(nomem));
    r(out)
}

/// A constant that the assembler cannot see through, and so keeps in a register rather than move into one for each use.
#[cube]
pub fn pinned(constant: u32) -> u32 {
    let out: u32;
    gpu_asm!("{{ .reg .b32 zero; mov.u32 zero, %tid.y; add.u32 {}, zero, {}; }}", out(_) out, in(_) r(constant), options(pure, nomem));
    r(out)
}

/// True in one lane of a converged warp.
#[cube]
pub fn elect() -> bool {
    let out: u32;
    gpu_asm!("{{ .reg .pred p; elect.sync _|p, -1; selp.b32 {}, 1, 0, p; }}", out(_) out, options(nomem));
    r(out) != 0
}

#[cube]
pub fn warp_max(word: u32) -> u32 {
    let out: u32;
    gpu_asm!("redux.sync.max.u32 {}, {}, -1;", out(_) out, in(_) r(word), options(nomem));
    r(out)
}

#[cube]
pub fn warp_sum(word: u32) -> u32 {
    let out: u32;
    gpu_asm!("redux.sync.add.u32 {}, {}, -1;", out(_) out, in(_) r(word), options(nomem));
    r(out)
}

#[cube]
pub fn sync_warp() {
    gpu_asm!("bar.warp.sync -1;");
}

/// A barrier among the block's first `warps` warps.
#[cube]
pub fn sync_first_warps(#[comptime] warps: u32) {
    let threads = comptime![warps * 32];
    gpu_asm!("bar.sync 1, {threads};");
}

/// Arrives at a barrier among the cluster's live threads, after this thread's accesses have landed if `ordered`.
#[cube]
pub fn cluster_arrive(#[comptime] ordered: bool) {
    let order = comptime![if ordered { "release" } else { "relaxed" }];
    gpu_asm!("barrier.cluster.arrive.{order};");
}

#[cube]
pub fn cluster_wait() {
    gpu_asm!("barrier.cluster.wait;");
}

#[cube]
pub fn release_registers(#[comptime] keep: u32) {
    gpu_asm!("setmaxnreg.dec.sync.aligned.u32 {keep};");
}

#[cube]
pub fn claim_registers(#[comptime] count: u32) {
    gpu_asm!("setmaxnreg.inc.sync.aligned.u32 {count};");
}

/// Lets the next kernel in the stream start while this one runs.
#[cube]
pub fn launch_dependents() {
    let exists = has_dependent_launch();
    if comptime![exists] {
        gpu_asm!("griddepcontrol.launch_dependents;");
    }
}

/// Waits until the previous kernel has finished and its writes are visible.
#[cube]
pub fn wait_for_previous_kernel() {
    let exists = has_dependent_launch();
    if comptime![exists] {
        gpu_asm!("griddepcontrol.wait;");
    }
}

// Loads and stores. `A` is the type of the address, and so picks the memory.

/// The PTX state space and type of an access of 2, 4, 8 or 16 bytes.
fn access(address_bytes: usize, bytes: u32) -> String {
    let space = if address_bytes == 4 { "shared" } else { "global" };
    format!(
        "{space}{}",
        match bytes {
            2 => ".u16",
            4 => ".b32",
            8 => ".v2.b32",
            _ => ".v4.b32",
        }
    )
}

/// Loads 2 or 4 bytes into a `u32`, or 8 or 16 into a vector.
#[cube]
pub fn load<A: Int, T: CubePrimitive>(address: A, #[comptime] bytes: u32) -> T {
    let kind = comptime![access(size_of::<A>(), bytes)];
    let out: T;
    gpu_asm!("ld.{kind} {}, [{}];", out(_) out, in(_) value::<A>(address));
    value::<T>(out)
}

#[cube]
pub fn store<A: Int, T: CubePrimitive>(address: A, data: T, #[comptime] bytes: u32) {
    let kind = comptime![access(size_of::<A>(), bytes)];
    gpu_asm!("st.{kind} [{}], {};", in(_) value::<A>(address), in(_) value::<T>(data));
}

/// A predicated [`store`], which keeps an unrolled epilogue free of branches.
#[cube]
pub fn store_if<A: Int, T: CubePrimitive>(condition: bool, address: A, data: T, #[comptime] bytes: u32) {
    let kind = comptime![access(size_of::<A>(), bytes)];
    gpu_asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.{kind} [{}], {}; }}",
        in(_) r(u32::cast_from(condition)), in(_) value::<A>(address), in(_) value::<T>(data)
    );
}

/// Adds to a word of shared memory, and returns what it held.
#[cube]
pub fn add_shared(address: u32, amount: u32) -> u32 {
    let out: u32;
    gpu_asm!("atom.shared.add.u32 {}, [{}], {};", out(_) out, in(_) r(address), in(_) r(amount));
    r(out)
}

/// Appends the words of one load of any width.
#[cube]
pub fn load_words<A: Int>(words: &mut Sequence<u32>, address: A, #[comptime] bytes: u32) {
    if comptime![bytes == 16] {
        let loaded = load::<A, U32x4>(address, bytes);
        #[unroll]
        for i in 0..4usize {
            words.push(loaded.extract(i));
        }
    } else if comptime![bytes == 8] {
        let loaded = load::<A, U32x2>(address, bytes);
        words.push(loaded.extract(0usize));
        words.push(loaded.extract(1usize));
    } else {
        words.push(load::<A, u32>(address, bytes));
    }
}

/// Four 8 x 8 matrices of halves; lane `l` gives the address of row `l % 8` of matrix `l / 8`.
#[cube]
pub fn load_matrices(address: u32) -> U32x4 {
    let out: U32x4;
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {}, [{}];", out(_) out, in(_) r(address));
    value::<U32x4>(out)
}

// Arithmetic.

#[cube]
pub fn widen_f16(bits: u32) -> f32 {
    let out: f32;
    gpu_asm!(
        "{{ .reg .b16 h; cvt.u16.u32 h, {bits}; cvt.f32.f16 {out}, h; }}",
        out = out(_) out, bits = in(_) r(bits), options(pure, nomem)
    );
    f(out)
}

#[cube]
pub fn rounded_product(a: f32, b: f32) -> f32 {
    let out: f32;
    gpu_asm!("mul.rn.f32 {}, {}, {};", out(_) out, in(_) f(a), in(_) f(b), options(pure, nomem));
    f(out)
}

/// Rounds two floats to a pair of halves.
#[cube]
pub fn narrow_pair(first: f32, second: f32, #[comptime] half: DType) -> u32 {
    let out: u32;
    gpu_asm!("cvt.rn.{half}x2.f32 {}, {}, {};", out(_) out, in(_) f(second), in(_) f(first), options(pure, nomem));
    r(out)
}

/// One half of a pair in both places. It folds into the instruction that uses it.
#[cube]
pub fn splat(pair: u32, #[comptime] index: u32) -> u32 {
    let out: u32;
    gpu_asm!(
        "{{ .reg .b16 h<2>; mov.b32 {{h0, h1}}, {pair}; mov.b32 {out}, {{h{index}, h{index}}}; }}",
        out = out(_) out, pair = in(_) r(pair), options(pure, nomem)
    );
    r(out)
}

#[cube]
pub fn fma_pairs(a: u32, b: u32, c: u32, #[comptime] half: DType) -> u32 {
    let out: u32;
    gpu_asm!("fma.rn.{half}x2 {}, {}, {}, {};", out(_) out, in(_) r(a), in(_) r(b), in(_) r(c), options(pure, nomem));
    r(out)
}

/// bf16 has no plain product before Hopper, and adding -0.0 changes nothing.
#[cube]
pub fn mul_pairs(a: u32, b: u32, #[comptime] half: DType) -> u32 {
    fma_pairs(a, b, 0x8000_8000u32, half)
}

/// Four of eight bytes, by the low nibbles of `selectors`. A nibble's top bit spreads its byte's sign instead.
#[cube]
pub fn permute_bytes(low: u32, high: u32, selectors: u32) -> u32 {
    let out: u32;
    gpu_asm!("prmt.b32 {}, {}, {}, {};", out(_) out, in(_) r(low), in(_) r(high), in(_) r(selectors), options(pure, nomem));
    r(out)
}

/// `1 / (1 + 2^x)` to about 2 units in the last place, with no branch.
#[cube]
pub fn logistic_base_2(x: f32) -> f32 {
    let out: f32;
    gpu_asm!(
        "{{ .reg .f32 t; ex2.approx.ftz.f32 t, {x}; add.f32 t, t, 0f3F800000; rcp.approx.ftz.f32 {out}, t; }}",
        out = out(_) out, x = in(_) f(x), options(pure, nomem)
    );
    f(out)
}

// Tensor cores.

/// `sums + a b` for 16 rows, 16 columns and 8 tokens.
#[cube]
pub fn mma(a: U32x4, b_low: u32, b_high: u32, sums: F32x4, #[comptime] half: DType) -> F32x4 {
    let out: F32x4;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 {}, {}, {{{}, {}}}, {};",
        out(_) out, in(_) value::<U32x4>(a), in(_) r(b_low), in(_) r(b_high), in(_) value::<F32x4>(sums), options(nomem)
    );
    value::<F32x4>(out)
}

/// `gpu_asm!` has no `inout`, so wgmma's accumulators are PTX registers declared once by name.
#[cube]
pub fn declare_accumulators(#[comptime] count: u32) {
    gpu_asm!(".reg .f32 acc<{count}>;");
}

#[cube]
pub fn clear_accumulators(#[comptime] count: u32) {
    #[unroll]
    for i in 0..count {
        let index = comptime![i];
        gpu_asm!("mov.f32 acc{index}, 0f00000000;");
    }
}

/// Four accumulators, from `first` on.
#[cube]
pub fn accumulators(#[comptime] first: u32) -> F32x4 {
    let mut sums = F32x4::empty();
    #[unroll]
    for i in 0..4usize {
        let index = comptime![first as usize + i];
        let out: f32;
        gpu_asm!("mov.f32 {}, acc{index};", out(_) out);
        sums.insert(i, f(out));
    }
    sums
}

fn accumulator_list(first: u32, count: u32) -> String {
    (first..first + count).map(|i| format!("acc{i}")).collect::<Vec<_>>().join(",")
}

/// Starts one group of wgmmas: 64 rows by 64 columns of `fragments` times the swizzled box at `operand`.
///
/// The product is added to the accumulators from `first` on.
#[cube]
pub fn wgmma_batch(
    fragments: &Sequence<U32x4>,
    operand: u32,
    #[comptime] first: u32,
    #[comptime] tokens: u32,
    #[comptime] half: DType,
) {
    let list = comptime![accumulator_list(first, tokens / 2)];
    let descriptor = matrix_descriptor(operand, 16u32);
    wgmma_fence();
    #[unroll]
    for step in 0..4usize {
        let columns = descriptor + comptime![step as u64 * 2];
        let fragment = fragments[step];
        gpu_asm!(
            "wgmma.mma_async.sync.aligned.m64n{tokens}k16.f32.{half}.{half} {{{list}}}, {}, {}, 1, 1, 1, 0;",
            in(_) value::<U32x4>(fragment), in(_) l(columns)
        );
    }
    wgmma_commit();
}

/// For lines of 128 bytes, swizzled by 128, with 1024 bytes between groups of eight. Adding 1 moves it 16 bytes on.
///
/// `panel_bytes` lie between runs of 64 columns, which matters only to a transposed operand.
#[cube]
pub fn matrix_descriptor(address: u32, #[comptime] panel_bytes: u32) -> u64 {
    u64::cast_from((address & 0x3ffff) >> 4) | comptime![0x4000_0040_0000_0000u64 | u64::from(panel_bytes / 16) << 16]
}

/// Orders this warp's use of registers ahead of the wgmmas that follow.
#[cube]
pub fn wgmma_fence() {
    gpu_asm!("wgmma.fence.sync.aligned;");
}

#[cube]
pub fn wgmma_commit() {
    gpu_asm!("wgmma.commit_group.sync.aligned;");
}

#[cube]
pub fn wgmma_wait(#[comptime] pending: u32) {
    gpu_asm!("wgmma.wait_group.sync.aligned {pending};");
}
