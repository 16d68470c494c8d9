//! GPTQ: codes packed along K but stored transposed, zero points packed along N, and a group for each column.

use super::packed::{Lowered, Packed, Packing};
use super::parts::{Lines, Parts};
use super::settings::Settings;
use super::{Groups, Layer, Reader, Result, Zeros, only, variant, width};
use crate::{Bits, LayerProblem};

const FORMAT: &[&str] = &["checkpoint_format", "format"];

/// GPTQModel packs a table of embeddings along its tokens, so no row's codes share a scale.
const EMBEDDINGS: [&str; 6] = ["embed_tokens", "embed_in", "embeddings", "tok_embeddings", "word_embeddings", "wte"];

/// What GPTQModel once took from 3-bit zero points, in place of ones. Some version before 7.0 stopped.
const EARLY_THREE_BIT_WORDS: [u32; 3] = [0x2492_4924, 0x9249_2492, 0x4924_9249];

pub struct Gptq {
    /// The bits and the group length of the model, and then of each `dynamic` rule.
    schemes: Vec<(usize, usize)>,
    /// Version 1 stores each zero point less one.
    is_v1: bool,
    is_symmetric: bool,
    has_act_order: bool,
    /// The version of GPTQModel, if 0.9 or later wrote the checkpoint.
    writer: Option<[u32; 2]>,
}

impl Gptq {
    pub fn new(settings: &Settings) -> Result<Gptq> {
        let rules = settings.get(&["dynamic"]).as_object().into_iter().flatten();
        let rules =
            rules.filter(|(pattern, _)| !pattern.starts_with("-:")).map(|(_, rule)| settings.overridden_by(rule));
        let is_v1 = !settings.names(FORMAT).any(|format| format == "gptq_v2");
        let scheme = |settings: Settings| {
            settings.expect("GPTQ", FORMAT, &["gptq", "gptq_v2"])?;
            settings.expect("GPTQ", &["pack_dtype"], &["int32", "torch.int32"])?;
            settings.expect("GPTQ", &["is_marlin_format"], &["false"])?;
            // It would have to be applied to the activations.
            settings.expect("GPTQ", &["rotation"], &[])?;
            if settings.names(FORMAT).any(|format| (format == "gptq") != is_v1) {
                return Err(LayerProblem::Settings("they give the format both as gptq and as gptq_v2".into()));
            }
            Ok((settings.bits()?, settings.group_len()?))
        };
        Ok(Gptq {
            schemes: [settings.clone()].into_iter().chain(rules).map(scheme).collect::<Result<_>>()?,
            is_v1,
            is_symmetric: settings.flag(&["sym"], true)?,
            has_act_order: settings.flag(&["desc_act"], false)?,
            writer: settings.all(&["meta"]).find_map(|meta| gptqmodel_version(&meta["quantizer"])),
        })
    }

    fn zeros(&self, mut points: Packed) -> Result<Zeros> {
        let (bits, mid_range) = (points.bits, points.mid_range());
        let is_early_three_bit = self.is_v1 && bits == Bits::Three && self.writer.is_some_and(|writer| writer < [7, 0]);
        if is_early_three_bit {
            points.lowered = Lowered::Together(EARLY_THREE_BIT_WORDS);
            if points.uniform() == Some(mid_range) {
                return Ok(Zeros::MidRange);
            }
        }
        points.lowered = match self.writer {
            _ if !self.is_v1 => Lowered::No,
            Some(_) if bits != Bits::Three => Lowered::Together([u32::MAX / ((1 << bits as u32) - 1); 3]),
            _ => Lowered::Apart,
        };
        match points.uniform() {
            Some(zero) if zero == mid_range => Ok(Zeros::MidRange),
            // Such zero points were written by the other version's rule.
            Some(zero) if self.is_symmetric => {
                Err(LayerProblem::ZeroPoints { format: if self.is_v1 { "gptq" } else { "gptq_v2" }, zero, mid_range })
            }
            _ if is_early_three_bit => Err(variant("asymmetric 3-bit GPTQ v1 from GPTQModel before 7.0".into())),
            // Other writers let a zero point of 0, less one, overwrite its neighbours.
            _ if self.is_v1 && self.writer.is_none() && points.contains(0) => {
                Err(variant("asymmetric GPTQ v1 with zero points of 0, not from GPTQModel 0.9 or later".into()))
            }
            _ => Ok(Zeros::Points(points)),
        }
    }
}

/// From `"gptqmodel:5.4.2"`, or a list that holds such a text.
fn gptqmodel_version(quantizer: &serde_json::Value) -> Option<[u32; 2]> {
    let text = quantizer.to_string().to_lowercase();
    let mut numbers = text.split_once("gptqmodel:")?.1.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some([numbers.next()?.ok()?, numbers.next()?.ok()?]).filter(|&version| version >= [0, 9])
}

impl Reader for Gptq {
    fn read(&self, parts: &mut Parts) -> Result<Layer> {
        if parts.stem.rsplit('.').next().is_some_and(|name| EMBEDDINGS.contains(&name)) {
            return Err(variant("GPTQ's transposed embeddings".into()));
        }
        let ([words, rows], [group_count, zero_words]) = (parts.sides("qweight")?, parts.sides("qzeros")?);
        let index = (self.has_act_order || parts.has("g_idx")).then(|| parts.integers("g_idx")).transpose()?;

        // A g_idx says all that the group length would.
        let layout = |&(bits, group_len): &(usize, usize)| match &index {
            Some(index) => (bits, index.len(), None),
            None => (bits, words * 32 / bits, Some(group_len.min(words * 32 / bits))),
        };
        let fits = |&(bits, columns, group_len): &(usize, usize, Option<usize>)| {
            [columns, rows].map(|len| Packing::Gapless.words(bits, len)) == [words, zero_words]
                && group_len.is_none_or(|len| columns.div_ceil(len) == group_count)
        };
        // If none fits, the checks below say what is wrong with the model's own.
        let fitting = only(self.schemes.iter().map(layout).filter(fits))?;
        let (bits, columns, group_len) = fitting.unwrap_or(layout(&self.schemes[0]));
        let bits = width("GPTQ", bits, &[Bits::Two, Bits::Three, Bits::Four, Bits::Eight])?;

        let words_for = |len| Packing::Gapless.words(bits as usize, len);
        let codes = parts.words("qweight", Lines::Down([words_for(columns), rows]))?;
        let groups = match group_len {
            Some(len) => Groups::consecutive(columns, len)?,
            None => Groups::indexed(columns, group_count, &index.unwrap_or_default())?,
        };
        let points = parts.words("qzeros", Lines::Across([groups.count(), words_for(rows)]))?;
        let (scales, dtype) = parts.floats("scales", Lines::Down([groups.count(), rows]))?;
        let zeros = self.zeros(Packed::new(points, bits, Packing::Gapless, rows))?;
        let codes = Packed::new(codes, bits, Packing::Gapless, columns);
        Ok(Layer { shape: vec![rows, columns], codes, groups, scales, dtype, zeros })
    }
}
