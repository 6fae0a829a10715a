//! `stress`: floods a copy of the daemon while honest clients call it.
//!
//! It takes no target. Every source and destination belongs to its own namespaces, which have no
//! route out, and each flood stops after a fixed time.

mod copy;
mod floods;
mod honest;
mod network;
mod report;

pub use copy::{COPY_COMMAND, run_copy};

use crate::commands::print;
use anyhow::{Context, Result};
use copy::DaemonCopy;
use floods::{Attacker, FLOODS};
use honest::Honest;
use minimalt_api::Status;
use minimalt_daemon::config::Config;
use minimalt_flood::Generator;
use minimalt_proto::wire::header::{KnockKey, TunnelId};
use minimalt_runtime::text;
use report::{Flood, Report};
use std::io::IsTerminal;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Options {
    /// The configuration whose settings the copy takes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The length of all floods together
    #[arg(long, value_name = "N", default_value_t = 27, value_parser = clap::value_parser!(u64).range(1..=3600))]
    seconds: u64,
    #[arg(long)]
    json: bool,
}

/// The ID and peer of the tunnel that has a connection, as an eavesdropper would have them.
fn live_tunnel(status: &Status) -> Option<(TunnelId, SocketAddr)> {
    let open = status.tunnels.iter().filter(|tunnel| tunnel.connections > 0);
    let newest = open.min_by_key(|tunnel| tunnel.age_ms)?;
    let id = u64::from_str_radix(newest.id.as_ref()?, 16).ok()?;
    Some((TunnelId::from_bits(id), newest.peer.parse().ok()?))
}

async fn measure(mut daemon: DaemonCopy, generator: Generator, span: Duration) -> Result<Report> {
    let (ready, generator) = (daemon.until_ready().await?, Arc::new(generator));
    let (host, key) = ready.address.zip(ready.key).context("the copy has no key")?;
    let (honest, knock) =
        (Honest::new(host, daemon.config.protocol.clone())?, KnockKey::of(&key.parse()?));
    let mut floods = Vec::new();
    for (kind, send) in FLOODS {
        if std::io::stderr().is_terminal() {
            eprintln!("flooding with {kind}");
        }
        let (mut established, before) = (honest.establish().await?, daemon.status().await?);
        let (live_id, peer) =
            live_tunnel(&before).context("the honest client's tunnel has gone")?;
        let (generator, started, cpu_before) =
            (generator.clone(), Instant::now(), daemon.cpu_time()?);
        let flood = async {
            let attack =
                move || send(&Attacker { generator: &generator, knock, live_id, peer }, span);
            let packets = tokio::task::spawn_blocking(attack).await??;
            anyhow::Ok((
                packets,
                (daemon.cpu_time()? - cpu_before).div_duration_f64(started.elapsed()),
            ))
        };
        let (outcome, tally) = honest.during(&mut established, flood).await;
        let (after, (packets, cpu)) = (daemon.status().await?, outcome?);
        floods.push(Flood::new(kind, (packets, span), [&before, &after], cpu, tally));
    }
    let Status { datapath, fallback_reason, workers, .. } = daemon.status().await?;
    Ok(Report {
        format: report::FORMAT,
        config: None,
        datapath,
        fallback_reason,
        workers: workers.len(),
        floods,
    })
}

/// Call it before any thread is started.
pub fn run(options: &Options) -> Result<()> {
    // The copy needs none of the files that the configuration names, which this user may not be able to read.
    let config = Config::load_edited(options.config.clone(), None, |file| file.clear_files())?;
    let written =
        config.path.as_ref().map(|path| text::read(path, u64::from(u32::MAX))).transpose()?;
    let (wants_xdp, mut datapath) = (!config.xdp.gated().is_empty(), config.datapath.clone());
    // The copy is a server, whether or not the user's daemon is.
    datapath.knock.get_or_insert(KnockKey([0; 16]));
    let workers = minimalt_xdp::worker_count(&datapath, &config.xdp)?;
    minimalt_daemon::raise_descriptor_limit()?;
    let no_namespaces =
        |error| anyhow::anyhow!("cannot make namespaces: {error:#}\n  fix: run it as root");
    let is_unprivileged = network::isolate().map_err(no_namespaces)?;
    let settings = copy::settings(
        written.unwrap_or_default().parse()?,
        workers,
        wants_xdp && !is_unprivileged,
    )?;
    let (generator, daemon) = network::build(workers.into(), || DaemonCopy::spawn(&settings))?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let span = Duration::from_secs(options.seconds) / FLOODS.len() as u32;
    let mut report = runtime.block_on(measure(daemon, generator, span))?;
    report.config = config.path.map(|path| path.display().to_string());
    if wants_xdp && is_unprivileged {
        report.fallback_reason = Some("XDP needs root".into());
    }
    print(if options.json { serde_json::to_string(&report)? } else { report.to_text() })
}
