//! Writing a GGUF file.

use super::gguf::{ALIGNMENT_KEY, DEFAULT_ALIGNMENT};
use super::{Metadata, Value};
use crate::{FileProblem, Format, Result};
use rayon::prelude::*;
use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;

/// About this much of a tensor is made and written at a time, so that it is still in the cache.
const PIECE_BYTES: usize = 2 << 20;

/// A tensor that is yet to be written.
#[derive(Clone, Debug)]
pub struct NewTensor {
    /// Its name in the file.
    pub name: String,
    /// Outermost axis first.
    pub shape: Vec<usize>,
    /// One of ggml's types.
    pub format: Format,
}

/// Whole rows of one tensor.
#[derive(Clone, Copy, Debug)]
pub struct Piece {
    /// Its index among the tensors.
    pub tensor: usize,
    /// Counted from the tensor's start.
    pub first_row: usize,
    position: usize,
    len: usize,
}

impl NewTensor {
    /// How many rows it has, and the bytes in one.
    pub fn rows(&self) -> Result<(usize, usize)> {
        let (&columns, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        Ok((leading.iter().product(), self.format.row_bytes(columns)?))
    }
}

/// Writes a file whose tensors come from `fill`, on all cores. The file appears only once it is whole.
///
/// Integers take 32 bits where they fit, as llama.cpp expects of its keys. An array's values have one type. The
/// alignment is always the default.
pub fn write_gguf(
    path: &Path,
    metadata: &Metadata,
    tensors: &[NewTensor],
    fill: impl Fn(Piece, &mut [u8]) + Sync,
) -> Result<()> {
    let unwritable = |error| FileProblem::Unwritable(error).at(path);
    let invalid = |cause: String| unwritable(io::Error::new(io::ErrorKind::InvalidInput, cause));
    if path.exists() && !path.is_file() {
        return Err(invalid("not a regular file".into()));
    }
    let mut header = Header(b"GGUF".to_vec());
    let metadata: Vec<_> = metadata.iter().filter(|(key, _)| *key != ALIGNMENT_KEY).collect();
    header.u32(3).size(tensors.len()).size(metadata.len());
    for (key, value) in metadata {
        let kind = kind(value);
        header.text(key).u32(kind).value(value, kind).ok_or_else(|| invalid(format!("array {key:?} mixes types")))?;
    }
    let (mut pieces, mut end) = (Vec::new(), 0);
    for (index, tensor) in tensors.iter().enumerate() {
        let id = tensor.format.ggml_id().ok_or(crate::Error::NotInGguf(tensor.format))?;
        header.text(&tensor.name).u32(tensor.shape.len() as u32);
        tensor.shape.iter().rev().fold(&mut header, |header, &len| header.size(len)).u32(id).size(end);
        let (rows, row_bytes) = tensor.rows()?;
        let step = PIECE_BYTES.div_ceil(row_bytes);
        pieces.extend((0..rows).step_by(step).map(|first_row| {
            let (position, len) = (end + first_row * row_bytes, step.min(rows - first_row) * row_bytes);
            Piece { tensor: index, first_row, position, len }
        }));
        end = (end + rows * row_bytes).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    let (start, partial) = (header.0.len().next_multiple_of(DEFAULT_ALIGNMENT), path.with_added_extension("partial"));

    let write = || {
        let mut file = File::create(&partial)?;
        file.write_all(&header.0)?;
        file.set_len((start + end) as u64)?;
        pieces.par_iter().try_for_each_init(Vec::new, |bytes, &piece| {
            bytes.resize(piece.len, 0);
            fill(piece, bytes);
            let mut file = File::options().write(true).open(&partial)?;
            file.seek(SeekFrom::Start((start + piece.position) as u64))?;
            file.write_all(bytes)
        })?;
        fs::rename(&partial, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&partial))).map_err(unwritable)
}

const U32: u32 = 4;
const I32: u32 = 5;
const U64: u32 = 10;
const I64: u32 = 11;

/// GGUF's number for the type in which a value is written.
fn kind(value: &Value) -> u32 {
    match *value {
        Value::Unsigned(number) => u32::try_from(number).map_or(U64, |_| U32),
        Value::Signed(number) => i32::try_from(number).map_or(I64, |_| I32),
        Value::F32(_) => 6,
        Value::Bool(_) => 7,
        Value::Text(_) => 8,
        Value::Array(_) => 9,
        Value::F64(_) => 12,
    }
}

struct Header(Vec<u8>);

impl Header {
    fn bytes(&mut self, bytes: &[u8]) -> &mut Header {
        self.0.extend(bytes);
        self
    }

    fn u32(&mut self, number: u32) -> &mut Header {
        self.bytes(&number.to_le_bytes())
    }

    fn size(&mut self, size: usize) -> &mut Header {
        self.bytes(&(size as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Header {
        self.size(text.len()).bytes(text.as_bytes())
    }

    /// `None` if the value is not of that type.
    fn value(&mut self, value: &Value, written_as: u32) -> Option<&mut Header> {
        Some(match (value, written_as) {
            (Value::Unsigned(number), U64) => self.bytes(&number.to_le_bytes()),
            (Value::Signed(number), I64) => self.bytes(&number.to_le_bytes()),
            _ if kind(value) != written_as => return None,
            (&Value::Unsigned(number), _) => self.u32(number as u32),
            (&Value::Signed(number), _) => self.u32(number as u32),
            (Value::F32(number), _) => self.bytes(&number.to_le_bytes()),
            (Value::F64(number), _) => self.bytes(&number.to_le_bytes()),
            (&Value::Bool(yes), _) => self.bytes(&[yes.into()]),
            (Value::Text(text), _) => self.text(text),
            (Value::Array(values), _) => {
                let widest = values.iter().map(kind).max().unwrap_or(U32);
                let header = self.u32(widest).size(values.len());
                values.iter().try_fold(header, |header, value| header.value(value, widest))?
            }
        })
    }
}
