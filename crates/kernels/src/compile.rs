//! From a [`Kernel`] to source text, with no device. All use of CubeCL's compiler internals is here.

use crate::arguments::Argument;
use crate::linear::grouped::route;
use crate::linear::{Product, StageArguments, exact, stage};
use crate::{Architecture, Kernel, Launch, Shape, Target, ceilings, portable};
use cubecl::ir::{DeviceIdentity, DeviceProperties, HardwareProperties, MemoryDeviceProperties, features::Features};
use cubecl::prelude::*;
use cubecl::server::{Handle, KernelArguments, MetadataBindingInfo};
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::{Cuda, Metal};
use cubecl_runtime::compiler::Compiler;
use std::collections::HashMap;

/// CubeCL appends the buffers' lengths, and three words for each tensor map, to the scalars. No kernel reads them,
/// but the driver copies them.
pub const METADATA_WORDS: usize = 18;

pub fn slice<T: CubePrimitive>(builder: &mut KernelBuilder) -> NativeExpand<[T]> {
    <[T] as LaunchArg>::expand(&BufferCompilationArg { inplace: None }, builder)
}

/// CUDA has an `architecture`.
pub fn define(kernel: &Kernel, target: Target, architecture: Option<Architecture>) -> KernelDefinition {
    let shape = kernel.shape();
    let index = if target == Target::Cuda { AddressType::U64 } else { AddressType::U32 };
    let mut settings = KernelSettings::new(*CubeDim::new_1d(shape.threads), ExecutionMode::Unchecked, index);
    if shape.cluster > 1 {
        settings = settings.cluster_dim(*CubeDim::new_1d(shape.cluster));
    }
    let mut builder = KernelBuilder::new(settings.kernel_name(shape.name));
    builder.device_properties(&properties(target, architecture));
    let b = &mut builder;
    if target != Target::Cuda {
        let (last_row, _padding) = <(f32, f32)>::declare(b);
        end_spare_blocks::expand(&b.scope, last_row);
    }
    match *kernel {
        Kernel::Portable(kernel) => kernel.define(b, target),
        Kernel::Packed(kernel) => kernel.define(b, target),
        Kernel::Raw(kernel) => kernel.define(b),
        Kernel::Quantize(kernel) => kernel.define(b, target),
        Kernel::Layer(kernel) => kernel.define(b, target),
        Kernel::Attention(kernel) => kernel.define(b),
        Kernel::Stage(kernel) => {
            let arguments = StageArguments::declare(b);
            stage::stage::expand(&b.scope, &arguments, kernel);
        }
        Kernel::Route(kernel) => {
            let arguments = route::Route::declare(b);
            route::route::expand(&b.scope, &arguments, kernel);
        }
        Kernel::Pipelined(kernel) => kernel.define(b),
        Kernel::Multistage(kernel) => kernel.define(b),
        Kernel::Exact(kernel) => {
            let (tiles, codebook, product) = (slice(b), slice(b), Product::declare(b));
            exact::exact::expand(&b.scope, &tiles, &codebook, &product, kernel);
        }
        Kernel::ReadCeiling => {
            let probe = ceilings::Probe::declare(b);
            ceilings::read_memory::expand(&b.scope, &probe);
        }
        Kernel::F32Ceiling => {
            let probe = ceilings::Probe::declare(b);
            ceilings::multiply_floats::expand(&b.scope, &probe);
        }
        Kernel::MultiplyCeiling => {
            let probe = ceilings::Probe::declare(b);
            ceilings::multiply_noise::expand(&b.scope, &probe, architecture.is_some_and(Architecture::has_wgmma));
        }
    }
    builder.build()
}

/// The last row of a portable grid may have too many.
#[cube]
fn end_spare_blocks(last_row: f32) {
    if CUBE_POS_Y + 1 == CUBE_COUNT_Y && CUBE_POS_X >= u32::cast_from(last_row) {
        terminate!();
    }
}

pub fn cuda_source(definition: KernelDefinition, shape: Shape) -> String {
    let supports_features = CppSupportedFeatures { grid_constants: true, clusters: true, ..Default::default() };
    let options = CompilationOptions { supports_features, ..Default::default() };
    let source = CppCompiler::<Cuda>::default().compile(definition, &options).expect("every kernel lowers").source;
    // CubeCL cannot cap the registers.
    let bounds = format!("__launch_bounds__({})", shape.threads);
    renumbered(&source).replace(&bounds, &format!("__maxnreg__({})", shape.registers))
}

