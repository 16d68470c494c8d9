//! Copies matrices of bytes, at any strides, into contiguous rows that are padded with zeros.

use super::operands::{Operands, Output, Place};
use super::share::{Deal, PLANE, Pattern};
use super::{BUFFERS, Kernel};
use crate::arguments::{List, arguments};
use crate::target::memory::{Count, load_word_if, store_if, take_turn};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_ops::View;
use kukri_ops::layer::INPUTS;

pub const THREADS: u32 = 256;
/// What a thread writes. The padded rows hold whole pieces.
pub const PIECE_BYTES: usize = 16;

arguments! {
    /// Of the source.
    pub struct Arguments {
        pub rows: u32,
        pub columns: u32,
    }
}

/// A launch and its buffers. Both views have five axes, whose strides count bytes, and `to` has no gaps in a row.
///
/// The source is read in aligned words, so its buffer holds whole ones.
pub fn pad_bytes(from: &View, to: &View, [source, target]: [u64; 2]) -> (Launch, [u64; BUFFERS]) {
    // A plane takes the same piece of neighbouring rows, so that its loads coalesce where it transposes.
    let place = |view: &View| {
        let [stride_3, stride_2, stride_1, column_stride, stride_0] =
            std::array::from_fn(|axis| Count::from(view.strides()[axis]));
        Place { offset: view.offset().into(), stride_0, stride_1, stride_2, stride_3, column_stride }
    };
    let [outer, middle, inner, rows, columns] = std::array::from_fn(|axis| to.shape()[axis]);
    let pattern = Pattern::single(PLANE);
    let deal = Deal::new([columns / PIECE_BYTES, inner, middle, outer], rows, pattern);
    let frame = (List([place(from); INPUTS]), (place(to), deal));
    let arguments = Arguments { rows: from.shape()[3] as u32, columns: from.shape()[4] as u32 };
    let launch =
        Launch::new(crate::Kernel::Layer(Kernel::Bytes), deal.blocks(pattern, THREADS), 0, &(frame, arguments));
    (launch, std::array::from_fn(|slot| if slot + 1 < BUFFERS { source } else { target }))
}

#[cube]
pub fn bytes(operands: &Operands, y: &mut Output, arguments: &Arguments, #[comptime] target: Target) {
    let pattern = comptime![Pattern::single(PLANE)];
    let own = operands.deal.own(pattern, THREADS, target);
    let share = own.moved(own.at_0 * comptime![PIECE_BYTES as u32], own.first, own.left, pattern);
    let x = &operands.inputs[0usize];
    let from = x.row(&share) + share.first * x.place.column_stride.get(target);
    let to = y.place.row(&share) + share.first * y.place.column_stride.get(target);
    let has_row = share.has(0usize) && share.column(0usize) < arguments.rows;
    take_turn(target);

    let mut words = Sequence::<u32>::new();
    #[unroll]
    for word in 0..comptime![PIECE_BYTES as u32 / 4] {
        let mut packed = 0u32;
        #[unroll]
        for byte in 0..4u32 {
            let column = comptime![4 * word + byte];
            let at = from + comptime![column as usize] * x.place.stride_0.get(target);
            let exists = has_row && share.at_0 + column < arguments.columns;
            let around = load_word_if(exists, &x.words, at / 4 * 4, target);
            packed |= select(exists, (around >> (at as u32 % 4 * 8)) & 0xff, 0u32) << comptime![8 * byte];
        }
        words.push(packed);
    }
    store_if(share.has(0usize), &mut y.halves, to, &words, comptime![PIECE_BYTES as u32], target);
}
