//! The chart: time against the tokens verified, which are on a logarithmic axis.

use super::Row;
use anyhow::Result;
use plotters::prelude::*;

/// A curve has the rows of one depth.
pub fn svg(device: &str, curves: &[&[Row]]) -> Result<String> {
    let most = |value: fn(&Row) -> f64| curves.iter().copied().flatten().map(value).fold(0.0, f64::max);
    let tokens = (1.0..most(|row| row.tokens as f64).max(2.0)).log_scale().base(2.0);
    let milliseconds = 0.0..1.1e3 * most(|row| row.times.mean.max(row.limit));

    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (960, 600)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("Verification on {device}"), ("sans-serif", 22))
            .margin(24)
            .x_label_area_size(44)
            .y_label_area_size(64)
            .build_cartesian_2d(tokens, milliseconds)?;
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("tokens verified").y_desc("milliseconds").label_style(("sans-serif", 14));
        mesh.x_label_formatter(&|tokens| format!("{tokens:.0}")).light_line_style(BLACK.mix(0.04)).draw()?;

        for (index, curve) in curves.iter().enumerate() {
            let points = |seconds: fn(&Row) -> f64| {
                let mut points = Vec::from_iter(curve.iter().map(|row| (row.tokens as f64, seconds(row) * 1e3)));
                points.sort_by(|a, b| a.0.total_cmp(&b.0));
                points
            };
            let (colour, depth) = (Palette99::pick(index).to_rgba(), curve[0].depth);
            let (measured, limit) = (colour.filled().stroke_width(2), colour.mix(0.4).stroke_width(2));
            for (line, style, name) in [
                (LineSeries::new(points(|row| row.times.mean), measured).point_size(4), measured, "measured"),
                (LineSeries::new(points(|row| row.limit), limit), limit, "the hardware's limit"),
            ] {
                let key = move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
                chart.draw_series(line)?.label(format!("depth {depth}: {name}")).legend(key);
            }
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::UpperLeft).label_font(("sans-serif", 15));
        legend.background_style(WHITE).border_style(BLACK.mix(0.3)).draw()?;
        area.present()?;
    }
    Ok(text)
}
