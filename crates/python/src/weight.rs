//! Weights, and the ways to get one.

use crate::array::{Array, Element, Kind};
use crate::call::{Call, Object, leading};
use crate::error::{on_cores, raise};
use crate::{names, torch};
use kukri::formats::{self, Checkpoint, checkpoint::StoredTensor};
use kukri::{Blocks, DType, Device, DeviceId, Format, Matrix};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyTuple};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

/// A stack with shorter rows is a convolution's, and packing would pad it many times over.
const SHORTEST_PACKED_ROW: usize = 32;

/// A quantized matrix of `[N, K]` or a stack of them, packed for its device. It never changes.
#[pyclass(frozen, module = "kukri")]
pub struct Weight {
    shape: Vec<usize>,
    /// Of the array that it was made from.
    kind: Kind,
    source: Source,
}

enum Source {
    Placed(kukri::Weight),
    /// It is packed for the CPU when first used there, so that its way to a GPU takes no host memory.
    File {
        checkpoint: Arc<Checkpoint>,
        name: String,
        packed: OnceLock<kukri::Weight>,
    },
}

/// `matrix` has all the rows of a tensor of any shape. Those that no product takes stay as they are.
fn place(matrix: &Matrix, shape: &[usize], device: &Device) -> kukri::Result<kukri::Weight> {
    let raw = |stack: &[usize]| Ok(Blocks::new(device, matrix, stack)?.as_weight().clone());
    match *shape {
        [_, _] => kukri::Weight::new(device, matrix),
        [matrices, _, columns] if columns >= SHORTEST_PACKED_ROW => kukri::Weight::stacked(device, matrix, &[matrices]),
        [matrices, _, _] => raw(&[matrices]),
        _ => raw(&[]),
    }
}

fn all_rows(tensor: StoredTensor) -> kukri::Result<Matrix> {
    Ok(match *tensor.shape() {
        [_, _, ..] => tensor.stacked()?.0,
        _ => Matrix::new(tensor.format()?, 1, tensor.shape().iter().product(), tensor.bytes())?,
    })
}

fn check_rank(name: &str, shape: &[usize]) -> PyResult<()> {
    let wrong = || PyValueError::new_err(format!("{name} has shape {shape:?}: give a matrix or a stack of them"));
    if matches!(shape.len(), 2 | 3) { Ok(()) } else { Err(wrong()) }
}

impl Weight {
    fn placed(weight: kukri::Weight, shape: &[usize], kind: Kind) -> Weight {
        Weight { shape: shape.to_vec(), kind, source: Source::Placed(weight) }
    }

    /// As the weight of a product.
    pub fn operand(&self, call: &Call) -> PyResult<&kukri::Weight> {
        check_rank("weight", &self.shape)?;
        call.check_device("weight", self.device_id())?;
        match &self.source {
            Source::Placed(weight) => Ok(weight),
            Source::File { packed, .. } => match packed.get() {
                Some(weight) => Ok(weight),
                None => self.copy_to(call.py(), &call.device).map(|weight| packed.get_or_init(|| weight)),
            },
        }
    }

    pub fn device_id(&self) -> DeviceId {
        if let Source::Placed(weight) = &self.source { weight.device().id() } else { DeviceId::Cpu }
    }

    fn stored_format(&self) -> PyResult<Format> {
        match &self.source {
            Source::Placed(weight) => Ok(weight.format()),
            Source::File { checkpoint, name, .. } => checkpoint.tensor(name).and_then(|it| it.format()).map_err(raise),
        }
    }

    fn matrix(&self, py: Python) -> PyResult<Matrix<'_>> {
        let device = torch::handle(py, self.device_id())?;
        on_cores(py, || match &self.source {
            Source::Placed(weight) => weight.with_handle(&device)?.to_matrix(),
            Source::File { checkpoint, name, .. } => all_rows(checkpoint.tensor(name)?),
        })
    }

    fn copy_to(&self, py: Python, device: &Device) -> PyResult<kukri::Weight> {
        let matrix = self.matrix(py)?;
        on_cores(py, || place(&matrix, &self.shape, device))
    }
}

