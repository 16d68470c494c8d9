//! A quantized matrix in its format's own byte layout, on the host.

use crate::description::{Block, BlockMut, Factor, Float, Home, Meaning};
use crate::{Error, Format, Result};
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng};
use rayon::prelude::*;
use std::{borrow::Cow, sync::Arc};

/// N rows of K quantized weights, laid out as a file holds them.
#[derive(Clone, PartialEq, Eq)]
pub struct Matrix<'a> {
    format: Format,
    rows: usize,
    columns: usize,
    row_bytes: usize,
    bytes: Cow<'a, [u8]>,
    order: Option<Arc<[u32]>>,
}

impl Format {
    /// The bytes in a row of `columns` weights, if the format allows that many.
    pub fn row_bytes(self, columns: usize) -> Result<usize> {
        let description = self.description();
        let block = description.block_len;
        Some(columns / block as usize)
            .filter(|&blocks| blocks > 0 && columns.is_multiple_of(block as usize))
            .and_then(|blocks| blocks.checked_mul(description.block_bytes as usize))
            .and_then(|bytes| bytes.checked_add(description.row_header_bytes as usize))
            .ok_or(Error::Columns { format: self, block, columns })
    }

    /// Zeroed bytes for a matrix, and the bytes in one row.
    pub(crate) fn zeroed(self, rows: usize, columns: usize) -> Result<(Vec<u8>, usize)> {
        let row_bytes = self.row_bytes(columns)?;
        // `vec!` gets its zeros from the system for free but aborts on failure, so ask first.
        let len = rows.checked_mul(row_bytes).filter(|&len| Vec::<u8>::new().try_reserve_exact(len).is_ok());
        Ok((vec![0; len.ok_or(Error::OutOfMemory { format: self, rows, columns })?], row_bytes))
    }
}

impl<'a> Matrix<'a> {
    /// Wraps rows that are already in the format. Fails unless `bytes` has exactly their length.
    pub fn new(format: Format, rows: usize, columns: usize, bytes: impl Into<Cow<'a, [u8]>>) -> Result<Self> {
        let (bytes, row_bytes) = (bytes.into(), format.row_bytes(columns)?);
        let (expected, actual) = (rows as u128 * row_bytes as u128, bytes.len());
        if expected != actual as u128 {
            return Err(Error::Length { format, rows, columns, expected, actual });
        }
        Ok(Matrix { format, rows, columns, row_bytes, bytes, order: None })
    }

    /// The same bytes, where stored column `j` is the matrix's column `order[j]`, as in GPTQ's act-order.
    pub fn with_order(self, order: &[u32]) -> Result<Self> {
        let mut sorted = order.to_vec();
        sorted.sort_unstable();
        if !sorted.iter().map(|&column| column as usize).eq(0..self.columns) {
            return Err(Error::Order(self.columns));
        }
        Ok(Matrix { order: (sorted != order).then(|| order.into()), ..self })
    }

    /// Random codes, with scales and offsets that make weights of a trained model's size.
    pub fn random(format: Format, rows: usize, columns: usize, seed: u64) -> Result<Self> {
        const LARGEST_WEIGHT: f32 = 0.05;
        let description = format.description();
        let divisors = [(description.scale, description.magnitude().unwrap_or(1) as f32), (description.offset, 2.0)];
        let limit =
            |(factor, divisor): (Option<Factor>, f32)| factor.map(|f| (f.float, LARGEST_WEIGHT / divisor / f.reach()));
        let limits = divisors.map(limit);
        let (mut bytes, row_bytes) = format.zeroed(rows, columns)?;
        bytes.par_chunks_mut(row_bytes).enumerate().for_each(|(index, row)| {
            let mut rng = SmallRng::seed_from_u64(seed.rotate_left(32) ^ index as u64);
            if let Meaning::Float(dtype) = description.meaning {
                let weights = row.chunks_mut(dtype.size());
                return weights.for_each(|weight| dtype.write(LARGEST_WEIGHT * rng.random_range(-1.0..1.0), weight));
            }
            rng.fill_bytes(row);
            let (row_header, blocks) = row.split_at_mut(description.row_header_bytes as usize);
            for bytes in blocks.chunks_mut(description.block_bytes as usize) {
                let mut block = BlockMut { row_header, bytes };
                for (float, limit) in limits.into_iter().flatten() {
                    for weight in (0..description.block_len).step_by(float.bits.every as usize) {
                        let negative = description.offset.is_none() && rng.random();
                        float.write(
                            &mut block,
                            weight,
                            limit * rng.random_range(0.5..1.0) * if negative { -1.0 } else { 1.0 },
                        );
                    }
                }
                if let Some(zero) = description.zero {
                    zero.write(&mut block, 0, rng.random_range(0..1 << description.code.bits()));
                }
            }
        });
        Matrix::new(format, rows, columns, bytes)
    }

