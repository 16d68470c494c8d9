//! `kukri inspect`.

use crate::source;
use crate::table::{Cell, Column, Output};
use anyhow::Result;
use kukri::formats::checkpoint::{Encoding, StoredTensor, Value};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// A GGUF or safetensors file, a model's folder, or a hub id: OWNER/NAME or OWNER/NAME:FILE
    file: PathBuf,
    /// List the metadata instead of the tensors
    #[arg(long)]
    metadata: bool,
}

pub fn run(args: &Args, output: Output) -> Result<()> {
    let checkpoint = source::open(&args.file)?;
    if args.metadata {
        let columns: &[Column<(&String, &Value)>] =
            &[("key", |(key, _)| Cell::foreign(key)), ("value", |(_, value)| metadata_cell(value))];
        return output.print(columns, &checkpoint.metadata().iter().collect::<Vec<_>>());
    }
    let columns: &[Column<StoredTensor>] = &[
        ("tensor", |tensor| Cell::foreign(tensor.name())),
        ("type", |tensor| Cell::text(tensor.encoding())),
        ("shape", |tensor| Cell::shown_as(tensor.shape(), shape_text(tensor.shape()))),
        ("bytes", |tensor| Cell::integer(tensor.bytes().len())),
        ("supported", |tensor| {
            let supported = !matches!(tensor.encoding(), Encoding::Unsupported(_));
            Cell::shown_as(supported, if supported { "yes" } else { "no" }.into())
        }),
    ];
    output.print(columns, &checkpoint.tensors().collect::<Vec<_>>())
}

fn shape_text(shape: &[usize]) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join(" x ")
}

/// Programs get the whole value; people get a summary of a long array, such as a vocabulary.
fn metadata_cell(value: &Value) -> Cell {
    Cell::shown_as(to_json(value), crate::text::markdown_code(&value.to_string()))
}

fn to_json(value: &Value) -> serde_json::Value {
    match value {
        &Value::Unsigned(value) => value.into(),
        &Value::Signed(value) => value.into(),
        &Value::F32(value) => value.into(),
        &Value::F64(value) => value.into(),
        &Value::Bool(value) => value.into(),
        Value::Text(text) => text.as_str().into(),
        Value::Array(values) => values.iter().map(to_json).collect(),
    }
}
