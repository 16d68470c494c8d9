//! Deals a product's tiles of tokens, and their panels, to the threads.
//!
//! K is never split, so a sum does not depend on its tile or on the number of threads.

use super::decode::Panel;
use super::epilogue::{Epilogue, MAX_OUTPUTS};
use super::kernels::Int8;
use super::layer::functions::join;
use super::layout::{CHUNK, SPAN};
use super::memory::{Buffer, Grid};
use super::pool::{Crew, Turn, items_per_task, thread_count};
use super::quantize::Quantized;
use super::refine;
use super::scratch::{Spare, Vectors};
use super::tiles::{Tile, Tiles};
use super::weights::{Scratch, Weights};
use crate::backend::LinearOperands;
use crate::{Precision, Result};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use kukri_ops::{Axis, LinearOp};
use std::{cell::Cell, ops::Range, sync::OnceLock};

/// Tasks for each thread, where N allows, so that a slow thread's share can go to the others.
const TASKS_PER_THREAD: usize = 16;

thread_local! {
    /// A task's sums. Allocating them takes a tenth of the time of a small one.
    static SUMS: Cell<Vectors<f32>> = Cell::default();
}

/// How a tile's tokens meet its matrix.
trait Arithmetic: Send + Sync {
    /// One token's activations for a chunk, in the form that the kernel takes.
    type Operand: Pod + Send + Sync;

    /// How many operands a chunk is prepared as. Their products add up to the token's.
    fn limbs(&self) -> usize {
        1
    }

    /// Moves up the limbs that a prepared tile cannot do without, and returns how many each token keeps.
    fn prune(&self, _tile: &mut [Self::Operand], tokens: usize, _: Crew) -> Vec<usize> {
        vec![1; tokens]
    }

    /// Writes the limbs of each chunk in turn.
    fn prepare(&self, chunks: &[&[f32; CHUNK]], out: &mut [Self::Operand]);
    /// Adds the panel's product with each limb to `sums`. `x` holds every limb's first chunk, then their second...
    fn multiply(&self, panel: Panel, x: &[Self::Operand], sums: &mut [f32]);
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

    fn prune(&self, tile: &mut [Quantized], tokens: usize, crew: Crew) -> Vec<usize> {
        let Rounded { weights, int8, matrix, refined } = *self;
        if refined { refine::Sample { weights, int8, matrix }.prune(tile, tokens, crew) } else { vec![1; tokens] }
    }

    fn prepare(&self, chunks: &[&[f32; CHUNK]], out: &mut [Quantized]) {
        self.weights.kernels.common.quantize(self.int8.rounding, chunks, out);
    }

    fn multiply(&self, panel: Panel, x: &[Quantized], sums: &mut [f32]) {
        self.int8.family.multiply(panel, x, sums);
    }
}

struct Exact<'a>(&'a Weights<'a>);

impl Arithmetic for Exact<'_> {
    type Operand = [f32; CHUNK];

    fn prepare(&self, chunks: &[&[f32; CHUNK]], out: &mut [[f32; CHUNK]]) {
        out.iter_mut().zip(chunks).for_each(|(out, chunk)| *out = **chunk);
    }

    fn multiply(&self, panel: Panel, mut x: &[[f32; CHUNK]], sums: &mut [f32]) {
        let (kernels, mut compensations) = (&self.0.kernels, Vectors::zeroed(sums.len()));
        kernels.expand(panel, |chunks| {
            let x = x
                .split_off(..chunks.len() / (CHUNK * kernels.lanes) * (sums.len() / kernels.lanes))
                .expect("x has K columns");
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
        tiles,
        x: operands.x.get::<Buffer>().grid(op.x, turn),
        epilogue: Epilogue::new(&*weights.kernels.common, op, operands, turn),
    };
    let Some(int8) = weights.kernels.int8.as_ref().filter(|_| op.options.precision == Precision::Fast) else {
        return product.run(turn, |_, _, _| Ok(Exact(weights)));
    };
    // The tokens of one sequence.
    let m = if operands.ids.is_some() { op.batch[0].len } else { op.m() };
    product.run(turn, |matrix, tokens, crew| {
        let refined = refine::Sample { weights, int8, matrix }.needs_remainders(m, tokens, crew)?;
        Ok(Rounded { weights, int8, matrix, refined })
    })
}

struct Product<'a> {
    weights: &'a Weights<'a>,
    tiles: Tiles,
    x: Grid<'a>,
    epilogue: Epilogue<'a>,
}

