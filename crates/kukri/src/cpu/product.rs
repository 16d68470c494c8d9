//! Deals a product's tiles of tokens, or each tile's panels, to the threads.
//!
//! K is never split, so a sum does not depend on its tile or on the number of threads.

use super::decode::Panel;
use super::epilogue::{Epilogue, MAX_OUTPUTS};
use super::int8::Quantized;
use super::kernels::Int8;
use super::layout::{CHUNK, SPAN};
use super::memory::{Buffer, Grid, zeroed};
use super::pool::{Crew, Turn, thread_count};
use super::refine;
use super::simd::{LANES, Lanes};
use super::tiles::{Tile, Tiles};
use super::weights::{Scratch, Weights};
use crate::backend::LinearOperands;
use crate::{Precision, Result};
use bytemuck::Pod;
use kukri_ops::{Axis, LinearOp};
use std::array::from_fn;

/// Activations that one task prepares: several microseconds of work, which is worth handing to another thread.
const TASK_ACTIVATIONS: usize = 1 << 14;
/// Multiply-adds that take about as long.
const TASK_PRODUCTS: usize = 1 << 18;
/// Tasks for each thread, where N allows, so that a slow thread's share can go to the others.
const TASKS_PER_THREAD: usize = 4;

/// How a tile's tokens meet its matrix.
trait Arithmetic: Sync {
    /// One token's activations for a chunk, in the form that the kernel takes.
    type Operand: Pod + Send + Sync;

    /// How many operands a chunk is prepared as. Their products add up to the token's.
    fn limbs(&self) -> usize {
        1
    }

    /// Drops the limbs that a prepared tile can do without, and returns how many each token keeps.
    fn prune(&self, _tile: &mut Vec<Self::Operand>, tokens: usize, _: Crew) -> Vec<usize> {
        vec![1; tokens]
    }

    /// Writes the limbs of a token's chunks from every `stride`-th place in `out` on.
    fn prepare(&self, values: &[[f32; CHUNK]], out: &mut [Self::Operand], stride: usize);
    /// Adds the panel's product with each limb to `sums`. `x` holds every limb's first chunk, then their second...
    fn multiply(&self, panel: Panel, x: &[Self::Operand], sums: &mut [Lanes]);
}

struct Rounded<'a> {
    weights: &'a Weights<'a>,
    int8: &'a Int8,
    matrix: usize,
    refined: bool,
}

impl Arithmetic for Rounded<'_> {
    type Operand = Quantized;

    fn limbs(&self) -> usize {
        if self.refined { refine::LIMBS } else { 1 }
    }

    fn prune(&self, tile: &mut Vec<Quantized>, tokens: usize, crew: Crew) -> Vec<usize> {
        let Rounded { weights, int8, matrix, refined } = *self;
        if refined { refine::Sample { weights, int8, matrix }.prune(tile, tokens, crew) } else { vec![1; tokens] }
    }

    fn prepare(&self, values: &[[f32; CHUNK]], out: &mut [Quantized], stride: usize) {
        self.weights.kernels.common.quantize(self.int8.rounding, values, out, stride, self.refined);
    }

    fn multiply(&self, panel: Panel, x: &[Quantized], sums: &mut [Lanes]) {
        self.int8.family.multiply(panel, x, sums);
    }
}

struct Exact<'a>(&'a Weights<'a>);

impl Arithmetic for Exact<'_> {
    type Operand = [f32; CHUNK];

    fn prepare(&self, values: &[[f32; CHUNK]], out: &mut [[f32; CHUNK]], stride: usize) {
        out.iter_mut().step_by(stride).zip(values).for_each(|(out, values)| *out = *values);
    }

    fn multiply(&self, panel: Panel, mut x: &[[f32; CHUNK]], sums: &mut [Lanes]) {
        let (kernels, mut compensations) = (&self.0.kernels, vec![Lanes::default(); sums.len()]);
        kernels.expand(panel, |chunks| {
            let x = x.split_off(..chunks.len() * sums.len()).expect("x has K columns");
            kernels.common.accumulate(chunks, x, sums, &mut compensations);
        });
    }
}

pub fn linear(op: &LinearOp, weights: &Weights, operands: &LinearOperands, turn: &Turn) -> Result<()> {
    let tiles = match operands.ids.zip(op.ids_offset) {
        Some((ids, offset)) => Tiles::of_experts(op, weights, &ids.get::<Buffer>().indices(offset, turn))?,
        None => Tiles::regular(op),
    };
    let product = Product {
        weights,
        int8: weights.kernels.int8.as_ref().filter(|_| op.options.precision == Precision::Fast),
        m: if operands.ids.is_some() { op.batch[0].len } else { op.m() },
        x: operands.x.get::<Buffer>().grid(op.x, turn),
        epilogue: Epilogue::new(op, operands, turn),
    };

    // A tile that cannot keep every thread busy goes to one of them, if there are tiles for the others.
    let tile_products = (op.n() * op.k()).saturating_mul(tiles.tokens() / tiles.count());
    let tile_tasks = weights.panel_count().min(tile_products / TASK_PRODUCTS);
    if tile_tasks < tiles.count().min(TASKS_PER_THREAD * thread_count()) {
        return turn.try_for_each(tiles.count(), |index| product.tile(&tiles.get(index), Crew::Alone));
    }
    (0..tiles.count()).try_for_each(|index| product.tile(&tiles.get(index), Crew::All(turn)))
}

