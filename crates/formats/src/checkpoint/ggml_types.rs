//! Every type that a GGUF tensor can have, so that any file can be listed.

use super::Encoding;
use crate::Format;

pub(super) struct GgmlType {
    pub encoding: Encoding,
    pub block_len: usize,
    pub block_bytes: usize,
}

impl GgmlType {
    /// `None` for an id that is unknown or retired.
    pub fn from_id(id: u32) -> Option<GgmlType> {
        if let Some(format) = Format::named().find(|format| format.ggml_id() == Some(id)) {
            let description = format.description();
            let (block_len, block_bytes) = (description.block_len as usize, description.block_bytes as usize);
            return Some(GgmlType { encoding: format.into(), block_len, block_bytes });
        }
        // The types that hold no weights.
        let (name, block_len, block_bytes) = match id {
            9 => ("q8_1", 32, 36),
            15 => ("q8_k", 256, 292),
            24 => ("i8", 1, 1),
            25 => ("i16", 1, 2),
            26 => ("i32", 1, 4),
            27 => ("i64", 1, 8),
            28 => ("f64", 1, 8),
            _ => return None,
        };
        Some(GgmlType { encoding: Encoding::Unsupported(name.into()), block_len, block_bytes })
    }
}
