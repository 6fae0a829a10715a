use clap::Parser;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: minimalt_datapath::CountingAllocator = minimalt_datapath::CountingAllocator;

fn main() -> ExitCode {
    match minimalt::Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
