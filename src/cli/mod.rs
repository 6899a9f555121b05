//! Arguments in, text out.

mod cert;
mod check;
mod client;
mod dead_letters;
mod inject;
mod registry;
mod run;
mod send;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

const EXAMPLE: &str = "\
Example:
  a2a-sidecar run --agent files --app 8000 -- python3 -m http.server --bind 127.0.0.1 8000
  curl http://127.0.0.1:15001/agent/files/v1/";

/// Gives agents in any language reliable, secure messaging over plain HTTP.
#[derive(Parser)]
#[command(version, after_help = EXAMPLE)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a sidecar, and with `-- CMD` its agent too
    Run(run::Run),
    /// Validate a config
    Check(check::Check),
    /// Make a certificate authority, and certificates for agents
    #[command(subcommand)]
    Cert(cert::Cert),
    /// Run the route center, which finds agents and issues their certificates, or give it a command
    Registry(registry::Registry),
    /// Share an agent's calls among its versions, for the whole fleet
    Split(registry::Split),
    /// Send a message through a local sidecar, and print the reply
    Send(send::Send),
    /// Publish an event through a local sidecar
    Publish(send::Publish),
    /// List, show, replay or drop the durable messages that were given up
    DeadLetters(dead_letters::DeadLetters),
    /// Add sidecars to a Kubernetes manifest, or serve the webhook that adds them to pods
    Inject(inject::Inject),
}

pub fn main() -> ExitCode {
    let outcome = match Arguments::parse().command {
        Command::Run(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Cert(command) => command.run(),
        Command::Registry(command) => command.run(),
        Command::Split(command) => command.run(),
        Command::Send(command) => command.run(),
        Command::Publish(command) => command.run(),
        Command::DeadLetters(command) => command.run(),
        Command::Inject(command) => command.run(),
    };
    outcome.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {error:#}");
        ExitCode::FAILURE
    })
}

/// Prints a command's result.
fn print(text: &str) -> Result<ExitCode> {
    write(&format!("{}\n", text.trim_end()))
}

/// A reader that has gone, as `head` does, is no error.
fn write(text: &str) -> Result<ExitCode> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}
