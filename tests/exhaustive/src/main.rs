//! `minimalt-exhaustive [FAULTS]`, which `cargo xtask prove` runs. `docs/proofs.md` says what it covers.
//!
//! Each claim is checked as it stands, and then without each rule that it rests on, where it must fail.

mod delivery;
mod mixes;
mod schedules;

use stateright::{Checker, Model};
use std::fmt::Debug;
use std::hash::Hash;
use std::process::ExitCode;

const AT_MOST_ONCE: &str = "at most once";
const SAME_KEY: &str = "both ends agree on a key";
/// Reached in every model, or its claims would be empty.
const PROGRESS: &str = "it gets to the end";

/// `breaks` is the claim that must fail, if any. False if the outcome is another.
fn check<M>(name: &str, model: M, breaks: Option<&'static str>) -> bool
where
    M: Model + Send + Sync + 'static,
    M::State: Hash + Send + Sync + Debug + Clone + PartialEq,
    M::Action: Debug + Clone + PartialEq,
{
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let until = breaks.map_or(stateright::HasDiscoveries::AnyFailures, |claim| {
        stateright::HasDiscoveries::AnyOf([claim].into())
    });
    let checker = model.checker().threads(threads).finish_when(until).spawn_bfs().join();
    let mut found = checker.discoveries();
    let has_progress = found.remove(PROGRESS).is_some();
    let is_expected = match breaks {
        Some(claim) => found.contains_key(claim),
        None => has_progress && found.is_empty(),
    };
    let verdict = if is_expected { "ok" } else { "WRONG" };
    println!("{verdict:5} {name}: {} states", checker.unique_state_count());
    for (claim, path) in found {
        let steps = path.into_actions();
        match is_expected {
            true => println!("      \"{claim}\" fails, in {} steps", steps.len()),
            false => println!("      \"{claim}\" fails after {steps:?}"),
        }
    }
    is_expected
}

fn named(model: &str, without: Option<impl Debug>) -> String {
    without.map_or(model.into(), |rule| format!("{model}, without {rule:?}"))
}

fn check_all(max_faults: usize) -> bool {
    let mut outcomes = Vec::new();
    for without in [None].into_iter().chain(delivery::Rule::ALL.map(Some)) {
        let name = named("the rules of delivery", without);
        outcomes.push(check(&name, delivery::Delivery { without }, without.map(|_| AT_MOST_ONCE)));
    }
    for without in [None].into_iter().chain(mixes::Rule::ALL.map(Some)) {
        let name = named("the rules of the mix", without);
        outcomes.push(check(&name, mixes::Mixes { without }, without.map(|_| SAME_KEY)));
    }
    for model in schedules::Schedules::all(max_faults) {
        outcomes.push(check(&format!("the real core, {model:?}"), model, model.breaks()));
    }
    !outcomes.contains(&false)
}

fn main() -> ExitCode {
    let Ok(max_faults) = std::env::args().nth(1).map_or(Ok(2), |text| text.parse()) else {
        eprintln!("usage: minimalt-exhaustive [FAULTS]");
        return ExitCode::FAILURE;
    };
    // The simulator reports a broken promise by a panic, which is an outcome here.
    std::panic::set_hook(Box::new(|_| {}));
    if check_all(max_faults) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

#[test]
fn every_claim_holds_with_one_fault_and_fails_without_its_rules() {
    assert!(check_all(1));
}
