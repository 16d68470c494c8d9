//! A launch in the driver's terms.

use super::context::{Bound, Context, Function};
use super::error::{During, Error, query};
use cudarc::driver::sys;
use kukri_kernels::{Launch, Shape, TensorMap};
use std::ffi::c_void;

pub(super) struct Prepared {
    function: Function,
    shape: Shape,
    blocks: u32,
    shared_bytes: u32,
    maps: Vec<sys::CUtensorMap>,
    scalars: Vec<u64>,
    can_overlap: bool,
}

impl Context {
    pub fn prepare(&self, launch: &Launch, _bound: &Bound) -> Result<Prepared, Error> {
        let Launch { kernel, blocks, shared_bytes, .. } = *launch;
        Ok(Prepared {
            function: self.function(&kernel)?,
            shape: kernel.shape(),
            blocks,
            shared_bytes,
            maps: launch.tensor_maps.iter().map(encode).collect::<Result<_, _>>()?,
            scalars: launch.scalars.clone(),
            can_overlap: self.architecture.has_dependent_launch(),
        })
    }

    /// Queues a launch. A `dependent` one may start before the stream's previous kernel ends.
    ///
    /// # Safety
    /// The buffers, and the addresses among the scalars, are what the kernel needs and stay valid until it has
    /// run. A dependent kernel waits for the previous one itself.
    pub unsafe fn launch(
        &self,
        launch: &Launch,
        buffers: &[u64],
        stream: sys::CUstream,
        dependent: bool,
    ) -> Result<(), Error> {
        let bound = self.bind()?;
        // SAFETY: the caller's promise.
        unsafe { self.prepare(launch, &bound)?.queue(buffers, stream, dependent, &bound) }
    }
}

impl Prepared {
    /// # Safety
    /// As for [`Context::launch`].
    pub unsafe fn queue(
        &self,
        buffers: &[u64],
        stream: sys::CUstream,
        dependent: bool,
        _bound: &Bound,
    ) -> Result<(), Error> {
        let (Prepared { function, shape, maps, .. }, no_metadata) = (self, 0u64);
        let mut parameters: Vec<*const c_void> = Vec::with_capacity(maps.len() + shape.buffers + 2);
        parameters.extend(maps.iter().map(|map| std::ptr::from_ref(map).cast()));
        parameters.extend(maps.first().map(|_| (&raw const no_metadata).cast()));
        parameters.extend(buffers[..shape.buffers].iter().map(|address| std::ptr::from_ref(address).cast()));
        parameters.push(self.scalars.as_ptr().cast());
        let mut overlap =
            launch_attribute(sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        overlap.value.programmaticStreamSerializationAllowed = 1;
        let overlap = (dependent && self.can_overlap).then_some(&mut overlap);
        let config = config(self.blocks, shape.threads, self.shared_bytes, stream, overlap);
        // SAFETY: the parameters are laid out as `Launch` says, and the driver copies them; the caller promises the rest.
        unsafe { sys::cuLaunchKernelEx(&config, function.0, parameters.as_mut_ptr().cast(), std::ptr::null_mut()) }
            .during("launching a kernel")
    }
}

pub(super) fn launch_attribute(id: sys::CUlaunchAttributeID) -> sys::CUlaunchAttribute {
    sys::CUlaunchAttribute { id, pad: [0; 4], value: sys::CUlaunchAttributeValue { pad: [0; 64] } }
}

pub(super) fn config(
    blocks: u32,
    threads: u32,
    shared_bytes: u32,
    stream: sys::CUstream,
    attribute: Option<&mut sys::CUlaunchAttribute>,
) -> sys::CUlaunchConfig {
    sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: shared_bytes,
        hStream: stream,
        numAttrs: attribute.is_some().into(),
        attrs: attribute.map_or(std::ptr::null_mut(), std::ptr::from_mut),
    }
}

fn encode(map: &TensorMap) -> Result<sys::CUtensorMap, Error> {
    // SAFETY: the arrays have the lengths that the rank needs, and the address is only recorded.
    unsafe {
        query("describing an operand", |out| {
            sys::cuTensorMapEncodeTiled(
                out,
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                map.lengths.len() as u32,
                map.address as *mut c_void,
                map.lengths.as_ptr(),
                map.strides.as_ptr(),
                map.box_lengths.as_ptr(),
                [1; 5].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        })
    }
}
