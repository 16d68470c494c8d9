//! The table of error bounds, on ordinary data.

use crate::case::{Case, FEW_AND_MANY, FORMATS, check_all, label};
use crate::{Suite, on_cpu};
use kukri::{DType, Format, Matrix, Precision};

pub fn register(suite: &mut Suite) {
    for format in FORMATS {
        for dtype in DType::ALL {
            let cases = FEW_AND_MANY.map(|m| Case::new(format, m).dtype(dtype).shape(256, 4096));
            suite.add(format!("accuracy::{}::{dtype}", label(format)), move |device| check_all(device, cases));
        }
        let cases = FEW_AND_MANY.map(|m| exact(format, m).shape(131, 2880));
        suite.add(format!("accuracy::{}::exact", label(format)), move |device| check_all(device, cases));
    }

    let [few, many] = FEW_AND_MANY;
    let (f16, bf16, f32) = (DType::F16, DType::Bf16, DType::F32);
    let mixed =
        [(f16, f32, few), (f16, f32, many), (bf16, f32, few), (f32, f16, many), (f32, bf16, few), (bf16, f16, many)];
    for (x, y, m) in mixed {
        let case = Case { x, y, ..Case::new(Format::Q4_K, m) };
        suite.add(format!("accuracy::mixed::{x}_to_{y}_m{m}"), move |device| case.check(device));
    }

    let halves = [(bf16, f32), (f16, f16)].map(|(x, y)| Case { x, y, ..exact(Format::Q4_K, few) });
    suite.add("accuracy::exact_on_halves", move |device| check_all(device, halves));

    // One running f32 sum would drift past the bound here.
    let long = Case { values: |normal, _| normal.abs(), ..exact(Format::Q4_0, few).shape(64, 1 << 18) };
    suite.add("accuracy::exact_on_long_rows", move |device| long.check(device));

    for format in [f16, bf16].map(Format::Dense) {
        // Equal values give the largest sums that integers must hold, and the shape ends inside a stretch and a panel.
        let ragged = Case::new(format, 83).dtype(f32).shape(131, 1001);
        let cases = [ragged, Case { values: |_, _| -3.0, ..ragged }];
        suite.add_where(on_cpu, format!("accuracy::dense_prompt::{format}"), move |device| {
            let level = Matrix::quantize(format, 131, 1001, &[0.7; 131 * 1001])?;
            check_all(device, cases).and(cases[1].check_with(device, &level))
        });
    }

    // A matrix unit takes 32 tokens and 512 columns at a time, in tiles of up to 256 tokens.
    suite.add_where(on_cpu, "accuracy::every_format_on_a_prompt", move |device| {
        let prompts = Format::all().map(|format| Case::new(format, 49).shape(70, 768));
        check_all(device, prompts.chain([Case::new(Format::Q8_0, 300).shape(150, 1056)]))
    });

    // A GPU would compile a kernel for each.
    suite.add_where(on_cpu, "accuracy::every_format", move |device| {
        check_all(device, Format::all().flat_map(|format| [Case::new(format, few), exact(format, few)]))
    });
}

fn exact(format: Format, m: usize) -> Case {
    Case { precision: Precision::Exact, ..Case::new(format, m).dtype(DType::F32) }
}
