//! The online softmax: what some rows have gathered from the keys so far.

use super::Strip;
use crate::cpu::layer::functions::{by_halves, update};
use crate::cpu::simd::{Simd, exp, tanh};
use bytemuck::{cast_slice, cast_slice_mut};
use std::slice::from_mut;

/// One row's weights, each of which is `exp(score - largest)`.
#[derive(Clone, Copy)]
pub struct Weights {
    largest: f32,
    /// Each lane of the first vector sums its own keys.
    sums: Strip,
}

pub struct Partial {
    pub weights: Vec<Weights>,
    /// For each row, its weighted sum of values.
    pub values: Vec<Strip>,
    pub strips_per_row: usize,
}

impl Weights {
    pub const NONE: Weights = Weights { largest: f32::NEG_INFINITY, sums: Strip([0.0; _]) };

    pub fn of_sink(score: f32) -> Weights {
        Weights { largest: score, sums: Strip(std::array::from_fn(|lane| f32::from(lane == 0))) }
    }

    /// Turns scaled products into weights, and returns what the earlier weights have been multiplied by.
    #[inline(always)]
    pub fn add<S: Simd>(
        &mut self,
        simd: S,
        scores: &mut [S::Floats],
        cap: Option<f32>,
        biases: Option<&[S::Floats]>,
    ) -> f32 {
        if let Some(cap) = cap {
            let (cap, inverse) = (simd.splat(cap), simd.splat(cap.recip()));
            for score in &mut *scores {
                *score = simd.mul(cap, tanh(simd, simd.mul(*score, inverse)));
            }
        }
        for (score, bias) in scores.iter_mut().zip(biases.unwrap_or_default()) {
            *score = simd.add(*score, *bias);
        }
        let mut largest = simd.splat(self.largest);
        for score in &*scores {
            largest = simd.max(*score, largest);
        }
        let factor = self.raise(simd.largest(largest).max(self.largest));

        // While every key is hidden, this keeps infinity from being taken from itself.
        let largest = simd.splat(self.largest.max(f32::MIN));
        let total = &mut simd.vectors_mut(from_mut(&mut self.sums))[0];
        let mut sums = *total;
        for score in scores {
            let weight = exp(simd, simd.sub(*score, largest));
            (*score, sums) = (weight, simd.add(sums, weight));
        }
        *total = sums;
        factor
    }

    /// Measures the weights from a score that is no smaller. The factor is exactly one if nothing changes.
    #[inline(always)]
    fn raise(&mut self, largest: f32) -> f32 {
        if largest == self.largest {
            return 1.0;
        }
        let factor = if self.largest == f32::NEG_INFINITY { 0.0 } else { (self.largest - largest).exp() };
        self.largest = largest;
        update(&mut self.sums.0, |sum| sum * factor);
        factor
    }
}

impl Partial {
    pub fn new(weights: Vec<Weights>, strips_per_row: usize) -> Partial {
        Partial { values: vec![Strip::default(); weights.len() * strips_per_row], weights, strips_per_row }
    }

    /// Adds what the same rows gathered from other keys. If they saw none, no bit changes.
    #[inline(always)]
    pub fn absorb(&mut self, other: &Partial) {
        let ours = self.weights.iter_mut().zip(self.values.chunks_mut(self.strips_per_row));
        let theirs = other.weights.iter().copied().zip(other.values.chunks(other.strips_per_row));
        for ((weights, values), (mut other_weights, other_values)) in ours.zip(theirs) {
            let largest = weights.largest.max(other_weights.largest);
            let (factor, other_factor) = (weights.raise(largest), other_weights.raise(largest));
            weights.sums.0.iter_mut().zip(other_weights.sums.0).for_each(|(sum, other)| *sum += other);
            for (value, other) in cast_slice_mut::<_, f32>(values).iter_mut().zip(cast_slice::<_, f32>(other_values)) {
                *value = *value * factor + other * other_factor;
            }
        }
    }

    /// A row's result, which is zeros if it saw no key.
    #[inline(always)]
    pub fn finish(&self, row: usize, out: &mut [f32]) {
        let total = by_halves(&mut { self.weights[row].sums.0 }, |a, b| a + b);
        if total == 0.0 {
            return out.fill(0.0);
        }
        let (values, inverse) = (cast_slice::<_, f32>(&self.values[row * self.strips_per_row..]), total.recip());
        // Adding zero drops the sign of a zero, which depends on the keys that only other rows see.
        out.iter_mut().zip(values).for_each(|(out, value)| *out = value * inverse + 0.0);
    }
}
