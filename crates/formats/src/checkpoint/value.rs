//! A checkpoint's metadata.

use std::fmt;

/// A metadata value. Integers of every width are widened; safetensors has only text.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Unsigned(u64),
    Signed(i64),
    F32(f32),
    F64(f64),
    Bool(bool),
    Text(String),
    Array(Vec<Value>),
}

impl Value {
    /// An integer that is not negative, signed or not: writers disagree about a key's type.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Value::Unsigned(value) => Some(value),
            Value::Signed(value) => value.try_into().ok(),
            _ => None,
        }
    }
}

/// Text is not escaped. A long array shows its first elements and its length.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 4;
        match self {
            Value::Unsigned(value) => value.fmt(f),
            Value::Signed(value) => value.fmt(f),
            Value::F32(value) => value.fmt(f),
            Value::F64(value) => value.fmt(f),
            Value::Bool(value) => value.fmt(f),
            Value::Text(value) => value.fmt(f),
            Value::Array(values) => match crate::names::list(values.iter().take(SHOWN)) {
                all if values.len() <= SHOWN => write!(f, "[{all}]"),
                first => write!(f, "{} values: [{first}, ...]", values.len()),
            },
        }
    }
}
