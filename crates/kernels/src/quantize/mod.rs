//! Quantizes rows of floats into raw blocks, as a KV cache needs. The kernel is portable.
//!
//! One thread encodes one block in its registers, so nothing is reduced across threads. Stores are as wide as the
//! rows' alignment allows, and never reach outside one; a portable backend needs 8- and 16-bit storage for them.

pub(crate) mod encode;
mod exchange;
pub(crate) mod levels;

use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::divisor::Divisor;
use crate::layer::operands::{Ahead, EARLY_BYTES};
use crate::target::memory::{Count, load_word_if, prefetch_if, take_turn};
use crate::target::{block_index, widen};
use crate::{Launch, Shape, Target};
use cubecl::prelude::*;
use encode::{BLOCK, encode_block};
use exchange::Exchange;
use kukri_formats::{DType, Format};
use kukri_ops::QuantizeOp;
use levels::{Levels, has_levels};

const THREADS: u32 = 128;
/// Of the widest load.
const WIDE_BYTES: usize = 16;
/// What one prefetch brings from DRAM.
const FETCHED_BYTES: usize = 64;
/// Halves leave too few bytes under way while blocks encode, so those ask for the row that lies this far on.
const AHEAD_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// One of [`QuantizeOp::FORMATS`].
    pub format: Format,
    pub from: DType,
    /// Rows of `x` are contiguous and start on multiples of 16 bytes.
    pub wide_loads: bool,
    /// 1, 2 or, if it `shares`, 8. Rows of blocks start on multiples of it, and are whole multiples long.
    pub store_bytes: usize,
    /// Whether it uses shared memory, to coalesce its loads and stores and to look up levels. CubeCL's SPIR-V for that
    /// is valid only where a driver has `VK_KHR_workgroup_memory_explicit_layout`.
    pub shares: bool,
    /// Whether ids choose the rows of blocks.
    pub scatters: bool,
}

arguments! {
    /// Where an operand's rows lie in its buffer, counted in its loads or stores.
    pub struct Rows {
        pub offset: Count,
        pub outer_stride: Count,
        pub inner_stride: Count,
        pub row_stride: Count,
    }
}

arguments! {
    pub struct Arguments {
        pub x: Rows,
        pub load_stride: Count,
        pub out: Rows,
        /// In bytes.
        pub ids: Rows,
        /// In each matrix of blocks.
        pub out_rows: u32,
        pub blocks: u32,
        pub row_blocks: Divisor,
        pub rows: Divisor,
        pub inner: Divisor,
        pub ahead: Ahead,
    }
}

/// Buffers: that of `x`, that of the blocks, and that of the ids if there are any. `x` has at least one row.
///
/// Only the alignment of the first two `addresses` matters. For `shares`, see [`Kernel::shares`]. A thread block takes 4,096
/// values, so a portable backend, which has at most 65,535 of them, takes nearly 2²⁸.
pub fn launch(op: &QuantizeOp, addresses: [u64; 2], shares: bool) -> Launch {
    let (from, lens) = (op.x.dtype(), op.lens());
    let (&column_stride, leading) = op.x.strides().split_last().expect("x has the blocks' axes");
    // In bytes. The stride of an axis with one place means nothing, and must not count against alignment.
    let steps = |lens: [usize; 3], offset: usize, strides: &[usize], size: usize| {
        let stride = |axis: usize| if lens[axis] > 1 { strides[axis + strides.len() - 3] } else { 0 };
        let [outer, inner, row] = std::array::from_fn(stride);
        [offset, outer, inner, row].map(|step| step * size)
    };
    let x = steps(lens, op.x.offset(), leading, from.size());
    let ids = op.ids.as_ref().map(|ids| steps(lens, ids.offset(), ids.strides(), size_of::<i32>()));
    let out = steps(op.blocks.lens(), op.blocks.raw_offset().expect("the blocks are raw"), &op.blocks.strides(), 1);
    let is_aligned = |address: u64, steps: [usize; 4], bytes: usize| {
        steps.into_iter().chain([address as usize]).all(|step| step.is_multiple_of(bytes))
    };
    let row_blocks = op.blocks.columns() / BLOCK;
    let suits = |bytes: usize| {
        is_aligned(addresses[1], out, bytes) && (bytes <= 2 || shares && row_blocks.is_multiple_of(bytes / 2))
    };
    let kernel = Kernel {
        format: op.blocks.format(),
        from,
        wide_loads: column_stride == 1 && is_aligned(addresses[0], x, WIDE_BYTES),
        store_bytes: [8, 2].into_iter().find(|&bytes| suits(bytes)).unwrap_or(1),
        shares,
        scatters: ids.is_some(),
    };
    let blocks = lens.iter().product::<usize>() * row_blocks;
    let arguments = Arguments {
        x: Rows::new(x, kernel.load_bytes()),
        load_stride: column_stride.into(),
        out: Rows::new(out, kernel.store_bytes),
        ids: Rows::new(ids.unwrap_or_default(), 1),
        out_rows: op.blocks.rows() as u32,
        blocks: blocks as u32,
        row_blocks: Divisor::new(row_blocks),
        rows: Divisor::new(lens[2]),
        inner: Divisor::new(lens[1]),
        ahead: Ahead::new(
            lens[2],
            op.blocks.columns() * from.size(),
            EARLY_BYTES,
            if from == DType::F32 { 0 } else { AHEAD_BYTES },
        ),
    };
    let cubes = blocks.div_ceil(THREADS as usize) as u32;
    Launch::new(crate::Kernel::Quantize(kernel), cubes, kernel.shared_bytes(), &arguments)
}

