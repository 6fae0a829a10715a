//! Runs the symbolic models and the exhaustive checks. See docs/proofs.md.

mod cases;
mod verifpal;

use anyhow::{Context, Result, ensure};
use cases::{Case, Kind};
use std::fs;
use std::process::Command;
use std::time::Instant;
use verifpal::{Verdict, Verifpal};

#[derive(clap::Args)]
pub struct Options {
    /// Run only one half
    #[arg(long)]
    only: Option<Half>,
    /// The most faults in one run of the exhaustive checks
    #[arg(long, default_value_t = 2)]
    faults: u32,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Half {
    Symbolic,
    Exhaustive,
}

pub fn run(options: &Options) -> Result<()> {
    if options.only != Some(Half::Exhaustive) {
        symbolic()?;
    }
    if options.only != Some(Half::Symbolic) {
        let mut checks = Command::new(crate::build_helper("minimalt-exhaustive")?);
        let status = checks.arg(options.faults.to_string()).status()?;
        ensure!(status.success(), "the exhaustive checks failed");
    }
    Ok(())
}

fn symbolic() -> Result<()> {
    let cases = cases::load(&crate::repository().join("tests/models"))?;
    let target = crate::repository().join("target");
    let verifpal = Verifpal::install(&target.join("verifpal"))?;
    let folder = target.join("models");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    let start = Instant::now();
    let mut wrong = 0;
    for (index, case) in cases.iter().enumerate() {
        let file = format!("{:02}-{}.vp", index + 1, case.model);
        let path = folder.join(&file);
        fs::write(&path, case.source())?;
        let verdicts = verifpal
            .verify(&path, case.queries.len())
            .with_context(|| format!("no result for {} ({})", path.display(), case.name))?;
        let surprises = surprises(case, &verdicts);
        let (outcome, indent) = match case.kind {
            Kind::Claim => ("holds", ""),
            Kind::Variant => ("fails", "  if "),
            Kind::Redundant => ("holds", "  even if "),
            Kind::Limit => ("fails", "Not claimed: "),
        };
        let outcome = if surprises.is_empty() { outcome } else { "WRONG" };
        println!("{file:<16} {outcome}  {indent}{}", case.name);
        surprises.iter().for_each(|surprise| println!("    {surprise}"));
        wrong += usize::from(!surprises.is_empty());
    }
    ensure!(wrong == 0, "{wrong} models gave the wrong result; they are in {}", folder.display());

    let count = |kind| cases.iter().filter(|case| case.kind == kind).count();
    println!(
        "{} claims hold, {} variants fail, {} redundancies hold and {} limits fail, in {:.0} s",
        count(Kind::Claim),
        count(Kind::Variant),
        count(Kind::Redundant),
        count(Kind::Limit),
        start.elapsed().as_secs_f64()
    );
    Ok(())
}

/// Describes each verdict that is not the expected one.
fn surprises(case: &Case, verdicts: &[Verdict]) -> Vec<String> {
    let must_hold = matches!(case.kind, Kind::Claim | Kind::Redundant);
    let judge = |(query, verdict): (&String, &Verdict)| match (verdict, must_hold) {
        (Verdict::Holds, true) | (Verdict::Attack(_), false) => None,
        (Verdict::Holds, false) => Some(format!("{query}: no attack was found")),
        (Verdict::Attack(trace), true) => Some(format!("{query}: {trace}")),
        (Verdict::Truncated(reason), _) => Some(format!("{query}: {reason}")),
    };
    case.queries.iter().zip(verdicts).filter_map(judge).collect()
}
