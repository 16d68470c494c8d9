//! The header of a safetensors file.

use super::file::{Header, Record};
use super::{Encoding, Value};
use crate::FileProblem::{self, Damaged, Truncated};
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::TensorInfo};

pub(super) fn read_header(file: &[u8]) -> Result<Header, FileProblem> {
    let (json_len, contents) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::InvalidHeaderLength => Truncated("its header".into()),
        SafeTensorError::MetadataIncompleteBuffer => Truncated("its tensors, or has bytes after them".into()),
        // The message may quote the file.
        other => Damaged(other.to_string().escape_debug().to_string()),
    })?;
    let data_start = size_of::<u64>() + json_len;
    let record = |(name, info): (String, &TensorInfo)| Record {
        name,
        shape: info.shape.clone(),
        encoding: encoding(info.dtype),
        bytes: data_start.saturating_add(info.data_offsets.0)..data_start.saturating_add(info.data_offsets.1),
    };
    let mut records: Vec<Record> = contents.tensors().into_iter().map(record).collect();
    records.sort_by(|a, b| (a.bytes.start, &a.name).cmp(&(b.bytes.start, &b.name)));
    let metadata = contents.metadata().iter().flatten().map(|(key, text)| (key.clone(), Value::Text(text.clone())));
    Ok(Header { metadata: metadata.collect(), records })
}

fn encoding(dtype: Dtype) -> Encoding {
    let name = dtype.to_string().to_ascii_lowercase();
    name.parse().map_or(Encoding::Unsupported(name), Encoding::Dense)
}
