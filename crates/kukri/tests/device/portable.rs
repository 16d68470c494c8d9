//! What only Metal and Vulkan have: other GPUs' abilities, the planner's knobs, and their limits.

use crate::attention::each_kernel;
use crate::case::{Case, assert_refused, check_all, gaussian};
use crate::{Outcome, Suite, on_portable};
use kukri::layer::{Expression, map};
use kukri::portable::{Gpu, Knob, Knobs, Matrices};
use kukri::{DType, Device, Format, Graph, Tensor, Weight, linear};

pub fn register(suite: &mut Suite) {
    type Change = fn(Gpu) -> Gpu;
    let others: [(&str, Change); 4] = [
        ("the_least_gpu", |_| Gpu::LEAST),
        ("no_matrices", |gpu| Gpu { matrices: None, ..gpu }),
        ("planes_of_up_to_64", |gpu| Gpu { widest_plane: 64, ..gpu }),
        ("typed_matrices", |gpu| Gpu { matrices: gpu.matrices.map(|it| Matrices { are_typed: true, ..it }), ..gpu }),
    ];
    for (name, other) in others {
        suite.add_where(on_portable, format!("portable::{name}"), move |device| {
            let gpu = other(device.portable_settings()?.0);
            let device = device.with_portable_settings(gpu, Knobs::new(gpu))?;
            products(&device).and_then(|()| each_kernel(&device))
        });
    }
    for knob in Knob::ALL {
        for &value in &knob.choices()[1..] {
            suite.add_where(on_portable, format!("portable::knobs::{knob:?}_{value}"), move |device| {
                let (gpu, knobs) = device.portable_settings()?;
                let is_of_products = (knob as usize) < Knob::VectorRows as usize;
                let check = if is_of_products { products } else { each_kernel };
                check(&device.with_portable_settings(gpu, knobs.with(knob, value))?)
            });
        }
    }
    suite.add_where(on_portable, "portable::more_blocks_than_a_side_of_the_grid", many_blocks);
    suite.add_where(on_portable, "portable::a_buffer_past_the_limit", |device| {
        assert_refused(Tensor::zeros(device, &[device.buffer_limit() / 4 + 1], DType::F32), "in one buffer");
        Ok(())
    });
    suite.add_where(on_portable, "portable::ceilings", |device| {
        let (ceilings, of_f32) = (device.measure_ceilings()?, device.measure_f32_ceiling()?);
        // A probe whose work was discarded would exceed these by far.
        assert!((1e7..2e13).contains(&ceilings.bytes_per_second), "{ceilings:?}");
        assert!((1e6..5e15).contains(&ceilings.operations_per_second) && (1e6..3e14).contains(&of_f32), "{of_f32}");
        Ok(())
    });
    suite.add_where(on_portable, "portable::a_replay_sees_new_values", replay);
}

/// K is sliced, but for the last, whose tokens go through shared memory.
fn products(device: &Device) -> Outcome {
    let shapes = [(1, 70, 2048), (2, 40, 768), (4, 70, 2048), (20, 70, 768), (150, 300, 256)];
    check_all(device, shapes.map(|(m, n, k)| Case::new(Format::Q4_K, m).dtype(DType::F32).shape(n, k)))
}

/// Four rows share a block. A spare block would add to some twice.
fn many_blocks(device: &Device) -> Outcome {
    let (rows, [a, b]) = (4 * 65_535 + 9, Expression::inputs());
    let values = gaussian(rows * 34, 0);
    let x = Tensor::from_f32(device, &values, &[rows, 34], DType::F32)?;
    let inner = x.narrow(1, 0..33)?;
    kukri::layer::map_into(a + b, &[&inner, &inner], &inner)?;
    let doubled = values.iter().enumerate().map(|(at, &value)| if at % 34 < 33 { 2.0 * value } else { value });
    assert!(x.to_f32()?.into_iter().eq(doubled));
    Ok(())
}

/// The first run launches each kernel, and later ones are the runtime's own graph.
fn replay(device: &Device) -> Outcome {
    let (case, [a, b]) = (Case::new(Format::Q4_K, 1).dtype(DType::F32), Expression::inputs());
    let (weight, x) = (Weight::new(device, &case.matrix()?)?, case.activations(device)?);
    let (graph, y) = Graph::record(device, || {
        kukri::layer::map_into(a + b, &[&x, &x], &x)?;
        linear(&x, &weight)
    })?;
    let mut expected = linear(&x, &weight)?;
    for _ in 0..4 {
        graph.run()?;
        expected = map(a + b, &[&expected, &expected])?;
        assert_eq!(y.to_f32()?, expected.to_f32()?);
    }
    Ok(())
}
