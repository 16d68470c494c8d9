//! Mapped files of any container, with every tensor inside its bounds.

use super::tensor::Source;
use super::{Encoding, MAX_TENSORS, Metadata, StoredTensor, gguf, safetensors};
use crate::{FileProblem, Result};
use memmap2::Mmap;
use std::collections::HashMap;
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The files of one model, whose tensors have distinct names. There is at least one.
#[derive(Debug)]
pub(super) struct Files {
    files: Vec<File>,
    places: HashMap<String, Place>,
}

/// A tensor's file, and its position there.
pub(super) type Place = (usize, usize);

/// A tensor's bytes, which keep their file mapped.
#[derive(Debug)]
pub(super) struct SharedBytes(Arc<Mmap>, Range<usize>);

#[derive(Debug)]
pub(super) struct File {
    pub path: PathBuf,
    pub header: Header,
    bytes: Arc<Mmap>,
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
        Ok(File { path: path.to_owned(), header, bytes: bytes.into() })
    }

    /// Opens a file that another file says exists.
    pub fn open_part(path: &Path) -> Result<File> {
        if path.exists() { File::open(path) } else { Err(FileProblem::MissingPart.at(path)) }
    }

    pub fn is_gguf(&self) -> bool {
        self.bytes.starts_with(b"GGUF")
    }
}

impl Files {
    pub fn new(files: Vec<File>) -> Result<Files> {
        let mut places = HashMap::new();
        for (file_index, file) in files.iter().enumerate() {
            for (index, record) in file.header.records.iter().enumerate() {
                if places.insert(record.name.clone(), (file_index, index)).is_some() {
                    return Err(FileProblem::DuplicateTensor(record.name.clone()).at(&file.path));
                }
            }
        }
        Ok(Files { files, places })
    }

    pub fn all(&self) -> &[File] {
        &self.files
    }

    pub fn first(&self) -> &File {
        &self.files[0]
    }

    /// Of every tensor, in the order of the files.
    pub fn places(&self) -> impl Iterator<Item = Place> {
        let counts = self.files.iter().map(|file| file.header.records.len());
        counts.enumerate().flat_map(|(file, count)| (0..count).map(move |index| (file, index)))
    }

    pub fn find(&self, name: &str) -> Option<Place> {
        self.places.get(name).copied()
    }

    pub fn record(&self, (file, index): Place) -> &Record {
        &self.files[file].header.records[index]
    }

    pub fn tensor(&self, place: Place) -> StoredTensor<'_> {
        let Record { name, shape, encoding, bytes } = self.record(place);
        let bytes = &self.files[place.0].bytes[bytes.clone()];
        StoredTensor { name, shape, encoding, bytes, stored_len: bytes.len(), source: Source::Bytes }
    }

    /// Only Unix can, and elsewhere the system takes the pages back when it needs them.
    #[cfg(unix)]
    pub fn release(&self, bytes: &[u8]) {
        for file in self.files.iter().filter(|file| file.bytes.as_ptr_range().contains(&bytes.as_ptr())) {
            let start = bytes.as_ptr().addr() - file.bytes.as_ptr().addr();
            // SAFETY: the map is of a file that does not change, so a page that is read again has the same bytes.
            drop(unsafe { file.bytes.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, bytes.len()) });
        }
    }

    #[cfg(not(unix))]
    pub fn release(&self, _bytes: &[u8]) {}

    pub fn share(&self, place: Place) -> SharedBytes {
        SharedBytes(self.files[place.0].bytes.clone(), self.record(place).bytes.clone())
    }
}

impl Deref for SharedBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

/// JSON as editors and Python write it: after any byte order mark, and perhaps with numbers that JSON lacks.
pub(super) fn json(bytes: &[u8]) -> serde_json::Result<serde_json::Value> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // No setting that we read is infinite, so any number will do.
    let finite = || text.replace("Infinity", "0").replace("NaN", "0");
    serde_json::from_str(&text).or_else(|error| serde_json::from_str(&finite()).map_err(|_| error))
}

pub(super) fn map(path: &Path) -> io::Result<Mmap> {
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