struct Product<'a> {
    weights: &'a Weights<'a>,
    int8: Option<&'a Int8>,
    /// The tokens of one sequence.
    m: usize,
    x: Grid<'a>,
    epilogue: Epilogue<'a>,
}

impl Product<'_> {
    fn tile(&self, tile: &Tile, crew: Crew) -> Result<()> {
        let weights = self.weights;
        match (tile.matrix, self.int8) {
            (Some(matrix), Some(int8)) => {
                let refined =
                    refine::Sample { weights, int8, matrix }.needs_remainders(self.m, tile.tokens.len(), crew)?;
                self.run(&Rounded { weights, int8, matrix, refined }, matrix, tile, crew)
            }
            (Some(matrix), None) => self.run(&Exact(weights), matrix, tile, crew),
            (None, _) => {
                // SAFETY: a token is in one tile only.
                tile.tokens.iter().for_each(|token| unsafe { self.epilogue.clear(token) });
                Ok(())
            }
        }
    }

    fn run<A: Arithmetic>(&self, arithmetic: &A, matrix: usize, tile: &Tile, crew: Crew) -> Result<()> {
        let Product { weights, epilogue, .. } = self;
        let mut x = self.prepare(arithmetic, &tile.tokens, crew)?;
        let limbs = arithmetic.prune(&mut x, tile.tokens.len(), crew);
        let (panel_count, width) = (weights.panel_count(), limbs.iter().sum());
        let task_panels = (panel_count / (TASKS_PER_THREAD * crew.len())).clamp(1, MAX_OUTPUTS / LANES);
        crew.for_each(panel_count.div_ceil(task_panels), |task| {
            let panels = task * task_panels..panel_count.min((task + 1) * task_panels);
            let (mut sums, mut scratch) = (vec![Lanes::default(); panels.len() * width], Scratch::default());
            for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(width)) {
                arithmetic.multiply(weights.panel(matrix, panel, &mut scratch), &x, sums);
            }

            let outputs = panels.start * LANES..weights.view.rows().min(panels.end * LANES);
            let mut row = [[0.0; LANES]; MAX_OUTPUTS / LANES];
            let mut place = 0;
            for (token, &limbs) in tile.tokens.iter().zip(&limbs) {
                for (to, sums) in row.iter_mut().zip(sums.chunks_exact(width)) {
                    *to = total(&sums[place..place + limbs]);
                }
                place += limbs;
                let row = &mut row.as_flattened_mut()[..outputs.len()];
                // SAFETY: a token is in one tile only, and no other task of that has these panels.
                unsafe { epilogue.finish(token, tile.bias_row, outputs.start, row) }
            }
        });
        Ok(())
    }

    /// Lays the tokens out chunk by chunk, so that a kernel reads them in one stream.
    fn prepare<A: Arithmetic>(&self, arithmetic: &A, tokens: &[Axis], crew: Crew) -> Result<Vec<A::Operand>> {
        let (columns, limbs) = (self.weights.view.columns(), arithmetic.limbs());
        let (task_columns, width) = ((TASK_ACTIVATIONS / tokens.len()).next_multiple_of(SPAN), tokens.len() * limbs);
        let mut tile = zeroed(columns.div_ceil(CHUNK) * width)?;
        let tasks = tile.chunks_mut(task_columns / CHUNK * width).zip((0..).step_by(task_columns));
        crew.for_each_of(tasks, |(out, first_column)| {
            let mut chunks = vec![[0.0; CHUNK]; out.len() / width];
            for (place, token) in tokens.iter().enumerate() {
                // Dense weights may end inside a chunk, whose rest stays zero.
                let values = &mut chunks.as_flattened_mut()[..task_columns.min(columns - first_column)];
                match self.weights.order() {
                    Some(order) => self.x.gather(token.x, &order[first_column..], values),
                    None => self.x.read(token.x, first_column, values),
                }
                arithmetic.prepare(&chunks, &mut out[place * limbs..], width);
            }
        });
        Ok(tile)
    }
}

/// Adds up the sums of a token's limbs. An infinity stays as it is: adding its remainder could make it NaN.
fn total(limbs: &[Lanes]) -> [f32; LANES] {
    let add = |sum: f32, term: f32| if sum.is_finite() { sum + term } else { sum };
    limbs[1..].iter().fold(limbs[0].0, |sums, terms| from_fn(|lane| add(sums[lane], terms.0[lane])))
}
