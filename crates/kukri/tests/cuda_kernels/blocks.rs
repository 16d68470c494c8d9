//! The kernels that read or write a file's own layout.

use kukri::cuda::kernels::Kernel;
use kukri::cuda::kernels::linear::{Addresses, Call, Gpu, Problem, raw, raw::RawCall};
use kukri::cuda::kernels::packed::{self, Layout, Lookup};
use kukri::ops::{LinearOp, LookupOp, View, WeightView};
use kukri::{DType, Format, Precision};

/// Between them they have each order of columns, each alignment of blocks, and the largest tile.
const FORMATS: [Format; 7] =
    [Format::Q8_0, Format::Q4_K, Format::Q6_K, Format::MXFP4, Format::IQ3_S, Format::TQ1_0, Format::Dense(DType::F32)];

/// The kernels of each use, with its name.
pub fn uses(gpu: &Gpu) -> Vec<(String, Vec<Kernel>)> {
    let of = |format: Format| {
        let layout = Layout::new(format);
        let lookup = |raw, y| packed::Kernel::Lookup(Lookup { layout, raw, y });
        let expand = |raw| Kernel::Packed(packed::Kernel::Expand(Lookup { layout, raw, y: DType::Bf16 }));
        let packed = [packed::Kernel::Unpack(layout), lookup(false, DType::F32)];
        [
            (format.to_string(), packed.map(Kernel::Packed).to_vec()),
            (format!("{format}::raw"), vec![Kernel::Packed(lookup(true, DType::F16))]),
            (format!("{format}::expand"), [false, true].map(expand).to_vec()),
            (format!("{format}::convert"), conversions(format)),
            (format!("{format}::raw_m1"), product(format, 1, gpu)),
            (format!("{format}::raw_m16"), product(format, 16, gpu)),
        ]
    };
    FORMATS.map(of).concat()
}

fn conversions(format: Format) -> Vec<Kernel> {
    let shape = [4096, 4096];
    let (blocks, tiles) =
        (WeightView::contiguous(format, &shape).unwrap(), WeightView::packed(format, &shape).unwrap());
    let y = View::contiguous(DType::Bf16, &shape).unwrap();
    let halves = [blocks, tiles].map(|weight| raw::expand(&LookupOp::new(weight, None, &y).unwrap(), 0, 0));
    halves.into_iter().flatten().chain([raw::pack(&blocks, 0, shape[0], true)]).map(|launch| launch.kernel).collect()
}

fn product(format: Format, m: u32, gpu: &Gpu) -> Vec<Kernel> {
    let problem = Problem {
        layout: Layout::new(format),
        even_scales: false,
        x: DType::F32,
        m,
        n: 4096,
        k: 14336,
        precision: Precision::Fast,
        gated: false,
        among_others: false,
    };
    let op = Call::plain(&problem, DType::F32).op;
    let weight = WeightView::contiguous(format, &op.weight.shape()).expect("the shape suits the format");
    let raw = RawCall::new(&LinearOp { weight, ..op }, Addresses::default());
    raw.call.kernels(&raw.plan(&raw.call, gpu)).collect()
}
