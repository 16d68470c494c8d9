//! Single values of any type in a buffer, and the 16-byte cells that matrices load from.

use crate::compile::slice;
use crate::ptx::U32x4;
use crate::target::{Target, narrow, widen};
use cubecl::prelude::*;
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
        let bits = narrow(value, comptime![self.dtype], target);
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
