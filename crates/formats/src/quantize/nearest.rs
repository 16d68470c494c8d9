//! Int4 and the affine formats: a grid that spans the group, and the nearest point of it for each value.

use super::lanes::{extremes, fill, nearest, nearest_code, peak};
use super::write::{Floats, range};
use crate::description::{BlockMut, Description};

/// Int4's scales are rounded to the nearest; with `COVERS`, upwards where the grid would otherwise fall short.
#[inline(always)]
pub fn fit<const COVERS: bool>(
    description: &Description,
    values: &[f32],
    codes: &mut [u8],
    block: &mut BlockMut,
) -> Floats {
    let [least, greatest] = range(&description.code);
    let kind = description.scale.map(|scale| scale.float.kind);
    // The codes are chosen for the grid that is stored, not for the one that was asked for.
    let stored = |value| kind.map_or(value, |kind| kind.round(value));
    let step = |step| kind.filter(|_| COVERS).map_or(step, |kind| kind.round_step(step, greatest - least));
    let mut zero = 0.0;
    let floats = if description.scale.is_none() {
        [1.0, 0.0]
    } else if description.offset.is_some() {
        let [low, high] = extremes(values);
        let scale = step((high - low) / (greatest - least));
        [scale, low - least * stored(scale)]
    } else if let Some(zero_point) = description.zero {
        let [low, high] = extremes(values);
        let scale = step((high.max(0.0) - low.min(0.0)) / greatest);
        zero = nearest(-low / stored(scale), [least, greatest]);
        zero_point.write(block, 0, zero as i32);
        [scale, 0.0]
    } else {
        [step(peak(values) / least), 0.0]
    };
    let [scale, offset] = floats.map(stored);
    let divisor = if scale == 0.0 { f32::INFINITY } else { scale };
    fill(codes, values, |value| nearest_code((value - offset) / divisor + zero, [least, greatest]));
    floats
}
