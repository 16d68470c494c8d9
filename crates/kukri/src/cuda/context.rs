//! One GPU: its driver context, its memory pool, its loaded kernels and its plans. It lives as long as the process.

use super::blas::Library;
use super::compiler::{cache_folder, compile_for};
use super::eager::Remembered;
use super::error::{During, Error, query};
use super::memo::Memo;
use super::planner::Planner;
use super::prepared::{config, launch_attribute};
use crate::{DeviceId, DeviceInfo};
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUfunction_attribute as FunctionAttribute};
use cudarc::driver::{result, sys};
use kukri_kernels::linear::{Gpu, Kernels};
use kukri_kernels::{Architecture, Kernel, attention};
use std::collections::HashMap;
use std::ffi::CString;
use std::sync::{Arc, Mutex, OnceLock};

const OLDEST_DRIVER: i32 = 12080;
/// Freed memory that the pool keeps for reuse; the rest returns to the system.
const POOL_RESERVE_BYTES: u64 = 1 << 30;

/// A handle of the driver's, which any thread may use.
#[derive(Clone, Copy)]
pub(super) struct Handle<T>(pub T);

// SAFETY: the driver is thread-safe, and these handles are never dereferenced here.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

pub(super) type Function = Handle<sys::CUfunction>;
type FunctionCell = OnceLock<Result<Function, Error>>;

pub(super) struct Context {
    pub info: DeviceInfo,
    pub architecture: Architecture,
    device: sys::CUdevice,
    raw: Handle<sys::CUcontext>,
    pub pool: Handle<sys::CUmemoryPool>,
    /// A cell for each kernel, so that different ones compile in parallel and none compiles twice.
    functions: Mutex<HashMap<Kernel, Arc<FunctionCell>>>,
    gpu: OnceLock<Gpu>,
    pub planner: Mutex<Arc<Planner>>,
    pub cublas: Library,
    pub products: Remembered,
    pub attention_plans: Memo<(attention::Problem, Kernels), attention::Plan>,
}

/// While this lives, the thread's driver calls go to one context, and may run beside someone's graph capture.
pub(super) struct Bound {
    mode: sys::CUstreamCaptureMode,
    is_pushed: bool,
}

impl Drop for Bound {
    fn drop(&mut self) {
        // SAFETY: undoes what `Context::bind` did on this thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            if self.is_pushed {
                sys::cuCtxPopCurrent_v2(&mut std::ptr::null_mut());
            }
        }
    }
}

/// How many GPUs the driver sees.
pub(super) fn device_count() -> Result<usize, Error> {
    // SAFETY: the driver is called only once it is known to load, and writes one integer.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::NoDriver);
        }
        match sys::cuInit(0) {
            sys::CUresult::CUDA_ERROR_NO_DEVICE => return Ok(0),
            sys::CUresult::CUDA_ERROR_STUB_LIBRARY => return Err(Error::NoDriver),
            status => status.during("starting the driver")?,
        }
        let version = query("reading the driver's version", |out| sys::cuDriverGetVersion(out))?;
        if version < OLDEST_DRIVER {
            return Err(Error::OldDriver(version));
        }
    }
    Ok(result::device::get_count().during("counting GPUs")? as usize)
}

fn attribute(device: sys::CUdevice, attribute: Attribute) -> Result<u32, Error> {
    // SAFETY: the device came from the driver.
    Ok(unsafe { result::device::get_attribute(device, attribute) }.during("reading the GPU's properties")? as u32)
}

/// Those that the planner picks from by itself.
fn kernel_families(architecture: Architecture) -> Vec<&'static str> {
    match architecture {
        _ if !architecture.is_supported() => vec![],
        _ if architecture.has_wgmma() => vec!["streaming (mma.sync)", "tiled (wgmma)", "exact"],
        _ if architecture.prefers_int8() => vec!["multistage (mma.sync)", "multistage (int8)", "exact"],
        _ => vec!["multistage (mma.sync)", "exact"],
    }
}

