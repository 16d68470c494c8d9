//! The GGUF container.

use crate::{assert_refused, fixture};
use kukri_formats::checkpoint::{MAX_DEPTH, MAX_TENSORS, MAX_VALUES, Value};
use kukri_formats::{Checkpoint, Format, Result};
use std::fs;
use tempfile::TempDir;

const SPLITS: [&str; 3] = ["split-00001-of-00003.gguf", "split-00002-of-00003.gguf", "split-00003-of-00003.gguf"];

pub fn open_bytes(bytes: &[u8]) -> Result<Checkpoint> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Checkpoint::open(&file)
}

fn header(tensors: usize, keys: u64, rest: &[&[u8]]) -> Vec<u8> {
    [b"GGUF\x03\0\0\0", &(tensors as u64).to_le_bytes()[..], &keys.to_le_bytes(), &rest.concat()].concat()
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn record(name: &str, sizes: &[u64], id: u32, offset: u64) -> Vec<u8> {
    let axes = (sizes.len() as u32).to_le_bytes();
    let sizes: Vec<u8> = sizes.iter().flat_map(|size| size.to_le_bytes()).collect();
    [&string(name)[..], &axes, &sizes, &id.to_le_bytes(), &offset.to_le_bytes()].concat()
}

fn open_records(records: &[Vec<u8>]) -> Result<Checkpoint> {
    open_bytes(&header(records.len(), 0, &[&records.concat(), &[0; 256]]))
}

fn copy_splits(names: &[&str]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for name in names {
        fs::copy(fixture(name), folder.path().join(name)).unwrap();
    }
    folder
}

#[test]
fn every_type_is_listed_by_name() -> Result<()> {
    // Opening checks each size against the next tensor's offset.
    let file = Checkpoint::open(fixture("container.gguf"))?;
    assert_eq!(file.tensors().count(), 33);
    for tensor in file.tensors() {
        assert_eq!(tensor.encoding().to_string(), tensor.name().to_lowercase());
    }
    let iq4_xs = file.tensor("IQ4_XS")?;
    assert_eq!((iq4_xs.shape(), iq4_xs.bytes().len()), (&[1, 256][..], 136));
    Ok(())
}

#[test]
fn a_tensor_refuses_what_it_is_not() -> Result<()> {
    let file = Checkpoint::open(fixture("container.gguf"))?;
    assert_refused(file.tensor("Q8_K")?.matrix(), &["is q8_k", "use weights in one of q1_0"]);
    assert_refused(file.tensor("I32")?.to_f32(), &["is i32"]);
    assert_refused(file.tensor("Q4_K")?.quantize(Format::Q4_0), &["never requantized"]);
    assert_refused(file.tensor("absent\n"), &["\"absent\\n\""]);
    Ok(())
}

#[test]
fn metadata_of_every_type_is_read() -> Result<()> {
    use Value::*;
    let file = Checkpoint::open(fixture("container.gguf"))?;
    let texts = |texts: &[&str]| Array(texts.iter().map(|&text| Text(text.into())).collect());
    for (key, expected) in [
        ("uint8", Unsigned(200)),
        ("int8", Signed(-100)),
        ("uint16", Unsigned(60_000)),
        ("int16", Signed(-30_000)),
        ("uint32", Unsigned(1 << 31)),
        ("int32", Signed(-1 << 31)),
        ("uint64", Unsigned(1 << 63)),
        ("int64", Signed(i64::MIN)),
        ("float32", F32(0.5)),
        ("float64", F64(0.1)),
        ("bool", Bool(true)),
        ("string", Text("खुकुरी".into())),
        ("array", Array(vec![texts(&["a", "b"]), texts(&["c"])])),
    ] {
        assert_eq!(file.metadata()[key], expected, "{key}");
    }
    Ok(())
}

#[test]
fn any_split_or_its_folder_opens_the_whole_model() -> Result<()> {
    let folder = copy_splits(&SPLITS);
    for name in SPLITS.into_iter().chain([""]) {
        let model = Checkpoint::open(folder.path().join(name))?;
        let values = model.tensors().map(|tensor| tensor.to_f32()).collect::<Result<Vec<_>>>()?;
        assert_eq!(values, [[0.0; 6], [1.0; 6], [2.0; 6]]);
        assert_eq!(model.metadata()["general.architecture"], Value::Text("fixture".into()));
        assert_eq!((model.paths().len(), model.tensor("t2")?.shape()), (3, &[2, 3][..]));
    }
    Ok(())
}

#[test]
fn a_missing_misplaced_or_renamed_split_is_named() {
    assert_refused(Checkpoint::open(copy_splits(&SPLITS[1..])), &[SPLITS[0], "missing"]);
    let folder = copy_splits(&SPLITS[..2]);
    let [first, second, third] = SPLITS.map(|name| folder.path().join(name));
    assert_refused(Checkpoint::open(&first), &[SPLITS[2], "missing", "download every part"]);
    fs::copy(second, third).unwrap();
    assert_refused(Checkpoint::open(&first), &[SPLITS[2], "another model or position"]);
    assert_refused(open_bytes(&fs::read(first).unwrap()), &["one of 3 splits", "restore its name"]);
}

#[test]
fn a_folder_must_hold_one_model() {
    assert_refused(Checkpoint::open(copy_splits(&[])), &["no safetensors or GGUF"]);
    assert_refused(Checkpoint::open(fixture("")), &["several models", "container.gguf"]);
}

#[test]
fn other_kinds_of_file_are_named() {
    assert_refused(open_bytes(b"version https://git-lfs.github.com/spec/v1\n"), &["Git LFS pointer", "git lfs pull"]);
    assert_refused(open_bytes(b"<!DOCTYPE html>"), &["wrong magic number \"<!DOCTYP\"", "GGUF or safetensors"]);
    assert_refused(open_bytes(b""), &["truncated"]);
    assert_refused(open_bytes(b"GGUF\x01\0\0\0"), &["version 1"]);
    assert_refused(open_bytes(b"GGUF\0\0\0\x03"), &["big-endian"]);
    assert_refused(Checkpoint::open(fixture("absent.gguf")), &["absent.gguf", "check the path"]);
}

#[test]
fn bad_records_are_named() {
    let good = record("w", &[32], 2, 0);
    assert_eq!(open_records(std::slice::from_ref(&good)).unwrap().tensors().count(), 1);
    assert_refused(open_records(&[record("w\x1b", &[32], 4, 0)]), &["unknown or retired ggml type 4", "quantize"]);
    assert_refused(open_records(&[record("w", &[33], 2, 0)]), &["not whole q4_0 blocks"]);
    assert_refused(open_records(&[record("w", &[1; 5], 0, 0)]), &["limit of 4 axes"]);
    assert_refused(open_records(&[record("w", &[1 << 32, 1 << 32], 0, 0)]), &["address space"]);
    assert_refused(open_records(&[record("w", &[1 << 40], 0, 0)]), &["truncated", "tensor \"w\"", "download"]);
    assert_refused(open_records(&[good.clone(), record("v", &[32], 2, 0)]), &["offset 0, not 32"]);
    assert_refused(open_records(&[good, record("w", &[32], 2, 32)]), &["occurs twice"]);
}

#[test]
fn counts_are_checked_before_they_are_believed() {
    let (key, array) = (string("key"), 9u32.to_le_bytes());
    let array_of = |kind: u32, len: usize| [&kind.to_le_bytes()[..], &(len as u64).to_le_bytes()].concat();
    let open_array = |contents: &[u8]| open_bytes(&header(0, 1, &[&key, &array, contents]));
    let nested = |depth: usize| [array_of(9, 1).repeat(depth - 1), array_of(0, 0)].concat();
    assert!(open_array(&nested(MAX_DEPTH)).is_ok());
    assert_refused(open_array(&nested(MAX_DEPTH + 1)), &["nested arrays"]);
    assert_refused(open_array(&array_of(0, MAX_VALUES)), &["metadata values"]);
    assert_refused(open_array(&array_of(0, MAX_VALUES - 1)), &["truncated"]);
    assert_refused(open_bytes(&header(MAX_TENSORS + 1, 0, &[])), &["limit of 1048576 tensors"]);
    assert_refused(open_bytes(&header(0, u64::MAX, &[])), &["metadata values"]);
    assert_refused(open_bytes(&header(0, 1, &[&u64::MAX.to_le_bytes()])), &["truncated"]);
    assert_refused(
        open_bytes(&header(0, 1, &[&string("general.alignment"), &[4, 0, 0, 0], &[0; 4]])),
        &["power of two"],
    );
}

#[test]
fn released_tensors_can_still_be_read() {
    let checkpoint = Checkpoint::open(fixture("types.gguf")).unwrap();
    let copies = || checkpoint.tensors().map(|tensor| tensor.bytes().to_vec()).collect::<Vec<_>>();
    let before = copies();
    checkpoint.tensors().for_each(|tensor| checkpoint.release(&tensor));
    assert_eq!(copies(), before);
}
