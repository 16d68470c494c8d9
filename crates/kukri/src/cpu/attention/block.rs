//! Some rows of one KV head, and their walk over its keys.

use super::bias::Biases;
use super::multiply::Product;
use super::operands::Call;
use super::softmax::{Partial, Weights};
use super::{BLOCK_ROWS, STRIP, Strip, TILE, Tile};
use crate::cpu::simd::{Simd, vectorized};
use bytemuck::cast_slice;
use std::ops::Range;

/// A KV head has a row for each query and each of the heads that share it. A query's rows are neighbours.
pub struct Block<'a> {
    pub call: &'a Call<'a>,
    entry: usize,
    kv_head: usize,
    rows: Range<usize>,
    /// How many of the rows lie within the entry's queries.
    pub live: usize,
    /// The entry's own lengths.
    pub queries: usize,
    pub keys: usize,
}

impl<'a> Block<'a> {
    pub fn count(call: &Call) -> usize {
        call.op.batch * call.op.kv_heads * (call.op.queries * call.op.group()).div_ceil(BLOCK_ROWS)
    }

    /// A KV head's blocks are neighbours, and its last, which has the most keys under a causal mask, comes first.
    pub fn new(call: &'a Call, index: usize) -> Block<'a> {
        let (op, all_rows) = (call.op, call.op.queries * call.op.group());
        let per_head = all_rows.div_ceil(BLOCK_ROWS);
        let (entry, kv_head) = (index / per_head / op.kv_heads, index / per_head % op.kv_heads);
        let first = (per_head - 1 - index % per_head) * BLOCK_ROWS;
        let (rows, [queries, keys]) = (first..all_rows.min(first + BLOCK_ROWS), call.lengths(entry));
        let live = (queries * op.group()).saturating_sub(first).min(rows.len());
        Block { call, entry, kv_head, rows, live, queries, keys }
    }

    pub fn query(&self, row: usize) -> usize {
        (self.rows.start + row) / self.call.op.group()
    }

    pub fn head(&self, row: usize) -> usize {
        self.kv_head * self.call.op.group() + (self.rows.start + row) % self.call.op.group()
    }

    pub fn place(&self, row: usize) -> [usize; 3] {
        [self.entry, self.head(row), self.query(row)]
    }

    pub fn visible(&self, row: usize) -> Range<usize> {
        self.call.op.visible(self.query(row), self.queries, self.keys)
    }

    /// Attends to every `splits`-th tile of keys, from tile number `split`.
    pub fn attend<S: Simd>(&self, simd: S, split: usize, splits: usize) -> Option<Partial> {
        let reach = self.visible(0).start..self.visible(self.live.checked_sub(1)?).end;
        let first_tile = (reach.start / TILE).saturating_sub(split).next_multiple_of(splits) + split;
        if first_tile * TILE >= reach.end {
            return None;
        }
        let mut walk = Walk::new(self);
        for first_key in (first_tile * TILE..reach.end).step_by(splits * TILE) {
            walk.visit(simd, first_key, first_key + splits * TILE);
        }
        Some(walk.partial)
    }

    /// Adds the sinks and the splits' results, in order, and writes every row.
    ///
    /// # Safety
    /// No other thread finishes the same block.
    pub unsafe fn finish<S: Simd>(&self, simd: S, splits: impl Iterator<Item = Partial>) {
        let sink = |row| self.call.sink(self.head(row)).map_or(Weights::NONE, Weights::of_sink);
        let mut total = Partial::new((0..self.live).map(sink).collect(), self.call.op.value_size.div_ceil(STRIP));
        for split in splits {
            let total = &mut total;
            vectorized!(simd, total.absorb(&split));
        }
        let mut values = vec![0.0; self.call.op.value_size];
        for row in 0..self.rows.len() {
            if row < self.live {
                let (total, values) = (&total, &mut values);
                vectorized!(simd, total.finish(row, values))
            } else {
                values.fill(0.0)
            }
            // SAFETY: each row of the output belongs to one block, and the output overlaps no other operand.
            unsafe { self.call.y.write(self.place(row), &values) }
        }
    }
}

/// A task's memory. Only `decoded` is read often enough to need the first-level cache.
struct Walk<'a> {
    block: &'a Block<'a>,
    /// The queries, times the scale.
    q: Vec<f32>,
    biases: Biases,
    decoded: Vec<Strip>,
    /// For each row, its scores and then its weights.
    scores: Vec<Tile>,
    /// For each row, what the latest tile has multiplied the earlier weights by.
    factors: Vec<f32>,
    partial: Partial,
}

