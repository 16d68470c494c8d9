//! What Apple's feature tables and shading language allow a kernel.

use kukri_kernels::Kernel;
use kukri_kernels::portable::Gpu;

const THREADGROUP_BYTES: usize = 32 << 10;
const THREADS: u32 = 1024;
const BUFFERS: usize = 31;

/// Returns its source.
pub fn check(kernel: &Kernel) -> String {
    let (source, shared_bytes) = kernel.metal_source(Gpu::APPLE).expect("the kernel is portable");
    let entry = format!("void {}", kernel.shape().name);
    assert!(source.contains("[[kernel]]") && source.contains(&entry), "{kernel:?} has no entry:\n{source}");
    assert!(!has_ptx(&source), "{kernel:?} holds PTX:\n{source}");
    assert!(!has_word(&source, "double"), "{kernel:?} has f64:\n{source}");
    assert!(shared_bytes <= THREADGROUP_BYTES, "{kernel:?} takes {shared_bytes} bytes of threadgroup memory");
    assert!(kernel.shape().threads <= THREADS, "{kernel:?} has too many threads");
    let buffers = source.matches("[[buffer(").count();
    assert!((1..=BUFFERS).contains(&buffers), "{kernel:?} has {buffers} buffers");
    // A matrix is 8 x 8, and loads only from its own type.
    let matrices = source.split("simdgroup_").filter(|rest| rest.starts_with("half") || rest.starts_with("float"));
    matrices.for_each(|rest| assert!(rest.trim_start_matches(char::is_alphabetic).starts_with("8x8"), "{rest}"));
    for load in source.lines().filter(|line| line.contains("simdgroup_load")) {
        assert!(has_word(load, "half") || has_word(load, "float"), "{kernel:?}: {load}");
    }
    source
}

pub fn has_ptx(source: &str) -> bool {
    has_word(source, "asm")
}

fn has_word(source: &str, wanted: &str) -> bool {
    source.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == wanted)
}
