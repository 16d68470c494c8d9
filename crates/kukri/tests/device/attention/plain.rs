//! Attention through dense products meets the same bounds.

use super::case::{Case, Layouts};
use super::layout::Layout;
use super::mask::Pattern;
use super::operands::Operands;
use crate::Suite;
use crate::case::assert_refused;
use kukri::{Alibi, DType, Format};

pub fn register(suite: &mut Suite) {
    let case = Case::new(20).keys(72).sizes(64, 64);
    let cases = [
        ("f16", case),
        ("one_query", Case { queries: 1, ..case.heads(2, 2) }),
        ("shared_caches", case.dtype(DType::Bf16).batch(4, 2).layouts(Layouts::all(Layout::Interleaved))),
        ("causal", case.causal().sinks().alibi(Alibi::Distance(8.0))),
        ("window", case.window(9).soft_cap(2.0).mask(Pattern::Biases).poisoned()),
        ("masked", case.cache(Format::Q8_0).mask(Pattern::Holes).alibi(Alibi::Mask(8.0)).poisoned()),
    ];
    for (name, case) in cases {
        suite.add(format!("blas::attention::{name}"), move |device| {
            let operands = Operands::new(device, case)?;
            let y = operands.output()?;
            operands.attention().apply_plain_into(operands.q.tensor(), y.tensor())?;
            operands.judge(&y.written()?)
        });
    }
    suite.add("blas::attention::lengths_are_refused", move |device| {
        let operands = Operands::new(device, case.key_lengths([5; 4]))?;
        assert_refused(operands.attention().apply_plain(operands.q.tensor()), "takes no lengths");
        Ok(())
    });
}
