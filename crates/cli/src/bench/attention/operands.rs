//! A subject's operands on a device, and the error of attention on them.

use super::pool::{Pool, zeroed};
use super::subject::{MASK, Subject};
use crate::bench::gemm::spread;
use anyhow::Result;
use kukri::ops::attention_reference::{Inputs, Row};
use kukri::{Attention, Blocks, Device, Format, Matrix, Tensor};
use rayon::prelude::*;

/// How many entries, heads and queries are checked.
const CHECKED: [usize; 3] = [2, 4, 8];

/// The values of q, k and v.
pub struct Pools([Pool; 3]);

pub struct Operands {
    subject: Subject,
    pub q: Tensor,
    /// Copies of the keys and the values.
    pub caches: Vec<[Blocks; 2]>,
    mask: Option<Tensor>,
    y: Tensor,
}

impl Pools {
    pub fn new(subject: &Subject) -> Result<Pools> {
        let op = &subject.op;
        Ok(Pools([
            Pool::new(op.q.format, subject.query_rows(), op.key_size, 1)?,
            Pool::new(op.k.format, subject.cache_rows(), op.key_size, 2)?,
            Pool::new(op.v.format, subject.cache_rows(), op.value_size, 3)?,
        ]))
    }
}

impl Operands {
    pub fn new(device: &Device, subject: Subject, Pools([q, k, v]): &Pools, copies: usize) -> Result<Operands> {
        let (op, rows) = (&subject.op, [k.matrix()?, v.matrix()?]);
        let q = Tensor::from_bytes(device, q.matrix()?.bytes(), &shape(&subject, op.key_size), op.q.dtype())?;
        let upload = |rows: &Matrix| Blocks::new(device, rows, &[]);
        let caches = (0..copies).map(|_| Ok([upload(&rows[0])?, upload(&rows[1])?])).collect::<Result<_>>()?;
        let mask = || Tensor::from_bytes(device, &mask(&subject)?, &[op.queries, op.keys], MASK);
        Operands::by_head(subject, q, caches, subject.is_masked.then(mask).transpose()?)
    }

    /// Zeros, which need the same kernels.
    pub fn blank(device: &Device, subject: Subject) -> Result<Operands> {
        let (op, rows) = (&subject.op, subject.cache_rows().iter().product());
        let cache = |format: Format, size| Blocks::zeros(device, format, &[rows, size]);
        let q = Tensor::zeros(device, &shape(&subject, op.key_size), op.q.dtype())?;
        let mask = subject.is_masked.then(|| Tensor::zeros(device, &[op.queries, op.keys], MASK)).transpose()?;
        Operands::by_head(
            subject,
            q,
            vec![[cache(op.k.format, op.key_size)?, cache(op.v.format, op.value_size)?]],
            mask,
        )
    }

    /// Takes views that put the heads before the tokens.
    fn by_head(subject: Subject, q: Tensor, mut caches: Vec<[Blocks; 2]>, mask: Option<Tensor>) -> Result<Operands> {
        let [batch, heads, keys] = subject.cache_rows();
        for rows in caches.as_flattened_mut() {
            let strides = [keys * heads, 1, heads].map(|count| count * rows.strides()[0]);
            *rows = rows.as_strided(&[batch, heads, keys, rows.shape()[1]], &strides, 0)?;
        }
        let y = Tensor::zeros(q.device(), &shape(&subject, subject.op.value_size), q.dtype())?;
        Ok(Operands { subject, q: q.transpose(1, 2)?, caches, mask, y: y.transpose(1, 2)? })
    }

    pub fn attend(&self, [k, v]: &[Blocks; 2]) -> kukri::Result<()> {
        let (attention, options) = (Attention::new(k, v), self.subject.op.options);
        let windowed = options.window.map_or(attention, |places| attention.window(places));
        let attention = match &self.mask {
            Some(mask) => attention.mask(mask),
            None if options.causal => windowed.causal(),
            None => windowed,
        };
        attention.apply_into(&self.q, &self.y)
    }

    /// The error of the latest output, on a sample of its rows.
    pub fn error(&self, Pools([q, k, v]): &Pools) -> Result<f64> {
        let (subject, op) = (&self.subject, &self.subject.op);
        let mut rows: Vec<Row> = Vec::new();
        for entry in spread(op.batch, CHECKED[0]) {
            for head in spread(op.heads, CHECKED[1]) {
                rows.extend(spread(op.queries, CHECKED[2]).map(|query| [entry, head, query]));
            }
        }
        let mut y = Vec::new();
        for row in &rows {
            let offset = row.iter().zip(self.y.strides()).map(|(at, stride)| at * stride).sum();
            y.extend(self.y.as_strided(&[op.value_size], &[1], offset)?.to_f32()?);
        }
        let inputs = Inputs {
            query_rows: subject.query_rows(),
            cache_rows: subject.cache_rows(),
            value_size: op.value_size,
            q: &|row| q.row(row),
            k: &|row| k.row(row),
            v: &|row| v.row(row),
            mask: None,
            sinks: None,
            key_lengths: None,
            query_lengths: None,
            options: op.options,
        };
        Ok(inputs.reference_for_rows(rows).error(&y))
    }
}

/// Of the queries or the output, in memory.
fn shape(subject: &Subject, size: usize) -> [usize; 4] {
    [subject.op.batch, subject.op.queries, subject.op.heads, size]
}

fn mask(subject: &Subject) -> kukri::Result<Vec<u8>> {
    let mut hidden = [0; MASK.size()];
    MASK.write(f32::NEG_INFINITY, &mut hidden);
    let mut bytes = zeroed(subject.op.queries * subject.op.keys * MASK.size())?;
    bytes.as_chunks_mut().0.par_chunks_mut(subject.op.keys).enumerate().for_each(|(query, row)| {
        let visible = subject.visible(query);
        row[..visible.start].fill(hidden);
        row[visible.end..].fill(hidden);
    });
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::attention::{Args, subject};
    use clap::{Args as _, Command, FromArgMatches};

    #[test]
    fn a_wrong_result_is_seen() -> Result<()> {
        let words = "attention --shapes 20x50 --heads 6 --kv-heads 2 --batch 3 --mask --window 9".split(' ');
        let args = Args::from_arg_matches(&Args::augment_args(Command::new("attention")).get_matches_from(words))?;
        let subject = subject::all(&args)?[0];
        let pools = Pools::new(&subject)?;
        let mut operands = Operands::new(&Device::cpu(), subject, &pools, 1)?;
        operands.attend(&operands.caches[0])?;
        assert!(operands.error(&pools)? < 1e-3);
        operands.caches[0].swap(0, 1);
        operands.attend(&operands.caches[0])?;
        assert!(operands.error(&pools)? > 0.5);
        Ok(())
    }
}
