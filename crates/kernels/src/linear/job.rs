//! A job: one matrix times a run of at most a tile of tokens.
//!
//! A single product's jobs are just its tiles of tokens. A batch, or a layer of experts, is *listed*: the kernels
//! ahead stage its rows matrix by matrix and write a table of jobs, whose length only the device knows. Such a
//! product waits for those kernels before it reads even its weights. Its grid covers [`Product::most_jobs`].

#![allow(clippy::clone_on_copy, reason = "a kernel cannot dereference a struct")]

use super::gain::power_of_two;
use super::{Product, ProductExpand};
use crate::ptx::*;
use cubecl::prelude::*;

/// An entry of the table is a matrix, its first and its end row, and the exponent of a further gain.
/// One entry's room before them holds their count, and entries past that count have no rows.
pub const ENTRY_BYTES: u32 = 16;

/// Where a kernel's jobs come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Jobs {
    Tiles,
    Listed,
    /// Each row of a batch is one; see [`Product::direct_job`].
    Direct,
}

impl Jobs {
    /// The most that there can be, in tiles of `tokens`.
    pub fn count(self, product: &Product, tokens: u32) -> u32 {
        if self == Jobs::Tiles { product.output.m.div_ceil(tokens) } else { product.most_jobs }
    }
}

#[derive(CubeType)]
pub struct Job {
    /// With the job's own weights, bias and gain. Its `output.m` is where the job's tokens end.
    pub product: Product,
    pub first_token: u32,
}

#[cube]
impl Product {
    /// How many jobs there are, in tiles of `tokens`.
    pub fn job_count(&self, #[comptime] tokens: u32, #[comptime] listed: bool) -> u32 {
        if comptime![listed] {
            wait_for_previous_kernel();
            load::<u64, u32>(self.jobs, 4u32)
        } else {
            self.output.m.div_ceil(tokens)
        }
    }

    pub fn job(&self, index: u32, #[comptime] tokens: u32, #[comptime] listed: bool) -> Job {
        if comptime![listed] {
            wait_for_previous_kernel();
            let entry =
                load::<u64, U32x4>(self.jobs + u64::cast_from(index + 1) * comptime![ENTRY_BYTES as u64], 16u32);
            let mut product = self.of_matrix(entry.extract(0usize));
            let exponent = i32::reinterpret(entry.extract(3usize));
            product.output.m = entry.extract(2usize);
            product.gain *= power_of_two(exponent);
            product.sum_scale *= power_of_two(-exponent);
            Job { product, first_token: entry.extract(1usize) }
        } else {
            Job { product: self.clone(), first_token: index * tokens }
        }
    }

    /// The job of a batch's single `row`, with no table: the kernel stages the token itself.
    ///
    /// The next kernel starts only once the ids are complete. If it shares them, it loads its weights without waiting.
    pub fn direct_job(&self, row: u32) -> Job {
        let place = self.batch.place(row);
        if self.has_ids == 0 {
            wait_for_previous_kernel();
        }
        launch_dependents();
        let matrix = self.batch.matrix(place.matrix);
        let mut product = self.of_matrix(matrix);
        product.input.x.address = self.input.x.at(place.x, 0u32);
        product.output.y.address = self.output.y.at(place.y, 0u32);
        product.output.residual.address = self.output.residual.at(place.y, 0u32);
        product.output.m = u32::cast_from(matrix < self.batch.matrices);
        Job { product, first_token: 0u32 }
    }

    /// For a warp that multiplies by a gate's second matrix.
    pub fn take_up(&mut self) {
        self.gain = self.up_gain;
        self.sum_scale = self.up_sum_scale;
    }

    fn of_matrix(&self, matrix: u32) -> Product {
        let mut product = self.clone();
        product.weights += u64::cast_from(matrix) * self.matrix_bytes;
        product.up_weights += u64::cast_from(matrix) * self.matrix_bytes;
        product.output.bias.address = self.output.bias.at(matrix, 0u32);
        product
    }
}

#[cube]
impl Job {
    pub fn has_tokens(&self) -> bool {
        self.first_token < self.product.output.m
    }
}