/// A tile that is ready to meet its matrix.
struct Prepared<A> {
    arithmetic: A,
    matrix: usize,
    tile: Tile,
    /// How many each token has.
    limbs: Vec<usize>,
    x: Spare,
}

impl Product<'_> {
    /// `choose` takes a tile's matrix and its count of tokens.
    fn run<A: Arithmetic>(&self, turn: &Turn, choose: impl Fn(usize, usize, Crew) -> Result<A> + Sync) -> Result<()> {
        let (count, panels, threads) = (self.tiles.count(), self.weights.panel_count(), thread_count());
        let task_panels =
            (count * panels / (TASKS_PER_THREAD * threads)).clamp(1, MAX_OUTPUTS / self.weights.kernels.lanes);
        let tasks = panels.div_ceil(task_panels);
        let multiply = |tile: &Option<Prepared<A>>, task: usize| {
            tile.iter().for_each(|tile| self.multiply(tile, task * task_panels..panels.min((task + 1) * task_panels)));
        };
        if count >= TASKS_PER_THREAD * threads {
            return turn.try_for_each(count, |index| {
                self.prepare(index, &choose, Crew::Alone).map(|tile| (0..tasks).for_each(|task| multiply(&tile, task)))
            });
        }
        // A thread mostly multiplies the tiles that it prepared, so a token's rows stay in one core's cache.
        let tiles = Vec::from_iter((0..count).map(|_| OnceLock::new()));
        let prepare = |index: usize, crew| self.prepare(index, &choose, crew).map(|tile| drop(tiles[index].set(tile)));
        if count > 1 && 2 * count >= threads {
            turn.try_for_each(count, |index| prepare(index, Crew::Alone))?;
        } else {
            (0..count).try_for_each(|index| prepare(index, Crew::All(turn)))?;
        }
        self.weights.announce();
        turn.for_each(count * tasks, |task| multiply(tiles[task / tasks].wait(), task % tasks));
        Ok(())
    }

    /// Tokens whose expert does not exist get their zeros here, and need no more.
    fn prepare<A: Arithmetic>(
        &self,
        index: usize,
        choose: &impl Fn(usize, usize, Crew) -> Result<A>,
        crew: Crew,
    ) -> Result<Option<Prepared<A>>> {
        let tile = self.tiles.get(index);
        let Some(matrix) = tile.matrix else {
            // SAFETY: a token is in one tile only.
            tile.tokens.iter().for_each(|token| unsafe { self.epilogue.clear(token) });
            return Ok(None);
        };
        let (arithmetic, tokens) = (choose(matrix, tile.tokens.len(), crew)?, &tile.tokens[..]);
        let (chunks, width) = (self.weights.view.columns().div_ceil(CHUNK), tokens.len() * arithmetic.limbs());
        let chunk_words = |width: usize| width * size_of::<A::Operand>() / size_of::<u32>();
        let mut x = Spare::take(chunks * chunk_words(width))?;
        let task_chunks = items_per_task(chunks, tokens.len() * CHUNK).next_multiple_of(SPAN / CHUNK);
        crew.for_each_of(cast_slice_mut(&mut x).chunks_mut(task_chunks * width).enumerate(), |(task, out)| {
            self.lay_out(&arithmetic, tokens, task * task_chunks * CHUNK, out);
        });
        let limbs = arithmetic.prune(cast_slice_mut(&mut x), tokens.len(), crew);
        x.truncate(chunks * chunk_words(limbs.iter().sum()));
        Ok(Some(Prepared { arithmetic, matrix, tile, limbs, x }))
    }

    /// Fills `out` chunk by chunk, so that a kernel reads the tokens in one stream.
    fn lay_out<A: Arithmetic>(&self, arithmetic: &A, tokens: &[Axis], first_column: usize, out: &mut [A::Operand]) {
        let (count, order, mut copies) =
            (out.len() / (tokens.len() * arithmetic.limbs()), self.weights.order(), Vec::new());
        // Dense weights may end inside a chunk, whose rest stays zero.
        let len = (count * CHUNK).min(self.weights.view.columns() - first_column);
        let in_place = tokens.iter().map(|token| self.x.borrow(token.x, first_column, len));
        let in_place = (order.is_none() && len == count * CHUNK).then(|| in_place.collect()).flatten();
        let rows: Vec<&[f32]> = in_place.unwrap_or_else(|| {
            copies.resize(tokens.len() * count * CHUNK, 0.0);
            for (token, copy) in tokens.iter().zip(copies.chunks_mut(count * CHUNK)) {
                match order {
                    Some(order) => self.x.gather(token.x, &order[first_column..], &mut copy[..len]),
                    None => self.x.read(token.x, first_column, &mut copy[..len]),
                }
            }
            copies.chunks(count * CHUNK).collect()
        });
        let mut chunks = Vec::with_capacity(count * rows.len());
        (0..count).for_each(|chunk| chunks.extend(rows.iter().map(|row| &row.as_chunks().0[chunk])));
        arithmetic.prepare(&chunks, out);
    }

    /// Each call for a tile has other panels.
    fn multiply<A: Arithmetic>(&self, prepared: &Prepared<A>, panels: Range<usize>) {
        let (Product { weights, epilogue, .. }, Prepared { arithmetic, matrix, tile, limbs, x }) = (self, prepared);
        let (lanes, mut sums, mut scratch) = (weights.kernels.lanes, SUMS.take(), Scratch::default());
        let panel_sums = limbs.iter().sum::<usize>() * lanes;
        let outputs = panels.start * lanes..weights.view.rows().min(panels.end * lanes);
        sums.reset(panels.len() * panel_sums);
        for (index, panel) in panels.clone().enumerate() {
            // The outputs lie far apart, and would each wait for memory in turn.
            let fetched = outputs.start + index * lanes..outputs.end.min(outputs.start + (index + 1) * lanes);
            tile.tokens.iter().for_each(|token| epilogue.prefetch(token, fetched.clone()));
            let sums = &mut sums[index * panel_sums..][..panel_sums];
            arithmetic.multiply(weights.panel(*matrix, panel, &mut scratch), cast_slice(x), sums);
        }

        let (mut row, mut place) = ([0.0; MAX_OUTPUTS], 0);
        for (token, &limbs) in tile.tokens.iter().zip(limbs) {
            for panel in 0..panels.len() {
                add_limbs(&sums[panel * panel_sums + place..][..limbs * lanes], &mut row[panel * lanes..][..lanes]);
            }
            place += limbs * lanes;
            // SAFETY: a token is in one tile only, and no other task of that has these panels.
            unsafe { epilogue.finish(token, tile.bias_row, outputs.start, &mut row[..outputs.len()]) }
        }
        SUMS.set(sums);
    }
}

/// Adds up the sums of a token's limbs. An infinity stays as it is: adding its remainder could make it NaN.
fn add_limbs(limbs: &[f32], total: &mut [f32]) {
    let (first, remainder) = limbs.split_at(total.len());
    total.copy_from_slice(first);
    join(total, remainder, |sum, term| if sum.is_finite() { sum + term } else { sum });
}