impl Kernel {
    pub(crate) fn shape(self) -> Shape {
        // A search holds each value twice, and narrow loads need many addresses at once.
        let resident = if has_levels(self.format) || !self.wide_loads { 5 } else { 7 };
        Shape { buffers: 2 + usize::from(self.scatters), ..Shape::new("kukri_quantize", THREADS, resident) }
    }

    pub(crate) fn define(self, builder: &mut KernelBuilder, target: Target) {
        match self.load_bytes() {
            WIDE_BYTES => self.define_loading::<u32, 4>(builder, target),
            4 => self.define_loading::<u32, 1>(builder, target),
            _ => self.define_loading::<u16, 1>(builder, target),
        }
    }

    fn define_loading<In: Int, const N: usize>(self, builder: &mut KernelBuilder, target: Target) {
        match self.store_bytes {
            8 => self.define_with::<In, N, u16, 4>(builder, target),
            2 => self.define_with::<In, N, u16, 1>(builder, target),
            _ => self.define_with::<In, N, u8, 1>(builder, target),
        }
    }

    fn define_with<In: Int, const N: usize, Out: Int, const M: usize>(self, b: &mut KernelBuilder, target: Target) {
        let (x, mut out) = (slice(b), slice(b));
        // Without ids, any slice will do in their place, since it is never read.
        let ids = if self.scatters { slice(b) } else { x.expand.into() };
        let arguments = Arguments::declare(b);
        quantize::expand::<In, Const<N>, Out, Const<M>>(&b.scope, &x, &mut out, &ids, &arguments, self, target);
    }

    fn load_bytes(self) -> usize {
        if self.wide_loads { WIDE_BYTES } else { self.from.size() }
    }

    /// A block of halves is only two sectors, which its own thread loads faster.
    fn exchanges_loads(self) -> bool {
        self.shares && (self.from == DType::F32 || !self.wide_loads)
    }

    /// What an encoded block is cut into, and a store holds one or more of.
    fn part_bytes(self) -> usize {
        self.store_bytes.min(2)
    }

    /// The parts in a store, and so the blocks that fill whole stores.
    fn group(self) -> u32 {
        (self.store_bytes / self.part_bytes()) as u32
    }

    /// For one block.
    fn loads(self) -> u32 {
        (BLOCK * self.from.size() / self.load_bytes()) as u32
    }

    /// For one group, and so the parts of one block.
    fn stores(self) -> u32 {
        self.format.description().block_bytes / self.part_bytes() as u32
    }

    fn shared_bytes(self) -> u32 {
        if self.shares { exchange::shared_bytes(self) + levels::shared_bytes(self.format) } else { 0 }
    }
}

impl Rows {
    fn new(bytes: [usize; 4], unit: usize) -> Rows {
        let [offset, outer_stride, inner_stride, row_stride] = bytes.map(|bytes| Count::from(bytes / unit));
        Rows { offset, outer_stride, inner_stride, row_stride }
    }
}

