//! One mapped file of any container, with every tensor inside its bounds.

use super::{Encoding, MAX_TENSORS, Metadata, StoredTensor, gguf, safetensors};
use crate::{FileProblem, Result};
use memmap2::Mmap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

#[derive(Debug)]
pub(super) struct File {
    pub path: PathBuf,
    pub header: Header,
    bytes: Mmap,
}

#[derive(Debug)]
pub(super) struct Header {
    pub metadata: Metadata,
    pub records: Vec<Record>,
}

#[derive(Debug)]
pub(super) struct Record {
    pub name: String,
    /// Outermost axis first.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    /// From the start of the file, and as long as the shape and the encoding say.
    pub bytes: Range<usize>,
}

impl File {
    pub fn open(path: &Path) -> Result<File> {
        let bytes = map(path).map_err(|error| FileProblem::Unreadable(error).at(path))?;
        let header = read_header(&bytes).map_err(|problem| problem.at(path))?;
        Ok(File { path: path.to_owned(), header, bytes })
    }

    /// Opens a file that another file says exists.
    pub fn open_part(path: &Path) -> Result<File> {
        if path.exists() { File::open(path) } else { Err(FileProblem::MissingPart.at(path)) }
    }

    pub fn tensor(&self, index: usize) -> StoredTensor<'_> {
        let Record { name, shape, encoding, bytes } = &self.header.records[index];
        StoredTensor { name, shape, encoding, bytes: &self.bytes[bytes.clone()] }
    }
}

fn map(path: &Path) -> io::Result<Mmap> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let file = std::fs::File::open(path)?;
    // SAFETY: the map is read-only, and `Checkpoint::open` requires that the file not change while it is open.
    unsafe { Mmap::map(&file) }
}

fn read_header(bytes: &[u8]) -> Result<Header, FileProblem> {
    let header = match bytes {
        [b'G', b'G', b'U', b'F', ..] => gguf::read_header(bytes)?,
        [_, _, _, _, _, _, _, _, b'{', ..] => safetensors::read_header(bytes)?,
        _ if bytes.starts_with(b"version https://git-lfs") => return Err(FileProblem::LfsPointer),
        _ if bytes.len() <= 8 => return Err(FileProblem::Truncated("its magic number".into())),
        _ => return Err(FileProblem::Magic(bytes[..8].to_vec())),
    };
    check_limit("tensors", header.records.len(), MAX_TENSORS)?;
    match header.records.iter().find(|record| bytes.get(record.bytes.clone()).is_none()) {
        Some(record) => Err(FileProblem::Truncated(format!("tensor {:?}", record.name))),
        None => Ok(header),
    }
}

pub(super) fn check_limit(what: &'static str, count: usize, limit: usize) -> Result<(), FileProblem> {
    if count <= limit { Ok(()) } else { Err(FileProblem::Limit { what, limit }) }
}
