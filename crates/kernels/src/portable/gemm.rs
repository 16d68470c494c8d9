//! Dense products of any strides, in f32 or in wrapping integers. A thread has four rows of four outputs.

use super::values::{Sink, read};
use crate::arguments::{Argument, arguments};
use crate::compile::slice;
use crate::divisor::Divisor;
use crate::functions::activate;
use crate::ptx::{F32x4, U32x4};
use crate::target::{block_index, widen};
use crate::{Launch, Target};
use cubecl::prelude::*;
use kukri_formats::DType;
use kukri_ops::blas::GemmOp;
use kukri_ops::{Activation, Axis, View2};

pub(super) const THREADS: u32 = 256;
/// Along each side of a block's tile, in cells of four values.
const CELLS: u32 = 16;
const SIDE: u32 = 4 * CELLS;
/// Of K. Its terms are summed apart first, which keeps the rounding error low on long rows.
const STEP: u32 = 32;
/// From one place of K to the next in shared memory. Odd, so that their banks differ.
const PITCH: u32 = CELLS + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// None for int8.
    inputs: Option<DType>,
    bias: Option<DType>,
    activation: Option<Activation>,
    c: DType,
}

arguments! {
    /// In values. The lines of A and C are their rows, and those of B its columns.
    pub struct Strides {
        pub first: u32,
        pub outer: u32,
        pub middle: u32,
        pub inner: u32,
        pub line: u32,
        pub along: u32,
    }
}

arguments! {
    pub struct Arguments {
        pub a: Strides,
        pub b: Strides,
        pub bias: Strides,
        pub c: Strides,
        pub m: u32,
        pub n: u32,
        pub k: u32,
        pub column_tiles: Divisor,
        pub row_tiles: Divisor,
        pub inner: Divisor,
        pub middle: Divisor,
        pub alpha: f32,
        pub beta: f32,
    }
}

/// For a product with terms and outputs. Buffers: A, B, the bias and C.
pub fn launch(op: &GemmOp) -> Launch {
    let strides = |view: View2, step: fn(Axis) -> usize| {
        let [outer, middle, inner] = op.batch.map(|axis| step(axis) as u32);
        let [first, line, along] = [view.offset, view.row_stride, view.column_stride].map(|number| number as u32);
        Strides { first, outer, middle, inner, line, along }
    };
    let ([m, n, k], b) = (op.sizes(), strides(op.b, |axis| axis.weight));
    let [row_tiles, column_tiles] = [m, n].map(|side| side.div_ceil(SIDE as usize));
    let arguments = Arguments {
        a: strides(op.a, |axis| axis.x),
        b: Strides { line: b.along, along: b.line, ..b },
        bias: op.bias.map_or(Strides::default(), |bias| strides(bias, |axis| axis.residual)),
        c: strides(op.c, |axis| axis.y),
        m: m as u32,
        n: n as u32,
        k: k as u32,
        column_tiles: Divisor::new(column_tiles),
        row_tiles: Divisor::new(row_tiles),
        inner: Divisor::new(op.batch[2].len),
        middle: Divisor::new(op.batch[1].len),
        alpha: op.options.alpha,
        beta: op.options.beta,
    };
    let kernel = Gemm {
        inputs: (!op.options.int8).then_some(op.a.dtype),
        bias: op.bias.map(|bias| bias.dtype),
        activation: op.options.activation,
        c: op.c.dtype,
    };
    super::Kernel::Gemm(kernel).launch(op.products() * row_tiles * column_tiles, &arguments)
}

impl Gemm {
    pub(super) fn define(self, builder: &mut KernelBuilder, target: Target) {
        let [a, b, bias] = [(); 3].map(|()| slice::<u32>(builder));
        let (mut c, arguments) = (Sink::declare(builder, self.c), Arguments::declare(builder));
        gemm::expand(&builder.scope, &a, &b, &bias, &mut c, &arguments, self, target);
    }
}

#[cube]
impl Strides {
    /// Of one matrix of the batch.
    fn start(&self, product: u32, arguments: &Arguments) -> u32 {
        let middle = arguments.inner.quotient(product);
        let outer = arguments.middle.quotient(middle);
        let within = (product - middle * arguments.inner.value) * self.inner;
        self.first + outer * self.outer + (middle - outer * arguments.middle.value) * self.middle + within
    }
}

/// A block's lines of A or of B.
#[derive(CubeType)]
struct Panel {
    start: u32,
    line_stride: u32,
    k_stride: u32,
    lines: u32,
    cells: Shared<[U32x4]>,
}

#[cube]
impl Panel {
    fn new(strides: &Strides, product: u32, first_line: u32, all_lines: u32, arguments: &Arguments) -> Panel {
        Panel {
            start: strides.start(product, arguments) + first_line * strides.line,
            line_stride: strides.line,
            k_stride: strides.along,
            lines: all_lines - first_line,
            cells: Shared::<[U32x4]>::new_aligned_slice(comptime![(STEP * PITCH) as usize], 16usize),
        }
    }