impl<'a> Walk<'a> {
    fn new(block: &'a Block) -> Walk<'a> {
        let (op, rows, scale) = (block.call.op, block.live, block.call.op.scale());
        let mut q = vec![0.0; rows * op.key_size];
        q.chunks_mut(op.key_size).enumerate().for_each(|(row, q)| block.call.q.read(block.place(row), 0, q));
        q.iter_mut().for_each(|value| *value *= scale);
        Walk {
            block,
            q,
            biases: Biases::new(block),
            decoded: vec![Strip::default(); op.key_size.next_multiple_of(STRIP).max(TILE)],
            scores: vec![Tile::default(); rows],
            factors: vec![0.0; rows],
            partial: Partial::new(vec![Weights::NONE; rows], op.value_size.div_ceil(STRIP)),
        }
    }

    /// Adds the tile that starts at `first_key`, and prefetches the one at `next_key`.
    fn visit<S: Simd>(&mut self, simd: S, first_key: usize, next_key: usize) {
        let Walk { block, q, biases, decoded, scores, factors, partial } = self;
        let (Call { op, k, v, .. }, rows) = (block.call, block.live);
        let seen = {
            let (biases, block) = (&mut *biases, *block);
            vectorized!(simd, biases.fill(block, first_key))
        };
        if seen == 0 {
            return;
        }
        let keys = seen.trailing_zeros() as usize..TILE - seen.leading_zeros() as usize;
        let strips = keys.start / STRIP..keys.end.div_ceil(STRIP);
        let slot = |key: usize| [block.entry / (op.batch / op.kv_batch), block.kv_head, key];

        let (key_rows, ahead) = (k.rows(slot(first_key), seen), v.ahead(slot(first_key)));
        for strip in strips.clone() {
            let columns = &mut decoded[..op.key_size.next_multiple_of(STRIP)];
            k.decoder.transposed(&key_rows.as_chunks().0[strip], ahead.skip(strip * STRIP), columns);
            let (b, out, out_stride) = (&decoded[..op.key_size], &mut scores.as_flattened_mut()[strip..], TILE / STRIP);
            Product { rows, a: q, a_stride: op.key_size, b, columns: STRIP, out, out_stride, factors: None }.run(simd);
        }

        let rows_to_weigh = scores.iter_mut().zip(&mut partial.weights).zip(&mut *factors).enumerate();
        vectorized!(simd, {
            for (row, ((scores, weights), factor)) in rows_to_weigh {
                let biases = biases.of(row).map(|biases| simd.vectors(&biases[strips.clone()]));
                *factor = weights.add(simd, simd.vectors_mut(&mut scores[strips.clone()]), op.options.soft_cap, biases);
            }
        });

        let (value_rows, ahead) = (v.rows(slot(first_key), seen), k.ahead(slot(next_key + keys.start)));
        let (a, out_stride) = (&cast_slice(scores)[keys.start..], partial.strips_per_row);
        for strip in 0..partial.strips_per_row {
            v.decoder.block(&value_rows[keys.clone()], strip, ahead, decoded);
            let (b, out) = (&decoded[..keys.len()], &mut partial.values[strip..]);
            let columns = STRIP.min(op.value_size - strip * STRIP);
            Product { rows, a, a_stride: TILE, b, columns, out, out_stride, factors: Some(factors) }.run(simd);
        }
    }
}
