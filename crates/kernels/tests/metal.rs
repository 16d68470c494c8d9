//! The portable kernels lower to Metal, which needs no Mac.

use kukri_formats::Format;
use kukri_kernels::packed::{Kernel, Layout};

#[test]
fn portable_kernels_emit_metal_with_no_ptx() {
    for layout in Format::variety().map(Layout::new) {
        for kernel in [Kernel::Pack(layout), Kernel::Unpack(layout), Kernel::Dequantize(layout)] {
            let kernel = kukri_kernels::Kernel::Packed(kernel);
            let source = kernel.metal_source().expect("the kernel is portable");
            let entry = format!("void {}", kernel.shape().name);
            assert!(source.contains("[[kernel]]") && source.contains(&entry), "{kernel:?} has no entry:\n{source}");
            assert!(!has_ptx(&source), "{kernel:?} holds PTX:\n{source}");
        }
    }
}

#[test]
fn the_same_kernel_holds_ptx_on_cuda() {
    assert!(has_ptx(
        &kukri_kernels::Kernel::Packed(Kernel::Dequantize(Layout::new(Format::Q4_0)))
            .cuda_source(kukri_kernels::Architecture::HOPPER)
    ));
}

#[test]
fn a_cuda_kernel_has_no_metal_source() {
    assert_eq!(kukri_kernels::Kernel::MultiplyCeiling.metal_source(), None);
}

fn has_ptx(source: &str) -> bool {
    source.split(|c: char| !c.is_alphanumeric()).any(|word| word == "asm")
}
