//! Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0, with the bits of ggml.
//!
//! Those depend on the order of operations: multiply by the inverse of the unrounded scale, add a half, round down.

use super::lanes::{extremes, fill, floor, fold, inverse, max, peak};
use super::write::{Floats, range};
use crate::description::{BlockMut, Coding, Description};

pub fn fit(description: &Description, values: &[f32], codes: &mut [u8], _: &mut BlockMut) -> Floats {
    // A known length unrolls the loops.
    let (values, codes) = (&values[..32], &mut codes[..32]);
    let [least, greatest] = range(&description.code);
    let unsigned = [0.0, greatest - least];
    if description.offset.is_some() {
        let [low, high] = extremes(values);
        let scale = (high - low) / greatest;
        let inverse = inverse(scale);
        fill(codes, values, |value| floor((value - low) * inverse + 0.5, unsigned));
        [scale, low]
    } else if description.code.coding == Coding::TwosComplement {
        // Ties go away from zero, and the least code is not used.
        let scale = fold(values, f32::abs, max) / greatest;
        let inverse = inverse(scale);
        let magnitude = |value: f32| floor(value.abs() * inverse + 0.5f32.next_down(), unsigned);
        fill(codes, values, |value| magnitude(value).copysign(value) - least);
        [scale, 0.0]
    } else {
        // The peak gets the least code, which has no opposite.
        let scale = peak(values) / least;
        let inverse = inverse(scale);
        fill(codes, values, |value| floor(value * inverse + (0.5 - least), unsigned));
        [scale, 0.0]
    }
}
