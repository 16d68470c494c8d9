//! A tensor as DLPack describes it. One call gives what would take six attributes, and no subclass can redefine it.

use crate::array::Element;
use kukri::{DType, DeviceId};
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

/// `DLTensor`, with its device and its type spelled out. A `DLManagedTensor` starts with one.
#[repr(C)]
pub struct Description {
    data: u64,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl Description {
    /// # Safety
    /// `capsule` came from PyTorch's `to_dlpack`, which always gives strides, and none of them negative.
    pub unsafe fn of<'a>(capsule: &'a Bound<PyAny>) -> PyResult<&'a Description> {
        let tensor = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dltensor"))?;
        // SAFETY: a capsule of that name owns a `DLManagedTensor` until it is dropped.
        Ok(unsafe { tensor.cast().as_ref() })
    }

    pub fn address(&self) -> u64 {
        self.data + self.byte_offset
    }

    pub fn device(&self) -> Option<DeviceId> {
        match self.device_type {
            1 => Some(DeviceId::Cpu),
            2 => Some(DeviceId::Cuda(self.device_id as usize)),
            _ => None,
        }
    }

    pub fn element(&self) -> Option<Element> {
        Some(match (self.code, self.bits, self.lanes) {
            (0, 32, 1) => Element::I32,
            (0, 64, 1) => Element::I64,
            (1, 8, 1) => Element::Byte,
            (2, 16, 1) => Element::Float(DType::F16),
            (2, 32, 1) => Element::Float(DType::F32),
            (4, 16, 1) => Element::Float(DType::Bf16),
            (6, 8, 1) => Element::Bool,
            _ => return None,
        })
    }

    /// The shape, and the strides in elements.
    pub fn axes(&self) -> [Vec<usize>; 2] {
        // SAFETY: each list has a number for each axis.
        let read = |list: *const i64| (0..self.rank as usize).map(move |axis| unsafe { *list.add(axis) } as usize);
        [read(self.shape).collect(), read(self.strides).collect()]
    }
}