#[pymethods]
impl Weight {
    /// Packs a copy of GGUF blocks, which are uint8 `[N, row bytes]` or `[experts, N, row bytes]`, on their device.
    ///
    /// `type` is a name such as `"q4_k"`, or ggml's number. With `order`, stored column `j` is column `order[j]`.
    #[staticmethod]
    #[pyo3(signature = (blocks, r#type, order=None))]
    fn from_ggml(blocks: &Object, r#type: &Object, order: Option<Vec<u32>>) -> PyResult<Weight> {
        let call = Call::new("blocks", blocks)?;
        let blocks = call.as_blocks(names::format(r#type)?)?;
        check_rank("blocks", &call.latest().shape)?;
        let (shape, device) = (blocks.shape(), &call.device);
        let weight = on_cores(call.py(), || match order {
            Some(order) => place(&blocks.as_weight().to_matrix()?.with_order(&order)?, &shape, device),
            None => blocks.pack(),
        })?;
        Ok(Weight::placed(weight, &shape, call.latest().kind))
    }

    /// `(N, K)`, or `(experts, N, K)`. A checkpoint's other tensors keep their own shapes.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// Such as `"q4_k"`, `"affine"` or `"bf16"`.
    #[getter]
    fn r#type(&self) -> PyResult<String> {
        match &self.source {
            Source::Placed(weight) => Ok(weight.format().to_string()),
            Source::File { checkpoint, name, .. } => Ok(checkpoint.tensor(name).map_err(raise)?.encoding().to_string()),
        }
    }

    /// The type with its parameters, such as `"affine-4-128-f16-zeropoint"`. Any call that takes a type takes it.
    #[getter]
    fn format(&self) -> PyResult<String> {
        self.stored_format().map(names::full_name)
    }

    /// `"cpu"`, `"metal"`, or such as `"cuda:0"` and `"vulkan:0"`.
    #[getter]
    fn device(&self) -> String {
        self.device_id().to_string()
    }

    /// A copy on a device, or the same weight if it is there.
    fn to<'py>(this: Bound<'py, Weight>, device: &Object) -> PyResult<Bound<'py, Weight>> {
        let (py, own, device) = (this.py(), this.get(), torch::device_named(device)?);
        if device == own.device_id() {
            return Ok(this);
        }
        Bound::new(py, Weight::placed(own.copy_to(py, &torch::handle(py, device)?)?, &own.shape, own.kind))
    }

    /// The exact values as float32: a tensor on its device if it was made from one, and otherwise a NumPy array.
    fn dequantize<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let device = if torch::is_remote(self.device_id()) { DeviceId::Cpu } else { self.device_id() };
        let is_copied = self.kind == Kind::NumPy && device != DeviceId::Cpu;
        let kind = if is_copied { Kind::Torch } else { self.kind };
        let call = Call::new("the output", &kind.empty(py, &[0], Element::Float(DType::F32), device)?)?;
        let call = call.reaching(self.device_id())?;
        let weight = match &self.source {
            Source::Placed(weight) => weight.clone(),
            Source::File { .. } => self.copy_to(py, &call.device)?,
        };
        let shape = [weight.stack(), &weight.shape()].concat();
        let values = call.produce(&shape, DType::F32, |y| weight.rows_into(None, y))?;
        let values = if is_copied { values.call_method0("cpu")?.call_method0("numpy")? } else { values };
        values.call_method1("reshape", (self.shape(py)?,))
    }

    /// The blocks and the order of columns that `from_ggml` takes, byte for byte, on the host.
    fn to_ggml<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Option<Vec<u32>>)> {
        let matrix = self.matrix(py)?;
        let shape = PyTuple::new(py, [leading(&self.shape), &[matrix.row_bytes()]].concat())?;
        let arguments = (shape, Element::Byte.name(), PyByteArray::new(py, matrix.bytes()));
        Ok((Kind::NumPy.module(py)?.call_method1("ndarray", arguments)?, matrix.order().map(Vec::from)))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Bound<'py, PyTuple>)> {
        let (matrix, is_torch) = (self.matrix(py)?, self.kind == Kind::Torch);
        let bytes = PyBytes::new(py, matrix.bytes());
        let arguments = (bytes, self.format()?, &self.shape, matrix.order(), self.device(), is_torch);
        Ok((py.import("kukri._native")?.getattr("restore")?, arguments.into_pyobject(py)?))
    }

    fn __deepcopy__<'py>(this: Bound<'py, Weight>, _memo: &Object) -> Bound<'py, Weight> {
        this
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("Weight(type='{}', shape={}, device='{}')", self.r#type()?, self.shape(py)?, self.device()))
    }
}

