//! What can be wrong with a matrix or a file.

use crate::Format;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Each message is one line that names the cause and the cure.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{format} needs rows of a positive multiple of {block} values, not {columns}: pad the rows or choose another format")]
    Columns { format: Format, block: u32, columns: usize },
    #[error("{rows} x {columns} {format} weights take {expected} bytes, not {actual}: check the shape and the format")]
    Length { format: Format, rows: usize, columns: usize, expected: u128, actual: usize },
}
