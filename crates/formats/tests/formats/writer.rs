//! Writing GGUF files.

use crate::{assert_refused, fixture};
use kukri_formats::checkpoint::{NewTensor, Value, write_gguf};
use kukri_formats::{Checkpoint, DType, Format};

#[test]
fn the_metadata_and_the_tensors_of_every_type_survive() {
    for name in ["container.gguf", "types.gguf"] {
        let (original, file) = (Checkpoint::open(fixture(name)).unwrap(), tempfile::NamedTempFile::new().unwrap());
        let stored: Vec<_> = original.tensors().filter(|tensor| tensor.format().is_ok()).collect();
        let new = stored.iter().map(|old| NewTensor {
            name: old.name().into(),
            shape: old.shape().into(),
            format: old.format().unwrap(),
        });
        let (new, mut metadata): (Vec<_>, _) = (new.collect(), original.metadata().clone());
        write_gguf(file.path(), &metadata, &new, |piece, bytes| {
            let start = piece.first_row * new[piece.tensor].rows().unwrap().1;
            bytes.copy_from_slice(&stored[piece.tensor].bytes()[start..][..bytes.len()]);
        })
        .unwrap();

        let copy = Checkpoint::open(file.path()).unwrap();
        metadata.remove("general.alignment");
        assert_eq!(copy.metadata(), &metadata);
        let same = |old: &_| copy.tensors().any(|new| (new.name(), new.shape(), new.encoding(), new.bytes()) == *old);
        assert!(stored.iter().all(|old| same(&(old.name(), old.shape(), old.encoding(), old.bytes()))));
    }
}

#[test]
fn the_pieces_of_a_long_tensor_land_in_order() {
    let (file, rows) = (tempfile::NamedTempFile::new().unwrap(), 1_500_001);
    let tensor = NewTensor { name: "rows".into(), shape: vec![rows, 1], format: Format::Dense(DType::F32) };
    write_gguf(file.path(), &Default::default(), &[tensor], |piece, bytes| {
        bytes.chunks_mut(4).zip(piece.first_row..).for_each(|(to, row)| DType::F32.write(row as f32, to));
    })
    .unwrap();
    let values = Checkpoint::open(file.path()).unwrap().tensor("rows").unwrap().to_f32().unwrap();
    assert!(values.into_iter().eq((0..rows).map(|row| row as f32)));
}

#[test]
fn a_refusal_leaves_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let mixed = [("key".into(), Value::Array(vec![Value::Bool(true), Value::F32(1.0)]))].into();
    assert_refused(write_gguf(&folder.path().join("new.gguf"), &mixed, &[], |_, _| ()), &["mixes types"]);
    assert_refused(write_gguf(folder.path(), &Default::default(), &[], |_, _| ()), &["not a regular file"]);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
