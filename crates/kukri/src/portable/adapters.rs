//! Finds and opens the devices of CubeCL's runtimes.

use super::Error;
use crate::{DeviceId, Result};
use cubecl::device::{MetalDevice, WgpuBackend, WgpuDevice, WgpuDeviceKind};
use cubecl::ir::features::TypeUsage;
use cubecl::ir::{ElemType, FloatKind, UIntKind};
use cubecl::prelude::Client;
use kukri_kernels::portable::{Gpu, Matrices};
use std::sync::LazyLock;

/// The widest block of a layer operation.
const THREADS: u32 = 1024;

pub(super) struct Adapter {
    pub id: DeviceId,
    pub client: Client,
    pub gpu: Gpu,
    /// The GPU and, on Vulkan, its driver.
    pub identity: String,
}

/// The GPUs, discrete ones first, and then a software rasterizer.
static VULKAN: LazyLock<Vec<WgpuDevice>> = LazyLock::new(|| {
    use WgpuDeviceKind::{Cpu, DiscreteGpu, IntegratedGpu, VirtualGpu};
    let like =
        |kind| cubecl::Device::enumerate(cubecl::Device::Wgpu(WgpuDevice::new(kind).on(WgpuBackend::Vulkan)).to_id());
    let device = |id| if let cubecl::Device::Wgpu(device) = cubecl::Device::from_id(id) { Some(device) } else { None };
    [DiscreteGpu(0), IntegratedGpu(0), VirtualGpu(0), Cpu].into_iter().flat_map(like).filter_map(device).collect()
});

/// The GPUs, or else the software rasterizers.
pub(crate) fn list(software: bool) -> Vec<DeviceId> {
    let metal = cubecl::Device::metal(MetalDevice::DefaultDevice).ok().filter(|_| !software).map(|_| DeviceId::Metal);
    let vulkan = VULKAN.iter().enumerate().filter(|(_, device)| (device.kind == WgpuDeviceKind::Cpu) == software);
    metal.into_iter().chain(vulkan.map(|(index, _)| DeviceId::Vulkan(index))).collect()
}

pub(super) fn open(id: DeviceId) -> Result<Adapter> {
    let (client, driver) = match id {
        DeviceId::Vulkan(index) => vulkan(id, index)?,
        _ if cfg!(target_os = "macos") => (
            cubecl::Device::metal(MetalDevice::DefaultDevice).map_err(|_| Error::NoDevice(id))?.client(),
            String::new(),
        ),
        _ => return Err(Error::NoMetal.into()),
    };
    let (hardware, features) = (&client.properties().hardware, client.features());
    let has = |element, usage| client.properties().type_usage(element).contains(usage);
    let stores = |kind| has(ElemType::UInt(kind), TypeUsage::Buffer);
    let needs = [
        (hardware.plane_size_min >= Gpu::LEAST.least_plane, "planes of 8 threads"),
        (hardware.plane_size_max <= Gpu::LEAST.widest_plane, "planes of at most 64 threads"),
        (hardware.max_units_per_cube >= THREADS, "groups of 1,024 threads"),
        (hardware.max_shared_memory_size >= Gpu::LEAST.shared_bytes as usize, "32 KiB of shared memory"),
        (stores(UIntKind::U8) && stores(UIntKind::U16), "8-bit and 16-bit storage"),
    ];
    if let Some((_, what)) = needs.into_iter().find(|(is_met, _)| !is_met) {
        return Err(Error::Lacks { device: id, what }.into());
    }
    let has_halves = has(ElemType::Float(FloatKind::F16), TypeUsage::Arithmetic);
    let kinds = [16, 8].map(|side| Matrices { side, are_typed: id == DeviceId::Metal });
    let gpu = Gpu {
        least_plane: hardware.plane_size_min,
        widest_plane: hardware.plane_size_max,
        shared_bytes: hardware.max_shared_memory_size.min(64 << 10) as u32,
        has_halves,
        matrices: kinds.into_iter().find(|kind| has_halves && features.matmul.cmma.contains(&kind.config())),
    };
    Ok(Adapter { id, identity: format!("{} {driver}", client.properties().identity.name), client, gpu })
}

#[cfg(not(feature = "vulkan"))]
fn vulkan(_id: DeviceId, _index: usize) -> Result<(Client, String)> {
    Err(Error::NoVulkan.into())
}

#[cfg(feature = "vulkan")]
fn vulkan(id: DeviceId, index: usize) -> Result<(Client, String)> {
    use cubecl::wgpu::{RuntimeOptions, Vulkan, WgpuInitError, try_init_setup};
    /// Without it CubeCL declares shared memory with the wrong type, which crashes a driver.
    const EXPLICIT_LAYOUT: &std::ffi::CStr = c"VK_KHR_workgroup_memory_explicit_layout";
    let device = VULKAN.get(index).ok_or(Error::NoDevice(id))?;
    let failed = |error: WgpuInitError| Error::Runtime { device: id, cause: error.to_string() };
    // A device is set up once in a process, so an earlier verdict is remembered.
    static LACKING: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());
    let driver = match try_init_setup::<Vulkan>(device, RuntimeOptions::try_default().map_err(failed)?) {
        Ok(setup) => {
            // SAFETY: the adapter is only asked what it has.
            let adapter = unsafe { setup.adapter.as_hal::<cubecl::wgpu::wgpu::hal::api::Vulkan>() };
            if !adapter.is_some_and(|it| it.physical_device_capabilities().supports_extension(EXPLICIT_LAYOUT)) {
                LACKING.lock().unwrap().push(index);
            }
            setup.adapter.get_info().driver_info
        }
        // The program's own CubeCL, or an attempt that failed later on, has opened it already.
        Err(WgpuInitError::Registration { .. }) => String::new(),
        Err(error) => return Err(failed(error).into()),
    };
    if LACKING.lock().unwrap().contains(&index) {
        return Err(Error::Lacks { device: id, what: EXPLICIT_LAYOUT.to_str().expect("it is ASCII") }.into());
    }
    let client = cubecl::Device::Wgpu(device.clone()).client();

    let what = "Vulkan 1.2 with buffer addresses and a memory model";
    if client.name() == "wgpu<spirv>" { Ok((client, driver)) } else { Err(Error::Lacks { device: id, what }.into()) }
}
