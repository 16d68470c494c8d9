//! The ggml that loaded this library: its functions, its version and its log.

use crate::abi;
use kukri::Result;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

/// Earlier releases have other tables of functions, under the same number of the interface.
const OLDEST: [u32; 2] = [0, 10];
const NEWEST_TESTED: [u32; 2] = [0, 25];

#[derive(Clone, Copy)]
pub enum Level {
    Debug = 1,
    Warning = 3,
    Error = 4,
}

/// A function that names a value of one of the host's own enumerations.
pub type Names = unsafe extern "C" fn(u32) -> *const c_char;

macro_rules! functions {
    ($($name:ident: $type:ty,)*) => {
        pub struct Host {
            $(pub $name: $type,)*
        }

        impl Host {
            fn resolve() -> Result<Host, String> {
                // SAFETY: each function has had this type since before the oldest release, which is checked for next.
                Ok(Host { $($name: unsafe { std::mem::transmute::<*mut c_void, $type>(symbol(stringify!($name))?) },)* })
            }
        }
    };
}

functions! {
    ggml_version: extern "C" fn() -> *const c_char,
    ggml_tensor_overhead: extern "C" fn() -> usize,
    ggml_log_internal: unsafe extern "C" fn(c_int, *const c_char, ...),
    ggml_op_name: Names,
    ggml_unary_op_name: Names,
    ggml_glu_op_name: Names,
    ggml_type_name: Names,
    ggml_type_size: unsafe extern "C" fn(u32) -> usize,
    ggml_blck_size: unsafe extern "C" fn(u32) -> usize,
    ggml_nbytes: extern "C" fn(&abi::Tensor) -> usize,
    ggml_is_contiguous: extern "C" fn(&abi::Tensor) -> bool,
    ggml_backend_buffer_init:
        unsafe extern "C" fn(&'static abi::BufferType, abi::BufferFunctions, *mut c_void, usize) -> *mut abi::Buffer,
}

static HOST: OnceLock<Host> = OnceLock::new();

pub fn get() -> &'static Host {
    HOST.get().expect("nothing is registered before the host is known")
}

/// Finds the host's functions, unless its layouts are not those of [`abi`].
pub fn adopt() -> Result<(), String> {
    let host = Host::resolve()?;
    // SAFETY: it is a constant of the host's.
    let version = unsafe { CStr::from_ptr((host.ggml_version)()) }.to_string_lossy();
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    let release = [(); 2].map(|()| numbers.next().unwrap_or(0));
    if release < OLDEST || release[0] > NEWEST_TESTED[0] {
        return Err(format!("this is ggml {version}, and it knows 0.10 to 0.25: use a llama.cpp with one of those"));
    }
    if (host.ggml_tensor_overhead)() != abi::OBJECT_BYTES + size_of::<abi::Tensor>() {
        return Err(format!("the tensors of this ggml {version} have another size: use a stock build of llama.cpp"));
    }
    HOST.get_or_init(|| host);
    if release > NEWEST_TESTED {
        log(Level::Warning, &format!("ggml {version} is newer than the last one tested: run its test-backend-ops"));
    }
    Ok(())
}

/// A program such as Python may have loaded ggml without making its symbols global.
fn symbol(name: &str) -> Result<*mut c_void, String> {
    let text = CString::new(name).expect("it is an identifier");
    // SAFETY: this opens only what is loaded already, and ggml stays so as long as its backends.
    let loaded = |file: &CStr| unsafe { libc::dlopen(file.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let files = [c"libggml-base.so.0", c"libggml-base.so"].into_iter().map(loaded).filter(|file| !file.is_null());
    // SAFETY: each handle is valid.
    let mut found =
        [libc::RTLD_DEFAULT].into_iter().chain(files).map(|file| unsafe { libc::dlsym(file, text.as_ptr()) });
    found
        .find(|address| !address.is_null())
        .ok_or_else(|| format!("this program does not export {name}: use a llama.cpp with shared libraries"))
}

pub fn log(level: Level, message: &str) {
    match (HOST.get(), CString::new(message)) {
        // SAFETY: the format takes one string.
        (Some(host), Ok(text)) => unsafe {
            (host.ggml_log_internal)(level as c_int, c"kukri: %s\n".as_ptr(), text.as_ptr());
        },
        _ => eprintln!("kukri: {message}"),
    }
}

/// Runs what ggml has called for. An error goes to the log, and a panic, which has been printed, goes no further.
pub fn guard<T>(work: impl FnOnce() -> Result<T>) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()?.inspect_err(|error| log(Level::Error, &error.to_string())).ok()
}

/// Goes on after a panic that [`guard`] has caught.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
