//! RoPE. A token's angles are found once, in f64, for all its heads.

use super::Operands;
use crate::Result;
use crate::cpu::memory::zeroed;
use crate::cpu::pool::Turn;
use crate::cpu::rows::in_runs;
use crate::cpu::simd::{Simd, vectorized};
use kukri_ops::layer::{Pairing, Rotation};
use std::f64::consts::TAU;

pub fn rope<S: Simd>(simd: S, operands: &Operands, rotation: &Rotation, turn: &Turn) -> Result<()> {
    let (op, positions, pairs) = (operands.op, operands.input(1), rotation.pairs);
    let mut factors = vec![1.0; pairs];
    operands.inputs[2].iter().for_each(|given| given.read(op.place(0), 0, &mut factors));
    let frequencies: Vec<f64> = (0..pairs).map(|pair| rotation.frequency(pair) / f64::from(factors[pair])).collect();

    let heads = op.lens[0];
    in_runs(turn, op.rows() / heads, heads * op.columns, |tokens| {
        let (mut values, mut sines, mut cosines) = (zeroed(op.columns)?, zeroed::<f32>(pairs)?, zeroed::<f32>(pairs)?);
        for mut place in tokens.map(|token| op.place(token * heads)) {
            for (pair, frequency) in frequencies.iter().enumerate() {
                let coordinate = rotation.sections.map_or(0, |sections| sections.coordinate(pair));
                let at = positions.operand.row(place) + coordinate * rotation.coordinate_stride;
                let turns = f64::from(positions.grid.integer(at)) * frequency;
                let (sine, cosine) = (((turns - turns.round()) * TAU) as f32).sin_cos();
                (sines[pair], cosines[pair]) = (sine * rotation.magnitude, cosine * rotation.magnitude);
            }
            for head in 0..heads {
                place[0] = head;
                operands.input(0).read(place, 0, &mut values);
                let (rotated, sines, cosines) = (&mut values[rotation.offset..][..2 * pairs], &sines, &cosines);
                vectorized!(simd, rotate(rotation.pairing, rotated, sines, cosines));
                // SAFETY: no other task has this token.
                unsafe { operands.y.write(place, 0, &values) }
            }
        }
        Ok(())
    })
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
