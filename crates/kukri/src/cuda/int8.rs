//! Keeps int8 activations away from the weights that they are too coarse for; see [`crate::rank`].

use super::backend::Cuda;
use super::weights::Packed;
use crate::backend::Storage;
use crate::rank::{self, MIN_ROWS, PROBES};
use crate::{DType, Device, Result, Tensor, Weight, linear};
use kukri_kernels::{linear::Kernels, packed::Layout};
use kukri_ops::WeightView;
use rayon::prelude::*;
use std::sync::Arc;

/// From here on the bound of 1e-2 is 5 deviations from the 6e-3 that groups of 64 cost.
const SAFE_RANK: f64 = 110.0;
/// The shortest group of any format that has an offset.
const GROUP: usize = 16;

impl Cuda {
    /// Stores a new weight. If this handle might give it int8 activations, it is first tried on random tokens.
    pub(super) fn judged(&self, packed: Packed, view: &WeightView) -> Result<Storage> {
        let storage = Storage::new(packed);
        if self.wants_int8() && Layout::new(view.format()).has_int8_product() {
            let device = Device(Arc::new(self.with_halves()));
            let weight = Weight { device, storage: storage.clone(), view: *view, order: None };
            let is_low = view.rows() >= MIN_ROWS && has_low_rank(&weight)?;
            storage.get::<Packed>().has_low_rank.get_or_init(|| is_low);
        }
        Ok(storage)
    }

    /// The handle for a product. A weight that was never tried gets int8 only where the caller asked for it.
    pub fn suited_to(&self, has_low_rank: Option<bool>) -> Cuda {
        let is_unfit = has_low_rank.unwrap_or(self.kernels == Kernels::Auto);
        if self.wants_int8() && is_unfit { self.with_halves() } else { self.clone() }
    }

    fn wants_int8(&self) -> bool {
        self.kernels.may_quantize(self.context().architecture)
    }

    fn with_halves(&self) -> Cuda {
        Cuda { kernels: Kernels::Mma, ..self.clone() }
    }
}

/// Of any matrix in the stack.
fn has_low_rank(weight: &Weight) -> Result<bool> {
    let ([n, k], stack) = (weight.shape(), weight.stack());
    let mut values: Vec<f32> = (0..PROBES * k).map(rank::probe_value).collect();
    // Rounded activations do not meet a group's middle, so weights that merely lean to one side do not count.
    if weight.format().description().is_asymmetric() {
        for group in values.chunks_mut(GROUP) {
            let mean = group.iter().sum::<f32>() / GROUP as f32;
            group.iter_mut().for_each(|value| *value -= mean);
        }
    }
    let probes = Tensor::from_f32(&weight.device, &values, &[PROBES, k], DType::F32)?;
    let strides = [&[0; 2][..stack.len()], &[k, 1]].concat();
    let results = linear(&probes.as_strided(&[stack, &[PROBES, k]].concat(), &strides, 0)?, weight)?.to_f32()?;
    Ok(results.par_chunks(PROBES * n).any(|matrix| rank::is_low(&matrix.chunks(n).collect::<Vec<_>>(), SAFE_RANK)))
}
