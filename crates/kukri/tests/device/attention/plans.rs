//! What the planner picks only for huge inputs, forced on small ones.

use super::case::{Case, FEW_AND_MANY};
use super::mask::{Mask, Pattern};
use super::operands::Operands;
use crate::{Outcome, Suite, on_cuda};
use kukri::cuda::kernels::attention::{Plan, Problem};
use kukri::{Device, Format};

pub fn register(suite: &mut Suite) {
    for case in FEW_AND_MANY.map(|queries| Case::new(queries).heads(2, 1).keys(584).poisoned()) {
        let each_head = Mask { varies: [false, true, true], ..Mask::new(Pattern::Single) };
        let cases = [
            ("long_walk", case.keys(9000).mask(Pattern::Tiles), u32::MAX),
            ("long_hidden_run", case.keys(9000).mask(Pattern::Single), u32::MAX),
            ("one_summary", case.mask(Pattern::Holes), 0),
            ("one_summary_of_each_head", Case { mask: Some(each_head), ..case }, 0),
            ("coarse_summaries", case.keys(1500).mask(Pattern::CausalWithSpare(700)), 200),
            ("coarse_summaries_of_q8_0", case.cache(Format::Q8_0).mask(Pattern::Tiles), 100),
        ];
        for (name, case, summary_bytes) in cases {
            let name = format!("attention::plans::{name}_q{}", case.queries);
            suite.add_where(on_cuda, name, move |gpu| in_one_split(gpu, case, summary_bytes));
        }
    }
}

fn in_one_split(device: &Device, case: Case, summary_bytes: u32) -> Outcome {
    let (operands, gpu) = (Operands::new(device, case)?, device.gpu()?);
    let y = operands.output()?;
    let choose = |problem: &Problem| {
        let tile = problem.tiles(&gpu).next().expect("some tile fits");
        Plan { summary_bytes, ..problem.plan_in_splits(tile, 1, &gpu) }
    };
    // SAFETY: there is an output, and the tile is the problem's own.
    unsafe { operands.attention().apply_with_plan(operands.q.tensor(), y.tensor(), choose)? };
    operands.judge(&y.written()?)
}
