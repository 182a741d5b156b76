//! The results, as Markdown tables or as JSON.

use std::time::Duration;

use serde::Serialize;

/// The times of each side, by its name. The bare directory comes first.
pub type Samples = Vec<(String, Vec<Duration>)>;

#[derive(Default, Serialize)]
pub struct Report {
    comparisons: Vec<Comparison>,
    figures: Vec<Figure>,
}

#[derive(Serialize)]
struct Comparison {
    workload: String,
    bare_median_us: f64,
    sides: Vec<Ratios>,
}

/// To the bare directory's.
#[derive(Serialize)]
struct Ratios {
    side: String,
    median: f64,
    p99: f64,
}

#[derive(Serialize)]
struct Figure {
    name: String,
    value: f64,
    unit: &'static str,
}

impl Report {
    pub fn compare(&mut self, workload: &str, samples: Samples) {
        let mut sides = samples.into_iter().map(|(side, mut times)| {
            times.sort();
            let at = |percent: usize| times[times.len() * percent / 100].as_secs_f64();
            Ratios { side, median: at(50), p99: at(99) }
        });
        let bare = sides.next().unwrap();
        let sides = sides
            .map(|side| Ratios {
                median: side.median / bare.median,
                p99: side.p99 / bare.p99,
                ..side
            })
            .collect();
        self.comparisons.push(Comparison {
            workload: workload.into(),
            bare_median_us: bare.median * 1e6,
            sides,
        });
    }

    pub fn figure(&mut self, name: &str, value: f64, unit: &'static str) {
        self.figures.push(Figure { name: name.into(), value, unit });
    }

    pub fn print_json(&self) {
        println!("{}", serde_json::to_string(self).unwrap());
    }

    pub fn print(&self) {
        let names = |row: &Comparison| {
            row.sides.iter().map(|ratios| format!(" {} |", ratios.side)).collect::<String>()
        };
        for table in self.comparisons.chunk_by(|a, b| names(a) == names(b)) {
            println!("| Median (p99), as a ratio to bare | bare, µs |{}", names(&table[0]));
            println!("|---|--:|{}", "--:|".repeat(table[0].sides.len()));
            for row in table {
                let cells: String = row
                    .sides
                    .iter()
                    .map(|ratios| format!(" {:.2} ({:.1}) |", ratios.median, ratios.p99))
                    .collect();
                println!(
                    "| {} | {:.*} |{cells}",
                    row.workload,
                    if row.bare_median_us < 10.0 { 2 } else { 0 },
                    row.bare_median_us
                );
            }
            println!();
        }
        if !self.figures.is_empty() {
            println!("| execfs | |\n|---|--:|");
        }
        for Figure { name, value, unit } in &self.figures {
            println!("| {name} | {} |", format!("{} {unit}", (value * 10.0).round() / 10.0).trim());
        }
    }
}
