//! What a run leaves: the versions, every sample as JSON, and the table of targets.

use super::Bench;
use super::targets::Verdict;
use crate::table::{self, figure, percentile};
use anyhow::{Context, Result};
use serde_json::{Map, Value, json};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fmt, fs};

/// One figure, measured once in each round.
#[derive(Default, Clone)]
pub(super) struct Series(pub Vec<f64>);

impl Series {
    pub fn median(&self) -> f64 {
        percentile(&self.0, 0.5)
    }

    /// The median of each round's ratio, since the machine's speed changes between rounds.
    pub fn ratio_to(&self, other: &Self) -> f64 {
        self.0.iter().zip(&other.0).map(|(ours, theirs)| ours / theirs).collect::<Self>().median()
    }

    /// Half the range, as a share of the median.
    fn spread(&self) -> f64 {
        (percentile(&self.0, 1.0) - percentile(&self.0, 0.0)) / 2.0 / self.median()
    }

    pub fn json(&self) -> Value {
        json!({ "median": self.median(), "spread": self.spread(), "samples": self.0 })
    }
}

impl FromIterator<f64> for Series {
    fn from_iter<I: IntoIterator<Item = f64>>(samples: I) -> Self {
        Self(samples.into_iter().collect())
    }
}

impl From<f64> for Series {
    fn from(figure: f64) -> Self {
        Self(vec![figure])
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} ±{:.0}%", figure(self.median()), 100.0 * self.spread())
    }
}

pub(super) struct Report {
    json: Map<String, Value>,
    pub verdicts: Vec<Verdict>,
}

/// The first line of what the program says that holds `marker`.
fn version(program: impl AsRef<OsStr>, flag: &str, marker: &str) -> String {
    let Ok(output) = Command::new(program).arg(flag).output() else { return "missing".into() };
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    text.lines().find(|line| line.contains(marker)).unwrap_or("unknown").into()
}

fn setting(bench: &Bench) -> Result<Value> {
    let lock: toml::Table = fs::read_to_string(crate::repository().join("Cargo.lock"))?.parse()?;
    let locked = |name: &str| {
        let mut packages = lock.get("package")?.as_array()?.iter();
        packages.find(|package| package["name"].as_str() == Some(name))?["version"].as_str()
    };
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let cpu = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
    let wireguard = |program: &Path| version(program, "--version", "wireguard-go");
    Ok(json!({
        "command": std::env::args().skip(1).collect::<Vec<_>>().join(" "),
        "build": if cfg!(debug_assertions) { "debug: the figures mean nothing" } else { "release" },
        "cpu": cpu,
        "kernel": fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        "minimalt": version(bench.daemon, "--version", "minimalt"),
        "rustls": locked("rustls"),
        "quinn": locked("quinn"),
        "tonic": locked("tonic"),
        "ring": locked("ring"),
        "stunnel": version("stunnel", "-version", " on "),
        "socat": version("socat", "-V", "socat version"),
        "spiped": version("spiped", "-v", "spiped"),
        "wireguard-go": wireguard("wireguard-go".as_ref()),
        "wireguard-go-new": bench.options.wireguard_go.as_deref().map(wireguard),
    }))
}

/// Writes to the chosen path, or else under `target/`.
pub(super) fn save(chosen: &Option<PathBuf>, name: &str, contents: &str) -> Result<()> {
    let path = chosen.clone().unwrap_or_else(|| crate::repository().join("target").join(name));
    fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
    println!("\nWrote {}", path.display());
    Ok(())
}

impl Report {
    pub fn new(bench: &Bench) -> Result<Self> {
        let setting = setting(bench)?;
        for (name, value) in setting.as_object().into_iter().flatten() {
            value.as_str().into_iter().for_each(|value| println!("{name}: {value}"));
        }
        let json = Map::from_iter([("setting".into(), setting)]);
        Ok(Self { json, verdicts: Vec::new() })
    }

    pub fn record(&mut self, list: &str, entry: Value) {
        let list = self.json.entry(list).or_insert(json!([]));
        list.as_array_mut().expect("it was made as a list").push(entry);
    }

    pub fn finish(mut self, bench: &Bench) -> Result<()> {
        let mut verdicts = std::mem::take(&mut self.verdicts);
        verdicts.sort_by_key(|verdict| verdict.item);
        if !verdicts.is_empty() {
            println!("\nTargets");
            let headings = ["", "", "ours", "against", "ratio", "target", ""].map(String::from);
            let rows = [headings.to_vec()].into_iter().chain(verdicts.iter().map(Verdict::row));
            table::print(&rows.collect::<Vec<_>>());
        }
        for verdict in verdicts {
            let entry = json!({
                "item": verdict.item, "what": verdict.what, "ours": verdict.ours.median(),
                "against": verdict.against, "reference": verdict.reference.median(),
                "ratio": verdict.ratio(), "target": verdict.bound.to_string(),
                "met": verdict.is_met(),
            });
            self.record("targets", entry);
        }
        save(&bench.options.json, "bench.json", &format!("{:#}\n", Value::Object(self.json)))
    }
}
