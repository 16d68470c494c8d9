//! Q4_K, Q5_K and Q6_K, whose groups multiply the block's floats by small integers.
//!
//! 1. Each group tries many grids. A trial takes the nearest codes and fits a grid to those by least squares.
//! 2. The largest of the groups' scales and offsets set the block's floats.
//! 3. Each group tries the multipliers around its own scale and offset, and keeps those with the least error.
//!
//! The groups of a block are the lanes of the arithmetic, so no sum crosses lanes.

use super::lanes::{fill, inverse, max, min, nearest, nearest_code};
use super::write::{Floats, range};
use crate::description::{BlockMut, Description, Factor};
use std::array::from_fn;

/// How far past the end codes the trials put a group's extremes, in steps of its grid. A little past clips them,
/// and a little short wastes range, but either may bring the other values closer to the grid.
const OVERSHOOTS: [f32; 6] = [0.0, 0.25, 0.5, 0.75, -0.25, -0.5];

/// With no offset, trials move the peak inwards from the least code by thirds of a step.
const INSETS: std::ops::Range<i32> = -1..20;

/// A grid for each of `G` groups: a weight is `code * scale + offset`.
#[derive(Clone, Copy)]
struct Grids<const G: usize> {
    scale: [f32; G],
    offset: [f32; G],
}

/// `G` groups of `LEN` values, transposed.
struct Groups<const LEN: usize, const G: usize> {
    values: [[f32; G]; LEN],
    /// The least and the greatest code.
    codes: [f32; 2],
}

/// For each group, the pair of numbers with the least error so far.
struct Best<const G: usize> {
    error: [f32; G],
    pairs: Grids<G>,
}

#[inline(always)]
pub fn fit<const LEN: usize, const G: usize, const HAS_OFFSET: bool>(
    description: &Description,
    values: &[f32],
    codes: &mut [u8],
    block: &mut BlockMut,
) -> Floats {
    let (values, code_range) = (&values[..LEN * G], range(&description.code));
    let groups = Groups::<LEN, G> { values: from_fn(|i| from_fn(|g| values[g * LEN + i])), codes: code_range };
    let wanted = if HAS_OFFSET { groups.search_with_offsets() } else { groups.search() };

    let [scale, offset] = [(description.scale, wanted.scale), (description.offset, wanted.offset)].map(Ladder::under);
    let grids_of = |rungs: &Grids<G>| Grids { scale: scale.at(rungs.scale), offset: offset.at(rungs.offset) };
    let around = |scale_step, offset_step| Grids {
        scale: scale.near(wanted.scale, scale_step),
        offset: offset.near(wanted.offset, offset_step),
    };
    let mut best = Best::from(around(0.0, 0.0));
    for scale_step in [0.0, -1.0, 1.0] {
        for &offset_step in if HAS_OFFSET { &[0.0, -1.0, 1.0][..] } else { &[0.0] } {
            let rungs = around(scale_step, offset_step);
            best.offer(groups.error(&grids_of(&rungs)), &rungs);
        }
    }

    let (rungs, grids) = (best.pairs, grids_of(&best.pairs));
    for (g, (codes, values)) in codes.chunks_exact_mut(LEN).zip(values.chunks_exact(LEN)).enumerate() {
        for (factor, rung) in description.factors().zip([rungs.scale[g], rungs.offset[g]]) {
            factor.multiplier.inspect(|multiplier| multiplier.write(block, (g * LEN) as u32, rung as i32));
        }
        let inverse = inverse(grids.scale[g]);
        fill(codes, values, |value| nearest_code((value - grids.offset[g]) * inverse, code_range));
    }
    [scale.float, offset.float]
}

impl<const LEN: usize, const G: usize> Groups<LEN, G> {
    #[inline(always)]
    fn fold<const N: usize>(&self, first: [f32; N], step: impl Fn([f32; N], usize, f32) -> [f32; N]) -> [[f32; G]; N] {
        let mut all = first.map(|first| [first; G]);
        for values in &self.values {
            for g in 0..G {
                let next = step(from_fn(|n| all[n][g]), g, values[g]);
                (0..N).for_each(|n| all[n][g] = next[n]);
            }
        }
        all
    }

    /// The squared error of each group with the nearest codes.
    #[inline(always)]
    fn error(&self, Grids { scale, offset }: &Grids<G>) -> [f32; G] {
        let inverse = scale.map(inverse);
        let miss = |g: usize, value: f32| nearest(value * inverse[g], self.codes) * scale[g] - value;
        self.fold([0.0], |[sum], g, value| [sum + miss(g, value - offset[g]).powi(2)])[0]
    }

