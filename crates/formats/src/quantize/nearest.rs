//! Int4 and the affine formats: a grid that spans the group, and the nearest point of it for each value.

use super::lanes::{extremes, fill, nearest, peak};
use super::write::{Floats, range};
use crate::description::{BlockMut, Description};

pub fn fit(description: &Description, values: &[f32], codes: &mut [u8], block: &mut BlockMut) -> Floats {
    let [least, greatest] = range(&description.code);
    // The codes are chosen for the grid that is stored, not for the one that was asked for.
    let stored = |value| description.scale.map_or(value, |scale| scale.float.kind.round(value));
    let mut zero = 0.0;
    let floats = if description.scale.is_none() {
        [1.0, 0.0]
    } else if description.offset.is_some() {
        let [low, high] = extremes(values);
        let scale = (high - low) / (greatest - least);
        [scale, low - least * stored(scale)]
    } else if let Some(zero_point) = description.zero {
        let [low, high] = extremes(values);
        let scale = (high.max(0.0) - low.min(0.0)) / greatest;
        zero = nearest(-low / stored(scale), [least, greatest]);
        zero_point.write(block, 0, zero as i32);
        [scale, 0.0]
    } else {
        [peak(values) / least, 0.0]
    };
    let [scale, offset] = floats.map(stored);
    let divisor = if scale == 0.0 { f32::INFINITY } else { scale };
    fill(codes, values, |value| nearest((value - offset) / divisor + zero, [least, greatest]) - least);
    floats
}
