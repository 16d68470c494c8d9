//! The kernels that read or write a file's own layout.

use kukri::cuda::kernels::Kernel;
use kukri::cuda::kernels::packed::{self, Layout, Lookup};
use kukri::{DType, Format};

/// Between them they have each order of columns, each alignment of blocks, and the largest tile.
const FORMATS: [Format; 7] =
    [Format::Q8_0, Format::Q4_K, Format::Q6_K, Format::MXFP4, Format::IQ3_S, Format::TQ1_0, Format::Dense(DType::F32)];

/// The kernels of each use, with its name.
pub fn uses() -> Vec<(String, Vec<Kernel>)> {
    let of = |format: Format| {
        let layout = Layout::new(format);
        let lookup = |raw, y| packed::Kernel::Lookup(Lookup { layout, raw, y });
        let packed = [packed::Kernel::Pack(layout), packed::Kernel::Unpack(layout), lookup(false, DType::F32)];
        [
            (format.to_string(), packed.map(Kernel::Packed).to_vec()),
            (format!("{format}::raw"), vec![Kernel::Packed(lookup(true, DType::F16))]),
        ]
    };
    FORMATS.map(of).concat()
}
