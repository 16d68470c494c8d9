//! Kernels that only read or only multiply, as [`crate::ceilings`] has for CUDA. Their one buffer may be overwritten.

use super::values::{CELL_BYTES, cell, four, load_matrix, zero_matrix};
use super::{Gpu, Kernel, Matrices};
use crate::arguments::Argument;
use crate::ceilings::{FLOAT_OPERATIONS, LOADS_IN_FLIGHT, THREADS, UNLIKELY, multiply_floats_for, noise};
use crate::compile::slice;
use crate::ptx::U32x4;
use crate::target::block_index;
use crate::{Launch, Target};
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

/// Several for each of any GPU's cores, which neither API counts.
const BLOCKS: u32 = 4096;
/// A crew's independent sums.
const CHAINS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    Read,
    Floats,
    Matrices(Matrices),
}

/// A launch that reads at most `bytes`, and how many it reads.
pub fn read(bytes: usize) -> (Launch, f64) {
    let block_bytes = (THREADS * LOADS_IN_FLIGHT * CELL_BYTES) as usize;
    let blocks = bytes / block_bytes;
    (Kernel::Ceiling(Probe::Read).launch(blocks, &0u32), (blocks * block_bytes) as f64)
}

/// A launch of products, on the GPU's matrices if it has any, and its operations.
pub fn multiply(gpu: Gpu, rounds: u32) -> (Launch, f64) {
    let (probe, of_block) = match gpu.matrices {
        Some(it) => (Probe::Matrices(it), THREADS / gpu.widest_plane * CHAINS * 2 * it.side.pow(3)),
        None => (Probe::Floats, THREADS * FLOAT_OPERATIONS),
    };
    let operations = [BLOCKS, rounds, of_block].map(f64::from).iter().product();
    (Kernel::Ceiling(probe).launch(BLOCKS as usize, &rounds), operations)
}

impl Probe {
    pub(super) fn define(self, b: &mut KernelBuilder, target: Target) {
        let (mut memory, rounds) = (slice::<U32x4>(b), u32::declare(b));
        let digest = match self {
            Probe::Read => read_memory::expand(&b.scope, &memory, target),
            Probe::Floats => multiply_floats_for::expand(&b.scope, rounds),
            Probe::Matrices(it) if it.are_typed => multiply_noise::expand::<f16, Const<8>>(&b.scope, rounds, it.side),
            Probe::Matrices(it) => multiply_noise::expand::<u32, Const<4>>(&b.scope, rounds, it.side),
        };
        keep::expand(&b.scope, &mut memory, digest);
    }
}

#[cube]
fn read_memory(memory: &[U32x4], #[comptime] target: Target) -> u32 {
    let first = block_index(target) * comptime![THREADS * LOADS_IN_FLIGHT] + UNIT_POS;
    let mut digest = U32x4::new(0u32);
    #[unroll]
    for load in 0..LOADS_IN_FLIGHT {
        digest ^= memory[(first + comptime![load * THREADS]) as usize];
    }
    digest.extract(0usize) ^ digest.extract(1usize) ^ digest.extract(2usize) ^ digest.extract(3usize)
}

#[cube]
fn multiply_noise<C: Scalar, N: Size>(rounds: u32, #[comptime] side: u32) -> u32 {
    let mut cells = Shared::<[Vector<C, N>]>::new_aligned_slice(comptime![THREADS as usize], 16usize);
    let mut results = Shared::<[f32]>::new_aligned_slice(comptime![THREADS as usize], 16usize);
    let seed = 4 * UNIT_POS;
    cells[UNIT_POS as usize] =
        cell::<C, N>(four::<u32>(noise(seed), noise(seed + 1), noise(seed + 2), noise(seed + 3)));
    sync_cube();
    let a = load_matrix::<C, N>(&cells, 0u32, 2u32, MatrixIdent::A, true, side);
    let (mut operands, mut sums) = (Sequence::<Matrix<f16>>::new(), Sequence::<Matrix<f32>>::new());
    #[unroll]
    for chain in 0..CHAINS {
        operands.push(load_matrix::<C, N>(&cells, comptime![16 * chain].runtime(), 2u32, MatrixIdent::B, false, side));
        sums.push(zero_matrix(side));
    }
    for _round in 0..rounds {
        #[unroll]
        for chain in 0..sums.len() {
            cmma::execute(&a, operands.index(chain), sums.index(chain), sums.index(chain));
        }
    }
    let mut digest = 0u32;
    #[unroll]
    for chain in 0..sums.len() {
        let all = results.slice_mut(0usize, comptime![THREADS as usize].runtime());
        cmma::store(all, sums.index(chain), side.runtime(), MatrixLayout::RowMajor);
        sync_cube();
        digest ^= u32::reinterpret(results[(UNIT_POS % comptime![side * side]) as usize]);
        sync_cube();
    }
    digest
}

/// Stops the compiler from discarding the work that led to `digest`.
#[cube]
fn keep(memory: &mut [U32x4], digest: u32) {
    if digest == UNLIKELY {
        memory[0usize] = U32x4::new(digest);
    }
}
