//! Damaged files are refused in one line, or open and stay usable; they never panic.

use crate::{assert_refused, fixture, gguf::open_bytes, safetensors::file_of, seeded};
use kukri_formats::Format;
use proptest::{collection::vec, prelude::*, sample::Index};

fn files() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![Just(std::fs::read(fixture("container.gguf")).unwrap()), Just(file_of(&["a", "b"]))]
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_cut_file_is_truncated(file in files(), cut: Index) {
        // The padding after a GGUF file's last tensor, under 8 bytes here, is not needed.
        assert_refused(open_bytes(&file[..cut.index(file.len() - 8)]), &["truncated", "download it again"]);
    }

    #[test]
    fn a_mutated_file_never_panics(
        mut file in files(),
        changes in vec((any::<Index>(), prop_oneof![any::<u8>(), 0u8..13, b'0'..=b'9', Just(0xff)]), 1..4),
    ) {
        for (index, byte) in changes {
            *index.get_mut(&mut file) = byte;
        }
        match open_bytes(&file) {
            Ok(checkpoint) => for tensor in checkpoint.tensors() {
                let count = tensor.shape().iter().product::<usize>();
                prop_assert!(tensor.to_f32().ok().is_none_or(|values| values.len() == count));
                for matrix in [tensor.matrix(), tensor.quantize(Format::Q4_0)].into_iter().flatten() {
                    prop_assert_eq!(tensor.shape(), [matrix.rows(), matrix.columns()]);
                }
            },
            refused => assert_refused(refused, &[]),
        }
    }
}
