//! Prints results as Markdown tables, which read well in a terminal too.

pub fn print(rows: &[Vec<String>]) {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows[0].len()).map(width).collect();
    let rule: Vec<_> = widths.iter().map(|width| "-".repeat(*width)).collect();
    println!();
    for row in rows[..1].iter().chain([&rule]).chain(&rows[1..]) {
        let cells: Vec<_> =
            row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        println!("| {} |", cells.join(" | "));
    }
}

/// Three significant digits, with thousands separated.
pub fn figure(value: f64) -> String {
    let magnitude = value.abs().max(0.1).log10().floor() as i32;
    if magnitude < 3 {
        return format!("{value:.digits$}", digits = (2 - magnitude).min(2) as usize);
    }
    let step = 10f64.powi(magnitude - 2);
    let digits = ((value / step).round() * step).to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// The value that this share of them do not exceed.
pub fn percentile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(((sorted.len() as f64 - 1.0) * share).round() as usize).copied().unwrap_or(f64::NAN)
}
