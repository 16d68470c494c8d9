//! `kukri inspect`.

use crate::source;
use crate::table::{Cell, Column, Output};
use anyhow::Result;
use kukri::formats::checkpoint::{Encoding, StoredTensor, Value};
use kukri::formats::{Affine, Error, Format, Group, Shift};
use std::collections::HashSet;
use std::mem::discriminant;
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
        ("type", |tensor| type_cell(tensor.encoding())),
        ("shape", |tensor| Cell::shown_as(tensor.shape(), shape_text(tensor.shape()))),
        ("bytes", |tensor| Cell::integer(tensor.stored_len())),
        ("supported", |tensor| {
            let supported = !matches!(tensor.encoding(), Encoding::Unsupported(_));
            Cell::shown_as(supported, if supported { "yes" } else { "no" }.into())
        }),
    ];
    let tensors: Vec<_> = checkpoint.tensors().collect();
    output.print(columns, &tensors)?;
    explain_refusals(&tensors);
    Ok(())
}

/// One note for each kind of reason, since a model's layers mostly share theirs.
fn explain_refusals(tensors: &[StoredTensor]) {
    let mut kinds = HashSet::new();
    for error in tensors.iter().filter_map(|tensor| tensor.format().err()) {
        if matches!(&error, Error::Layer { problem, .. } if kinds.insert(discriminant(problem))) {
            crate::report("note", error);
        }
    }
}

fn type_cell(encoding: &Encoding) -> Cell {
    let Encoding::Quantized(Format::Affine(Affine { bits, group, scales, shift })) = *encoding else {
        return Cell::text(encoding);
    };
    let group = match group {
        Group::Of32 => "32",
        Group::Of64 => "64",
        Group::Of128 => "128",
        Group::Row => "row",
    };
    let shift = match shift {
        Shift::Symmetric => "symmetric",
        Shift::ZeroPoint => "zero-point",
        Shift::Bias => "bias",
    };
    Cell::text(format!("{encoding} {}-bit g={group} {scales} {shift}", bits as u32))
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
