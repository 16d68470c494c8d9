//! The portable kernels lower to Metal, which needs no Mac.

use kukri_formats::{DType, Format};
use kukri_kernels::packed::{self, Layout, Lookup};
use kukri_kernels::{Architecture, Kernel};

fn portable_kernels(format: Format) -> [Kernel; 4] {
    let layout = Layout::new(format);
    let lookup = |raw, y| packed::Kernel::Lookup(Lookup { layout, raw, y });
    [packed::Kernel::Pack(layout), packed::Kernel::Unpack(layout), lookup(false, DType::F32), lookup(true, DType::F16)]
        .map(Kernel::Packed)
}

#[test]
fn portable_kernels_emit_metal_with_no_ptx() {
    for kernel in Format::variety().flat_map(portable_kernels) {
        let source = kernel.metal_source().expect("the kernel is portable");
        let entry = format!("void {}", kernel.shape().name);
        assert!(source.contains("[[kernel]]") && source.contains(&entry), "{kernel:?} has no entry:\n{source}");
        assert!(!has_ptx(&source), "{kernel:?} holds PTX:\n{source}");
    }
}

#[test]
fn the_same_kernel_holds_ptx_on_cuda() {
    assert!(has_ptx(&portable_kernels(Format::Q4_0)[0].cuda_source(Architecture::HOPPER)));
}

#[test]
fn a_cuda_kernel_has_no_metal_source() {
    assert_eq!(Kernel::MultiplyCeiling.metal_source(), None);
}

fn has_ptx(source: &str) -> bool {
    source.split(|c: char| !c.is_alphanumeric()).any(|word| word == "asm")
}
