//! Which weights to benchmark. They are chosen before any is made, so that a bad flag fails at once.

use super::Args;
use anyhow::{Result, bail, ensure};
use kukri::formats::checkpoint::{Checkpoint, Encoding, StoredTensor};
use kukri::{DType, Format, Matrix};
use std::collections::HashSet;

/// A weight, and the type of the activations that it meets.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// Where absent, the weight is random.
    pub tensor: Option<StoredTensor<'a>>,
    pub format: Format,
    pub shape: [usize; 2],
    pub dtype: DType,
}

impl<'a> Subject<'a> {
    pub fn matrix(&self) -> Result<Matrix<'a>> {
        Ok(match self.tensor {
            None => Matrix::random(self.format, self.shape[0], self.shape[1], 0)?,
            Some(tensor) if matches!(tensor.encoding(), Encoding::Dense(_)) => tensor.quantize(self.format)?,
            Some(tensor) => tensor.matrix()?,
        })
    }
}

pub fn synthetic(args: &Args) -> Result<Vec<Subject<'static>>> {
    let mut subjects = Vec::new();
    for &dtype in &args.dtype {
        for format in args.formats(dtype) {
            for shape in args.shapes() {
                format.row_bytes(shape[1])?;
                subjects.push(Subject { tensor: None, format, shape, dtype });
            }
        }
    }
    Ok(subjects)
}

/// The tensors named, each of which must run, or else the first of each type and shape that can.
pub fn stored<'a>(args: &Args, checkpoint: &'a Checkpoint) -> Result<Vec<Subject<'a>>> {
    if !args.tensors.is_empty() {
        let tensors = args.tensors.iter().map(|name| checkpoint.tensor(name)).collect::<Result<Vec<_>, _>>()?;
        return tensors.into_iter().flat_map(|tensor| ways_to_run(args, tensor)).collect();
    }
    let (mut kinds, mut notes) = (HashSet::new(), HashSet::new());
    let mut subjects = Vec::new();
    for tensor in checkpoint.tensors().filter(|tensor| kinds.insert((tensor.encoding(), tensor.shape()))) {
        for way in ways_to_run(args, tensor) {
            match way {
                Ok(subject) => subjects.push(subject),
                Err(reason) => {
                    let note = format!("skipping every {} tensor of {:?}: {reason}", tensor.encoding(), tensor.shape());
                    if notes.insert(note.clone()) {
                        crate::report("note", note);
                    }
                }
            }
        }
    }
    ensure!(!subjects.is_empty(), "no tensor of the checkpoint can run: choose another --type, --g or checkpoint");
    Ok(subjects)
}

fn ways_to_run<'a>(args: &Args, tensor: StoredTensor<'a>) -> Vec<Result<Subject<'a>>> {
    let subject = |format, dtype| {
        let shape @ [n, k] = tensor.matrix_shape()?;
        ensure!(n > 0, "tensor {:?} has no rows: choose another", tensor.name());
        Format::row_bytes(format, k)?;
        Ok(Subject { tensor: Some(tensor), format, shape, dtype })
    };
    let as_stored = || match tensor.matrix()?.format() {
        format if args.admits(format) => Ok(format),
        format => bail!("tensor {:?} is {format} and is never requantized: add {format} to --type", tensor.name()),
    };
    let ways = |&dtype| match tensor.encoding() {
        Encoding::Dense(_) => args.formats(dtype).into_iter().map(|format| subject(format, dtype)).collect(),
        _ => vec![as_stored().and_then(|format| subject(format, dtype))],
    };
    args.dtype.iter().flat_map(ways).collect()
}
