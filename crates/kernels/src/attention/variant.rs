//! What a kernel is compiled for, besides its tile.

use crate::packed::Layout;
use kukri_formats::{DType, Format};

/// The rows of the queries, the keys, the values or the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    pub format: Format,
    /// Values in a row.
    pub size: u32,
    /// Whether the rows are dense, have no gaps and start on multiples of 16 bytes.
    pub aligned: bool,
}

/// How a cache reaches shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// Asynchronously, as it is.
    Copied,
    /// Through registers, when it is needed.
    Converted,
    /// Asynchronously as blocks, which the same warp then decodes.
    Decoded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mask {
    pub dtype: DType,
    /// Whether a summary stands for several tiles of keys; see `survey`.
    pub is_coarse: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    pub q: Operand,
    pub k: Operand,
    pub v: Operand,
    /// Absent where the kernel writes partial results, for another to combine.
    pub y: Option<Operand>,
    pub mask: Option<Mask>,
    /// ALiBi's slope multiplies the distance, or the mask.
    pub sloped_distance: bool,
    pub sloped_mask: bool,
    pub capped: bool,
}

impl Variant {
    /// Whether the keys or the values take `route`.
    pub(super) fn takes(self, route: Route) -> bool {
        self.k.route() == route || self.v.route() == route
    }
}

impl Operand {
    pub(crate) fn dense(self) -> Option<DType> {
        if let Format::Dense(dtype) = self.format { Some(dtype) } else { None }
    }

    /// The type in which a cache, and what it is multiplied by, reach the tensor cores.
    pub(super) fn half(self) -> DType {
        if self.dense() == Some(DType::Bf16) { DType::Bf16 } else { DType::F16 }
    }

    /// Whether each row needs a power of two of its own to fit `half`.
    pub(super) fn is_scaled_for(self, half: DType) -> bool {
        half == DType::F16 && self.dense().is_some_and(|dtype| dtype != half)
    }

    pub(super) fn is_scaled(self) -> bool {
        self.is_scaled_for(self.half())
    }

    pub(super) fn route(self) -> Route {
        match self.dense() {
            None => Route::Decoded,
            Some(dtype) if self.aligned && dtype == self.half() => Route::Copied,
            Some(_) => Route::Converted,
        }
    }

    /// The power of two that keeps a quantized value within f16, whatever its scale and offset.
    pub(crate) fn gain(self) -> f32 {
        let description = self.format.description();
        let reach = description.magnitude().map_or(1, |magnitude| magnitude + u32::from(description.offset.is_some()));
        1.0 / reach.next_power_of_two() as f32
    }

    pub(crate) fn layout(self) -> Layout {
        Layout::new(self.format)
    }

    /// Whether the lanes of a quad can decode its rows for the tensor cores, a block each at a time.
    pub(super) fn suits_quads(self) -> bool {
        self.route() == Route::Decoded && self.size.is_multiple_of(4 * super::block::BLOCK)
    }

    /// In the cache.
    pub(super) fn row_bytes(self) -> u32 {
        self.format.row_bytes(self.size as usize).expect("a head is whole blocks") as u32
    }

    /// Of 16 columns, which is what a tensor core takes.
    pub(super) fn steps(self) -> u32 {
        self.size.div_ceil(16)
    }
}
