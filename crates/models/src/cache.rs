//! The keys and values of the tokens so far.

use crate::Model;
use kukri::layer::{scatter, scatter_blocks};
use kukri::{Blocks, Cache, DType, Format, Indices, Result, Tensor};

/// The types that keys and values can have.
pub const CACHE_FORMATS: [Format; 9] = [
    Format::Dense(DType::F16),
    Format::Dense(DType::Bf16),
    Format::Dense(DType::F32),
    Format::Q8_0,
    Format::Q5_1,
    Format::Q5_0,
    Format::Q4_1,
    Format::Q4_0,
    Format::IQ4_NL,
];

/// One layer's keys or values, as `[KV heads, slots, size]`. A token's slot is its position.
pub enum Slots {
    Dense(Tensor),
    Quantized(Blocks),
}

pub struct LayerCache {
    pub keys: Slots,
    pub values: Slots,
}

impl LayerCache {
    pub fn new(model: &Model, context: usize) -> Result<LayerCache> {
        let shape = [model.config.kv_heads, context, model.config.head_size];
        let slots = |format| match format {
            Format::Dense(dtype) => Tensor::zeros(&model.device, &shape, dtype).map(Slots::Dense),
            format => Blocks::zeros(&model.device, format, &shape).map(Slots::Quantized),
        };
        Ok(LayerCache { keys: slots(model.options.keys)?, values: slots(model.options.values)? })
    }
}

impl Slots {
    /// `rows` are `[tokens, KV heads, size]`.
    pub fn write(&self, rows: &Tensor, positions: &Indices) -> Result<()> {
        match self {
            Slots::Dense(table) => scatter(&rows.transpose(0, 1)?, positions, table),
            Slots::Quantized(blocks) => scatter_blocks(&rows.transpose(0, 1)?, positions, blocks),
        }
    }

    pub fn first(&self, slots: usize) -> Result<Slots> {
        match self {
            Slots::Dense(table) => table.narrow(1, 0..slots).map(Slots::Dense),
            Slots::Quantized(blocks) => blocks.narrow(1, 0..slots).map(Slots::Quantized),
        }
    }
}

impl<'a> From<&'a Slots> for Cache<'a> {
    fn from(slots: &'a Slots) -> Cache<'a> {
        match slots {
            Slots::Dense(table) => table.into(),
            Slots::Quantized(blocks) => blocks.into(),
        }
    }
}
