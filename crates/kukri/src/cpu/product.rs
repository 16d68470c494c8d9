//! Cuts a product into tiles of tokens, and deals each tile's panels to the threads.
//!
//! K is never split, so no result depends on M or on the number of threads.

use super::Weight;
use super::epilogue::{Epilogue, MAX_OUTPUTS};
use super::int8::Quantized;
use super::layout::{CHUNK, SPAN};
use super::memory::{Buffer, Grid, zeroed};
use super::packed::Panel;
use super::pool::{Turn, thread_count};
use super::refine;
use super::simd::{LANES, Lanes};
use crate::backend::LinearOperands;
use crate::{Precision, Result};
use bytemuck::Pod;
use kukri_ops::LinearOp;
use std::array::from_fn;
use std::ops::Range;

/// Enough tokens to hide the decoding of weights, and few enough that their activations stay near the core.
const MAX_TILE_TOKENS: usize = 64;
/// Activations that one task prepares: several microseconds of work, which is worth handing to another thread.
const TASK_ACTIVATIONS: usize = 1 << 14;
/// Tasks for each thread, where N allows, so that a slow thread's share can go to the others.
const TASKS_PER_THREAD: usize = 4;

/// One token's activations for a chunk, in the form that a kernel takes.
trait Operand: Pod + Send + Sync {
    /// How many operands a chunk is prepared as. Their products add up to the token's.
    fn limbs(_: &Weight) -> usize {
        1
    }

    /// Drops the limbs that a prepared tile can do without, and returns how many each token keeps.
    fn prune(_: &Weight, _tile: &mut Vec<Self>, tokens: usize, _: &Turn) -> Vec<usize> {
        vec![1; tokens]
    }

    /// Writes the limbs of a token's chunks from every `stride`-th place in `out` on.
    fn prepare(weight: &Weight, values: &[[f32; CHUNK]], out: &mut [Self], stride: usize);
    fn multiply(weight: &Weight, panel: Panel, x: &[Self], sums: &mut [Lanes]);
}

impl Operand for Quantized {
    fn limbs(weight: &Weight) -> usize {
        if weight.anisotropic { refine::LIMBS } else { 1 }
    }

    fn prune(weight: &Weight, tile: &mut Vec<Self>, tokens: usize, turn: &Turn) -> Vec<usize> {
        if weight.anisotropic { refine::prune(weight, tile, tokens, turn) } else { vec![1; tokens] }
    }

    fn prepare(weight: &Weight, values: &[[f32; CHUNK]], out: &mut [Self], stride: usize) {
        weight.kernels.quantize(&weight.packed.layout, values, out, stride, weight.anisotropic);
    }

    fn multiply(weight: &Weight, panel: Panel, x: &[Self], sums: &mut [Lanes]) {
        weight.kernels.multiply_int8(panel, x, sums);
    }
}

impl Operand for [f32; CHUNK] {
    fn prepare(_: &Weight, values: &[[f32; CHUNK]], out: &mut [Self], stride: usize) {
        out.iter_mut().step_by(stride).zip(values).for_each(|(out, values)| *out = *values);
    }

    fn multiply(weight: &Weight, panel: Panel, x: &[Self], sums: &mut [Lanes]) {
        weight.kernels.multiply_exact(panel, x, sums);
    }
}

pub fn linear(op: &LinearOp, operands: &LinearOperands, turn: &Turn) -> Result<()> {
    let product = Product {
        turn,
        weight: operands.weight.get(),
        x: operands.x.get::<Buffer>().grid(op.x, turn),
        epilogue: Epilogue::new(op, operands, turn),
    };
    match op.options.precision {
        Precision::Fast => product.run::<Quantized>(op.m()),
        Precision::Exact => product.run::<[f32; CHUNK]>(op.m()),
    }
}

struct Product<'a> {
    turn: &'a Turn,
    weight: &'a Weight,
    x: Grid<'a>,
    epilogue: Epilogue<'a>,
}

impl Product<'_> {
    fn run<X: Operand>(&self, m: usize) -> Result<()> {
        let (tile_len, chunks) = (m.div_ceil(m.div_ceil(MAX_TILE_TOKENS)), self.weight.packed.columns / CHUNK);
        let token_len = chunks * X::limbs(self.weight);
        let mut tile = zeroed::<X>(tile_len * token_len)?;
        for first in (0..m).step_by(tile_len) {
            let tokens = first..m.min(first + tile_len);
            tile.resize(tokens.len() * token_len, X::zeroed());
            self.prepare(&tokens, &mut tile);
            let limbs = X::prune(self.weight, &mut tile, tokens.len(), self.turn);
            self.multiply(&tokens, &limbs, &tile);
        }
        Ok(())
    }

    /// Lays the tile out chunk by chunk, so that a kernel reads it in one stream.
    fn prepare<X: Operand>(&self, tokens: &Range<usize>, tile: &mut [X]) {
        let task_columns = (TASK_ACTIVATIONS / tokens.len()).next_multiple_of(SPAN);
        let limbs = X::limbs(self.weight);
        let width = tokens.len() * limbs;
        let tasks = tile.chunks_mut(task_columns / CHUNK * width).zip((0..).step_by(task_columns));
        self.turn.for_each_of(tasks, |(out, first_column)| {
            let mut values = vec![[0.0; CHUNK]; out.len() / width];
            for (place, token) in tokens.clone().enumerate() {
                self.x.read(token, first_column, values.as_flattened_mut());
                X::prepare(self.weight, &values, &mut out[place * limbs..], width);
            }
        });
    }

    fn multiply<X: Operand>(&self, tokens: &Range<usize>, limbs: &[usize], tile: &[X]) {
        let (packed, width) = (&self.weight.packed, limbs.iter().sum());
        let task_panels = (packed.panel_count() / (TASKS_PER_THREAD * thread_count())).clamp(1, MAX_OUTPUTS / LANES);
        self.turn.for_each(packed.panel_count().div_ceil(task_panels), |task| {
            let panels = task * task_panels..packed.panel_count().min((task + 1) * task_panels);
            let mut sums = vec![Lanes::default(); panels.len() * width];
            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(width)) {
                X::multiply(self.weight, packed.panel(panel), tile, sums);
            }

            let outputs = panels.start * LANES..packed.rows.min(panels.end * LANES);
            let mut row = [[0.0; LANES]; MAX_OUTPUTS / LANES];
            let mut place = 0;
            for (token, &limbs) in tokens.clone().zip(limbs) {
                for (to, sums) in row.iter_mut().zip(sums.chunks_exact(width)) {
                    *to = total(&sums[place..place + limbs]);
                }
                place += limbs;
                // SAFETY: no other task has these panels.
                unsafe { self.epilogue.finish(token, outputs.start, &mut row.as_flattened_mut()[..outputs.len()]) }
            }
        });
    }
}

/// Adds up the sums of a token's limbs. An infinity stays as it is: adding its remainder could make it NaN.
fn total(limbs: &[Lanes]) -> [f32; LANES] {
    let add = |sum: f32, term: f32| if sum.is_finite() { sum + term } else { sum };
    limbs[1..].iter().fold(limbs[0].0, |sums, terms| from_fn(|lane| add(sums[lane], terms.0[lane])))
}
