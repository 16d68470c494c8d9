//! The kernels that read or write a file's own layout.

use kukri::Format;
use kukri::cuda::kernels::{Kernel, packed};

/// The kernels of each use, with its name.
pub fn uses() -> Vec<(String, Vec<Kernel>)> {
    let of = |format: Format| {
        let kernels = [packed::Kernel::Pack, packed::Kernel::Unpack, packed::Kernel::Dequantize];
        (format.to_string(), kernels.map(|kernel| Kernel::Packed(kernel(packed::Layout::new(format)))).to_vec())
    };
    [Format::Q4_0, Format::Q8_0, Format::Q4_K, Format::Q6_K].map(of).to_vec()
}
