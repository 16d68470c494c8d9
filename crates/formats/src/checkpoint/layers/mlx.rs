//! MLX's affine mode: rows of codes, with a scale and a bias for each group.

use super::packed::{Packed, Packing};
use super::parts::{Lines, Parts};
use super::settings::Settings;
use super::{Groups, Layer, Reader, Result, Zeros, mismatch, only, width};
use crate::{Bits, LayerProblem};

pub struct Mlx<'a> {
    settings: Settings<'a>,
    /// The lengths that the model's settings mention.
    sizes: Vec<usize>,
}

impl<'a> Mlx<'a> {
    pub fn new(settings: Settings<'a>, sizes: Vec<usize>) -> Mlx<'a> {
        Mlx { settings, sizes }
    }

    /// The bits and the group length of a layer that the defaults do not fit and that has no entry of its own.
    ///
    /// The shapes give only their product. Where that leaves a choice, two things must agree: the layer has the usual
    /// group length, and no other choice makes K one of the model's sizes.
    fn infer(&self, usual_len: usize, words: usize, group_count: usize) -> Result<Option<(usize, usize)>> {
        let all = [1, 2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|len| (bits, len)));
        let fitting = all.filter(|&scheme| fits(scheme, words, group_count));
        only(fitting.clone()).or_else(|_| {
            let known = only(fitting.filter(|(_, len)| self.sizes.contains(&(len * group_count))))?;
            known.filter(|&(_, len)| len == usual_len).map(Some).ok_or(LayerProblem::Ambiguous)
        })
    }
}

fn fits((bits, group_len): (usize, usize), words: usize, group_count: usize) -> bool {
    group_len.saturating_mul(group_count).saturating_mul(bits) == words * 32
}

impl Reader for Mlx<'_> {
    fn read(&self, parts: &mut Parts) -> Result<Layer> {
        let entry = self.settings.get(&[parts.stem]);
        let settings = self.settings.overridden_by(entry);
        settings.expect("MLX", &["mode"], &["affine", "mxfp4", "nvfp4", "mxfp8"])?;
        // Only the affine mode has biases, and a model in another mode may have some affine layers.
        let mode = settings.expect("MLX", &["mode"], &["affine"]);
        if !parts.has("biases") {
            mode.clone()?;
        }
        parts.stack_like("weight")?;
        let ([rows, words], [_, group_count]) = (parts.sides("weight")?, parts.sides("scales")?);
        let mut scheme = (settings.bits()?, settings.group_len()?);
        if !entry.is_object() && (mode.is_err() || !fits(scheme, words, group_count)) {
            scheme = self.infer(scheme.1, words, group_count)?.unwrap_or(scheme);
        }
        if !fits(scheme, words, group_count) {
            let (bits, len) = scheme;
            return Err(mismatch(format!("{words} words are not {group_count} groups of {len} codes of {bits} bits")));
        }
        let (bits, columns) = (width("MLX", scheme.0, &Bits::ALL)?, scheme.1 * group_count);

        let codes = Packed::new(parts.words("weight", Lines::Across([rows, words]))?, bits, Packing::Gapless, columns);
        let (scales, dtype) = parts.floats("scales", Lines::Across([rows, group_count]))?;
        let (biases, bias_dtype) = parts.floats("biases", Lines::Across([rows, group_count]))?;
        if bias_dtype != dtype {
            return Err(mismatch(format!("`biases` holds {bias_dtype}, not {dtype}")));
        }
        let (shape, groups) = (parts.stacked([rows, columns]), Groups::consecutive(columns, scheme.1)?);
        Ok(Layer { shape, codes, groups, scales, dtype, zeros: Zeros::Biases(biases) })
    }
}
