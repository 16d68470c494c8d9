//! The chart: arithmetic rate against intensity, both on logarithmic axes.

use super::{Entry, Row};
use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

/// Operations for each byte: from under `axpy`'s to beyond a large product's.
const INTENSITIES: [f64; 2] = [0.05, 2e4];
/// In pixels. The legend has a panel of its own, since the viewer's font decides how wide its lines are.
const CHART: (u32, u32) = (860, 600);
const LEGEND_WIDTH: u32 = 280;
const LEGEND_LINE: i32 = 26;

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
    let heights = rates().fold(f64::MAX, f64::min) / 1.5..2.0 * rates().fold(0.0, f64::max);

    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (CHART.0 + LEGEND_WIDTH, CHART.1)).into_drawing_area();
        area.fill(&WHITE)?;
        let (panel, legend) = area.split_horizontally(CHART.0);
        let mut chart = ChartBuilder::on(&panel)
            .caption(format!("{title}, reading {gb_per_s:.0} GB/s"), ("sans-serif", 22))
            .margin(16)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d((least..most).log_scale(), heights.log_scale())?;
        let plain = |value: &f64| (*value as f32).to_string();
        let mut mesh = chart.configure_mesh();
        mesh.x_desc("operations per byte").y_desc("GFLOP/s").label_style(("sans-serif", 14));
        mesh.x_label_formatter(&plain).y_label_formatter(&plain).light_line_style(BLACK.mix(0.04)).draw()?;

        let font = |across, down| TextStyle::from(("sans-serif", 15)).pos(Pos::new(across, down));
        for (name, entry) in rows.iter().filter(|(_, entry)| matches!(entry, Entry::Arithmetic(_))) {
            let rate = gflop_per_s(entry);
            let roof = [(least, least * gb_per_s), (rate / gb_per_s, rate), (most, rate)];
            chart.draw_series(LineSeries::new(roof, BLACK.stroke_width(2)))?;
            let label = Text::new(name.clone(), (-4, -6), font(HPos::Right, VPos::Bottom));
            chart.draw_series([EmptyElement::at((most, rate)) + label])?;
        }
        // Points are numbered, since so many colours are hard to tell apart.
        let points =
            rows.iter().filter_map(|(name, entry)| Some((name, (entry.point()?.intensity(), gflop_per_s(entry)))));
        for (number, (name, at)) in (1..).zip(points) {
            let dot = || Circle::new((0, 0), 9, RGBColor(31, 95, 170).filled());
            let digit = || Text::new(number.to_string(), (0, 1), font(HPos::Center, VPos::Center).color(&WHITE));
            chart.draw_series([EmptyElement::at(at) + dot() + digit()])?;
            let label = Text::new(name.clone(), (16, 0), font(HPos::Left, VPos::Center));
            legend.draw(&(EmptyElement::at((12, (number + 1) * LEGEND_LINE)) + dot() + digit() + label))?;
        }
        area.present()?;
    }
    Ok(text)
}
