use anyhow::{Result, ensure};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 0)]
    from: u64,
    #[arg(long, default_value_t = 100_000)]
    seeds: u64,
}

pub fn run(&Options { from, seeds }: &Options) -> Result<()> {
    let (started, failed) = (AtomicU64::new(0), AtomicU64::new(0));
    let work = || {
        while let count = started.fetch_add(1, Relaxed)
            && count < seeds
        {
            if let Err(how_to_repeat) = minimalt_sim::scenario::check(from + count) {
                eprintln!("{how_to_repeat}");
                failed.fetch_add(1, Relaxed);
            }
            if count % 10_000 == 9999 {
                eprintln!("{} seeds", count + 1);
            }
        }
    };
    let threads = std::thread::available_parallelism()?.get();
    std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    let failed = failed.into_inner();
    ensure!(failed == 0, "{failed} of {seeds} seeds broke a promise");
    println!("{seeds} seeds from {from}: every promise held");
    Ok(())
}
