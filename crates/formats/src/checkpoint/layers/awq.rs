//! AWQ's `gemm` layout: codes and zero points packed along N, a line for each column or group.

use super::packed::{Packed, Packing};
use super::parts::{Lines, Parts};
use super::settings::Settings;
use super::{Groups, Layer, Reader, Result, Zeros, width};
use crate::Bits;

pub struct Awq {
    bits: Bits,
    group_len: usize,
}

impl Awq {
    pub fn new(settings: &Settings) -> Result<Awq> {
        settings.expect("AWQ", &["version", "format", "checkpoint_format"], &["gemm"])?;
        settings.expect("AWQ", &["pack_dtype"], &["int32", "torch.int32"])?;
        // This backend's files may say `gemm`, and have another layout.
        if settings.names(&["backend"]).any(|backend| backend == "llm-awq") {
            settings.expect("AWQ", &["backend"], &[])?;
        }
        Ok(Awq { bits: width("AWQ", settings.bits()?, &[Bits::Four])?, group_len: settings.group_len()? })
    }
}

impl Reader for Awq {
    fn read(&self, parts: &mut Parts) -> Result<Layer> {
        let [columns, words] = parts.sides("qweight")?;
        let (rows, groups) = (words * 8, Groups::consecutive(columns, self.group_len)?);
        let mut packed = |part, lines| {
            Ok(Packed::new(parts.words(part, Lines::Across([lines, words]))?, self.bits, Packing::Interleaved, rows))
        };
        let (codes, points) = (packed("qweight", columns)?, packed("qzeros", groups.count())?);
        let (scales, dtype) = parts.floats("scales", Lines::Down([groups.count(), rows]))?;
        Ok(Layer { shape: vec![rows, columns], codes, groups, scales, dtype, zeros: Zeros::of(points) })
    }
}