impl Context {
    pub fn open(index: usize) -> Result<Context, Error> {
        let count = device_count()?;
        if index >= count {
            return Err(Error::NoDevice { index, count });
        }
        let device = result::device::get(index as i32).during("opening the GPU")?;
        let architecture = Architecture {
            major: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            minor: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        };
        // SAFETY: the device came from the driver, and zeros are the defaults of the pool's properties.
        unsafe {
            let info = DeviceInfo {
                id: DeviceId::Cuda(index),
                name: result::device::get_name(device).during("reading the GPU's name")?,
                compute_capability: Some((architecture.major, architecture.minor)),
                processors: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                memory_bytes: result::device::total_mem(device).during("reading the GPU's memory size")? as u64,
                cache_bytes: attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
                kernels: kernel_families(architecture),
            };
            let raw = Handle(result::primary_ctx::retain(device).during("opening the GPU")?);
            let mut properties: sys::CUmemPoolProps = std::mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            properties.location.type_ = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
            properties.location.id = index as i32;
            let pool = query("creating a memory pool", |out| sys::cuMemPoolCreate(out, &properties))?;
            let (threshold, mut reserve) =
                (sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, POOL_RESERVE_BYTES);
            sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut reserve).cast()).during("creating a memory pool")?;
            let (functions, gpu, cublas, products, attention_plans) = Default::default();
            let (pool, planner) = (Handle(pool), Mutex::new(Arc::new(Planner::load(&info.name))));
            Ok(Context {
                info,
                architecture,
                device,
                raw,
                pool,
                functions,
                gpu,
                planner,
                cublas,
                products,
                attention_plans,
            })
        }
    }

    pub fn bind(&self) -> Result<Bound, Error> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the context is retained for ever.
        unsafe {
            let is_pushed = query("selecting the GPU", |out| sys::cuCtxGetCurrent(out))? != self.raw.0;
            if is_pushed {
                sys::cuCtxPushCurrent_v2(self.raw.0).during("selecting the GPU")?;
            }
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
            Ok(Bound { mode, is_pushed })
        }
    }

    /// Compiles and loads a kernel on its first use.
    pub fn function(&self, kernel: &Kernel) -> Result<Function, Error> {
        let cell = self.functions.lock().unwrap().entry(*kernel).or_default().clone();
        // A failure is forgotten, since its cause may pass: loading takes GPU memory.
        cell.get_or_init(|| self.load(kernel)).clone().inspect_err(|_| {
            self.functions.lock().unwrap().remove(kernel);
        })
    }

    fn check_supported(&self) -> Result<(), Error> {
        let (name, Architecture { major, minor }) = (self.info.name.clone(), self.architecture);
        if self.architecture.is_supported() { Ok(()) } else { Err(Error::Unsupported { name, major, minor }) }
    }

    fn load(&self, kernel: &Kernel) -> Result<Function, Error> {
        self.check_supported()?;
        let compiled = compile_for(self.architecture, kernel, cache_folder().as_deref())?;
        let shape = kernel.shape();
        let name = CString::new(shape.name).expect("a name holds no zero byte");
        let settings = [
            (FunctionAttribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self.block_shared_bytes()?),
            // Kernels that divide L1 differently cannot share a multiprocessor.
            (FunctionAttribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ];
        let _bound = self.bind()?;
        // SAFETY: the image is NVRTC's output, and the module is never unloaded.
        unsafe {
            let module = result::module::load_data(compiled.cubin.as_ptr().cast()).during("loading a kernel")?;
            let function = result::module::get_function(module, name).during("loading a kernel")?;
            for (setting, value) in settings {
                sys::cuFuncSetAttribute(function, setting, value as i32).during("loading a kernel")?;
            }
            if shape.cluster as usize > Gpu::MAX_CLUSTER {
                let wide = FunctionAttribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
                sys::cuFuncSetAttribute(function, wide, 1).during("loading a kernel")?;
            }
            // Warps that trade registers would wait for ever for ones that the block never had.
            let count = FunctionAttribute::CU_FUNC_ATTRIBUTE_NUM_REGS;
            let registers = query("loading a kernel", |out| sys::cuFuncGetAttribute(out, count, function))? as u32;
            if shape.trades_registers && registers != shape.registers {
                let cause = format!("it got {registers} registers, not {}", shape.registers);
                return Err(Error::Compile { kernel: shape.name, cause });
            }
            Ok(Handle(function))
        }
    }

    fn block_shared_bytes(&self) -> Result<u32, Error> {
        attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    /// What the planner needs to know.
    pub fn gpu(&self, kernels: Kernels) -> Result<Gpu, Error> {
        let gpu = match self.gpu.get() {
            Some(&gpu) => gpu,
            None => self.describe().map(|gpu| *self.gpu.get_or_init(|| gpu))?,
        };
        let Architecture { major, minor } = self.architecture;
        gpu.with_kernels(kernels).ok_or_else(|| Error::NotHopper { name: self.info.name.clone(), major, minor })
    }

    fn describe(&self) -> Result<Gpu, Error> {
        self.check_supported()?;
        let gpu = Gpu {
            architecture: self.architecture,
            kernels: Kernels::Auto,
            multiprocessors: self.info.processors as u32,
            shared_bytes: attribute(self.device, Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR)?,
            l2_bytes: self.info.cache_bytes as u32,
            clusters: if self.architecture.has_wgmma() { self.count_clusters()? } else { Default::default() },
        };
        tracing::debug!(target: "kukri", "{gpu:?}");
        Ok(gpu)
    }

    /// A cluster stays within one group of multiprocessors, whose sizes vary from chip to chip.
    fn count_clusters(&self) -> Result<[u32; Gpu::MAX_CLUSTER], Error> {
        let probe = self.function(&Kernel::ReadCeiling)?;
        let _bound = self.bind()?;
        let mut clusters = [0; Gpu::MAX_CLUSTER];
        for (size, count) in (1..).zip(&mut clusters) {
            let mut cluster = launch_attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
            (cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z) = (size, 1, 1);
            let config = config(size, 32, self.block_shared_bytes()?, std::ptr::null_mut(), Some(&mut cluster));
            // SAFETY: the configuration and its attribute outlive the call.
            *count =
                unsafe { query("counting clusters", |out| sys::cuOccupancyMaxActiveClusters(out, probe.0, &config))? }
                    as u32;
        }
        Ok(clusters)
    }
}
