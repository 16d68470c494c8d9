//! Typed look-ups in a model's settings, with errors that name the key.

use crate::{Error, Result};
use serde_json::Value;

/// Far above any model's, and low enough that a product of three sizes and a small factor fits in 64 bits.
const MAX_SIZE: u64 = 1 << 20;
/// Positions are exact in f32 up to here.
pub const MAX_TOKENS: usize = 1 << 24;
const MAX_LAYERS: u64 = 1 << 10;

/// A JSON object, in which null counts as absent.
#[derive(Clone, Copy)]
pub struct Settings<'a>(pub &'a Value);

impl<'a> Settings<'a> {
    pub fn size(self, key: &str) -> Result<usize> {
        self.required(key, self.optional_size(key))
    }

    pub fn optional_size(self, key: &str) -> Result<Option<usize>> {
        self.count(key, MAX_SIZE)
    }

    pub fn layers(self, key: &str) -> Result<usize> {
        self.required(key, self.count(key, MAX_LAYERS))
    }

    /// A length of a sequence. More than Kukri can run counts as the most that it can.
    pub fn tokens(self, key: &str) -> Result<Option<usize>> {
        Ok(self.count(key, u64::MAX)?.map(|tokens| tokens.min(MAX_TOKENS)))
    }

    pub fn positive(self, key: &str) -> Result<Option<f32>> {
        let positive =
            |value: &Value| Some(value.as_f64()? as f32).filter(|number| number.is_normal() && *number > 0.0);
        self.get(key, "a positive number", positive)
    }

    pub fn required_positive(self, key: &str) -> Result<f32> {
        self.required(key, self.positive(key))
    }

    pub fn flag(self, key: &str) -> Result<Option<bool>> {
        self.get(key, "true or false", Value::as_bool)
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.get(key, "text", Value::as_str)
    }

    pub fn required<T>(self, key: &str, found: Result<Option<T>>) -> Result<T> {
        found?.ok_or_else(|| Error::Settings(format!("{key} is missing")))
    }

    /// Zero counts as absent.
    fn count(self, key: &str, most: u64) -> Result<Option<usize>> {
        let count = |value: &Value| value.as_u64().filter(|&count| count <= most);
        Ok(self.get(key, &format!("a count up to {most}"), count)?.filter(|&count| count > 0).map(|n| n as usize))
    }

    fn get<T>(self, key: &str, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        match &self.0[key] {
            Value::Null => Ok(None),
            value => read(value).map(Some).ok_or_else(|| Error::Settings(format!("{key} is not {kind}"))),
        }
    }
}
