//! Quantized rows in an array of the caller's.

use crate::call::{Call, Object};
use crate::error::{detached, raise};
use crate::names;
use kukri::{DType, Format, layer::scatter_blocks};
use pyo3::{PyTraverseError, PyVisit, prelude::*};

/// A uint8 array of `[..., rows, row bytes]`, read as quantized rows in a GGUF file's layout.
///
/// Nothing is copied or remembered: each call checks the array and reads what it holds then. Blocks serve as a
/// weight, and as attention's keys or values.
#[pyclass(frozen, module = "kukri")]
pub struct Blocks {
    #[pyo3(get)]
    array: Py<PyAny>,
    format: Format,
}

impl Blocks {
    pub fn wrap<'py>(&self, call: &mut Call<'py>, name: &'static str) -> PyResult<kukri::Blocks> {
        call.add(name, self.array.bind(call.py()))?.as_blocks(self.format)
    }
}

#[pymethods]
impl Blocks {
    #[new]
    fn new(array: Py<PyAny>, r#type: &Object) -> PyResult<Blocks> {
        Ok(Blocks { array, format: names::format(r#type)? })
    }

    #[getter]
    fn r#type(&self) -> String {
        self.format.to_string()
    }

    fn __getnewargs__(&self) -> (&Py<PyAny>, String) {
        (&self.array, names::full_name(self.format))
    }

    /// A program may keep the blocks as an attribute of their own array, and the collector must see that cycle.
    fn __traverse__(&self, visit: PyVisit) -> Result<(), PyTraverseError> {
        visit.call(&self.array)
    }

    /// Quantizes `x`, which is `[..., rows, K]`, into the array, on its device.
    ///
    /// With `ids`, each row of `x` goes to the row that its id names, and one out of range goes nowhere.
    #[pyo3(signature = (x, ids=None))]
    fn write<'py>(&self, x: &Object<'py>, ids: Option<&Object<'py>>) -> PyResult<()> {
        let (mut call, x) = Call::of_tensor("x", x)?;
        let ids = ids.map(|ids| call.add("ids", ids)?.as_indices()).transpose()?;
        let blocks = self.wrap(&mut call, "the array of blocks")?;
        detached(call.for_writing()?.py(), || match &ids {
            Some(ids) => scatter_blocks(&x, ids, &blocks),
            None => blocks.quantize_from(&x),
        })
    }

    /// The exact values, as float32.
    fn dequantize<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let call = Call::new("the array of blocks", self.array.bind(py))?;
        let blocks = call.as_blocks(self.format)?;
        call.produce(&blocks.shape(), DType::F32, |y| blocks.as_weight().rows_into(None, y))
    }
}

/// The bytes that a row of so many values takes in a type.
#[pyfunction]
pub fn row_bytes(r#type: &Object, columns: usize) -> PyResult<usize> {
    names::format(r#type)?.row_bytes(columns).map_err(raise)
}
