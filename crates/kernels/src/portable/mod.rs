//! The kernels that only Metal and Vulkan run, and their planners. The layer operations and packing are CUDA's own.
//!
//! A planner takes each buffer's *address*, which is only a name for it, and gives each launch those of its buffers.

pub mod attention;
pub mod ceilings;
pub mod gemm;
mod knobs;
pub mod product;
pub mod splice;
mod values;

pub use knobs::{Knob, Knobs};

use crate::{Launch, Shape, Target};
use cubecl::ir::{ElemType, FloatKind, features::MmaConfig};
use cubecl::prelude::KernelBuilder;

/// A launch's buffer may start at a multiple of this within another. No driver asks for more.
pub const BINDING_ALIGNMENT: usize = 256;
/// The most blocks along a side of a grid.
pub const GRID_SIDE: u32 = 65_535;

/// What a kernel's source may depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gpu {
    /// The driver picks each kernel's plane from this range, and does not say which. The least is 8 or more.
    pub least_plane: u32,
    pub widest_plane: u32,
    /// For a block.
    pub shared_bytes: u32,
    /// Arithmetic in f16.
    pub has_halves: bool,
    pub matrices: Option<Matrices>,
}

/// Square cooperative matrices of f16, with sums of f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// 8 or 16.
    pub side: u32,
    /// Whether they load only from arrays of their own type, as Metal's do.
    pub are_typed: bool,
}

impl Matrices {
    /// As CubeCL lists them.
    pub fn config(self) -> MmaConfig {
        let (half, side) = (ElemType::Float(FloatKind::F16), self.side);
        MmaConfig { a_type: half, b_type: half, cd_type: ElemType::Float(FloatKind::F32), m: side, k: side, n: side }
    }
}

impl Gpu {
    pub const APPLE: Gpu = Gpu {
        least_plane: 32,
        widest_plane: 32,
        shared_bytes: 32 << 10,
        has_halves: true,
        matrices: Some(Matrices { side: 8, are_typed: true }),
    };
    /// What every supported GPU has.
    pub const LEAST: Gpu =
        Gpu { least_plane: 8, widest_plane: 64, shared_bytes: 32 << 10, has_halves: false, matrices: None };

    /// The threads of a *crew*, which holds one or more whole planes, whichever the driver picks.
    ///
    /// If there are several, each multiplies all of the crew's matrices, and they store the same values.
    pub(crate) fn crew(self) -> u32 {
        self.widest_plane.max(32)
    }

    /// Whether a plane's barrier serves its crew.
    pub(crate) fn crews_are_planes(self) -> bool {
        self.least_plane == self.crew()
    }
}

/// Launches that run in order, each with the addresses of its buffers.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub launches: Vec<(Launch, Vec<u64>)>,
    pub scratch_bytes: usize,
}

impl Program {
    /// The address of the scratch. An operand's is a higher multiple of it.
    pub const SCRATCH: u64 = 1 << 32;

    pub fn single(launch: Launch, buffers: impl Into<Vec<u64>>) -> Program {
        Program { launches: vec![(launch, buffers.into())], scratch_bytes: 0 }
    }

    /// The address of some more bytes of scratch, which may hold anything.
    pub fn reserve(&mut self, bytes: usize) -> u64 {
        let address = Program::SCRATCH + self.scratch_bytes as u64;
        self.scratch_bytes += bytes.max(1).next_multiple_of(BINDING_ALIGNMENT);
        address
    }

    pub fn push(&mut self, launch: Launch, buffers: impl Into<Vec<u64>>) {
        self.launches.push((launch, buffers.into()));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Splice,
    Route,
    Stage(product::Staging),
    Product(product::Kernel),
    Attention(attention::Kernel),
    Merge(attention::Merge),
    Gemm(gemm::Gemm),
    Ceiling(ceilings::Probe),
}

impl Kernel {
    pub(crate) fn shape(self) -> Shape {
        let (name, threads) = match self {
            Kernel::Splice => ("kukri_splice", splice::THREADS),
            Kernel::Route => ("kukri_sort_tokens", product::route::THREADS),
            Kernel::Stage(kernel) => ("kukri_stage_tokens", kernel.threads),
            Kernel::Product(kernel) => ("kukri_product", kernel.tile.threads()),
            Kernel::Attention(kernel) => ("kukri_attention", kernel.tile.threads()),
            Kernel::Merge(_) => ("kukri_merge_splits", attention::Merge::THREADS),
            Kernel::Gemm(_) => ("kukri_gemm", gemm::THREADS),
            Kernel::Ceiling(_) => ("kukri_ceiling", crate::ceilings::THREADS),
        };
        Shape::new(name, threads, 1)
    }

    pub(crate) fn define(self, builder: &mut KernelBuilder, target: Target) {
        match self {
            Kernel::Splice => splice::define(builder, target),
            Kernel::Route => product::route::define(builder),
            Kernel::Stage(kernel) => kernel.define(builder, target),
            Kernel::Product(kernel) => kernel.define(builder, target),
            Kernel::Attention(kernel) => kernel.define(builder, target),
            Kernel::Merge(kernel) => kernel.define(builder, target),
            Kernel::Gemm(kernel) => kernel.define(builder, target),
            Kernel::Ceiling(kernel) => kernel.define(builder, target),
        }
    }

    fn launch(self, blocks: usize, arguments: &impl crate::arguments::Argument) -> Launch {
        Launch::new(crate::Kernel::Portable(self), blocks as u32, 0, arguments)
    }
}
