//! cuBLASLt, in its own terms: column-major matrices and `D = epilogue(alpha · op(A) op(B) + beta · D)`.

use crate::cuda::context::Handle;
use crate::cuda::error::Error;
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulPreferenceAttributes_t as Preference,
    cublasLtMatrixLayoutAttribute_t as LayoutSetting, cublasStatus_t as Status,
};
use cudarc::driver::sys::CUstream;
use std::{collections::HashMap, ffi::c_void, sync::Mutex};

pub use sys::{cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue, cudaDataType as Type};

/// What NVIDIA advises for Hopper. An algorithm gets only what it asks for.
const MOST_WORKSPACE_BYTES: u64 = 32 << 20;
/// Slices of K may meet in the output or in a workspace of its type only where that is f32. No scheme has atomics.
const ANY_REDUCTION: u32 = 7;
const F32_REDUCTION: u32 = 2;

/// A batch of column-major matrices. Strides count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    pub element: Type,
    pub rows: usize,
    pub columns: usize,
    pub column_stride: usize,
    pub batch_stride: usize,
    pub is_transposed: bool,
    /// In bytes, of every column.
    pub alignment: u32,
}

/// All that the choice of an algorithm depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    /// Of A, B and D.
    pub layouts: [Layout; 3],
    pub batch: usize,
    pub compute: Compute,
    pub epilogue: Epilogue,
}

#[derive(Clone, Copy)]
pub struct Call {
    pub problem: Problem,
    /// Of A, B and D.
    pub addresses: [u64; 3],
    /// A value of D's type for each of its rows, as aligned as D, if the epilogue has one.
    pub bias: Option<u64>,
    /// The bits of alpha and beta, which are integers in a product of integers.
    pub scales: [u32; 2],
}

pub type Algorithm = sys::cublasLtMatmulHeuristicResult_t;

/// The library's state for one GPU. It is loaded on first use, and its calls need that GPU's context bound.
#[derive(Default)]
pub struct Library {
    handle: Mutex<Option<Handle<sys::cublasLtHandle_t>>>,
    algorithms: Mutex<HashMap<Problem, Option<Algorithm>>>,
}

impl Library {
    fn handle(&self) -> Result<sys::cublasLtHandle_t, Error> {
        let mut known = self.handle.lock().unwrap();
        if let Some(handle) = *known {
            return Ok(handle.0);
        }
        // SAFETY: loading the library runs only its own initializers.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::NoCublas);
        }
        Ok(known.insert(Handle(result::create_handle().map_err(failed("starting"))?)).0)
    }

    /// The library's first choice, if it has any. It is never timed, so the same problem always gets the same bits.
    pub fn algorithm(&self, call: &Call) -> Result<Option<Algorithm>, Error> {
        if let Some(&known) = self.algorithms.lock().unwrap().get(&call.problem) {
            return Ok(known);
        }
        let handle = self.handle()?;
        // SAFETY: the library is loaded, and the handle is never destroyed.
        let algorithm = match unsafe { Descriptors::new(call).and_then(|all| all.choose(handle, &call.problem)) } {
            Ok(algorithm) => Some(algorithm),
            // The second is its answer to some epilogues that it lacks.
            Err(CublasError(Status::CUBLAS_STATUS_NOT_SUPPORTED | Status::CUBLAS_STATUS_INVALID_VALUE)) => None,
            Err(error) => return Err(failed("choosing an algorithm")(error)),
        };
        let workspace = algorithm.map(|algorithm| algorithm.workspaceSize);
        tracing::debug!(target: "kukri", "cuBLASLt {:?}: workspace {workspace:?}", call.problem);
        Ok(*self.algorithms.lock().unwrap().entry(call.problem).or_insert(algorithm))
    }

    /// # Safety
    /// `algorithm` is the one for this call. The operands, and the workspace that it asks for, stay valid until the
    /// product has run.
    pub unsafe fn run(
        &self,
        call: &Call,
        algorithm: &Algorithm,
        workspace: u64,
        stream: CUstream,
    ) -> Result<(), Error> {
        let (handle, [a, b, d]) = (self.handle()?, call.addresses.map(|address| address as *mut c_void));
        let [alpha, beta] = call.scales.each_ref().map(|bits| std::ptr::from_ref(bits).cast());
        let (algorithm, bytes, workspace) = (&algorithm.algo, algorithm.workspaceSize, workspace as *mut c_void);
        // SAFETY: the caller's promise. The library copies the scales and the descriptors before it returns.
        unsafe {
            let Descriptors { product, layouts } = Descriptors::new(call).map_err(failed("describing a product"))?;
            let [of_a, of_b, of_d] = layouts.each_ref().map(|layout| layout.0);
            #[rustfmt::skip]
            let status = sys::cublasLtMatmul(
                handle, product.0, alpha, a, of_a, b, of_b, beta, d, of_d, d, of_d, algorithm, workspace, bytes, stream.cast(),
            );
            status.result().map_err(failed("multiplying"))
        }
    }
}

