//! compressed-tensors' `pack-quantized`: rows of codes, and zero points packed along N.
//!
//! Both are signed values plus mid-range, which cancels between them.

use super::packed::{Packed, Packing};
use super::parts::{Lines, Parts};
use super::settings::Settings;
use super::{Groups, Layer, Reader, Result, Zeros, mismatch, only, variant, width};
use crate::{Bits, LayerProblem};
use serde_json::Value;

const METHOD: &str = "compressed-tensors";
const FORMAT: &str = "pack-quantized";

pub struct CompressedTensors {
    /// Of the `config_groups` in our format.
    schemes: Vec<Scheme>,
    /// Why a layer in none of them is refused.
    others: LayerProblem,
}

struct Scheme {
    bits: usize,
    group_len: usize,
    is_symmetric: bool,
    has_act_order: bool,
}

impl CompressedTensors {
    pub fn new(settings: &Settings) -> Result<CompressedTensors> {
        Settings::of(settings.get(&["sparsity_config"])).expect(METHOD, &["format"], &["dense"])?;
        // Transforms anywhere but in the weights would have to be applied to the activations.
        for scheme in members(&settings.get(&["transform_config"])["config_groups"]) {
            for transform in scheme["apply"].as_array().into_iter().flatten() {
                let method = format!("{METHOD} that has a transform");
                Settings::of(transform).expect(&method, &["location"], &["weight_input", "weight_output"])?;
            }
        }
        let (mut schemes, mut other_formats) = (Vec::new(), Vec::new());
        for group in members(settings.get(&["config_groups"])) {
            match settings.overridden_by(group).names(&["format"]).next() {
                Some(format) if format != FORMAT => other_formats.push(format!("{format:?}")),
                _ if group.is_object() && group["weights"].is_null() => {}
                _ => schemes.push(Scheme::new(group)?),
            }
        }
        other_formats.dedup();
        let others = match other_formats.is_empty() {
            true if schemes.is_empty() => LayerProblem::Settings("no config_groups describe weights".into()),
            true => mismatch("it has no `weight_packed` of 32-bit words".into()),
            false => variant(format!("{METHOD} with format {}", other_formats.join(" or "))),
        };
        Ok(CompressedTensors { schemes, others })
    }
}

fn members(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

impl Scheme {
    fn new(group: &Value) -> Result<Scheme> {
        if Settings::of(group).has(&["input_activations", "output_activations"]) {
            return Err(variant(format!("{METHOD} with quantized activations")));
        }
        let weights = Settings::of(&group["weights"]);
        weights.expect(METHOD, &["type"], &["int"])?;
        weights.expect(METHOD, &["strategy"], &["group", "channel"])?;
        let is_channel = weights.names(&["strategy"]).any(|strategy| strategy == "channel");
        Ok(Scheme {
            bits: weights.bits()?,
            group_len: if is_channel { usize::MAX } else { weights.group_len()? },
            is_symmetric: weights.flag(&["symmetric"], true)?,
            has_act_order: weights.names(&["actorder"]).any(|order| ["group", "dynamic", "true"].contains(&&*order)),
        })
    }
}

impl Reader for CompressedTensors {
    fn read(&self, parts: &mut Parts) -> Result<Layer> {
        if self.schemes.is_empty() || !parts.is_of_type("weight_packed", "i32") {
            return Err(self.others.clone());
        }
        parts.stack_like("weight_packed")?;
        let ([rows, words], [_, group_count]) = (parts.sides("weight_packed")?, parts.sides("weight_scale")?);
        let claimed = parts.integers("weight_shape")?;
        let columns = claimed.last().and_then(|&len| usize::try_from(len).ok()).unwrap_or(0).max(1);
        let shape = parts.stacked([rows, columns]);
        if !claimed.iter().map(|&len| len as usize).eq(shape.iter().copied()) {
            return Err(mismatch(format!("`weight_shape` does not describe {rows} rows")));
        }

        // Early versions left a word's spare bits empty, which shows in the number of words.
        let packing_of = |scheme: &Scheme| {
            [Packing::Gapless, Packing::Padded].into_iter().find(|packing| packing.words(scheme.bits, columns) == words)
        };
        let fits = |scheme: &&Scheme| {
            packing_of(scheme).is_some() && scheme.group_len.min(columns).checked_mul(group_count) == Some(columns)
        };
        let mut fitting: Vec<&Scheme> = self.schemes.iter().filter(fits).collect();
        if only(fitting.iter().map(|scheme| scheme.bits))?.is_none() {
            // The checks below say what is wrong.
            fitting.push(&self.schemes[0]);
        }
        let (bits, group_len) = (width(METHOD, fitting[0].bits, &Bits::ALL)?, fitting[0].group_len);
        let packing = packing_of(fitting[0]).unwrap_or(Packing::Gapless);

        let words_for = |len| packing.words(bits as usize, len);
        let codes = parts.words("weight_packed", Lines::Across([rows, words_for(columns)]))?;
        let needs_index = fitting.iter().all(|scheme| scheme.has_act_order);
        let groups = match (needs_index || parts.has("weight_g_idx")).then(|| parts.integers("weight_g_idx")) {
            // An index that was never filled in holds -1.
            Some(Ok(index)) if index.iter().any(|&group| group != -1) => Groups::indexed(columns, group_count, &index)?,
            Some(Err(problem)) => return Err(problem),
            _ => Groups::consecutive(columns, group_len)?,
        };
        let (scales, dtype) = parts.floats("weight_scale", Lines::Across([rows, groups.count()]))?;

        // The first versions gave a symmetric layer zero points of 0, not packed.
        let has_none = |parts: &mut Parts| {
            !parts.has("weight_zero_point")
                || !parts.is_of_type("weight_zero_point", "i32") && parts.take_if_zero("weight_zero_point")
        };
        let zeros = if fitting.iter().any(|scheme| scheme.is_symmetric) && has_none(parts) {
            Zeros::MidRange
        } else {
            let points = parts.words("weight_zero_point", Lines::Down([words_for(rows), groups.count()]))?;
            Zeros::of(Packed::new(points, bits, packing, rows))
        };
        Ok(Layer { shape, codes: Packed::new(codes, bits, packing, columns), groups, scales, dtype, zeros })
    }
}
