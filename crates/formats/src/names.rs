//! Types by the names that they display, in either case.

use crate::{DType, Error, Format, Result};
use std::{fmt::Display, str::FromStr};

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<DType> {
        find("float type", DType::ALL.into_iter(), name)
    }
}

impl FromStr for Format {
    type Err = Error;

    /// `int4` and `affine` have their default parameters.
    fn from_str(name: &str) -> Result<Format> {
        find("weight type", Format::named(), name)
    }
}

fn find<T: Display>(what: &'static str, known: impl Iterator<Item = T> + Clone, name: &str) -> Result<T> {
    let found = known.clone().find(|item| item.to_string().eq_ignore_ascii_case(name));
    found.ok_or_else(|| Error::UnknownName { what, name: name.to_owned(), known: list(known) })
}

pub(crate) fn list(items: impl IntoIterator<Item: Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
