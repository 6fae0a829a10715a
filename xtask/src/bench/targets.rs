//! The targets, and whether a figure meets one.

use super::matrix::{Cells, heading};
use super::report::Series;
use super::transports::NEWER_WIREGUARD;
use crate::table::figure;
use minimalt_workload::Workload::{self, Bulk, Connections, Exchanges, Parallel, Tunnels};
use std::fmt;

#[derive(Clone, Copy)]
pub(super) enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl fmt::Display for Bound {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(least) => write!(f, "≥ {least}"),
            Self::AtMost(most) => write!(f, "≤ {most}"),
        }
    }
}

/// Our figure, as a ratio to a reference.
pub(super) struct Verdict {
    pub item: u8,
    pub what: String,
    pub ours: Series,
    pub against: String,
    pub reference: Series,
    pub bound: Bound,
}

impl Verdict {
    pub fn ratio(&self) -> f64 {
        self.ours.ratio_to(&self.reference)
    }

    pub fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtLeast(least) => self.ratio() >= least,
            Bound::AtMost(most) => self.ratio() <= most,
        }
    }

    pub fn row(&self) -> Vec<String> {
        vec![
            self.item.to_string(),
            self.what.clone(),
            figure(self.ours.median()),
            format!("{}, {}", figure(self.reference.median()), self.against),
            format!("{:.3}", self.ratio()),
            self.bound.to_string(),
            if self.is_met() { "met" } else { "MISSED" }.into(),
        ]
    }
}

type Names = &'static [&'static str];

const FORWARDERS: Names = &["stunnel", "spiped", "wireguard-go", NEWER_WIREGUARD];

/// The item, the workload, and the least ratio of the best of ours to the best of theirs.
const COMPARISONS: [(u8, Workload, Names, Names, f64); 9] = [
    (2, Tunnels, &["xdp"], &["rustls"], 2.5),
    (2, Tunnels, &["xdp"], &["quinn"], 2.5),
    (4, Parallel, &["xdp"], &["tcp"], 1.0),
    (5, Connections, &["forward-xdp"], FORWARDERS, 1.5),
    (5, Parallel, &["forward-xdp"], FORWARDERS, 1.5),
    (5, Exchanges, &["forward-xdp"], FORWARDERS, 1.2),
    (5, Bulk, &["forward-xdp"], FORWARDERS, 1.5),
    (6, Bulk, &["xdp"], &["quinn"], 1.25),
    (6, Bulk, &["xdp", "udp"], &["rustls"], 0.7),
];

/// Whether one of these items rests on this cell.
pub(super) fn need(items: &[u8], name: &str, workload: Workload) -> bool {
    COMPARISONS.iter().any(|(item, compared, ours, theirs, _)| {
        items.contains(item)
            && *compared == workload
            && (ours.contains(&name) || theirs.contains(&name))
    })
}

/// A comparison is left out if a filter has removed any of its cells.
pub(super) fn compare(cells: &Cells) -> impl Iterator<Item = Verdict> {
    COMPARISONS.into_iter().filter_map(|(item, workload, ours, theirs, least)| {
        let cells_of = |names: Names| {
            let rates = names.iter().map(|name| (*name, cells.rates(name, workload)));
            let rates = rates.filter(|(name, rates)| *name != NEWER_WIREGUARD || rates.is_some());
            rates.map(|(name, rates)| Some((name, rates?))).collect::<Option<Vec<_>>>()
        };
        let (our_name, ours) =
            cells_of(ours)?.into_iter().max_by(|a, b| a.1.median().total_cmp(&b.1.median()))?;
        let lead = |(_, theirs): &(_, Series)| ours.ratio_to(theirs);
        let (against, reference) =
            cells_of(theirs)?.into_iter().min_by(|a, b| lead(a).total_cmp(&lead(b)))?;
        let (what, bound) = (format!("{our_name}, {}", heading(workload)), Bound::AtLeast(least));
        Some(Verdict { item, what, ours, against: against.into(), reference, bound })
    })
}
