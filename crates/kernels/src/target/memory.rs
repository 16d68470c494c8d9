//! Loads and stores of 2 to 16 aligned bytes, at any byte of a slice, and the order of kernels.
//!
//! On CUDA a slice's own accesses promise the compiler that no one else writes to it, which holds neither in place
//! nor while the kernel ahead still runs. These make no such promise.

use super::Target;
use crate::arguments::arguments;
use crate::ptx::{self, U32x2, U32x4, layer::address_of};
use cubecl::prelude::*;

arguments! {
    /// In halves, since portable kernels have no 64-bit integers.
    pub struct Count {
        pub low: u32,
        pub high: u32,
    }
}

impl From<usize> for Count {
    fn from(count: usize) -> Count {
        Count { low: count as u32, high: (count as u64 >> 32) as u32 }
    }
}

#[cube]
impl Count {
    pub fn get(&self, #[comptime] target: Target) -> usize {
        if comptime![target == Target::Cuda] {
            ((u64::cast_from(self.high) << 32) | u64::cast_from(self.low)) as usize
        } else {
            self.low as usize
        }
    }
}

/// Lets the next kernel start, and waits for the one ahead. No load or store may come before it.
#[cube]
pub fn take_turn(#[comptime] target: Target) {
    let_next_start(target);
    wait_for_previous(target);
}

#[cube]
pub fn let_next_start(#[comptime] target: Target) {
    if comptime![target == Target::Cuda] {
        ptx::launch_dependents();
    }
}

#[cube]
pub fn wait_for_previous(#[comptime] target: Target) {
    if comptime![target == Target::Cuda] {
        ptx::wait_for_previous_kernel();
    }
}

/// A hint, which may come before [`take_turn`].
#[cube]
pub fn prefetch_if<T: CubePrimitive>(wanted: bool, buffer: &[T], byte: usize, #[comptime] target: Target) {
    if comptime![target == Target::Cuda] {
        ptx::layer::prefetch_if(wanted, address_of::<T>(buffer) + byte as u64);
    }
}

/// The words of a load, or two bytes at the low end of one. They mean nothing unless they are `wanted`.
#[cube]
pub fn load_if(
    wanted: bool,
    buffer: &[u32],
    byte: usize,
    #[comptime] bytes: u32,
    #[comptime] target: Target,
) -> Sequence<u32> {
    let mut words = Sequence::<u32>::new();
    if comptime![target == Target::Cuda] {
        let address = address_of::<u32>(buffer) + byte as u64;
        if comptime![bytes == 16] {
            let loaded = ptx::layer::load_if::<U32x4>(wanted, address, bytes);
            #[unroll]
            for i in 0..4usize {
                words.push(loaded.extract(i));
            }
        } else if comptime![bytes == 8] {
            let loaded = ptx::layer::load_if::<U32x2>(wanted, address, bytes);
            words.push(loaded.extract(0usize));
            words.push(loaded.extract(1usize));
        } else {
            words.push(ptx::layer::load_if::<u32>(wanted, address, bytes));
        }
    } else {
        #[unroll]
        for i in 0..comptime![bytes.div_ceil(4) as usize] {
            words.push(buffer[select(wanted, byte / 4 + i, 0usize)] >> (byte as u32 % 4 * 8));
        }
    }
    words
}

#[cube]
pub fn load_word_if(wanted: bool, buffer: &[u32], byte: usize, #[comptime] target: Target) -> u32 {
    let words = load_if(wanted, buffer, byte, 4u32, target);
    words[0usize]
}

/// The reverse of [`load_if`]. A portable backend needs 16-bit storage for it.
#[cube]
pub fn store_if(
    wanted: bool,
    buffer: &mut [u16],
    byte: usize,
    words: &Sequence<u32>,
    #[comptime] bytes: u32,
    #[comptime] target: Target,
) {
    if comptime![target == Target::Cuda] {
        let address = address_of::<u16>(&*buffer) + byte as u64;
        if comptime![bytes == 16] {
            ptx::store_if::<u64, U32x4>(wanted, address, vector::<Const<4>>(words), bytes);
        } else if comptime![bytes == 8] {
            ptx::store_if::<u64, U32x2>(wanted, address, vector::<Const<2>>(words), bytes);
        } else {
            ptx::store_if::<u64, u32>(wanted, address, words[0usize], bytes);
        }
    } else if wanted {
        #[unroll]
        for i in 0..comptime![bytes as usize / 2] {
            buffer[byte / 2 + i] = u16::cast_from(words[comptime![i / 2]] >> comptime![i as u32 % 2 * 16]);
        }
    }
}

#[cube]
fn vector<N: Size>(words: &Sequence<u32>) -> Vector<u32, N> {
    let mut vector = Vector::<u32, N>::empty();
    #[unroll]
    for i in 0..words.len() {
        vector.insert(i, words[i]);
    }
    vector
}
