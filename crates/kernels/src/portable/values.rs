//! Single values of any type in a buffer, and the 16-byte cells that matrices load from.

use crate::compile::slice;
use crate::ptx::{F32x4, U32x2, U32x4};
use crate::target::{Target, narrow, widen};
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;
use kukri_formats::DType;

pub const CELL_BYTES: u32 = 16;

/// `index` counts values.
#[cube]
pub fn read(words: &[u32], index: u32, #[comptime] dtype: DType, #[comptime] target: Target) -> f32 {
    if comptime![dtype == DType::F32] {
        f32::reinterpret(words[index as usize])
    } else {
        widen(words[(index / 2) as usize] >> (index % 2 * 16), dtype, target)
    }
}

/// One buffer under two names, of which only that of its own size is used.
#[derive(CubeType)]
pub struct Sink {
    words: Box<[u32]>,
    halves: Box<[u16]>,
    #[cube(comptime)]
    dtype: DType,
}

impl Sink {
    pub fn declare(builder: &mut KernelBuilder, dtype: DType) -> SinkExpand {
        let buffer = if dtype == DType::F32 { slice::<u32>(builder).expand } else { slice::<u16>(builder).expand };
        SinkExpand { words: buffer.into(), halves: buffer.into(), dtype }
    }
}

#[cube]
impl Sink {
    pub fn write(&mut self, index: u32, value: f32, #[comptime] target: Target) {
        self.write_bits(index, narrow(value, comptime![self.dtype], target));
    }

    pub fn bits(&self, index: u32) -> u32 {
        if comptime![self.dtype == DType::F32] {
            self.words[index as usize]
        } else {
            u32::cast_from(self.halves[index as usize])
        }
    }

    pub fn write_bits(&mut self, index: u32, bits: u32) {
        if comptime![self.dtype == DType::F32] {
            self.words[index as usize] = bits;
        } else {
            self.halves[index as usize] = u16::cast_from(bits);
        }
    }
}

/// A cell is four words, which a driver moves at once, or eight halves where [`super::Matrices::are_typed`].
#[cube]
pub fn cell<C: Scalar, N: Size>(words: U32x4) -> Vector<C, N> {
    Vector::<C, N>::reinterpret(words)
}

/// The stride that a matrix is loaded with, for rows that lie `cells` apart.
#[cube]
pub fn matrix_stride<N: Size>(#[comptime] cells: u32) -> u32 {
    let scalars = N::value();
    comptime![cells * scalars as u32].runtime()
}

/// Eight floats as a cell of f16.
#[cube]
pub fn halves_of(low: F32x4, high: F32x4) -> U32x4 {
    let low = U32x2::reinterpret(Vector::<f16, Const<4>>::cast_from(low));
    let high = U32x2::reinterpret(Vector::<f16, Const<4>>::cast_from(high));
    four::<u32>(low.extract(0usize), low.extract(1usize), high.extract(0usize), high.extract(1usize))
}

#[cube]
pub fn four<T: Scalar>(a: T, b: T, c: T, d: T) -> Vector<T, Const<4>> {
    let mut vector = Vector::<T, Const<4>>::new(a);
    vector.insert(1usize, b);
    vector.insert(2usize, c);
    vector.insert(3usize, d);
    vector
}

/// From its `first` cell on, with rows or else columns that lie a `pitch` of cells apart.
#[cube]
pub fn load_matrix<C: Scalar, N: Size>(
    cells: &[Vector<C, N>],
    first: u32,
    #[comptime] pitch: u32,
    #[comptime] ident: MatrixIdent,
    #[comptime] by_rows: bool,
    #[comptime] side: u32,
) -> Matrix<f16> {
    let (first, side) = (first as usize, comptime![side as usize]);
    let layout = comptime![if by_rows { MatrixLayout::RowMajor } else { MatrixLayout::ColMajor }];
    // SAFETY: it is loaded at once.
    let mut matrix = unsafe { Matrix::<f16>::uninitialized(ident, side, side, side, layout) };
    cmma::load(&mut matrix, cells.slice(first, first + comptime![side * pitch as usize]), matrix_stride::<N>(pitch));
    matrix
}

#[cube]
pub fn zero_matrix(#[comptime] side: u32) -> Matrix<f32> {
    let side = comptime![side as usize];
    Matrix::<f32>::from_value(MatrixIdent::Accumulator, side, side, side, MatrixLayout::Undefined, 0f32)
}
