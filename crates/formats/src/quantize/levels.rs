//! IQ4_NL: a search that is short enough for a KV cache, and that a GPU repeats bit for bit.
//!
//! Each trial puts the block's peak at a place among the levels, takes the nearest level for every value, and fits
//! a scale to those by least squares. The sums are of integers, so their order does not matter.

use super::lanes::{inverse, max, min, peak, truncate};
use super::write::Floats;
use crate::description::{BlockMut, Description, Meaning};
use crate::{DType, Format};

/// Where the trials put the peak: on the lowest level, to either side of it, and on the highest.
/// Eleven more places would take a further 1% off the error on Gaussian rows.
pub const PLACES: [i32; 4] = [-127, -134, -120, 113];

/// The trials see values as integers, the peak as two to this power.
pub const PEAK_BITS: u32 = 15;

/// A table gives the nearest level. Its cells are half a unit wide, as levels are nearest up to whole or half numbers.
/// Half of them are below zero, and they reach past every place.
pub const CELLS: usize = 544;

/// The values of IQ4_NL's codes.
pub const LEVELS: [i8; 16] = match Format::IQ4_NL.description().meaning {
    Meaning::Levels(levels) => *levels,
    _ => unreachable!(),
};

/// The first cell whose nearest level is that of `code`; for the code after the last, the end of the table.
pub const fn first_cell(code: usize) -> usize {
    match code {
        0 => 0,
        16 => CELLS,
        _ => (CELLS as isize / 2 + LEVELS[code - 1] as isize + LEVELS[code] as isize) as usize,
    }
}

/// Each cell's code and level.
const TABLE: [(u8, i8); CELLS] = {
    let (mut table, mut cell, mut code) = ([(0, 0); CELLS], 0, 0);
    while cell < CELLS {
        code += (cell == first_cell(code + 1)) as usize;
        table[cell] = (code as u8, LEVELS[code]);
        cell += 1;
    }
    table
};

#[inline(always)]
pub(super) fn fit(_: &Description, values: &[f32], codes: &mut [u8], _: &mut BlockMut) -> Floats {
    const MIDDLE: i32 = CELLS as i32 / 2;
    let unit = peak(values) / (1 << PEAK_BITS) as f32;
    let per_unit = inverse(unit);
    let integers: [i32; 32] = std::array::from_fn(|i| truncate(values[i] * per_unit, 1 << PEAK_BITS));
    let (mut best_gain, mut best_ratio) = (0.0, 0.0);
    for place in PLACES {
        let (mut dot, mut norm) = (0, 0);
        for integer in integers {
            let level = i32::from(TABLE[(((integer * place) >> (PEAK_BITS - 1)) + MIDDLE) as usize].1);
            dot += level * integer;
            norm += level * level;
        }
        // The fit takes `gain` off the squared error.
        let ratio = dot as f32 / norm as f32;
        let gain = ratio * dot as f32;
        if gain > best_gain {
            (best_gain, best_ratio) = (gain, ratio);
        }
    }
    let scale = best_ratio * unit;
    let cells_per_value = 2.0 * inverse(DType::F16.round(scale));
    let cell = |value: f32| min(max(value * cells_per_value + MIDDLE as f32, 0.0), (CELLS - 1) as f32);
    codes.iter_mut().zip(values).for_each(|(code, &value)| *code = TABLE[cell(value) as usize].0);
    [scale, 0.0]
}