#[cube]
impl Rows {
    fn start(&self, outer: u32, inner: u32, row: u32, #[comptime] target: Target) -> usize {
        self.offset.get(target)
            + outer as usize * self.outer_stride.get(target)
            + inner as usize * self.inner_stride.get(target)
            + row as usize * self.row_stride.get(target)
    }
}

#[cube]
fn quantize<In: Int, N: Size, Out: Int, M: Size>(
    x: &[Vector<In, N>],
    out: &mut [Vector<Out, M>],
    ids: &[u32],
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let mut exchange = Exchange::<N, Out>::new(kernel);
    let levels = Levels::new(comptime![kernel.shares && has_levels(kernel.format)]);
    let load_stride = if comptime![kernel.wide_loads] { 1usize.runtime() } else { arguments.load_stride.get(target) };

    let first = block_index(target) * THREADS;
    // Each thread finds its own block. Those past the end repeat the last.
    let present = min(arguments.blocks - first, THREADS);
    let block = first + min(UNIT_POS, present - 1);
    let all_rows = arguments.row_blocks.quotient(block);
    let matrix = arguments.rows.quotient(all_rows);
    let outer = arguments.inner.quotient(matrix);
    let column = (block - all_rows * arguments.row_blocks.value) as usize;
    let (row, inner) = (all_rows - matrix * arguments.rows.value, matrix - outer * arguments.inner.value);
    let x_start =
        arguments.x.start(outer, inner, row, target) + column * comptime![kernel.loads() as usize] * load_stride;
    if comptime![kernel.wide_loads] {
        let ahead = arguments.ahead.distance as usize * arguments.x.row_stride.get(target) * WIDE_BYTES;
        #[unroll]
        for part in 0..comptime![BLOCK * kernel.from.size() / FETCHED_BYTES] {
            let byte = x_start * WIDE_BYTES + part * FETCHED_BYTES;
            prefetch_if::<Vector<In, N>>(row < arguments.ahead.early, x, byte, target);
            prefetch_if::<Vector<In, N>>(row < arguments.ahead.leading, x, byte + ahead, target);
        }
    }
    take_turn(target);
    let mut out_row = row;
    if comptime![kernel.scatters] {
        out_row = load_word_if(true, ids, arguments.ids.start(outer, inner, row, target), target);
    }

    let mut values = Sequence::<f32>::new();
    if comptime![kernel.exchanges_loads()] {
        let loaded = exchange.load::<In>(x, x_start, load_stride, kernel);
        #[unroll]
        for load in 0..loaded.len() {
            unpack::<N>(&mut values, loaded[load], kernel, target);
        }
    } else {
        #[unroll]
        for load in 0..comptime![kernel.loads() as usize] {
            unpack::<N>(&mut values, Vector::cast_from(x[x_start + load * load_stride]), kernel, target);
        }
        if comptime![kernel.shares && has_levels(kernel.format)] {
            sync_cube();
        }
    }

    let words = encode_block(&values, &levels, comptime![kernel.format], target);

    let (group, stores) = (column / comptime![kernel.group() as usize], comptime![kernel.stores() as usize]);
    let out_start = arguments.out.start(outer, inner, out_row, target) + group * stores;
    let has_place = out_row < arguments.out_rows;
    if comptime![kernel.shares] {
        exchange.store::<M>(out, out_start, has_place, &words, present, kernel);
    } else if UNIT_POS < present && has_place {
        #[unroll]
        for index in 0..stores {
            out[out_start + index] = Vector::new(part::<Out>(&words, index, kernel));
        }
    }
}

#[cube]
fn part<Out: Int>(words: &Array<u32>, #[comptime] index: usize, #[comptime] kernel: Kernel) -> Out {
    let bit = comptime![8 * index * kernel.part_bytes()];
    Out::cast_from(words[comptime![bit / 32]] >> comptime![bit as u32 % 32])
}

/// Appends the values of one load.
#[cube]
fn unpack<N: Size>(
    values: &mut Sequence<f32>,
    load: Vector<u32, N>,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    #[unroll]
    for index in 0..comptime![BLOCK / kernel.loads() as usize] {
        let bit = comptime![8 * index * kernel.from.size()];
        let word = load.extract(comptime![bit / 32]);
        values.push(widen(word >> comptime![bit as u32 % 32], comptime![kernel.from], target));
    }
}
