//! `exec` and `run`.

use std::{
    io::{IsTerminal, Read, Write, stderr, stdin, stdout},
    pin::pin,
    time::Duration,
};

use anyhow::Result;
use futures::future::OptionFuture;
use mesh_api::{
    EXIT_HEADER, Opened, STREAM_HEADER, client,
    client::{Client, Method, escape},
};
use mesh_wire::session::{Invocation, Size};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::timeout,
};

use crate::{exit::Exit, flags, output};

/// A node ends the command if it hears nothing from the client for five of these intervals.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Options {
    /// Where to run the command. For a service, its first running slot is used
    #[arg(value_name = "SLOT|SERVICE|TASK")]
    target: String,
    /// Do not allocate a terminal
    #[arg(short = 'T', long)]
    no_tty: bool,
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

#[derive(clap::Args)]
pub struct RunOptions {
    /// The service to run. Name a slot to mount that slot's volumes
    #[arg(value_name = "SERVICE|SLOT")]
    target: String,
    /// Do not allocate a terminal
    #[arg(short = 'T', long)]
    no_tty: bool,
    /// Set an extra environment variable
    #[arg(short, long = "env", value_name = "KEY=VALUE", value_parser = flags::pair)]
    environment: Vec<(String, String)>,
    /// The command, which is passed to the entrypoint [default: the service's command]
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

/// Raw mode. Dropping it restores the terminal.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

fn size() -> Option<Size> {
    tcgetwinsize(stdout()).ok().map(|it| Size { rows: it.ws_row, columns: it.ws_col })
}

pub async fn exec(client: &Client, Options { target, no_tty, command }: Options) -> Result<u8> {
    attach(client, "exec", RunOptions { target, no_tty, environment: Vec::new(), command }).await
}

pub async fn run(client: &Client, options: RunOptions) -> Result<u8> {
    attach(client, "run", options).await
}

/// Returns the command's own exit status.
async fn attach(client: &Client, route: &str, options: RunOptions) -> Result<u8> {
    let terminal = size().filter(|_| !options.no_tty && stdin().is_terminal());
    let kind = std::env::var("TERM").ok().filter(|_| terminal.is_some());
    let environment =
        kind.map(|kind| ("TERM".into(), kind)).into_iter().chain(options.environment).collect();
    let invocation = Invocation { command: options.command, environment, terminal };
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    // Caught only to restore a terminal. Without one, catching SIGHUP would defeat `nohup`.
    let mut hangup = terminal.map(|_| signal(SignalKind::hangup())).transpose()?;
    let opened: Opened =
        client.post(&format!("{route}/{}", escape(&options.target)), &invocation).await?;
    opened.warnings.iter().for_each(output::warn);
    let path = format!("sessions/{}", opened.session);
    let _raw = terminal.map(|_| Raw::enter()).transpose()?;
    let mut interrupted = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            Some(_) = OptionFuture::from(hangup.as_mut().map(|it| it.recv())) => {}
        }
    };
    let (mut printing, mut sending) =
        (pin!(print_output(client, &path)), pin!(send_input(client, &path)));
    let status = tokio::select! {
        status = &mut printing => Some(status),
        Err(error) = &mut sending => Some(Err(error)),
        () = interrupted() => None,
    };
    let _ = client.send(Method::DELETE, &path, Vec::new()).await;
    if status.is_none() && route == "run" {
        // Wait out the task's grace period. A second signal ends the wait, not the task.
        tokio::select! {
            _ = printing => {}
            () = interrupted() => {}
        }
    }
    status.unwrap_or(Ok(Exit::Interrupted as u8))
}

/// Output is not escaped, because it may be an archive or a full-screen program's.
async fn print_output(client: &Client, path: &str) -> Result<u8> {
    loop {
        let response = client.send(Method::GET, path, Vec::new()).await?;
        let header = |name| response.headers().get(name).and_then(|it| it.to_str().ok());
        if let Some(status) = header(EXIT_HEADER) {
            return Ok(status.parse().unwrap_or(Exit::Error as u8));
        }
        let is_error = header(STREAM_HEADER) == Some("stderr");
        let bytes = client::bytes(response).await?;
        // On another thread, so that a slow reader holds up neither the input nor Ctrl-C.
        let print = move || match is_error {
            true => stderr().write_all(&bytes),
            false => stdout().write_all(&bytes).and_then(|()| stdout().flush()),
        };
        let mut printing = tokio::task::spawn_blocking(print);
        loop {
            match timeout(KEEPALIVE_INTERVAL, &mut printing).await {
                Ok(printed) => break printed??,
                Err(_) => {
                    drop(client.send(Method::POST, &format!("{path}/keep"), Vec::new()).await)
                }
            }
        }
    }
}

async fn send_input(client: &Client, path: &str) -> Result<()> {
    let (sender, mut chunks) = mpsc::channel(1);
    // A thread that nobody waits for, as a read of standard input cannot be cancelled.
    std::thread::spawn(move || {
        let mut chunk = vec![0; 64 << 10];
        while let count = stdin().read(&mut chunk).unwrap_or(0)
            && sender.blocking_send(chunk[..count].to_vec()).is_ok()
            && count > 0
        {}
    });
    let mut resized = signal(SignalKind::window_change())?;
    loop {
        let (query, bytes) = tokio::select! {
            Some(chunk) = chunks.recv() => (String::new(), chunk),
            _ = resized.recv() => match size() {
                Some(Size { rows, columns }) => {
                    (format!("?rows={rows}&columns={columns}"), Vec::new())
                }
                None => continue,
            },
        };
        // The command may have exited without reading all its input. `print_output` reports that.
        if client.send(Method::POST, &format!("{path}{query}"), bytes).await.is_err() {
            return Ok(());
        }
    }
}