    /// Neighbouring threads go along the shorter stride. Past `k` are zeros, and past the last line it repeats.
    fn fill(&mut self, words: &[u32], first: u32, k: u32, #[comptime] kernel: Gemm, #[comptime] target: Target) {
        let (is_along_k, low, high) = (self.k_stride < self.line_stride, UNIT_POS % CELLS, UNIT_POS / CELLS);
        #[unroll]
        for turn in 0..comptime![STEP / CELLS] {
            let place = select(is_along_k, low, high) + comptime![turn * CELLS];
            let (cell, mut values) = (select(is_along_k, high, low), U32x4::new(0u32));
            if first + place < k {
                #[unroll]
                for index in 0..4u32 {
                    let line = min(4 * cell + index, self.lines - 1);
                    let at = self.start + line * self.line_stride + (first + place) * self.k_stride;
                    values.insert(comptime![index as usize], input(words, at, comptime![kernel.inputs], target));
                }
            }
            self.cells[(place * PITCH + cell) as usize] = values;
        }
    }
}

/// The bits of an f32, or of an i32.
#[cube]
fn input(words: &[u32], at: u32, #[comptime] dtype: Option<DType>, #[comptime] target: Target) -> u32 {
    if comptime![dtype.is_some()] {
        u32::reinterpret(read(words, at, comptime![dtype.unwrap()], target))
    } else {
        (((words[(at / 4) as usize] >> (at % 4 * 8)) & 0xff) ^ 0x80) - 0x80
    }
}

/// `a · b + c` on such bits.
#[cube]
fn multiply_add(a: u32, b: U32x4, c: U32x4, #[comptime] kernel: Gemm) -> U32x4 {
    if comptime![kernel.inputs.is_some()] {
        U32x4::reinterpret(fma(F32x4::new(f32::reinterpret(a)), F32x4::reinterpret(b), F32x4::reinterpret(c)))
    } else {
        U32x4::new(a) * b + c
    }
}

#[cube]
fn zero_rows() -> Array<U32x4> {
    let mut rows = Array::<U32x4>::new(4usize);
    #[unroll]
    for row in 0..4usize {
        rows[row] = U32x4::new(0u32);
    }
    rows
}

#[cube]
fn gemm(
    a: &[u32],
    b: &[u32],
    bias: &[u32],
    c: &mut Sink,
    arguments: &Arguments,
    #[comptime] kernel: Gemm,
    #[comptime] target: Target,
) {
    let band = arguments.column_tiles.quotient(block_index(target));
    let product = arguments.row_tiles.quotient(band);
    let first_row = (band - product * arguments.row_tiles.value) * SIDE;
    let first_column = (block_index(target) - band * arguments.column_tiles.value) * SIDE;
    let mut rows = Panel::new(&arguments.a, product, first_row, arguments.m, arguments);
    let mut columns = Panel::new(&arguments.b, product, first_column, arguments.n, arguments);

    let one = comptime![if kernel.inputs.is_some() { 1f32.to_bits() } else { 1 }].runtime();
    let mut sums = zero_rows();
    for first in range_stepped(0u32, arguments.k, STEP) {
        rows.fill(a, first, arguments.k, kernel, target);
        columns.fill(b, first, arguments.k, kernel, target);
        sync_cube();
        let mut parts = zero_rows();
        for place in 0..STEP {
            let of_a = rows.cells[(place * PITCH + UNIT_POS / CELLS) as usize];
            let of_b = columns.cells[(place * PITCH + UNIT_POS % CELLS) as usize];
            #[unroll]
            for row in 0..4usize {
                parts[row] = multiply_add(of_a.extract(row), of_b, parts[row], kernel);
            }
        }
        #[unroll]
        for row in 0..4usize {
            sums[row] = multiply_add(one, parts[row], sums[row], kernel);
        }
        sync_cube();
    }

    // Through shared memory, so that neighbours write neighbouring outputs, and the epilogue is compiled once.
    let (c_start, bias_start) = (arguments.c.start(product, arguments), arguments.bias.start(product, arguments));
    let mut results = Shared::<[u32]>::new_slice(comptime![(CELLS * SIDE) as usize]);
    #[unroll]
    for turn in 0..4u32 {
        #[unroll]
        for index in 0..4usize {
            results[4 * UNIT_POS as usize + index] = sums[comptime![turn as usize]].extract(index);
        }
        sync_cube();
        for index in range_stepped(UNIT_POS, comptime![CELLS * SIDE].runtime(), THREADS) {
            let (row, column) = (first_row + index / SIDE * 4 + turn, first_column + index % SIDE);
            if row < arguments.m && column < arguments.n {
                let at = c_start + row * arguments.c.line + column * arguments.c.along;
                let bias_at = bias_start + row * arguments.bias.line + column * arguments.bias.along;
                finish(results[index as usize], c, at, bias, bias_at, arguments, kernel, target);
            }
        }
        sync_cube();
    }
}

#[cube]
#[allow(clippy::too_many_arguments)]
fn finish(
    sum: u32,
    c: &mut Sink,
    at: u32,
    bias: &[u32],
    bias_at: u32,
    arguments: &Arguments,
    #[comptime] kernel: Gemm,
    #[comptime] target: Target,
) {
    let mut old = 0u32;
    if arguments.beta != 0f32 {
        old = c.bits(at);
    }
    if comptime![kernel.inputs.is_some()] {
        let mut value = arguments.alpha * f32::reinterpret(sum);
        value += arguments.beta * widen(old, comptime![kernel.c], target);
        if comptime![kernel.bias.is_some()] {
            value += read(bias, bias_at, comptime![kernel.bias.unwrap()], target);
        }
        if comptime![kernel.activation.is_some()] {
            value = activate(value, comptime![kernel.activation.unwrap()], target);
        }
        c.write(at, value, target);
    } else {
        c.write_bits(at, sum + old);
    }
}
