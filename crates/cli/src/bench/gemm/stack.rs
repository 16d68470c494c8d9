//! The matrices in a weight, and which of them each token meets.

use anyhow::{Result, ensure};
use kukri::ops::MAX_EXTENT;
use rand::{SeedableRng, rngs::SmallRng, seq::index};
use std::collections::HashSet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    Single,
    /// Each matrix has M tokens of its own.
    Batch(usize),
    /// Each of M tokens goes to `used` of the matrices.
    Experts {
        experts: usize,
        used: usize,
    },
}

/// The way of M tokens through a stack. Each row of the output is the product of one token with one matrix.
pub struct Routing {
    stack: Stack,
    m: usize,
    /// `[M, used]`; empty without experts.
    pub ids: Vec<i32>,
}

impl Stack {
    pub fn new(matrices: Option<usize>, used: Option<usize>) -> Result<Stack> {
        Ok(match (matrices, used) {
            (None, _) => Stack::Single,
            (Some(matrices), None) => Stack::Batch(matrices),
            (Some(experts), Some(used)) => {
                ensure!(used <= experts, "a token cannot use {used} of {experts} experts: lower --used");
                Stack::Experts { experts, used }
            }
        })
    }

    /// The weight's axis in front of `[N, K]`.
    pub fn axis(self) -> Option<usize> {
        self.batch().or(self.experts())
    }

    pub fn matrices(self) -> usize {
        self.axis().unwrap_or(1)
    }

    pub fn batch(self) -> Option<usize> {
        if let Stack::Batch(matrices) = self { Some(matrices) } else { None }
    }

    pub fn experts(self) -> Option<usize> {
        if let Stack::Experts { experts, .. } = self { Some(experts) } else { None }
    }

    pub fn used(self) -> Option<usize> {
        if let Stack::Experts { used, .. } = self { Some(used) } else { None }
    }

    /// The rows of X.
    pub fn tokens(self, m: usize) -> usize {
        self.batch().unwrap_or(1) * m
    }

    /// The rows of Y.
    pub fn outputs(self, m: usize) -> usize {
        self.tokens(m) * self.used().unwrap_or(1)
    }

    pub fn output_shape(self, m: usize, n: usize) -> Vec<usize> {
        [self.batch(), Some(m), self.used(), Some(n)].into_iter().flatten().collect()
    }

    /// Gives each token distinct experts, all equally likely.
    pub fn route(self, m: usize, seed: usize) -> Result<Routing> {
        ensure!(self.outputs(m) <= MAX_EXTENT, "the output would have over {MAX_EXTENT} rows: lower --m");
        let (mut ids, mut rng) = (Vec::new(), SmallRng::seed_from_u64(seed as u64));
        if let Stack::Experts { experts, used } = self {
            ids.extend((0..m).flat_map(|_| index::sample(&mut rng, experts, used)).map(|id| id as i32));
        }
        Ok(Routing { stack: self, m, ids })
    }
}

impl Routing {
    /// The matrix and the token behind a row of the output.
    pub fn source(&self, output: usize) -> (usize, usize) {
        match self.stack.used() {
            Some(used) => (self.ids[output] as usize, output / used),
            None => (output / self.m, output),
        }
    }

    pub fn matrices_read(&self) -> usize {
        if self.ids.is_empty() { self.stack.matrices() } else { HashSet::<&i32>::from_iter(&self.ids).len() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tokens_experts_are_distinct_and_even() -> Result<()> {
        let stack = Stack::Experts { experts: 16, used: 4 };
        let ids = stack.route(4000, 0)?.ids;
        assert!(ids.chunks(4).all(|token| HashSet::<&i32>::from_iter(token).len() == 4));
        assert!((0..16).all(|expert| (900..1100).contains(&ids.iter().filter(|&&id| id == expert).count())));
        assert!(ids == stack.route(4000, 0)?.ids && ids != stack.route(4000, 1)?.ids);
        Ok(())
    }
}
