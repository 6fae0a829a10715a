//! Installs and runs Verifpal. It is under the GPL, so it is never linked.

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::Command;

const VERSION: &str = "1.6.7";
/// How many copies of each principal run at once.
const SESSIONS: &str = "2";

pub struct Verifpal(PathBuf);

#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// The search ended and found no attack.
    Holds,
    Attack(String),
    /// The search found no attack, but was cut short.
    Truncated(String),
}

impl Verifpal {
    pub fn install(root: &Path) -> Result<Self> {
        let program = root.join("bin/verifpal");
        let installed = Command::new(&program).arg("--version").output();
        if !installed.is_ok_and(|output| output.stdout.trim_ascii().ends_with(VERSION.as_bytes())) {
            let mut cargo = crate::cargo();
            cargo.args(["install", "verifpal", "--version", VERSION, "--locked", "--force"]);
            // It declares Rust 1.98, but builds on 1.95.
            cargo.arg("--ignore-rust-version").arg("--root").arg(root);
            // Its own profile takes longer to build than it would save.
            cargo.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1");
            cargo.env("CARGO_PROFILE_RELEASE_LTO", "off");
            cargo.env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "16");
            ensure!(cargo.status()?.success(), "Verifpal {VERSION} does not install");
        }
        Ok(Self(program))
    }

    /// Gives one verdict for each of the model's queries, in order.
    pub fn verify(&self, model: &Path, queries: usize) -> Result<Vec<Verdict>> {
        let mut command = Command::new(&self.0);
        command.args(["verify", "--format", "json", "--sessions", SESSIONS]).arg(model);
        let output = command.output()?;
        let ending = || format!("{} {}", output.status, String::from_utf8_lossy(&output.stderr));
        let report = serde_json::from_slice(&output.stdout).with_context(ending)?;
        let verdicts = verdicts(&report, queries)?;
        ensure!(output.status.success(), ending());
        Ok(verdicts)
    }
}

fn verdicts(report: &Value, queries: usize) -> Result<Vec<Verdict>> {
    let model = &report["models"][0];
    if let Some(error) = model["error"].as_str() {
        bail!("{error}");
    }
    let results = model["analysis"]["queries"].as_array().context("the report has no queries")?;
    ensure!(results.len() == queries, "{} results for {queries} queries", results.len());
    results.iter().map(|result| verdict(result).context(format!("cannot read {result}"))).collect()
}

fn verdict(result: &Value) -> Option<Verdict> {
    let envelope = &result["envelope"];
    Some(if result["resolved"].as_bool()? {
        Verdict::Attack(result["summary"].as_str()?.into())
    } else if envelope["exhausted"].as_bool()? {
        Verdict::Holds
    } else {
        Verdict::Truncated(envelope["summary"].as_str()?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn report(result: Value) -> Value {
        json!({ "models": [{ "analysis": { "queries": [result] } }] })
    }

    #[test]
    fn only_a_finished_search_holds() {
        let search = |exhausted| {
            let envelope = json!({ "exhausted": exhausted, "summary": "depth" });
            verdicts(&report(json!({ "resolved": false, "envelope": envelope })), 1).unwrap()
        };
        assert_eq!(search(true), [Verdict::Holds]);
        assert_eq!(search(false), [Verdict::Truncated("depth".into())]);
    }

    #[test]
    fn unreadable_or_missing_result_is_an_error() {
        assert!(verdicts(&json!({}), 1).is_err());
        assert!(verdicts(&report(json!({ "resolved": false })), 1).is_err());
        assert!(verdicts(&report(json!({ "resolved": true, "summary": "" })), 2).is_err());
    }
}
