//! What a model costs: memory on its device, and the least work of a step.

use crate::source::Entry;
use crate::tensors::EMBEDDINGS;
use crate::{CACHE_FORMATS, Config, Error, Options, Result};
use kukri::{Ceilings, Device, DeviceId, Format};

/// Where products on a GPU stop gaining from more tokens.
const GPU_CHUNK: usize = 4096;
/// The CPU's activations should stay in its caches, and plain attention keeps every score.
const SMALL_CHUNK: usize = 512;
/// Shorter chunks would save little memory.
const LEAST_CHUNK: usize = 64;

/// The least that a step must do.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The weights and the cache that it reads, once each.
    pub bytes: f64,
    /// A multiply-add counts as two.
    pub operations: f64,
}

impl Work {
    /// The time that it takes at whichever ceiling binds.
    pub fn seconds_at(&self, ceilings: &Ceilings) -> f64 {
        (self.bytes / ceilings.bytes_per_second).max(self.operations / ceilings.operations_per_second)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// The most tokens in one step.
    pub chunk: usize,
    /// One use of each matrix that every token meets, and of every expert.
    shared: Work,
    experts: Work,
    /// The keys and values of one token in one layer.
    slot_bytes: usize,
}

impl Entry<'_> {
    pub fn bytes(&self) -> Result<u64> {
        let (&columns, leading) = self.slot.shape.split_last().expect("a slot has an axis");
        Ok((leading.iter().product::<usize>() * self.format.row_bytes(columns)?) as u64)
    }

    /// Embeddings that are not the output's weights stay on the host, which sends a token's row as the file has it.
    pub fn stays_on_host(&self, config: &Config) -> bool {
        self.slot.name == EMBEDDINGS && !config.tied && self.format.ggml_id().is_some()
    }
}

impl Budget {
    pub fn new(config: &Config, entries: &[Entry], device: &Device, options: &Options) -> Result<Budget> {
        let Options { context, keys, values, flash_attention, .. } = *options;
        if !(1..=config.context).contains(&context) {
            let most = config.context;
            return Err(Error::Request(format!(
                "the model's context is at most {most} tokens, not {context}: use fewer"
            )));
        }
        let slot_bytes = config.kv_heads * (head_bytes(config, keys)? + head_bytes(config, values)?);

        let (mut weights, nothing) = (0, Work { bytes: 0.0, operations: 0.0 });
        let (mut shared, mut experts) = (nothing, nothing);
        for entry in entries {
            let (bytes, slot) = (entry.bytes()?, &entry.slot);
            weights += if entry.stays_on_host(config) && device.id() != DeviceId::Cpu { 0 } else { bytes };
            let is_only_looked_up = slot.name == EMBEDDINGS && !config.tied;
            let sum = match slot.shape.len() {
                2 if !is_only_looked_up => &mut shared,
                3 => &mut experts,
                _ => continue,
            };
            sum.bytes += bytes as f64;
            sum.operations += 2.0 * slot.shape.iter().product::<usize>() as f64;
        }

        let cache = (context * config.layers.len()).saturating_mul(slot_bytes) as u64;
        let scores = if flash_attention { 0 } else { config.heads * context };
        let token_bytes = (size_of::<f32>() * (live_values(config) + scores)) as u64;
        let context_bytes = cache.saturating_add(LEAST_CHUNK.min(context) as u64 * token_bytes);
        // Zero stands for a system that does not say.
        let free = Some(device.free_memory()?).filter(|&bytes| bytes > 0).unwrap_or(u64::MAX);
        let Some(spare) = free.checked_sub(weights.saturating_add(context_bytes)) else {
            return Err(Error::TooLarge { device: device.id(), weights, context, context_bytes, free });
        };
        // A session keeps the graphs of two chunks. A third share is left for the kernels' scratch and shorter steps.
        let affordable = 1 << (spare / 3 / token_bytes).clamp(LEAST_CHUNK as u64, GPU_CHUNK as u64).ilog2();
        let preferred = if flash_attention && device.id() != DeviceId::Cpu { GPU_CHUNK } else { SMALL_CHUNK };
        Ok(Budget { chunk: options.chunk.unwrap_or(preferred.min(affordable)).max(1), shared, experts, slot_bytes })
    }

    /// For logits of `tokens` that follow `depth` others. They are taken to choose their experts at random.
    pub fn work(&self, config: &Config, tokens: usize, depth: usize) -> Work {
        let Budget { shared, experts, slot_bytes, .. } = *self;
        let share = config.experts.used as f64 / config.experts.count.max(1) as f64;
        let mut work = Work {
            bytes: shared.bytes + experts.bytes * (1.0 - (1.0 - share).powf(tokens as f64)),
            operations: (shared.operations + experts.operations * share) * tokens as f64,
        };
        for window in config.layers.iter().map(|layer| layer.window.unwrap_or(usize::MAX)) {
            let scores: usize = (depth..depth + tokens).map(|place| window.min(place + 1)).sum();
            work.bytes += ((depth.min(window - 1) + tokens) * slot_bytes) as f64;
            work.operations += 4.0 * scores as f64 * (config.heads * config.head_size) as f64;
        }
        work
    }
}

fn head_bytes(config: &Config, format: Format) -> Result<usize> {
    let fits = |format: &Format| format.row_bytes(config.head_size).is_ok();
    if CACHE_FORMATS.contains(&format) && fits(&format) {
        return Ok(format.row_bytes(config.head_size)?);
    }
    let names: Vec<_> = CACHE_FORMATS.into_iter().filter(fits).map(|format| format.to_string()).collect();
    Err(Error::Request(format!("this model's cache cannot be {format}: use one of {}", names.join(", "))))
}

/// The most values of one token that exist at once, if nothing is fused.
fn live_values(config: &Config) -> usize {
    let Config { width, inner_width, experts, .. } = *config;
    let attention = 3 * (config.heads + config.kv_heads) * config.head_size;
    3 * width + attention.max(3 * inner_width).max(experts.used * (3 * experts.inner_width + width))
}
