//! The targets, and whether a figure meets one.

use super::link::Link::{self, Jumbo, Wire};
use super::matrix::{Cells, heading};
use super::report::Series;
use super::transports::NEWER_WIREGUARD;
use crate::table::figure;
use minimalt_workload::Workload::{self, Bulk, Connections, Exchanges, Parallel, Peers, Tunnels};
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

const DAEMONS: Names = &["xdp", "udp"];
const FORWARDS: Names = &["forward-xdp", "forward-udp"];
const LIBRARIES: Names = &["library", "library-xdp"];

/// The item, the cells, and the least ratio of the best of ours to the best of theirs.
const COMPARISONS: &[(u8, Link, Workload, Names, Names, f64)] = &[
    (2, Wire, Tunnels, &["xdp"], &["rustls"], 2.5),
    (2, Wire, Tunnels, &["xdp"], &["quinn"], 2.5),
    (4, Wire, Parallel, &["xdp"], &["tcp"], 1.0),
    (5, Wire, Connections, FORWARDS, FORWARDERS, 1.5),
    (5, Wire, Parallel, FORWARDS, FORWARDERS, 1.5),
    (5, Wire, Exchanges, FORWARDS, FORWARDERS, 1.2),
    (5, Wire, Bulk, FORWARDS, FORWARDERS, 1.5),
    (6, Wire, Bulk, &["xdp"], &["quinn"], 1.25),
    (6, Wire, Bulk, &["library-xdp"], &["quinn"], 1.25),
    (6, Wire, Bulk, DAEMONS, &["rustls"], 0.9),
    (6, Wire, Bulk, LIBRARIES, &["rustls"], 0.9),
    (6, Jumbo, Bulk, DAEMONS, &["rustls"], 1.0),
    (6, Jumbo, Bulk, LIBRARIES, &["rustls"], 1.0),
    (10, Wire, Tunnels, &["library"], &["quinn"], 5.0),
    (10, Wire, Connections, &["library"], &["quinn"], 1.0),
    (10, Wire, Parallel, &["library"], &["quinn"], 1.0),
    (10, Wire, Exchanges, &["library"], &["quinn"], 1.0),
    (10, Wire, Peers, &["library"], &["quinn"], 1.0),
    (10, Wire, Bulk, &["library"], &["quinn"], 1.5),
    (11, Wire, Tunnels, &["library-polling", "library-xdp-polling"], &["tcp-polling"], 1.2),
    (12, Wire, Tunnels, &["rpc"], &["tonic"], 3.0),
    (12, Wire, Parallel, &["rpc"], &["tonic"], 3.0),
    (12, Wire, Exchanges, &["rpc"], &["tonic"], 3.0),
    (13, Wire, Exchanges, &["xdp"], &["udp"], 1.3),
    (13, Wire, Exchanges, &["xdp-polling"], &["udp-polling"], 1.3),
    (13, Wire, Exchanges, &["library-xdp"], &["library"], 1.3),
    (13, Wire, Exchanges, &["library-xdp-polling"], &["library-polling"], 1.3),
];

/// Whether one of these items rests on this cell.
pub(super) fn need(items: &[u8], link: Link, name: &str, workload: Workload) -> bool {
    COMPARISONS.iter().any(|(item, on, compared, ours, theirs, _)| {
        items.contains(item)
            && (*on, *compared) == (link, workload)
            && (ours.contains(&name) || theirs.contains(&name))
    })
}

/// A comparison is left out if a filter has removed any of its cells.
pub(super) fn compare(link: Link, cells: &Cells) -> impl Iterator<Item = Verdict> {
    let on_link = COMPARISONS.iter().filter(move |(_, on, ..)| *on == link);
    on_link.filter_map(move |&(item, _, workload, ours, theirs, least)| {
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
        let what = format!("{our_name}, {}, {} link", heading(workload), link.name());
        let bound = Bound::AtLeast(least);
        Some(Verdict { item, what, ours, against: against.into(), reference, bound })
    })
}
