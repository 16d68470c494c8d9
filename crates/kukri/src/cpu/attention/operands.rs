//! The operands of one call, as its tasks read and write them.

use super::bias::Keys;
use super::decode::{Ahead, Decoder, decoder};
use super::{STRIP, TILE};
use crate::backend::{AttentionOperands, Storage};
use crate::cpu::memory::{Buffer, Grid};
use crate::cpu::{pool::Turn, simd::Simd};
use kukri_ops::{AttentionOp, Rows, View2};

pub struct Call<'a> {
    pub op: &'a AttentionOp,
    pub q: Dense<'a>,
    pub k: Cache<'a>,
    pub v: Cache<'a>,
    pub mask: Option<Dense<'a>>,
    pub y: Dense<'a>,
    sinks: Option<Dense<'a>>,
    /// Of queries, and of keys.
    lengths: [Option<Dense<'a>>; 2],
}

impl<'a> Call<'a> {
    pub fn new<S: Simd>(simd: S, op: &'a AttentionOp, operands: &AttentionOperands<'a>, turn: &'a Turn) -> Call<'a> {
        let optional = |rows: Option<Rows>, storage: Option<&'a Storage>, columns| {
            Some(Dense::new(rows?, storage?, columns, turn))
        };
        let cache = |rows: Rows, storage: &'a Storage, columns| {
            let bytes = |columns| rows.format.row_bytes(columns).expect("a row is whole blocks");
            let row_bytes = bytes(columns);
            let span = match op.keys.checked_sub(1) {
                Some(last) => rows.offset..rows.byte(op.kv_batch - 1, op.kv_heads - 1, last) + row_bytes,
                None => 0..0,
            };
            Cache {
                // SAFETY: only the output is written, and it overlaps no other operand.
                bytes: unsafe { storage.get::<Buffer>().part(span, turn) },
                rows: Rows { offset: 0, ..rows },
                block_bytes: bytes(STRIP),
                blank: vec![0; row_bytes],
                decoder: decoder(simd, rows.format),
            }
        };
        Call {
            op,
            q: Dense::new(op.q, operands.q, op.key_size, turn),
            k: cache(op.k, operands.k, op.key_size),
            v: cache(op.v, operands.v, op.value_size),
            mask: optional(op.mask, operands.mask, op.keys),
            y: Dense::new(op.y, operands.y, op.value_size, turn),
            sinks: optional(op.sinks, operands.sinks, 1),
            lengths: [
                optional(op.query_lengths, operands.query_lengths, 1),
                optional(op.key_lengths, operands.key_lengths, 1),
            ],
        }
    }

    /// How many queries and keys an entry has.
    pub fn lengths(&self, entry: usize) -> [usize; 2] {
        let most = [self.op.queries, self.op.keys];
        let read = |lengths: &Dense| lengths.grid.index(lengths.row([entry, 0, 0])).unwrap_or(0);
        [0, 1].map(|axis| self.lengths[axis].as_ref().map_or(most[axis], read).min(most[axis]))
    }

    pub fn sink(&self, head: usize) -> Option<f32> {
        let mut score = [0.0];
        self.sinks.as_ref()?.read([0, head, 0], 0, &mut score);
        Some(score[0])
    }
}

/// Rows of any element type, named by their entry, head and query.
pub struct Dense<'a> {
    grid: Grid<'a>,
    rows: Rows,
}

impl<'a> Dense<'a> {
    fn new(rows: Rows, storage: &'a Storage, columns: usize, turn: &'a Turn) -> Dense<'a> {
        let (dtype, column_stride) = (rows.dtype(), rows.step / rows.dtype().size());
        let view = View2 { dtype, rows: 1, columns, row_stride: 0, column_stride, offset: 0 };
        Dense { grid: storage.get::<Buffer>().grid(view, turn), rows }
    }

    fn row(&self, [entry, head, query]: [usize; 3]) -> usize {
        self.rows.byte(entry, head, query) / self.rows.dtype().size()
    }

    pub fn read(&self, place: [usize; 3], first_column: usize, values: &mut [f32]) {
        self.grid.read(self.row(place), first_column, values);
    }

    /// # Safety
    /// No other thread may read or write this row meanwhile.
    pub unsafe fn write(&self, place: [usize; 3], values: &[f32]) {
        // SAFETY: the caller's promise.
        unsafe { self.grid.write(self.row(place), 0, values) }
    }
}

/// Keys or values. A slot is named by its entry, KV head and key.
pub struct Cache<'a> {
    bytes: &'a [u8],
    rows: Rows,
    block_bytes: usize,
    /// A row that decodes as zeros.
    blank: Vec<u8>,
    pub decoder: Box<dyn Decoder>,
}

impl Cache<'_> {
    /// A tile's rows. Those that nobody sees are blank, since they may hold NaN or lie past the cache's end.
    pub fn rows(&self, [entry, head, first_key]: [usize; 3], seen: Keys) -> [&[u8]; TILE] {
        let (first, mut rows) = (self.rows.byte(entry, head, first_key), [&self.blank[..]; TILE]);
        for (key, row) in rows.iter_mut().enumerate().filter(|&(key, _)| seen == Keys::MAX || seen >> key & 1 == 1) {
            *row = &self.bytes[first + key * self.rows.strides[2]..][..self.blank.len()];
        }
        rows
    }

    /// The rows from a slot on, which need not exist.
    pub fn ahead(&self, [entry, head, key]: [usize; 3]) -> Ahead {
        let first = self.bytes.as_ptr().wrapping_add(self.rows.byte(entry, head, 0));
        Ahead { first, row_stride: self.rows.strides[2], block_bytes: self.block_bytes }.skip(key)
    }
}
