//! The strings that name weight types, float types and activations.

use crate::array::Element;
use crate::error::raise;
use kukri::formats::{Affine, Int4};
use kukri::{Activation, DType, Format};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use std::collections::HashMap;
use std::sync::LazyLock;

/// A format's name with its parameters, such as `affine-4-128-f16-zeropoint`. Saved modules hold these.
pub fn full_name(format: Format) -> String {
    let group = |group| format!("{group:?}").trim_start_matches("Of").to_owned();
    match format {
        Format::Int4(Int4 { mode, group: len, scales }) => format!("int4-{mode:?}-{}-{scales}", group(len)),
        Format::Affine(Affine { bits, group: len, scales, shift }) => {
            format!("affine-{}-{}-{scales}-{shift:?}", bits as u32, group(len))
        }
        _ => format.to_string(),
    }
    .to_lowercase()
}

/// From a name, or from ggml's number.
pub fn format(name: &Bound<PyAny>) -> PyResult<Format> {
    static FULL_NAMES: LazyLock<HashMap<String, Format>> =
        LazyLock::new(|| Format::all().map(|format| (full_name(format), format)).collect());
    if let Ok(text) = name.cast::<PyString>() {
        let text = text.to_str()?;
        return FULL_NAMES.get(text).copied().map_or_else(|| text.parse().map_err(raise), Ok);
    }
    let Ok(id) = name.extract::<u32>() else {
        return Err(PyTypeError::new_err(format!("type is {name:?}: give a name such as 'q4_k', or ggml's number")));
    };
    let known = Format::named().find(|format| format.ggml_id() == Some(id));
    known.ok_or_else(|| PyValueError::new_err(format!("type {id} is none that Kukri reads: see kukri.ggml_types()")))
}

/// From Kukri's name for it, from PyTorch's or NumPy's, or from their own objects.
pub fn dtype(given: &Bound<PyAny>) -> PyResult<DType> {
    let name = given.getattr("__name__").unwrap_or_else(|_| given.clone()).str()?;
    let name = name.to_str()?.trim_start_matches("torch.");
    let known = DType::ALL.into_iter().find(|&it| name == it.to_string() || name == Element::Float(it).name());
    known.ok_or_else(|| PyTypeError::new_err(format!("dtype is {given:?}: give float32, float16 or bfloat16")))
}

pub fn activation(name: Option<&str>) -> PyResult<Option<Activation>> {
    let find = |name| match name {
        "relu" => Ok(Activation::Relu),
        "silu" => Ok(Activation::Silu),
        "gelu_tanh" => Ok(Activation::Gelu),
        _ => Err(PyValueError::new_err(format!("activation is {name:?}: use 'relu', 'silu' or 'gelu_tanh'"))),
    };
    name.map(find).transpose()
}

/// The name of each ggml type that Kukri reads, by its number.
#[pyfunction]
pub fn ggml_types() -> HashMap<u32, String> {
    Format::named().filter_map(|format| Some((format.ggml_id()?, format.to_string()))).collect()
}
