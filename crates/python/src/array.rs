//! What a NumPy array or a PyTorch tensor is, and how to make one.

use crate::{dlpack::Description, torch::Torch};
use kukri::{DType, DeviceId};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple, PyType};
use pyo3::{intern, prelude::*};
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    NumPy,
    Torch,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Element {
    Float(DType),
    Byte,
    I32,
    I64,
    Bool,
}

impl Element {
    pub const ALL: [Element; 7] = {
        use {DType::*, Element::*};
        [Float(Bf16), Float(F16), Float(F32), Byte, I32, I64, Bool]
    };

    /// In both libraries.
    pub fn name(self) -> &'static str {
        self.properties().0
    }

    fn size(self) -> usize {
        self.properties().1
    }

    /// The name, the bytes, and the code in NumPy's array interface.
    fn properties(self) -> (&'static str, usize, Option<&'static str>) {
        match self {
            Element::Float(DType::Bf16) => ("bfloat16", 2, None),
            Element::Float(DType::F16) => ("float16", 2, Some("<f2")),
            Element::Float(DType::F32) => ("float32", 4, Some("<f4")),
            Element::Byte => ("uint8", 1, Some("|u1")),
            Element::I32 => ("int32", 4, Some("<i4")),
            Element::I64 => ("int64", 8, Some("<i8")),
            Element::Bool => ("bool", 1, Some("|b1")),
        }
    }
}

impl Kind {
    pub fn module(self, py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
        py.import(if self == Kind::Torch { intern!(py, "torch") } else { intern!(py, "numpy") })
    }

    /// A contiguous array that holds anything. NumPy's are on the CPU.
    pub fn empty<'py>(
        self,
        py: Python<'py>,
        shape: &[usize],
        element: Element,
        device: DeviceId,
    ) -> PyResult<Bound<'py, PyAny>> {
        let module = self.module(py)?;
        let dtype = module.getattr(element.name()).map_err(|_| PyTypeError::new_err("dtype bf16 needs a tensor"))?;
        let settings = [("dtype", dtype)].into_py_dict(py)?;
        if self == Kind::Torch {
            settings.set_item("device", device.to_string())?;
        }
        module.call_method("empty", (PyTuple::new(py, shape)?,), Some(&settings))
    }
}

/// An argument, as it is at the time of the call. It keeps its memory alive.
pub struct Array<'py> {
    pub name: &'static str,
    pub object: Bound<'py, PyAny>,
    pub kind: Kind,
    /// None for a type that no operation takes.
    pub element: Option<Element>,
    pub device: DeviceId,
    pub address: u64,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    pub is_writable: bool,
}

impl<'py> Array<'py> {
    pub fn new(name: &'static str, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        static NDARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let py = object.py();
        match Torch::imported(py)? {
            Some(torch) if object.is_instance(torch.tensor.bind(py))? => Array::of_torch(name, object, torch),
            _ if object.is_instance(NDARRAY.import(py, "numpy", "ndarray")?)? => Array::of_numpy(name, object),
            _ => {
                let actual = object.get_type().name()?;
                Err(PyTypeError::new_err(format!("{name} is a {actual}: give a NumPy array or a PyTorch tensor")))
            }
        }
    }

    fn of_torch(name: &'static str, object: &Bound<'py, PyAny>, torch: &Torch) -> PyResult<Self> {
        let unreadable =
            || match object.getattr("device").and_then(|device| device.getattr("type")?.extract::<String>()) {
                Ok(kind) if kind == "cpu" || kind == "cuda" => PyValueError::new_err(format!(
                    "{name} is sparse, nested or under torch.func: give an ordinary tensor"
                )),
                Ok(kind) => PyValueError::new_err(format!("{name} is on device {kind}: move it to cpu or cuda")),
                Err(error) => error,
            };
        let capsule = torch.to_dlpack.bind(object.py()).call1((object,)).map_err(|_| unreadable())?;
        // SAFETY: that is where the capsule came from.
        let tensor = unsafe { Description::of(&capsule) }?;
        let (device, element, [shape, strides]) =
            (tensor.device().ok_or_else(unreadable)?, tensor.element(), tensor.axes());
        let (object, kind, address) = (object.clone(), Kind::Torch, tensor.address());
        let array = Array { name, object, kind, element, device, address, shape, strides, is_writable: true };
        if array.address == 0 && !array.shape.contains(&0) {
            return Err(PyValueError::new_err(format!("{name} has no memory: to trace a model, use kukri.torch")));
        }
        Ok(array)
    }

    fn of_numpy(name: &'static str, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let py = object.py();
        let interface = object.getattr(intern!(py, "__array_interface__"))?;
        let (address, is_read_only): (u64, bool) = interface.get_item(intern!(py, "data"))?.extract()?;
        let code: String = interface.get_item(intern!(py, "typestr"))?.extract()?;
        let element = Element::ALL.into_iter().find(|element| element.properties().2 == Some(&code));
        let (size, shape) = (element.map_or(1, Element::size), object.getattr(intern!(py, "shape"))?.extract()?);
        let in_elements = |bytes: isize| Some(usize::try_from(bytes).ok().filter(|it| it.is_multiple_of(size))? / size);
        let strides: Vec<isize> = object.getattr(intern!(py, "strides"))?.extract()?;
        let strides: Option<_> = strides.into_iter().map(in_elements).collect();
        let Some(strides) = strides.filter(|_| address.is_multiple_of(size as u64)) else {
            // No view runs backwards or is unaligned. What is written to the copy would be lost.
            let copy = Array::of_numpy(name, &Kind::NumPy.module(py)?.call_method1("copy", (object, "C"))?)?;
            return Ok(Array { is_writable: false, ..copy });
        };
        let (object, kind, device, is_writable) = (object.clone(), Kind::NumPy, DeviceId::Cpu, !is_read_only);
        Ok(Array { name, object, kind, element, device, address, shape, strides, is_writable })
    }

    /// Whether autograd expects a gradient to reach it.
    pub fn wants_gradient(&self) -> PyResult<bool> {
        let py = self.object.py();
        Ok(self.kind == Kind::Torch
            && self.object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
            && Torch::get(py)?.module.bind(py).call_method0(intern!(py, "is_grad_enabled"))?.is_truthy()?)
    }

    /// Whether it stands for the opposite of what its memory holds, which DLPack does not say.
    pub fn is_negated(&self) -> PyResult<bool> {
        Ok(self.kind == Kind::Torch && self.object.call_method0(intern!(self.object.py(), "is_neg"))?.is_truthy()?)
    }

    /// From its first byte to its last.
    pub fn span(&self) -> Range<u64> {
        let reach = self.shape.iter().zip(&self.strides).map(|(len, stride)| Some(len.checked_sub(1)? * stride));
        let elements = reach.sum::<Option<usize>>().map_or(0, |reach| reach + 1);
        self.address..self.address + (elements * self.element.map_or(1, Element::size)) as u64
    }

    pub fn wrong_type(&self, cure: &str) -> PyErr {
        match self.object.getattr("dtype") {
            Ok(dtype) => PyTypeError::new_err(format!("{} has dtype {dtype}: give {cure}", self.name)),
            Err(error) => error,
        }
    }
}
