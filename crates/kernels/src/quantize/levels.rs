//! IQ4_NL's search for a scale, and the nearest of its levels.

// CubeCL unrolls ranges only.
#![allow(clippy::needless_range_loop)]

use super::encode::{BLOCK, inverse};
use crate::target::{Target, rounded_quotient};
use cubecl::prelude::*;
use kukri_formats::quantize::levels::{CELLS, LEVELS, PEAK_BITS, PLACES, first_cell};
use kukri_formats::{Format, description::Meaning};

pub fn has_levels(format: Format) -> bool {
    matches!(format.description().meaning, Meaning::Levels(_))
}

pub const TABLE_BYTES: u32 = 2 * 4 * CELLS as u32;

pub fn shared_bytes(format: Format) -> u32 {
    if has_levels(format) { TABLE_BYTES } else { 0 }
}

/// Gives each cell's nearest level and its code: from tables in shared memory, or else by 15 comparisons.
#[derive(CubeType)]
pub struct Levels {
    levels: Shared<[i32]>,
    codes: Shared<[u32]>,
    #[cube(comptime)]
    has_tables: bool,
}

#[cube]
impl Levels {
    /// The tables are ready after the next barrier. No level has more cells than there are threads.
    pub fn new(#[comptime] has_tables: bool) -> Levels {
        let mut levels = Shared::<[i32]>::new_slice(CELLS);
        let mut codes = Shared::<[u32]>::new_slice(CELLS);
        if comptime![has_tables] {
            #[unroll]
            for code in 0..comptime![LEVELS.len()] {
                let cell = UNIT_POS + comptime![first_cell(code) as u32];
                if cell < comptime![first_cell(code + 1) as u32] {
                    levels[cell as usize] = comptime![i32::from(LEVELS[code])];
                    codes[cell as usize] = comptime![code as u32];
                }
            }
        }
        Levels { levels, codes, has_tables }
    }

    fn level(&self, cell: u32) -> i32 {
        if comptime![self.has_tables] { self.levels[cell as usize] } else { compare(cell, comptime![LEVELS]) }
    }

    /// The code of the level nearest to `cells`, which counts cells from zero.
    pub fn code(&self, cells: f32) -> u32 {
        let cell = u32::cast_from(clamp(cells + comptime![(CELLS / 2) as f32], 0f32, comptime![(CELLS - 1) as f32]));
        if comptime![self.has_tables] {
            self.codes[cell as usize]
        } else {
            compare(cell, comptime![std::array::from_fn(|code| code as i8)]) as u32
        }
    }

    /// The best scale of the trials, which [`kukri_formats::quantize::levels`] explains.
    pub fn search(&self, values: &Sequence<f32>, peak: f32, #[comptime] target: Target) -> f32 {
        let unit = peak / comptime![(1 << PEAK_BITS) as f32];
        let per_unit = inverse(unit, target);
        let mut integers = Sequence::<i32>::new();
        #[unroll]
        for i in 0..BLOCK {
            integers.push(i32::cast_from(values[i] * per_unit));
        }
        let mut best_gain = 0f32;
        let mut best_ratio = 0f32;
        for trial in 0..comptime![PLACES.len() as u32] {
            let mut place = 0i32;
            #[unroll]
            for known in 0..comptime![PLACES.len()] {
                place = select(trial == comptime![known as u32], comptime![PLACES[known]], place);
            }
            let mut dot = 0i32;
            let mut norm = 0i32;
            #[unroll]
            for i in 0..BLOCK {
                let from_first = integers[i] * place + comptime![(CELLS as i32 / 2) << (PEAK_BITS - 1)];
                let level = self.level(u32::cast_from(from_first) >> comptime![PEAK_BITS - 1]);
                dot += level * integers[i];
                norm += level * level;
            }
            let ratio = rounded_quotient(f32::cast_from(dot), f32::cast_from(norm), target);
            let gain = ratio * f32::cast_from(dot);
            best_ratio = select(gain > best_gain, ratio, best_ratio);
            best_gain = max(gain, best_gain);
        }
        best_ratio * unit
    }
}

/// Of a result for each code, that of the cell's.
#[cube]
fn compare(cell: u32, #[comptime] results: [i8; 16]) -> i32 {
    let mut result = comptime![i32::from(results[0])].runtime();
    #[unroll]
    for code in 1..16usize {
        result = select(cell >= comptime![first_cell(code) as u32], comptime![i32::from(results[code])], result);
    }
    result
}
