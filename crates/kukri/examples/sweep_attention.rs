//! Times attention's tiles and splits on a GPU, as CSV. It is causal, with 32 heads and 8 KV heads.
//!
//! `sweep_attention KERNELS MOST CACHE:DTYPE:SIZE:QUERIES:KEYS ...` takes the planner's first MOST tiles, and the
//! first with half and twice its splits. Each result is compared with that of the planner's own choice.

use kukri::cuda::kernels::attention::{Plan, Problem};
use kukri::{Attention, Blocks, DType, Device, Format, Matrix, Tensor};
use rayon::prelude::*;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
/// Queries repeat after this many, which saves making them.
const DISTINCT_QUERIES: usize = 61;

struct Sweep {
    name: String,
    q: Tensor,
    y: Tensor,
    /// Enough copies of the keys and of the values to stay cold.
    caches: Vec<[Blocks; 2]>,
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [kernels, most, sweeps @ ..] = &arguments[..] else {
        return Err("give KERNELS MOST, then CACHE:DTYPE:SIZE:QUERIES:KEYS".into());
    };
    let (device, most) = (Device::cuda(0)?.with_kernels(kernels.parse()?)?, most.parse()?);
    let sweeps = sweeps.par_iter().map(|text| Sweep::parse(text, &device)).collect::<Result<Vec<_>>>()?;
    let plans = sweeps.par_iter().map(|sweep| sweep.plans(most)).collect::<Result<Vec<_>>>()?;
    println!("case,microseconds,difference,plan");
    sweeps.iter().zip(plans).try_for_each(|(sweep, plans)| sweep.run(&plans))
}

impl Sweep {
    fn parse(text: &str, device: &Device) -> Result<Sweep> {
        let [format, dtype, size, queries, keys] = text.split(':').collect::<Vec<_>>()[..] else {
            return Err(format!("{text} is not CACHE:DTYPE:SIZE:QUERIES:KEYS").into());
        };
        let (format, dtype): (Format, DType) = (format.parse()?, dtype.parse()?);
        let (size, queries, keys): (usize, usize, usize) = (size.parse()?, queries.parse()?, keys.parse()?);
        let (matrix, row) = (Matrix::random(format, keys * KV_HEADS, size, 0)?, format.row_bytes(size)?);
        let upload =
            || Blocks::new(device, &matrix, &[])?.as_strided(&[KV_HEADS, keys, size], &[row, KV_HEADS * row], 0);
        let copies = (2 * device.info()?.cache_bytes as usize).div_ceil(matrix.bytes().len());
        let caches = (0..copies).map(|_| Ok([upload()?, upload()?])).collect::<Result<_>>()?;

        let values = Matrix::random(Format::Dense(DType::F32), DISTINCT_QUERIES * HEADS, size, 1)?.dequantize();
        let mut period = vec![0; values.len() * dtype.size()];
        period.chunks_mut(dtype.size()).zip(values).for_each(|(bytes, value)| dtype.write(1e3 * value, bytes));
        let (shape, bytes) = ([queries, HEADS, size], period.repeat(queries.div_ceil(DISTINCT_QUERIES)));
        let q = Tensor::from_bytes(device, &bytes[..queries * HEADS * size * dtype.size()], &shape, dtype)?;
        let y = Tensor::zeros(device, &shape, dtype)?;
        Ok(Sweep { name: text.into(), q: q.transpose(0, 1)?, y: y.transpose(0, 1)?, caches })
    }

    /// Runs each once, so that their kernels compile side by side.
    fn plans(&self, most: usize) -> Result<Vec<Plan>> {
        let (gpu, mut plans) = (self.q.device().gpu()?, Vec::new());
        self.apply(&self.caches[0], |problem| {
            plans.extend(problem.tiles(&gpu).take(most).map(|tile| problem.plan_with(tile, &gpu)));
            let (tile, splits) = (problem.tiles(&gpu).next().expect("some tile fits"), plans[0].splits);
            let others = [splits / 2, 2 * splits].into_iter().filter(|_| splits > 1);
            plans.extend(others.map(|splits| problem.plan_in_splits(tile, splits, &gpu)));
            plans[0]
        })?;
        plans.par_iter().try_for_each(|&plan| self.apply(&self.caches[0], |_| plan))?;
        Ok(plans)
    }

    fn apply(&self, [k, v]: &[Blocks; 2], choose: impl FnOnce(&Problem) -> Plan) -> kukri::Result<()> {
        // SAFETY: every plan here has one of the problem's tiles.
        unsafe { Attention::new(k, v).causal().apply_with_plan(&self.q, &self.y, choose) }
    }

    fn run(&self, plans: &[Plan]) -> Result<()> {
        let (calls, mut expected) = (self.caches.len() * if self.q.shape()[1] > 16 { 1 } else { 4 }, None);
        for &plan in plans {
            let work = || self.caches.iter().cycle().take(calls).try_for_each(|cache| self.apply(cache, |_| plan));
            let mut times = self.q.device().time(5, work)?;
            times.sort();
            let last = self.y.narrow(1, self.y.shape()[1] - 1..self.y.shape()[1])?.to_f32()?;
            let pairs = last.iter().zip(expected.get_or_insert(last.clone()).iter());
            let difference = pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>() / last.iter().map(|a| a * a).sum::<f32>();
            let microseconds = times[2].as_secs_f64() * 1e6 / calls as f64;
            println!("{},{microseconds:.2},{:.1e},\"{plan:?}\"", self.name, difference.sqrt());
        }
        Ok(())
    }
}
