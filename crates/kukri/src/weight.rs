//! Quantized weights on a device.

use crate::backend::Storage;
use crate::{DType, Device, Format, Matrix, Result, Tensor};
use kukri_ops::MAX_EXTENT;
use std::fmt;

/// An immutable N x K quantized matrix, packed for its device. Clones share its memory.
#[derive(Clone)]
pub struct Weight {
    pub(crate) device: Device,
    pub(crate) storage: Storage,
    format: Format,
    shape: [usize; 2],
}

impl Weight {
    /// Copies `matrix` to the device. Its bits are rearranged for the kernels, never requantized.
    pub fn new(device: &Device, matrix: &Matrix) -> Result<Weight> {
        let shape = [matrix.rows(), matrix.columns()];
        let extent = shape[0].max(shape[1]);
        if extent > MAX_EXTENT {
            return Err(kukri_ops::Error::TooLarge { what: "a side of the weight", extent, limit: MAX_EXTENT }.into());
        }
        Ok(Weight { device: device.clone(), storage: device.0.pack(matrix)?, format: matrix.format(), shape })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn format(&self) -> Format {
        self.format
    }

    /// `[N, K]`: outputs, then inputs.
    pub fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The matrix that this weight was made from, byte for byte.
    pub fn to_matrix(&self) -> Result<Matrix<'static>> {
        let [rows, columns] = self.shape;
        Ok(Matrix::new(self.format, rows, columns, self.device.0.unpack(&self.storage)?)?)
    }

    /// The exact values, as an N x K tensor of f32.
    pub fn dequantize(&self) -> Result<Tensor> {
        let values = Tensor::unwritten(&self.device, &self.shape, DType::F32)?;
        self.device.0.dequantize(&self.storage, &values.storage)?;
        Ok(values)
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Weight({}, {:?}, {})", self.format, self.shape, self.device.id())
    }
}
