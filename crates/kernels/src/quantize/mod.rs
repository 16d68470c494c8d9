//! Quantizes rows of floats into raw blocks, as a KV cache needs. The kernel is portable.
//!
//! One thread encodes one block in its registers, so nothing is reduced across threads. Stores are one or two bytes
//! wide and never reach outside a row; a portable backend needs 8- and 16-bit storage for them.

mod encode;
mod exchange;
mod levels;

use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::ptx::wait_for_previous_kernel;
use crate::target::widen;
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    /// One of [`QuantizeOp::FORMATS`].
    pub format: Format,
    pub from: DType,
    /// Rows of `x` are contiguous and start on multiples of 16 bytes.
    pub wide_loads: bool,
    /// Rows of blocks start on even addresses.
    pub wide_stores: bool,
    /// Whether it uses shared memory, to coalesce its loads and stores and to look up levels. CubeCL's SPIR-V for that
    /// is valid only where a driver has `VK_KHR_workgroup_memory_explicit_layout`.
    pub shares: bool,
}

arguments! {
    /// In halves, since portable kernels have no 64-bit integers.
    pub struct Count {
        pub low: u32,
        pub high: u32,
    }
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
        pub blocks: Count,
        pub row_blocks: u32,
        pub rows: u32,
        pub inner: u32,
    }
}

/// Buffers: that of `x`, then that of the blocks, of which there is at least one.
///
/// Only the alignment of their `addresses` matters. For `shares`, see [`Kernel::shares`]. A thread block takes 4,096
/// values, so a portable backend, which has at most 65,535 of them, takes nearly 2²⁸.
pub fn launch(op: &QuantizeOp, addresses: [u64; 2], shares: bool) -> Launch {
    let (from, lens) = (op.x.dtype(), op.blocks.lens());
    let (&column_stride, leading) = op.x.strides().split_last().expect("x has the blocks' shape");
    let mut x_strides = [0; 3];
    x_strides[3 - leading.len()..].copy_from_slice(leading);
    // In bytes. The stride of an axis with one place means nothing, and must not count against alignment.
    let steps = |offset: usize, strides: [usize; 3], size: usize| {
        let [outer, inner, row] = std::array::from_fn(|axis| if lens[axis] > 1 { strides[axis] } else { 0 });
        [offset, outer, inner, row].map(|step| step * size)
    };
    let x = steps(op.x.offset(), x_strides, from.size());
    let out = steps(op.blocks.raw_offset().expect("the blocks are raw"), op.blocks.strides(), 1);
    let is_aligned = |address: u64, steps: [usize; 4], bytes: usize| {
        steps.into_iter().chain([address as usize]).all(|step| step.is_multiple_of(bytes))
    };
    let kernel = Kernel {
        format: op.blocks.format(),
        from,
        wide_loads: column_stride == 1 && is_aligned(addresses[0], x, WIDE_BYTES),
        wide_stores: is_aligned(addresses[1], out, 2),
        shares,
    };
    let row_blocks = op.blocks.columns() / BLOCK;
    let blocks = op.blocks.row_count() * row_blocks;
    let arguments = Arguments {
        x: Rows::new(x, kernel.load_bytes()),
        load_stride: column_stride.into(),
        out: Rows::new(out, kernel.store_bytes()),
        blocks: blocks.into(),
        row_blocks: row_blocks as u32,
        rows: lens[2] as u32,
        inner: lens[1] as u32,
    };
    let cubes = blocks.div_ceil(THREADS as usize) as u32;
    Launch::new(crate::Kernel::Quantize(kernel), cubes, kernel.shared_bytes(), &arguments)
}

impl Kernel {
    pub(crate) fn shape(self) -> Shape {
        // A search holds each value twice, and narrow loads need many addresses at once.
        let resident = if has_levels(self.format) || !self.wide_loads { 5 } else { 7 };
        Shape { buffers: 2, ..Shape::new("kukri_quantize", THREADS, resident) }
    }

    pub(crate) fn define(self, builder: &mut KernelBuilder, target: Target) {
        let define = match (self.load_bytes(), self.store_bytes()) {
            (WIDE_BYTES, 2) => Kernel::define_with::<u32, 4, u16>,
            (WIDE_BYTES, _) => Kernel::define_with::<u32, 4, u8>,
            (4, 2) => Kernel::define_with::<u32, 1, u16>,
            (4, _) => Kernel::define_with::<u32, 1, u8>,
            (_, 2) => Kernel::define_with::<u16, 1, u16>,
            (_, _) => Kernel::define_with::<u16, 1, u8>,
        };
        define(self, builder, target);
    }

