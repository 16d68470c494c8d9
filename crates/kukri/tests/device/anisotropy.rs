//! Weights with much of their energy in a few directions, so that some tokens have small results but the usual error.

use crate::case::{Case, FEW_AND_MANY, INT4_AFFINE, gaussian, label};
use crate::determinism::{DRAFT, alone_and_among};
use crate::extremes::one_bad_token;
use crate::{Outcome, Suite, on_portable};
use kukri::{DType, Format, Matrix};

/// Rows and dominant directions. The CPU refines every token on the first, and picks tokens on the second.
const KINDS: [(&str, usize, usize); 2] = [("projection", 200, 2), ("embedding", 2051, 1)];

pub fn register(suite: &mut Suite) {
    for (kind, n, directions) in KINDS {
        let case = move |format, m| Case::new(format, m).dtype(DType::F32).shape(n, 768);
        for format in [Format::Q4_0, Format::Q8_0, INT4_AFFINE] {
            let case = case(format, FEW_AND_MANY[1]);
            suite.add(format!("anisotropy::{kind}::{}", label(format)), move |device| {
                case.check_with(device, &anisotropic(case, directions)?)
            });
        }
        let case = case(Format::Q4_0, DRAFT);
        suite.add(format!("anisotropy::{kind}::one_bad_token"), move |device| {
            one_bad_token(device, case, &anisotropic(case, directions)?)
        });
        suite.add_where(
            |it| !on_portable(it),
            format!("anisotropy::{kind}::alone_and_among"),
            move |device| alone_and_among(device, case, &anisotropic(case, directions)?),
        );
    }
}

/// Gaussian weights, plus random directions that together have twice their energy.
pub fn anisotropic(case: Case, directions: usize) -> Outcome<Matrix<'static>> {
    let (mut values, strength) = (gaussian(case.n * case.k, 5), (2.0 / directions as f32).sqrt());
    let (left, right) = (gaussian(directions * case.n, 6), gaussian(directions * case.k, 7));
    for (left, right) in left.chunks(case.n).zip(right.chunks(case.k)) {
        for (row, left) in values.chunks_mut(case.k).zip(left) {
            row.iter_mut().zip(right).for_each(|(value, right)| *value += strength * left * right);
        }
    }
    Ok(Matrix::quantize(case.format, case.n, case.k, &values)?)
}