    /// A copy in which `change` has replaced every stored scale and offset, in the order of the bytes.
    pub fn map_floats(&self, mut change: impl FnMut(Float, f32) -> f32) -> Matrix<'static> {
        let (description, mut bytes) = (self.format.description(), self.bytes.to_vec());
        for row in bytes.chunks_mut(self.row_bytes) {
            let (row_header, blocks) = row.split_at_mut(description.row_header_bytes as usize);
            for (index, bytes) in blocks.chunks_mut(description.block_bytes as usize).enumerate() {
                let mut block = BlockMut { row_header, bytes };
                let floats = description.factors().map(|factor| factor.float);
                for float in floats.filter(|float| index == 0 || float.bits.home == Home::Block) {
                    for weight in (0..description.block_len).step_by(float.bits.every as usize) {
                        let value = change(float, float.read(block.as_block(), weight));
                        float.write(&mut block, weight, value);
                    }
                }
            }
        }
        Matrix { bytes: bytes.into(), order: self.order.clone(), ..*self }
    }

    /// With its own copy of bytes that it borrowed.
    pub fn into_owned(self) -> Matrix<'static> {
        Matrix { bytes: self.bytes.into_owned().into(), order: self.order, ..self }
    }

    /// How the bytes encode the weights.
    pub fn format(&self) -> Format {
        self.format
    }

    /// N, the outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// K, the inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// With the row's header, if the format has one.
    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    /// The rows, one after another.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// For each stored column, which column of the matrix it is; `None` where they are the same.
    pub fn order(&self) -> Option<&[u32]> {
        self.order.as_deref()
    }

    /// The blocks of one row.
    pub fn blocks(&self, row: usize) -> impl Iterator<Item = Block<'_>> {
        let description = self.format.description();
        let bytes = &self.bytes[row * self.row_bytes..][..self.row_bytes];
        let (row_header, blocks) = bytes.split_at(description.row_header_bytes as usize);
        blocks.chunks_exact(description.block_bytes as usize).map(move |bytes| Block { row_header, bytes })
    }

    /// Writes one row's K exact values to `out`.
    pub fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns, "a row needs room for K values");
        let description = self.format.description();
        for (block, out) in self.blocks(row).zip(out.chunks_exact_mut(description.block_len as usize)) {
            description.dequantize(block, out);
        }
        if let Some(order) = self.order() {
            let stored = out.to_vec();
            order.iter().zip(stored).for_each(|(&column, value)| out[column as usize] = value);
        }
    }

    /// All N x K exact values, row by row.
    pub fn dequantize(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        let rows = values.par_chunks_mut(self.columns).enumerate();
        rows.for_each(|(row, out)| self.dequantize_row(row, out));
        values
    }

    /// A bound on the magnitude of every finite value that `factor` takes in this matrix.
    pub fn factor_bound(&self, factor: Factor) -> f32 {
        self.largest(factor.float) * factor.reach()
    }

    /// The largest finite magnitude of `float` in this matrix.
    pub fn largest(&self, float: Float) -> f32 {
        let weights = (0..self.format.description().block_len).step_by(float.bits.every as usize);
        let row_bound = |row| {
            let floats = self.blocks(row).flat_map(|block| weights.clone().map(move |at| float.read(block, at).abs()));
            floats.filter(|value| value.is_finite()).fold(0.0, f32::max)
        };
        (0..self.rows).into_par_iter().map(row_bound).reduce(|| 0.0, f32::max)
    }
}

impl std::fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Matrix({:?}, {} x {})", self.format, self.rows, self.columns)
    }
}
