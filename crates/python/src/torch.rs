//! PyTorch's streams and allocator, through its Python interface alone, so that no version of it is built in.

use crate::array::{Element, Kind};
use crate::error::{detached, raise};
use kukri::cuda::Allocation;
use kukri::{Device, DeviceId};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{exceptions::PyRuntimeError, intern};
use std::{cell::Cell, collections::BTreeMap, sync::Mutex};

pub struct Torch {
    pub module: Py<PyAny>,
    pub tensor: Py<PyAny>,
    pub to_dlpack: Py<PyAny>,
    /// In the order of [`Element::ALL`].
    dtypes: Vec<Py<PyAny>>,
}

impl Torch {
    /// None until the program has imported it: one that uses NumPy alone never waits for it.
    pub fn imported(py: Python) -> PyResult<Option<&'static Torch>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let module = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?;
        let new = |module: Bound<PyAny>| {
            let item = |name| module.getattr(name).map(Bound::unbind);
            let dtypes = Element::ALL.into_iter().map(|element| item(element.name())).collect::<PyResult<_>>()?;
            let to_dlpack = py.import("torch.utils.dlpack")?.getattr("to_dlpack")?.unbind();
            PyResult::Ok(Torch { tensor: item("Tensor")?, to_dlpack, dtypes, module: module.unbind() })
        };
        module.filter(|module| !module.is_none()).map(|module| TORCH.get_or_try_init(py, || new(module))).transpose()
    }

    /// For a caller that has met a tensor.
    pub fn get(py: Python) -> PyResult<&'static Torch> {
        Torch::imported(py).map(|torch| torch.expect("tensors come from it"))
    }
}

/// A new contiguous tensor, on the current stream of its device, and its address.
pub fn empty<'py>(
    py: Python<'py>,
    [shape, strides]: [&[usize]; 2],
    element: Element,
    device: DeviceId,
) -> PyResult<(Bound<'py, PyAny>, u64)> {
    // Inductor's own way, which skips the dispatcher and so two thirds of the time, but knows only the current GPU.
    static QUICK: PyOnceLock<Option<[Py<PyAny>; 2]>> = PyOnceLock::new();
    let find = |module, name| Some(py.import(module).ok()?.getattr(name).ok()?.unbind());
    let both = || Some([find("torch._C", "_cuda_getDevice")?, find("torch._C._dynamo.guards", "_empty_strided_cuda")?]);
    let tensor = match (device, QUICK.get_or_init(py, both)) {
        (DeviceId::Cuda(gpu), Some([current, new])) if current.bind(py).call0()?.extract::<usize>()? == gpu => {
            let dtype = Element::ALL.iter().position(|&known| known == element).expect("that is all of them");
            let dtype = &Torch::get(py)?.dtypes[dtype];
            new.bind(py).call1((PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, dtype))?
        }
        _ => Kind::Torch.empty(py, shape, element, device)?,
    };
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok((tensor, address))
}

/// The handle on which work for `device` goes now: on a GPU, that of this thread's current stream.
pub fn handle(py: Python, device: DeviceId) -> PyResult<Device> {
    static CURRENT_STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static HANDLES: Mutex<BTreeMap<(usize, usize), Device>> = Mutex::new(BTreeMap::new());
    let gpu = match device {
        DeviceId::Cuda(gpu) => gpu,
        DeviceId::Cpu => return Ok(Device::cpu()),
        _ => return detached(py, || Device::open(device)),
    };
    let current_stream = CURRENT_STREAM.get_or_try_init(py, || {
        start_cuda(py, gpu)?;
        // What Triton asks too. The public call makes an object, which takes several microseconds.
        py.import("torch._C")?.getattr("_cuda_getCurrentRawStream").map(Bound::unbind)
    })?;
    let stream: usize = current_stream.bind(py).call1((gpu,))?.extract()?;
    if let Some(known) = HANDLES.lock().unwrap().get(&(gpu, stream)) {
        return Ok(known.clone());
    }
    // SAFETY: PyTorch's streams are of the primary context and last as long as the process, and its allocator is as
    // the library asks. Its users answer for memory that crosses streams or is captured, as they do for any tensor.
    let new = detached(py, || unsafe { Device::cuda(gpu)?.on_cuda_stream_with(stream as *mut _, allocate) })?;
    Ok(HANDLES.lock().unwrap().entry((gpu, stream)).or_insert(new).clone())
}

/// Whether neither NumPy nor PyTorch has arrays there.
pub fn is_remote(device: DeviceId) -> bool {
    !matches!(device, DeviceId::Cpu | DeviceId::Cuda(_))
}

/// From a string, a `torch.device` or a GPU's number. Plain `cuda` is PyTorch's current GPU.
pub fn device_named(name: &Bound<PyAny>) -> PyResult<DeviceId> {
    let (py, name) = match name.extract::<usize>() {
        Ok(gpu) => (name.py(), DeviceId::Cuda(gpu).to_string()),
        Err(_) => (name.py(), name.str()?.to_str()?.replace("cpu:0", "cpu")),
    };
    let device = name.parse().map_err(raise)?;
    let DeviceId::Cuda(gpu) = device else { return Ok(device) };
    start_cuda(py, gpu)?;
    if name.contains(':') {
        return Ok(device);
    }
    py.import("torch.cuda")?.call_method0("current_device")?.extract().map(DeviceId::Cuda)
}

fn start_cuda(py: Python, gpu: usize) -> PyResult<()> {
    // Opening a GPU that is there would take some of its memory; opening one that is not says why.
    detached(py, || if Device::gpus()?.contains(&DeviceId::Cuda(gpu)) { Ok(()) } else { Device::cuda(gpu).map(drop) })?;
    py.import("torch.cuda").and_then(|cuda| cuda.call_method0("init")).map_err(|cause| {
        PyRuntimeError::new_err(format!("a GPU's memory comes from PyTorch ({cause}): install its build for CUDA"))
    })?;
    load_libraries(py)
}

fn load_libraries(py: Python) -> PyResult<()> {
    py.import("kukri._libraries")?.call_method0("load").map(drop)
}

/// The major and minor version of the NVRTC that compiles the kernels. It needs no GPU.
#[pyfunction]
pub fn nvrtc_version(py: Python) -> PyResult<(i32, i32)> {
    load_libraries(py)?;
    kukri::cuda::nvrtc_version().map_err(raise)
}

thread_local! {
    static ALLOCATION_FAILURE: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// What PyTorch raised when it last refused this thread memory.
pub fn allocation_failure() -> Option<PyErr> {
    ALLOCATION_FAILURE.take()
}

fn allocate(gpu: usize, bytes: usize) -> Option<Allocation> {
    let allocated = Python::attach(|py| {
        let (tensor, address) = empty(py, [&[bytes], &[1]], Element::Byte, DeviceId::Cuda(gpu))?;
        Ok(Allocation { address, owner: Box::new(tensor.unbind()) })
    });
    allocated.map_err(|failure| ALLOCATION_FAILURE.set(Some(failure))).ok()
}
