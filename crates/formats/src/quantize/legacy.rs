//! Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, with the bits of ggml.
//!
//! Those depend on the order of operations: multiply by the inverse of the unrounded scale, add a half, truncate.

use super::lanes::{extremes, fill, fold, inverse, max, peak, truncate};
use super::write::{Floats, range};
use crate::description::{BlockMut, Coding, Description};

#[inline(always)]
pub fn fit(description: &Description, values: &[f32], codes: &mut [u8], _: &mut BlockMut) -> Floats {
    let [least, greatest] = range(&description.code);
    let top = (greatest - least) as u16;
    if description.offset.is_some() {
        let [low, high] = extremes(values);
        let scale = (high - low) / greatest;
        let inverse = inverse(scale);
        // With an infinite scale a difference may overflow, and its product would be NaN.
        let base = if inverse == 0.0 { 0.0 } else { low };
        fill(codes, values, |value| truncate((value - base) * inverse + 0.5, top));
        [scale, low]
    } else if description.code.coding == Coding::TwosComplement {
        // Ties go away from zero, and the least code is not used.
        let scale = fold(values, f32::abs, max) / greatest;
        let inverse = inverse(scale);
        let half = 0.5f32.next_down();
        fill(codes, values, |value| truncate(value * inverse + half.copysign(value), top) - least as i32);
        [scale, 0.0]
    } else {
        // The peak gets the least code, which has no opposite.
        let scale = peak(values) / least;
        let inverse = inverse(scale);
        fill(codes, values, |value| truncate(value * inverse + (0.5 - least), top));
        [scale, 0.0]
    }
}
