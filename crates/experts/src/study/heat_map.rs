//! Every model's perplexity on every domain, coloured by how it compares with the base model's.

use anyhow::Result;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::report::Report;

const CELL_HEIGHT: i32 = 30;
const LETTER_WIDTH: i32 = 8;
const BETTER: RGBColor = RGBColor(33, 102, 172);
const WORSE: RGBColor = RGBColor(202, 60, 37);
const CAPTION: &str = "Perplexity: blue is better than the base, red is worse";

/// An SVG. The colour is fullest at half or twice the base's perplexity.
pub(super) fn draw(report: &Report) -> Result<String> {
    let width_of = |text: &str| LETTER_WIDTH * (text.chars().count() as i32 + 3);
    let left = report.rows.iter().map(|row| width_of(&row.model)).max().unwrap_or(0);
    let heading = |domain| format!("{domain}{}", if report.trained_on.contains(domain) { " (trained on)" } else { "" });
    let cell_width = report.domains.iter().map(|domain| width_of(&heading(domain))).fold(100, i32::max);
    let width = (left + cell_width * report.domains.len() as i32 + 10).max(width_of(CAPTION));
    let (height, mut svg) = (CELL_HEIGHT * (report.rows.len() as i32 + 2) + 10, String::new());
    {
        let picture = SVGBackend::with_string(&mut svg, (width as u32, height as u32)).into_drawing_area();
        picture.fill(&WHITE)?;
        let write = |text: &str, side: HPos, x: i32, line: i32| {
            let style = TextStyle::from(("sans-serif", 17)).pos(Pos::new(side, VPos::Center));
            picture.draw_text(text, &style, (x, CELL_HEIGHT * line + CELL_HEIGHT / 2))
        };
        write(CAPTION, HPos::Left, 10, 0)?;
        (2..).zip(&report.rows).try_for_each(|(line, row)| write(&row.model, HPos::Left, 10, line))?;
        for (column, domain) in report.domains.iter().enumerate() {
            let x = left + cell_width * column as i32;
            write(&heading(domain), HPos::Center, x + cell_width / 2, 1)?;
            for (line, row) in (2..).zip(&report.rows) {
                let doublings = report.change(row, column).unwrap_or(0.0) / std::f64::consts::LN_2;
                let colour = if doublings < 0.0 { BETTER } else { WORSE }.mix(0.7 * doublings.abs().min(1.0));
                let corners = [(x + 1, CELL_HEIGHT * line + 1), (x + cell_width - 1, CELL_HEIGHT * (line + 1) - 1)];
                picture.draw(&Rectangle::new(corners, colour.filled()))?;
                let flag = if report.flagged(row) == Some(column) { " (!)" } else { "" };
                let text =
                    row.losses.as_ref().map_or("none".to_owned(), |all| format!("{:.2}{flag}", all[column].exp()));
                write(&text, HPos::Center, x + cell_width / 2, line)?;
            }
        }
        picture.present()?;
    }
    Ok(svg)
}
