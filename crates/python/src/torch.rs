//! PyTorch's streams and allocator, through its Python interface alone, so that no version of it is built in.

use crate::array::Element;
use crate::error::{detached, raise};
use kukri::cuda::Allocation;
use kukri::{Device, DeviceId};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict};
use pyo3::{exceptions::PyRuntimeError, intern};
use std::{cell::Cell, collections::BTreeMap, sync::Mutex};

pub struct Torch {
    pub module: Py<PyAny>,
    pub tensor: Py<PyAny>,
    /// In the order of [`Element::ALL`].
    pub dtypes: Vec<Py<PyAny>>,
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
            PyResult::Ok(Torch { tensor: item("Tensor")?, dtypes, module: module.unbind() })
        };
        module.filter(|module| !module.is_none()).map(|module| TORCH.get_or_try_init(py, || new(module))).transpose()
    }
}

/// The handle on which work for `device` goes now: on a GPU, that of this thread's current stream.
pub fn handle(py: Python, device: DeviceId) -> PyResult<Device> {
    static CURRENT_STREAM: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    static HANDLES: Mutex<BTreeMap<(usize, usize), Device>> = Mutex::new(BTreeMap::new());
    let DeviceId::Cuda(gpu) = device else { return Ok(Device::cpu()) };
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

/// From a string or a `torch.device`. Plain `cuda` is PyTorch's current GPU.
pub fn device_named(name: &Bound<PyAny>) -> PyResult<DeviceId> {
    let (py, name) = (name.py(), name.str()?);
    let device = name.to_str()?.parse().map_err(raise)?;
    let DeviceId::Cuda(gpu) = device else { return Ok(device) };
    start_cuda(py, gpu)?;
    if name.to_str()?.contains(':') {
        return Ok(device);
    }
    py.import("torch.cuda")?.call_method0("current_device")?.extract().map(DeviceId::Cuda)
}

fn start_cuda(py: Python, gpu: usize) -> PyResult<()> {
    // Opening a GPU that is there would take some of its memory; opening one that is not says why.
    detached(py, || if Device::list()?.contains(&DeviceId::Cuda(gpu)) { Ok(()) } else { Device::cuda(gpu).map(drop) })?;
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
        let torch = Torch::imported(py)?.expect("a GPU was started through it").module.bind(py);
        let settings = [(intern!(py, "dtype"), torch.getattr(intern!(py, "uint8"))?)].into_py_dict(py)?;
        settings.set_item(intern!(py, "device"), gpu)?;
        let tensor = torch.call_method(intern!(py, "empty"), (bytes,), Some(&settings))?;
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        Ok(Allocation { address, owner: Box::new(tensor.unbind()) })
    });
    allocated.map_err(|failure| ALLOCATION_FAILURE.set(Some(failure))).ok()
}
