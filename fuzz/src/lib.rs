//! What both targets do with a model's files.

use kukri_formats::{Checkpoint, Format};
use std::hint::black_box;
use std::path::Path;

/// Any error is welcome. A panic, a hang or a large allocation is a finding.
pub fn read_everything(path: &Path) {
    let checkpoint = match Checkpoint::open(path) {
        Ok(checkpoint) => checkpoint,
        Err(error) => return drop(black_box(error.to_string())),
    };
    for tensor in checkpoint.tensors() {
        assert_eq!(checkpoint.tensor(tensor.name()).map(|found| found.shape()).ok(), Some(tensor.shape()));
        if let Ok(values) = tensor.to_f32() {
            assert_eq!(values.len(), tensor.shape().iter().product::<usize>(), "{tensor:?}");
        }
        drop(black_box((tensor.matrix(), tensor.stacked(), tensor.quantize_stacked(Format::Q8_0))));
    }
}
