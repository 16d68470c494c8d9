//! Deals the tiles of tokens of some products, and their panels, to the threads.
//!
//! K is never split, so a sum does not depend on its tile or on the number of threads.

use super::deal::Deal;
use super::epilogue::{Epilogue, MAX_OUTPUTS};
use super::form::{Form, TILE_TOKENS};
use super::layer::functions::join;
use super::memory::Buffer;
use super::pool::{Crew, Turn, thread_count};
use super::scratch::{Spare, Vectors};
use super::tiles::{Tile, Tiles};
use super::tokens::{self, Batch, Prologue, Tokens};
use super::weights::{Scratch, Weights};
use crate::backend::LinearOperands;
use crate::fused::Products;
use crate::step::Step;
use crate::{Activation, Result};
use bytemuck::cast_slice_mut;
use kukri_ops::LinearOp;
use std::{cell::Cell, ops::Range, sync::OnceLock};

/// Tasks for each thread, where N allows, so that a slow thread's share can go to the others.
const TASKS_PER_THREAD: usize = 16;

thread_local! {
    /// A task's sums. Allocating them takes a tenth of the time of a small one.
    static SUMS: Cell<Vectors<f32>> = Cell::default();
}

pub fn linear(op: &LinearOp, weights: Weights, operands: &LinearOperands, turn: &Turn) -> Result<()> {
    let tokens = Tokens { x: operands.x.get::<Buffer>().grid(op.x, turn), prologue: None };
    let tile_tokens = Form::most_tile_tokens(op, &weights);
    Job { tokens, members: &[Member::new(op, weights, operands, tile_tokens, turn)?], gate: None, tile_tokens }
        .run(turn)
}

pub fn fused(products: &Products, step: &Step, turn: &Turn) -> Result<()> {
    let (first, ops) = (&products.members[0], products.members.iter().enumerate());
    let weights = |member: usize| Weights::packed(Products::operands(step, member).weight.get());
    let gate = products.gate.map(|activation| (activation, Weights::packed(step.input(Products::UP).get())));
    let wishes = ops.clone().map(|(member, op)| Form::most_tile_tokens(op, &weights(member)));
    let tile_tokens = wishes.chain(gate.iter().map(|(_, up)| Form::most_tile_tokens(first, up))).fold(0, usize::max);
    let member = |(member, op)| Member::new(op, weights(member), &Products::operands(step, member), tile_tokens, turn);
    let members: Vec<Member> = ops.map(member).collect::<Result<_>>()?;
    let x = Products::operands(step, 0).x.get::<Buffer>().grid(first.x, turn);
    let tokens = Tokens { x, prologue: Prologue::of(products, step, turn) };
    Job { tokens, members: &members, gate, tile_tokens }.run(turn)
}

/// Products of the same tokens, whose tiles are therefore cut alike.
struct Job<'a> {
    tokens: Tokens<'a>,
    members: &'a [Member<'a>],
    /// See [`Products::gate`].
    gate: Option<(Activation, Weights<'a>)>,
    /// The most in a tile.
    tile_tokens: usize,
}

struct Member<'a> {
    op: &'a LinearOp,
    weights: Weights<'a>,
    tiles: Tiles,
    epilogue: Epilogue<'a>,
}

impl<'a> Member<'a> {
    fn new(
        op: &'a LinearOp,
        weights: Weights<'a>,
        operands: &LinearOperands<'a>,
        tile_tokens: usize,
        turn: &'a Turn,
    ) -> Result<Self> {
        let tiles = match operands.ids.zip(op.ids_offset) {
            Some((ids, offset)) => {
                Tiles::of_experts(op, &weights, &ids.get::<Buffer>().indices(offset, turn), tile_tokens)?
            }
            None => Tiles::regular(op, tile_tokens),
        };
        Ok(Member { op, epilogue: Epilogue::new(&*weights.kernels.common, op, operands, turn), weights, tiles })
    }
}

/// A tile that is ready to meet its matrices.
struct Prepared {
    matrix: usize,
    /// Each member's.
    tiles: Vec<Tile>,
    rounded: Vec<Rounded>,
    /// Which of those each member takes, and then a gate's second weight.
    choices: Vec<usize>,
}

