//! Kernels that only read or only multiply, to measure what a GPU can do at best.

use crate::arguments::arguments;
use crate::linear::Gpu;
use crate::ptx::*;
use crate::{Kernel, Launch};
use cubecl::prelude::*;
use kukri_formats::DType;

pub(crate) const THREADS: u32 = 256;
pub(crate) const LOADS_IN_FLIGHT: u32 = 8;
const TOKENS: u32 = 256;
/// A thread's independent sums of f32, and its steps on each in a round, which dwarf the loop's own instructions.
const CHAINS: usize = 8;
const STEPS: usize = 32;
/// A thread's, in such a round.
pub(crate) const FLOAT_OPERATIONS: u32 = (2 * CHAINS * STEPS) as u32;
/// The one digest of its work that a thread stores.
pub(crate) const UNLIKELY: u32 = 0x1234_5678;
const OPERAND_BYTES: u32 = TOKENS * 128;

arguments! {
    pub struct Probe {
        pub address: u64,
        pub rounds: u32,
        /// Nonzero where Hopper is to use the instruction that the other cards have.
        pub by_mma: u32,
    }
}

/// A launch that reads at most `bytes` from `address`, and how many it reads. It may overwrite the first word.
pub fn read(address: u64, bytes: usize) -> (Launch, f64) {
    let block_bytes = (THREADS * LOADS_IN_FLIGHT * 16) as usize;
    let blocks = bytes / block_bytes;
    let launch = Launch::new(Kernel::ReadCeiling, blocks as u32, 0, &Probe { address, ..Probe::default() });
    (launch, (blocks * block_bytes) as f64)
}

/// A launch of bf16 products on noise, and its operations. It may overwrite the word at `address`.
pub fn multiply(address: u64, gpu: &Gpu, rounds: u32) -> (Launch, f64) {
    let launch = Launch::new(
        Kernel::MultiplyCeiling,
        gpu.multiprocessors,
        OPERAND_BYTES,
        &Probe { address, rounds, by_mma: u32::from(!gpu.runs_hopper_kernels()) },
    );
    let per_round = 2 * (THREADS / 2) * TOKENS * 64;
    (launch, f64::from(gpu.multiprocessors) * f64::from(rounds) * f64::from(per_round))
}

/// The same for multiply-adds in f32, without tensor cores.
pub fn multiply_f32(address: u64, gpu: &Gpu, rounds: u32) -> (Launch, f64) {
    let blocks = 2 * gpu.multiprocessors;
    let launch = Launch::new(Kernel::F32Ceiling, blocks, 0, &Probe { address, rounds, ..Probe::default() });
    (launch, f64::from(blocks * THREADS) * f64::from(rounds) * f64::from(FLOAT_OPERATIONS))
}

#[cube]
pub(crate) fn multiply_floats(probe: &Probe) {
    keep(multiply_floats_for(probe.rounds), probe);
}

/// Gives a digest of the results.
#[cube]
pub(crate) fn multiply_floats_for(rounds: u32) -> u32 {
    let mut sums = Array::<f32>::new(CHAINS);
    #[unroll]
    for chain in 0..CHAINS {
        sums[chain] = f32::reinterpret(noise(UNIT_POS * CHAINS as u32 + chain as u32));
    }
    let term = f32::reinterpret(noise(!UNIT_POS));
    for _round in 0..rounds {
        #[unroll]
        for index in 0..comptime![CHAINS * STEPS] {
            // A factor in the instruction spares a register's port.
            sums[comptime![index % CHAINS]] = fma(sums[comptime![index % CHAINS]], -0.999f32, term);
        }
    }
    let mut digest = 0u32;
    #[unroll]
    for chain in 0..CHAINS {
        digest ^= u32::reinterpret(sums[chain]);
    }
    digest
}

#[cube]
pub(crate) fn read_memory(probe: &Probe) {
    let first = probe.address + u64::cast_from(CUBE_POS_X * THREADS * LOADS_IN_FLIGHT + UNIT_POS) * 16;
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for i in 0..LOADS_IN_FLIGHT {
        load_words::<u64>(&mut words, first + comptime![(i * THREADS * 16) as u64], 16u32);
    }
    let mut digest = 0u32;
    #[unroll]
    for i in 0..words.len() {
        digest ^= words[i];
    }
    keep(digest, probe);
}

/// In a round each warp multiplies one strip by [`TOKENS`] tokens of 64 columns.
#[cube]
pub(crate) fn multiply_noise(probe: &Probe, #[comptime] wgmma: bool) {
    let mut fragments = Sequence::<U32x4>::new();
    #[unroll]
    for step in 0..4u32 {
        let mut fragment = U32x4::empty();
        #[unroll]
        for i in 0..4usize {
            fragment.insert(i, noise(!(UNIT_POS * 16 + step * 4 + i as u32)));
        }
        fragments.push(fragment);
    }
    let mut sum = 0f32;
    if comptime![!wgmma] || probe.by_mma != 0 {
        sum = sum_by_mma(&fragments, probe.rounds);
    } else if comptime![wgmma] {
        sum = sum_by_wgmma(&fragments, probe.rounds);
    }
    keep(u32::reinterpret(sum), probe);
}

#[cube]
fn sum_by_mma(fragments: &Sequence<U32x4>, rounds: u32) -> f32 {
    let pieces = comptime![TOKENS as usize / 8];
    let mut sums = Array::<F32x4>::new(pieces);
    let mut operands = Sequence::<u32>::new();
    #[unroll]
    for piece in 0..pieces {
        sums[piece] = F32x4::new(0f32);
        operands.push(noise(UNIT_POS * 64 + 2 * piece as u32));
        operands.push(noise(UNIT_POS * 64 + 2 * piece as u32 + 1));
    }
    for _round in 0..rounds {
        #[unroll]
        for index in 0..comptime![4 * pieces] {
            let (step, piece) = comptime![(index / pieces, index % pieces)];
            let (low, high) = (operands[comptime![2 * piece]], operands[comptime![2 * piece + 1]]);
            sums[piece] = mma(fragments[step], low, high, sums[piece], DType::Bf16);
        }
    }
    let mut total = 0f32;
    #[unroll]
    for piece in 0..pieces {
        total += sums[piece].extract(0usize);
    }
    total
}

#[cube]
fn sum_by_wgmma(fragments: &Sequence<U32x4>, rounds: u32) -> f32 {
    declare_accumulators(comptime![TOKENS / 2]);
    let operand = declare_shared();
    for word in range_stepped(UNIT_POS, OPERAND_BYTES / 4, THREADS) {
        store::<u32, u32>(operand + word * 4, noise(word), 4u32);
    }
    fence_async();
    sync_cube();
    clear_accumulators(comptime![TOKENS / 2]);
    for _round in 0..rounds {
        wgmma_batch(fragments, operand, 0u32, TOKENS, DType::Bf16);
        wgmma_wait(1u32);
    }
    wgmma_wait(0u32);
    accumulators(0u32).extract(0usize)
}

/// Two bf16 values with random signs and mantissas: the tensor cores draw less power, and so run faster, on zeros.
#[cube]
pub(crate) fn noise(seed: u32) -> u32 {
    let mixed = seed * 0x9e37_79b1u32;
    (((mixed ^ (mixed >> 15)) * 0x85eb_ca6bu32) & 0x81ff_81ffu32) | 0x3e00_3e00u32
}

/// Stops the compiler from discarding the work that led to `digest`.
#[cube]
fn keep(digest: u32, probe: &Probe) {
    store_if::<u64, u32>(digest == UNLIKELY, probe.address, digest, 4u32);
}
