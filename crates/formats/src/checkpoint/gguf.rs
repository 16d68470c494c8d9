//! The header of a GGUF file: keys and values, then tensor records, then padding.

use super::file::{Header, Record, check_limit};
use super::ggml_types::GgmlType;
use super::{MAX_DEPTH, MAX_HEADER_BYTES, MAX_TENSORS, MAX_VALUES, Metadata, Value};
use crate::FileProblem::{self, Damaged, Truncated};

type Result<T> = std::result::Result<T, FileProblem>;

pub(super) const DEFAULT_ALIGNMENT: usize = 32;
pub(super) const ALIGNMENT_KEY: &str = "general.alignment";
const MAX_AXES: usize = 4;

pub(super) fn read_header(file: &[u8]) -> Result<Header> {
    let mut reader = Reader { file, position: b"GGUF".len(), values: 0 };
    match reader.u32()? {
        2 | 3 => {}
        // There is no flag for the byte order: a small version number at the wrong end shows it.
        version if version != 0 && version & 0xffff == 0 => return Err(FileProblem::BigEndian),
        version => return Err(FileProblem::Version(version)),
    }
    let (tensor_count, key_count) = (reader.size()?, reader.size()?);
    check_limit("tensors", tensor_count, MAX_TENSORS)?;

    let metadata = reader.metadata(key_count)?;
    let alignment = alignment(&metadata)?;
    let mut records = (0..tensor_count).map(|_| reader.record()).collect::<Result<Vec<_>>>()?;

    // As in ggml, tensors follow one another in order, so a damaged shape, type or offset cannot go unseen.
    let data_start = reader.position.next_multiple_of(alignment);
    let mut expected_start = 0;
    for Record { name, bytes, .. } in &mut records {
        if bytes.start != expected_start {
            return Err(Damaged(format!("tensor {name:?} starts at offset {}, not {expected_start}", bytes.start)));
        }
        expected_start = bytes.end.checked_next_multiple_of(alignment).unwrap_or(usize::MAX);
        *bytes = data_start.saturating_add(bytes.start)..data_start.saturating_add(bytes.end);
    }
    Ok(Header { metadata, records })
}

fn alignment(metadata: &Metadata) -> Result<usize> {
    let Some(value) = metadata.get(ALIGNMENT_KEY) else { return Ok(DEFAULT_ALIGNMENT) };
    let alignment = value.as_u64().and_then(|alignment| u32::try_from(alignment).ok());
    match alignment {
        Some(alignment) if alignment.is_power_of_two() => Ok(alignment as usize),
        _ => Err(Damaged("general.alignment is not a 32-bit power of two".into())),
    }
}

/// A cursor that allocates only for bytes that it has read, never for what a count promises.
struct Reader<'a> {
    file: &'a [u8],
    position: usize,
    /// The metadata values announced so far.
    values: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let bytes = self.file[self.position..].get(..len).ok_or_else(|| Truncated("its header".into()))?;
        self.position += len;
        check_limit("bytes of header", self.position, MAX_HEADER_BYTES)?;
        Ok(bytes)
    }

    fn bytes<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        Ok(self.take(LEN)?.try_into().expect("`take` returns the length asked for"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    /// A count, length or offset. One beyond the address space saturates, and fails the check that follows.
    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(usize::MAX))
    }

    /// Some vocabularies hold stray bytes, which are no reason to refuse a model.
    fn string(&mut self) -> Result<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(self.take(len)?).into_owned())
    }

    fn announce_values(&mut self, count: usize) -> Result<()> {
        self.values = self.values.saturating_add(count);
        check_limit("metadata values", self.values, MAX_VALUES)
    }

    fn metadata(&mut self, key_count: usize) -> Result<Metadata> {
        self.announce_values(key_count)?;
        let mut metadata = Metadata::new();
        for _ in 0..key_count {
            let (key, kind) = (self.string()?, self.u32()?);
            if metadata.contains_key(&key) {
                return Err(Damaged(format!("key {key:?} occurs twice")));
            }
            metadata.insert(key, self.value(kind, 0)?);
        }
        Ok(metadata)
    }

    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => Value::Unsigned(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Signed(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Unsigned(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Signed(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Unsigned(self.u32()?.into()),
            5 => Value::Signed(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::F32(f32::from_le_bytes(self.bytes()?)),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::Text(self.string()?),
            9 => {
                check_limit("nested arrays", depth + 1, MAX_DEPTH)?;
                let (kind, len) = (self.u32()?, self.size()?);
                self.announce_values(len)?;
                Value::Array((0..len).map(|_| self.value(kind, depth + 1)).collect::<Result<_>>()?)
            }
            10 => Value::Unsigned(u64::from_le_bytes(self.bytes()?)),
            11 => Value::Signed(i64::from_le_bytes(self.bytes()?)),
            12 => Value::F64(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(Damaged(format!("a metadata value has the unknown type {kind}"))),
        })
    }

    /// A record whose bytes count from the start of the data.
    fn record(&mut self) -> Result<Record> {
        let (name, axes) = (self.string()?, self.u32()? as usize);
        check_limit("axes in a tensor", axes, MAX_AXES)?;
        let mut shape = (0..axes).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (id, offset) = (self.u32()?, self.size()?);
        let Some(GgmlType { encoding, block_len, block_bytes }) = GgmlType::from_id(id) else {
            return Err(FileProblem::UnknownType { name, id });
        };
        if !shape.last().unwrap_or(&1).is_multiple_of(block_len) {
            return Err(Damaged(format!("the rows of tensor {name:?} are not whole {encoding} blocks of {block_len}")));
        }
        let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        match count.and_then(|count| (count / block_len).checked_mul(block_bytes)?.checked_add(offset)) {
            Some(end) => Ok(Record { name, shape, encoding, bytes: offset..end }),
            None => Err(Damaged(format!("tensor {name:?} of shape {shape:?} exceeds the address space"))),
        }
    }
}
