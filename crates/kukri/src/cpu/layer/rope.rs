//! RoPE. A token's angles are found once, in f64, for all its heads.

use super::Operands;
use crate::Result;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{Simd, vectorized};
use kukri_ops::layer::{AXES, Pairing, Rotation};
use std::f64::consts::TAU;

pub fn rope<S: Simd>(simd: S, operands: &Operands, rotation: &Rotation, turn: &Turn) -> Result<()> {
    let (op, heads) = (operands.op, operands.op.lens[0]);
    in_runs(turn, op.rows() / heads, heads * op.columns, |tokens| {
        let (mut values, mut angles) = (zeroed(op.columns)?, Angles::new(operands, rotation)?);
        for mut place in tokens.map(|token| op.place(token * heads)) {
            angles.find(simd, operands, place);
            for head in 0..heads {
                place[0] = head;
                operands.input(0).read(place, 0, &mut values);
                angles.rotate(simd, &mut values);
                // SAFETY: no other task has this token.
                unsafe { operands.y.write(place, 0, &values) }
            }
        }
        Ok(())
    })
}

/// One token's at a time.
pub struct Angles<'a> {
    rotation: &'a Rotation,
    frequencies: Vec<f64>,
    turns: Vec<f64>,
    sines: Vec<f32>,
    cosines: Vec<f32>,
}

impl<'a> Angles<'a> {
    pub fn new(operands: &Operands, rotation: &'a Rotation) -> Result<Self> {
        let (mut factors, pairs) = (zeroed(rotation.pairs)?, rotation.pairs);
        factors.fill(1.0);
        operands.inputs[2].iter().for_each(|given| given.read([0; AXES], 0, &mut factors));
        let frequencies = (0..pairs).map(|pair| rotation.frequency(pair) / f64::from(factors[pair])).collect();
        Ok(Angles { rotation, frequencies, turns: zeroed(pairs)?, sines: zeroed(pairs)?, cosines: factors })
    }

    pub fn find<S: Simd>(&mut self, simd: S, operands: &Operands, place: [usize; AXES]) {
        let (Angles { rotation, frequencies, turns, sines, cosines }, positions) = (self, operands.input(1));
        let first = positions.operand.row(place);
        for (pair, (turns, frequency)) in turns.iter_mut().zip(frequencies).enumerate() {
            let coordinate = rotation.sections.map_or(0, |sections| sections.coordinate(pair));
            *turns = f64::from(positions.grid.integer(first + coordinate * rotation.coordinate_stride)) * *frequency;
        }
        let magnitude = rotation.magnitude;
        vectorized!(simd, {
            for ((sine, cosine), &turns) in sines.iter_mut().zip(cosines).zip(&*turns) {
                let [unit_sine, unit_cosine] = sine_and_cosine(turns);
                (*sine, *cosine) = (unit_sine * magnitude, unit_cosine * magnitude);
            }
        })
    }

    pub fn rotate<S: Simd>(&self, simd: S, head: &mut [f32]) {
        let Rotation { pairing, offset, pairs, .. } = *self.rotation;
        vectorized!(simd, rotate(pairing, &mut head[offset..][..2 * pairs], &self.sines, &self.cosines))
    }
}

/// By their series, which vectorize where the system's functions do not. Within half a turn they are good to 1e-10.
#[inline(always)]
fn sine_and_cosine(turns: f64) -> [f32; 2] {
    const TERMS: u32 = 11;
    let angle = (turns - turns.round_ties_even()) * TAU;
    let (mut sine, mut cosine) = (1.0, 1.0);
    for step in 0..TERMS {
        let even = f64::from(2 * (TERMS - step));
        sine = 1.0 - sine * (angle * angle * (even * (even + 1.0)).recip());
        cosine = 1.0 - cosine * (angle * angle * (even * (even - 1.0)).recip());
    }
    [(sine * angle) as f32, cosine as f32]
}

#[inline(always)]
fn rotate(pairing: Pairing, values: &mut [f32], sines: &[f32], cosines: &[f32]) {
    let turn = |a: &mut f32, b: &mut f32, (sine, cosine): (&f32, &f32)| {
        (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
    };
    let angles = sines.iter().zip(cosines);
    if pairing == Pairing::Neox {
        let (first, second) = values.split_at_mut(sines.len());
        for ((a, b), angle) in first.iter_mut().zip(second).zip(angles) {
            turn(a, b, angle);
        }
    } else {
        for ([a, b], angle) in values.as_chunks_mut().0.iter_mut().zip(angles) {
            turn(a, b, angle);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_series_are_as_good_as_f32() {
        for turns in (-4000..=4000).map(|step| f64::from(step) / 1000.0).chain([123_456.789]) {
            let (sine, cosine) = (turns * TAU).sin_cos();
            let mut both = sine_and_cosine(turns).into_iter().zip([sine, cosine]);
            assert!(both.all(|(actual, exact)| (f64::from(actual) - exact).abs() < 4e-8), "at {turns}");
        }
    }
}