    #[inline(always)]
    fn search(&self) -> Grids<G> {
        let [peak] = self.fold([0.0], |[peak], _, value| [if value.abs() > peak.abs() { value } else { peak }]);
        let mut best = Best::from(Grids { scale: peak.map(|peak| peak / self.codes[0]), offset: [0.0; G] });
        let per_peak = peak.map(inverse);
        for inset in INSETS {
            let inverse = per_peak.map(|per_peak| per_peak * (self.codes[0] + inset as f32 / 3.0));
            let [dot, norm] = self.fold([0.0; 2], |[dot, norm], g, value| {
                let code = nearest(value * inverse[g], self.codes);
                [dot + code * value, norm + code * code]
            });
            let scale: [f32; G] = from_fn(|g| dot[g] / norm[g]);
            // The error, less the squares of the values, which every trial has.
            best.offer(from_fn(|g| -scale[g] * dot[g]), &Grids { scale, offset: [0.0; G] });
        }
        best.pairs
    }

    /// Offsets are never positive: the block's groups share a float, and their multipliers have no sign.
    #[inline(always)]
    fn search_with_offsets(&self) -> Grids<G> {
        let (count, top) = (LEN as f32, self.codes[1]);
        let [low, high, total] = self.fold([0.0, f32::MIN, 0.0], |[low, high, total], _, value| {
            [min(value, low), max(value, high), total + value]
        });
        let mean = total.map(|total| total / count);
        let per_width: [f32; G] = from_fn(|g| inverse(high[g] - low[g]));
        let mut best = Best::from(Grids { scale: from_fn(|g| (high[g] - low[g]) / top), offset: low });
        for (below, above) in OVERSHOOTS.into_iter().flat_map(|below| OVERSHOOTS.map(|above| (below, above))) {
            let inverse = per_width.map(|per_width| per_width * (top + below + above));
            let start: [f32; G] = from_fn(|g| (mean[g] - low[g]) * inverse[g] - below);
            // Sums about the mean keep their digits where a group is far from zero.
            let [sum, dot, norm] = self.fold([0.0; 3], |[sum, dot, norm], g, value| {
                let value = value - mean[g];
                let code = nearest(value * inverse[g] + start[g], self.codes);
                [sum + code, dot + code * value, norm + code * code]
            });
            let spread: [f32; G] = from_fn(|g| norm[g] - sum[g] * sum[g] / count);
            let free: [f32; G] = from_fn(|g| dot[g] / spread[g]);
            let offset: [f32; G] = from_fn(|g| min(mean[g] - free[g] * sum[g] / count, 0.0));
            let shift: [f32; G] = from_fn(|g| mean[g] - offset[g]);
            let scale: [f32; G] = from_fn(|g| (dot[g] + shift[g] * sum[g]) / norm[g]);
            // The error, less the squares of the values about their mean.
            let error = from_fn(|g| {
                let bias = scale[g] * sum[g] / count - shift[g];
                scale[g] * (scale[g] * spread[g] - 2.0 * dot[g]) + count * bias * bias
            });
            best.offer(error, &Grids { scale, offset });
        }
        best.pairs
    }
}

impl<const G: usize> From<Grids<G>> for Best<G> {
    /// `pairs` stays where every error is NaN or infinite, as with zeros or with values whose squares overflow.
    fn from(pairs: Grids<G>) -> Self {
        Best { error: [f32::INFINITY; G], pairs }
    }
}

impl<const G: usize> Best<G> {
    #[inline(always)]
    fn offer(&mut self, error: [f32; G], pairs: &Grids<G>) {
        let pick = |new: [f32; G], old: [f32; G]| from_fn(|g| if error[g] < self.error[g] { new[g] } else { old[g] });
        let pairs = Grids { scale: pick(pairs.scale, self.pairs.scale), offset: pick(pairs.offset, self.pairs.offset) };
        *self = Best { error: pick(error, self.error), pairs };
    }
}

/// The values that a factor can take in one block: whole numbers of steps.
#[derive(Default)]
struct Ladder {
    float: f32,
    step: f32,
    rungs: [f32; 2],
}

impl Ladder {
    /// The finest ladder that reaches every wanted value. A factor that is absent is always zero.
    fn under<const G: usize>((factor, wanted): (Option<Factor>, [f32; G])) -> Ladder {
        let Some(Factor { float, multiplier: Some(multiplier), constant }) = factor else { return Ladder::default() };
        let rungs @ [least, greatest] = range(&multiplier);
        let largest = wanted.into_iter().fold(0.0, |peak: f32, x| if x.abs() > peak.abs() { x } else { peak });
        let exact = largest / constant / if -least > greatest { least } else { greatest };
        let float = float.kind.round_step(exact, greatest);
        Ladder { float, step: float * constant, rungs }
    }

    /// The rungs that are `steps` from the nearest to the wanted values.
    fn near<const G: usize>(&self, wanted: [f32; G], steps: f32) -> [f32; G] {
        let inverse = inverse(self.step);
        wanted.map(|wanted| nearest(wanted * inverse + steps, self.rungs))
    }

    fn at<const G: usize>(&self, rungs: [f32; G]) -> [f32; G] {
        rungs.map(|rung| rung * self.step)
    }
}
