//! A quantized matrix in its format's own byte layout, on the host.

use crate::description::{Factor, Home};
use crate::{Error, Format, Result};
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng};
use rayon::prelude::*;
use std::borrow::Cow;

/// N rows of K quantized weights, laid out as a file holds them.
#[derive(Clone, PartialEq, Eq)]
pub struct Matrix<'a> {
    format: Format,
    rows: usize,
    columns: usize,
    row_bytes: usize,
    bytes: Cow<'a, [u8]>,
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
    pub fn new(format: Format, rows: usize, columns: usize, bytes: impl Into<Cow<'a, [u8]>>) -> Result<Self> {
        let (bytes, row_bytes) = (bytes.into(), format.row_bytes(columns)?);
        let (expected, actual) = (rows as u128 * row_bytes as u128, bytes.len());
        if expected != actual as u128 {
            return Err(Error::Length { format, rows, columns, expected, actual });
        }
        Ok(Matrix { format, rows, columns, row_bytes, bytes })
    }

    /// Random codes, with scales and offsets that make weights of a trained model's size.
    pub fn random(format: Format, rows: usize, columns: usize, seed: u64) -> Result<Self> {
        const LARGEST_WEIGHT: f32 = 0.05;
        let description = format.description();
        let code_magnitude = description.code.magnitude() as f32;
        let factors = [(description.scale, code_magnitude), (description.offset, 2.0)];
        let (mut bytes, row_bytes) = format.zeroed(rows, columns)?;
        bytes.par_chunks_mut(row_bytes).enumerate().for_each(|(index, row)| {
            let mut rng = SmallRng::seed_from_u64(seed.rotate_left(32) ^ index as u64);
            rng.fill_bytes(row);
            let (header, blocks) = row.split_at_mut(description.row_header_bytes as usize);
            for (factor, divisor) in factors {
                let Some(Factor { float, multiplier, .. }) = factor else { continue };
                let limit = LARGEST_WEIGHT / divisor / multiplier.map_or(1, |m| m.magnitude()) as f32;
                let mut fill = |home: &mut [u8]| {
                    let negative = description.offset.is_none() && rng.random();
                    let value = limit * rng.random_range(0.5..1.0) * if negative { -1.0 } else { 1.0 };
                    float.dtype.write(value, &mut home[float.byte as usize..]);
                };
                match float.home {
                    Home::RowHeader => fill(header),
                    Home::Block => blocks.chunks_mut(description.block_bytes as usize).for_each(fill),
                }
            }
        });
        Matrix::new(format, rows, columns, bytes)
    }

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

    pub fn row_bytes(&self) -> usize {
        self.row_bytes
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The header of a row, and its blocks.
    pub fn row(&self, row: usize) -> (&[u8], std::slice::ChunksExact<'_, u8>) {
        let description = self.format.description();
        let bytes = &self.bytes[row * self.row_bytes..][..self.row_bytes];
        let (header, blocks) = bytes.split_at(description.row_header_bytes as usize);
        (header, blocks.chunks_exact(description.block_bytes as usize))
    }

    /// Writes one row's K exact values to `out`.
    pub fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns, "a row needs room for K values");
        let description = self.format.description();
        let group_len = description.group_len() as usize;
        let (header, blocks) = self.row(row);
        for (block, out) in blocks.zip(out.chunks_exact_mut(description.block_len as usize)) {
            for (first, out) in (0..).step_by(group_len).zip(out.chunks_exact_mut(group_len)) {
                let read = |factor: Factor| factor.read(header, block, first);
                let scale = description.scale.map_or(1.0, read);
                // Adding -0.0 changes no value, not even the sign of a zero.
                let offset = description.offset.map_or(-0.0, read);
                for (index, out) in (first..).zip(out) {
                    *out = description.code.read(block, index) as f32 * scale + offset;
                }
            }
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
        let row_bound = |row| {
            let (header, blocks) = self.row(row);
            let floats = blocks.map(|block| factor.float.read(header, block).abs());
            floats.filter(|value| value.is_finite()).fold(0.0, f32::max)
        };
        let largest = (0..self.rows).into_par_iter().map(row_bound).reduce(|| 0.0, f32::max);
        largest * factor.multiplier.map_or(1, |integer| integer.magnitude()) as f32
    }
}

impl std::fmt::Debug for Matrix<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Matrix({:?}, {} x {})", self.format, self.rows, self.columns)
    }
}
