use super::{Gpu, Plan, Problem};
impl Problem {
    pub fn estimate(&self, plan: &Plan, gpu: &Gpu) -> f64 {
        let memory = f64::from(self.strips()) * f64::from(self.chunks()) * f64::from(self.layout.tile_bytes()) / 3.1e6;
        let decode = f64::from(self.decoder().instructions());
        let compute = match plan {
            Plan::Streaming(t, p) => {
                let passes = self.strips().div_ceil(p.row_parts).div_ceil(t.strips());
                let steps = f64::from(passes * self.chunks().div_ceil(t.slices()) * t.warp_strips);
                steps
                    * (decode + f64::from(t.pieces) * 60.0)
                    * f64::from((t.warps() * p.occupancy.working()).div_ceil(4)).max(1.6)
                    / 1750.0
            }
            Plan::Tiled(t, p) => {
                let waves = (p.row_parts / t.sharers * self.m.div_ceil(t.tokens)).div_ceil(p.blocks / t.cluster());
                let one = f64::from(t.tokens * 8 + 100).max(decode * 1.5) * f64::from(t.slabs);
                let step = (one * f64::from(t.groups() * p.occupancy.working())).max(one + 300.0);
                f64::from(waves)
                    * (f64::from(self.chunks().div_ceil(t.slices())) * step
                        + f64::from(t.strips() * t.tokens * t.slices().min(2)))
                    / 1750.0
            }
            Plan::Exact => 0.0,
        };
        let _ = gpu;
        (memory + 1.0).max(compute + 2.0)
    }
}