/// Numbers the variables, which are `v7` or `name_v7`, in the order of their first use.
///
/// CubeCL numbers a kernel's arrays of shared memory in the order of a hash map. The text would then differ from one
/// process to the next, and miss the cache.
fn renumbered(source: &str) -> String {
    let (mut numbers, mut text) = (HashMap::new(), String::with_capacity(source.len()));
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    // Inline PTX has such words too.
    let mut is_quoted = false;
    for part in source.split_inclusive(is_separator) {
        let word = part.trim_end_matches(is_separator);
        let stem = word.trim_end_matches(|c: char| c.is_ascii_digit());
        if !is_quoted && stem.len() < word.len() && (stem == "v" || stem.ends_with("_v")) {
            let count = numbers.len();
            text.extend([stem, &numbers.entry(word).or_insert(count).to_string(), &part[word.len()..]]);
        } else {
            text.push_str(part);
        }
        is_quoted ^= part.ends_with('"');
    }
    text
}

pub fn metal_source(definition: KernelDefinition) -> (String, usize) {
    let options = CompilationOptions::default();
    let kernel = CppCompiler::<Metal>::default().compile(definition, &options).expect("every portable kernel lowers");
    (kernel.source, kernel.shared_memory_size)
}

/// CubeCL wants a device's description. These kernels ask it only for matrices, and for clusters; see [`crate::ptx`].
fn properties(target: Target, architecture: Option<Architecture>) -> DeviceProperties {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 32,
        max_shared_memory_size: usize::MAX,
        max_cube_count: (i32::MAX as u32, 65535, 65535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let identity = DeviceIdentity { name: "kukri".into(), fingerprint: "kukri".into(), physical: None };
    let memory = MemoryDeviceProperties::new(u64::MAX, 256);
    let mut features =
        Features { cube_cluster: architecture.is_some_and(Architecture::has_dependent_launch), ..Default::default() };
    if let Target::Portable(portable::Gpu { matrices: Some(matrices), .. }) = target {
        features.matmul.cmma.insert(matrices.config());
    }
    DeviceProperties::new(features, memory, hardware, cubecl::profile::TimingMethod::Device, identity)
}

/// A portable kernel, as CubeCL's own runtimes take it.
struct Portable(Kernel, portable::Gpu);

impl KernelMetadata for Portable {
    fn id(&self) -> KernelId {
        let threads = *CubeDim::new_1d(self.0.shape().threads);
        KernelId::new::<Self>().cube_dim(threads).mode(ExecutionMode::Unchecked).info((self.0, self.1))
    }

    fn address_type(&self) -> ElemType {
        AddressType::U32.unsigned_type()
    }
}

impl CubeKernel for Portable {
    fn define(&self) -> KernelDefinition {
        tracing::debug!(target: "kukri", "compiling {:?}", self.0);
        define(&self.0, Target::Portable(self.1), None)
    }
}

impl Launch {
    /// Queues a portable kernel on one of CubeCL's runtimes.
    ///
    /// # Safety
    /// `buffers` are the ones that the launch's constructor names, each large enough.
    pub unsafe fn run_on(&self, client: &Client, gpu: portable::Gpu, buffers: &[Handle]) {
        assert!(self.kernel.is_portable(), "{:?} runs on CUDA only", self.kernel);
        let (width, height) = (self.blocks.min(portable::GRID_SIDE), self.blocks.div_ceil(portable::GRID_SIDE));
        // Floats lie first among the scalars, so two more move none of the others out of line.
        let last_row = (self.blocks - height.saturating_sub(1) * width) as f32;
        let data = [&[u64::from(last_row.to_bits())], &self.scalars[..]].concat();
        let info = MetadataBindingInfo { dynamic_metadata_offset: data.len(), data };
        let bindings = buffers.iter().map(|handle| handle.clone().binding()).collect();
        let arguments = KernelArguments::new().with_buffers(bindings).with_info(info);
        client.launch(Box::new(Portable(self.kernel, gpu)), CubeCount::new_2d(width, height), arguments);
    }
}
