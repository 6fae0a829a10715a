use clap::Parser;
use std::process::ExitCode;

fn main() -> ExitCode {
    match minimalt::Cli::parse().run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
