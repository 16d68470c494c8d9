//! The arrays of one call, as the library's operands. No element is copied, except to and from Metal or Vulkan.

use crate::array::{Array, Element, Kind};
use crate::error::{detached, raise};
use crate::torch;
use kukri::ops::View;
use kukri::{Blocks, DType, Device, DeviceId, Format, Indices, Memory, Tensor};
use pyo3::exceptions::PyValueError;
use pyo3::{intern, prelude::*};

pub type Object<'py> = Bound<'py, PyAny>;

/// The first array decides the device and the kind of the output. All live until the work has run or is queued, and
/// PyTorch reuses a GPU's memory only in the order of the stream. The operands must not outlive the call.
pub struct Call<'py> {
    /// That of the arrays.
    pub device: Device,
    /// Where the work runs instead, on copies.
    remote: Option<Device>,
    arrays: Vec<Array<'py>>,
}

impl<'py> Call<'py> {
    pub fn new(name: &'static str, object: &Object<'py>) -> PyResult<Self> {
        let first = Array::new(name, object)?;
        let device = torch::handle(object.py(), first.device)?;
        let mut arrays = Vec::with_capacity(4);
        arrays.push(first);
        Ok(Call { device, remote: None, arrays })
    }

    /// No kind of array lives on Metal or Vulkan, so a weight that is there takes those of the host.
    pub fn reaching(mut self, device: DeviceId) -> PyResult<Self> {
        if torch::is_remote(device) && self.device.id() == DeviceId::Cpu {
            self.remote = Some(torch::handle(self.py(), device)?);
        }
        Ok(self)
    }

    fn sent<T: Send + Sync>(&self, operand: T, copy: fn(&T, &Device) -> kukri::Result<T>) -> PyResult<T> {
        match &self.remote {
            Some(remote) => detached(self.py(), || copy(&operand, remote)),
            None => Ok(operand),
        }
    }

    /// For the usual first argument, which is floats.
    pub fn of_tensor(name: &'static str, object: &Object<'py>) -> PyResult<(Self, Tensor)> {
        let call = Call::new(name, object)?;
        call.as_tensor().map(|tensor| (call, tensor))
    }