fn failed(action: &'static str) -> impl Fn(CublasError) -> Error {
    move |CublasError(status)| Error::Cublas { action, status }
}

/// An object of the library's, and what destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Status);

impl<T: Copy> Owned<T> {
    /// # Safety
    /// `value` has the type that the library documents for `key`.
    unsafe fn set<K, V>(&self, set: Setter<T, K>, key: K, value: V) -> Result<(), CublasError> {
        // SAFETY: the object is alive, and the library copies the value.
        unsafe { set(self.0, key, (&raw const value).cast(), size_of::<V>()) }.result()
    }
}

type Setter<T, K> = unsafe fn(T, K, *const c_void, usize) -> Status;

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is destroyed once.
        unsafe { self.1(self.0) };
    }
}

struct Descriptors {
    product: Owned<sys::cublasLtMatmulDesc_t>,
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
}

impl Descriptors {
    /// # Safety
    /// The library is loaded.
    unsafe fn new(call: &Call) -> Result<Descriptors, CublasError> {
        let Problem { layouts: [a, b, d], batch, compute, epilogue } = call.problem;
        let describe = |Layout { element, rows, columns, column_stride, batch_stride, .. }| {
            let layout = result::create_matrix_layout(element, rows as u64, columns as u64, column_stride as i64)?;
            let (layout, set) =
                (Owned(layout, sys::cublasLtMatrixLayoutDestroy), sys::cublasLtMatrixLayoutSetAttribute);
            // SAFETY: these are the settings' types.
            unsafe {
                layout.set(set, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch as i32)?;
                layout.set(set, LayoutSetting::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, batch_stride as i64)?;
            }
            Ok(layout)
        };
        let scale = if compute == Compute::CUBLAS_COMPUTE_32I { Type::CUDA_R_32I } else { Type::CUDA_R_32F };
        let product = Owned(result::create_matmul_desc(compute, scale)?, sys::cublasLtMatmulDescDestroy);
        let set = sys::cublasLtMatmulDescSetAttribute;
        // SAFETY: these are the settings' types, and `CUBLAS_OP_T` is one.
        unsafe {
            product.set(set, Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(a.is_transposed))?;
            product.set(set, Setting::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(b.is_transposed))?;
            product.set(set, Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue as u32)?;
            call.bias.map(|bias| product.set(set, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)).transpose()?;
        }
        Ok(Descriptors { product, layouts: [describe(a)?, describe(b)?, describe(d)?] })
    }

    /// # Safety
    /// The handle is alive.
    unsafe fn choose(&self, handle: sys::cublasLtHandle_t, problem: &Problem) -> Result<Algorithm, CublasError> {
        let preference = Owned(result::create_matmul_pref()?, sys::cublasLtMatmulPreferenceDestroy);
        let ([a, b, d], set) = (problem.layouts, sys::cublasLtMatmulPreferenceSetAttribute);
        let reduction = if d.element == Type::CUDA_R_32F { ANY_REDUCTION } else { F32_REDUCTION };
        let words = [
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a.alignment),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b.alignment),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d.alignment),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d.alignment),
        ];
        let [a, b, d] = self.layouts.each_ref().map(|layout| layout.0);
        // SAFETY: these are the settings' types, and every object is alive.
        unsafe {
            preference.set(set, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MOST_WORKSPACE_BYTES)?;
            words.into_iter().try_for_each(|(key, word)| preference.set(set, key, word))?;
            result::get_matmul_algo_heuristic(handle, self.product.0, a, b, d, d, preference.0)
        }
    }
}