/// What `pickle` calls.
#[pyfunction]
pub fn restore(
    bytes: &[u8],
    format: &Object,
    shape: Vec<usize>,
    order: Option<Vec<u32>>,
    device: &Object,
    is_torch: bool,
) -> PyResult<Weight> {
    let py = device.py();
    let (format, device) = (names::format(format)?, torch::handle(py, torch::device_named(device)?)?);
    let weight = on_cores(py, || {
        let matrix = Matrix::new(format, leading(&shape).iter().product(), shape.last().map_or(1, |&it| it), bytes)?;
        place(&order.iter().try_fold(matrix, |matrix, order| matrix.with_order(order))?, &shape, &device)
    })?;
    Ok(Weight::placed(weight, &shape, if is_torch { Kind::Torch } else { Kind::NumPy }))
}

/// Quantizes floats of `[N, K]` or `[experts, N, K]` on the CPU. The weight is on the array's device.
#[pyfunction]
pub fn quantize(array: &Object, r#type: &Object) -> PyResult<Weight> {
    let is_torch = Array::new("array", array)?.kind == Kind::Torch;
    let (call, values) =
        Call::of_tensor("array", &if is_torch { array.call_method0("detach")? } else { array.clone() })?;
    let (format, shape) = (names::format(r#type)?, values.shape());
    check_rank("array", shape)?;
    let weight = on_cores(call.py(), || {
        let matrix =
            Matrix::quantize(format, leading(shape).iter().product(), shape[shape.len() - 1], &values.to_f32()?)?;
        place(&matrix, shape, values.device())
    })?;
    Ok(Weight::placed(weight, shape, call.latest().kind))
}

/// Every tensor of a GGUF file, a safetensors file or a model's folder, by name, on the CPU.
///
/// A GPTQ, AWQ, compressed-tensors or MLX layer is one weight, named `<layer>.weight`. The files are mapped and read
/// on first use, so they must not change. A warning names the first layer that Kukri cannot read.
#[pyfunction]
pub fn load(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyDict>> {
    let (checkpoint, weights) = (Arc::new(on_cores(py, || Ok(Checkpoint::open(path)?))?), PyDict::new(py));
    // Such a layer has no `<layer>.weight`, and a KeyError would not say why.
    let refusal = |tensor: StoredTensor| tensor.format().err().filter(|it| matches!(it, formats::Error::Layer { .. }));
    if let Some(refusal) = checkpoint.tensors().find_map(refusal) {
        py.import("warnings")?.call_method1("warn", (refusal.to_string(),))?;
    }
    for tensor in checkpoint.tensors() {
        let (name, packed) = (tensor.name().to_owned(), OnceLock::new());
        let source = Source::File { checkpoint: checkpoint.clone(), name, packed };
        weights.set_item(tensor.name(), Weight { shape: tensor.shape().to_vec(), kind: Kind::NumPy, source })?;
    }
    Ok(weights)
}