    pub fn py(&self) -> Python<'py> {
        self.arrays[0].object.py()
    }

    /// The one that the methods named `as_` wrap.
    pub fn latest(&self) -> &Array<'py> {
        self.arrays.last().expect("a call has an array")
    }

    pub fn add(&mut self, name: &'static str, object: &Object<'py>) -> PyResult<&mut Self> {
        let array = Array::new(name, object)?;
        self.check_device(name, array.device)?;
        self.arrays.push(array);
        Ok(self)
    }

    pub fn check_device(&self, name: &str, device: DeviceId) -> PyResult<()> {
        let first = &self.arrays[0];
        if device == first.device || self.remote.as_ref().is_some_and(|remote| remote.id() == device) {
            return Ok(());
        }
        let (other, own) = (first.name, first.device);
        Err(PyValueError::new_err(format!("{name} is on device {device} but {other} is on {own}: move one with .to()")))
    }

    /// Lets the call write to the latest array, which is added after all the inputs.
    pub fn for_writing(&self) -> PyResult<&Self> {
        let (Array { name, object, kind, is_writable, .. }, span) = (self.latest(), self.latest().span());
        if !is_writable {
            return Err(PyValueError::new_err(format!("{name} is read-only, unaligned or reversed: write to a copy")));
        }
        let overlaps = |input: &&Array| input.span().start.max(span.start) < input.span().end.min(span.end);
        if let Some(input) = self.arrays[..self.arrays.len() - 1].iter().find(overlaps) {
            return Err(PyValueError::new_err(format!("{name} overlaps {}: write to another array", input.name)));
        }
        if *kind == Kind::Torch {
            // So that autograd refuses a value that it saved before.
            self.py()
                .import(intern!(self.py(), "torch.autograd.graph"))?
                .call_method1("increment_version", (object,))?;
        }
        Ok(self)
    }

    pub fn as_tensor(&self) -> PyResult<Tensor> {
        let array = self.latest();
        let Some(Element::Float(dtype)) = array.element else {
            return Err(array.wrong_type("float32, float16 or bfloat16"));
        };
        if array.wants_gradient()? {
            let cure = "use kukri.torch, or call it under torch.no_grad()";
            return Err(PyValueError::new_err(format!("{} requires grad, which this call drops: {cure}", array.name)));
        }
        if array.is_negated()? {
            return Err(PyValueError::new_err(format!("{} is a negated view: give its .resolve_neg()", array.name)));
        }
        // SAFETY: the array holds what it says, on this device, for as long as the call. Outputs overlap no input.
        let tensor = unsafe { Tensor::from_pointer(&self.device, array.address, dtype, &array.shape, &array.strides) };
        self.sent(tensor.map_err(raise)?, Tensor::to_device)
    }

    /// Of an int64, the low half is read.
    pub fn as_indices(&self) -> PyResult<Indices> {
        let array = self.latest();
        let words = match array.element {
            Some(Element::I32) => 1,
            Some(Element::I64) => 2,
            _ => return Err(array.wrong_type("int32 or int64")),
        };
        let strides = Vec::from_iter(array.strides.iter().map(|stride| stride * words));
        // SAFETY: as for a tensor.
        let ids = unsafe { Indices::from_pointer(&self.device, array.address, &array.shape, &strides) };
        self.sent(ids.map_err(raise)?, |ids, device| Indices::new(device, &ids.to_vec()?, ids.shape()))
    }

    pub fn as_blocks(&self, format: Format) -> PyResult<Blocks> {
        let array @ Array { name, shape, .. } = self.latest();
        if array.element != Some(Element::Byte) {
            return Err(array.wrong_type("uint8"));
        }
        let (Some((&bytes, rows @ [_, ..])), Some((1, strides))) = (shape.split_last(), array.strides.split_last())
        else {
            let needs = "give [..., rows, row bytes], with no gaps in a row";
            return Err(PyValueError::new_err(format!("{name} has shape {shape:?}: {needs}")));
        };
        let layout = format.description();
        let count = bytes.saturating_sub(layout.row_header_bytes as usize) / layout.block_bytes as usize;
        let columns = count * layout.block_len as usize;
        if format.row_bytes(columns).ok() != Some(bytes) {
            let needs = format!("rows of whole {format} blocks, which take {} bytes each", layout.block_bytes);
            return Err(PyValueError::new_err(format!("{name} has shape {shape:?}: give {needs}")));
        }
        // SAFETY: as for a tensor.
        unsafe { Blocks::from_pointer(&self.device, array.address, format, &[rows, &[columns]].concat(), strides) }
            .map_err(raise)
    }

    pub fn tensor(&mut self, name: &'static str, object: &Object<'py>) -> PyResult<Tensor> {
        self.add(name, object)?.as_tensor()
    }

    pub fn optional(&mut self, name: &'static str, object: Option<&Object<'py>>) -> PyResult<Option<Tensor>> {
        object.map(|object| self.tensor(name, object)).transpose()
    }

    /// Runs `work`, which fills a new array, and returns that.
    pub fn produce(
        &self,
        shape: &[usize],
        dtype: DType,
        work: impl FnOnce(&Tensor) -> kukri::Result<()> + Send,
    ) -> PyResult<Object<'py>> {
        let (py, first, element) = (self.py(), &self.arrays[0], Element::Float(dtype));
        let view = View::contiguous(dtype, shape).map_err(raise)?;
        let (output, address) = if first.kind == Kind::Torch {
            torch::empty(py, [shape, view.strides()], element, first.device)?
        } else {
            let output = Array::new("the output", &first.kind.empty(py, shape, element, first.device)?)?;
            (output.object, output.address)
        };
        // SAFETY: the array is new, contiguous and on this device.
        let tensor = unsafe { Tensor::from_pointer(&self.device, address, dtype, shape, view.strides()) };
        let Some(remote) = &self.remote else { return detached(py, || work(&tensor?)).map(|()| output) };
        detached(py, || {
            let own = tensor?.memory();
            let memory = Memory::unwritten(remote, own.len())?;
            work(&memory.tensor(dtype, shape, view.strides())?)?;
            own.copy_from(&memory)
        })?;
        Ok(output)
    }
}

/// `shape` with its last axis replaced.
pub fn with_last(shape: &[usize], len: usize) -> Vec<usize> {
    [leading(shape), &[len]].concat()
}

/// All axes but the last.
pub fn leading(shape: &[usize]) -> &[usize] {
    &shape[..shape.len().saturating_sub(1)]
}

/// Gives a builder of the library's a setting that may be absent.
pub trait Optionally: Sized {
    fn with<T>(self, value: Option<T>, set: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => set(self, value),
            None => self,
        }
    }
}

impl<T> Optionally for T {}
