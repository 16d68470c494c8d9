//! The chart: arithmetic rate against intensity, both on logarithmic axes.

use super::{Entry, Row};
use anyhow::Result;
use plotters::prelude::*;

/// Operations for each byte: from under `axpy`'s to beyond a large product's.
const INTENSITIES: [f64; 2] = [0.05, 2e4];

/// The first row is the bandwidth.
pub fn svg(title: &str, rows: &[Row]) -> Result<String> {
    let Some((_, Entry::Bandwidth(bandwidth))) = rows.first() else { unreachable!("the bandwidth comes first") };
    let ([least, most], gb_per_s) = (INTENSITIES, bandwidth / 1e9);
    let gflop_per_s = |entry: &Entry| match entry {
        Entry::Bandwidth(_) => least * gb_per_s,
        Entry::Arithmetic(rate) => rate / 1e9,
        Entry::Point(point) => point.operations / point.timing.seconds / 1e9,
    };
    let rates = || rows.iter().map(|(_, entry)| gflop_per_s(entry));
    let heights = rates().fold(f64::MAX, f64::min)..2.0 * rates().fold(0.0, f64::max);

    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (960, 600)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("{title}, reading {gb_per_s:.0} GB/s"), ("sans-serif", 22))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d((least..most).log_scale(), heights.log_scale())?;
        let plain = |value: &f64| (*value as f32).to_string();
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("operations per byte").y_desc("GFLOP/s").label_style(("sans-serif", 14));
        mesh.x_label_formatter(&plain).y_label_formatter(&plain).light_line_style(BLACK.mix(0.04)).draw()?;

        for (index, (name, entry)) in rows.iter().enumerate() {
            let (rate, colour) = (gflop_per_s(entry), Palette99::pick(index));
            match entry {
                Entry::Bandwidth(_) => {}
                Entry::Arithmetic(_) => {
                    let roof = [(least, least * gb_per_s), (rate / gb_per_s, rate), (most, rate)];
                    chart.draw_series(LineSeries::new(roof, BLACK.stroke_width(2)))?;
                    let label = Text::new(name.clone(), (-130, -16), ("sans-serif", 15));
                    chart.draw_series([EmptyElement::at((most, rate)) + label])?;
                }
                Entry::Point(point) => {
                    let dot = Circle::new((point.intensity(), rate), 6, colour.filled());
                    chart.draw_series([dot])?.label(name).legend(move |at| Circle::new(at, 6, colour.filled()));
                }
            }
        }
        let mut legend = chart.configure_series_labels();
        legend.position(SeriesLabelPosition::LowerRight).label_font(("sans-serif", 15));
        legend.background_style(WHITE).border_style(BLACK.mix(0.3)).draw()?;
        area.present()?;
    }
    Ok(text)
}
