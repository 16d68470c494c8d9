//! Every kernel by name, and what launching one takes.

use crate::arguments::{Argument, Scalars};
use crate::linear::{ExactKernel, PipelinedKernel, Routing, Staging, multistage, raw};
use crate::{Architecture, Target, attention, ceilings, compile, layer, packed, portable, quantize};

/// All that a kernel's source depends on. Sizes and addresses are arguments, and not part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Packed(packed::Kernel),
    Raw(raw::Kernel),
    Quantize(quantize::Kernel),
    Layer(layer::Kernel),
    Attention(attention::Kernel),
    Stage(Staging),
    Route(Routing),
    Pipelined(PipelinedKernel),
    Multistage(multistage::Kernel),
    Exact(ExactKernel),
    Portable(portable::Kernel),
    ReadCeiling,
    MultiplyCeiling,
    F32Ceiling,
}

/// What the compiler and the launch must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub name: &'static str,
    pub threads: u32,
    /// Blocks in a cluster.
    pub cluster: u32,
    /// The most that a thread may have.
    pub registers: u32,
    /// Slices that the kernel takes.
    pub buffers: usize,
    /// Whether its warps trade registers, for which each thread must start with all of `registers`.
    pub trades_registers: bool,
}

impl Shape {
    /// For `resident` blocks on a multiprocessor, each quarter of which has its own 16,384 registers.
    pub(crate) fn new(name: &'static str, threads: u32, resident: u32) -> Shape {
        let warps = (threads / 32 * resident).div_ceil(4);
        let registers = ((16 << 10) / 32 / warps / 8 * 8).min(255);
        Shape { name, threads, cluster: 1, registers, buffers: 0, trades_registers: false }
    }
}

impl Kernel {
    pub fn shape(&self) -> Shape {
        match self {
            Kernel::Packed(kernel) => kernel.shape(),
            Kernel::Raw(kernel) => kernel.shape(),
            Kernel::Quantize(kernel) => kernel.shape(),
            Kernel::Layer(kernel) => kernel.shape(),
            Kernel::Attention(kernel) => kernel.shape(),
            Kernel::Stage(kernel) => kernel.shape(),
            Kernel::Route(kernel) => kernel.shape(),
            Kernel::Pipelined(kernel) => kernel.shape(),
            Kernel::Multistage(kernel) => kernel.shape(),
            Kernel::Portable(kernel) => kernel.shape(),
            Kernel::Exact(_) => ExactKernel::shape(),
            Kernel::ReadCeiling => Shape::new("kukri_read_ceiling", ceilings::THREADS, 1),
            Kernel::MultiplyCeiling => Shape::new("kukri_multiply_ceiling", ceilings::THREADS, 1),
            Kernel::F32Ceiling => Shape::new("kukri_f32_ceiling", ceilings::THREADS, 1),
        }
    }

    /// Whether the kernel builds for [`crate::Target::Portable`].
    pub fn is_portable(&self) -> bool {
        matches!(self, Kernel::Packed(_) | Kernel::Quantize(_) | Kernel::Layer(_) | Kernel::Portable(_))
    }

    /// CUDA C++ that needs no header.
    pub fn cuda_source(&self, architecture: Architecture) -> String {
        compile::cuda_source(compile::define(self, Target::Cuda, Some(architecture)), self.shape())
    }

    /// Metal Shading Language and its bytes of threadgroup memory, if the kernel is portable.
    pub fn metal_source(&self, gpu: portable::Gpu) -> Option<(String, usize)> {
        self.is_portable().then(|| compile::metal_source(compile::define(self, Target::Portable(gpu), None)))
    }
}

/// Rows of bytes along up to three axes, as the copy engine sees them, with zeros past the edges.
///
/// One copy moves a box: a line from each of some rows, swizzled by 128 bytes.
#[derive(Clone, Debug)]
pub struct TensorMap {
    pub address: u64,
    /// The bytes of a row come first.
    pub lengths: Vec<u64>,
    pub box_lengths: Vec<u32>,
    /// In bytes, for each axis.
    pub strides: Vec<u64>,
}

impl TensorMap {
    /// One quarter of halves.
    pub const LINE_BYTES: u32 = packed::QUARTER * 2;
    pub(crate) const MAX_STRIDE: u64 = 1 << 40;

    /// Each of `axes` has a length, a stride and a length in the box.
    pub(crate) fn new(address: u64, row_bytes: u64, axes: &[(u64, u64, u32)]) -> TensorMap {
        TensorMap {
            address,
            lengths: [row_bytes].into_iter().chain(axes.iter().map(|axis| axis.0)).collect(),
            box_lengths: [TensorMap::LINE_BYTES].into_iter().chain(axes.iter().map(|axis| axis.2)).collect(),
            strides: axes.iter().map(|axis| axis.1).collect(),
        }
    }
}

/// One launch. On CUDA its parameters are the tensor maps and a null pointer, or else the
/// [`Shape::buffers`] pointers, and then the scalars as one struct.
#[derive(Clone, Debug)]
pub struct Launch {
    pub kernel: Kernel,
    pub blocks: u32,
    pub shared_bytes: u32,
    pub tensor_maps: Vec<TensorMap>,
    pub scalars: Vec<u64>,
}

impl Launch {
    pub(crate) fn new(kernel: Kernel, blocks: u32, shared_bytes: u32, arguments: &impl Argument) -> Launch {
        Launch::of_several(kernel, blocks, shared_bytes, std::slice::from_ref(arguments))
    }

    /// For a kernel that declares as many.
    pub(crate) fn of_several(kernel: Kernel, blocks: u32, shared_bytes: u32, arguments: &[impl Argument]) -> Launch {
        let scalars = Scalars::of(arguments, compile::METADATA_WORDS);
        Launch { kernel, blocks, shared_bytes, tensor_maps: Vec::new(), scalars }
    }
}