struct Rounded {
    form: Form,
    /// Whether any weight that asks for this form may take it.
    is_shared: bool,
    /// How many each token has.
    limbs: Vec<usize>,
    x: Spare,
}

impl Rounded {
    /// Fills `sums`, which are zeros, for each panel in turn, and tells `before` of those that it starts on.
    fn multiply(
        &self,
        weights: &Weights,
        matrix: usize,
        panels: Range<usize>,
        sums: &mut [f32],
        before: impl Fn(Range<usize>),
    ) {
        let Rounded { form, x, .. } = self;
        if form.joins_panels() {
            before(panels.clone());
            let mut scratch = Vec::from_iter(panels.map(|panel| (panel, Scratch::default())));
            let panels = scratch.iter_mut().map(|(panel, scratch)| weights.panel(matrix, *panel, scratch));
            return form.multiply(weights.kernels, &Vec::from_iter(panels), x, sums);
        }
        let mut scratch = Scratch::default();
        for (panel, sums) in panels.clone().zip(sums.chunks_exact_mut(sums.len() / panels.len())) {
            before(panel..panel + 1);
            form.multiply(weights.kernels, &[weights.panel(matrix, panel, &mut scratch)], x, sums);
        }
    }
}

impl Job<'_> {
    fn run(&self, turn: &Turn) -> Result<()> {
        let (count, threads, first) = (self.members[0].tiles.count(), thread_count(), &self.members[0].weights);
        let panels = || self.members.iter().map(|member| member.weights.panel_count());
        // A larger tile is further from the core, so it meets more panels at a time.
        let task_panels =
            count * panels().sum::<usize>() * (self.tile_tokens / TILE_TOKENS) / (TASKS_PER_THREAD * threads);
        let stripes = if count == 1 && self.members.len() > 1 { threads } else { 1 };
        let deal = Deal { stripes, task_panels: task_panels.clamp(1, MAX_OUTPUTS / first.kernels.lanes) };
        let tasks = deal.count(panels());
        let multiply = |tile: &Option<Prepared>, task: usize| {
            if let Some((tile, (member, panels))) = tile.as_ref().zip(deal.task(panels(), task)) {
                self.multiply(tile, member, panels);
            }
        };
        if count >= TASKS_PER_THREAD * threads {
            return turn.try_for_each(count, |index| {
                self.prepare(index, Crew::Alone).map(|tile| (0..tasks).for_each(|task| multiply(&tile, task)))
            });
        }
        // A thread mostly multiplies the tiles that it prepared, so a token's rows stay in one core's cache.
        let tiles = Vec::from_iter((0..count).map(|_| OnceLock::new()));
        let prepare = |index: usize, crew| self.prepare(index, crew).map(|tile| drop(tiles[index].set(tile)));
        if count > 1 && 2 * count >= threads {
            turn.try_for_each(count, |index| prepare(index, Crew::Alone))?;
        } else {
            (0..count).try_for_each(|index| prepare(index, Crew::All(turn)))?;
        }
        first.announce();
        turn.for_each(count * tasks, |task| multiply(tiles[task / tasks].wait(), task % tasks));
        Ok(())
    }

    /// Tokens whose expert does not exist get their zeros here, and need no more.
    fn prepare(&self, index: usize, crew: Crew) -> Result<Option<Prepared>> {
        let (tiles, first) = (Vec::from_iter(self.members.iter().map(|it| it.tiles.get(index))), &self.members[0]);
        let (places, columns) = (&tiles[0].tokens, first.weights.view.columns());
        let Some(matrix) = tiles[0].matrix else {
            // SAFETY: a token is in one tile only. Experts have no siblings.
            places.iter().for_each(|token| unsafe { first.epilogue.clear(token) });
            return Ok(None);
        };
        let (batch, mut rounded, mut choices) = (Batch::new(&self.tokens, places, columns, crew), vec![], vec![]);
        let up = self.gate.iter().map(|(_, up)| (first.op, up));
        for (op, weights) in self.members.iter().map(|member| (member.op, &member.weights)).chain(up) {
            let (form, judge) = Form::choose(op, weights, matrix, places.len(), crew)?;
            let is_shared = judge.is_none() && weights.order().is_none();
            let known = rounded.iter().position(|it: &Rounded| is_shared && it.is_shared && it.form == form);
            choices.push(known.unwrap_or(rounded.len()));
            if known.is_none() {
                let (mut x, mut limbs) = (batch.prepare(form, weights, crew)?, vec![form.limbs(); places.len()]);
                if let Some(judge) = judge {
                    limbs = judge.prune(cast_slice_mut(&mut x), crew);
                    x.truncate(columns / form.columns() * limbs.iter().sum::<usize>() * form.words());
                }
                rounded.push(Rounded { form, is_shared, limbs, x });
            }
        }
        Ok(Some(Prepared { matrix, tiles, rounded, choices }))
    }

    /// Each call for a tile and a member has other panels.
    fn multiply(&self, prepared: &Prepared, member: usize, panels: Range<usize>) {
        let (Member { weights, epilogue, .. }, tile) = (&self.members[member], &prepared.tiles[member]);
        let (lanes, mut sums) = (weights.kernels.lanes, SUMS.take());
        let outputs = panels.start * lanes..weights.view.rows().min(panels.end * lanes);
        let rounded = |index: usize| &prepared.rounded[prepared.choices[index]];
        let panel_sums = |index: usize| rounded(index).limbs.iter().sum::<usize>() * lanes;
        let (own_len, up_len) = (panel_sums(member), self.gate.as_ref().map_or(0, |_| panel_sums(1)));
        sums.reset(panels.len() * (own_len + up_len));
        let (own, up) = sums.split_at_mut(panels.len() * own_len);

        // The outputs lie far apart, and would each wait for memory in turn.
        let prefetch = |panels: Range<usize>| {
            let outputs = panels.start * lanes..outputs.end.min(panels.end * lanes);
            tile.tokens.iter().for_each(|token| epilogue.prefetch(token, outputs.clone()));
        };
        rounded(member).multiply(weights, prepared.matrix, panels.clone(), own, prefetch);
        if let Some((_, weights)) = &self.gate {
            rounded(1).multiply(weights, prepared.matrix, panels, up, drop);
        }

        let (mut own, mut up) = (Totals::new(own, own_len, lanes), Totals::new(up, up_len, lanes));
        for (index, token) in tile.tokens.iter().enumerate() {
            let row = &mut own.next(rounded(member).limbs[index])[..outputs.len()];
            if let Some((activation, _)) = self.gate {
                tokens::gate(&*weights.kernels.common, activation, row, up.next(rounded(1).limbs[index]));
            }
            // SAFETY: a token is in one tile only, and no other task of that has these panels.
            unsafe { epilogue.finish(token, tile.bias_row, outputs.start, row) }
        }
        SUMS.set(sums);
    }
}

/// Reads the sums of some panels out as one token's row after another.
struct Totals<'a> {
    sums: &'a [f32],
    panel_len: usize,
    lanes: usize,
    place: usize,
    row: [f32; MAX_OUTPUTS],
}

impl<'a> Totals<'a> {
    fn new(sums: &'a [f32], panel_len: usize, lanes: usize) -> Self {
        Totals { sums, panel_len, lanes, place: 0, row: [0.0; MAX_OUTPUTS] }
    }

    /// Adds up the next token's limbs. An infinity stays as it is: adding its remainder could make it NaN.
    fn next(&mut self, limbs: usize) -> &mut [f32] {
        for (panel, total) in self.sums.chunks_exact(self.panel_len).zip(self.row.chunks_exact_mut(self.lanes)) {
            let (first, remainder) = panel[self.place..][..limbs * self.lanes].split_at(self.lanes);
            total.copy_from_slice(first);
            join(total, remainder, |sum, term| if sum.is_finite() { sum + term } else { sum });
        }
        self.place += limbs * self.lanes;
        &mut self.row
    }
}
