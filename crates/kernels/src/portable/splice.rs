//! Fills or copies bytes, which CubeCL's runtimes cannot do on the device, nor anywhere between words.

use super::Kernel;
use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::target::block_index;
use crate::{Launch, Target};
use cubecl::prelude::*;
use std::ops::Range;

pub(super) const THREADS: u32 = 256;

arguments! {
    pub struct Splice {
        pub first: u32,
        pub words: u32,
        /// The bits to replace.
        pub first_mask: u32,
        pub last_mask: u32,
        pub copies: u32,
        pub filler: u32,
    }
}

/// Replaces some `bytes`, of which there is at least one. Buffers: the source and the target.
///
/// With no `filler`, the source's first word goes to the word in which they start.
pub fn launch(bytes: Range<usize>, filler: Option<u8>) -> Launch {
    let (first, end) = (bytes.start / 4, bytes.end.div_ceil(4));
    let splice = Splice {
        first: first as u32,
        words: (end - first) as u32,
        first_mask: u32::MAX << (bytes.start % 4 * 8),
        last_mask: u32::MAX >> ((4 * end - bytes.end) * 8),
        copies: filler.is_none().into(),
        filler: u32::from_le_bytes([filler.unwrap_or(0); 4]),
    };
    Kernel::Splice.launch((end - first).div_ceil(THREADS as usize), &splice)
}

pub(super) fn define(b: &mut KernelBuilder, target: Target) {
    let (from, mut to, arguments) = (slice(b), slice(b), Splice::declare(b));
    splice::expand(&b.scope, &from, &mut to, &arguments, target);
}

#[cube]
fn splice(from: &[u32], to: &mut [u32], splice: &Splice, #[comptime] target: Target) {
    let index = block_index(target) * THREADS + UNIT_POS;
    if index < splice.words {
        let at = (splice.first + index) as usize;
        let mut word = splice.filler;
        if splice.copies != 0 {
            word = from[index as usize];
        }
        let mask = select(index == 0, splice.first_mask, u32::MAX)
            & select(index + 1 == splice.words, splice.last_mask, u32::MAX);
        if mask != u32::MAX {
            word = (word & mask) | (to[at] & !mask);
        }
        to[at] = word;
    }
}
