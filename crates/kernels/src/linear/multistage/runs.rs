//! Copying evenly spaced runs of bytes to shared memory, where they lie side by side.

use crate::ptx::*;
use cubecl::prelude::*;

/// What one thread copies at once.
pub(super) const UNIT_BYTES: u32 = 16;

/// Each thread keeps its place within a run, so that its addresses differ by constants.
#[derive(Clone, Copy, Debug)]
pub struct Runs {
    pub count: u32,
    pub bytes: u32,
    pub threads: u32,
    /// Whether each run of eight units is permuted by its index, which spreads a column over the banks.
    pub swizzled: bool,
}

impl Runs {
    pub fn new(count: u32, bytes: u32, threads: u32) -> Runs {
        Runs { count, bytes, threads, swizzled: false }
    }

    pub fn swizzle(self, swizzled: bool) -> Runs {
        Runs { swizzled, ..self }
    }

    fn units(self) -> u32 {
        self.bytes / UNIT_BYTES
    }

    /// Threads that share a run: a warp, or more where the runs are too few to go round.
    fn lanes(self) -> u32 {
        self.units().clamp(1, (self.threads / self.count.max(1) / 32).max(1) * 32)
    }

    fn runs_at_once(self) -> u32 {
        self.threads / self.lanes()
    }

    fn passes(self) -> u32 {
        self.count.div_ceil(self.runs_at_once())
    }

    fn units_in_a_pass(self) -> u32 {
        self.units().div_ceil(self.lanes())
    }

    /// The copies that each warp issues.
    pub fn instructions(self) -> u32 {
        self.passes() * self.units_in_a_pass()
    }
}

/// Starts this `thread`'s copies. The runs after the first `present` become zeros, and their sources are not read.
#[cube]
pub fn copy_runs(to: u32, from: u64, pitch: u64, present: u32, thread: u32, #[comptime] runs: Runs) {
    let (lanes, at_once) = comptime![(runs.lanes(), runs.runs_at_once())];
    let (first_run, first_unit) = (thread / lanes, thread % lanes);
    let own_from = from + (u64::cast_from(first_run) * pitch + u64::cast_from(first_unit * UNIT_BYTES));
    #[unroll]
    for pass in 0..comptime![runs.passes()] {
        let skipped = comptime![pass * at_once];
        let (runs_left, place) = comptime![((runs.count - skipped).min(at_once), skipped % 8)];
        let unit = if comptime![runs.swizzled] { first_unit ^ ((first_run + place) % 8) } else { first_unit };
        let own_to = to + (first_run * comptime![runs.bytes] + unit * UNIT_BYTES);
        #[unroll]
        for index in 0..comptime![runs.units_in_a_pass()] {
            let (offset, units_left) = comptime![(index * lanes * UNIT_BYTES, runs.units() - index * lanes)];
            let mut wanted = true;
            if comptime![runs_left * lanes < runs.threads] {
                wanted = first_run < runs_left;
            }
            if comptime![units_left < lanes] {
                wanted = wanted && first_unit < units_left;
            }
            copy_async(
                wanted,
                own_to + comptime![skipped * runs.bytes + offset],
                own_from + pitch * comptime![u64::from(skipped)] + comptime![u64::from(offset)],
                first_run + skipped < present,
            );
        }
    }
}
