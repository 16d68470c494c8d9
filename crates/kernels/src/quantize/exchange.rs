//! Threads load and store one another's blocks through shared memory, so that neighbours touch neighbouring addresses.

use super::{Kernel, THREADS, part};
use cubecl::prelude::*;

#[derive(CubeType)]
pub struct Exchange<N: Size, Out: Int> {
    /// Where each thread's block starts in `x`.
    x_starts: Shared<[usize]>,
    /// From each group of blocks in `encoded` to the same in the output. The sums wrap.
    out_shifts: Shared<[usize]>,
    loaded: Shared<[Vector<u32, N>]>,
    encoded: Shared<[Out]>,
}

/// From one thread's values to the next's, in loads. Odd, so that the threads' banks differ.
fn load_pitch(kernel: Kernel) -> u32 {
    kernel.loads() | 1
}

/// Every array is a multiple of 16 bytes, so there are no gaps.
pub fn shared_bytes(kernel: Kernel) -> u32 {
    let (places, loaded) = (2 * size_of::<u64>() as u32, load_pitch(kernel) * kernel.load_bytes().max(4) as u32);
    THREADS * (places + loaded + kernel.format.description().block_bytes)
}

#[cube]
impl<N: Size, Out: Int> Exchange<N, Out> {
    pub fn new(#[comptime] kernel: Kernel) -> Exchange<N, Out> {
        Exchange::<N, Out> {
            x_starts: Shared::<[usize]>::new_slice(THREADS as usize),
            out_shifts: Shared::<[usize]>::new_slice(THREADS as usize),
            loaded: Shared::<[Vector<u32, N>]>::new_slice(comptime![(THREADS * load_pitch(kernel)) as usize]),
            encoded: Shared::<[Out]>::new_aligned_slice(comptime![(THREADS * kernel.stores()) as usize], 16usize),
        }
    }

    /// The loads of the thread's own block.
    pub fn load<In: Int>(
        &mut self,
        x: &[Vector<In, N>],
        start: usize,
        stride: usize,
        #[comptime] kernel: Kernel,
    ) -> Sequence<Vector<u32, N>> {
        let (loads, pitch) = (comptime![kernel.loads()], comptime![load_pitch(kernel)]);
        self.x_starts[UNIT_POS as usize] = start;
        sync_cube();
        // All are under way before the first is used.
        let mut arrived = Sequence::<Vector<In, N>>::new();
        #[unroll]
        for turn in 0..loads {
            let load = UNIT_POS + comptime![turn * THREADS];
            arrived.push(x[self.x_starts[(load / loads) as usize] + (load % loads) as usize * stride]);
        }
        #[unroll]
        for turn in 0..loads {
            let load = UNIT_POS + comptime![turn * THREADS];
            self.loaded[(load / loads * pitch + load % loads) as usize] =
                Vector::cast_from(arrived[comptime![turn as usize]]);
        }
        sync_cube();
        let mut own = Sequence::<Vector<u32, N>>::new();
        #[unroll]
        for load in 0..loads {
            own.push(self.loaded[(UNIT_POS * pitch + load) as usize]);
        }
        own
    }

    /// Stores the blocks of the first `present` threads, but for those that have no place.
    ///
    /// `start` is that of the thread's group.
    pub fn store<M: Size>(
        &mut self,
        out: &mut [Vector<Out, M>],
        start: usize,
        has_place: bool,
        words: &Array<u32>,
        present: u32,
        #[comptime] kernel: Kernel,
    ) {
        let (stores, group) = comptime![(kernel.stores(), kernel.group())];
        // No group's shift is as far below zero.
        let nowhere = 0usize.runtime() - comptime![(THREADS * stores) as usize];
        self.out_shifts[UNIT_POS as usize] = select(has_place, start - (UNIT_POS / group * stores) as usize, nowhere);
        #[unroll]
        for index in 0..comptime![stores as usize] {
            self.encoded[(UNIT_POS * stores) as usize + index] = part::<Out>(words, index, kernel);
        }
        sync_cube();
        #[unroll]
        for turn in 0..comptime![stores.div_ceil(group)] {
            // Past the end a thread repeats the last store: a branch would put the turns' latencies end to end.
            let store = min(UNIT_POS + comptime![turn * THREADS], present / group * stores - 1);
            let shift = self.out_shifts[(store / stores * group) as usize];
            let mut parts = Vector::<Out, M>::empty();
            #[unroll]
            for index in 0..comptime![group as usize] {
                parts.insert(index, self.encoded[(store * group) as usize + index]);
            }
            if comptime![!kernel.scatters] || shift != nowhere {
                out[shift + store as usize] = parts;
            }
        }
    }
}
