//! Times the planner's candidates on a GPU, as CSV: the data that its estimates are fitted to.
//!
//! `sweep_plans KERNELS SLACK MOST TYPE:DTYPE:N:K:M,M,... ...` takes up to MOST of those estimated within SLACK times
//! the best, and checks each against the exact product.

use kukri::cuda::kernels::linear::{Call, Plan, Problem};
use kukri::cuda::kernels::packed::Layout;
use kukri::formats::Int4;
use kukri::{DType, Device, Format, Linear, Matrix, Precision, Tensor, Weight};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;
use std::collections::HashSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// One weight, and for each M the plans to time.
struct Sweep {
    dtype: DType,
    cells: Vec<(Problem, Vec<Plan>)>,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [kernels, slack, most, sweeps @ ..] = &arguments[..] else {
        return Err("give KERNELS SLACK MOST, then TYPE:DTYPE:N:K:M,M,...".into());
    };
    let (device, slack, most) = (Device::cuda(0)?.with_kernels(kernels.parse()?)?, slack.parse()?, most.parse()?);
    eprintln!("{:?}", device.gpu()?);
    let sweeps = sweeps.iter().map(|text| Sweep::parse(text, slack, most, &device)).collect::<Result<Vec<_>>>()?;

    let mut kernels = HashSet::new();
    for Sweep { dtype, cells } in &sweeps {
        for (problem, plans) in cells {
            let call = Call::plain(problem, *dtype);
            kernels.extend(plans.iter().flat_map(|plan| call.kernels(plan)));
        }
    }
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    kernels.par_iter().try_for_each(|kernel| device.prepare(kernel))?;
    println!("type,dtype,n,k,m,microseconds,estimate,error,chosen,plan");
    sweeps.iter().try_for_each(|sweep| sweep.run(&device))
}

impl Sweep {
    fn parse(text: &str, slack: f64, most: usize, device: &Device) -> Result<Sweep> {
        let [name, dtype, n, k, tokens] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(format!("{text} is not TYPE:DTYPE:N:K:M,M,...").into());
        };
        let dtype = dtype.parse()?;
        let layout = Layout::new(match name.parse()? {
            Format::Int4(int4) => Format::Int4(Int4 { scales: DType::Bf16, ..int4 }),
            format => format,
        });
        let gpu = device.gpu()?;
        let cell = |m: &str| {
            let problem = Problem {
                layout,
                even_scales: true,
                x: dtype,
                m: m.parse()?,
                n: n.parse()?,
                k: k.parse()?,
                precision: Precision::Fast,
                gated: false,
                among_others: false,
            };
            let (chosen, estimate) = (problem.plan(&gpu), |plan: &Plan| problem.estimate(plan, &gpu));
            let mut others = problem.candidates(&gpu);
            others.retain(|plan| *plan != chosen && estimate(plan) <= slack * estimate(&chosen));
            others.sort_by_cached_key(|plan| estimate(plan).to_bits());
            // Ever further apart, so that the best are all there and the rest are sampled.
            let skipped = others.len().saturating_sub(most);
            let sample = (0..most - 1).filter_map(|rank| others.get(rank + skipped * rank.pow(3) / most.pow(3)));
            Ok((problem, [chosen].into_iter().chain(sample.copied()).collect()))
        };
        Ok(Sweep { dtype, cells: tokens.split(',').map(cell).collect::<Result<_>>()? })
    }

    fn run(&self, device: &Device) -> Result<()> {
        let (Problem { layout, n, k, .. }, gpu) = (self.cells[0].0, device.gpu()?);
        let matrix = Matrix::random(layout.format, n as usize, k as usize, 0)?;
        let copies = (6 * gpu.l2_bytes as usize).div_ceil(matrix.bytes().len()).min(128);
        let weights = (0..copies).map(|_| Weight::new(device, &matrix)).collect::<kukri::Result<Vec<_>>>()?;
        for (problem, plans) in &self.cells {
            let (m, n, k) = (problem.m as usize, n as usize, k as usize);
            let row = |token| SmallRng::seed_from_u64(token as u64).sample_iter::<f32, _>(StandardNormal).take(k);
            let values: Vec<f32> = (0..m).into_par_iter().flat_map_iter(row).collect();
            let x = Tensor::from_f32(device, &values, &[m, k], self.dtype)?;
            let last = |tensor: &Tensor| tensor.narrow(0, m - 1..m);
            let exact = Linear::new(&weights[0]).precision(Precision::Exact).output_dtype(DType::F32);
            let expected = exact.apply(&last(&x)?)?.to_f32()?;
            for plan in plans {
                let y = Tensor::zeros(device, &[m, n], self.dtype)?;
                let rounds = (SAMPLE_MICROSECONDS / problem.estimate(plan, &gpu) / copies as f64).ceil() as usize;
                let mut products = weights.iter().cycle().take(rounds * copies);
                // SAFETY: the plan is a candidate for this product.
                let apply = |weight| unsafe { Linear::new(weight).apply_with_plan(&x, &y, plan) };
                let mut times = device.time(3, || products.try_for_each(apply))?;
                times.sort();
                let microseconds = times[1].as_secs_f64() * 1e6 / (rounds * copies) as f64;
                let error = distance(&last(&y)?.to_f32()?, &expected);
                let (estimate, chosen) = (problem.estimate(plan, &gpu), *plan == plans[0]);
                let cell = format!("{},{},{n},{k},{m}", layout.format, self.dtype);
                println!("{cell},{microseconds:.2},{estimate:.2},{error:.1e},{chosen},\"{plan:?}\"");
            }
        }
        Ok(())
    }
}

/// Long enough that the gap between two replays does not count.
const SAMPLE_MICROSECONDS: f64 = 600.0;

fn distance(actual: &[f32], expected: &[f32]) -> f32 {
    let difference: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|value| value.powi(2)).sum::<f32>()).sqrt()
}
