//! `training.svg`: the loss curve, and beside it how the last counted step loaded each expert.

use std::path::Path;

use anyhow::Result;
use flashover_files::write_atomically;
use plotters::coord::Shift;
use plotters::prelude::*;

use crate::state::{RunState, mean};

pub(crate) const PICTURE_FILE: &str = "training.svg";
const PANEL: (u32, u32) = (640, 400);
/// A longer run is drawn as the means of equal stretches.
const MOST_POINTS: usize = 1000;
const TITLE: (&str, u32) = ("sans-serif", 18);
const COOL: RGBColor = RGBColor(33, 102, 172);
const WARM: RGBColor = RGBColor(202, 60, 37);

type Panel<'a> = DrawingArea<SVGBackend<'a>, Shift>;

pub(super) fn draw(state: &RunState, output: &Path) -> Result<()> {
    if state.losses.is_empty() {
        return Ok(());
    }
    let count = 1 + u32::from(!state.expert_load.is_empty());
    let mut svg = String::new();
    {
        let picture = SVGBackend::with_string(&mut svg, (count * PANEL.0, PANEL.1)).into_drawing_area();
        picture.fill(&WHITE)?;
        let panels = picture.split_evenly((1, count as usize));
        draw_losses(&panels[0], state)?;
        panels.get(1).map_or(Ok(()), |panel| draw_expert_load(panel, &state.expert_load))?;
        picture.present()?;
    }
    write_atomically(&output.join(PICTURE_FILE), svg)
}

fn draw_losses(panel: &Panel, state: &RunState) -> Result<()> {
    let (steps, stretch) = (state.trainer.global_step, state.losses.len().div_ceil(MOST_POINTS));
    let ends = (steps.saturating_sub(state.losses.len()) + stretch..).step_by(stretch).map(|end| end.min(steps));
    let training: Vec<_> = ends.zip(state.losses.chunks(stretch).map(mean)).collect();
    let validation: Vec<_> = state.trainer.series("eval_loss").collect();
    let losses = || training.iter().chain(&validation).map(|&(_, loss)| loss);
    let (lowest, highest) = (losses().fold(f64::INFINITY, f64::min), losses().fold(f64::NEG_INFINITY, f64::max));
    let margin = 0.05 * (highest - lowest).max(0.01 * highest.abs()).max(1e-6);

    let mut chart = ChartBuilder::on(panel)
        .caption("Loss", TITLE)
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(48)
        .build_cartesian_2d(0..steps, lowest - margin..highest + margin)?;
    chart.configure_mesh().x_desc("step").max_light_lines(1).draw()?;
    for (name, points, colour) in [("training", &training, COOL), ("validation", &validation, WARM)] {
        if !points.is_empty() {
            let line = LineSeries::new(points.iter().copied(), colour.stroke_width(2));
            let drawn = chart.draw_series(line.point_size(if points.len() < 30 { 2 } else { 0 }))?;
            drawn.label(name).legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2)));
        }
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).background_style(WHITE).draw()?)
}

fn draw_expert_load(panel: &Panel, load: &[Vec<u64>]) -> Result<()> {
    let experts = load[0].len();
    let mut chart = ChartBuilder::on(panel)
        .caption("Expert load: blue is idle, white even, red three times that", TITLE)
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(48)
        .build_cartesian_2d(0..experts, 0..load.len())?;
    chart.configure_mesh().disable_mesh().x_desc("expert").y_desc("MoE layer").draw()?;
    for (layer, counts) in load.iter().enumerate() {
        let even = counts.iter().sum::<u64>().max(1) as f64 / experts as f64;
        chart.draw_series(counts.iter().enumerate().map(|(expert, &count)| {
            let share = count as f64 / even;
            let colour = if share < 1.0 { COOL.mix(1.0 - share) } else { WARM.mix(((share - 1.0) / 2.0).min(1.0)) };
            Rectangle::new([(expert, layer), (expert + 1, layer + 1)], colour.filled())
        }))?;
    }
    Ok(())
}
