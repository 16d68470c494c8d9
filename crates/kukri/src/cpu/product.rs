//! Deals the tiles of tokens of some products, and their panels, to the threads.
//!
//! K is never split, so a sum does not depend on its tile or on the number of threads.

use super::deal::Deal;
use super::epilogue::{Epilogue, MAX_OUTPUTS};
use super::form::Form;
use super::layer::functions::join;
use super::memory::Buffer;
use super::pool::{Crew, Turn, thread_count};
use super::refine::{self, DRAFT, Sample};
use super::scratch::{Spare, Vectors};
use super::tiles::{Tile, Tiles};
use super::tokens::{self, Batch, Prologue, Tokens};
use super::weights::{Scratch, Weights};
use crate::backend::LinearOperands;
use crate::fused::Products;
use crate::step::Step;
use crate::{Activation, Precision, Result};
use bytemuck::cast_slice_mut;
use kukri_ops::LinearOp;
use std::{cell::Cell, ops::Range, sync::OnceLock};

/// Tasks for each thread, where N allows, so that a slow thread's share can go to the others.
const TASKS_PER_THREAD: usize = 16;
/// From this many tokens in a tile, rounding dense weights to integers pays.
const MIN_INT16_TOKENS: usize = 12;

thread_local! {
    /// A task's sums. Allocating them takes a tenth of the time of a small one.
    static SUMS: Cell<Vectors<f32>> = Cell::default();
}

pub fn linear(op: &LinearOp, weights: Weights, operands: &LinearOperands, turn: &Turn) -> Result<()> {
    let tokens = Tokens { x: operands.x.get::<Buffer>().grid(op.x, turn), prologue: None };
    Job { tokens, members: &[Member::new(op, weights, operands, turn)?], gate: None }.run(turn)
}

pub fn fused(products: &Products, step: &Step, turn: &Turn) -> Result<()> {
    let member = |(index, op)| {
        let operands = Products::operands(step, index);
        Member::new(op, Weights::packed(operands.weight.get()), &operands, turn)
    };
    let members: Vec<Member> = products.members.iter().enumerate().map(member).collect::<Result<_>>()?;
    let x = Products::operands(step, 0).x.get::<Buffer>().grid(products.members[0].x, turn);
    let gate = products.gate.map(|activation| (activation, Weights::packed(step.input(Products::UP).get())));
    Job { tokens: Tokens { x, prologue: Prologue::of(products, step, turn) }, members: &members, gate }.run(turn)
}

/// Products of the same tokens, whose tiles are therefore cut alike.
struct Job<'a> {
    tokens: Tokens<'a>,
    members: &'a [Member<'a>],
    /// See [`Products::gate`].
    gate: Option<(Activation, Weights<'a>)>,
}

struct Member<'a> {
    op: &'a LinearOp,
    weights: Weights<'a>,
    tiles: Tiles,
    epilogue: Epilogue<'a>,
}

impl<'a> Member<'a> {
    fn new(op: &'a LinearOp, weights: Weights<'a>, operands: &LinearOperands<'a>, turn: &'a Turn) -> Result<Self> {
        let tiles = match operands.ids.zip(op.ids_offset) {
            Some((ids, offset)) => Tiles::of_experts(op, &weights, &ids.get::<Buffer>().indices(offset, turn))?,
            None => Tiles::regular(op),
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

impl Job<'_> {
    fn run(&self, turn: &Turn) -> Result<()> {
        let (count, threads, first) = (self.members[0].tiles.count(), thread_count(), &self.members[0].weights);
        let panels = || self.members.iter().map(|member| member.weights.panel_count());
        let task_panels = count * panels().sum::<usize>() / (TASKS_PER_THREAD * threads);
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
            let (form, judge) = choose(op, weights, matrix, places.len(), crew)?;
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
        let (lanes, mut sums, mut scratch) = (weights.kernels.lanes, SUMS.take(), Scratch::default());
        let outputs = panels.start * lanes..weights.view.rows().min(panels.end * lanes);
        let rounded = |index: usize| &prepared.rounded[prepared.choices[index]];
        let panel_sums = |index: usize| rounded(index).limbs.iter().sum::<usize>() * lanes;
        let (own_len, up_len) = (panel_sums(member), self.gate.as_ref().map_or(0, |_| panel_sums(1)));
        sums.reset(panels.len() * (own_len + up_len));
        let (own, up) = sums.split_at_mut(panels.len() * own_len);

        let mut add = |weights: &Weights, Rounded { form, x, .. }: &Rounded, panel: usize, sums: &mut [f32]| {
            form.multiply(weights.kernels, weights.panel(prepared.matrix, panel, &mut scratch), x, sums)
        };
        for (panel, sums) in panels.clone().zip(own.chunks_exact_mut(own_len)) {
            // The outputs lie far apart, and would each wait for memory in turn.
            tile.tokens
                .iter()
                .for_each(|token| epilogue.prefetch(token, panel * lanes..outputs.end.min((panel + 1) * lanes)));
            add(weights, rounded(member), panel, sums);
        }
        if let Some((_, weights)) = &self.gate {
            panels.zip(up.chunks_exact_mut(up_len)).for_each(|(panel, sums)| add(weights, rounded(1), panel, sums));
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

/// The form for a tile of that many tokens, and the sample that judges which of their limbs to keep, if one does.
fn choose<'a>(
    op: &LinearOp,
    weights: &'a Weights,
    matrix: usize,
    tokens: usize,
    crew: Crew,
) -> Result<(Form, Option<Sample<'a>>)> {
    // The tokens of one sequence.
    let m = if op.ids_offset.is_some() { op.batch[0].len } else { op.m() };
    if op.options.precision == Precision::Exact {
        return Ok((Form::F32, None));
    }
    let Some(int8) = &weights.kernels.int8 else {
        // Raw rows are often a cache, whose scores go on to an exponential.
        let may_round = weights.kernels.takes_int16 && op.weight.raw_offset().is_none();
        return Ok((if may_round && m > DRAFT && tokens >= MIN_INT16_TOKENS { Form::Int16 } else { Form::F32 }, None));
    };
    let sample = Sample { weights, int8, matrix };
    let limbs = if sample.needs_remainders(m, tokens, crew)? { refine::LIMBS } else { 1 };
    Ok((Form::Int8 { rounding: int8.rounding, limbs }, (limbs > 1 && sample.is_worth_trying()).then_some(sample)))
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
