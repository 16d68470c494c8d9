//! Quantized layers that a safetensors checkpoint spreads over several tensors.
//!
//! A method's reader checks a layer's tensors against each other and the settings, and says where its numbers lie.
//! One converter turns any such layer into [`Affine`] blocks.

mod awq;
mod compressed_tensors;
mod convert;
mod gptq;
mod groups;
mod mlx;
mod packed;
mod parts;
mod settings;

use super::Encoding;
use super::file::{Files, Place, Record};
use crate::{Affine, Bits, DType, LayerProblem, Shift};
use groups::Groups;
use packed::{Array, Packed};
use parts::Parts;
use rayon::prelude::*;
use settings::Config;

pub use settings::{CONFIG_FILES, read_settings};

type Result<T> = std::result::Result<T, LayerProblem>;

/// Where a layer's numbers lie. The shapes agree, so every index that the converter forms is in bounds.
#[derive(Debug)]
pub(super) struct Layer {
    /// `[N, K]`, after any axes of experts.
    pub shape: Vec<usize>,
    codes: Packed,
    groups: Groups,
    /// A line for each row, of a scale for each group.
    scales: Array,
    dtype: DType,
    zeros: Zeros,
}

#[derive(Debug)]
enum Zeros {
    MidRange,
    /// A line for each group, of a zero point for each row.
    Points(Packed),
    /// Laid out as the scales are.
    Biases(Array),
}

/// A quantized layer, whether or not it can be read.
#[derive(Debug)]
pub(super) struct Found {
    /// `LAYER.weight`.
    pub name: String,
    /// The tensor of codes.
    pub place: Place,
    /// The tensors that the layer stands for; none if it is refused.
    pub parts: Vec<Place>,
    pub encoding: Encoding,
    pub layer: Result<Layer>,
}

/// Reads a layer of one method.
trait Reader: Sync {
    fn read(&self, parts: &mut Parts) -> Result<Layer>;
}

/// The layers of a safetensors checkpoint. Its settings are read only if some tensor looks like codes.
pub(super) fn find(files: &Files) -> Vec<Found> {
    let suspects: Vec<_> =
        files.places().filter_map(|place| Some((place, stem(files, files.record(place))?))).collect();
    if suspects.is_empty() {
        return Vec::new();
    }
    let config = Config::beside(&files.first().path);
    let reader = config.as_ref().map_err(Clone::clone).and_then(reader);
    let read = |(place, stem): (Place, &str)| {
        let (mut parts, name, record) = (Parts::new(files, stem), format!("{stem}.weight"), files.record(place));
        let layer = match &reader {
            // Without settings, a lone tensor of some other type is only that.
            Err(LayerProblem::NoSettings) if record.name == name && !parts.has_scales() => return None,
            Err(problem) => Err(problem.clone()),
            Ok(_) if record.name != name && parts.has("weight") => Err(mismatch("it has a `weight` as well".into())),
            Ok(reader) => reader.read(&mut parts),
        };
        let (parts, encoding) = match &layer {
            Ok(layer) => (parts.into_used(), crate::Format::Affine(layer.format()).into()),
            Err(_) => (Vec::new(), Encoding::Unsupported(record.encoding.to_string())),
        };
        (layer.is_err() || parts.contains(&place)).then_some(Found { name, place, parts, encoding, layer })
    };
    suspects.into_par_iter().filter_map(read).collect()
}

/// The name of the layer whose codes a tensor holds, by any method that we know of.
fn stem<'a>(files: &Files, record: &'a Record) -> Option<&'a str> {
    let stem_before = |suffixes: &[&str]| suffixes.iter().find_map(|suffix| record.name.strip_suffix(suffix));
    // bitsandbytes may pass its bytes off as floats.
    let is_packed =
        |stem: &&str| !matches!(record.encoding, Encoding::Dense(_)) || Parts::new(files, stem).has("weight.absmax");
    stem_before(&[".qweight", ".weight_packed"])
        .or_else(|| stem_before(&[".weight", ".B", ".W_q", ".trellis", "_blocks"]).filter(is_packed))
}

fn reader(config: &Config) -> Result<Box<dyn Reader + '_>> {
    let (method, settings) = config.method()?;
    Ok(match method.as_str() {
        "gptq" => Box::new(gptq::Gptq::new(&settings)?),
        "awq" => Box::new(awq::Awq::new(&settings)?),
        "compressed-tensors" => Box::new(compressed_tensors::CompressedTensors::new(&settings)?),
        "mlx" => Box::new(mlx::Mlx::new(settings, config.sizes())),
        other => return Err(variant(format!("the method {other:?}"))),
    })
}

impl Layer {
    fn format(&self) -> Affine {
        let shift = match self.zeros {
            Zeros::MidRange => Shift::Symmetric,
            Zeros::Points(_) => Shift::ZeroPoint,
            Zeros::Biases(_) => Shift::Bias,
        };
        Affine { bits: self.codes.bits, group: self.groups.block, scales: self.dtype, shift }
    }
}

impl Zeros {
    /// Kernels are fastest without zero points, so those that say nothing are dropped.
    fn of(points: Packed) -> Zeros {
        if points.uniform() == Some(points.mid_range()) { Zeros::MidRange } else { Zeros::Points(points) }
    }
}

/// The width of a method's codes, if it is among those that we read.
fn width(method: &str, bits: usize, known: &[Bits]) -> Result<Bits> {
    known.iter().copied().find(|&known| known as usize == bits).ok_or_else(|| variant(format!("{bits}-bit {method}")))
}

/// The one way of reading a layer that its shapes allow, if any.
///
/// Settings choose layers by Python's regular expressions and class names. Shapes tell as much, and cannot be stale.
fn only<T: PartialEq>(fitting: impl IntoIterator<Item = T>) -> Result<Option<T>> {
    let mut fitting = fitting.into_iter();
    let first = fitting.next();
    if fitting.all(|other| Some(other) == first) { Ok(first) } else { Err(LayerProblem::Ambiguous) }
}

fn variant(name: String) -> LayerProblem {
    LayerProblem::Variant(name)
}

fn mismatch(cause: String) -> LayerProblem {
    LayerProblem::Mismatch(cause)
}
