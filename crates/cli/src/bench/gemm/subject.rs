//! Which weights to benchmark. They are chosen before any is made, so that a bad flag fails at once.

use super::{Args, stack::Stack};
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
    pub stack: Stack,
    /// `[N, K]` of each matrix.
    pub shape: [usize; 2],
    pub dtype: DType,
}

impl<'a> Subject<'a> {
    /// The rows of the whole stack.
    pub fn matrix(&self) -> Result<Matrix<'a>> {
        Ok(match self.tensor {
            None => self.random_matrix()?,
            Some(tensor) if *tensor.encoding() == self.format.into() => tensor.stacked()?.0,
            Some(tensor) if self.stack == Stack::Single => tensor.quantize(self.format)?,
            Some(tensor) => Matrix::quantize(self.format, self.rows(), self.shape[1], &tensor.to_f32()?)?,
        })
    }

    pub fn random_matrix(&self) -> Result<Matrix<'a>> {
        Ok(Matrix::random(self.format, self.rows(), self.shape[1], 0)?)
    }

    fn rows(&self) -> usize {
        self.stack.matrices() * self.shape[0]
    }
}

pub fn synthetic(args: &Args) -> Result<Vec<Subject<'static>>> {
    let (stack, mut subjects) = (Stack::new(args.batch.or(args.experts), args.used)?, Vec::new());
    for &dtype in &args.dtype {
        let weights = args.flags.random_weights(dtype)?.into_iter();
        subjects.extend(weights.map(|(format, shape)| Subject { tensor: None, format, stack, shape, dtype }));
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
    let subject = |format: Format, dtype| {
        let (matrices, shape @ [_, k]) = match *tensor.shape() {
            [matrices, n, k] => (Some(matrices), [n, k]),
            _ => (None, tensor.matrix_shape()?),
        };
        let subject = Subject { tensor: Some(tensor), format, stack: Stack::new(matrices, args.used)?, shape, dtype };
        format.row_bytes(k)?;
        ensure!(!tensor.bytes().is_empty(), "tensor {:?} has no rows: choose another", tensor.name());
        if *tensor.encoding() != format.into() {
            // Not every format has a quantizer.
            let block = format.description().block_len as usize;
            Matrix::quantize(format, 1, block, &vec![0.0; block])?;
        }
        Ok(subject)
    };
    let as_stored = || match tensor.format()? {
        format if args.flags.admits(format) => Ok(format),
        format => bail!("tensor {:?} is {format} and is never requantized: add {format} to --type", tensor.name()),
    };
    let ways = |&dtype| match tensor.encoding() {
        Encoding::Dense(_) => args.flags.formats(dtype).into_iter().map(|format| subject(format, dtype)).collect(),
        _ => vec![as_stored().and_then(|format| subject(format, dtype))],
    };
    args.dtype.iter().flat_map(ways).collect()
}
