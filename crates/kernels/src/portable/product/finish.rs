//! Adds the slices' sums in a fixed order, and writes them after the epilogue.

use super::kernel::Work;
use super::plan::Tile;
use super::stage::{RESIDUAL, SCALE, Y};
use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::functions::activate;
use crate::linear::gain::power_of_two;
use crate::packed::STRIP;
use crate::portable::values::{Sink, read};
use crate::ptx::U32x4;
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::{Activation, LinearOp, View2};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    bias: Option<DType>,
    activation: Option<Activation>,
    residual: Option<DType>,
    y: DType,
}

impl Epilogue {
    pub(super) fn of(op: &LinearOp) -> Epilogue {
        let [bias, residual] = [op.bias, op.residual].map(|view| Some(view?.dtype));
        Epilogue { bias, activation: op.options.activation, residual, y: op.y.dtype }
    }
}

arguments! {
    /// A [`View2`], in values.
    pub struct Strides {
        pub first: u32,
        pub row: u32,
        pub column: u32,
    }
}

pub(super) type Views = (Strides, (Strides, Strides));

/// From the weight's `first_row` on. A bias has a row for each expert, or one for all.
pub(super) fn views(op: &LinearOp, first_row: usize) -> Views {
    let strides = |view: Option<View2>| {
        view.map_or(Strides::default(), |View2 { offset, row_stride, column_stride, .. }| Strides {
            first: (offset + first_row * column_stride) as u32,
            row: row_stride as u32,
            column: column_stride as u32,
        })
    };
    let bias = strides(op.bias);
    (Strides { row: op.ids_offset.map_or(0, |_| bias.row), ..bias }, (strides(op.residual), strides(Some(op.y))))
}

#[derive(CubeType)]
pub(super) struct Output {
    bias: Box<[u32]>,
    residual: Box<[u32]>,
    y: Sink,
    bias_at: Strides,
    residual_at: Strides,
    y_at: Strides,
}

impl Output {
    pub fn declare(b: &mut KernelBuilder, epilogue: Epilogue) -> OutputExpand {
        let [bias, residual] = [(); 2].map(|()| slice::<u32>(b).expand.into());
        let (y, (bias_at, (residual_at, y_at))) = (Sink::declare(b, epilogue.y), Views::declare(b));
        OutputExpand { bias, residual, y, bias_at, residual_at, y_at }
    }
}

/// For the piece from `first_token` on, whose sums are 2 to the `exponent` too large. It starts with a barrier.
#[cube]
pub(super) fn finish(
    sums: &Shared<[f32]>,
    records: &[U32x4],
    output: &mut Output,
    exponent: i32,
    first_token: u32,
    work: &Work,
) {
    let (tile, rows, epilogue, target) = comptime![(work.tile, work.tile.rows(), work.part.epilogue, work.target)];
    sync_cube();
    let count = min(work.slots - first_token, comptime![tile.piece()]) * rows;
    let (threads, turns) = comptime![(tile.threads(), turns(tile))];
    for first in range_stepped(UNIT_POS, count, comptime![turns * threads]) {
        // A store would hold back the loads after it, so some results are made before any is written.
        let (mut values, mut places) = (Sequence::<f32>::new(), Sequence::<u32>::new());
        #[unroll]
        for turn in 0..turns {
            let index = min(first + comptime![turn * threads], count - 1);
            let (slot, row) = (work.first_slot + first_token + index / rows, work.first_row + index % rows);
            let row = min(row, work.rows - 1);
            // A strip's even rows come first.
            let at = (index / STRIP * STRIP + index % 2 * 8 + index % STRIP / 2) as usize;
            let mut value = sums[at];
            #[unroll]
            for slice in 1..comptime![tile.slices] {
                value += sums[at + comptime![(slice * tile.piece() * rows) as usize]];
            }
            let record = if comptime![tile.is_inline()] {
                U32x4::new(comptime![1f32.to_bits()].runtime())
            } else {
                records[slot as usize]
            };
            value = value * power_of_two(-exponent) * f32::reinterpret(record.extract(SCALE));
            if comptime![epilogue.bias.is_some()] {
                let at = output.bias_at.first + work.matrix * output.bias_at.row + row * output.bias_at.column;
                value += read(&output.bias, at, comptime![epilogue.bias.unwrap()], target);
            }
            if comptime![epilogue.activation.is_some()] {
                value = activate(value, comptime![epilogue.activation.unwrap()], target);
            }
            if comptime![epilogue.residual.is_some()] {
                let at = place(&output.residual_at, record.extract(RESIDUAL), slot, row, work);
                value += read(&output.residual, at, comptime![epilogue.residual.unwrap()], target);
            }
            values.push(select(work.chunks == 0, 0f32, value));
            places.push(place(&output.y_at, record.extract(Y), slot, row, work));
        }
        #[unroll]
        for turn in 0..values.len() {
            let index = first + comptime![turn as u32 * threads];
            if index < count && work.first_row + index % rows < work.rows {
                output.y.write(places[turn], values[turn], target);
            }
        }
    }
}

/// The results that a thread makes at once.
fn turns(tile: Tile) -> u32 {
    tile.side().map_or(1, |side| (side * tile.rows() / tile.threads()).clamp(1, 8))
}

#[cube]
fn place(strides: &Strides, recorded: u32, slot: u32, row: u32, work: &Work) -> u32 {
    let token = if comptime![work.is_listed] { recorded } else { slot * strides.row };
    strides.first + token + row * strides.column
}