    fn define_with<In: Int, const N: usize, Out: Int>(self, b: &mut KernelBuilder, target: Target) {
        let (x, mut out, arguments) = (slice(b), slice(b), Arguments::declare(b));
        quantize::expand::<In, Const<N>, Out>(&b.scope, &x, &mut out, &arguments, self, target);
    }

    fn load_bytes(self) -> usize {
        if self.wide_loads { WIDE_BYTES } else { self.from.size() }
    }

    fn store_bytes(self) -> usize {
        if self.wide_stores { 2 } else { 1 }
    }

    /// For one block.
    fn loads(self) -> u32 {
        (BLOCK * self.from.size() / self.load_bytes()) as u32
    }

    /// For one block.
    fn stores(self) -> u32 {
        self.format.description().block_bytes / self.store_bytes() as u32
    }

    fn shared_bytes(self) -> u32 {
        if self.shares { exchange::shared_bytes(self) + levels::shared_bytes(self.format) } else { 0 }
    }
}

impl From<usize> for Count {
    fn from(count: usize) -> Count {
        Count { low: count as u32, high: (count as u64 >> 32) as u32 }
    }
}

impl Rows {
    fn new(bytes: [usize; 4], unit: usize) -> Rows {
        let [offset, outer_stride, inner_stride, row_stride] = bytes.map(|bytes| Count::from(bytes / unit));
        Rows { offset, outer_stride, inner_stride, row_stride }
    }
}

#[cube]
impl Count {
    fn get(&self, #[comptime] target: Target) -> usize {
        if comptime![target == Target::Cuda] {
            ((u64::cast_from(self.high) << 32) | u64::cast_from(self.low)) as usize
        } else {
            self.low as usize
        }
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
fn quantize<In: Int, N: Size, Out: Int>(
    x: &[Vector<In, N>],
    out: &mut [Out],
    arguments: &Arguments,
    #[comptime] kernel: Kernel,
    #[comptime] target: Target,
) {
    let mut exchange = Exchange::<N, Out>::new(kernel);
    let levels = Levels::new(comptime![kernel.shares && has_levels(kernel.format)]);
    let (blocks, row_blocks) = (arguments.blocks.get(target), arguments.row_blocks as usize);
    let load_stride = if comptime![kernel.wide_loads] { 1usize.runtime() } else { arguments.load_stride.get(target) };

    let first = CUBE_POS_X as usize * THREADS as usize;
    // Each thread finds its own block. Those past the end repeat the last.
    let present = min(blocks - first, THREADS as usize) as u32;
    let block = first + min(UNIT_POS, present - 1) as usize;
    let (all_rows, column) = (block / row_blocks, block % row_blocks);
    let (matrix, row) = ((all_rows / arguments.rows as usize) as u32, (all_rows % arguments.rows as usize) as u32);
    let (outer, inner) = (matrix / arguments.inner, matrix % arguments.inner);
    let x_start =
        arguments.x.start(outer, inner, row, target) + column * comptime![kernel.loads() as usize] * load_stride;
    let out_start = arguments.out.start(outer, inner, row, target) + column * comptime![kernel.stores() as usize];
    if comptime![target == Target::Cuda] {
        wait_for_previous_kernel();
    }

    let mut values = Sequence::<f32>::new();
    if comptime![kernel.shares] {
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
    }

    let words = encode_block(&values, &levels, comptime![kernel.format], target);

    if comptime![kernel.shares] {
        exchange.store(out, out_start, &words, present, kernel);
    } else if UNIT_POS < present {
        put::<Out>(out, out_start, &words, kernel);
    }
}

/// Writes a block's words from `start` on.
#[cube]
fn put<Out: Int>(out: &mut [Out], start: usize, words: &Array<u32>, #[comptime] kernel: Kernel) {
    #[unroll]
    for store in 0..comptime![kernel.stores() as usize] {
        let bit = comptime![8 * store * kernel.store_bytes()];
        out[start + store] = Out::cast_from(words[comptime![bit / 32]] >> comptime![bit as u32 % 32]);
    }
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
