//! Rotary position embeddings, as ggml defines them.

use crate::{Error, Result};
use std::f64::consts::TAU;

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Neighbours, as in a GGUF file of Llama.
    #[default]
    Adjacent,
    /// One from each half of the rotated values.
    Neox,
}

/// Deals the pairs among four coordinates of a token: time, height, width and one more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sections {
    /// For each coordinate. The pattern repeats after their sum.
    pub pairs: [u16; 4],
    /// The first three take turns, as in Qwen3-VL, and the fourth gets what they leave.
    pub interleaved: bool,
}

impl Sections {
    /// The pairs after which the pattern repeats.
    pub fn period(&self) -> usize {
        self.pairs.iter().copied().map(usize::from).sum()
    }

    /// Which of the four turns this pair.
    pub fn coordinate(&self, pair: usize) -> usize {
        let (place, pairs) = (pair % self.period(), self.pairs.map(usize::from));
        if self.interleaved {
            if place / 3 < pairs[place % 3] { place % 3 } else { 3 }
        } else {
            (1..4).filter(|&count| pairs[..count].iter().sum::<usize>() <= place).count()
        }
    }
}

/// Spares the pairs that turn quickly from [`RopeOptions::frequency_scale`], and raises the magnitude to match.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Yarn {
    /// The context that the model was first trained on.
    pub original_context: u32,
    /// How far those pairs are spared: ggml's `ext_factor`. Zero turns YaRN off.
    pub extrapolation: f32,
    /// A pair with more turns than this in that context is spared in full.
    pub beta_fast: f32,
    /// One with fewer than this is not spared.
    pub beta_slow: f32,
}

impl Yarn {
    /// With the paper's settings.
    pub fn new(original_context: u32) -> Yarn {
        Yarn { original_context, extrapolation: 1.0, beta_fast: 32.0, beta_slow: 1.0 }
    }
}

/// The settings of RoPE that are not tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeOptions {
    /// Which two values turn together.
    pub pairing: Pairing,
    /// Pair `i` of `n` turns by `base^(-i / n)` radians for each position.
    pub base: f32,
    /// How many values of a head turn; all from `offset` on, where absent. The others are copied.
    pub rotated: Option<usize>,
    /// The first value that turns.
    pub offset: usize,
    /// Multiplies the angles.
    pub frequency_scale: f32,
    /// Multiplies the rotated values: ggml's `attn_factor`.
    pub magnitude: f32,
    /// Stretches the low frequencies, for a longer context.
    pub yarn: Option<Yarn>,
    /// For positions with several coordinates.
    pub sections: Option<Sections>,
}

impl Default for RopeOptions {
    fn default() -> RopeOptions {
        RopeOptions {
            pairing: Pairing::default(),
            base: 10_000.0,
            rotated: None,
            offset: 0,
            frequency_scale: 1.0,
            magnitude: 1.0,
            yarn: None,
            sections: None,
        }
    }
}

/// A factor for each pair, which is `start` up to pair `first`, and then changes by `slope` for `len` pairs.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Ramp {
    pub start: f64,
    pub slope: f64,
    pub first: usize,
    pub len: usize,
}

/// Validated [`RopeOptions`], in the terms that kernels use.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Rotation {
    pub pairing: Pairing,
    pub sections: Option<Sections>,
    pub offset: usize,
    pub pairs: usize,
    /// From one pair's frequency to the next's, before the ramp.
    pub ratio: f64,
    /// In whole turns for each position.
    pub ramp: Ramp,
    pub magnitude: f32,
    /// From one coordinate of a token to the next, in the positions.
    pub coordinate_stride: usize,
}

impl Rotation {
    /// The most in a head.
    pub const MAX_PAIRS: usize = 1 << 10;

    pub(super) fn new(options: RopeOptions, size: usize, coordinate_stride: usize) -> Result<Rotation> {
        let RopeOptions { pairing, offset, sections, .. } = options;
        let rotated = options.rotated.unwrap_or(size.saturating_sub(offset));
        let most = 2 * Rotation::MAX_PAIRS;
        if !(2..=most).contains(&rotated)
            || !(rotated | offset | size).is_multiple_of(2)
            || offset.saturating_add(rotated) > size
        {
            return Err(Error::Setting(format!(
                "RoPE cannot turn {rotated} values from {offset} on in heads of {size}: \
                 make all three even, and turn 2 to {most} within the head"
            )));
        }
        if sections.is_some_and(|sections| sections.period() == 0) {
            return Err(Error::Setting("RoPE's sections are all empty: give one some pairs".into()));
        }
        let yarn = options.yarn.filter(|yarn| yarn.extrapolation != 0.0);
        options.check_numbers(yarn)?;

        let [base, scale, magnitude] = [options.base, options.frequency_scale, options.magnitude].map(f64::from);
        let (pairs, mut magnitude) = (rotated / 2, magnitude);
        let mut ramp = Ramp { start: scale / TAU, slope: 0.0, first: 0, len: 0 };
        if let Some(yarn) = yarn {
            let context = f64::from(yarn.original_context);
            let pair_with = |turns: f32| pairs as f64 * (context / (f64::from(turns) * TAU)).log(base);
            let first = pair_with(yarn.beta_fast).floor().max(0.0);
            let len = (pair_with(yarn.beta_slow).ceil().min(rotated as f64 - 1.0) - first).max(1.0);
            let rise = (1.0 - scale) * f64::from(yarn.extrapolation) / TAU;
            let first = first.min(pairs as f64) as usize;
            ramp = Ramp { start: ramp.start + rise, slope: -rise / len, first, len: len as usize };
            magnitude *= 1.0 - 0.1 * scale.ln();
        }
        let (ratio, magnitude) = (base.powf(-1.0 / pairs as f64), magnitude as f32);
        Ok(Rotation { pairing, sections, offset, pairs, ratio, ramp, magnitude, coordinate_stride })
    }

    /// In whole turns for each position, before any factor.
    pub fn frequency(&self, pair: usize) -> f64 {
        let Ramp { start, slope, first, len } = self.ramp;
        self.ratio.powi(pair as i32) * (start + slope * pair.saturating_sub(first).min(len) as f64)
    }
}

impl RopeOptions {
    fn check_numbers(&self, yarn: Option<Yarn>) -> Result<()> {
        let Yarn { original_context, extrapolation, beta_fast, beta_slow } = yarn.unwrap_or(Yarn::new(1));
        let numbers = [
            ("base", self.base, 1.001, 1e15),
            ("frequency scale", self.frequency_scale, 1e-9, 1e9),
            ("magnitude", self.magnitude, -1e9, 1e9),
            ("original context", original_context as f32, 1.0, 1e10),
            ("extrapolation", extrapolation, -1e9, 1e9),
            ("fast beta", beta_fast, 1e-9, 1e9),
            ("slow beta", beta_slow, 1e-9, 1e9),
        ];
        numbers.into_iter().try_for_each(|(name, value, least, most)| check_range("RoPE", name, value, least, most))
    }
}

pub(super) fn check_range(operation: &str, name: &str, value: f32, least: f32, most: f32) -> Result<()> {
    if (least..=most).contains(&value) {
        return Ok(());
    }
    Err(Error::Setting(format!("{operation}'s {name} is {value}: give one from {least:e} to {most:e}")))
}
